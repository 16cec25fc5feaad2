"""Each rule removes the op that it should, or leaves its near miss, and changes no result."""

import numpy as np
import pytest
from filechecked import same_results, transformed
from interpreted import program

TYPES = """!t = tensor<4xf32> !d = tensor<?xf32> !h = tensor<2xf32> !v = vector<4xf32>
!any = memref<?xf32, strided<[?], offset: ?>>"""
PARAMETERS = "%t: !t, %m: memref<4xf32>, %x: f32, %k: i8, %p: i1, %n: index"
ARGUMENTS = np.arange(4, dtype="f4"), np.ones(4, "f4"), np.float32(2.5), np.int8(-3), True, 1
FORGET = "%d = tensor.cast %t : !t to !d "
HALVES = """%h = tensor.extract_slice %t[0] [2] [1] : !t to !h
  %g = tensor.extract_slice %t[2] [2] [1] : !t to !h """
LANES = "%v = vector.from_elements %x, %one, %zero, %x : !v "

# An op's name, how many of them are left, the type of %r, and the ops that compute it.
CASES = [
    ("math.powf", 0, "f32", "%r = math.powf %x, %one : f32"),
    ("arith.bitcast", 0, "f32", "%r = arith.bitcast %x : f32 to f32"),
    ("arith.extsi", 1, "i32", "%w = arith.extsi %k : i8 to i16 %r = arith.extsi %w : i16 to i32"),
    ("arith.extsi", 1, "i32", "%w = arith.extsi %k : i8 to i16 %r = arith.extui %w : i16 to i32"),
    (
        "arith.extsi",
        0,
        "index",
        "%w = arith.extsi %k : i8 to i32 %r = arith.index_cast %w : i32 to index",
    ),
    (
        "arith.cmpi",
        0,
        "i1",
        "%w = arith.extsi %p : i1 to i8 %z = arith.constant 0 : i8 %r = arith.cmpi ne, %w, %z : i8",
    ),
    ("arith.select", 0, "f32", "%no = arith.constant false %r = arith.select %no, %one, %x : f32"),
    ("affine.apply", 0, "index", "%r = affine.apply affine_map<()[s] -> (s)>()[%n]"),
    ("affine.min", 1, "index", "%r = affine.min affine_map<(d) -> (d + 4, 3, d + 1)>(%n)"),
    ("scf.execute_region", 0, "f32", "%r = scf.execute_region -> f32 { scf.yield %x : f32 }"),
    (
        "scf.forall",
        0,
        "f32",
        HALVES + "%u = scf.forall (%i) in (1) shared_outs(%s = %t) -> !t { scf.forall.in_parallel {"
        " tensor.parallel_insert_slice %g into %s[0] [2] [1] : !h into !t } }"
        " %r = arith.negf %x : f32",
    ),
    (
        "arith.constant",
        0,
        "!t",
        HALVES + "%e = tensor.cast %g : !h to !d"
        " %r = scf.forall (%i) in (1) shared_outs(%s = %t) -> !t { scf.forall.in_parallel {"
        " tensor.parallel_insert_slice %e into %s[%c0] [%c2] [1] : !d into !t } }",
    ),
    ("tensor.cast", 0, "!t", FORGET + "%r = tensor.cast %d : !d to !t"),
    ("tensor.cast", 0, "f32", FORGET + "%r = tensor.extract %d[%n] : !d"),
    (
        "tensor.rank",
        0,
        "index",
        "%u = tensor.cast %t : !t to tensor<*xf32> %r = tensor.rank %u : tensor<*xf32>",
    ),
    ("tensor.extract", 0, "f32", "%s = tensor.splat %x : !t %r = tensor.extract %s[%n] : !t"),
    (
        "tensor.extract",
        0,
        "f32",
        "%s = arith.constant dense<[3.0, 4.0]> : !h %r = tensor.extract %s[%c1] : !h",
    ),
    (
        "tensor.extract",
        0,
        "f32",
        "%s = tensor.from_elements %one, %zero, %x, %one : tensor<2x2xf32>"
        " %r = tensor.extract %s[%c1, %c0] : tensor<2x2xf32>",
    ),
    (
        "tensor.insert_slice",
        0,
        "!t",
        HALVES + "%r = tensor.insert_slice %g into %t[2] [2] [1] : !h into !t",
    ),
    (
        "tensor.insert_slice",
        1,
        "!t",
        HALVES + "%u = tensor.insert_slice %h into %t[1] [2] [1] : !h into !t"
        " %r = tensor.insert_slice %g into %u[1] [2] [1] : !h into !t",
    ),
    (
        "tensor.pad",
        0,
        "!d",
        "%r = tensor.pad %t low[%c0] high[0] { ^bb0(%i: index): tensor.yield %x : f32 } : !t to !d",
    ),
    (
        "memref.copy",
        0,
        "f32",
        "memref.copy %m, %m : memref<4xf32> to memref<4xf32> %r = arith.negf %x : f32",
    ),
    (
        "memref.cast",
        0,
        "f32",
        "%a = memref.cast %m : memref<4xf32> to !any %b = memref.cast %a : !any to !any"
        " %r = memref.load %b[%n] : !any",
    ),
    ("vector.extract", 0, "f32", LANES + "%r = vector.extract %v[%c1] : f32 from !v"),
    (
        "vector.extract",
        1,
        "f32",
        LANES + "%w = vector.insert %zero, %v[%n] : f32 into !v"
        " %r = vector.extract %w[1] : f32 from !v",
    ),
    (
        "vector.extract",
        0,
        "f32",
        LANES + "%w = vector.broadcast %v : !v to vector<2x4xf32>"
        " %u = vector.extract %w[1] : !v from vector<2x4xf32>"
        " %r = vector.extract %u[2] : f32 from !v",
    ),
    (
        "vector.extract",
        0,
        "f32",
        "%v = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : !v"
        " %r = vector.extract %v[2] : f32 from !v",
    ),
]


@pytest.mark.parametrize(("name", "left", "type", "body"), CASES, ids=[case[0] for case in CASES])
def test_a_rule(name, left, type, body):
    text = program(f"({PARAMETERS}) -> {type}", f"{body} return %r : {type}", TYPES)
    module = transformed(text, "canonicalize")
    assert sum(op.name == name for op in module.walk()) == left, str(module)
    same_results(text, module, *ARGUMENTS)
