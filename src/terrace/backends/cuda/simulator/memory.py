"""The simulated device's global memory, and the pieces of memory that a launch works on."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import Access, Array, History

POISON = 0xFF
"""Fills what nothing has written. It is a NaN in every float type."""
WORDS: dict[int, np.dtype[Any]] = {
    width: np.dtype(name) for width, name in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}.items()
}
_GAP = 1 << 24
_MOST_DEFERRED = 1 << 21


def padded(size: int, alignment: int = 16) -> int:
    return -(-size // alignment) * alignment


class Memory:
    """Allocations at addresses that are far apart and never used twice."""

    def __init__(self) -> None:
        self._bytes: dict[int, Array] = {}
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}
        self._next = 1 << 40

    def allocate(self, size: int) -> int:
        address = self._next
        self._bytes[address] = np.full(padded(size), POISON, np.uint8)
        self._starts.append(address)
        self._ends[address] = address + size
        self._next = padded(address + size + _GAP, 256)
        return address

    def free(self, address: int) -> None:
        del self._bytes[address], self._ends[address]
        self._starts.remove(address)

    def spans(self) -> list[tuple[int, int]]:
        """Where each allocation starts and ends."""
        return list(self._ends.items())

    def view(self, address: int, size: int, rounded: bool = False) -> Array:
        """Bytes of one allocation, or with `rounded` the 16-byte words that hold them."""
        index = bisect.bisect(self._starts, address) - 1
        if index < 0 or address + size > self._ends[start := self._starts[index]]:
            raise IndexError(f"{size} bytes at {address:#x} are not allocated")
        low, high = address - start, address - start + size
        if rounded:
            low, high = low // 16 * 16, padded(high)
        return self._bytes[start][low:high]


class Piece:
    """Bytes that are read and written in aligned words, whose bounds are already checked."""

    def __init__(self, data: Array) -> None:
        self.data = data

    def words(self, access: Access) -> tuple[Array, Array]:
        """The memory as words of an access's width, and which of them it takes."""
        return self.data.view(WORDS[access.width]), access.offsets >> access.width.bit_length() - 1

    def peek(self, access: Access) -> Array:
        words, index = self.words(access)
        return words.take(index)

    def poke(self, access: Access, values: Array) -> None:
        words, index = self.words(access)
        words[index] = values

    def load(self, access: Access) -> Array:
        return self.peek(access)

    def store(self, access: Access, values: Array) -> None:
        self.poke(access, values)


def differ(left: Array, right: Array) -> Array:
    if left.itemsize < 16:
        return left != right
    halves = left.view(np.uint64) != right.view(np.uint64)
    return halves[::2] | halves[1::2]


class Watched(Piece):
    """Memory that several warps reach.

    Most global memory is only read, so its history starts with its first write.
    """

    def __init__(self, data: Array, space: str) -> None:
        super().__init__(data)
        self._space, self._deferred, self._deferred_count = space, list[Access](), 0
        self._history = History(data.size, space) if space == "shared" else None

    @property
    def history(self) -> History:
        if self._history is None:
            self._history = History(self.data.size, self._space)
            for access in self._deferred:
                self._history.read(access)
            self._deferred.clear()
        return self._history

    def load(self, access: Access) -> Array:
        if self._history is None and self._deferred_count < _MOST_DEFERRED:
            self._deferred.append(access)
            self._deferred_count += access.lanes.size + 64
        else:
            self.history.read(access)
        return self.peek(access)

    def store(self, access: Access, values: Array) -> None:
        self.history.write(access, differ(self.peek(access), values))
        self.poke(access, values)
        if (lost := differ(self.peek(access), values)).any():
            self.history.refuse_lost(access, lost)


class Reach:
    """The global memory that one launch may touch."""

    def __init__(self, memory: Memory, spans: Iterable[tuple[int, int]]) -> None:
        self._memory, self._starts, self._ends = memory, [0], [0]
        for start, end in sorted(spans):
            if start < self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)
        self._pieces: dict[int, Watched] = {}

    def split(self, access: Access) -> Iterator[tuple[Piece, Access, Array | None]]:
        """Each piece that an access at addresses meets, its part there, and which lanes it has."""
        addresses = access.offsets
        low, high = int(addresses.min()), int(addresses.max())
        index = bisect.bisect(self._starts, low) - 1
        if low > 0 and high + access.width <= self._ends[index]:
            yield *self._within(index, access), None
            return
        indices = np.searchsorted(self._starts, addresses, "right") - 1
        outside = (indices < 1) | (addresses > np.take(self._ends, indices) - access.width)
        if outside.any():
            first = outside.argmax()
            address, index = int(addresses[first]), int(indices[first])
            place = f"address {address:#x}"
            if index > 0 and address < self._ends[index] + _GAP // 2:
                start = self._starts[index]
                place = f"byte {address - start} of a buffer of {self._ends[index] - start}"
            message = f"is out of bounds: it takes {access.width} bytes of global memory at {place}"
            raise Fault("bounds", message, int(access.lanes[first]))
        for index in np.unique(indices).tolist():
            yield *self._within(index, access.only(indices == index)), indices == index

    def _within(self, index: int, access: Access) -> tuple[Piece, Access]:
        start = self._starts[index]
        if index not in self._pieces:
            data = self._memory.view(start, self._ends[index] - start, rounded=True)
            self._pieces[index] = Watched(data, "global")
        return self._pieces[index], access.at(access.offsets - start // 16 * 16)
