"""A fault at run time names its source line on every target, and the program goes on working."""

import numpy as np
import pytest
from arrays import counting

import terrace

TYPES = """!t = tensor<?xf32>
!i = tensor<?xi32>
!m = memref<?xf32>
!view = memref<?xf32, strided<[?], offset: ?>>
!any = memref<*xf32>
"""


def integers(*numbers):
    return np.array(numbers, "i4")


REINTERPRET = """
  %r = memref.reinterpret_cast %v to offset: [%o], sizes: [%n], strides: [%s] : {} to !view // here
  %c1 = arith.constant 1 : index
  %x = memref.load %r[%c1] : !view // here, in the interpreter
  return %x : f32
}}"""
WILD = [(counting(8), 0, 2, 8), (counting(8), 0, 2, -1), (counting(8), 0, 2**32 + 1, 2**32)]

# The text, arguments that suit it, its result for them, and arguments that make it fault.
CASES = {
    "assertion": (
        """func.func @main(%c: i1) -> i1 {
          cf.assert %c, "it must hold" // here
          return %c : i1 }""",
        (True,),
        True,
        [(False,)],
    ),
    "sizes": (
        """func.func @main(%a: !t, %b: !t) -> !t {
          %r = arith.addf %a, %b : !t // here
          return %r : !t }""",
        (counting(3), counting(3)),
        [0, 2, 4],
        [(counting(3), counting(4)), (counting(3), counting(0))],
    ),
    "division": (
        """func.func @main(%a: !i, %b: !i) -> !i {
          %r = arith.divsi %a, %b : !i // here
          %lowest = arith.remsi %a, %b : !i // here
          %s = arith.addi %r, %lowest : !i
          return %s : !i }""",
        (integers(7, -(2**31)), integers(2, -1)),
        [4, -(2**31)],
        [(integers(*[1] * 99), integers(*[1] * 98, 0))],
    ),
    "gather": (
        """func.func @main(%a: tensor<5xf32>, %at: tensor<2x1xindex>) -> tensor<2xf32> {
          %r = tensor.gather %a[%at] gather_dims([0]) // here
            : (tensor<5xf32>, tensor<2x1xindex>) -> tensor<2xf32>
          return %r : tensor<2xf32> }""",
        (counting(5), np.array([[4], [1]])),
        [4, 1],
        [(counting(5), np.array([[4], [bad]])) for bad in (5, -1, 2**62)],
    ),
    "allocation": (
        """func.func @main(%n: index, %x: f32) -> tensor<?x?xf32> {
          %r = tensor.splat %x[%n, %n] : tensor<?x?xf32> // here
          return %r : tensor<?x?xf32> } // here, in the interpreter""",
        (1, 3.0),
        [[3]],
        [(2**23, 0.0), (2**32, 0.0), (2**62, 0.0), (-1, 0.0)],
    ),
    "an outer product": (
        """!cube = tensor<?x?x?x?xf32>
        func.func @main(%a: !t, %x: f32) -> !cube {
          %c0 = arith.constant 0 : index
          %n = tensor.dim %a, %c0 : !t
          %r = tensor.splat %x[%n, %n, %n, %n] : !cube // here
          return %r : !cube }""",
        (counting(1), 3.0),
        [[[[3]]]],
        [(counting(2**16), 0.0)],
    ),
    "a product of narrow sizes": (
        """!cube = tensor<?x?x?xf32>
        func.func @main(%k: i32, %x: f32) -> !t {
          %n = arith.index_cast %k : i32 to index
          %s = tensor.splat %x[%n, %n, %n] : !cube // here
          %r = tensor.collapse_shape %s [[0, 1, 2]] : !cube into !t
          return %r : !t }""",
        (1, 3.0),
        [3],
        [(2**22, 0.0)],
    ),
    "padding": (
        """func.func @main(%a: tensor<1x1xf32>, %n: index) -> tensor<?x?xf32> {
          %zero = arith.constant 0.0 : f32
          %r = tensor.pad %a low[%n, %n] high[0, 0] { // here
          ^bb0(%i: index, %j: index):
            tensor.yield %zero : f32
          } : tensor<1x1xf32> to tensor<?x?xf32>
          return %r : tensor<?x?xf32> }""",
        (counting(1, 1) + 1, 1),
        [[0, 0], [0, 1]],
        [(counting(1, 1), n) for n in (2**23, 2**32 - 1, 2**63 - 1, -1)],
    ),
    "view": (
        """func.func @main(%bytes: memref<16xi8>, %n: index) -> i8 {
          %c0 = arith.constant 0 : index
          %v = memref.view %bytes[%c0][%n, %n] : memref<16xi8> to memref<?x?xi8> // here
          %c1 = arith.constant 1 : index
          %x = memref.load %v[%c1, %c0] : memref<?x?xi8>
          return %x : i8 }""",
        (np.arange(16, dtype="i1"), 4),
        4,
        [(np.arange(16, dtype="i1"), n) for n in (5, 2**32)],
    ),
    "reinterpretation of an unranked argument": (
        "func.func @main(%v: !any, %o: index, %n: index, %s: index) -> f32 {"
        + REINTERPRET.format("!any"),
        (counting(2, 4), 1, 2, 6),
        7,
        WILD,
    ),
    "reinterpretation in a callee": (
        """func.func @main(%m: !m, %o: index, %n: index, %s: index) -> f32 {
          %part = memref.subview %m[2][1][1] : !m to memref<1xf32, strided<[1], offset: 2>>
          %v = memref.cast %part : memref<1xf32, strided<[1], offset: 2>> to !view
          %x = call @outer(%v, %o, %n, %s) : (!view, index, index, index) -> f32
          return %x : f32 }
        func.func private @outer(%v: !view, %o: index, %n: index, %s: index) -> f32 {
          %x = call @inner(%v, %o, %n, %s) : (!view, index, index, index) -> f32
          return %x : f32 }
        func.func private @inner(%v: !view, %o: index, %n: index, %s: index) -> f32 {"""
        + REINTERPRET.format("!view"),
        (counting(8), 0, 2, 7),
        7,
        WILD,
    ),
    "reinterpretation after a loop": (
        """func.func @main(%m: !m, %o: index, %n: index, %s: index) -> f32 {
          %c0 = arith.constant 0 : index
          %one = arith.constant 1 : index
          %first = memref.cast %m : !m to !view
          %v = scf.for %i = %c0 to %one step %one iter_args(%p = %first) -> !view {
            %q = memref.subview %p[%one][%one][%one] : !view to !view
            scf.yield %q : !view
          }"""
        + REINTERPRET.format("!view"),
        (counting(8), 7, 2, -7),
        0,
        WILD,
    ),
    "unranked copy": (
        """func.func @main(%a: !any, %b: !any) -> index {
          memref.copy %a, %b : !any to !any // here
          %r = memref.rank %b : !any
          return %r : index }""",
        (counting(2, 3), counting(2, 3)),
        2,
        [
            (counting(2, 3), counting(2, 2)),
            (counting(2, 3), counting(6)),
            (counting(2), counting(2, 1)),
        ],
    ),
    "reshape of an unranked tensor": (
        """func.func @main(%a: tensor<*xf32>, %shape: tensor<1xindex>) -> !t {
          %r = tensor.reshape %a(%shape) : (tensor<*xf32>, tensor<1xindex>) -> !t // here
          return %r : !t }""",
        (counting(2, 2), np.array([4])),
        [0, 1, 2, 3],
        [(counting(2, 2), np.array([n])) for n in (5, 2**40, -4)],
    ),
    "reshape to an unranked buffer": (
        """func.func @main(%a: !m, %shape: memref<2xi32>) -> index {
          %r = memref.reshape %a(%shape) : (!m, memref<2xi32>) -> !any // here
          %c1 = arith.constant 1 : index
          %n = memref.dim %r, %c1 : !any
          return %n : index }""",
        (counting(6), integers(2, 3)),
        3,
        [(counting(6), integers(3, 3)), (counting(6), integers(-2, -3))],
    ),
    "basis": (
        """func.func @main(%i: index, %m: index, %n: index) -> index {
          %d:2 = affine.delinearize_index %i into (%m, %n) : index, index // here
          %x = affine.linearize_index [%d#0, %d#1] by (%n, %m) : index
          return %x : index }""",
        (7, 0, 4),
        3,
        [(7, 4, 0)],
    ),
    "row of a transfer that is all padding": (
        """func.func @main(%a: tensor<2x4xf32>, %i: index, %j: index, %pad: f32) -> f32 {
          %v = vector.transfer_read %a[%i, %j], %pad : tensor<2x4xf32>, vector<2xf32> // here
          %x = vector.extract %v[1] : f32 from vector<2xf32>
          return %x : f32 }""",
        (counting(2, 4), 1, 4, 9.0),
        9,
        [(counting(2, 4), 2, 4, 9.0), (counting(2, 4), -1, 9, 9.0), (counting(2, 4), 0, -1, 9.0)],
    ),
    "copy to a device": (
        """func.func @main(%a: !m, %b: !m) -> f32 {
          gpu.memcpy %b, %a : !m, !m // here
          %c1 = arith.constant 1 : index
          %x = memref.load %b[%c1] : !m
          return %x : f32 }""",
        (counting(2) + 5, counting(2)),
        6,
        [(counting(3), counting(2))],
    ),
}


