"""Operands that were only widened reach the tensor cores."""

import numpy as np
import pytest
from on_gpu import agree, whole

import terrace
from terrace.transforms.gpu.widenings import absorb_widenings

LINEAR = """
func.func @main(%x: tensor<8x8xf16>, %w: tensor<8x8x{right}>, %c: tensor<8x8xf32>)
    -> tensor<8x8xf32> {{
  %e = tensor.empty() : tensor<8x8xf32>
  %x32 = linalg.generic {{iterator_types = ["parallel", "parallel"],
      indexing_maps = [affine_map<(i, j) -> ({order})>, affine_map<(i, j) -> (i, j)>]}}
      ins(%x : tensor<8x8xf16>) outs(%e : tensor<8x8xf32>) {{
  ^bb0(%narrow: f16, %old: f32):
    %wide = arith.extf %narrow : f16 to f32
    {end} : f32
  }} -> tensor<8x8xf32>
  %w32 = arith.extf %w : tensor<8x8x{right}> to tensor<8x8xf32>
  %r = linalg.matmul ins(%x32, %w32 : tensor<8x8xf32>, tensor<8x8xf32>)
      outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %r : tensor<8x8xf32>
}}"""
PLAIN = {"right": "f16", "order": "i, j", "end": "linalg.yield %wide"}


def test_widened_operands_use_the_tensor_cores():
    x, w = (whole(8, 8, dtype=np.float16, seed=seed) for seed in (0, 1))
    assert "wgmma" in agree(LINEAR.format(**PLAIN), [x, w, whole(8, 8)], arch="sm_90")[-1]


@pytest.mark.parametrize(
    "change",
    [
        {"right": "bf16"},
        {"order": "j, i"},
        {"end": "%root = math.sqrt %wide : f32\n linalg.yield %root"},
    ],
)
def test_other_operands_are_left_alone(change):
    module = terrace.parse(LINEAR.format(**PLAIN | change))
    absorb_widenings(module)
    assert "linalg.matmul" in str(module)
