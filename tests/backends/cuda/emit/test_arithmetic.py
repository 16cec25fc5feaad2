"""Elementwise ops on awkward numbers, against the interpreter."""

import ml_dtypes
import numpy as np
import pytest
from arrays import FLOATS
from on_gpu import agree, launched

from terrace.backends.cuda.emit import functions

INTEGERS = {"i8": np.int8, "i32": np.int32, "i64": np.int64, "index": np.int64}
OTHERS = {"i1": np.bool_, "i5": np.int8}


def check(type, ops, xs, ys, **options):
    """Each thread applies each (op text, result type) to one pair %x, %y."""
    dtypes = FLOATS | INTEGERS | OTHERS
    with np.errstate(all="ignore"):
        pairs = [each.ravel().astype(dtypes[type]) for each in np.meshgrid(xs, ys)]
    types = [f"memref<?x{each}>" for each in (type, type, *(result for _, result in ops))]
    body = [f"%x = memref.load %m0[%t] : {types[0]}", f"%y = memref.load %m1[%t] : {types[0]}"]
    for i, (text, _) in enumerate(ops, 2):
        body += f"%r{i} = {text}", f"memref.store %r{i}, %m{i}[%t] : {types[i]}"
    signature = ", ".join(f"%m{i}: {each}" for i, each in enumerate(types))
    outputs = [np.zeros(len(pairs[0]), dtypes[result]) for _, result in ops]
    agree(launched(signature, "\n".join(body), len(pairs[0])), [*pairs, *outputs], **options)


def awkward(type):
    info = ml_dtypes.finfo(FLOATS[type])
    edges = [0.0, 1 + float(info.eps), 2.5, np.inf, float(info.max), float(info.smallest_subnormal)]
    return [*edges, -0.0, -0.5, -np.inf, np.nan]


@pytest.mark.parametrize("type", FLOATS)
def test_float_arithmetic_is_exact(type):
    binary = "addf", "subf", "mulf", "divf", "maximumf", "minimumf"
    unary = "absf", "floor", "ceil", "round", "roundeven", "trunc", "sqrt"
    ops = [(f"arith.{name} %x, %y : {type}", type) for name in binary]
    ops += [(f"math.{name} %x : {type}", type) for name in unary]
    ops += [(f"arith.negf %x : {type}", type), (f"math.fma %x, %y, %x : {type}", type)]
    ops += [(f"arith.cmpf {p}, %x, %y : {type}", "i1") for p in ("olt", "une", "uno", "oeq", "one")]
    ops += [(f"math.{name} %x : {type}", "i1") for name in ("isnan", "isinf", "isnormal")]
    check(type, ops, awkward(type), awkward(type), strict=True)


@pytest.mark.parametrize("type", ["f16", "f64"])
def test_remainders_are_exact(type):
    numbers = [0.0, -0.0, 0.3, -7.0, 2.5, 999.0, np.inf, np.nan]
    check(type, [(f"arith.remf %x, %y : {type}", type)], numbers, numbers)


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_narrowing_rounds_once_to_even(type):
    ties = [1 + n * 2.0**-bits for bits in (8, 11) for n in (1, 3)]
    numbers = [x + nudge for x in ties for nudge in (0, 2.0**-23, 2.0**-40, -(2.0**-40))]
    numbers += [np.nan, -np.inf, 65520, 3.4e38, 6e-8, 1e-40, -0.0]
    check(type, [(f"arith.truncf %x : {type} to {t}", t) for t in ("f16", "bf16")], numbers, [0])


@pytest.mark.parametrize("type", INTEGERS)
def test_integer_arithmetic(type):
    info = np.iinfo(INTEGERS[type])
    numbers = np.array([0, 1, -1, 2, -3, 100, info.max, info.min + 1])
    names = "addi subi muli andi xori maxsi minui divsi divui remsi remui floordivsi ceildivsi"
    ops = [(f"arith.{n} %x, %y : {type}", type) for n in [*names.split(), "ceildivui"]]
    ops += [(f"arith.cmpi {p}, %x, %y : {type}", "i1") for p in ("slt", "uge", "ne")]
    if type != "index":
        ops += [(f"math.{n} %x : {type}", type) for n in ("absi", "ctlz", "cttz", "ctpop")]
        ops += [(f"arith.{n}itofp %x : {type} to {t}", t) for n in "su" for t in FLOATS]
        ops += [(f"arith.trunci %x : {type} to i1", "i1")]
        ops += [(f"arith.index_castui %x : {type} to index", "index")]
    check(type, ops, numbers, numbers[1:])


