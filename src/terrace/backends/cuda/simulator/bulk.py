"""Rules for the copy engine (TMA): boxes of tensors and runs of bytes, to and from shared memory.

A copy happens at once, but its accesses count as lasting until its mbarrier's phase completes, or
until its thread has waited for its group.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from terrace.backends.cuda import tensor_maps
from terrace.backends.cuda.simulator.accesses import gather, scatter
from terrace.backends.cuda.simulator.clocks import swizzled
from terrace.backends.cuda.simulator.decoding import TYPES, Decoder, Run, rule
from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import WARP, Access, Agent, Array
from terrace.backends.cuda.simulator.lanes import RANK, WINDOWS, Lanes
from terrace.backends.cuda.simulator.mbarriers import Mbarriers
from terrace.backends.cuda.simulator.memory import WORDS

_WORD = TYPES["u32"]


class _Box(NamedTuple):
    """The 16-byte pieces of a copy, in the order that they have in shared memory."""

    addresses: Array
    lengths: Array
    """How many bytes of each lie inside the array."""
    element: int
    span: int
    """The swizzle, or 16 for none."""
    alignment: int

    def in_global(self, lanes: Lanes, lane: int, agent: Agent) -> Iterator[tuple[Access, Array]]:
        """Accesses, each with the words of the box that it takes."""
        if (whole := np.flatnonzero(self.lengths == 16)).size:
            yield lanes.by_agent(self.addresses[whole], 16, lane, agent), whole
        bytes = np.arange(0, 16, self.element)
        pieces, places = np.nonzero(self.lengths[:, None] % 16 > bytes)
        if pieces.size:
            access = lanes.by_agent(
                self.addresses[pieces] + bytes[places], self.element, lane, agent
            )
            yield access, pieces * bytes.size + places

    def in_shared(self, lanes: Lanes, lane: int, agent: Agent, start: int) -> Access:
        if start % self.alignment:
            message = f"is misaligned: its shared address is no multiple of {self.alignment}"
            raise Fault("alignment", message, lane)
        addresses = swizzled(start + 16 * np.arange(self.addresses.size), self.span)
        return lanes.by_agent(addresses, 16, lane, agent)


Boxes = Callable[[Lanes, int], _Box]


def _tensor_map(lanes: Lanes, lane: int, address: int) -> tensor_maps.TensorMap:
    if address % tensor_maps.ALIGNMENT:
        message = f"is misaligned: its tensor map is at no multiple of {tensor_maps.ALIGNMENT}"
        raise Fault("alignment", message, lane)
    if (offset := address - WINDOWS["param"]) >= 0:
        encoded = lanes.launch.parameters[offset : offset + tensor_maps.SIZE]
    else:
        access = lanes.by_agent(address + np.arange(0, tensor_maps.SIZE, 16), 16, lane, None)
        encoded = gather(lanes, "global", access, watched=False).tobytes()
    if found := tensor_maps.unpacked(encoded.ljust(tensor_maps.SIZE)):
        return found
    raise Fault("unwritten", "is given an address that holds no tensor map", lane)


def _tensor_boxes(d: Decoder, operand: str, stores: bool) -> Boxes:
    rank = int(d.need("1d", "2d", "3d", "4d", "5d")[0])
    d.take("tile")
    base, _, corner = operand.strip("[]").partition(",")
    address, reads = d.address(base), [d.reader(n, TYPES["s32"]) for n in d.elements(corner, rank)]

    def box(lanes: Lanes, lane: int) -> _Box:
        map = _tensor_map(lanes, lane, lanes.of(address, lane))
        corner, row = [lanes.of(read, lane) for read in reads], map.box[0] * map.element
        if len(map.sizes) != rank:
            raise Fault("bounds", f"is given a tensor map of {len(map.sizes)} dimensions", lane)
        if row < map.swizzle:
            raise d.unknown()
        if corner[0] * map.element % 16:
            message = "is misaligned: its box starts at no multiple of 16 bytes along a row"
            raise Fault("alignment", message, lane)
        if stores and min(corner) < 0:
            raise Fault("bounds", f"stores a box at the negative coordinates {corner}", lane)
        addresses = corner[0] * map.element + np.arange(0, row, 16)
        lengths = np.clip(map.sizes[0] * map.element - addresses, 0, 16) * (addresses >= 0)
        outer = zip(corner[1:], map.box[1:], map.sizes[1:], map.strides, strict=True)
        for first, count, size, stride in outer:
            indices = np.arange(first, first + count)[:, None]
            addresses = (indices * stride + addresses).reshape(-1)
            lengths = (((indices >= 0) & (indices < size)) * lengths).reshape(-1)
        return _Box(map.address + addresses, lengths, map.element, map.swizzle or 16, 128)

    return box


def _runs(d: Decoder, operand: str, size: str) -> Boxes:
    address, read_size = d.address(operand), d.reader(size, _WORD)

    def box(lanes: Lanes, lane: int) -> _Box:
        start, size = lanes.of(address, lane), lanes.of(read_size, lane)
        if (start | size) % 16 or not size:
            raise Fault("alignment", "is misaligned: it copies whole multiples of 16 bytes", lane)
        return _Box(start + np.arange(0, size, 16), np.full(size // 16, 16), 16, 16, 16)

    return box


@rule("cp.async.bulk")
def bulk(d: Decoder) -> Run:
    if d.take("commit_group"):
        return lambda lanes: lanes.state(_Groups).committed.update(lanes.active.tolist())
    if d.take("wait_group"):
        pending, only_reads = d.number(d.operands(1)[0]), bool(d.take("read"))
        return lambda lanes: lanes.state(_Groups).wait(pending, only_reads)
    is_tensor, has_hint = bool(d.take("tensor")), bool(d.take("L2::cache_hint"))
    multicasts, stores = bool(d.take("multicast::cluster")), bool(d.take("bulk_group"))
    count = 2 + (not is_tensor) + (not stores) + multicasts
    target, source, *rest = d.operands(count + has_hint)[:count]
    outer = target if stores else source
    boxes = _tensor_boxes(d, outer, stores) if is_tensor else _runs(d, outer, rest.pop(0))
    order = [each for each in d.modifiers if each.startswith(("global", "shared"))]
    if order.index(d.need("global")) != (not stores) or (stores and multicasts):
        raise d.unknown()
    return _store(d, boxes, source) if stores else _load(d, boxes, target, *rest)


def _load(d: Decoder, boxes: Boxes, target: str, signalled: str, mask: str | None = None) -> Run:
    d.need("mbarrier::complete_tx::bytes")
    space = "shared" if d.need("shared::cta", "shared::cluster") == "shared::cta" else "cluster"
    addresses = d.address(target), d.address(signalled)
    read_mask = d.reader(mask, TYPES["u16"]) if mask else None

    def destinations(lanes: Lanes, lane: int) -> list[tuple[int, int]]:
        start, barrier = (lanes.of(address, lane) for address in addresses)
        own = int(lanes.block[lane]) + 1
        if read_mask is None:
            if (start // RANK or own) != (barrier // RANK or own):
                raise Fault("bounds", "signals an mbarrier in another block than it fills", lane)
            return [(start, barrier)]
        if not 0 < (bits := lanes.of(read_mask, lane)) < 1 << len(lanes.blocks):
            message = f"has the mask {bits:#b} in a cluster of {len(lanes.blocks)} blocks"
            raise Fault("bounds", message, lane)
        ranks = [rank + 1 for rank in range(len(lanes.blocks)) if bits >> rank & 1]
        ranks.sort(key=lambda rank: rank != own)
        return [(start % RANK + rank * RANK, barrier % RANK + rank * RANK) for rank in ranks]

    def run(lanes: Lanes) -> None:
        for lane in lanes.active.tolist():
            box, places = boxes(lanes, lane), destinations(lanes, lane)
            barriers = [lanes.state(Mbarriers).find(space, lane, address) for _, address in places]
            known, data = lanes.clocks.release(lane // WARP), np.zeros(box.lengths.size, WORDS[16])
            agents = [barrier.agent(known, box.span) for barrier in barriers]
            for access, words in box.in_global(lanes, lane, agents[0]):
                data.view(WORDS[access.width])[words] = gather(lanes, "global", access)
            for (start, _), barrier, agent in zip(places, barriers, agents, strict=True):
                scatter(lanes, space, box.in_shared(lanes, lane, agent, start), data)
                barrier.signal(lane, known, bytes=-data.nbytes)

    return run


class _Groups:
    """A thread's stores are two actors, since they finish reading before they finish writing."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.committed = lanes, Counter[int]()
        self.actors: dict[int, list[int]] = {}

    def agents(self, lane: int, kind: int) -> list[Agent]:
        clocks, name = self.lanes.clocks, "a bulk store that nobody has waited for"
        self.actors[lane] = [clocks.actor((side, lane), name) for side in ("reads", "writes")]
        known = clocks.release(lane // WARP)
        return [Agent(actor, self.committed[lane] + 1, known, kind) for actor in self.actors[lane]]

    def wait(self, pending: int, only_reads: bool) -> None:
        for lane, actors in self.actors.items():
            if self.lanes.running[lane]:
                known = self.lanes.clocks.known[lane // WARP, 0]
                for actor in actors[: 2 - only_reads]:
                    known[actor] = max(known[actor], self.committed[lane] - pending)


def _store(d: Decoder, boxes: Boxes, source: str) -> Run:
    d.need("shared::cta")
    address = d.address(source)

    def run(lanes: Lanes) -> None:
        for lane in lanes.active.tolist():
            box, start = boxes(lanes, lane), lanes.of(address, lane)
            reader, writer = lanes.state(_Groups).agents(lane, box.span)
            data = gather(lanes, "shared", box.in_shared(lanes, lane, reader, start))
            for access, words in box.in_global(lanes, lane, writer):
                scatter(lanes, "global", access, data.view(WORDS[access.width])[words])

    return run


@rule("prefetch.tensormap")
def prefetch(d: Decoder) -> Run:
    """It only warms a cache."""
    d.address(d.operands(1)[0])
    return lambda _: None
