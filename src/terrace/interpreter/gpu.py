"""Rules for launches. Blocks run in turn, and so do a block's threads between barriers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from terrace.dialects import func, gpu
from terrace.errors import UnsupportedError
from terrace.interpreter.coroutine import Coroutine
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer, allocate
from terrace.interpreter.memref import free
from terrace.interpreter.values import Shape, Trap, checked_shape, fill_in, observed, require_equal
from terrace.ir import AnyValue, Operation, Region
from terrace.ir.types import DYNAMIC, I8, MemRefType
from terrace.printing import printf_text

TOKEN = object()
"""Everything happens at once, so an asynchronous op's token says nothing."""
_WARP = 32


@dataclass
class Thread:
    """Where in a launch a frame runs. `places` is by the name of the op that asks."""

    places: dict[str, Shape]
    dynamic_memory: Buffer
    """The block's dynamic shared memory."""
    wait: Callable[[], None] = lambda: None
    """Lets the block's other threads run."""
    at_barrier: bool = False
    warp: "Sequence[Thread]" = ()
    lane: int = 0
    offered: dict[Operation, list[Any]] = field(default_factory=dict[Operation, list[Any]])
    """What it has handed to each shuffle so far."""
    copies: list[list[tuple[Buffer, Any, Any]]] = field(default_factory=lambda: [[]])
    """Its asynchronous copies in flight, by group. The last group is still open."""


def _in_step(threads: Sequence[Thread], run: Callable[[Thread], None]) -> None:
    """Run each thread up to its next barrier, in turn, until all have finished."""
    waiting: list[Coroutine] = []
    try:
        for thread in threads:
            waiting.append(Coroutine(lambda thread=thread: run(thread)))
            thread.wait = waiting[-1].pause
        alive = list(zip(threads, waiting, strict=True))
        while alive:
            for thread, coroutine in [pair for pair in alive if not pair[0].at_barrier] or alive:
                thread.at_barrier = False
                coroutine.resume()
            alive = [pair for pair in alive if not pair[1].is_done]
    finally:
        for coroutine in waiting:
            coroutine.abandon()


def _coordinates(sizes: Shape) -> list[Shape]:
    return [point[::-1] for point in itertools.product(*map(range, sizes[::-1]))]


def _attributions(arguments: Sequence[AnyValue], op: Operation) -> list[Buffer]:
    types = [argument.typed(MemRefType).type for argument in arguments]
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

    grid, block = sizes(op.grid_x, op.grid_y, op.grid_z), sizes(op.block_x, op.block_y, op.block_z)
    cluster = sizes(op.cluster_x, op.cluster_y, op.cluster_z)
    dynamic_size = sizes(op.dynamic_shared_memory_size) if op.dynamic_shared_memory_size else (0,)
    body: Region = owner.body
    attributions, split = body.entry.arguments[count:], owner.workgroup_attributions
    captured = {value: frame.values[value] for value in owner.captures()}
    may_wait = any(isinstance(i, gpu.Barrier | gpu.Shuffle | func.Call) for i in owner.walk())
    shared: list[Buffer] = []

    def run(thread: Thread) -> None:
        inner = Frame(frame.machine, thread)
        inner.values.update(captured.items())
        private = _attributions(attributions[split:], owner)
        inner.run_scope(body, [*arguments(thread), *shared, *private])

    for block_id in _coordinates(grid):
        shared[:] = _attributions(attributions[:split], owner)
        memory = allocate(MemRefType((DYNAMIC,), I8), dynamic_size, "stack", op)
        places = (_places(grid, block, cluster, block_id, t) for t in _coordinates(block))
        threads = [Thread(place, memory) for place in places]
        for number, thread in enumerate(threads):
            thread.lane = number % _WARP
            thread.warp = threads[number - thread.lane :][:_WARP]
        if may_wait and len(threads) > 1:
            _in_step(threads, run)
        else:
            for thread in threads:
                run(thread)
    return TOKEN


def _places(
    grid: Shape, block: Shape, cluster: Shape, block_id: Shape, thread_id: Shape
) -> dict[str, Shape]:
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
    count = 18 if op.cluster_x else 12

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


def thread_of(frame: Frame) -> Thread:
    if frame.thread is None:
        raise Trap("runs outside a launch")
    return frame.thread


@rule(gpu.Coordinate)
def coordinate(op: gpu.Coordinate) -> Run:
    name, axis = op.name.removeprefix("gpu."), "xyz".index(op.dimension)

    def run(frame: Frame) -> Any:
        return np.int64(thread_of(frame).places[name][axis])

    return run


@rule(gpu.Barrier)
def barrier(op: gpu.Barrier) -> Run:
    def run(frame: Frame) -> Any:
        thread_of(frame).at_barrier = True
        return thread_of(frame).wait()

    return run


@rule(gpu.Shuffle)
def shuffle(op: gpu.Shuffle) -> Run:
    def run(frame: Frame, value: Any, offset: Any, width: Any) -> list[Any]:
        me, by = thread_of(frame), int(observed(offset))
        (mine := me.offered.setdefault(op, [])).append(value)
        me.wait()
        lane = {"xor": me.lane ^ by, "up": me.lane - by, "down": me.lane + by, "idx": by}[op.mode]
        if not 0 <= lane < min(observed(width), len(me.warp)):
            return [value, np.bool_(False)]
        if len(theirs := me.warp[lane].offered.get(op, [])) < len(mine):
            raise Trap(f"reads lane {lane}, which has not reached it")
        return [theirs[len(mine) - 1], np.bool_(True)]

    return run


@rule(gpu.DynamicSharedMemory)
def dynamic_shared_memory(op: gpu.DynamicSharedMemory) -> Run:
    def run(frame: Frame) -> Any:
        return thread_of(frame).dynamic_memory

    return run


@rule(gpu.Printf)
def printf(op: gpu.Printf) -> Run:
    def run(frame: Frame, *arguments: Any) -> None:
        frame.machine.write(printf_text(op.format, list(map(observed, arguments))))

    return run


@rule(gpu.Wait, gpu.Registration, gpu.SetDefaultDevice)
def nothing(op: Operation) -> Run:
    """The host and the device share one memory, and nothing is ever in flight."""

    def run(_: Frame, *operands: Any) -> Any:
        return TOKEN

    return run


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
