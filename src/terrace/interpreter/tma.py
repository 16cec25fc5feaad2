"""Rules for barriers in memory, and for the copy engine's boxes.

Data lands as late as it may: a load's when a thread has waited for its barrier's phase, and a
store's when its thread has waited for it. Reading it sooner traps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from terrace.dialects import nvgpu, nvvm
from terrace.errors import UnsupportedError
from terrace.interpreter.gpu import TOKEN
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.threads import Block, Thread, thread_of
from terrace.interpreter.values import Shape, Trap, observed, require_equal, take, updated
from terrace.ir import Operation
from terrace.ir.types import OpaqueType

_Slices = tuple[slice, ...]


class _Barrier:
    def __init__(self, count: int) -> None:
        self.count, self.phase, self.pending, self.bytes = count, 0, count, 0
        self.copies: list[tuple[int, Buffer, Any]] = []
        """Those in flight, each with the phase that it belongs to."""

    def signal(self, arrivals: int, bytes: int) -> None:
        self.pending, self.bytes = self.pending - arrivals, self.bytes + bytes
        if self.pending < 0:
            raise Trap(f"is one arrival too many at a barrier that counts {self.count}")
        if self.pending == 0 and self.bytes < 0:
            raise Trap(f"leaves a barrier with {-self.bytes} more bytes than it expects")
        if self.pending == self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count

    def wait(self, me: Thread, parity: int) -> None:
        def why() -> str:
            return f"phase {self.phase} lacks {self.pending} arrivals and {self.bytes} bytes"

        if self.phase % 2 == parity:
            phase = self.phase
            me.wait(lambda: self.phase > phase, why)
        while self.copies and self.copies[0][0] < self.phase:
            _, target, data = self.copies.pop(0)
            target[...] = data


def _barriers(block: Block, group: Operation, index: Any) -> dict[int, _Barrier]:
    """A group is known by the op that made it, which is the same in every block."""
    count = nvgpu.barrier_count(group.values[0].typed(OpaqueType).type)
    if not 0 <= observed(index) < count:
        raise Trap(f"is out of bounds: it takes barrier {index} of {count}")
    if not block.alive:
        raise Trap("reaches into a block that has ended", "end with a barrier for the cluster")
    return block.objects.setdefault(group, {})


def _barrier(block: Block, group: Operation, index: Any) -> _Barrier:
    if found := _barriers(block, group, index).get(int(index)):
        return found
    raise Trap("uses a barrier that is not set up", "let one thread init it, and the others wait")


def _is_off(
    frame: Frame, op: nvgpu.BarrierCount | nvgpu.TmaAsyncLoad | nvgpu.TmaAsyncStore
) -> bool:
    return op.predicate is not None and not observed(frame.values[op.predicate])


@rule("nvgpu.mbarrier.create")
def create(op: Operation) -> Run:
    return giving(op)


@rule(nvgpu.BarrierCount)
def count(op: nvgpu.BarrierCount) -> Run:
    def run(frame: Frame, group: Operation, count: Any, index: Any, *_: Any) -> None:
        if _is_off(frame, op):
            return
        block, count = thread_of(frame).block, int(observed(count))
        if op.name.endswith("init"):
            _barriers(block, group, index)[int(index)] = _Barrier(count)
        else:
            _barrier(block, group, index).signal(1, count)

    return run


@rule("nvgpu.mbarrier.arrive")
def arrive(op: Operation) -> Run:
    is_remote = "terrace.remote" in op.attributes

    def run(frame: Frame, group: Operation, index: Any) -> Any:
        me = thread_of(frame)
        cluster = me.block.cluster
        block = cluster[me.places["thread_id"][0] % len(cluster)] if is_remote else me.block
        _barrier(block, group, index).signal(1, 0)
        return TOKEN

    return run


@rule(nvgpu.MBarrierTryWaitParity)
def wait(op: nvgpu.MBarrierTryWaitParity) -> Run:
    def run(frame: Frame, group: Operation, parity: Any, _: Any, index: Any) -> None:
        me = thread_of(frame)
        _barrier(me.block, group, index).wait(me, int(observed(parity)) & 1)

    return run


class _Map(NamedTuple):
    array: Buffer
    box: Shape

    def overlap(self, tile: Buffer, coordinates: Sequence[Any]) -> tuple[_Slices, _Slices]:
        """Where a box meets the array, in the box and in the array. Coordinates are reversed."""
        require_equal("its box and its buffer", self.box, tile.shape)
        in_box, in_array = list[slice](), list[slice]()
        corner = [int(observed(each)) for each in reversed(coordinates)]
        for first, count, size in zip(corner, self.box, self.array.shape, strict=True):
            low = max(first, 0)
            high = max(min(first + count, size), low)
            in_box.append(slice(low - first, high - first))
            in_array.append(slice(low, high))
        return tuple(in_box), tuple(in_array)


@rule(nvgpu.TmaCreateDescriptor)
def describe(op: nvgpu.TmaCreateDescriptor) -> Run:
    def run(_: Frame, array: Buffer, *box: Any) -> Any:
        if len(box) != len(array.shape):
            raise Trap(f"has a box of rank {len(box)} for a buffer of rank {len(array.shape)}")
        return _Map(array, tuple(int(observed(size)) for size in box))

    return run


def _counterpart(tile: Buffer, own: Block, other: Block) -> Buffer:
    """The same part of another block's shared memory."""
    pairs = zip(own.shared, other.shared, strict=True)
    theirs = next((b.allocation for a, b in pairs if a.allocation is tile.allocation), None)
    if theirs is None:
        fix = "copy to a workgroup buffer of the launch, or to its dynamic shared memory"
        raise UnsupportedError("cannot find its target in the other blocks", fix=fix)
    return Buffer(
        theirs, (tile.dtype, tile.inner), tile.shape, tile.strides, tile.offset, tile.base
    )


