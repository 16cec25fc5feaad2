"""The state of some blocks that run together. Each of their threads is one lane of an array.

A register holds an array with an entry for each lane, or with one entry if all lanes agree. Such
arrays are replaced and never changed, so they may be shared. Blocks are padded to whole warps with
lanes that are never alive.

If a kernel's warps run apart, the blocks are those of one cluster, and clocks order their accesses.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from terrace.backends.cuda.simulator.clocks import Clocks, Ordered, Timeline
from terrace.backends.cuda.simulator.hazards import BARRIER, BLOCK, WARP, Access, Agent, Array
from terrace.backends.cuda.simulator.memory import POISON, Piece, Reach, Watched, padded

WARP_GROUP = 4 * WARP
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 56, "local": 2 << 56, "param": 3 << 56}
"""Where each space lies among generic addresses."""
RANK = 1 << 24
"""A shared address in another block of the cluster has this times its rank plus one added."""
Sizes = tuple[int, int, int]
StateT = TypeVar("StateT")


@dataclass
class Launch:
    """What all the blocks of a launch have in common. Memory sizes are in bytes."""

    grid: Sizes
    block: Sizes
    cluster: Sizes
    run_apart: bool
    parameters: bytes
    shared_size: int
    dynamic_size: int
    """How much of the shared memory the launch asked for."""
    local_size: int
    reach: Reach
    write: Callable[[str], object]
    on_shared: Callable[[int, Access], None] | None
    """Is told of each access to shared memory, and the instruction's position."""


class Copy(NamedTuple):
    """Asynchronous copies in flight, each with its thread's number for the group that it is in."""

    access: Access
    values: Array
    groups: Array


def coordinates(index: Array, sizes: Sizes) -> tuple[Array, Array, Array]:
    return index % sizes[0], index // sizes[0] % sizes[1], index // (sizes[0] * sizes[1])


