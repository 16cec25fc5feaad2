!tile = memref<64x64xf16, 3>
!barriers = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>
!operand = !nvgpu.warpgroup.descriptor<tensor = !tile>
!sums = !nvgpu.warpgroup.accumulator<fragmented = vector<64x64xf32>>
!a = vector<4x2xf16>
!b = vector<2x2xf16>
func.func @nvgpu(%n: index, %c: i1, %far: memref<64xf16>, %any: memref<*xf16>, %tile: !tile, %b: !b,
                 %meta: vector<2xi16>, %out: memref<64x64xf32, 3>) {
  %copy = nvgpu.device_async_copy %far[%n], %tile[%n, %n], 8, %n {bypassL1} : memref<64xf16> to !tile
  %group = nvgpu.device_async_create_group %copy
  nvgpu.device_async_wait %group {numGroups = 1 : i32}
  %a = nvgpu.ldmatrix %tile[%n, %n] {numTiles = 4 : i32, transpose = false} : !tile -> !a
  %0 = nvgpu.mma.sync (%a, %b, %b) {mmaShape = [16, 8, 16]} : (!a, !b, !b) -> !b
  %1 = nvgpu.mma.sp.sync (%a, %a, %b) metadata(%meta) {mmaShape = [16, 8, 32]} : (!a, !a, !b) -> !b
  %bar = nvgpu.mbarrier.create -> !barriers
  nvgpu.mbarrier.init %bar[%n], %n, predicate = %c : !barriers
  %address = nvgpu.mbarrier.get %bar[%n] : !barriers -> i32
  %t0 = nvgpu.mbarrier.arrive %bar[%n] : !barriers -> !nvgpu.mbarrier.token
  %t1 = nvgpu.mbarrier.arrive.nocomplete %bar[%n], %n : !barriers -> !nvgpu.mbarrier.token
  %done = nvgpu.mbarrier.test.wait %bar[%n], %t0 : !barriers, !nvgpu.mbarrier.token
  %map = nvgpu.tma.create.descriptor %any box[%n, %n] : memref<*xf16> -> !map
  nvgpu.tma.prefetch.descriptor %map : !map
  nvgpu.tma.fence.descriptor %map : !map
  %bytes = arith.constant 8192 : index
  nvgpu.mbarrier.arrive.expect_tx %bar[%n], %bytes : !barriers
  nvgpu.tma.async.load %map[%n, %bytes], %bar[%n] to %tile, predicate = %c : !map, !barriers -> !tile
  nvgpu.mbarrier.try_wait.parity %bar[%n], %c, %bytes : !barriers
  nvgpu.tma.async.store %tile to %map[%n, %n] : !tile -> !map
  %operand = nvgpu.warpgroup.generate.descriptor %tile, %map : !tile, !map -> !operand
  %zero = nvgpu.warpgroup.mma.init.accumulator -> !sums
  %sums = nvgpu.warpgroup.mma %operand, %operand, %zero {transposeB} : !operand, !operand, !sums -> !sums
  nvgpu.warpgroup.mma.store %sums, %out : !sums to memref<64x64xf32, 3>
  return
}
