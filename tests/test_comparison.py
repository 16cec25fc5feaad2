import numpy as np
import pytest

from terrace.comparison import difference

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("got", "want", "tolerance", "same"),
    [
        ([100.005, 0.005], [100, 0], None, True),
        ([100, 0.02], [100, 0], None, False),
        ([100, 0.02], [100, 0], 1e-3, True),
        ([NAN, INF, 1.00001], [-NAN, INF, 1], None, True),
        ([INF, 2], [INF, 1], None, False),
        ([NAN], [1], 1e9, False),
        ([1], [INF], 1e9, False),
        ([-INF], [INF], None, False),
        ([-0.0], [0.0], None, True),
        ([-0.0], [0.0], 0, False),
        ([NAN], [-NAN], 0, True),
        ([], [], None, True),
    ],
)
def test_floats(got, want, tolerance, same):
    assert (difference(np.float32(got), np.float32(want), tolerance) is None) == same


def test_complex_numbers_are_pairs_of_floats():
    want = np.complex64([complex(NAN, 1), 2j])
    assert difference(want.copy(), want, 0) is None
    assert "at [1, 1] it is -2.0, not 2.0" in difference(np.complex64([want[0], -2j]), want)


def test_integers_shapes_and_types_must_be_equal():
    big = np.array([2**62, 5])
    assert difference(np.add(big, [1, 0]), big, 0.5).startswith(
        "differs in 1 of 2 elements; at [0]"
    )
    assert difference(big[:1], big) == "is int64[1], not int64[2]"
    assert difference(np.zeros(2), np.zeros(2, np.float32)) == "is float64[2], not float32[2]"
