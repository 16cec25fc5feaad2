"""Arrays to call programs with, and exact comparisons of what the calls leave."""

import ml_dtypes
import numpy as np

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def counting(*shape):
    """0, 1, 2 and so on in f32, so that no two elements are equal."""
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def as_tuple(results):
    """What a `Program` returned, even if that is a single array."""
    return results if isinstance(results, tuple) else (results,)


def assert_same_bits(got, want):
    """Bit for bit, except that any NaN is as good as another."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if got.dtype.kind in "fV":
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_array_equal(
            np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want)
        )
    np.testing.assert_array_equal(got, want)


def outcome(program, arguments):
    """The results of a call on copies of the arguments, and then those copies."""
    given = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    return [*as_tuple(program(*given)), *(x for x in given if isinstance(x, np.ndarray))]


def assert_same_outcomes(program, reference, calls, same=assert_same_bits):
    """`calls` has the arguments of each call. If it is empty, there is one call without any."""
    for arguments in calls or [()]:
        pairs = zip(outcome(program, arguments), outcome(reference, arguments), strict=True)
        for got, want in pairs:
            same(got, want)
