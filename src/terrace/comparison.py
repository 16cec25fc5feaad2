"""When two arrays count as the same result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
"""For each float type: a share of the largest finite magnitude that is expected."""


def describe(array: Array) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def difference(got: Array, want: Array, tolerance: float | None = None) -> str | None:
    """How `got` falls short of `want`, as words that follow its name; None if it does not.

    Integers, infinities and the places of NaNs must always be equal. A tolerance of 0 asks for
    equal bits in all other floats, and None for the usual tolerance of their type.
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {describe(got)}, not {describe(want)}"
    if want.dtype.kind == "c":
        return difference(_parts(got), _parts(want), tolerance)
    if want.dtype.name not in TOLERANCES:
        return _worst(got, want, got != want, None)
    tolerance = TOLERANCES[want.dtype.name] if tolerance is None else tolerance
    with np.errstate(all="ignore"):
        x, y = got.astype(np.float64), want.astype(np.float64)
        equal = (x == y) | (np.isnan(x) & np.isnan(y))
        distance = np.where(equal, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
        if tolerance == 0:
            other_zero = (y == 0) & (np.signbit(x) != np.signbit(y))
            return _worst(got, want, ~equal | other_zero, distance)
        scale = np.abs(y[np.isfinite(y)]).max(initial=0) or 1
    return _worst(got, want, distance > tolerance * scale, distance)


def _parts(numbers: Array) -> Array:
    """Complex numbers as pairs of floats."""
    return np.stack([np.real(numbers), np.imag(numbers)], -1)


def _worst(got: Array, want: Array, wrong: Array, distance: Array | None) -> str | None:
    if not wrong.any():
        return None
    ranked = wrong if distance is None else np.where(wrong, distance, -1)
    at = tuple(map(int, np.unravel_index(np.argmax(ranked), wrong.shape)))
    values = f"{got[at]!s}, not {want[at]!s}"
    if not at:
        return f"is {values}"
    count = np.count_nonzero(wrong)
    return f"differs in {count} of {wrong.size} elements; at {list(at)} it is {values}"
