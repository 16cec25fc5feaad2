"""Finds races where warps run apart, and only some of them meet at each barrier.

Whatever touches memory is an actor with a time of its own: a warp, the copies that complete on one
mbarrier, a warp group's tensor cores. Each warp knows, for every actor, the latest time that is
ordered before its own next instruction (a vector clock). Barriers pass that knowledge on. An access
must know of those that it conflicts with, so a report does not depend on who happened to be first.

Knowledge has two rows. The second is what has also passed a `fence.proxy.async`, which the copy
engine and the tensor cores need before they see what a thread wrote.
"""

from collections.abc import Hashable

import numpy as np

from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import WARP, Access, Array
from terrace.backends.cuda.simulator.memory import Piece, differ
from terrace.errors import UnsupportedError

PLAIN, MBARRIER = 0, 1
"""What wrote a cell. The copy engine leaves its swizzle in bytes instead, or 16 for none."""
_MANY, _IN_FLIGHT = 0, -1
"""The actor of a write that several warps agree on, and the time of an unfinished `cp.async`."""
_SPARE_ACTORS = 512


class Clocks:
    """Warp `w` is actor `w + 1`, and knows `known[w]`."""

    def __init__(self, warps: int) -> None:
        self.known: Array = np.zeros((warps, 2, 1 + warps + _SPARE_ACTORS), np.int32)
        self.known[:, :, _MANY] = 1
        self.known[range(warps), 0, range(1, 1 + warps)] = 1
        self.names = ["another warp"] * (1 + warps)
        self._actors: dict[Hashable, int] = {}

    def actor(self, key: Hashable, name: str) -> int:
        if key not in self._actors:
            if len(self.names) == self.known.shape[2]:
                raise UnsupportedError("the simulator cannot follow so many barriers and copies")
            self._actors[key] = len(self.names)
            self.names.append(name)
        return self._actors[key]

    def nothing(self) -> Array:
        return np.zeros_like(self.known[0])

    def release(self, warp: int) -> Array:
        """What a warp knows now. What it does from here on is not part of that."""
        known = self.known[warp].copy()
        self.known[warp, 0, warp + 1] += 1
        return known

    def acquire(self, warp: int, known: Array) -> None:
        np.maximum(self.known[warp], known, out=self.known[warp])

    def fence(self, warp: int) -> None:
        self.known[warp, 1] = self.release(warp)[0]


