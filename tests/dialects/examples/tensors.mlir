func.func @tensor(%n: index, %x: f32, %t: tensor<4x6xf32>, %at: tensor<3x1xi32>) {
  %0 = tensor.empty(%n) : tensor<?x6xf32>
  %1 = tensor.dim %0, %n : tensor<?x6xf32>
  %2 = tensor.cast %t : tensor<4x6xf32> to tensor<*xf32>
  %3 = tensor.rank %2 : tensor<*xf32>
  %4 = tensor.extract %t[%n, %n] : tensor<4x6xf32>
  %5 = tensor.insert %x into %t[%n, %n] : tensor<4x6xf32>
  %6 = tensor.extract_slice %t[%n, 0] [1, 3] [1, 2] : tensor<4x6xf32> to tensor<3xf32>
  %7 = tensor.insert_slice %6 into %t[1, %n] [3, 1] [1, 1] : tensor<3xf32> into tensor<4x6xf32>
  %8 = tensor.collapse_shape %0 [[0, 1]] : tensor<?x6xf32> into tensor<?xf32>
  %9 = tensor.expand_shape %8 [[0, 1]] output_shape [2, %n] : tensor<?xf32> into tensor<2x?xf32>
  %shape = tensor.from_elements %n, %1 : tensor<2xindex>
  %10 = tensor.reshape %t(%shape) : (tensor<4x6xf32>, tensor<2xindex>) -> tensor<?x?xf32>
  %11 = tensor.pad %6 nofold low[1] high[%n] {
  ^bb0(%i: index):
    tensor.yield %x : f32
  } : tensor<3xf32> to tensor<?xf32>
  %12 = tensor.concat dim(0) %t, %0 : (tensor<4x6xf32>, tensor<?x6xf32>) -> tensor<?x6xf32>
  %13 = tensor.generate %n {
  ^bb0(%i: index):
    tensor.yield %i : index
  } : tensor<?xindex>
  %14 = tensor.splat %x[%n] : tensor<2x?xf32>
  %15 = tensor.bitcast %t : tensor<4x6xf32> to tensor<4x6xui32>
  %16 = tensor.gather %t[%at] gather_dims([0]) : (tensor<4x6xf32>, tensor<3x1xi32>) -> tensor<3x6xf32>
  %17 = tensor.scatter %16 into %t[%at] scatter_dims([0]) unique
      : (tensor<3x6xf32>, tensor<4x6xf32>, tensor<3x1xi32>) -> tensor<4x6xf32>
  return
}

func.func @bufferization(%n: index, %c: i1, %t: tensor<?xf32>, %m: memref<?xf32>) {
  %0 = bufferization.alloc_tensor(%n) size_hint = %n {memory_space = 1} : tensor<?xf32>
  %1 = bufferization.alloc_tensor() copy(%t) : tensor<?xf32>
  %2 = bufferization.to_tensor %m restrict writable : memref<?xf32> to tensor<?xf32>
  %3 = bufferization.to_buffer %t read_only : tensor<?xf32> to memref<?xf32>
  %4 = bufferization.materialize_in_destination %t in %0 : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  bufferization.materialize_in_destination %t in writable %m : (tensor<?xf32>, memref<?xf32>) -> ()
  %5 = bufferization.clone %m : memref<?xf32> to memref<?xf32>
  %6 = bufferization.dealloc (%5 : memref<?xf32>) if (%c) retain (%m : memref<?xf32>)
  bufferization.dealloc_tensor %1 : tensor<?xf32>
  return
}
