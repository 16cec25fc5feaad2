"""Buffers whose types call a size dynamic, although the program gives it as a constant."""

import numpy as np
import pytest

import terrace

PROGRAM = """
func.func @main() -> (memref<?x?xf32>, memref<?xf32>) {
  %n = arith.constant SIZE : index
  %zero = arith.constant 0.0 : f32
  %two = arith.constant 2.0 : f32
  %x = memref.alloc(%n, %n) : memref<?x?xf32>
  %y = memref.alloc(%n, %n) : memref<?x?xf32>
  %sums = memref.alloc(%n) : memref<?xf32>
  linalg.fill ins(%two : f32) outs(%x : memref<?x?xf32>)
  linalg.fill ins(%zero : f32) outs(%y : memref<?x?xf32>)
  linalg.fill ins(%zero : f32) outs(%sums : memref<?xf32>)
  linalg.matmul ins(%x, %x : memref<?x?xf32>, memref<?x?xf32>) outs(%y : memref<?x?xf32>)
  linalg.reduce { arith.addf } ins(%y : memref<?x?xf32>) outs(%sums : memref<?xf32>)
      dimensions = [1]
  return %y, %sums : memref<?x?xf32>, memref<?xf32>
}"""


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("size", [0, 1, 3, 8])
def test_a_constant_size_below_one_access_is_right(size, target):
    module = terrace.parse(PROGRAM.replace("SIZE", str(size)))
    product, sums = terrace.compile(module, target=target)()
    np.testing.assert_array_equal(product, np.full((size, size), 4 * size))
    np.testing.assert_array_equal(sums, np.full(size, 4 * size * size))
