import itertools

import numpy as np
import pytest
from filechecked import check, same_results, transformed

FLOATS = [0.0, -0.0, 1.0, -3.5, 0.1, 1e-45, 3e38, np.inf, -np.inf, np.nan]


def binary(op, type, constant, constant_first=False):
    operands = "%c, %x" if constant_first else "%x, %c"
    return f"""
    func.func @main(%x: {type}) -> {type} {{
      %c = arith.constant {constant} : {type}
      %r = {op} {operands} : {type}
      return %r : {type}
    }}"""


@pytest.mark.parametrize(
    ("op", "constant", "remains"),
    [
        ("arith.addf", "-0.0", None),
        ("arith.addf", "0.0", "arith.addf"),
        ("arith.subf", "0.0", None),
        ("arith.subf", "-0.0", "arith.subf"),
        ("arith.mulf", "1.0", None),
        ("arith.mulf", "0.0", "arith.mulf"),
        ("arith.divf", "8.0", "arith.mulf"),
        ("arith.divf", "3.0", "arith.divf"),
        ("arith.divf", "0x00000001", "arith.divf"),
        ("arith.maximumf", "0xFF800000", None),
        ("arith.maxnumf", "0xFF800000", "arith.maxnumf"),
        ("math.powf", "2.0", "arith.mulf"),
        ("math.powf", "3.0", "math.powf"),
        ("math.powf", "0.0", None),
    ],
)
def test_float_identities_are_exact(op, constant, remains):
    text = binary(op, "f32", constant)
    module = transformed(text, "canonicalize")
    left = [x.name for x in module.walk()[2:-1] if x.name != "arith.constant"]
    assert left == ([remains] if remains else [])
    for x in FLOATS:
        [before] = same_results(text, transformed(text), np.float32(x))
        [after] = same_results(text, module, np.float32(x))
        assert np.isnan(before) or np.signbit(before) == np.signbit(after)


@pytest.mark.parametrize("type", ["i1", "i8"])
def test_integer_identities_keep_results(type):
    ops = [
        "addi",
        "subi",
        "muli",
        "andi",
        "ori",
        "xori",
        "maxui",
        "minui",
        "maxsi",
        "minsi",
        "divui",
        "remui",
        "divsi",
        "remsi",
    ]
    values = np.array([False, True] if type == "i1" else [-128, -1, 0, 1, 127])
    shrunk = 0
    for op, constant in itertools.product(ops, [0, 1] if type == "i1" else [0, 1, -1]):
        if op[:3] in ("div", "rem") and constant == 0:
            continue
        text = binary(f"arith.{op}", f"vector<{len(values)}x{type}>", f"dense<{constant}>")
        module = transformed(text, "canonicalize")
        same_results(text, module, values.astype(bool if type == "i1" else np.int8))
        shrunk += op not in str(module)
    assert shrunk >= 15


def test_constants_fold_but_faults_stay():
    check(
        """
    // CHECK-LABEL: @main
    // CHECK-DAG: arith.constant -128 : i8
    // CHECK-DAG: arith.constant dense<3.000000e+00> : vector<4xf32>
    // CHECK-DAG: arith.divsi
    // CHECK-DAG: cf.assert %{{.*}}, "kept"
    // CHECK-NOT: cf.assert
    func.func @main() -> (i8, i8, vector<4xf32>) {
      %max = arith.constant 127 : i8
      %one = arith.constant 1 : i8
      %zero = arith.subi %one, %one : i8
      %wrapped = arith.addi %max, %one : i8
      %fault = arith.divsi %one, %zero : i8
      %nine = arith.constant dense<9.0> : vector<4xf32>
      %root = math.sqrt %nine : vector<4xf32>
      %false = arith.cmpi sgt, %wrapped, %one : i8
      cf.assert %false, "kept"
      %true = arith.cmpi sle, %fault, %fault : i8
      cf.assert %true, "dropped"
      return %wrapped, %fault, %root : i8, i8, vector<4xf32>
    }""",
        "canonicalize",
    )


def test_casts_cancel_only_if_no_bits_were_lost():
    check(
        """
    // CHECK-LABEL: @main
    // CHECK-SAME: (%[[I:.*]]: index, %[[X:.*]]: f32)
    // CHECK: %[[NARROW:.*]] = arith.index_cast %[[I]] : index to i32
    // CHECK: %[[LOSSY:.*]] = arith.index_cast %[[NARROW]]
    // CHECK: %[[EXACT:.*]] = arith.cmpf olt, %[[X]], %{{.*}} : f32
    // CHECK: %[[INEXACT:.*]] = arith.cmpf olt, %{{.*}} : f64
    // CHECK: return %[[I]], %[[LOSSY]], %[[X]], %[[EXACT]], %[[INEXACT]]
    func.func @main(%i: index, %x: f32) -> (index, index, f32, i1, i1) {
      %0 = arith.index_cast %i : index to i64
      %1 = arith.index_cast %0 : i64 to index
      %2 = arith.index_cast %i : index to i32
      %3 = arith.index_cast %2 : i32 to index
      %wide = arith.extf %x : f32 to f64
      %back = arith.truncf %wide : f64 to f32
      %half = arith.constant 0.5 : f64
      %tenth = arith.constant 0.1 : f64
      %4 = arith.cmpf olt, %wide, %half : f64
      %5 = arith.cmpf olt, %wide, %tenth : f64
      return %1, %3, %back, %4, %5 : index, index, f32, i1, i1
    }""",
        "canonicalize",
    )


def test_affine_maps_compose():
    text = """
    // CHECK: affine_map<(d0) -> (d0 * 8 + 7)>
    // CHECK-LABEL: @main
    // CHECK: affine.apply
    // CHECK-NOT: affine.apply
    // CHECK-NOT: affine.min
    func.func @main(%i: index) -> (index, index) {
      %c3 = arith.constant 3 : index
      %0 = affine.apply affine_map<(d0)[s0] -> (d0 * 4 + s0)>(%i)[%c3]
      %1 = affine.apply affine_map<(d0, d1) -> (d0 + d1 + 1)>(%0, %0)
      %2 = affine.min affine_map<(d0, d1) -> (d0 + 2, d0, d1 - 1)>(%i, %i)
      %3 = affine.apply affine_map<(d0, d1) -> (d0 - d1)>(%2, %i)
      return %1, %3 : index, index
    }"""
    assert same_results(text, check(text, "canonicalize"), 5) == [47, -1]


def test_a_symbolic_division_by_zero_is_not_folded():
    check(
        """
    // CHECK: affine.apply
    func.func @main() -> index {
      %c0 = arith.constant 0 : index
      %0 = affine.apply affine_map<(d0)[s0] -> (d0 floordiv s0)>(%c0)[%c0]
      return %0 : index
    }""",
        "canonicalize",
    )


def test_a_chain_of_divisions_does_not_explode():
    link = "affine_map<(d0) -> (d0 floordiv 3 + d0 mod 7 * 5)>"
    lines = "\n".join(f"%v{i + 1} = affine.apply {link}(%v{i})" for i in range(60))
    text = f"func.func @main(%v0: index) -> index {{\n{lines}\nreturn %v60 : index }}"
    module = transformed(text, "canonicalize")
    assert len(str(module)) < 20 * len(text)
    same_results(text, module, 12345)
