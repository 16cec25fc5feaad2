"""Storing f32 weights in half the bytes, where that loses nothing and reading them is the work.

Many checkpoints were trained in bf16 or f16, and are only widened when they are loaded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.dialects import linalg
from terrace.ir.attributes import Elements
from terrace.ir.types import BF16, F16, F32, Type, dtype_of
from terrace.target import CpuTarget


def can_narrow(op: linalg.Generic, operand: int, target: CpuTarget) -> bool:
    """CPUs that lack FMA also lack an instruction that widens f16."""
    types = op.body.entry.arguments[operand].type, op.results[0].type.element
    return types == (F32, F32) and target.has_fma


def narrowest(weights: Elements) -> tuple[NDArray[Any], Type]:
    """The values of f32 weights, in a narrower type if one has the very same numbers."""
    values = weights.array()
    # The first row rules out nearly all weights that do not fit.
    if _fits_bf16(values[0]) and _fits_bf16(values):
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(dtype_of(BF16)), BF16
    if _fits_f16(values[0]) and _fits_f16(values):
        return values.astype(np.float16), F16
    return values, F32


def _fits_bf16(values: NDArray[Any]) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32), axis=None) & 0xFFFF


def _fits_f16(values: NDArray[Any]) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(np.float16), values)
