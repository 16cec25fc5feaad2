#two = affine_map<(d0)[s0] -> (d0 - 3, s0 floordiv 2 - d0 * 4)>
func.func @affine(%n: index, %m: memref<?x8xf32>, %near: memref<8xf32, 1>, %tag: memref<1xi32>) {
  %0 = affine.min #two(%n)[%n]
  %1 = affine.max #two(%n)[%n]
  %2:2 = affine.delinearize_index %n into (%0, 4) : index, index
  %3 = affine.linearize_index disjoint [%2#0, %2#1] by (4) : index
  affine.for %i = 0 to %n step 2 {
    %x = affine.load %m[%i + symbol(%n), 7] : memref<?x8xf32>
    %sum = affine.for %j = max #two(%i)[%n] to min #two(%i)[%0] iter_args(%a = %x) -> f32 {
      %k = affine.apply affine_map<(d0, d1) -> (-d0 + (d1 + 1) mod 8 ceildiv 3)>(%i, %j)
      affine.store %a, %m[%k, %j] : memref<?x8xf32>
      affine.yield %a : f32
    }
    affine.if affine_set<(d0)[s0] : (d0 - s0 >= 0, d0 mod 2 == 0)>(%i)[%n] {
      %v = affine.vector_load %m[%i, 0] : memref<?x8xf32>, vector<4xf32>
      affine.vector_store %v, %m[%i, 4] : memref<?x8xf32>, vector<4xf32>
    } else {
      affine.prefetch %m[%i, 0], write, locality<1>, data : memref<?x8xf32>
    }
    affine.dma_start %m[%i, 0], %near[0], %tag[0], %n : memref<?x8xf32>, memref<8xf32, 1>, memref<1xi32>
    affine.dma_wait %tag[0], %n : memref<1xi32>
  }
  %4 = affine.parallel (%i, %j) = (0, 1) to (min(symbol(%n), 9), 8) step (1, 2) reduce ("maximumf") -> f32 {
    %x = affine.load %m[%i, %j] : memref<?x8xf32>
    affine.yield %x : f32
  }
  return
}
