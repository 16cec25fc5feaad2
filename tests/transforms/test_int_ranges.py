import numpy as np
import pytest
from filechecked import check, same_results, transformed

from terrace.errors import ExecutionError

GUARDED_VIEW = """
// CHECK-NOT: arith.select
// CHECK-NOT: cf.assert
// CHECK: tensor.expand_shape %{{.*}} output_shape [%{{.*}}, %{{.*}}, 2, 3]
// CHECK-NOT: tensor.reshape
func.func @main(%x: tensor<?x?x6xf32>) -> tensor<?x?x2x3xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i64
  %two = arith.constant 2 : i64
  %three = arith.constant 3 : i64
  %d0 = tensor.dim %x, %c0 : tensor<?x?x6xf32>
  %d1 = tensor.dim %x, %c1 : tensor<?x?x6xf32>
  %n0 = arith.index_cast %d0 : index to i64
  %n1 = arith.index_cast %d1 : index to i64
  %inferred = arith.cmpi slt, %n0, %zero : i64
  %rows = arith.select %inferred, %two, %n0 : i64
  %valid = arith.cmpi sge, %n1, %zero : i64
  cf.assert %valid, "negative"
  %shape = tensor.from_elements %rows, %n1, %two, %three : tensor<4xi64>
  %r = tensor.reshape %x(%shape) : (tensor<?x?x6xf32>, tensor<4xi64>) -> tensor<?x?x2x3xf32>
  return %r : tensor<?x?x2x3xf32>
}"""
PASSES = "insert-runtime-checks", "int-range-optimizations", "canonicalize"


def test_a_guarded_view_becomes_a_plain_one():
    x = np.arange(60, dtype=np.float32).reshape(2, 5, 6)
    same_results(GUARDED_VIEW, check(GUARDED_VIEW, *PASSES), x)


def gather(index, ids="dense<[2, 0, 1]>"):
    return f"""
    #id = affine_map<(d0) -> (d0)>
    func.func @main(%x: tensor<3xf32>, %n: index) -> tensor<3xf32> {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %ids = arith.constant {ids} : tensor<3xindex>
      %r = linalg.generic {{indexing_maps = [#id, #id], iterator_types = ["parallel"]}}
          ins(%ids : tensor<3xindex>) outs(%x : tensor<3xf32>) {{
      ^bb0(%id: index, %out: f32):
        {index}
        %e = tensor.extract %x[%j] : tensor<3xf32>
        linalg.yield %e : f32
      }} -> tensor<3xf32>
      return %r : tensor<3xf32>
    }}"""


WRAP = """%negative = arith.cmpi slt, %id, %c0 : index
  %wrapped = arith.addi %id, %c3 : index
  %j = arith.select %negative, %wrapped, %id : index"""
X = np.arange(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("ids", "selects"), [("dense<[2, 0, 1]>", False), ("dense<[2, -3, 1]>", True)]
)
def test_constant_indices_need_no_check(ids, selects):
    module = transformed(text := gather(WRAP, ids), *PASSES)
    assert ("arith.select" in str(module), "cf.assert" in str(module)) == (selects, False)
    same_results(text, module, X, 0)


def test_a_constant_index_out_of_range_is_still_caught():
    module = transformed(gather(WRAP, "dense<[2, 3, 1]>"), *PASSES)
    with pytest.raises(ExecutionError, match="assertion failed"):
        same_results(str(module), module, X, 0)


@pytest.mark.parametrize(("fact", "selects"), [("sgt", False), ("sge", True)])
def test_a_broadcast_of_the_same_size_is_no_selection(fact, selects):
    index = f"""%i = linalg.index 0 : index
      %holds = arith.cmpi {fact}, %n, %i : index
      cf.assert %holds, "given"
      %unit = arith.cmpi eq, %n, %c1 : index
      %j = arith.select %unit, %c0, %i : index"""
    module = transformed(text := gather(index), *PASSES)
    assert ("arith.select" in str(module)) == selects
    same_results(text, module, X, 3)


def test_an_assertion_that_is_known_to_fail_stays():
    index = """%j = linalg.index 0 : index
      %never = arith.cmpi sge, %j, %c3 : index
      cf.assert %never, "too small"
    """
    module = transformed(gather(index), "int-range-optimizations")
    with pytest.raises(ExecutionError, match="too small"):
        same_results(str(module), module, X, 0)
