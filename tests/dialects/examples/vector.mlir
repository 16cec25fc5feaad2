!v = vector<4xf32>
!w = vector<2x4xf32>
!mask = vector<4xi1>
!m = memref<8x8xf32>
#k = affine_map<(k) -> (k)>
func.func @vector(%n: index, %x: f32, %v: !v, %w: !w, %m: !m, %t: tensor<8x8xf32>, %s: vector<[4]xf32>) {
  %mask = vector.create_mask %n : !mask
  %mask2 = vector.constant_mask [3, 1] : vector<4x2xi1>
  %lanes = vector.step : vector<4xindex>
  %0 = vector.transfer_read %m[%n, %n], %x : !m, !v
  %1 = vector.transfer_read %t[%n, %n], %x, %mask2
      {in_bounds = [true, false], permutation_map = affine_map<(i, j) -> (j, i)>} : tensor<8x8xf32>, !w
  %2 = vector.transfer_write %v, %t[%n, %n], %mask : !v, tensor<8x8xf32>
  vector.mask %mask { vector.transfer_write %v, %m[%n, %n] : !v, !m } : !mask
  %3 = vector.mask %mask, %v { vector.transfer_read %m[%n, %n], %x : !m, !v } : !mask -> !v
  %4 = vector.contract {indexing_maps = [#k, #k, affine_map<(k) -> ()>], iterator_types = ["reduction"]}
      %v, %v, %x : !v, !v into f32
  %5 = vector.broadcast %v : !v to !w
  %6 = vector.shape_cast %w : !w to vector<8xf32>
  %7 = vector.transpose %w, [1, 0] : !w to vector<4x2xf32>
  %8 = vector.shuffle %v, %6 [11, 0, -1] : !v, vector<8xf32>
  %9 = vector.extract %w[1, %n] : f32 from !w
  %10 = vector.insert %v, %w [%n] : !v into !w
  %11 = vector.from_elements %x, %9 : vector<2xf32>
  %12:2 = vector.to_elements %11 : vector<2xf32>
  %13 = vector.reduction <maxnumf>, %v, %x fastmath<nnan> : !v into f32
  %14 = vector.multi_reduction <mul>, %w, %v [0] : !w to !v
  %15:2 = vector.scan <add>, %w, %v {inclusive = false, reduction_dim = 0} : !w, !v
  %16 = vector.outerproduct %11, %v, %w {kind = #vector.kind<minimumf>} : vector<2xf32>, !v
  %17 = vector.fma %v, %v, %v : !v
  %18 = vector.bitcast %v : !v to vector<16xi8>
  %19 = vector.extract_strided_slice %w {offsets = [1], sizes = [1], strides = [1]} : !w to vector<1x4xf32>
  %20 = vector.insert_strided_slice %11, %w {offsets = [1, 2], strides = [1]} : vector<2xf32> into !w
  %21 = vector.interleave %v, %v : !v -> vector<8xf32>
  %22:2 = vector.deinterleave %21 : vector<8xf32> -> !v
  %23 = vector.vscale
  %24 = vector.scalable.extract %s[4] : !v from vector<[4]xf32>
  %25 = vector.scalable.insert %v, %s[0] : !v into vector<[4]xf32>
  %26 = vector.load %m[%n, %n] {alignment = 16} : !m, !v
  vector.store %v, %m[%n, %n] : !m, !v
  %27 = vector.maskedload %m[%n, %n], %mask, %v : !m, !mask, !v into !v
  %28 = vector.expandload %m[%n, %n], %mask, %v : !m, !mask, !v into !v
  vector.maskedstore %m[%n, %n], %mask, %v : !m, !mask, !v
  vector.compressstore %m[%n, %n], %mask, %v : !m, !mask, !v
  %29 = vector.gather %t[%n, %n] [%lanes], %mask, %v : tensor<8x8xf32>, vector<4xindex>, !mask, !v into !v
  vector.scatter %m[%n, %n] [%lanes], %mask, %v : !m, vector<4xindex>, !mask, !v
  %30 = vector.type_cast %m : !m to memref<vector<8x8xf32>>
  vector.print %v : !v punctuation <comma>
  vector.print str "done\n"
  return
}
