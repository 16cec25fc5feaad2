import numpy as np
import pytest
from arrays import counting
from filechecked import check, same_results, transformed

from terrace.dialects import memref


def test_sizes_resolve_to_arguments():
    text = """
    // CHECK-LABEL: @main
    // CHECK: tensor.dim %{{t|arg0}}
    // CHECK-NOT: tensor.
    // CHECK-NOT: linalg.
    // CHECK-NOT: scf.
    func.func @main(%t: tensor<?x4xf32>, %n: index) -> index {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %zero = arith.constant 0.0 : f32
      %fill = linalg.fill ins(%zero : f32) outs(%t : tensor<?x4xf32>) -> tensor<?x4xf32>
      %flat = tensor.collapse_shape %fill [[0, 1]] : tensor<?x4xf32> into tensor<?xf32>
      %pad = tensor.pad %flat low[%n] high[2] {
      ^bb0(%i: index):
        tensor.yield %zero : f32
      } : tensor<?xf32> to tensor<?xf32>
      %part = tensor.extract_slice %t[0, 0] [%n, 1] [1, 1] : tensor<?x4xf32> to tensor<?xf32>
      %both = tensor.concat dim(0) %pad, %part : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      %loop = scf.for %i = %c0 to %n step %c1 iter_args(%x = %both) -> tensor<?xf32> {
        %y = tensor.insert %zero into %x[%i] : tensor<?xf32>
        scf.yield %y : tensor<?xf32>
      }
      %size = tensor.dim %loop, %c0 : tensor<?xf32>
      return %size : index
    }"""
    assert same_results(text, check(text, "canonicalize"), counting(3, 4), 2) == [18]


def test_the_size_of_a_tensor_that_a_loop_grows_stays_unknown():
    text = """
    // CHECK: %[[LOOP:.*]] = scf.for
    // CHECK: tensor.dim %[[LOOP]]
    func.func @main(%t: tensor<?xf32>, %n: index) -> index {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %loop = scf.for %i = %c0 to %n step %c1 iter_args(%x = %t) -> tensor<?xf32> {
        %y = tensor.concat dim(0) %x, %x : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
        scf.yield %y : tensor<?xf32>
      }
      %size = tensor.dim %loop, %c0 : tensor<?xf32>
      return %size : index
    }"""
    assert same_results(text, check(text, "canonicalize"), counting(3), 2) == [12]


def test_slices_take_constants_and_merge():
    text = """
    // CHECK: tensor.extract_slice %{{.*}}[2, 3] [1, 2] [1, 4] : tensor<4x9xf32> to tensor<2xf32>
    // CHECK-NOT: tensor.
    func.func @main(%t: tensor<4x9xf32>) -> tensor<2xf32> {
      %c2 = arith.constant 2 : index
      %c4 = arith.constant 4 : index
      %all = tensor.extract_slice %t[0, 0] [4, 9] [1, 1] : tensor<4x9xf32> to tensor<4x9xf32>
      %row = tensor.extract_slice %all[%c2, 1] [1, %c4] [1, 2] : tensor<4x9xf32> to tensor<?xf32>
      %two = tensor.extract_slice %row[1] [2] [2] : tensor<?xf32> to tensor<2xf32>
      return %two : tensor<2xf32>
    }"""
    same_results(text, check(text, "canonicalize"), counting(4, 9))


def test_a_slice_out_of_bounds_stays_dynamic():
    check(
        """
    // CHECK: tensor.extract_slice %{{.*}}[%{{.*}}] [2] [1]
    func.func @main(%t: tensor<4xf32>) -> tensor<2xf32> {
      %c3 = arith.constant 3 : index
      %0 = tensor.extract_slice %t[%c3] [2] [1] : tensor<4xf32> to tensor<2xf32>
      return %0 : tensor<2xf32>
    }""",
        "canonicalize",
    )


