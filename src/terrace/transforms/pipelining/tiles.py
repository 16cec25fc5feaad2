"""Recognise a loop that passes tiles through a launch's shared memory.

Each trip stores the same elements of each tile, also when the loop runs again. It waits at a
barrier, and only then reads the tiles, which nothing outside the loop uses. So no trip reads what
another stored, and each may have a buffer of its own.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from terrace.analysis.ranges import Ranges
from terrace.dialects import gpu, memref, scf, vector
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.affine import Dim
from terrace.ir.types import MemRefType
from terrace.transforms.pipelining.loads import Obstacle
from terrace.transforms.pipelining.schedule import body_ops, inputs

Store = vector.TransferWrite | vector.Store | memref.Store
Load = vector.TransferRead | vector.Load | memref.Load


@dataclass(frozen=True)
class TileLoop:
    loop: scf.For
    launch: gpu.Launch
    tiles: list[AnyValue]
    stores: list[Store]
    barrier: gpu.Barrier
    """It parts the stores from the reads."""


def buffer_of(access: Load | Store) -> AnyValue:
    return access.memref if isinstance(access, memref.Load | memref.Store) else access.base


def _is_shared(buffer: AnyValue) -> bool:
    return buffer.typed(MemRefType).type.space == gpu.SPACES["workgroup"]


def tile_stores(loop: scf.For) -> list[Store]:
    """The first stores of the loop's own body to shared memory, up to the next barrier."""
    launch, stores = loop.enclosing(gpu.Launch), list[Store]()
    shared = list(filter(_is_shared, launch.workgroup_buffers)) if launch else []
    for op in body_ops(loop) if shared else ():
        if isinstance(op, Store) and buffer_of(op) in shared:
            stores.append(op)
        elif stores and op.find(gpu.Barrier):
            break
    return stores


def recognise(loop: scf.For) -> TileLoop | Obstacle:
    """For a loop with `tile_stores`."""
    launch, stores, ops = loop.enclosing(gpu.Launch), tile_stores(loop), body_ops(loop)
    assert launch
    for op in loop.walk():
        if Effects.FAULT in op.own_effects() or op.name.startswith("nvgpu.device_async"):
            return Obstacle(op, "must stay in order with the loads")
    tiles = list(dict.fromkeys(map(buffer_of, stores)))
    barrier = next((op for op in ops[ops.index(stores[-1]) :] if op.find(gpu.Barrier)), None)
    if not isinstance(barrier, gpu.Barrier):
        return Obstacle(stores[-1], "stores to shared memory, and no barrier is sure to follow")
    for store in stores:
        if not _are_fixed(launch, store.operands[1:]):
            return Obstacle(store, "may store other elements of its tile on each trip")
    for tile in tiles:
        if tile.typed(MemRefType).type.layout is not None:
            return Obstacle(tile.users[0], "uses a tile that has a layout of its own")
        for user in (op for op in tile.users if op not in stores):
            if (place := user.ancestor_in(loop.body.entry)) is None:
                return Obstacle(user, "uses a tile outside the loop")
            if not isinstance(user, Load) or not barrier.is_before(place):
                return Obstacle(user, "uses a tile, other than by reading it after the barrier")
    return TileLoop(loop, launch, tiles, stores, barrier)


def runs_once(launch: gpu.Launch, op: Operation) -> bool:
    """Whether a thread of the launch runs this op of it at most once."""
    while isinstance(op.parent, scf.If):
        op = op.parent
    return op.block is launch.body.entry


def _are_fixed(launch: gpu.Launch, values: Sequence[AnyValue]) -> bool:
    """Whether each is the same whenever one thread computes it."""
    pending, seen = list(values), set(values)
    for value in pending:
        op = value.producer
        if value.block is launch.body.entry or not launch.defines(value):
            continue
        if op and runs_once(launch, op):
            continue
        if not op or op.all_effects() not in Effects.PARTIAL:
            return False
        pending += (each for each in inputs(op) if each not in seen)
        seen.update(inputs(op))
    return True


def overlapping(found: TileLoop, asked: Collection[Store]) -> list[Store]:
    """Those of `asked` that may store an element which the same thread stores again in the trip."""
    ranges, walk, result = Ranges(), None, dict[Store, None]()
    for x, y in itertools.combinations(found.stores, 2):
        if buffer_of(x) is not buffer_of(y) or (x not in asked and y not in asked):
            continue
        if walk is None:  # What it has learnt holds for as long as it is kept, and not resumed.
            walk = ranges.walk(found.launch)
            next(op for op in walk if op is found.barrier)
        gaps = (ranges.form(i) - ranges.form(j) for i, j in zip(x.indices, y.indices, strict=True))
        sides = zip(gaps, _box(x), _box(y), strict=True)
        if not any(ranges.proves(gap - n) or ranges.proves(-gap - m) for gap, m, n in sides):
            result.update(dict.fromkeys(op for op in (x, y) if op in asked))
    return list(result)


def _box(store: Store) -> list[int]:
    """How many elements it covers along each dimension of its tile."""
    rank, shape = len(store.indices), getattr(store.operands[0].type, "shape", ())
    if not isinstance(store, vector.TransferWrite):
        return [*[1] * rank, *shape][len(shape) :]
    sizes = dict(zip(store.permutation_map.results, shape, strict=False))
    return [sizes.get(Dim(dim), 1) for dim in range(rank)]
