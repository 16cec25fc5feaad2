"""NumPy arrays over memory that native code describes (see `emit.boundary`)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cpu.abi import description_words, dimensions
from terrace.ir.types import MemRefType, Type, dtype_of, element_type


class Allocation:
    """Memory that a call handed over. It is recycled when the last array over it has died."""

    __slots__ = ("_header", "_recycle")

    def __init__(self, header: int, recycle: Callable[[int], None]) -> None:
        self._header, self._recycle = header, recycle

    def __del__(self) -> None:
        self._recycle(self._header)


class _Exposed:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


class Reader:
    """Reads the descriptions of values of one type."""

    def __init__(self, type: Type) -> None:
        self.words, self._dimensions = description_words(type), dimensions(type)
        self.dtype = dtype_of(element_type(type))
        self._is_strided = not isinstance(type, MemRefType) or type.layout is not None
        self._is_foreign = self.dtype.kind == "V"  # The array interface cannot name bf16.
        self._typestr = "<u2" if self._is_foreign else self.dtype.str

    def shaped(self, words: Sequence[int], start: int, array: NDArray[Any]) -> NDArray[Any]:
        """`array`, which has the value's elements in order, in the value's shape."""
        shape = tuple(words[start + 2 : start + 2 + words[start + 1]])
        return array if array.shape == shape else array.reshape(shape)

    def array(self, words: Sequence[int], start: int, owner: object = None) -> NDArray[Any]:
        """A view of the memory, which keeps `owner` alive."""
        rank, sizes = words[start + 1], start + 2
        interface: dict[str, Any] = {
            "version": 3,
            "typestr": self._typestr,
            "data": (words[start], False),
            "shape": tuple(words[sizes : sizes + rank]),
        }
        if self._is_strided:
            strides = words[sizes + self._dimensions :][:rank]
            interface["strides"] = tuple(stride * self.dtype.itemsize for stride in strides)
        array = np.asarray(_Exposed(interface, owner))
        return array.view(self.dtype) if self._is_foreign else array
