"""Allocations, and the strided views of them that memrefs are.

Memory is bytes, each of which is defined or not, so views of different types agree.
"""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from terrace.errors import Note
from terrace.interpreter.values import Array, Partial, Shape, Trap, cell, listed
from terrace.ir import Operation
from terrace.ir.types import DYNAMIC, MemRefType, refines, row_major_strides

Kind = Literal["heap", "stack", "global", "argument", "tensor"]
_IN_FLIGHT = 1
"""The flag of an element that is being copied to. Other undefined ones have all bits set."""


class Allocation:
    """`undefined` has a byte for each of `bytes`, or is None while all are defined."""

    def __init__(self, bytes: Array, kind: Kind, made_by: Operation | None) -> None:
        self.bytes, self.kind, self.made_by = bytes, kind, made_by
        self.undefined: Array | None = None
        self.origin = made_by
        """What last left some bytes undefined."""
        self.copied_to_by: Operation | None = None
        """The last asynchronous copy into it."""
        self.freed_by: Operation | None = None
        self.address: int | None = None
        """Made up when the program first asks."""

    def note(self) -> Note | None:
        return self.made_by and Note(self.made_by.location, "the buffer comes from here")

    def require_live(self, doing: str = "uses") -> None:
        if self.freed_by:
            note = Note(self.freed_by.location, "its life ended here")
            raise Trap(f"{doing} a buffer that was already freed", note=note)


