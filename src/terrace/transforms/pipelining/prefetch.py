"""Run loads ahead on a CPU, as `memref.prefetch`. It changes no result, and no address can fault.

Requires launches. A transfer marked `terrace.prefetch = BYTES` asks for what lies so far past it.
And where a contraction reads one block of weights again for each strip of rows, the first strip
would wait for memory. So the last strips fetch the next block, each one part of every panel:

    %block = memref.subview %weights[%task * 4, 0, 0]
    for %strip: for %panel: for %k:
      memref.prefetch %weights[(%task + 1) * 4 + %panel, 0, part(%strip) * K + %k]
      vector.contract ..., read(%block[%panel, %k, 0])

Shorter distances, and the other input's rows, are left to the hardware: they gained nothing.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from terrace.analysis.parts import size_bound
from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, gpu, memref, scf, vector
from terrace.dialects.mixed import Index, mix
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder, Operation, Value
from terrace.ir.affine import Dim, Expr
from terrace.ir.attributes import IntegerAttr
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import INDEX, MemRefType
from terrace.transforms.indices import add, apply, folded
from terrace.transforms.licm import is_harmless
from terrace.transforms.pipelining.loads import contraction_loads
from terrace.transforms.pipelining.plan import KIND
from terrace.transforms.pipelining.trips import trip_count
from terrace.transforms.schedule.tasks import CACHE_LINE, PREFETCH
from terrace.transforms.vectorize.nest import UNROLL

_SHORTEST_PANEL = 256
"""Shorter loops lose more to the addresses than they gain."""
_MOST_PARTS = 16


class _Stream(NamedTuple):
    """A load that walks down a panel of `block`, again on each trip of `strips`."""

    load: vector.TransferRead
    loops: dict[scf.For, int]
    """Those that walk the panel, outermost first, each with its most trips."""
    strips: scf.For
    block: memref.SubView
    share: int
    """The elements that one trip asks for."""

    @property
    def parts(self) -> int:
        return -(-self.load.result.type.size // self.share)


@define_pass("insert-prefetches")
def insert_prefetches(module: Operation, options: NoOptions, context: Context) -> None:
    """Ask the caches early for rows that are marked, and for weights that L2 cannot hold."""
    ops = module.walk()
    for op in ops:
        if isinstance(op, vector.TransferRead | vector.TransferWrite):
            _prefetch_marked(op)
    for launch in (op for op in ops if isinstance(op, gpu.Launch)):
        served: set[memref.SubView] = set()
        for load in (load for loop in launch.find(scf.For) for load in contraction_loads(loop)):
            stream = _stream(launch, load, context.target.l2_bytes)
            if stream and stream.block not in served and _prefetch_next_block(launch, stream):
                served.add(stream.block)
                message = f"the last {stream.parts} strips of rows prefetch the next weights"
                context.remarks.append(Remark(KIND, load.location, message))


def _bytes(type: MemRefType) -> int:
    return type.size * (element_bytes(type.element) or 0) if type.is_static else 0


def _prefetch(b: Builder, buffer: AnyValue, indices: Sequence[Index], write: bool = False) -> None:
    b.add(memref.Prefetch(buffer, [arith.as_value(b, x) for x in indices], write, 2, True))


def _prefetch_marked(op: vector.TransferRead | vector.TransferWrite) -> None:
    ahead, type = op.attributes.pop(PREFETCH, None), op.base.type
    size, is_write = element_bytes(type.element), isinstance(op, vector.TransferWrite)
    if not (isinstance(ahead, IntegerAttr) and isinstance(type, MemRefType) and size and type.rank):
        return
    b = Builder.before(op.parent if isinstance(op.parent, vector.Mask) else op)
    lanes = op.value.type.size if isinstance(op, vector.TransferWrite) else op.result.type.size
    for offset in range(ahead.value, ahead.value + lanes * size, CACHE_LINE):
        _prefetch(b, op.base, [*op.indices[:-1], add(b, op.indices[-1], offset // size)], is_write)


def _stream(launch: gpu.Launch, load: Operation, cache: int) -> _Stream | None:
    if not isinstance(load, vector.TransferRead) or load.result.type.rank != 1:
        return None
    block, width = load.base.producer, load.result.type.size
    if not isinstance(block, memref.SubView) or not block.block or launch.defines(block.source):
        return None
    whole, strips = block.source.typed(MemRefType).type, load.ancestor_in(block.block)
    if not isinstance(strips, scf.For) or not launch.defines(load.base):
        return None
    if whole.layout or whole.rank != len(load.indices) or _bytes(whole) <= cache:
        return None
    # The loops that carry the sums.
    nest = list(takewhile(lambda op: op.values, load.ancestors()))[::-1]
    loops = {op: _most_trips(op) for op in nest if isinstance(op, scf.For) and op is not strips}
    counters = {loop.body.entry.arguments[0] for loop in loops}
    is_panel = counters == set(load.indices[-1 - len(nest) : -1]) and whole.shape[-1] == width
    if (
        not is_panel
        or math.prod(loops.values()) < _SHORTEST_PANEL
        or strips.lower.type is not INDEX
    ):
        return None
    share = -(-width // min(trip_count(strips) or 1, _MOST_PARTS))
    # Trips that are unrolled together make one prefetch, which must be enough for their shares.
    unroll = nest[-1].attributes.get(UNROLL)
    copies = unroll.value if isinstance(unroll, IntegerAttr) else 1
    fits = share < width and copies * share * (element_bytes(whole.element) or 0) <= CACHE_LINE
    return _Stream(load, loops, strips, block, share) if fits else None


def _most_trips(loop: scf.For) -> int:
    """0, unless the loop counts from 0 in ones, up to a known bound."""
    counts = arith.constant_int(loop.lower) == 0 and arith.constant_int(loop.step) == 1
    return (counts and size_bound(folded(loop.upper))) or 0


def _prefetch_next_block(launch: gpu.Launch, stream: _Stream) -> bool:
    load, loops, strips, block, share = stream
    if (corner := _next_corner(launch, block, Builder.before(strips))) is None:
        return False
    body = strips.body.entry
    b = Builder(body, body.first, load.location)
    number = (Dim(0) - Dim(1)) // (arith.constant_int(strips.step) or 1)
    idle = (trip_count(strips) or 0) - stream.parts
    late = apply(b, number - idle, [body.arguments[0], strips.lower])
    part = b.add(arith.MaxSI(arith.as_value(b, late), arith.constant(b, 0))).result
    b, depth = Builder.before(load), len(load.indices) - 1 - len(loops)
    panel = [add(b, x, y) for x, y in zip(corner[:depth], load.indices, strict=False)]
    trip: Expr = Dim(0)
    for position, count in enumerate(loops.values(), 1):
        trip = trip * count + Dim(position)
    along = apply(b, trip * share, [part, *(loop.body.entry.arguments[0] for loop in loops)])
    _prefetch(b, block.source, [*panel, *corner[depth:-1], along])
    return True


def _next_corner(launch: gpu.Launch, block: memref.SubView, b: Builder) -> list[Index] | None:
    """The block's offsets on the next trip of the loop round it, or else in the next task."""
    offsets, task = mix(block.static_offsets, block.offsets), launch.body.entry.arguments[0]
    needed = dict.fromkeys(x for x in offsets if isinstance(x, Value))
    pending = list(needed)
    for value in pending:
        if (op := value.producer) and launch.defines(value):
            if op.regions or not is_harmless(op):
                return None
            fresh = [x for x in op.operands if x not in needed]
            needed.update(dict.fromkeys(fresh))
            pending += fresh
    if task not in needed:
        return None
    following = {task: arith.as_value(b, add(b, task, 1))}
    if isinstance(outer := block.parent, scf.For) and outer.lower.type is INDEX:
        counter = outer.body.entry.arguments[0]
        then = arith.as_value(b, add(b, counter, outer.step))
        more = b.add(arith.CmpI("slt", then, outer.upper)).result
        following[counter] = b.add(arith.Select(more, then, outer.lower)).result
        following[task] = b.add(arith.Select(more, task, following[task])).result
    b.copy([op for op in launch.walk() if any(x in needed for x in op.values)], following)
    return [following.get(x, x) if isinstance(x, Value) else x for x in offsets]