class Lanes:
    def __init__(self, launch: Launch, blocks: Array, registers: list[Array]) -> None:
        self.launch, self.blocks, self.registers = launch, blocks, registers
        threads = math.prod(launch.block)
        self.per_block = padded(threads, WARP_GROUP if launch.run_apart else WARP)
        self.count = self.per_block * len(blocks)
        self.all = np.arange(self.count)
        self.block, self.thread = np.divmod(self.all, self.per_block)
        self.alive: Array = self.thread < threads
        self.mask: Array | None = None
        """The lanes that run the current instruction. None stands for all that are alive."""
        self.position = 0
        self.copies: list[Copy] = []
        self.committed = np.zeros(self.count, np.int64)
        shared, local = padded(launch.shared_size, 128), padded(launch.local_size)
        data = np.full(shared * len(blocks), POISON, np.uint8)
        self.clocks = Clocks(self.count // WARP if launch.run_apart else 0)
        if launch.run_apart:  # Stamps only tell clusters apart.
            self.stamps = np.full(self.count, blocks[0] * BLOCK + BARRIER)
            self.shared = Ordered(Piece(data), "shared", self.clocks)
        else:
            self.stamps = blocks[self.block] * BLOCK + BARRIER + self.thread // WARP
            self.shared = Watched(data, "shared")
        self._shared_stride, self._globals = shared, dict[Piece, Piece]()
        self._states: dict[object, Any] = {}
        local_piece = Piece(np.full(local * self.count, POISON, np.uint8))
        self._private = {
            "shared": (self.shared, self.block * shared, launch.shared_size),
            "local": (local_piece, self.all * local, launch.local_size),
        }
        self._listed: tuple[Array | None, Array] = None, self.all

    def state(self, kind: Callable[["Lanes"], StateT]) -> StateT:
        """What a family of instructions remembers of these blocks."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        return self._states[kind]

    @property
    def timeline(self) -> Timeline:
        assert isinstance(self.shared, Ordered)
        return self.shared.history

    def end(self) -> None:
        """Report a block that may end while something still reaches into its shared memory."""
        if self.launch.run_apart:
            known = self.clocks.known[:, 0].reshape(len(self.blocks), self.per_block // WARP, -1)
            for block, each in enumerate(known.max(1)):
                start, lane = block * self._shared_stride, block * self.per_block
                self.timeline.require_over(start, start + self._shared_stride, each, lane)

    @property
    def running(self) -> Array:
        return self.alive if self.mask is None else self.mask

    @property
    def active(self) -> Array:
        """The numbers of the lanes that run the current instruction."""
        if self._listed[0] is not (running := self.running):
            self._listed = running, np.flatnonzero(running)
        return self._listed[1]

    def pick(self, values: Array, lanes: Array) -> Array:
        """The entries of some lanes, which are in order."""
        if values.size == 1:
            return values.repeat(lanes.size)
        return values if lanes.size == self.count else values.take(lanes)

    def of(self, read: Callable[["Lanes"], Array], lane: int) -> int:
        values = read(self)
        return int(values[lane % values.size])

    def distinct(
        self, *reads: Callable[["Lanes"], Array]
    ) -> list[tuple[int, list[int], tuple[int, ...]]]:
        """The active lanes of one warp that agree on some operands: the first, all, and those."""
        active, groups = self.active, dict[tuple[int, ...], list[int]]()
        columns = [self.pick(read(self), active).tolist() for read in reads]
        keys = zip((active // WARP).tolist(), *columns, strict=True)
        for lane, key in zip(active.tolist(), keys, strict=True):
            groups.setdefault(key, []).append(lane)
        return [(lanes[0], lanes, key[1:]) for key, lanes in groups.items()]

    def spread(self, values: Array, lanes: Array) -> Array:
        """The reverse of `pick`, for an array with a row for each of `lanes`."""
        if lanes.size == self.count:
            return values
        whole = np.zeros((self.count, *values.shape[1:]), values.dtype)
        whole[lanes] = values
        return whole

    def special(self, name: str) -> Array:
        """A special register, such as `%tid.x`."""
        grid, block, cluster = self.launch.grid, self.launch.block, self.launch.cluster
        axis, place = "xyz".find(name[-1]), coordinates(self.blocks[self.block], grid)
        uniform = {
            "%ntid": block[axis],
            "%nctaid": grid[axis],
            "%nclusterid": grid[axis] // cluster[axis],
            "%cluster_nctaid": cluster[axis],
            "%cluster_nctarank": math.prod(cluster),
            "%dynamic_smem_size": self.launch.dynamic_size,
        }
        match name.partition(".")[0]:
            case "%tid":
                value = coordinates(self.thread, block)[axis]
            case "%ctaid":
                value = place[axis]
            case "%clusterid":
                value = place[axis] // cluster[axis]
            case "%cluster_ctaid":
                value = place[axis] % cluster[axis]
            case "%cluster_ctarank":
                x, y, z = (index % size for index, size in zip(place, cluster, strict=True))
                value = x + cluster[0] * (y + cluster[1] * z)
            case stem if stem in uniform:
                value = np.array([uniform[stem]])
            case _:
                value = self.thread % WARP if name == "%laneid" else self.thread // WARP
        return value.astype(np.uint32)

    def describe(self, lane: int) -> str:
        thread = coordinates(self.thread[lane], self.launch.block)
        block = coordinates(self.blocks[self.block[lane]], self.launch.grid)
        return f"thread {tuple(map(int, thread))} of block {tuple(map(int, block))}"

    def access(self, addresses: Array, width: int, lanes: Array) -> Access:
        """An aligned access by some lanes, at addresses of which there is one for every lane."""
        addresses = self.pick(addresses, lanes)
        access = Access(lanes, addresses, width, self.pick(self.stamps, lanes))
        if np.bitwise_or.reduce(addresses) & width - 1:
            message = f"is misaligned: its address is no multiple of {width}"
            access.refuse(addresses & width - 1, "alignment", message)
        return access

    def by_agent(self, addresses: Array, width: int, lane: int, agent: Agent | None) -> Access:
        """An access at many aligned addresses, on behalf of one lane."""
        lanes = np.full(addresses.size, lane)
        return Access(lanes, addresses, width, self.stamps[lanes], agent)

    def _in_global(self, access: Access) -> Iterator[tuple[Piece, Access, Array | None]]:
        for piece, part, chosen in self.launch.reach.split(access):
            if self.launch.run_apart and piece not in self._globals:
                self._globals[piece] = Ordered(piece, "global", self.clocks)
            yield self._globals.get(piece, piece), part, chosen

    def split(
        self, space: str | None, access: Access
    ) -> Iterator[tuple[Piece, Access, Array | None]]:
        """As `Reach.split`, for any space. Without one, the addresses are generic."""
        if space in ("global", "const"):
            yield from self._in_global(access)
        elif space:
            yield *self.within(space, access), None
        else:
            windows = access.offsets >> 56 << 56
            own = {each: windows == WINDOWS[each] for each in self._private}
            for each, chosen in own.items():
                if chosen.any():
                    part = access.at(access.offsets - windows).only(chosen)
                    is_wide = each == "shared" and self.launch.run_apart
                    yield *self.within("cluster" if is_wide else each, part), chosen
            if (rest := np.flatnonzero(~(own["shared"] | own["local"]))).size:
                for piece, part, chosen in self._in_global(access.only(rest)):
                    yield piece, part, rest if chosen is None else rest[chosen]

    def within(self, space: str, access: Access) -> tuple[Piece, Access]:
        """Where an access to a cluster's, a block's or a thread's own memory lies."""
        piece, bases, size = self._private["shared" if space == "cluster" else space]
        addresses, width, bases = access.offsets, access.width, bases[access.lanes]
        if space == "cluster":
            ranks, addresses = np.divmod(addresses, RANK)
            message = (
                f"is out of bounds: it names a block outside its cluster of {len(self.blocks)}"
            )
            access.refuse((ranks < 0) | (ranks > len(self.blocks)), "bounds", message)
            space, bases = "shared", np.where(ranks, (ranks - 1) * self._shared_stride, bases)
        if int(addresses.view(np.uint64).max()) + width > size:
            outside = (addresses < 0) | (addresses > size - width)
            message = (
                f"is out of bounds: it takes {width} bytes at byte {addresses[outside][0]}"
                f" of {size} bytes of {space} memory"
            )
            access.refuse(outside, "bounds", message)
        access = access.at(addresses + bases)
        if space == "shared" and self.launch.on_shared and not access.agent:
            self.launch.on_shared(self.position, access)
        return piece, access
