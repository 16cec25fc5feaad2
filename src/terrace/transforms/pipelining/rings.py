"""Lower an `Exchange` to TMA copies into a ring of buffers, each with a full and an empty barrier.

    for i:                           fill(0); fill(1)
      copy(i -> tile)                for i:
      barrier                =>        wait(full[i mod 3])
      sums += contract(tile)           sums += contract(tile[i mod 3])
      barrier                          wait(all but 1 contraction)
                                       arrive(empty[(i - 1) mod 3])
                                       fill(i + 2)
                                     wait(all); arrive(empty[the last])

In `fill(i)` one thread waits for the empty barrier, tells the full one how many bytes to expect,
and starts the copies.

A buffer's place in the ring, and the parity of its round, are carried through all the loops round
the exchange, so the barriers are set up only once. In the first round the wait for an empty buffer
asks for the parity of the round before, which a new barrier counts as complete.
"""

from collections.abc import Sequence
from typing import NamedTuple

from terrace.dialects import arith, gpu, nvgpu, nvvm, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.affine import Dim
from terrace.ir.attributes import UNIT
from terrace.ir.types import I1, I16, I32, INDEX, MemRefType
from terrace.transforms.gpu import build, marks
from terrace.transforms.gpu.boxes import Boxes, panel_width
from terrace.transforms.indices import apply
from terrace.transforms.pipelining.exchanges import Copy, Exchange
from terrace.transforms.pipelining.rotation import add_leading_index, carry, following_slot, hand_on

_TICKS = 10_000_000
"""How long a thread may sleep before it looks again."""


class Turn(NamedTuple):
    slot: AnyValue
    parity: AnyValue


class Setup:
    """What a launch does before its first exchange, and after its last."""

    def __init__(self, launch: gpu.Launch) -> None:
        b, thread = build.start_of(launch), build.thread_id(launch)
        self.cluster = arith.constant_int(launch.cluster_x or 1) or 1
        self.leads = build.is_zero(b, thread)
        self.lane = arith.as_value(b, apply(b, Dim(0) % build.WARP, [thread]))
        self.rank = apply(b, Dim(0) % self.cluster, [build.block_id(launch)])
        fence = build.branch(b, self.leads).add(nvvm.FenceBarrierInit())
        assert fence.parent
        self.b, self.once = Builder.before(fence.parent), Builder.before(fence)
        """They add to what all threads do first, and to what one does before the others go on."""
        if self.cluster == 1:
            b.add(gpu.Barrier())
            return
        # No block may send to another that has not set up its barriers yet, or that has ended.
        for place in b, Builder.before(launch.body.entry.terminator):
            place.add(nvvm.ClusterArrive())
            place.add(nvvm.ClusterWait())

    def barriers(self, count: int, arrivals: int) -> AnyValue:
        made, b = self.b.add(nvgpu.MBarrierCreate(nvgpu.barriers_type(count))).result, self.once
        for slot in range(count):
            b.add(nvgpu.MBarrierInit(made, arith.constant(b, arrivals), arith.constant(b, slot)))
        return made