def test_what_is_updated_in_place_keeps_its_slices():
    check(
        """
    // CHECK: tensor.empty() : tensor<64xf32>
    // CHECK: %[[OUTER:.*]] = tensor.extract_slice
    // CHECK: tensor.extract_slice %[[OUTER]]
    func.func @main(%n: index, %x: f32) -> tensor<?xf32> {
      %scratch = tensor.empty() : tensor<64xf32>
      %outer = tensor.extract_slice %scratch[0] [%n] [1] : tensor<64xf32> to tensor<?xf32>
      %inner = tensor.extract_slice %outer[1] [2] [1] : tensor<?xf32> to tensor<2xf32>
      %new = linalg.fill ins(%x : f32) outs(%inner : tensor<2xf32>) -> tensor<2xf32>
      %r = tensor.insert_slice %new into %outer[1] [2] [1] : tensor<2xf32> into tensor<?xf32>
      return %r : tensor<?xf32>
    }""",
        "canonicalize",
    )


def test_an_inserted_slice_is_forwarded_only_from_the_same_place():
    text = """
    // CHECK: @main(%{{.*}}: tensor<8xf32>, %[[X:.*]]: tensor<2xf32>,
    // CHECK: %[[OTHER:.*]] = tensor.extract_slice
    // CHECK: return %[[X]], %[[OTHER]]
    func.func @main(%t: tensor<8xf32>, %x: tensor<2xf32>, %i: index, %j: index)
        -> (tensor<2xf32>, tensor<2xf32>) {
      %0 = tensor.insert_slice %x into %t[%i] [2] [1] : tensor<2xf32> into tensor<8xf32>
      %1 = tensor.extract_slice %0[%i] [2] [1] : tensor<8xf32> to tensor<2xf32>
      %2 = tensor.extract_slice %0[%j] [2] [1] : tensor<8xf32> to tensor<2xf32>
      return %1, %2 : tensor<2xf32>, tensor<2xf32>
    }"""
    same_results(text, check(text, "canonicalize"), counting(8), counting(2), 3, 4)


def test_subviews_take_constants_and_shed_casts():
    text = """
    // CHECK: memref.subview %{{.*}}[2, 3] [1, 2] [1, 2]
    // CHECK-SAME: to memref<2xf32, strided<[2], offset: 21>>
    // CHECK-NOT: memref.cast
    // CHECK-NOT: memref.copy
    !any = memref<?xf32, strided<[?], offset: ?>>
    func.func @main(%m: memref<4x9xf32>) -> f32 {
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %c4 = arith.constant 4 : index
      %row = memref.subview %m[%c2, 1] [1, %c4] [1, %c2] : memref<4x9xf32> to !any
      %two = memref.subview %row[%c1] [%c2] [1] : !any to !any
      memref.copy %m, %m : memref<4x9xf32> to memref<4x9xf32>
      %x = memref.load %two[%c1] : !any
      return %x : f32
    }"""
    assert same_results(text, check(text, "canonicalize"), counting(4, 9)) == [23]


def test_known_control_flow_dissolves_but_a_forall_stays():
    text = """
    // CHECK-NOT: scf.if
    // CHECK-NOT: scf.for %
    // CHECK: scf.forall (%{{.*}}) in (1)
    func.func @main(%t: tensor<1xf32>, %x: f32) -> tensor<1xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c8 = arith.constant 8 : index
      %true = arith.constant true
      %once = scf.for %i = %c0 to %c1 step %c8 iter_args(%a = %x) -> f32 {
        %b = scf.if %true -> f32 {
          %twice = arith.addf %a, %a : f32
          scf.yield %twice : f32
        } else {
          scf.yield %a : f32
        }
        scf.yield %b : f32
      }
      %never = scf.for %i = %c8 to %c1 step %c1 iter_args(%a = %once) -> f32 {
        scf.yield %x : f32
      }
      %r = scf.forall (%i) in (%c1) shared_outs(%o = %t) -> tensor<1xf32> {
        %s = tensor.from_elements %never : tensor<1xf32>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %s into %o[%i] [1] [1] : tensor<1xf32> into tensor<1xf32>
        }
      }
      return %r : tensor<1xf32>
    }"""
    assert same_results(text, check(text, "canonicalize"), counting(1), np.float32(3))[0] == [6]