@pytest.mark.parametrize("target", ["cpu", "reference", "cuda-sim"])
@pytest.mark.parametrize("name", CASES)
def test_a_fault_names_its_line_and_the_program_still_works(name, target):
    text, good, result, bad = CASES[name]
    program = terrace.compile(terrace.parse(TYPES + text, "case.mlir"), target=target)
    lines = [str(n) for n, line in enumerate((TYPES + text).split("\n"), 1) if "// here" in line]
    for arguments in bad:
        with pytest.raises(terrace.ExecutionError, match=f"^case.mlir:({'|'.join(lines)}):"):
            program(*arguments)
        np.testing.assert_array_equal(program(*good), result)


PAD = "tensor.pad %a low[{}] high[{}] {{ ^bb0(%i: index): tensor.yield %x : f32 }}"


def with_constants(op):
    return terrace.parse(f"""{TYPES} func.func @main(%a: tensor<4xf32>, %x: f32) -> !t {{
      %negative = arith.constant -1 : index
      %vast = arith.constant {2**62} : index
      %r = {op} : tensor<4xf32> to !t
      return %r : !t }}""")


@pytest.mark.parametrize(
    "op",
    [
        "tensor.extract_slice %a[0][%negative][1]",
        "tensor.extract_slice %a[%negative][%vast][%vast]",
        PAD.format("%negative", 0),
        PAD.format("%vast", "%vast"),
    ],
)
def test_a_fault_that_is_certain_is_still_the_programs(op):
    program = terrace.compile(with_constants(op))
    with pytest.raises(terrace.ExecutionError, match=r"^<string>:9:"):
        program(counting(4), 0.0)


def test_a_pad_that_crops_more_than_there_is_is_refused():
    with pytest.raises(terrace.UnsupportedError, match="pads by a negative amount"):
        terrace.compile(with_constants(PAD.format(-5, "%vast")))
