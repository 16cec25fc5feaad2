"""The state of some blocks that run together. Each of their threads is one lane of an array.

A register holds an array with an entry for each lane, or with one entry if all lanes agree. Such
arrays are replaced and never changed, so they may be shared. Blocks are padded to whole warps with
lanes that are never alive.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from terrace.backends.cuda.simulator.hazards import BARRIER, BLOCK, Access, Array
from terrace.backends.cuda.simulator.memory import POISON, Piece, Reach, Watched, padded

WARP = 32
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 56, "local": 2 << 56}
"""Where each space lies among generic addresses."""
Sizes = tuple[int, int, int]


@dataclass
class Launch:
    """What all the blocks of a launch have in common. Memory sizes are in bytes."""

    grid: Sizes
    block: Sizes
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


def _coordinates(index: Array, sizes: Sizes) -> tuple[Array, Array, Array]:
    return index % sizes[0], index // sizes[0] % sizes[1], index // (sizes[0] * sizes[1])


class Lanes:
    def __init__(self, launch: Launch, blocks: range, registers: list[Array]) -> None:
        self.launch, self.blocks, self.registers = launch, blocks, registers
        threads = math.prod(launch.block)
        self.per_block = padded(threads, WARP)
        self.count = self.per_block * len(blocks)
        self.all = np.arange(self.count)
        self.block, self.thread = np.divmod(self.all, self.per_block)
        self.alive: Array = self.thread < threads
        self.mask: Array | None = None
        """The lanes that run the current instruction. None stands for all that are alive."""
        self.position = 0
        self.stamps = (self.block + blocks.start) * BLOCK + BARRIER + self.thread // WARP
        self.copies: list[Copy] = []
        self.committed = np.zeros(self.count, np.int64)
        shared, local = padded(launch.shared_size, 128), padded(launch.local_size)
        self.shared = Watched(np.full(shared * len(blocks), POISON, np.uint8), "shared")
        local_piece = Piece(np.full(local * self.count, POISON, np.uint8))
        self._private = {
            "shared": (self.shared, self.block * shared, launch.shared_size),
            "local": (local_piece, self.all * local, launch.local_size),
        }
        self._listed: tuple[Array | None, Array] = None, self.all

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

    def spread(self, values: Array, lanes: Array) -> Array:
        """The reverse of `pick`, for an array with a row for each of `lanes`."""
        if lanes.size == self.count:
            return values
        whole = np.zeros((self.count, *values.shape[1:]), values.dtype)
        whole[lanes] = values
        return whole

    def special(self, name: str) -> Array:
        """A special register, such as `%tid.x`."""
        grid, block = self.launch.grid, self.launch.block
        axis = "xyz".find(name[-1])
        match name.partition(".")[0]:
            case "%tid":
                value = _coordinates(self.thread, block)[axis]
            case "%ctaid":
                value = _coordinates(self.block + self.blocks.start, grid)[axis]
            case "%ntid" | "%nctaid" as sizes:
                value = np.array([(block if sizes == "%ntid" else grid)[axis]])
            case "%dynamic_smem_size":
                value = np.array([self.launch.dynamic_size])
            case _:
                value = self.thread % WARP if name == "%laneid" else self.thread // WARP
        return value.astype(np.uint32)

    def describe(self, lane: int) -> str:
        thread = _coordinates(self.thread[lane], self.launch.block)
        block = _coordinates(self.block[lane] + self.blocks.start, self.launch.grid)
        return f"thread {tuple(map(int, thread))} of block {tuple(map(int, block))}"

    def access(self, addresses: Array, width: int, lanes: Array) -> Access:
        """An aligned access by some lanes, at addresses of which there is one for every lane."""
        addresses = self.pick(addresses, lanes)
        access = Access(lanes, addresses, width, self.pick(self.stamps, lanes))
        if np.bitwise_or.reduce(addresses) & width - 1:
            message = f"is misaligned: its address is no multiple of {width}"
            access.refuse(addresses & width - 1, "alignment", message)
        return access

    def split(
        self, space: str | None, access: Access
    ) -> Iterator[tuple[Piece, Access, Array | None]]:
        """As `Reach.split`, for any space. Without one, the addresses are generic."""
        if space in ("global", "const"):
            yield from self.launch.reach.split(access)
        elif space:
            yield *self.within(space, access), None
        else:
            windows = access.offsets >> 56 << 56
            own = {each: windows == WINDOWS[each] for each in self._private}
            for each, chosen in own.items():
                if chosen.any():
                    part = access._replace(offsets=access.offsets - windows).only(chosen)
                    yield *self.within(each, part), chosen
            if (rest := np.flatnonzero(~(own["shared"] | own["local"]))).size:
                for piece, part, chosen in self.launch.reach.split(access.only(rest)):
                    yield piece, part, rest if chosen is None else rest[chosen]

    def within(self, space: str, access: Access) -> tuple[Piece, Access]:
        """Where an access to a block's or a thread's own memory lies."""
        piece, bases, size = self._private[space]
        addresses, width = access.offsets, access.width
        if int(addresses.view(np.uint64).max()) + width > size:
            outside = (addresses < 0) | (addresses > size - width)
            message = (
                f"is out of bounds: it takes {width} bytes at byte {addresses[outside][0]}"
                f" of {size} bytes of {space} memory"
            )
            access.refuse(outside, "bounds", message)
        offsets = addresses + self.pick(bases, access.lanes)
        access = Access(access.lanes, offsets, width, access.stamps)
        if space == "shared" and self.launch.on_shared:
            self.launch.on_shared(self.position, access)
        return piece, access
