func.func @torch(%v: tensor<4xf32>, %s: tensor<f32>, %at: tensor<4x1xi32>, %k: tensor<4xi32>, %b: tensor<1x4x2xf32>) {
  %0:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%v : tensor<4xf32>) outs(%v, %s : tensor<4xf32>, tensor<f32>) {
  ^bb0(%x: f32, %y: f32):
    tm_tensor.yield %x : f32
  } -> tensor<4xf32>, tensor<f32>
  %1 = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
      ins(%v, %at : tensor<4xf32>, tensor<4x1xi32>) outs(%v : tensor<4xf32>) {
  ^bb0(%x: f32, %y: f32):
    tm_tensor.yield %x : f32
  } -> tensor<4xf32>
  %2 = tm_tensor.sort dimension(0) outs(%v : tensor<4xf32>) {
  ^bb0(%x: f32, %y: f32):
    %less = arith.cmpf ole, %x, %y : f32
    tm_tensor.yield %less : i1
  } -> tensor<4xf32>
  %3:2 = tm_tensor.topk dimension(0) ins(%v : tensor<4xf32>) outs(%v, %k : tensor<4xf32>, tensor<4xi32>) {
  ^bb0(%x: f32, %y: f32):
    %more = arith.cmpf ogt, %x, %y : f32
    tm_tensor.yield %more : i1
  } -> tensor<4xf32>, tensor<4xi32>
  %4 = tm_tensor.attention ins(%b, %b, %b : tensor<1x4x2xf32>, tensor<1x4x2xf32>, tensor<1x4x2xf32>)
      outs(%b : tensor<1x4x2xf32>) -> tensor<1x4x2xf32>
  return
}
