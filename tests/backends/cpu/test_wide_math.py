"""Our vector code for functions of two arguments, and in f64."""

import itertools

import numpy as np
import pytest

import terrace

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def compiled(name, *arrays):
    type = f"tensor<{len(arrays[0])}xf{8 * arrays[0].itemsize}>"
    names = [f"%x{i}" for i in range(len(arrays))]
    text = f"""func.func @main({", ".join(f"{x}: {type}" for x in names)}) -> {type} {{
        %y = math.{name} {", ".join(names)} : {type}
        return %y : {type} }}"""
    return terrace.compile(terrace.parse(text))(*arrays)


def assert_within(ulps, got, exact):
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    assert (np.abs(got - exact) / np.spacing(np.abs(rounded)))[finite].max() <= ulps


@pytest.mark.parametrize(
    ("name", "exact", "ulps"), [("powf", np.power, 0.6), ("atan2", np.arctan2, 2.5)]
)
def test_functions_of_two_floats(name, exact, ulps):
    random = np.random.default_rng(0)
    edges = [0, 1e-45, 2**-126, 0.5, 1, 1 + 2**-23, 2, 3, 127, 149.5, 1e9, 3e38, np.inf, np.nan]
    corners = np.float32(list(itertools.product([*edges, *np.negative(edges)], repeat=2))).T
    bits = random.integers(0, 1 << 32, (2, 20_000), np.uint32).view(np.float32)
    bits[np.isnan(bits)] = np.nan
    x, y = np.hstack([corners, bits, 9 * random.standard_normal((2, 50_001), np.float32)])
    assert_within(ulps, compiled(name, x, y), exact(x.astype("f8"), y.astype("f8")))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="NumPy has no wider float here")
@pytest.mark.parametrize("name", ["exp", "log"])
def test_functions_in_f64(name):
    random = np.random.default_rng(0)
    edges = np.array(
        [0, 5e-324, 2**-1022, 1, 707.9, 708.1, 709.78, 709.79, 745, 746.1, 1e308, np.inf]
    )
    x = np.hstack(
        [
            [*edges, *-edges, np.nan],
            np.exp(random.uniform(-744, 709, 20_000)),
            *(random.uniform(-high, high, 20_000) for high in (2, 750)),
        ]
    )
    assert_within(1.1, compiled(name, x), getattr(np, name)(x.astype(np.longdouble)))
