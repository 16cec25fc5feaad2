#all = affine_map<(i, j) -> (i, j)>
#traits = {indexing_maps = [#all, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"], doc = "rows"}
#a = affine_map<(m, n, k) -> (k, m)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>
func.func @linalg(%x: f32, %t: tensor<4x4xf32>, %v: tensor<4xf32>, %q: tensor<4x4xi8>, %m: memref<4x4xf32>,
                  %tiles: tensor<2x4x3xf32>) {
  %0 = linalg.generic #traits ins(%t : tensor<4x4xf32>) outs(%v : tensor<4xf32>) {
  ^bb0(%in: f32, %out: f32):
    %j = linalg.index 1 : index
    linalg.yield %in : f32
  } -> tensor<4xf32>
  linalg.fill ins(%x : f32) outs(%m : memref<4x4xf32>)
  %1 = linalg.matmul indexing_maps = [#a, #b, #c] {cast = #linalg.type_fn<cast_unsigned>}
      ins(%q, %q : tensor<4x4xi8>, tensor<4x4xi8>) outs(%t : tensor<4x4xf32>) -> tensor<4x4xf32>
  %2 = linalg.contract indexing_maps = [#a, #b, #c]
      ins(%t, %t : tensor<4x4xf32>, tensor<4x4xf32>) outs(%t : tensor<4x4xf32>) -> tensor<4x4xf32>
  %3 = linalg.elementwise kind=#linalg.elementwise_kind<tanh> ins(%v : tensor<4xf32>) outs(%v : tensor<4xf32>) -> tensor<4xf32>
  %4 = linalg.map { arith.subf } ins(%v, %0 : tensor<4xf32>, tensor<4xf32>) outs(%v : tensor<4xf32>)
  %5 = linalg.reduce { arith.subf {fastmath = #arith.fastmath<nnan>} }
      ins(%t : tensor<4x4xf32>) outs(%v : tensor<4xf32>) dimensions = [0]
  %6 = linalg.transpose ins(%t : tensor<4x4xf32>) outs(%t : tensor<4x4xf32>) permutation = [1, 0]
  %7 = linalg.broadcast ins(%v : tensor<4xf32>) outs(%t : tensor<4x4xf32>) dimensions = [1]
  %8 = linalg.softmax dimension(0) ins(%v : tensor<4xf32>) outs(%v : tensor<4xf32>) -> tensor<4xf32>
  %9 = linalg.pack %t padding_value(%x : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1] inner_tiles = [3]
      into %tiles : tensor<4x4xf32> -> tensor<2x4x3xf32>
  %10 = linalg.unpack %9 inner_dims_pos = [0] inner_tiles = [3] into %t : tensor<2x4x3xf32> -> tensor<4x4xf32>
  return
}

func.func @winograd(%filter: tensor<1x3x3x1xf32>, %u: tensor<4x4x1x1xf32>, %image: tensor<1x4x4x1xf32>,
                    %v: tensor<4x4x1x1x1x1xf32>, %out: tensor<1x2x2x1xf32>) {
  %0 = linalg.winograd_filter_transform fmr(F_2_3) ins(%filter : tensor<1x3x3x1xf32>)
      outs(%u : tensor<4x4x1x1xf32>) -> tensor<4x4x1x1xf32>
  %1 = linalg.winograd_input_transform fmr(F_2_3) ins(%image : tensor<1x4x4x1xf32>)
      outs(%v : tensor<4x4x1x1x1x1xf32>) -> tensor<4x4x1x1x1x1xf32>
  %2 = linalg.winograd_output_transform fmr(F_2_3) ins(%v : tensor<4x4x1x1x1x1xf32>)
      outs(%out : tensor<1x2x2x1xf32>) -> tensor<1x2x2x1xf32>
  return
}