class Timeline:
    """The last write of each cell of some memory, and each actor's last read of it."""

    def __init__(self, size: int, space: str, clocks: Clocks) -> None:
        self._space, self._clocks = space, clocks
        self._cell: int = 16
        count = -(-size // 16)
        self._writers: Array = np.zeros(count, np.int16)
        self._times: Array = np.zeros(count, np.int32)
        self._kinds: Array = np.zeros(count, np.uint8)
        self._reads: dict[int, Array] = {}

    def _cells(self, access: Access) -> Array:
        if access.width < self._cell:
            parts, self._cell = self._cell // access.width, access.width
            tables = self._writers, self._times, self._kinds
            self._writers, self._times, self._kinds = (each.repeat(parts) for each in tables)
            self._reads = {actor: times.repeat(parts) for actor, times in self._reads.items()}
        return access.offsets[:, None] // self._cell + range(access.width // self._cell)

    def _known(self, access: Access, actors: Array | int, row: int = 0) -> Array:
        if access.agent:
            return access.agent.known[row][actors]
        return self._clocks.known[access.lanes[:, None] // WARP, row, actors]

    def _now(self, access: Access) -> tuple[Array, Array]:
        """The actor and the time, as columns."""
        if agent := access.agent:
            return np.array([[agent.actor]]), np.array([[agent.time]])
        warps = access.lanes[:, None] // WARP
        return warps + 1, self._clocks.known[warps, 0, warps + 1]

    def _refuse_race(self, access: Access, racing: Array, does: str, actor: int, did: str) -> None:
        other = self._clocks.names[actor]
        message = f"{does} {self._space} memory that {other} {did}, with no barrier between"
        access.refuse(racing, "race", message)

    def _follow_writes(self, access: Access, cells: Array, does: str, matters: Array) -> Array:
        """Gives the cells whose last write is not ordered before, where that does not matter."""
        writers, times = self._writers[cells], self._times[cells]
        message = f"{does} shared memory while a copy into it is still in flight"
        access.refuse(times == _IN_FLIGHT, "in flight", message)
        unordered = self._known(access, writers) < times
        if (racing := unordered & matters).any():
            self._refuse_race(access, racing, does, writers[racing][0], "wrote")
        if access.agent and access.agent.kind != PLAIN:
            unseen = (self._kinds[cells] == PLAIN) & (self._known(access, writers, 1) < times)
            message = f"{does} {self._space} memory that a thread wrote, with no fence.proxy.async"
            access.refuse(unseen, "fence", f"{message} between")
        return unordered

    def read(self, access: Access, kind: int = PLAIN) -> None:
        cells = self._cells(access)
        self._follow_writes(access, cells, "reads", np.ones(1, bool))
        if self._space == "shared":
            self._require_kind(access, cells, kind)
        actors, times = self._now(access)
        for actor in set(actors[:, 0].tolist()):
            if actor not in self._reads:
                self._reads[actor] = np.zeros(self._times.size, np.int32)
            chosen = slice(None) if access.agent else actors[:, 0] == actor
            self._reads[actor][cells[chosen]] = times[chosen]

    def _require_kind(self, access: Access, cells: Array, kind: int) -> None:
        kinds = self._kinds[cells]
        if kind == MBARRIER:
            access.refuse(kinds != MBARRIER, "unwritten", "uses an mbarrier that is not set up")
        message = "reads shared memory that is unwritten"
        access.refuse(self._times[cells] == 0, "unwritten", message)
        if access.agent and (wrong := (kinds > MBARRIER) & (kinds != access.agent.kind)).any():
            ours, theirs = _swizzle(access.agent.kind), _swizzle(kinds[wrong][0])
            access.refuse(wrong, "swizzle", f"reads with {ours} what was copied with {theirs}")

    def write(self, access: Access, changes: Array, kind: int = PLAIN) -> None:
        """`changes` says which lanes write something else than another write leaves there."""
        cells, changes = self._cells(access), changes[:, None]
        if kind != MBARRIER:
            access.refuse(self._kinds[cells] == MBARRIER, "race", "writes over an mbarrier")
        for actor, times in self._reads.items():
            if (racing := (self._known(access, actor) < times[cells]) & changes).any():
                self._refuse_race(access, racing, "writes", actor, "may still read")
        agreeing = self._follow_writes(access, cells, "writes", changes)
        self.settle(access, kind)
        agreeing |= self._writers[cells] != self._now(access)[0]
        self._writers[cells[agreeing]], self._times[cells[agreeing]] = _MANY, 1

    def refuse_lost(self, access: Access, lost: Array) -> None:
        """Report lanes whose value another warp overwrote in the same instruction."""
        racing = (self._writers[self._cells(access)] == _MANY) & lost[:, None]
        self._refuse_race(access, racing, "writes", _MANY, "wrote")

    def start_copy(self, access: Access) -> None:
        self.write(access, np.ones(1, bool))
        cells = self._cells(access)
        self._times[cells] = _IN_FLIGHT

    def settle(self, access: Access, kind: int = PLAIN) -> None:
        """Note a write that cannot race."""
        cells = self._cells(access)
        self._writers[cells], self._times[cells] = self._now(access)
        self._kinds[cells] = access.agent.kind if access.agent else kind

    def require_over(self, start: int, end: int, known: Array, lane: int) -> None:
        """A block has ended, and its memory is given away. `known` is what its warps knew."""
        cells = slice(start // self._cell, end // self._cell)
        writers = self._writers[cells]
        late: list[int] = writers[known[writers] < self._times[cells]][:1].tolist()
        late += [
            actor for actor, times in self._reads.items() if (times[cells] > known[actor]).any()
        ]
        if late:
            message = (
                f"ends a block whose shared memory {self._clocks.names[late[0]]} may still touch"
            )
            raise Fault("in flight", message, lane)


def _swizzle(kind: int) -> str:
    return "no swizzle" if kind == 16 else f"a swizzle of {kind} bytes"


def swizzled(addresses: Array, span: int) -> Array:
    """Where 16-byte pieces lie. Bits 7 and up of the address flip as many bits from 4 up."""
    return addresses ^ (addresses >> 3 & span - 16)


class Ordered(Piece):
    """Memory as the warps of one cluster see it. `inner` may watch it for other clusters."""

    def __init__(self, inner: Piece, space: str, clocks: Clocks) -> None:
        super().__init__(inner.data)
        self._inner, self.history = inner, Timeline(inner.data.size, space, clocks)

    def load(self, access: Access) -> Array:
        self.history.read(access)
        return self._inner.load(access)

    def store(self, access: Access, values: Array) -> None:
        # A copy that races with a read is a fault in every other trip, whatever it brings in this.
        changes = np.ones(1, bool) if access.agent else differ(self.peek(access), values)
        self.history.write(access, changes)
        self._inner.store(access, values)
        if (lost := differ(self.peek(access), values)).any():
            self.history.refuse_lost(access, lost)
