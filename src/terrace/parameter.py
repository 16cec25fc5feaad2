"""One argument or result: what Python may give for it, and the array that it becomes."""

import math
import operator
import sys
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from terrace import limits
from terrace.errors import InputError, Location, UnsupportedError
from terrace.ir.types import (
    BF16,
    DYNAMIC,
    F32,
    F64,
    I32,
    I64,
    INDEX,
    BufferType,
    IntegerType,
    MemRefType,
    ShapedType,
    Type,
    dtype_of,
    element_type,
)

Array = NDArray[Any]
_PLAINEST = 1 << 31
"""A smaller number is within the range of every common type."""
_NUMPY, _NUMBER = (np.ndarray, np.generic), (int, float, complex)


class Parameter:
    """A value that Python hands to a program."""

    def __init__(
        self, index: int, type: Type, title: str, location: Location, donated: bool = False
    ) -> None:
        self.index, self.type, self.title, self.location = index, type, title, location
        self.dtype = _dtype(type, self.title, self.location)
        self._plain_numbers = (
            (int,) if type in (I32, I64, INDEX) else (float,) * (type in (F32, F64))
        )
        element = element_type(type)
        self._width = element.width if isinstance(element, IntegerType) else 8 * self.dtype.itemsize
        self._is_narrow = self.dtype.kind in "iu" and self._width < 8 * self.dtype.itemsize
        """Its elements have fewer bits than `dtype`, as `i4` has."""
        self.is_donated, self.is_buffer = donated, isinstance(type, BufferType)
        self.shape: tuple[int, ...] | None = None  # Any rank will do.
        if isinstance(type, ShapedType) or element is type:
            self.shape = type.shape if isinstance(type, ShapedType) else ()
        fixed = [dim for dim, size in enumerate(self.shape or ()) if size != DYNAMIC]
        self._fixed = operator.itemgetter(*fixed) if fixed else len
        """Picks the sizes that the type fixes out of a shape."""
        self.strides: tuple[int, ...] | None = None  # Row-major.
        if isinstance(type, MemRefType) and type.layout is not None:
            self.strides = type.strided.strides
        self.takes_any_rows = self.strides is None and not self._is_narrow
        """Any writable row-major array of the right dtype and shape will do."""

    def error(self, problem: str, fix: str) -> InputError:
        return InputError(f"{self.title} is {self.type}, but {problem}", self.location, fix)

    def view(self, given: object) -> Array:
        """`given` as an array of the right shape and kind, in whatever layout and byte order."""
        if isinstance(given, _NUMPY):
            array = np.asarray(cast("Array", given))
        elif isinstance(given, _NUMBER) and self.shape == ():
            return self._number(given)
        elif hasattr(given, "__dlpack__"):
            array = self._from_dlpack(given)
        else:
            raise self.error(
                f"got a Python {type(given).__name__}",
                f"pass an array, such as numpy.asarray(x, dtype={self.dtype.name!r})",
            )
        if not self.fits(array.shape):
            wanted = str(self.shape).replace(str(DYNAMIC), "any")
            raise self.error(
                f"got an array of shape {array.shape}", f"pass an array of shape {wanted}"
            )
        return array if array.dtype is self.dtype else self._typed(array)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None or self.shape == shape:
            return True
        return len(shape) == len(self.shape) and self._fixed(shape) == self._fixed(self.shape)

    def _typed(self, array: Array) -> Array:
        dtype, element = array.dtype, element_type(self.type)
        if dtype.newbyteorder("=") == self.dtype:
            return array
        signless = isinstance(element, IntegerType) and not element.signedness and element.width > 1
        if dtype.kind == "u" and dtype.itemsize == self.dtype.itemsize:
            if signless:
                return array.view(self.dtype.newbyteorder(dtype.byteorder))
            if element is BF16:
                return array.astype(np.uint16, copy=False).view(self.dtype)
        name = "ml_dtypes.bfloat16" if element is BF16 else repr(self.dtype.name)
        raise self.error(f"got an array of {dtype}", f"convert it with x.astype({name})")

    def _extended(self, array: Array) -> Array:
        """Narrow signless integers may be given unsigned, and are held with their sign extended."""
        if not self._is_narrow or not array.size:
            return array
        least, most = int(array.min()), int(array.max())
        for number in least, most:
            self._require_in_range(number)
        half = 1 << self._width - 1
        if self.dtype.kind == "u" or most < half:
            return array
        return np.asarray(np.where(array < half, array, array - half - half), self.dtype)

    def _require_in_range(self, number: int) -> None:
        half, signless = 1 << self._width - 1, element_type(self.type) is IntegerType(self._width)
        low = 0 if self.dtype.kind != "i" else -half
        high = 2 * half if signless or self.dtype.kind == "u" else half
        if not low <= number < high:
            raise self.error(f"got {number}", f"pass a number from {low} to {high - 1}")

    def _number(self, number: complex) -> Array:
        if type(number) in self._plain_numbers and abs(number) < _PLAINEST:
            return np.array(number, self.dtype)
        if self.dtype.kind in "biu":
            if not isinstance(number, int):
                raise self.error(f"got the {type(number).__name__} {number}", "pass an integer")
            self._require_in_range(number)
            half = 1 << self._width - 1
            wraps = self.dtype.kind == "i" and number >= half
            return np.array(number - 2 * half if wraps else number, self.dtype)
        if isinstance(number, complex) and self.dtype.kind != "c":
            raise self.error(f"got the complex {number}", "pass a real number")
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise self.error("got an integer too large for any float", "pass a float")
        with np.errstate(over="ignore"):
            return np.array(number + 0.0 if isinstance(number, int) else number).astype(self.dtype)

    def _from_dlpack(self, tensor: Any) -> Array:
        if hasattr(tensor, "is_neg") and tensor.is_neg():  # PyTorch's DLPack drops the sign.
            raise self.error("got a lazily negated tensor", "pass x.resolve_neg()")
        try:
            if str(getattr(tensor, "dtype", "")) == "torch.bfloat16":  # NumPy cannot import these.
                bits = np.from_dlpack(tensor.view(sys.modules["torch"].int16))
                return bits.view(dtype_of(BF16))
            return np.from_dlpack(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as cause:
            raise self.error(
                f"NumPy cannot read the {type(tensor).__name__} that it got: {cause}",
                "pass a tensor in the CPU's memory, such as x.detach().cpu() in PyTorch",
            ) from None

    def require_within_limit(self, array: Array) -> None:
        """An empty or broadcast array can have sizes that no memory could hold."""
        if math.prod(filter(None, array.shape)) > limits.ELEMENTS:
            raise self.error(
                f"got the shape {array.shape}, over the limit of {limits.ELEMENTS} elements",
                "pass a smaller array",
            )

    def accepts(self, array: Array) -> bool:
        """Whether an array from `view` can be used where it lies."""
        flags = array.flags
        if array.dtype != self.dtype or not flags.aligned:
            return False
        if self._is_narrow and self._extended(array) is not array:
            return False
        if (self.is_donated or self.is_buffer) and not flags.writeable:
            return False
        if self.strides is None:
            return flags.c_contiguous
        width = array.itemsize
        return all(
            size < 2 or (step % width == 0 if want == DYNAMIC else step == want * width)
            for want, step, size in zip(self.strides, array.strides, array.shape, strict=True)
        )

    def copy(self, array: Array) -> Array:
        """A copy that this parameter accepts."""
        array = self._extended(array)
        if self.strides is None or not array.size:
            return np.array(array, self.dtype, order="C")
        strides, last = list(self.strides), [size - 1 for size in array.shape]
        span = 1 + sum(abs(s) * n for s, n in zip(strides, last, strict=True) if s != DYNAMIC)
        for dim in reversed(range(array.ndim)):
            if strides[dim] == DYNAMIC:
                strides[dim], span = span, span * array.shape[dim]
        first = sum(-s * n for s, n in zip(strides, last, strict=True) if s < 0)
        width = self.dtype.itemsize
        memory = np.zeros(span * width, np.uint8)
        copy = np.ndarray(
            array.shape, self.dtype, memory, first * width, [s * width for s in strides]
        )
        copy[...] = array
        return copy


def _dtype(type: Type, title: str, location: Location) -> np.dtype[Any]:
    try:
        if isinstance(type, MemRefType):
            _ = type.strided
        return dtype_of(element_type(type))
    except UnsupportedError as error:
        raise UnsupportedError(f"{title} is {type}: {error.message}", location, error.fix) from None
