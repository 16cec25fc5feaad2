"""What the copy engine (TMA) is told of an array, and the limits of `cuTensorMapEncodeTiled`.

Dimensions are listed as the driver lists them: the one whose elements are neighbours comes first.
"""

import struct
from typing import NamedTuple

SIZE, ALIGNMENT = 128, 64
"""Of an encoded map, in bytes."""
SWIZZLES = (0, 32, 64, 128)
"""In the order of `CUtensorMapSwizzle`."""
_MARK, _MOST_DIMENSIONS = b"TMA1", 5
_FORMAT = struct.Struct("<4sBBBxQ5Q4Q5H30x")


class TensorMap(NamedTuple):
    """What lies outside `sizes` is read as zeros, and is not written."""

    address: int
    element: int
    """The size of an element, in bytes."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of each dimension but the first."""
    box: tuple[int, ...]
    """The sizes of what one instruction copies."""
    swizzle: int = 0
    """How many bytes of shared memory have their 16-byte pieces permuted together, if any."""

    def problem(self) -> str | None:
        """Which of the driver's documented limits it breaks, if any."""
        rank = len(self.sizes)
        if not 0 < rank <= _MOST_DIMENSIONS:
            return f"it has {rank} dimensions, and may have 1 to {_MOST_DIMENSIONS}"
        if (len(self.strides), len(self.box)) != (rank - 1, rank):
            return f"its strides and its box do not fit {rank} dimensions"
        row = self.box[0] * self.element
        if self.element not in (1, 2, 4, 8):
            return f"its elements have {self.element} bytes, not 1, 2, 4 or 8"
        if self.address % 16:
            return "its address is no multiple of 16"
        if not all(0 < size <= 2**32 for size in self.sizes):
            return f"its sizes {self.sizes} are not all from 1 to 2^32"
        if not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides):
            return f"its strides of {self.strides} bytes are not all multiples of 16 below 2^40"
        if not all(0 < size <= 256 for size in self.box):
            return f"the sizes {self.box} of its box are not all from 1 to 256"
        if row % 16:
            return f"a row of its box has {row} bytes, which is no multiple of 16"
        if self.swizzle not in SWIZZLES:
            return f"it has a swizzle of {self.swizzle} bytes, not 32, 64 or 128"
        if 0 < self.swizzle < row:
            return f"a row of its box has {row} bytes, more than its swizzle of {self.swizzle}"
        return None

    def packed(self) -> bytes:
        """The simulator's encoding. The driver's own is not documented."""
        spare = (0,) * (_MOST_DIMENSIONS - len(self.sizes))
        head = _MARK, len(self.sizes), self.element, self.swizzle, self.address
        return _FORMAT.pack(*head, *self.sizes, *spare, *self.strides, *spare, *self.box, *spare)


def unpacked(encoded: bytes) -> TensorMap | None:
    mark, rank, element, swizzle, address, *lists = _FORMAT.unpack(encoded)
    if mark != _MARK:
        return None
    sizes, strides, box = lists[:rank], lists[5 : 4 + rank], lists[9 : 9 + rank]
    return TensorMap(address, element, tuple(sizes), tuple(strides), tuple(box), swizzle)
