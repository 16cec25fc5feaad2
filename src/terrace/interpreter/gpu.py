"""Rules for launches. Clusters run in turn, and so do a cluster's threads between barriers."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from terrace.dialects import func, gpu, nvgpu, nvvm
from terrace.errors import UnsupportedError
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.memory import Buffer, allocate
from terrace.interpreter.memref import free
from terrace.interpreter.threads import WARP, Block, Thread, in_step, thread_of
from terrace.interpreter.values import Shape, Trap, checked_shape, fill_in, observed, require_equal
from terrace.ir import AnyValue, Operation, Region
from terrace.ir.types import DYNAMIC, I8, MemRefType
from terrace.printing import printf_text

TOKEN = object()
"""Everything happens at once, so an asynchronous op's token says nothing."""
_WAITING = gpu.Barrier, gpu.Shuffle, nvvm.Signal, nvgpu.MBarrierTryWaitParity
_CALLS = func.Call, func.CallIndirect


def _coordinates(sizes: Shape, steps: Shape = (1, 1, 1)) -> list[Shape]:
    """The points of a box, with x varying fastest."""
    if 0 in sizes:
        return []
    ranges = [range(0, size, step) for size, step in zip(sizes, steps, strict=True)]
    return [point[::-1] for point in itertools.product(*ranges[::-1])]


def _attributions(arguments: Sequence[AnyValue], op: Operation) -> list[Buffer]:
    types = [argument.typed(MemRefType).type for argument in arguments]
    if unknown := [type for type in types if not type.is_static]:
        fix = "use gpu.dynamic_shared_memory"
        raise UnsupportedError(f"has a buffer of {unknown[0]}, which has no fixed size", fix=fix)
    return [allocate(type, checked_shape(type.shape), "stack", op) for type in types]


def _launch(
    frame: Frame,
    op: gpu.Launching,
    owner: gpu.Launch | gpu.Func,
    count: int,
    arguments: Callable[[Thread], Sequence[Any]],
) -> Any:
    """Run a body whose first `count` arguments are followed by workgroup and private buffers."""

    def sizes(*values: AnyValue | None) -> Shape:
        return checked_shape(frame.values[value] if value else 1 for value in values)

    grid, block = sizes(*op.grid_and_block[:3]), sizes(*op.grid_and_block[3:])
    cluster = sizes(op.cluster_x, op.cluster_y, op.cluster_z)
    dynamic_size = sizes(op.dynamic_shared_memory_size) if op.dynamic_shared_memory_size else (0,)
    body: Region = owner.body
    attributions, split = body.entry.arguments[count:], owner.workgroup_attributions
    captured = {value: frame.values[value] for value in owner.captures()}
    may_wait = any(isinstance(each, _WAITING + _CALLS) for each in owner.walk())
    if 0 in cluster or any(size % part for size, part in zip(grid, cluster, strict=True)):
        raise Trap(f"has a grid of {grid}, which clusters of {cluster} do not fill")

    def run(thread: Thread) -> None:
        inner = Frame(frame.machine, thread)
        inner.values.update(captured.items())
        private = _attributions(attributions[split:], owner)
        inner.run_scope(body, [*arguments(thread), *thread.block.shared[:-1], *private])
        for action in thread.at_end:
            action()
        thread.block.alive -= 1

    def threads_of(block_id: Shape, blocks: list[Block]) -> list[Thread]:
        memory = allocate(MemRefType((DYNAMIC,), I8), dynamic_size, "stack", op)
        shared = [*_attributions(attributions[:split], owner), memory]
        blocks.append(Block(shared, blocks, math.prod(block)))
        places = (_places(grid, block, cluster, block_id, t) for t in _coordinates(block))
        threads = [Thread(place, blocks[-1], number) for number, place in enumerate(places)]
        for thread in threads:
            first = thread.number // WARP * WARP
            thread.warp = threads[first : first + WARP]
        return threads

    for corner in _coordinates(grid, cluster):
        blocks, threads = list[Block](), list[Thread]()
        for step in _coordinates(cluster):
            threads += threads_of(tuple(map(operator.add, corner, step)), blocks)
        if may_wait and len(threads) > 1:
            in_step(threads, run)
        else:
            for thread in threads:
                run(thread)
    return TOKEN


