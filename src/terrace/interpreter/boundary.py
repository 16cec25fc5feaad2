"""How arrays from outside become the interpreter's values, and how its values become arrays."""

from typing import Any

import numpy as np

from terrace.errors import InputError
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import Array, cell, listed
from terrace.ir.types import (
    BF16,
    BufferType,
    MemRefType,
    ShapedType,
    Type,
    VectorType,
    element_type,
    refines,
)


def checked_array(given: Any, type: Type, what: str) -> Array:
    """An array of a type's shape and elements. A Python number is converted; an array never."""
    element = type if isinstance(type, VectorType) else element_type(type)
    dtype, inner = cell(element)
    array = np.asarray(given, None if isinstance(given, np.ndarray | np.generic) else dtype)
    if element_type(element) is BF16 and array.dtype == np.uint16:
        array = array.view(dtype)
    outer = () if element is type else type.shape if isinstance(type, ShapedType) else None
    if array.dtype != dtype or (outer is not None and not refines(array.shape, outer + inner)):
        raise InputError(f"{what} is {array.dtype}{listed(array.shape)}, but {type} is wanted")
    return array


def ranked(type: Type, value: Any) -> MemRefType:
    """A buffer type, given the shape of a value if it has none."""
    assert isinstance(type, BufferType)
    return type if isinstance(type, MemRefType) else MemRefType(value.shape, type.element)


def exported(value: Any) -> Array:
    """An array that the caller owns. All of it must be defined."""
    return np.array(value[...] if isinstance(value, Buffer) else value, order="C")
