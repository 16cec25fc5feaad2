"""Finds accesses whose outcome depends on timing, however this run happened to order them.

Each access carries a stamp: its block, how many barriers that block has passed, and its warp. Two
accesses are ordered if one warp made both, or a barrier of their block lies between them. Memory
remembers the stamps of its last write, and of the reads since. Threads of one warp are taken to be
in step, and writes that agree on the value do not race with each other.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cuda.simulator.faults import Fault, Kind

Array = NDArray[Any]

WARP = 32
BARRIER = 1 << 6
"""What a barrier adds to a stamp. Below it lies the warp."""
BLOCK = 1 << 32
_NEVER, _MANY_WARPS, _MANY_BLOCKS, _IN_FLIGHT = 0, BARRIER - 1, -1, -2


class Agent(NamedTuple):
    """The copy engine or the tensor cores, as `clocks` sees one piece of their work."""

    actor: int
    time: int
    known: Array
    kind: int


class Access(NamedTuple):
    """What one instruction does to one piece of memory, with an entry for each of `lanes`."""

    lanes: Array
    offsets: Array
    width: int
    stamps: Array
    agent: Agent | None = None
    """Who makes it on behalf of the lanes, if they do not make it themselves."""

    def only(self, chosen: Array) -> "Access":
        lanes, offsets, stamps = self.lanes[chosen], self.offsets[chosen], self.stamps[chosen]
        return Access(lanes, offsets, self.width, stamps, self.agent)

    def at(self, offsets: Array) -> "Access":
        return Access(self.lanes, offsets, self.width, self.stamps, self.agent)

    def refuse(self, wrong: Array, kind: Kind, message: str) -> None:
        if wrong.any():
            raise Fault(kind, message, int(self.lanes[np.nonzero(wrong)[0][0]]))


def _unordered(earlier: Array, stamps: Array) -> Array:
    differing = (earlier ^ stamps).view(np.uint64)
    same_interval = differing - np.uint64(1) < BARRIER - 1
    return same_interval | ((differing >= BLOCK) & (earlier != _NEVER))


def _is_many(stamps: Array) -> Array:
    return stamps & _MANY_WARPS == _MANY_WARPS


def _record(table: Array, cells: Array, stamps: Array) -> None:
    """Add accesses to a table. Where several are unordered, the cell says so."""
    before = table[cells]
    table[cells] = stamps
    others = [before, table[cells]]
    for other in others:
        if (met := _unordered(other, stamps)).any():
            table[cells[met]] = np.broadcast_to(stamps | _MANY_WARPS, met.shape)[met]
    for other in others:
        foreign = ((other ^ stamps).view(np.uint64) >= BLOCK) & (other != _NEVER)
        table[cells[foreign]] = _MANY_BLOCKS


class History:
    """The stamps of some memory. Its cells are as wide as the narrowest access so far."""

    def __init__(self, size: int, space: str) -> None:
        self._space, self._cell = space, 16
        self._writes = np.zeros(-(-size // 16), np.int64)
        self._reads = np.zeros_like(self._writes)

    def _cells(self, access: Access) -> Array:
        if access.width < self._cell:
            parts, self._cell = self._cell // access.width, access.width
            self._writes, self._reads = self._writes.repeat(parts), self._reads.repeat(parts)
        first = access.offsets[:, None] >> self._cell.bit_length() - 1
        return first if access.width == self._cell else first + range(access.width // self._cell)

    def read(self, access: Access) -> None:
        cells, stamps = self._cells(access), access.stamps[:, None]
        writes = self._writes[cells]
        if self._space == "shared" and writes.min() <= _NEVER:
            message = "reads shared memory while a copy into it is still in flight"
            access.refuse(writes == _IN_FLIGHT, "in flight", message)
            access.refuse(writes == _NEVER, "unwritten", "reads shared memory that is unwritten")
        if (racing := _unordered(writes, stamps)).any():
            # Where many warps wrote the same value, the reader may be one of them.
            self._refuse_race(access, racing & ~_is_many(writes), "reads", "wrote")
        _record(self._reads, cells, stamps)

    def write(self, access: Access, changes: Array) -> None:
        """`changes` says which lanes write something else than another write leaves there."""
        cells, stamps = self._cells(access), access.stamps[:, None]
        writes = self._writes[cells]
        message = "writes shared memory while a copy into it is still in flight"
        access.refuse(writes == _IN_FLIGHT, "in flight", message)
        changes = changes[:, None]
        self._refuse_race(
            access, _unordered(self._reads[cells], stamps) & changes, "writes", "read"
        )
        self._refuse_race(access, _unordered(writes, stamps) & changes, "writes", "wrote")
        _record(self._writes, cells, stamps)

    def refuse_lost(self, access: Access, lost: Array) -> None:
        """Report lanes whose value another warp overwrote in the same instruction."""
        cells = self._cells(access)
        self._refuse_race(access, _is_many(self._writes[cells]) & lost[:, None], "writes", "wrote")

    def start_copy(self, access: Access) -> None:
        self.write(access, np.ones(1, bool))
        cells = self._cells(access)
        self._writes[cells] = _IN_FLIGHT

    def settle(self, access: Access) -> None:
        """Note a write that cannot race: the end of a copy."""
        cells = self._cells(access)
        self._writes[cells] = _NEVER
        _record(self._writes, cells, access.stamps[:, None])

    def _refuse_race(self, access: Access, racing: Array, does: str, did: str) -> None:
        message = f"{does} {self._space} memory that another warp {did}, with no barrier between"
        access.refuse(racing, "race", message)


def bank_conflicts(access: Access) -> int:
    """How many more passes through the 32 banks an access takes than the fewest possible.

    A pass serves 128 bytes: a warp, or a half or a quarter of one if its accesses are wider than
    4 bytes. Lanes that touch the same word share a pass.
    """
    unit = max(access.width, 4)
    banks = 128 // unit
    phases = access.lanes // banks
    distinct = np.unique(phases << 32 | access.offsets // unit)
    slots = (distinct >> 32) * banks + distinct % banks
    passes = np.bincount(slots, minlength=(int(phases.max()) + 1) * banks).reshape(-1, banks).max(1)
    return int(passes.sum() - np.count_nonzero(passes))
