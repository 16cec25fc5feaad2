"""MLIR's built-in types. They are interned: compare them with `is` or `==`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from terrace.errors import UnsupportedError
from terrace.ir.affine import AffineMap
from terrace.ir.interned import Interned

if TYPE_CHECKING:
    from terrace.ir.attributes import Attribute

DYNAMIC = -(2**63)
"""Stands for a size, an offset or a stride that is known only at run time, as upstream's does."""


class Type(Interned):
    def __str__(self) -> str:
        from terrace.ir.syntax import type_text

        return type_text(self)


class IntegerType(Type):
    width: int
    signedness: Literal["", "s", "u"] = ""


class IndexType(Type):
    """A 64-bit integer that counts elements."""


class FloatType(Type):
    name: str
    width: int


class NoneType(Type):
    pass


class ComplexType(Type):
    element: Type


class TupleType(Type):
    members: tuple[Type, ...]


class FunctionType(Type):
    inputs: tuple[Type, ...]
    results: tuple[Type, ...]


class OpaqueType(Type):
    """A dialect's type, kept as its text, such as `!gpu.async.token`."""

    text: str


class ShapedType(Type):
    """A tensor, a memref or a vector of known rank."""

    shape: tuple[int, ...]
    element: Type

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return DYNAMIC not in self.shape

    @property
    def size(self) -> int:
        """The number of elements, or DYNAMIC."""
        return math.prod(self.shape) if self.is_static else DYNAMIC

    def with_shape(self, shape: Iterable[int]) -> Self:
        return _reshaped(self, tuple(shape))

    def with_element(self, element: Type) -> Self:
        return replace(self, element=element)


@lru_cache(1024)
def _reshaped(type: Any, shape: tuple[int, ...]) -> Any:
    return replace(type, shape=shape)


class RankedTensorType(ShapedType):
    encoding: "Attribute | None" = None


class VectorType(ShapedType):
    scalable: tuple[int, ...] = ()
    """The positions of the scalable dimensions."""


class StridedLayout(Interned):
    """Element `i` of a memref lies `offset + sum(i * strides)` elements into its allocation."""

    strides: tuple[int, ...]
    offset: int = 0


class MemRefType(ShapedType):
    layout: "StridedLayout | Attribute | None" = None
    """None is the identity: row-major, from offset 0."""
    space: "Attribute | None" = None

    @property
    def strided(self) -> StridedLayout:
        """The layout as strides and an offset."""
        if self.layout is None:
            return StridedLayout(row_major_strides(self.shape))
        if isinstance(self.layout, StridedLayout):
            return self.layout
        map = getattr(self.layout, "value", None)
        if isinstance(map, AffineMap) and (found := map.strides()):
            *strides, offset = (DYNAMIC if each is None else each for each in found)
            return StridedLayout(tuple(strides), offset)
        raise UnsupportedError(
            f"the layout of {self} is not strided", fix="write it as strided<[...], offset: ...>"
        )


class UnrankedTensorType(Type):
    element: Type


class UnrankedMemRefType(Type):
    element: Type
    space: "Attribute | None" = None


TensorType = RankedTensorType | UnrankedTensorType
BufferType = MemRefType | UnrankedMemRefType

INDEX = IndexType()
I1, I8, I16, I32, I64 = (IntegerType(width) for width in (1, 8, 16, 32, 64))
F16, F32, F64 = (FloatType(f"f{width}", width) for width in (16, 32, 64))
BF16 = FloatType("bf16", 16)


def dynamic_product(x: int, y: int) -> int:
    """Multiply two sizes or strides, either of which may be DYNAMIC."""
    return DYNAMIC if DYNAMIC in (x, y) else x * y


def may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two lists of sizes or strides can be the same at run time."""
    return len(first) == len(second) and all(
        x == y or DYNAMIC in (x, y) for x, y in zip(first, second, strict=True)
    )


def refines(precise: Sequence[int], vague: Sequence[int]) -> bool:
    """Whether one list of sizes or strides has every number that another has."""
    return len(precise) == len(vague) and all(
        y in (x, DYNAMIC) for x, y in zip(precise, vague, strict=True)
    )


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = list[int](), 1
    for size in reversed(shape):
        strides.append(stride)
        stride = dynamic_product(stride, size)
    return tuple(reversed(strides))


def element_type(of: Type) -> Type:
    """The type of a container's elements; any other type is its own."""
    return of.element if isinstance(of, ShapedType | TensorType | BufferType) else of


def width_of(scalar: Type) -> int:
    """The bits of an integer, a float or an index."""
    return scalar.width if isinstance(scalar, IntegerType | FloatType) else 64


def with_element(like: Type, element: Type) -> Type:
    """`like` with other elements; for a scalar, just `element`."""
    if isinstance(like, ShapedType | TensorType | BufferType):
        return replace(like, element=element)
    return element


_DTYPES: dict[Type, np.dtype[Any]] = {
    INDEX: np.dtype(np.int64),
    I1: np.dtype(np.bool_),
    F16: np.dtype(np.float16),
    F32: np.dtype(np.float32),
    F64: np.dtype(np.float64),
    ComplexType(F32): np.dtype(np.complex64),
    ComplexType(F64): np.dtype(np.complex128),
}


def dtype_of(scalar: Type) -> np.dtype[Any]:
    """How NumPy holds a scalar. An odd-width integer is extended to the next standard width."""
    if scalar in _DTYPES:
        return _DTYPES[scalar]
    if isinstance(scalar, IntegerType) and scalar.width <= 64:
        size = next(size for size in (1, 2, 4, 8) if 8 * size >= scalar.width)
        return _DTYPES.setdefault(
            scalar, np.dtype(f"{scalar.signedness or 'i'}{size}".replace("s", "i"))
        )
    if scalar is BF16:
        import ml_dtypes

        return _DTYPES.setdefault(scalar, np.dtype(ml_dtypes.bfloat16))
    raise UnsupportedError(
        f"values of type {scalar} cannot be computed with",
        fix="use f16, bf16, f32, f64, index or an integer type of at most 64 bits",
    )