class Ring:
    """Making one rewrites the exchange. `filling` is then the op that may run ahead."""

    def __init__(self, found: Exchange, setup: Setup, stages: int) -> None:
        self._found, self._setup, self._stages = found, setup, stages
        shares = any(marks.MULTICAST in copy.read.attributes for copy in found.copies)
        self._blocks = setup.cluster if shares else 1
        self._full = setup.barriers(stages, 1)
        self._empty = setup.barriers(stages, found.threads // build.WARP * self._blocks)
        self._signals = _below(setup.b, setup.lane, self._blocks)
        self.overlaps = stages > 1 and self._only_accumulates()
        """Whether a trip's contractions are still under way when the next trip starts."""

        first = Turn(arith.constant(setup.b, 0, I32), arith.constant(setup.b, 0, I1))
        using = filling = self._count(first, found.loops)
        if stages > 1:  # With a count of its own, so that none is handed from stage to stage.
            loop = found.loops[-1]
            filling = self._count(Turn(*loop.inits[-2:]), [loop])
        for copy in found.copies:
            type = copy.tile.typed(MemRefType).type
            copy.tile.retype(type.with_shape((stages, *type.shape)))
        self.filling = self._fill(filling)
        self._use(using)
        for op in *(op for copy in found.copies for op in copy[::-1]), found.opening, found.closing:
            op.erase()

    def _only_accumulates(self) -> bool:
        """Whether the tiles go only into sums that nothing else in the loop looks at."""
        found, body = self._found, self._found.loops[-1].body.entry
        users = {user for read in found.readers for user in read.values[0].users}
        if len(users) != 1 or [*users] != found.contractions or found.closing.next is not body.last:
            return False
        (op,) = found.contractions
        acc, uses = op.operands[2], [(use.op, use.index) for use in op.values[0].uses]
        carried = acc.owner is body and len(acc.uses) == 1 and uses == [(body.last, acc.index - 1)]
        return carried and all(each.producer in found.readers for each in op.operands[:2])

    def _count(self, turn: Turn, loops: Sequence[scf.For]) -> Turn:
        """Carry a turn through a nest, and move it on once in each trip of the innermost loop."""
        for outer, loop in zip([None, *loops], loops, strict=False):
            carried = Turn(carry(loop, turn.slot, "slot"), carry(loop, turn.parity, "parity"))
            for argument, result in zip(turn, loop.results[-2:], strict=True) if outer else ():
                hand_on(argument, result)
            turn = carried
        if loops:
            b = Builder.before(self._found.closing)
            slot, wraps = following_slot(b, turn.slot, self._stages)
            hand_on(turn.slot, slot)
            hand_on(turn.parity, b.add(arith.XOrI(turn.parity, wraps)).result)
        return turn

    def _fill(self, turn: Turn) -> Operation:
        b = build.branch(Builder.before(self._found.opening), self._setup.leads)
        slot = b.add(arith.IndexCast(turn.slot, INDEX)).result
        earlier = b.add(arith.XOrI(turn.parity, arith.constant(b, 1, I1))).result
        _wait(b, self._empty, slot, earlier)
        size = sum(build.bytes_of(copy.tile) for copy in self._found.copies) // self._stages
        b.add(nvgpu.MBarrierExpectTx(self._full, arith.constant(b, size), slot))
        for copy in self._found.copies:
            self._load(b, copy, slot)
        assert b.block.parent
        b.block.parent.attributes[marks.PRODUCER] = UNIT
        return b.block.parent

    def _load(self, b: Builder, copy: Copy, slot: AnyValue) -> None:
        """Each block of a cluster loads a part of a tile that they share, and sends it to all."""
        type, rank = copy.read.result.type, self._setup.rank
        (rows, columns), width = type.shape, panel_width(type)
        blocks = self._blocks if marks.MULTICAST in copy.read.attributes else 1
        top: Index = 0
        first: Index = 0
        if columns % (width * blocks) == 0:
            columns //= blocks
            first = apply(b, Dim(0) * (columns * (blocks > 1)), [rank])
        elif rows % (8 * blocks) == 0:
            rows //= blocks
            top = apply(b, Dim(0) * rows, [rank])
        else:
            blocks = 1
        boxes = Boxes(self._setup.b, copy.read, rows)
        self._setup.once.add(nvgpu.TmaPrefetchDescriptor(boxes.descriptor))
        mask = arith.constant(b, 2**blocks - 1, I16) if blocks > 1 else None
        for step in range(0, columns, width):
            left = apply(b, Dim(0) + step, [first])
            target = boxes.view(b, copy.tile, [slot, top, left])
            at = boxes.coordinates(b, copy.read, top, left)
            b.add(nvgpu.TmaAsyncLoad(target, self._full, boxes.descriptor, at, slot, mask))

    def _use(self, turn: Turn) -> None:
        found, b = self._found, Builder.before(self._found.opening)
        slot = b.add(arith.IndexCast(turn.slot, INDEX)).result
        _wait(b, self._full, slot, turn.parity)
        for read in found.readers:
            assert isinstance(read, vector.TransferRead)
            add_leading_index(read, slot)
        b = Builder.before(found.closing)
        if not self.overlaps:
            b.add(nvvm.WgmmaWait(0))
            self._release(b, turn.slot, self._signals)
            return
        loop = found.loops[-1]
        found.contractions[0].attributes[marks.ASYNC] = UNIT
        previous = carry(loop, arith.constant(self._setup.b, 0, I32), "previous")
        owes = carry(loop, arith.constant(self._setup.b, 0, I1), "owes")
        hand_on(previous, turn.slot)
        hand_on(owes, self._signals)
        b.add(nvvm.WgmmaWait(1))
        self._release(b, previous, owes)
        b = Builder.after(loop)
        b.add(nvvm.WgmmaWait(0))
        self._release(b, *loop.results[-2:])

    def _release(self, b: Builder, slot: AnyValue, signals: AnyValue) -> None:
        """The wait before this has brought the warp together, so one lane speaks for it."""
        b = build.branch(b, signals)
        slot = b.add(arith.IndexCast(slot, INDEX)).result
        op = b.add(nvgpu.MBarrierArrive(self._empty, slot, nvgpu.BARRIER_TOKEN))
        if self._blocks > 1:
            op.attributes[marks.REMOTE] = UNIT


def _below(b: Builder, x: AnyValue, limit: int) -> AnyValue:
    return b.add(arith.CmpI("slt", x, arith.constant(b, limit))).result


def _wait(b: Builder, barriers: AnyValue, slot: AnyValue, parity: AnyValue) -> None:
    b.add(nvgpu.MBarrierTryWaitParity(barriers, parity, arith.constant(b, _TICKS), slot))
