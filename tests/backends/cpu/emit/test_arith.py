"""Every elementwise op, on awkward numbers, against the interpreter."""

import ml_dtypes
import numpy as np
import pytest
from arrays import FLOATS, assert_same_bits
from native import agree, native

import terrace

INTEGERS = {"i8": np.int8, "i32": np.int32, "i64": np.int64}
LANES = 13


def program(operand, ops, lanes=LANES):
    """Applies each (op text, result type) to rows of %x and %y. `V(t)` is a vector of t."""
    body, outputs = [], []
    for i, (text, result) in enumerate(ops):
        memref = f"memref<?x{result}>"
        outputs.append(memref)
        body.append(f"%r{i} = {text}")
        body.append(
            f"vector.transfer_write %r{i}, %o{i}[%i] {{in_bounds = [true]}} : V({result}), {memref}"
        )
    source = f"memref<?x{operand}>"
    allocations = "\n".join(f"%o{i} = memref.alloc(%n) : {t}" for i, t in enumerate(outputs))
    body = "\n".join(body)
    text = f"""
    func.func @main(%a: {source}, %b: {source}) -> ({", ".join(outputs)}) {{
      %c0 = arith.constant 0 : index
      %step = arith.constant {lanes} : index
      %pad = arith.constant {"0.0" if "f" in operand else "0"} : {operand}
      %n = memref.dim %a, %c0 : {source}
      {allocations}
      scf.for %i = %c0 to %n step %step {{
        %x = vector.transfer_read %a[%i], %pad {{in_bounds = [true]}} : {source}, V({operand})
        %y = vector.transfer_read %b[%i], %pad {{in_bounds = [true]}} : {source}, V({operand})
        {body}
      }}
      return {", ".join(f"%o{i}" for i in range(len(ops)))} : {", ".join(outputs)}
    }}"""
    for type in ("i1", "i5", "i16", "index", *FLOATS, *INTEGERS):
        text = text.replace(f"V({type})", f"vector<{lanes}x{type}>")
    return text


def pairs(xs, ys, dtype):
    with np.errstate(all="ignore"):
        return [np.resize(g, g.size * LANES).astype(dtype) for g in np.meshgrid(xs, ys)]


def awkward(type):
    info = ml_dtypes.finfo(FLOATS[type])
    edges = [0, 1, 1 + float(info.eps), 0.3, 2.5, 1e3, np.inf, float(info.max), float(info.tiny)]
    numbers = [*edges, *(-x for x in edges), -0.0, np.nan, float(info.smallest_subnormal)]
    return pairs(numbers, numbers, FLOATS[type])


@pytest.mark.parametrize("type", FLOATS)
def test_float_arithmetic_is_exact(type):
    binary = ["addf", "subf", "mulf", "divf", "remf", "maximumf", "minimumf"]
    ops = [(f"arith.{name} %x, %y : V({type})", type) for name in binary]
    ops += [(f"math.{name} %x : V({type})", type) for name in ("absf", "floor", "sqrt")]
    ops += [(f"arith.negf %x : V({type})", type), (f"math.fma %x, %y, %x : V({type})", type)]
    ops += [(f"arith.cmpf {p}, %x, %y : V({type})", "i1") for p in ("olt", "une", "uno", "oeq")]
    agree(program(type, ops), awkward(type), strict=True)


@pytest.mark.parametrize("bound", ["0.0", "-0.0", "2.5", "0x7FC00000", "0xFF800000"])
def test_a_constant_bound_keeps_nan_and_the_sign_of_zero(bound):
    ops = [(f"arith.constant dense<{bound}> : V(f32)", "f32")]
    ops += [("arith.maximumf %x, %r0 : V(f32)", "f32"), ("arith.minimumf %r0, %x : V(f32)", "f32")]
    agree(program("f32", ops), awkward("f32"))


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_narrowing_rounds_once_to_even(type):
    ties = [1 + n * 2.0**-bits for bits in (8, 11) for n in (1, 3)]
    numbers = [x + nudge for x in ties for nudge in (0, 2.0**-23, 2.0**-40, -(2.0**-40))]
    numbers += [np.nan, -np.inf, 65520, 3.4e38, 6e-8, 1e-40, -0.0]
    ops = [(f"arith.truncf %x : V({type}) to V({t})", t) for t in ("f16", "bf16")]
    agree(program(type, ops), pairs(numbers, [0], FLOATS[type]))