def test_a_loop_carries_only_what_is_needed():
    text = """
    // CHECK: scf.for {{.*}} -> (i32, i32) {
    // CHECK-NOT: arith.muli
    func.func @main(%n: index, %x: i32) -> i32 {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r:4 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x, %b = %x, %idle = %x, %same = %x)
          -> (i32, i32, i32, i32) {
        %0 = arith.addi %a, %b : i32
        %1 = arith.addi %b, %same : i32
        %2 = arith.muli %idle, %a : i32
        scf.yield %0, %1, %2, %same : i32, i32, i32, i32
      }
      return %r#0 : i32
    }"""
    assert same_results(text, check(text, "canonicalize"), 3, np.int32(2)) == [14]


def test_vector_moves_cancel():
    text = """
    // CHECK: @main(%[[X:.*]]: f32, %[[Y:.*]]: f32, %[[V:.*]]: vector<6xf32>)
    // CHECK-NEXT: return %[[X]], %[[Y]], %[[V]]
    func.func @main(%x: f32, %y: f32, %v: vector<6xf32>) -> (f32, f32, vector<6xf32>) {
      %0 = vector.broadcast %x : f32 to vector<6xf32>
      %1 = vector.shape_cast %0 : vector<6xf32> to vector<2x3xf32>
      %2 = vector.insert %y, %1[1, 2] : f32 into vector<2x3xf32>
      %3 = vector.extract %2[1, 1] : f32 from vector<2x3xf32>
      %4 = vector.extract %2[1, 2] : f32 from vector<2x3xf32>
      %5 = vector.shape_cast %v : vector<6xf32> to vector<2x3xf32>
      %6 = vector.transpose %5, [1, 0] : vector<2x3xf32> to vector<3x2xf32>
      %7 = vector.transpose %6, [1, 0] : vector<3x2xf32> to vector<2x3xf32>
      %8 = vector.shape_cast %7 : vector<2x3xf32> to vector<6xf32>
      return %3, %4, %8 : f32, f32, vector<6xf32>
    }"""
    same_results(text, check(text, "canonicalize"), np.float32(1), np.float32(2), counting(6))


@pytest.mark.parametrize(("columns", "stays"), [("%m", True), ("%product", False)])
def test_a_reshape_of_nothing_gives_the_sizes_that_it_asks_for(columns, stays):
    text = f"""
    !cube = tensor<?x?x3xf32>
    func.func @main(%t: !cube, %m: index) -> tensor<?x?xf32> {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %rows = tensor.dim %t, %c0 : !cube
      %n = tensor.dim %t, %c1 : !cube
      %product = arith.muli %c3, %n : index
      %shape = tensor.from_elements %rows, {columns} : tensor<2xindex>
      %r = tensor.reshape %t(%shape) : (!cube, tensor<2xindex>) -> tensor<?x?xf32>
      return %r : tensor<?x?xf32>
    }}"""
    module = transformed(text, "canonicalize")
    assert ("tensor.reshape" in str(module)) == stays
    same_results(text, module, counting(0, 2, 3), 5)


@pytest.mark.parametrize("stride", [-(2**63), 2**62])
def test_an_absurd_stride_stays_a_value(stride):
    view = "memref<1x4xf32, strided<[?, 1], offset: 4>>"
    text = f"""
    func.func @main(%m: memref<4x4xf32>, %out: memref<1x4xf32>) {{
      %stride = arith.constant {stride} : index
      %row = memref.subview %m[1, 0] [1, 4] [%stride, 1] : memref<4x4xf32> to {view}
      memref.copy %row, %out : {view} to memref<1x4xf32>
      return
    }}"""
    [subview] = transformed(text, "canonicalize").find(memref.SubView)
    assert len(subview.strides) == 1
