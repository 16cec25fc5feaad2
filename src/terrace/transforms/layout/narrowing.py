"""Storing f32 weights in half the bytes, where that loses nothing and reading them is the work.

Many checkpoints were trained in bf16 or f16, and are only widened when they are loaded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.analysis import nests
from terrace.dialects import linalg
from terrace.ir.attributes import Elements
from terrace.ir.types import BF16, F16, F32, Type, dtype_of
from terrace.target import CpuTarget
from terrace.transforms.schedule.registers import RegisterTile
from terrace.transforms.schedule.tasks import reuse_count

_MOST_ROWS = 8
"""With more, the FMA units are the limit, and widening would take some of their time."""


def is_bound_by_weights(
    op: linalg.Generic, operand: int, tile: RegisterTile, target: CpuTarget
) -> bool:
    element = op.body.entry.arguments[operand]
    if element.type is not F32 or op.results[0].type.element is not F32:
        return False
    large = 4 * nests.nominal_count(nests.inputs(op)[operand].shape) > target.l2_bytes // 2
    return large and target.has_fma and reuse_count(op, tile) <= _MOST_ROWS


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
