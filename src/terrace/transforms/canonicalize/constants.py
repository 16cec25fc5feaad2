"""Which constants the rules compute with, and how they add new ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.dialects import arith
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder
from terrace.ir.attributes import DenseElements, scalar_attr
from terrace.ir.types import TensorType, Type, VectorType, dtype_of, element_type

_LONGEST_FOLDED_VECTOR = 4096


def is_computable(type: Type) -> bool:
    """Whether NumPy can hold the elements of this type, as real numbers."""
    try:
        return dtype_of(element_type(type)).kind != "c"
    except UnsupportedError:
        return False


def is_foldable(type: Type) -> bool:
    if isinstance(type, VectorType) and (type.scalable or type.size > _LONGEST_FOLDED_VECTOR):
        return False
    return not isinstance(type, TensorType) and is_computable(type)


def constant_of(b: Builder, data: NDArray[Any], type: Type) -> AnyValue:
    """Add a constant scalar or vector, as a splat if it is one."""
    if not isinstance(type, VectorType):
        return b.add(arith.Constant.of(scalar_attr(data, type))).result
    flat = np.ascontiguousarray(data).reshape(-1)
    is_splat = flat.tobytes() == flat[:1].tobytes() * flat.size
    return b.add(arith.Constant.of(DenseElements(type, flat[:1] if is_splat else data))).result