def _places(
    grid: Shape, block: Shape, cluster: Shape, block_id: Shape, thread_id: Shape
) -> dict[str, Shape]:
    """The first entries are in the order of a launch's arguments."""
    return {
        "block_id": block_id,
        "thread_id": thread_id,
        "grid_dim": grid,
        "block_dim": block,
        "cluster_id": tuple(b // c for b, c in zip(block_id, cluster, strict=True)),
        "cluster_dim_blocks": cluster,
        "cluster_dim": tuple(g // c for g, c in zip(grid, cluster, strict=True)),
        "cluster_block_id": tuple(b % c for b, c in zip(block_id, cluster, strict=True)),
        "global_id": tuple(b * n + t for b, n, t in zip(block_id, block, thread_id, strict=True)),
    }


@rule(gpu.Launch)
def launch(op: gpu.Launch) -> Run:
    count = op.index_count

    def arguments(thread: Thread) -> list[Any]:
        return [np.int64(n) for place in thread.places.values() for n in place][:count]

    def run(frame: Frame, *_: Any) -> Any:
        return _launch(frame, op, op, count, arguments)

    return run


@rule(gpu.LaunchFunc)
def launch_func(op: gpu.LaunchFunc) -> Run:
    def run(frame: Frame, *_: Any) -> Any:
        kernel = frame.machine.lookup(op, *op.kernel)
        if not isinstance(kernel, gpu.Func):
            raise UnsupportedError("launches a kernel that is not a gpu.func")
        given = [frame.values[value] for value in op.kernel_operands]
        return _launch(frame, op, kernel, len(given), lambda _: given)

    return run


@rule(gpu.Coordinate)
def coordinate(op: gpu.Coordinate) -> Run:
    name, axis = op.name.removeprefix("gpu."), "xyz".index(op.dimension)

    def run(frame: Frame) -> Any:
        return np.int64(thread_of(frame).places[name][axis])

    return run


@rule(gpu.Barrier)
def barrier(op: gpu.Barrier) -> Run:
    def run(frame: Frame) -> Any:
        me = thread_of(frame)
        me.meet(0, lambda: me.block.alive)

    return run


@rule(gpu.Shuffle)
def shuffle(op: gpu.Shuffle) -> Run:
    def run(frame: Frame, value: Any, offset: Any, width: Any) -> list[Any]:
        me, by = thread_of(frame), int(observed(offset))
        (mine := me.offered.setdefault(op, [])).append(value)
        me.wait()
        own = me.number % WARP
        lane = {"xor": own ^ by, "up": own - by, "down": own + by, "idx": by}[op.mode]
        if not 0 <= lane < min(observed(width), len(me.warp)):
            return [value, np.bool_(False)]
        if len(theirs := me.warp[lane].offered.get(op, [])) < len(mine):
            raise Trap(f"reads lane {lane}, which has not reached it")
        return [theirs[len(mine) - 1], np.bool_(True)]

    return run


@rule(gpu.DynamicSharedMemory)
def dynamic_shared_memory(op: gpu.DynamicSharedMemory) -> Run:
    def run(frame: Frame) -> Any:
        return thread_of(frame).block.shared[-1]

    return run


@rule(gpu.Printf)
def printf(op: gpu.Printf) -> Run:
    def run(frame: Frame, *arguments: Any) -> None:
        frame.machine.write(printf_text(op.format, list(map(observed, arguments))))

    return run


@rule(gpu.Wait, gpu.Registration, gpu.SetDefaultDevice)
def nothing(op: Operation) -> Run:
    """The host and the device share one memory, and nothing is ever in flight."""
    return giving(TOKEN)


@rule(gpu.Alloc)
def alloc(op: gpu.Alloc) -> Run:
    type, first_size = op.memref.type, len(op.async_dependencies)

    def run(frame: Frame, *operands: Any) -> list[Any]:
        shape = checked_shape(fill_in(type.shape, operands[first_size:]))
        return [frame.own(allocate(type, shape, "heap", op)), TOKEN][: len(op.values)]

    return run


@rule(gpu.Dealloc)
def dealloc(op: gpu.Dealloc) -> Run:
    def run(frame: Frame, *operands: Any) -> Any:
        free(frame, operands[-1], op)
        return TOKEN

    return run


@rule(gpu.Memcpy, gpu.Memset)
def overwrite(op: gpu.Memcpy | gpu.Memset) -> Run:
    def run(_: Frame, *operands: Any) -> Any:
        target, source = operands[-2:]
        if isinstance(source, Buffer):
            require_equal("its source and its target", source.shape, target.shape)
            source = source[...]
        target[...] = source
        return TOKEN

    return run
