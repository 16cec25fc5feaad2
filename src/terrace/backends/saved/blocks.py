"""A payload: a description in JSON, and the blocks of bytes that it points at.

    the length of the description (8 bytes), the description, then the blocks

Each block starts at a multiple of 64 bytes, so that constants are used where they lie.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.errors import Location, Source

Block = NDArray[np.uint8]
_LENGTH = 8


def as_block(data: bytes | NDArray[Any]) -> Block:
    """The same memory, which is contiguous, as a row of bytes."""
    if isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    return data.reshape(-1).view(np.uint8)


class Writer:
    def __init__(self) -> None:
        self._pieces, self._end = list[memoryview](), 0
        self._places: dict[tuple[int, int], tuple[int, int]] = {}

    def place(self, data: bytes | NDArray[Any]) -> tuple[int, int]:
        """A block's offset and size. It is not copied, and the same memory is placed once."""
        block = as_block(data)
        if (key := (block.ctypes.data, block.size)) not in self._places:
            padding = -block.size % system.ALIGNMENT
            self._places[key] = self._end, block.size
            self._pieces += block.data, memoryview(bytes(padding))
            self._end += block.size + padding
        return self._places[key]

    def pieces(self, description: object) -> list[memoryview]:
        text = json.dumps(description, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH + len(text)) % system.ALIGNMENT)
        return [memoryview(len(text).to_bytes(_LENGTH, "little") + text), *self._pieces]


class Reader:
    """Raises ValueError for a payload that `Writer` cannot have made."""

    def __init__(self, payload: memoryview) -> None:
        start = _LENGTH + int.from_bytes(payload[:_LENGTH], "little")
        if start > len(payload) or start % system.ALIGNMENT:
            raise ValueError("its description has an impossible length")
        self.description: dict[str, Any] = json.loads(bytes(payload[_LENGTH:start]))
        self._memory = np.frombuffer(payload, np.uint8)[start:]
        if self._memory.ctypes.data % system.ALIGNMENT:  # It came through a pipe or a pickle.
            aligned = system.allocate(self._memory.size)
            aligned[...] = self._memory
            self._memory = aligned

    def block(self, place: tuple[int, int]) -> Block:
        at, size = place
        if not 0 <= at <= at + size <= self._memory.size or at % system.ALIGNMENT:
            raise ValueError(f"it has no block of {size} bytes at {at}")
        return self._memory[at : at + size]


def place_of(excerpt: Location, file: str) -> list[Any] | None:
    """A location from `excerpts` as JSON. It does not name `file`, which may be renamed."""
    if (source := excerpt.source) is None:
        return None
    name = None if source.name == file else source.name
    line = source.text, source.first_line, source.first_column
    return [name, *line, excerpt.offset, excerpt.written]


def location_at(place: list[Any] | None, file: str) -> Location:
    match place:
        case None:
            return Location()
        case [
            str() | None as name,
            str(text),
            int(line),
            int(column),
            int(at),
            str() | None as loc,
        ]:
            if 0 <= at <= len(text):
                return Location(Source(name or file, text, line, column), at, loc)
        case _:
            pass
    raise ValueError("a source location is malformed")
