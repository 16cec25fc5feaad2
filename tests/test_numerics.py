"""The promises of docs/numerics.md, on every target."""

from functools import partial

import numpy as np
import pytest
import special_values as special
from arrays import as_tuple

import terrace
from terrace.comparison import difference

slow = partial(pytest.param, marks=pytest.mark.slow)
COMPUTATIONS = [
    partial(special.floats, "f32"),
    partial(special.integers, "i32"),
    partial(special.reductions, 37, 1),
    partial(special.softmax, 37),
    *(slow(partial(special.floats, element)) for element in ("f16", "bf16", "f64")),
    *(slow(partial(special.integers, element)) for element in ("i8", "i64")),
    *(slow(partial(special.products, element)) for element in ("f16", "f32")),
    slow(partial(special.reductions, 37, 0)),
    slow(partial(special.wrapping_products)),
    slow(partial(special.scales)),
    slow(partial(special.padding)),
    slow(partial(special.attention, 37)),
]
LONG = [
    *(partial(special.reductions, 2**16 + 1, axis) for axis in (0, 1)),
    partial(special.softmax, 20_011),
    partial(special.attention, 4_099),
    partial(special.hidden_infinities),
]
"""Long enough to be cut into parts or blocks, which strict code does not do."""
WAYS = [(target, strict) for target in ("cpu", "cuda-sim") for strict in (False, True)]


def name(value):
    if isinstance(value, partial):
        return "-".join([value.func.__name__, *map(str, value.args)])
    return "strict" if value is True else "usual" if value is False else None


def require_right_results(computation, **options):
    results = terrace.compile(terrace.parse(computation.text), **options)(*computation.arguments)
    pairs = zip(computation.results.items(), as_tuple(results), strict=True)
    assert not {what: wrong for (what, want), got in pairs if (wrong := difference(got, want, 0))}


@pytest.mark.parametrize(("target", "strict"), [("reference", True), *WAYS], ids=name)
@pytest.mark.parametrize("make", COMPUTATIONS, ids=name)
def test_special_values(make, target, strict):
    require_right_results(make(), target=target, strict=strict)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("make", LONG, ids=name)
def test_special_values_in_long_rows(make, target):
    require_right_results(make(), target=target)


def summing(shape, kept="f32", dimensions="[0]"):
    return terrace.parse(f"""
    func.func @main(%x: tensor<{shape}xf32>) -> tensor<{kept}> {{
      %zero = arith.constant dense<0.0> : tensor<{kept}>
      %sum = linalg.reduce {{ arith.addf }} ins(%x : tensor<{shape}xf32>)
          outs(%zero : tensor<{kept}>) dimensions = {dimensions}
      return %sum : tensor<{kept}>
    }}""")


@pytest.fixture(scope="module")
def tenths():
    return np.full(2**26, 0.1, np.float32)


@pytest.mark.parametrize(
    ("shape", "sizes", "kept", "dimensions"),
    [
        (f"{2**26}", [-1], "f32", [0]),
        slow("?", [-1], "f32", [0]),
        slow("8192x8192", [8192, -1], "f32", [0, 1]),
        slow("?x?", [2**24, 4], "f32", [0, 1]),
        slow("?x?", [4, 2**24], "f32", [0, 1]),
        slow(f"{2**24}x4", [2**24, 4], "f32", [0, 1]),
        slow(f"16x{2**22}", [16, -1], "16xf32", [1]),
        slow(f"{2**22}x16", [-1, 16], "16xf32", [0]),
        slow("?x16", [-1, 16], "16xf32", [0]),
    ],
)
def test_a_long_sum_stays_accurate_on_one_thread(tenths, shape, sizes, kept, dimensions):
    total = terrace.compile(summing(shape, kept, dimensions), threads=1)(tenths.reshape(sizes))
    np.testing.assert_allclose(total, 0.1 * tenths.size / total.size, rtol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_strict_code_adds_in_the_order_of_the_source(target):
    x = np.random.default_rng(0).standard_normal(300, np.float32)
    total = terrace.compile(summing("300"), target=target, strict=True)(x)
    assert total == np.add.accumulate(x)[-1] != np.add.accumulate(x[::-1])[-1]


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_strict_code_rounds_a_product_before_it_adds(target):
    text = """
    func.func @main(%x: tensor<19xf32>, %y: tensor<19xf32>) -> tensor<19xf32> {
      %square = arith.mulf %x, %x : tensor<19xf32>
      %sum = arith.addf %square, %y : tensor<19xf32>
      return %sum : tensor<19xf32>
    }"""
    x = np.full(19, 1 + 2**-12, np.float32)  # Its square loses 2 ** -24.
    assert not terrace.compile(terrace.parse(text), target=target, strict=True)(x, -x * x).any()