@rule(nvgpu.TmaAsyncLoad)
def load(op: nvgpu.TmaAsyncLoad) -> Run:
    rank = len(op.coordinates)

    def run(frame: Frame, tile: Buffer, group: Operation, map: _Map, *rest: Any) -> None:
        if _is_off(frame, op):
            return
        own, (in_box, in_array) = thread_of(frame).block, map.overlap(tile, rest[:rank])
        data = updated(np.zeros(tile.shape, tile.dtype), in_box, take(map.array, in_array))
        targets = {own: tile}
        if op.multicast_mask:
            if not 0 < (mask := int(observed(rest[rank + 1]))) < 1 << len(own.cluster):
                raise Trap(f"has the mask {mask:#b} in a cluster of {len(own.cluster)} blocks")
            blocks = (block for bit, block in enumerate(own.cluster) if mask >> bit & 1)
            targets = {block: _counterpart(tile, own, block) for block in blocks}
        for block, target in targets.items():
            barrier = _barrier(block, group, rest[rank])
            target.reserve(..., op)
            barrier.copies.append((barrier.phase, target, data))
            barrier.signal(0, -tile.data.nbytes)

    return run


class _Store(NamedTuple):
    group: int
    tile: Buffer
    before: bytes
    array: Buffer
    place: _Slices
    data: Any


class _Stores:
    """One thread's. What it has not waited for lands when it ends."""

    def __init__(self, thread: Thread) -> None:
        self.committed, self.reading, self.writing = 0, list[_Store](), list[_Store]()
        thread.at_end.append(self._end)

    def wait(self, pending: int, only_reads: bool) -> None:
        while self.reading and self.reading[0].group < self.committed - pending:
            self.writing.append(store := self.reading.pop(0))
            if store.tile.data.tobytes() != store.before:
                fix = "wait for the store's group before its buffer is used again"
                raise Trap("comes too late: a store's source was overwritten in flight", fix)
        while not only_reads and self.writing and self.writing[0].group < self.committed - pending:
            store = self.writing.pop(0)
            store.array[store.place] = store.data

    def _end(self) -> None:
        if self.reading:
            fix = "commit the store, and wait for its group"
            raise Trap("has a thread that ends while a store still reads shared memory", fix)
        self.wait(0, only_reads=False)


@rule(nvgpu.TmaAsyncStore)
def store(op: nvgpu.TmaAsyncStore) -> Run:
    def run(frame: Frame, tile: Buffer, map: _Map, *rest: Any) -> None:
        if _is_off(frame, op):
            return
        stores = thread_of(frame).state(_Stores)
        in_box, place = map.overlap(tile, rest[: len(op.coordinates)])
        before, data = tile.data.tobytes(), take(tile, in_box)
        stores.reading.append(_Store(stores.committed, tile, before, map.array, place, data))
        map.array.reserve(place, op)

    return run


@rule("nvvm.cp.async.bulk.commit.group")
def commit(op: Operation) -> Run:
    def run(frame: Frame) -> None:
        thread_of(frame).state(_Stores).committed += 1

    return run


@rule(nvvm.BulkWait)
def wait_for_stores(op: nvvm.BulkWait) -> Run:
    def run(frame: Frame) -> None:
        thread_of(frame).state(_Stores).wait(op.group, op.read)

    return run
