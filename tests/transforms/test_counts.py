"""No size, position or number of trips passes its check by wrapping round in 64 bits."""

import numpy as np
import pytest
from filechecked import transformed
from interpreted import program

import terrace
from terrace.dialects import cf
from terrace.interpreter import Interpreter

TYPES = "!t = tensor<?xf32>\n!square = tensor<?x?xf32>\n!cube = tensor<?x?x?xf32>\n"
ZEROS = "{ ^bb0(%i: index): tensor.yield %zero : f32 }"
WINDOW = f"affine_map<(i) -> (i * {2**59})>"


def floats(*shape):
    return np.zeros(shape, np.float32)


def doubled(times):
    concat = "%t{1} = tensor.concat dim(0) %t{0}, %t{0} : (!square, !square) -> !square"
    return " ".join(concat.format(n, n + 1) for n in range(times))


# The parameters, an op, arguments that suit it, and arguments that must fail an assertion.
CASES = {
    "narrow sizes": (
        "%k: i32",
        "%n = arith.index_cast %k : i32 to index %r = tensor.empty(%n, %n, %n) : !cube",
        [np.int32(2)],
        [np.int32(2**22)],
    ),
    "sizes computed from a size": (
        "%a: !t",
        "%d = tensor.dim %a, %c0 : !t %n = arith.muli %d, %c8 : index"
        " %r = tensor.empty(%n, %n, %n) : !cube",
        [floats(1)],
        [floats(2**19)],
    ),
    "a large static size": (
        "%a: !t",
        f"%n = tensor.dim %a, %c0 : !t %r = tensor.empty(%n) : tensor<?x{2**46}xf32>",
        [floats(0)],
        [floats(2**18)],
    ),
    "concatenations": ("%t0: !square", doubled(24), [floats(1, 0)], [floats(2**40, 0)]),
    "static padding": (
        "%a: !t",
        f"%r = tensor.pad %a low[{2**63 - 1}] high[{2**63 - 1}] {ZEROS} : !t to !t",
        None,
        [floats(4)],
    ),
    "expansion of nothing": (
        "%a: !t, %n: index",
        "%r = tensor.expand_shape %a [[0, 1, 2]] output_shape [%c0, %n, %n] : !t into !cube",
        [floats(0), 3],
        [floats(0), 2**32],
    ),
    "reshape of nothing to no rank": (
        "%a: !t, %shape: tensor<?xindex>",
        "%r = tensor.reshape %a(%shape) : (!t, tensor<?xindex>) -> tensor<*xf32>",
        [floats(0), [0, 3, 3]],
        [floats(0), [0, 2**32, 2**32]],
    ),
    "a slice that stands still": (
        "%a: !square, %n: index",
        "%r = tensor.extract_slice %a[0, 0] [%n, %n] [%c0, %c0] : !square to !square",
        [floats(1, 1), 3],
        [floats(1, 1), 2**32],
    ),
    "a window": (
        "%a: !t, %b: !t",
        f"%r = linalg.generic {{indexing_maps = [{WINDOW}, affine_map<(i) -> (i)>], iterator_types"
        ' = ["parallel"]} ins(%a : !t) outs(%b : !t) { ^bb0(%x: f32, %y: f32):'
        " linalg.yield %x : f32 } -> !t",
        [floats(4), floats(1)],
        [floats(4), floats(33)],
    ),
    "a row": (
        "%m: memref<?x?xf32>, %i: index",
        "%r = vector.load %m[%i, %c0] : memref<?x?xf32>, vector<4xf32>",
        [floats(4, 4), 3],
        [floats(4, 4), 2**62],
    ),
    "a row of a view": (
        "%m: memref<4x4xf32, strided<[4, 1]>>, %i: index",
        "%r = vector.load %m[%i, %c0] : memref<4x4xf32, strided<[4, 1]>>, vector<4xf32>",
        [floats(4, 4), 3],
        [floats(4, 4), -(2**62)],
    ),
    "trips": ("%n: index", "scf.forall (%i, %j) in (%n, %n) {}", [2], [2**32]),
    "a static step": ("", "scf.forall (%i) = (3) to (0) step (-1) {}", None, []),
    "a collapse to rank 0": (
        "%a: !t",
        "%r = tensor.collapse_shape %a [] : !t into tensor<f32>",
        [floats(1)],
        [floats(0)],
    ),
    "an expansion from rank 0": (
        "%a: tensor<f32>, %n: index",
        "%r = tensor.expand_shape %a [] output_shape [%n] : tensor<f32> into !t",
        [floats(), 1],
        [floats(), 5],
    ),
    "a clone": (
        "%m: memref<?xf32>",
        "%r = bufferization.clone %m : memref<?xf32> to memref<4xf32>",
        [floats(4)],
        [floats(2)],
    ),
    "a static reshape of a buffer": (
        "%m: memref<4xf32>, %shape: memref<1xindex>",
        "%r = memref.reshape %m(%shape) : (memref<4xf32>, memref<1xindex>) -> memref<80xf32>",
        None,
        [floats(4), [80]],
    ),
}


def checked(parameters, body):
    return transformed(program(f"({parameters})", f"{body} return", TYPES), "insert-runtime-checks")


@pytest.mark.parametrize("name", CASES)
def test_an_assertion_fails_first(name):
    parameters, body, good, bad = CASES[name]
    interpreter = Interpreter(checked(parameters, body))
    with pytest.raises(terrace.ExecutionError, match="assertion failed"):
        interpreter.call("main", [np.array(x) for x in bad])
    if good is not None:
        interpreter.call("main", [np.array(x) for x in good])


SIZES = "%m = tensor.dim %a, %c0 : !square %n = tensor.dim %a, %c1 : !square "


@pytest.mark.parametrize(
    "body",
    [
        "%r = tensor.empty(%n, %m) : tensor<?x64x?xf32>",
        "%k = arith.addi %n, %c2 : index %r = tensor.empty(%m, %k) : !square",
        "%r = tensor.collapse_shape %a [[0, 1]] : !square into !t",
        "scf.forall (%i, %j) in (%m, %n) {}",
    ],
)
def test_sizes_that_follow_one_value_need_no_assertion(body):
    assert not checked("%a: !square", SIZES + body).find(cf.Assert)


def test_equal_shapes_share_an_assertion_that_stands_before_all_the_work():
    body = """
      %b = arith.addf %a, %a : !square
      %n = tensor.dim %a, %c1 : !square
      %k = arith.addi %n, %c1 : index
      %r = tensor.empty(%k, %k) : !square
      %s = tensor.empty(%k, %k) : !square"""
    module = checked("%a: !square", body)
    [assertion] = module.find(cf.Assert)
    assert assertion.is_before(next(op for op in module.walk() if op.name == "arith.addf"))


def test_a_negative_static_size_is_refused():
    body = "%r = tensor.expand_shape %a [[0, 1]] output_shape [-2, -2] : !t into !square"
    with pytest.raises(terrace.InvalidIRError, match="negative"):
        checked("%a: !t", body)
