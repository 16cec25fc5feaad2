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
    for element in BF16, F16:
        # The first row rules out nearly all weights that do not fit.
        if (
            _exactly(values[0], element) is not None
            and (narrow := _exactly(values, element)) is not None
        ):
            return narrow, element
    return values, F32


def _exactly(values: NDArray[Any], element: Type) -> NDArray[Any] | None:
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype_of(element))
        return narrow if np.array_equal(narrow, values) else None
