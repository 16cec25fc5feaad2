"""Scalar ops against Python's own integers and fractions."""

import math
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from arrays import FLOATS
from interpreted import lists, program, results, trap

from terrace.interpreter import floats
from terrace.ir.types import IntegerType, dtype_of


def signed(number, width):
    return (number + (1 << width - 1)) % (1 << width) - (1 << width - 1)


def toward_zero(x, y):
    return int(Fraction(x, y))


INTEGER_OPS = {
    "arith.addi": lambda x, y, w: x + y,
    "arith.subi": lambda x, y, w: x - y,
    "arith.muli": lambda x, y, w: x * y,
    "arith.xori": lambda x, y, w: x ^ y,
    "arith.maxsi": lambda x, y, w: max(x, y),
    "arith.minui": lambda x, y, w: min(x % 2**w, y % 2**w),
    "arith.divsi": lambda x, y, w: toward_zero(x, y),
    "arith.remsi": lambda x, y, w: x - toward_zero(x, y) * y,
    "arith.floordivsi": lambda x, y, w: x // y,
    "arith.ceildivsi": lambda x, y, w: -(-x // y),
    "arith.divui": lambda x, y, w: x % 2**w // (y % 2**w),
    "arith.remui": lambda x, y, w: x % 2**w % (y % 2**w),
    "arith.ceildivui": lambda x, y, w: -(-(x % 2**w) // (y % 2**w)),
    "arith.shli": lambda x, y, w: x << y,
    "arith.shrsi": lambda x, y, w: x >> y,
    "arith.shrui": lambda x, y, w: x % 2**w >> y,
    "math.ipowi": lambda x, y, w: pow(x, y, 2**w) if y >= 0 else x**-y if abs(x) == 1 else 0,
    "math.absi": lambda x, y, w: abs(x),
    "math.ctpop": lambda x, y, w: (x % 2**w).bit_count(),
    "math.ctlz": lambda x, y, w: w - (x % 2**w).bit_length(),
    "math.cttz": lambda x, y, w: (x & -x).bit_length() - 1 if x else w,
}


def on_tensor_and_scalars(op, type, *arrays):
    """The op's results on whole tensors, after checking that it gives each scalar the same bits."""
    names = ", ".join(f"%x{i}" for i in range(len(arrays)))
    whole = f"tensor<?x{type}>"
    loads = " ".join(f"%s{i} = tensor.extract %x{i}[%i] : {whole}" for i in range(len(arrays)))
    text = program(
        f"({', '.join(f'%x{i}: {whole}' for i in range(len(arrays)))}) -> ({whole}, {whole})",
        f"""%all = {op} {names} : {whole}
        %n = tensor.dim %x0, %c0 : {whole}
        %each = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x0) -> {whole} {{
          {loads}
          %y = {op} {names.replace("x", "s")} : {type}
          %u = tensor.insert %y into %t[%i] : {whole}
          scf.yield %u : {whole}
        }}
        return %all, %each : {whole}, {whole}""",
    )
    together, apart = results(text, *arrays)
    number = together == together
    assert (number == (apart == apart)).all()
    assert together[number].tobytes() == apart[number].tobytes()
    return together


@pytest.mark.parametrize("width", [1, 4, 8, 17, 32, 64])
@pytest.mark.parametrize("op", INTEGER_OPS)
def test_integers_wrap_around(op, width):
    generator = random.Random(width)
    numbers = [0, 1, -1, 2, -7, 2 ** (width - 1), 2 ** (width - 1) - 1, generator.getrandbits(64)]
    numbers = sorted({signed(number, width) for number in numbers})
    seconds = [0, width // 2, width - 1] if ".sh" in op else [y for y in numbers if y]
    pairs = [(x, y) for x in numbers for y in seconds if x or y >= 0 or op != "math.ipowi"]
    columns = [
        np.array(each).astype(dtype_of(IntegerType(width))) for each in zip(*pairs, strict=True)
    ]
    is_unary = op.startswith("math") and op != "math.ipowi"
    got = on_tensor_and_scalars(op, f"i{width}", *columns[: 2 - is_unary])
    want = [signed(INTEGER_OPS[op](x, y, width), width) for x, y in pairs]
    assert got.tolist() == ([bool(bit) for bit in want] if width == 1 else want)


@pytest.mark.parametrize("type", FLOATS)
@pytest.mark.parametrize("name", ["exp", "tanh", "erf", "log", "sin", "sqrt"])
def test_functions_are_rounded_from_double(name, type):
    x = np.random.default_rng(0).uniform(0.01, 4, 37).astype(FLOATS[type])
    got = on_tensor_and_scalars(f"math.{name}", type, x[::-1])
    want = np.array([getattr(math, name)(float(each)) for each in x[::-1]])
    assert got.dtype == x.dtype
    if type == "f64":
        np.testing.assert_allclose(got, want, rtol=1e-15)
    else:
        assert got.tobytes() == want.astype(x.dtype).tobytes()


@pytest.mark.parametrize("type", FLOATS)
@pytest.mark.parametrize(
    ("op", "want"),
    [
        ("maximumf", "0.0 0.0 nan nan 2.0"),
        ("minimumf", "-0.0 -0.0 nan nan 1.0"),
        ("maxnumf", "0.0 0.0 1.0 1.0 2.0"),
        ("minnumf", "-0.0 -0.0 1.0 1.0 1.0"),
    ],
)
def test_extremes_order_zeros_and_treat_nan(op, want, type):
    x = np.array([0.0, -0.0, np.nan, 1, 1], FLOATS[type])
    y = np.array([-0.0, 0.0, 1, np.nan, 2], FLOATS[type])
    got = on_tensor_and_scalars(f"arith.{op}", type, x, y)
    assert " ".join(str(float(each)) for each in got) == want


def test_round_takes_halves_away_from_zero():
    x = np.array([0.5, -2.5, np.nextafter(0.5, 0), -0.2, np.inf])
    assert (
        str(on_tensor_and_scalars("math.round", "f64", x).tolist()) == "[1.0, -3.0, 0.0, -0.0, inf]"
    )


def test_fma_rounds_once():
    # The product is just past a tie of f32, by less than f64 can add to 1.
    a, b = np.float32([2.0**-24 * (1 + 2.0**-20)]), np.float32([1 - 2.0**-20])
    c = np.float32([1 + 2.0**-23])
    assert on_tensor_and_scalars("math.fma", "f32", a, b, c) == c
    x = np.array([1 + 2.0**-30])
    assert on_tensor_and_scalars("math.fma", "f64", x, x, -x * x) == 2.0**-60


def test_conversion_to_bf16_rounds_once():
    bf16 = np.dtype(ml_dtypes.bfloat16)
    assert floats.rounded(np.float64(1 + 2.0**-8 + 2.0**-40), bf16) == 1 + 2.0**-7
    assert floats.rounded(np.int64(2**62 + 2**54 + 1), bf16) == 2.0**62 + 2.0**55


@pytest.mark.parametrize(
    ("op", "source", "target", "given", "want"),
    [
        ("extsi", "i1", "i32", True, -1),
        ("extui", "i1", "i32", True, 1),
        ("extui", "i4", "i8", -1, 15),
        ("trunci", "i32", "i4", 24, -8),
        ("trunci", "i32", "i1", 2, False),
        ("sitofp", "i1", "f32", True, -1.0),
        ("uitofp", "i64", "f64", -1, 2.0**64),
        ("fptosi", "f32", "i8", -128.9, -128),
        ("fptoui", "f64", "i64", 2.0**63, -(2**63)),
        ("index_castui", "i8", "index", -1, 255),
        ("index_cast", "i8", "index", -1, -1),
        ("bitcast", "f32", "i32", 1.0, 0x3F800000),
        ("truncf", "f32", "f16", 1e6, math.inf),
    ],
)
def test_casts(op, source, target, given, want):
    body = f"%y = arith.{op} %x : {source} to {target}\nreturn %y : {target}"
    assert lists(program(f"(%x: {source}) -> {target}", body), given) == [want]


@pytest.mark.parametrize(
    ("predicate", "want"),
    {
        "olt": "1000",
        "ult": "1001",
        "one": "1010",
        "ueq": "0101",
        "ord": "1110",
        "uno": "0001",
    }.items(),
)
def test_float_comparisons(predicate, want):
    text = program(
        "(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xi1>",
        f"%r = arith.cmpf {predicate}, %x, %y : tensor<4xf32>\nreturn %r : tensor<4xi1>",
    )
    assert lists(text, [0, 1, 2, math.nan], [1, 1, 1, 1]) == [[bit == "1" for bit in want]]


def test_division_by_zero_traps():
    text = program("(%x: i32) -> i32", "%y = arith.remui %x, %x : i32 // here\nreturn %y : i32")
    assert "divides an integer by zero" in trap(text, 0)


@pytest.mark.parametrize(
    "op", ["arith.shli %n, %n : i32", "arith.fptosi %x : f32 to i32"], ids=["shift", "cast"]
)
def test_poison_traps_only_where_it_is_chosen(op):
    text = program(
        "(%n: i32, %x: f32, %keep: i1) -> i32",
        f"%p = {op}\n%r = arith.select %keep, %p, %n : i32\nreturn %r : i32 // here",
    )
    assert lists(text, 32, 3e9, False) == [32]
    assert "undefined" in trap(text, 32, 3e9, True)


def test_fma_of_doubles_rounds_once():
    rng = np.random.default_rng(0)
    near_one = 1 + rng.integers(-4, 5, (2, 3000)) * 2.0 ** -rng.choice([26, 27, 52], (2, 3000))
    a, b = near_one * 2.0 ** rng.choice([0, 0, 0, 390, -390, 500, -530], (2, 3000))
    a[:1000] = rng.standard_normal(1000)
    c = a * b * rng.choice([-1, 1, 2.0**20, 2.0**-53, -(2.0**-110), 0], 3000)
    c[::7] = 2.0**53 + 2 * rng.integers(0, 2, len(c[::7]))  # Sums that fall near a tie.
    exact = [
        float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)
    ]
    with np.errstate(all="ignore"):
        assert floats.fma(a, b, c).tolist() == exact
        assert floats.fma(*np.float64([1e308, 10, -np.inf])) == -np.inf
        assert np.signbit(floats.fma(*np.float64([0, -1, -0.0])))


def test_a_bitcast_of_an_odd_width_keeps_its_bits():
    text = program(
        "(%x: tensor<2xi4>) -> tensor<2xui4>",
        "%r = tensor.bitcast %x : tensor<2xi4> to tensor<2xui4>\nreturn %r : tensor<2xui4>",
    )
    assert results(text, [-1, 7])[0].tolist() == [15, 7]
