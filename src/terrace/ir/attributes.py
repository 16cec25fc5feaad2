"""MLIR's built-in attributes: immutable, hashable, and equal when they mean the same."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.errors import UnsupportedError
from terrace.ir.affine import AffineMap, IntegerSet
from terrace.ir.types import I1, I64, FloatType, ShapedType, StridedLayout, Type, dtype_of

_COMPARED_BYTES = 4096
"""Larger constants are equal only if they are one object, so that no hash reads a weight."""


class Attribute:
    __slots__ = ()

    def __str__(self) -> str:
        from terrace.ir.syntax import attribute_text

        return attribute_text(self)


@dataclass(frozen=True, slots=True)
class UnitAttr(Attribute):
    pass


@dataclass(frozen=True, slots=True)
class IntegerAttr(Attribute):
    """A signless value is held as signed, except that an `i1` is 0 or 1."""

    value: int
    type: Type = I64


@dataclass(frozen=True, slots=True)
class FloatAttr(Attribute):
    """Held as bits, so that a NaN equals itself and the two zeros differ."""

    bits: int
    type: FloatType

    @property
    def value(self) -> float:
        return float(scalar_array(self))


@dataclass(frozen=True, slots=True)
class StringAttr(Attribute):
    value: str


@dataclass(frozen=True, slots=True)
class TypeAttr(Attribute):
    value: Type


@dataclass(frozen=True, slots=True)
class SymbolRefAttr(Attribute):
    """`@outer::@inner` is the path `("outer", "inner")`."""

    path: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ArrayAttr(Attribute):
    items: tuple[Attribute, ...]


@dataclass(frozen=True, slots=True)
class DictionaryAttr(Attribute):
    items: tuple[tuple[str, Attribute], ...] = ()

    def get(self, name: str) -> Attribute | None:
        return dict(self.items).get(name)


@dataclass(frozen=True, slots=True)
class DenseArrayAttr(Attribute):
    """`array<i64: 1, 2>`. Floats are held as their bits."""

    values: tuple[int, ...]
    element: Type = I64


@dataclass(frozen=True, slots=True)
class AffineMapAttr(Attribute):
    value: AffineMap


@dataclass(frozen=True, slots=True)
class IntegerSetAttr(Attribute):
    value: IntegerSet


@dataclass(frozen=True, slots=True)
class StridedLayoutAttr(Attribute):
    value: StridedLayout


@dataclass(frozen=True, slots=True)
class OpaqueAttr(Attribute):
    """An attribute kept as its text, such as `#gpu.address_space<workgroup>`."""

    text: str
    type: Type | None = None
    """What follows it after a colon, as in `1.0 : f8E5M2`."""


class Elements(Attribute):
    """A constant tensor or vector."""

    __slots__ = ()
    type: ShapedType

    @property
    def splat(self) -> IntegerAttr | FloatAttr | None:
        """The one value that every element has, if the constant was given that way."""
        return None

    def array(self) -> NDArray[Any]:
        """The values, read-only, with any strides. A splat takes no memory."""
        raise NotImplementedError


class DenseElements(Elements):
    """`dense<...>`. `data` has the type's shape and dtype and any strides, or rank 0 if a splat."""

    __slots__ = ("data", "type")

    def __init__(self, type: ShapedType, data: NDArray[Any]) -> None:
        self.type, self.data = type, data.reshape(()) if data.size == 1 else data.view()
        self.data.flags.writeable = False

    @property
    def splat(self) -> IntegerAttr | FloatAttr | None:
        if self.data.ndim or self.data.dtype.kind == "c":
            return None
        return scalar_attr(self.data, self.type.element)

    def array(self) -> NDArray[Any]:
        return np.broadcast_to(self.data, self.type.shape)

    def _key(self) -> tuple[Type, bytes | int]:
        return self.type, self.data.tobytes() if self.data.nbytes <= _COMPARED_BYTES else id(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DenseElements) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(eq=False)
class Blob:
    """An entry of a file's `dialect_resources`. `data` is None if the file left it out."""

    name: str
    data: NDArray[np.uint8] | None = None
    alignment: int = 1


@dataclass(frozen=True, slots=True)
class ResourceElements(Elements):
    """`dense_resource<name>`."""

    type: ShapedType
    blob: Blob

    def array(self) -> NDArray[Any]:
        if self.blob.data is None:
            raise UnsupportedError(
                f"the file does not hold the data of dense_resource<{self.blob.name}>",
                fix="export the model again without eliding its resources",
            )
        values = self.blob.data.view(dtype_of(self.type.element)).reshape(self.type.shape)
        values.flags.writeable = False
        return values


UNIT = UnitAttr()
TRUE, FALSE = IntegerAttr(1, I1), IntegerAttr(0, I1)


def scalar_attr(value: float | NDArray[Any] | np.generic, type: Type) -> IntegerAttr | FloatAttr:
    """The attribute for a number, rounded to `type` if that is a float."""
    if not isinstance(type, FloatType):
        return IntegerAttr(int(value), type)
    with np.errstate(all="ignore"):
        rounded = np.asarray(value).astype(dtype_of(type))
    return FloatAttr(int(rounded.view(f"u{rounded.itemsize}")), type)


def scalar_array(attribute: IntegerAttr | FloatAttr) -> NDArray[Any]:
    """A number as an array of rank 0."""
    dtype = dtype_of(attribute.type)
    if isinstance(attribute, IntegerAttr):
        return np.array(attribute.value, dtype)
    return np.array(attribute.bits, f"u{dtype.itemsize}").view(dtype)