def test_shifts_and_powers():
    names = "arith.shli", "arith.shrsi", "arith.shrui", "math.ipowi"
    check("i8", [(f"{name} %x, %y : i8", "i8") for name in names], [0, 1, -1, 3, -77], [0, 1, 5, 7])
    check("i32", [("math.ipowi %x, %y : i32", "i32")], [1, -1, 3], [-1, -2, 21])


def test_affine_division_rounds_down_whatever_the_sign_and_the_size():
    results = "x floordiv 3", "x mod 7", "(x * 8 + y) floordiv 4", "(x - 5) mod 4", "x ceildiv 5"
    results += "(t * 6 - 100) floordiv 4", "(t - 9) mod 3", "t * 4294967296 + x mod 2"
    ops = [(f"affine.apply affine_map<(x, y, t) -> ({r})>(%x, %y, %t)", "index") for r in results]
    check("index", ops, [0, 1, -1, 11, -13, 2**31, -(2**40) - 1], [0, -3, 2**33])


def within(units):
    def same(got, want):
        info = np.finfo(want.dtype)
        np.testing.assert_allclose(got, want, units * info.eps, units * info.smallest_subnormal)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))

    return same


SAMPLES = [1e-310, 1e-40, 1e-9, 0.01, 0.3, 0.7, 0.999, 1, 1.001, 1.5, 2, 3.1, 5.7, 9, 26, 88, 100]
SAMPLES += [700, 710.2, 740, 12345.678, 1e15, 1e30, 1e300, np.inf, 0.0]
SAMPLES += [np.nan, *(-x for x in SAMPLES)]


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_functions_are_accurate_and_keep_special_values(type):
    names = functions.SINGLE if type == "f32" else sorted({*functions.DOUBLE} - {"powf", "atan2"})
    ops = [(f"math.{name} %x : {type}", type) for name in names]
    check(type, ops, SAMPLES, [0], same=within(6))


def test_functions_of_two_operands():
    numbers = [0.0, -0.0, 1, -1, 0.5, -2, 3, -7.5, 41, np.inf, -np.inf, np.nan]
    ops = [(f"math.{name} %x, %y : f64", "f64") for name in ("powf", "atan2")]
    check("f64", ops, numbers, numbers, same=within(6))


@pytest.mark.parametrize("type", ["f16", "f64"])
def test_a_clamp_keeps_nan_and_ends_at_its_lower_bound_if_the_bounds_cross(type):
    ops = [(f"arith.constant 1.0 : {type}", type)]
    ops += [(f"math.clampf %x to [{ends}] : {type}", type) for ends in ("%y, %r2", "%r2, %y")]
    check(type, ops, awkward(type), awkward(type))


@pytest.mark.parametrize("type, exponents", [("i1", [0, 1]), ("i64", [-1, 2**53 + 1])])
def test_an_exponent_is_signed_however_narrow_and_odd_however_large(type, exponents):
    ops = [(f"arith.constant {base} : f32", "f32") for base in (-4.0, -1.0)]
    ops += [(f"math.fpowi %r{i}, %x : f32, {type}", "f32") for i in (2, 3)]
    check(type, ops, exponents, [0])


def test_a_long_integer_is_rounded_to_bf16_only_once():
    near_ties = [2**power + 2 ** (power - 8) + n for power in (52, 54, 62) for n in (-1, 0, 1)]
    ops = [(f"arith.{op} %x : i64 to bf16", "bf16") for op in ("sitofp", "uitofp")]
    check("i64", ops, [*near_ties, *(-n for n in near_ties)], [0])
