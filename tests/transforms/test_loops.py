import numpy as np
import pytest
from filechecked import same_results, transformed
from launching import main

from terrace.dialects import linalg, memref, scf
from terrace.transforms.loops import lower_to_loops


def lowered(text, *arguments):
    module = transformed(text, lower_to_loops)
    assert not module.find(linalg.Structured)
    same_results(text, module, *arguments)
    return module


def numbers(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_a_product_of_dynamic_size_adds_in_source_order(depth):
    text = main(
        "%a: memref<3x?xf32>, %b: memref<?x?xf32>, %c: memref<?x2xf32>",
        "linalg.matmul ins(%a, %b : memref<3x?xf32>, memref<?x?xf32>) outs(%c : memref<?x2xf32>)",
    )
    module = lowered(text, numbers(3, depth), numbers(depth, 2), numbers(3, 2))
    assert len(module.find(scf.For)) == 3
    assert len(module.find(memref.Dim)) == 1  # The other two sizes are static somewhere.


def test_any_affine_map_a_scalar_and_loop_indices():
    text = main(
        "%x: memref<9x2xi64>, %k: i64, %y: memref<4x3xi64>, %sum: memref<i64>",
        """linalg.generic {
             indexing_maps = [affine_map<(i, j) -> (i * 2 + j, 1)>,
                              affine_map<(i, j) -> ((i * 3 + j) floordiv 2, (i + j) mod 2)>,
                              affine_map<(i, j) -> ()>, affine_map<(i, j) -> (i, j)>,
                              affine_map<(i, j) -> ()>],
             iterator_types = ["reduction", "reduction"]}
             ins(%x, %x, %k : memref<9x2xi64>, memref<9x2xi64>, i64)
             outs(%y, %sum : memref<4x3xi64>, memref<i64>) {
           ^bb0(%a: i64, %b: i64, %s: i64, %old: i64, %total: i64):
             %j = linalg.index 1 : index
             %n = arith.index_cast %j : index to i64
             %p = arith.muli %a, %s : i64
             %q = arith.addi %p, %n : i64
             %t = arith.addi %total, %b : i64
             linalg.yield %q, %t : i64, i64
           }""",
    )
    lowered(text, np.arange(18).reshape(9, 2), 7, np.zeros((4, 3), np.int64), 100)


def test_an_output_that_is_only_written_is_not_read():
    text = main(
        "%v: f32, %y: memref<5xf32>",
        """%t = memref.alloca() : memref<5xf32>
           linalg.fill ins(%v : f32) outs(%t : memref<5xf32>)
           memref.copy %t, %y : memref<5xf32> to memref<5xf32>""",
    )
    assert not lowered(text, np.float32(2), numbers(5)).find(memref.Load)


def test_rank_zero_needs_no_loop():
    text = main("%v: f32, %y: memref<f32>", "linalg.fill ins(%v : f32) outs(%y : memref<f32>)")
    assert not lowered(text, np.float32(2), np.float32(0)).find(scf.For)


def test_tensors_are_left_alone():
    text = main(
        "%v: f32, %y: tensor<5xf32>",
        "%r = linalg.fill ins(%v : f32) outs(%y : tensor<5xf32>) -> tensor<5xf32>",
    )
    assert transformed(text, lower_to_loops).find(linalg.Fill)
