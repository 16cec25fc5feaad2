!m = memref<4x6xf32>
memref.global "private" constant @table : memref<2xi8> = dense<[1, 255]> {alignment = 64}
memref.global @blank : memref<f32> = uninitialized
memref.global "private" @elsewhere : memref<3xf32>

func.func @memref(%n: index, %x: f32, %k: i32, %m: !m, %bytes: memref<96xi8>, %ints: memref<i32>) {
  %0 = memref.alloc(%n)[%n] {alignment = 16} : memref<?xf32, strided<[1], offset: ?>>
  %shape = memref.alloca() : memref<1xindex>
  %1 = memref.load %m[%n, %n] {nontemporal = true} : !m
  memref.store %1, %m[%n, %n] : !m
  %2 = memref.cast %m : !m to memref<?x6xf32, affine_map<(i, j)[s] -> (i * s + j)>>
  memref.copy %m, %m : !m to !m
  %3 = memref.dim %m, %n : !m
  %4 = memref.rank %m : !m
  %5 = memref.subview %m[1, 2] [3, 1] [1, 1] : !m to memref<3xf32, strided<[6], offset: 8>>
  %6 = memref.reinterpret_cast %m to offset: [%n], sizes: [5], strides: [2] : !m to memref<5xf32, strided<[2], offset: ?>>
  %7 = memref.view %bytes[%n][%n] : memref<96xi8> to memref<?xf32>
  %8 = memref.collapse_shape %m [[0, 1]] : !m into memref<24xf32>
  %9 = memref.expand_shape %5 [[0, 1]] output_shape [3, 1]
      : memref<3xf32, strided<[6], offset: 8>> into memref<3x1xf32, strided<[6, 6], offset: 8>>
  %10 = memref.get_global @table : memref<2xi8>
  %11:4 = memref.extract_strided_metadata %8 : memref<24xf32> -> memref<f32>, index, index, index
  %12 = memref.extract_aligned_pointer_as_index %m : !m -> index
  %13 = memref.reshape %m(%shape) : (!m, memref<1xindex>) -> memref<?xf32>
  %14 = memref.transpose %m (i, j) -> (j, i) : !m to memref<6x4xf32, strided<[1, 6]>>
  %15 = memref.memory_space_cast %8 : memref<24xf32> to memref<24xf32, 1>
  %16 = memref.assume_alignment %m, 32 : !m
  %17:2 = memref.distinct_objects %m, %bytes : !m, memref<96xi8>
  %18 = memref.realloc %8(%n) : memref<24xf32> to memref<?xf32>
  %19 = memref.alloca_scope -> f32 {
    memref.alloca_scope.return %x : f32
  }
  %20 = memref.atomic_rmw mulf %x, %m[%n, %n] : (f32, !m) -> f32
  %21 = memref.atomic_rmw xori %k, %ints[] : (i32, memref<i32>) -> i32
  %22 = memref.atomic_rmw assign %k, %ints[] : (i32, memref<i32>) -> i32
  %23 = memref.generic_atomic_rmw %m[%n, %n] : !m {
  ^bb0(%old: f32):
    memref.atomic_yield %old : f32
  }
  memref.prefetch %m[%n, %n], read, locality<3>, instr : !m
  memref.dma_start %m[%n, %n], %15[%n], %n, %ints[], %n, %n : !m, memref<24xf32, 1>, memref<i32>
  memref.dma_wait %ints[], %n : memref<i32>
  memref.dealloc %18 : memref<?xf32>
  return
}
