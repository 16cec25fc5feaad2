"""Slices and reshapes, as tensors and buffers share them."""

import math
from collections.abc import Sequence
from typing import Any

from terrace.dialects.mixed import Reassociation, Sliced, static_part
from terrace.interpreter.values import Shape, Trap, fill_in, require_equal


class Slicer:
    """An op's slice. `part_shape` is the static shape of the part, which may drop dimensions."""

    def __init__(self, op: Sliced, part_shape: Shape, kept: Sequence[int] | None = None) -> None:
        part = op.slice
        self.static = static_part((*part.offsets, *part.sizes, *part.strides))
        self.rank = len(part.sizes)
        found = part.kept_dims(part_shape) if kept is None else kept
        self.kept = list(range(self.rank) if found is None else found)

    def box(self, whole: Shape, numbers: Sequence[Any]) -> list[list[int]]:
        """The offset, size and stride in each dimension, known to lie within `whole`."""
        given = fill_in(self.static, numbers)
        box = [given[dim :: self.rank] for dim in range(self.rank)]
        for dim, (offset, size, stride) in enumerate(box):
            last = offset + (size - 1) * stride
            if size < 0 or (size and not (0 <= offset < whole[dim] and 0 <= last < whole[dim])):
                raise Trap(
                    f"is out of bounds: a slice with offset {offset}, size {size} and stride"
                    f" {stride} in dimension {dim}, whose size is {whole[dim]}"
                )
        return box

    def key(self, whole: Shape, numbers: Sequence[Any]) -> tuple[tuple[Any, ...], Shape]:
        """What indexes the part, and the part's shape. A stride of 0 picks its element once."""
        box = self.box(whole, numbers)
        key: list[Any] = [offset for offset, _, _ in box]
        for dim in self.kept:
            offset, size, stride = box[dim]
            if size and stride:
                end = offset + size * stride
                key[dim] = slice(offset, end if end >= 0 else None, stride)
            else:
                key[dim] = slice(offset, offset + min(size, 1))
        return (*key, ...), tuple([box[dim][1] for dim in self.kept])

    def key_for(self, part: Any, whole: Any, numbers: Sequence[Any]) -> tuple[Any, ...]:
        """Where to put `part`."""
        key, shape = self.key(whole.shape, numbers)
        require_equal("the slice and its source", shape, part.shape[: len(shape)])
        if any(size > 1 and not stride for _, size, stride in self.box(whole.shape, numbers)):
            raise Trap("writes a slice with a stride of 0")
        return key


def collapsed(shape: Shape, groups: Reassociation) -> Shape:
    return tuple(math.prod(shape[dim] for dim in group) for group in groups)