@pytest.mark.parametrize("type", INTEGERS)
def test_integer_arithmetic(type):
    info = np.iinfo(INTEGERS[type])
    numbers = np.array([0, 1, -1, 2, -3, 7, 100, info.max, info.min + 1])
    names = "addi subi muli andi xori maxsi minui divsi divui remsi remui floordivsi"
    ops = [
        (f"arith.{n} %x, %y : V({type})", type) for n in [*names.split(), "ceildivsi", "ceildivui"]
    ]
    ops += [(f"math.{n} %x : V({type})", type) for n in ("absi", "ctlz", "cttz", "ctpop")]
    ops += [(f"arith.cmpi {p}, %x, %y : V({type})", "i1") for p in ("slt", "uge")]
    ops += [
        (f"arith.{n} %x : V({type}) to V({t})", t) for n in ("sitofp", "uitofp") for t in FLOATS
    ]
    ops += [(f"arith.trunci %x : V({type}) to V({t})", t) for t in ("i1", "i5")]
    ops += [(f"arith.index_castui %x : V({type}) to V(index)", "index")]
    agree(program(type, ops), pairs(numbers, numbers[1:], INTEGERS[type]))


def test_shifts_and_powers():
    names = "arith.shli", "arith.shrsi", "arith.shrui", "math.ipowi"
    ops = [(f"{name} %x, %y : V(i32)", "i32") for name in names]
    agree(program("i32", ops), pairs([0, 1, -1, 3, -77], [0, 1, 5, 31], np.int32))
    agree(program("i32", ops[3:]), pairs([1, -1, 3], [-1, -2], np.int32))


def test_nothing_traps():
    names = "divsi", "remsi", "floordivsi", "ceildivsi", "divui", "shli"
    run = native(program("i32", [(f"arith.{name} %x, %y : V(i32)", "i32") for name in names], 1))
    quotient, remainder, *_, shifted = run(np.int32([-(2**31), 5]), np.int32([-1, 0]))
    assert (quotient[0], remainder[0], shifted.tolist()) == (-(2**31), 0, [0, 5])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 11, 2**53 + 1])
def test_integer_powers_of_floats(exponent):
    ops = [(f"arith.constant dense<{exponent}> : V(i64)", "i64")]
    ops += [("math.fpowi %x, %r0 : V(f32), V(i64)", "f32")]
    x = np.resize(np.float32([-1, 0.5, -2, 0, np.nan, np.inf]), LANES)
    with np.errstate(all="ignore"):
        want = np.abs(x) ** np.float32(exponent) * (np.where(x < 0, -1, 1) if exponent % 2 else 1)
    assert_same_bits(native(program("f32", ops))(x, x)[1], want.astype(np.float32))


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_an_exponent_is_signed_however_narrow_and_odd_however_large(target):
    text = """func.func @main(%x: f32, %bit: i1, %y: f32, %odd: i64) -> (f32, f32, f32) {
      %true = arith.constant true
      %a = math.fpowi %x, %bit : f32, i1
      %b = math.fpowi %x, %true : f32, i1
      %c = math.fpowi %y, %odd : f32, i64
      return %a, %b, %c : f32, f32, f32
    }"""
    run = terrace.compile(terrace.parse(text), target=target)
    assert list(run(-4.0, True, -1.0, 2**53 + 1)) == [-0.25, -0.25, -1]


def test_strict_keeps_a_product_rounded():
    ops = [("arith.mulf %x, %x : V(f32)", "f32"), ("arith.subf %r0, %y : V(f32)", "f32")]
    x = np.full(LANES, 1 + 2.0**-12, np.float32)
    assert not native(program("f32", ops), strict=True)(x, x * x)[1].any()


@pytest.mark.parametrize("op", ["sitofp", "uitofp"])
def test_a_long_integer_is_rounded_to_bf16_only_once(op):
    run = native(f"""func.func @main(%x: i64) -> bf16 {{
      %y = arith.{op} %x : i64 to bf16
      return %y : bf16
    }}""")
    for sign in (1, -1) if op == "sitofp" else (1,):
        for power in 9, 52, 53, 54, 62:
            low, step = 2**power, 2 ** (power - 7)
            ties = {low + step // 2: 0, low + 3 * step // 2: 2}
            for tie, steps in ties.items():
                got = [int(float(run(sign * (tie + beside)))) for beside in (-1, 0, 1)]
                below = tie - step // 2
                assert got == [sign * n for n in (below, low + steps * step, below + step)]