class Buffer:
    """A memref. `base` is in bytes; `offset` and `strides` count elements, which may be vectors."""

    def __init__(
        self,
        allocation: Allocation,
        element: tuple[np.dtype[Any], Shape],
        shape: Shape,
        strides: Shape | None = None,
        offset: int = 0,
        base: int = 0,
    ) -> None:
        self.allocation, (self.dtype, self.inner) = allocation, element
        self.shape, self.offset, self.base = shape, offset, base
        self.strides = row_major_strides(shape) if strides is None else strides
        self._data: Array | None = None
        self._undefined: Array | None = None

    def view(self, shape: Shape, strides: Shape | None, offset: int) -> "Buffer":
        return Buffer(self.allocation, (self.dtype, self.inner), shape, strides, offset, self.base)

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.inner)

    @property
    def start(self) -> int:
        """How many bytes into the allocation the first element lies."""
        return self.base + self.offset * self.element_bytes

    def _over(self, memory: Array, dtype: np.dtype[Any]) -> Array:
        shape = self.shape + self.inner
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = [stride * self.element_bytes for stride in self.strides]
        strides += [stride * dtype.itemsize for stride in row_major_strides(self.inner)]
        low, high = (
            self.start + end * self.element_bytes for end in span(self.shape, self.strides)
        )
        if low < 0 or high > memory.size:
            raise Trap(
                f"is out of bounds: its view takes bytes {low} to {high}"
                f" of an allocation of {memory.size}",
                note=self.allocation.note(),
            )
        return np.ndarray(shape, dtype, memory, self.start, tuple(strides))

    @property
    def data(self) -> Array:
        if self._data is None:
            self._data = self._over(self.allocation.bytes, self.dtype)
        return self._data

    @property
    def undefined(self) -> Array | None:
        """Not zero for each element that has an undefined byte."""
        if self._undefined is None and self.allocation.undefined is not None:
            word = np.dtype(f"u{self.dtype.itemsize}")
            self._undefined = self._over(self.allocation.undefined, word)
        return self._undefined

    def __getitem__(self, key: Any) -> Any:
        """A copy of some elements. The caller has checked the key."""
        self.allocation.require_live("reads")
        data, undefined = self.data[key], self.undefined
        if data.__class__ is np.ndarray:
            data = data.copy()
            if undefined is None or not np.count_nonzero(undefined[key]):
                return data
        elif undefined is None or not undefined[key]:
            return data
        if (copy := self.allocation.copied_to_by) and np.any(undefined[key] == _IN_FLIGHT):
            raise Trap(
                "reads data that is still in flight",
                "wait for the copy's group, and pass a barrier if another thread started it",
                Note(copy.location, "an asynchronous copy such as this one is writing it"),
            )
        return Partial(data, undefined[key] != 0, self.allocation.origin)

    def reserve(self, key: Any, copy: Operation) -> None:
        """Make it a fault to read some elements before they are next written."""
        self[key] = Partial(self.data[key], np.True_, copy)
        flags = self.undefined
        assert flags is not None
        flags[key], self.allocation.copied_to_by = _IN_FLIGHT, copy

    def __setitem__(self, key: Any, value: Any) -> None:
        allocation = self.allocation
        allocation.require_live("writes to")
        if not self.data.flags.writeable:
            what = "a read-only argument" if allocation.kind == "argument" else "a constant"
            raise Trap(f"writes to {what}", "write to a copy", allocation.note())
        if type(value) is Partial:
            if allocation.undefined is None:
                allocation.undefined = np.zeros(allocation.bytes.size, np.uint8)
            flags = self.undefined
            assert flags is not None
            self.data[key] = value.data
            flags[key] = value.undefined * flags.dtype.type(np.iinfo(flags.dtype).max)
            allocation.origin = value.origin
        else:
            self.data[key] = value
            if (flags := self.undefined) is not None:
                flags[key] = 0

    def overlaps(self, other: "Buffer") -> bool:
        return np.may_share_memory(self.data, other.data) and np.shares_memory(
            self.data, other.data
        )

    def overlaps_itself(self) -> bool:
        """Whether two elements may lie in one place."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * max(size - 1, 0)
        return False

    def has_layout(self, type: MemRefType) -> bool:
        """Whether this is what a type promises. The stride of a unit dimension says nothing."""
        if 0 in self.shape:
            return True
        wanted = row_major_strides(self.shape) if type.layout is None else type.strided.strides
        pairs = zip(self.shape, self.strides, wanted, strict=True)
        return type.strided.offset in (self.offset, DYNAMIC) and all(
            size == 1 or static in (stride, DYNAMIC) for size, stride, static in pairs
        )

    def require_type(self, type: MemRefType) -> "Buffer":
        if not refines(self.shape, type.shape):
            raise Trap(f"has sizes that disagree: a buffer of {listed(self.shape)} is no {type}")
        if not self.has_layout(type):
            raise Trap(
                f"has a buffer with strides {listed(self.strides)} and offset {self.offset},"
                f" which is no {type}"
            )
        return self


def span(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest position that a view reaches, and one past the highest."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1


def allocate(
    type: MemRefType, shape: Shape, kind: Kind, op: Operation | None, is_tracked: bool = True
) -> Buffer:
    """Undefined memory with a type's layout. What the type leaves open is chosen not to overlap."""
    strides, offset = row_major_strides(shape), 0
    if type.layout is not None:
        chosen = list(type.strided.strides)
        known = tuple(0 if stride == DYNAMIC else stride for stride in chosen)
        low, high = span(shape, known)
        extent = max(high - low, 1)
        for dim in reversed(range(len(shape))):
            if chosen[dim] == DYNAMIC:
                chosen[dim], extent = extent, extent * shape[dim]
        strides = tuple(chosen)
        offset = -low if type.strided.offset == DYNAMIC else type.strided.offset
    dtype, inner = element = cell(type.element)
    count = 0 if 0 in shape else offset + span(shape, strides)[1]
    size = count * dtype.itemsize * math.prod(inner)
    if size >= 2**63:
        raise MemoryError
    allocation = Allocation(np.zeros(size, np.uint8), kind, op)
    if is_tracked:  # Otherwise it counts as defined, and no page of it is touched.
        allocation.undefined = np.full(size, 0xFF, np.uint8)
    return Buffer(allocation, element, shape, strides, offset)


def holding(value: Any, type: MemRefType, kind: Kind, op: Operation | None) -> Buffer:
    """A new buffer with a copy of a value."""
    buffer = allocate(type, value.shape[: type.rank], kind, op)
    if type.layout is None:
        buffer.allocation.undefined = None
    buffer[...] = value
    return buffer


def borrowing(array: Array, type: MemRefType, kind: Kind, op: Operation | None) -> Buffer | None:
    """A buffer that is the array's own memory, if the array has the type's layout."""
    element = cell(type.element)
    if array.flags.c_contiguous and type.layout is None:
        memory = array.reshape(-1).view(np.uint8)
        return Buffer(Allocation(memory, kind, op), element, array.shape[: type.rank])
    if element[1] or not array.ndim or not array.size or min(array.strides) < 0:
        return None
    if any(stride % array.itemsize for stride in array.strides):
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    words = array.view(f"u{array.itemsize}")
    memory = as_strided(words, (span(array.shape, strides)[1],), (array.itemsize,)).view(np.uint8)
    buffer = Buffer(Allocation(memory, kind, op), element, array.shape, strides)
    return buffer if buffer.has_layout(type) else None
