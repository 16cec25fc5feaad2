// relu(a @ b), the program that docs/tour.md follows through the compiler.
func.func @main(%a: tensor<192x256xf32>, %b: tensor<256x128xf32>) -> tensor<192x128xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<192x128xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<192x128xf32>) -> tensor<192x128xf32>
  %product = linalg.matmul ins(%a, %b : tensor<192x256xf32>, tensor<256x128xf32>)
                           outs(%zeros : tensor<192x128xf32>) -> tensor<192x128xf32>
  %relu = linalg.max ins(%product, %zeros : tensor<192x128xf32>, tensor<192x128xf32>)
                     outs(%empty : tensor<192x128xf32>) -> tensor<192x128xf32>
  return %relu : tensor<192x128xf32>
}
