!shared = memref<4xf32, #gpu.address_space<workgroup>>
!own = memref<2xf32, #gpu.address_space<private>>
!m = memref<16x16xf16>
!a = !gpu.mma_matrix<16x16xf16, "AOp">
!b = !gpu.mma_matrix<16x16xf16, "BOp">
!c = !gpu.mma_matrix<16x16xf16, "COp">
module attributes {gpu.container_module} {
  gpu.binary @ready [#gpu.object<#nvvm.target, "\00\FF">]
  gpu.module @kernels [#nvvm.target<chip = "sm_80">] {
    gpu.func @kernel(%x: f32, %k: i32 {demo.note}) workgroup(%s : !shared {llvm.align = 16 : i32})
        private(%p : !own) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %0 = gpu.thread_id x upper_bound 32
      %1 = gpu.block_id y
      %2 = gpu.block_dim z
      %3 = gpu.grid_dim x
      %4 = gpu.global_id x
      %5 = gpu.cluster_id x
      %6 = gpu.cluster_dim x
      %7 = gpu.cluster_block_id x
      %8 = gpu.cluster_dim_blocks x
      %9 = gpu.lane_id upper_bound 32
      %10 = gpu.subgroup_id : index
      %11 = gpu.subgroup_size : index
      %12 = gpu.num_subgroups : index
      %13 = gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
      gpu.barrier
      gpu.printf "%f\n", %x : f32
      %14 = gpu.all_reduce add %x uniform {} : (f32) -> f32
      %15 = gpu.all_reduce %x {
      ^bb0(%l: f32, %r: f32):
        gpu.yield %l : f32
      } : (f32) -> f32
      %16 = gpu.subgroup_reduce maxui %k cluster(size = 4, stride = 2) : (i32) -> i32
      %17:2 = gpu.shuffle down %x, %k, %k : f32
      %18:2 = gpu.rotate %x, 1, 16 : f32
      %19 = gpu.subgroup_broadcast %x, specific_lane %k : f32
      %20 = gpu.warp_execute_on_lane_0(%9)[32] args(%x : f32) -> (vector<1xf32>) {
      ^bb0(%y: f32):
        %all = vector.broadcast %y : f32 to vector<32xf32>
        gpu.yield %all : vector<32xf32>
      }
      gpu.return
    }
    gpu.func @fragments(%m: !m, %n: index, %h: f16) {
      %a = gpu.subgroup_mma_load_matrix %m[%n, %n] {leadDimension = 16 : index} : !m -> !a
      %b = gpu.subgroup_mma_load_matrix %m[%n, %n] {leadDimension = 16 : index, transpose} : !m -> !b
      %c = gpu.subgroup_mma_constant_matrix %h : !c
      %d = gpu.subgroup_mma_compute %a, %b, %c {b_transpose} : !a, !b -> !c
      %e = gpu.subgroup_mma_elementwise mulf %d, %c : (!c, !c) -> !c
      gpu.subgroup_mma_store_matrix %e, %m[%n, %n] {leadDimension = 16 : index} : !c, !m
      gpu.return
    }
  }
  func.func @host(%n: index, %x: f32, %k: i32, %any: memref<*xf32>, %at: memref<?xi32>) {
    gpu.set_default_device %k
    gpu.host_register %any : memref<*xf32>
    %t0 = gpu.wait async
    %d, %t1 = gpu.alloc async [%t0] (%n) : memref<?xf32>
    %e = gpu.alloc host_shared (%n) : memref<?xf32>
    gpu.memset %d, %x : memref<?xf32>, f32
    %t2 = gpu.memcpy async [%t1] %e, %d : memref<?xf32>, memref<?xf32>
    %t3 = gpu.launch async [%t2] clusters(%cx, %cy, %cz) in (%c0 = %n, %c1 = %n, %c2 = %n)
        blocks(%bx, %by, %bz) in (%g0 = %n, %g1 = %n, %g2 = %n)
        threads(%tx, %ty, %tz) in (%b0 = %n, %b1 = %n, %b2 = %n)
        dynamic_shared_memory_size %k module(@a) function(@b) workgroup(%s : !shared) private(%p : !own) {
      memref.store %x, %s[%cy] : !shared
      memref.store %x, %p[%g2] : !own
      memref.store %x, %p[%c1] : !own
      memref.store %x, %p[%tz] : !own
      gpu.terminator
    }
    gpu.launch_func @kernels::@kernel blocks in (%n, %n, %n) threads in (%n, %n, %n) args(%x : f32, %k : i32)
    gpu.launch_func @ready::@any blocks in (%k, %k, %k) threads in (%k, %k, %k) : i32 dynamic_shared_memory_size %k
    %coo = gpu.create_coo %n, %n, %n, %at, %at, %d : memref<?xi32>, memref<?xi32>, memref<?xf32>
    %csr = gpu.create_csr %n, %n, %n, %at, %at, %d : memref<?xi32>, memref<?xi32>, memref<?xf32>
    %csc = gpu.create_csc %n, %n, %n, %at, %at, %d : memref<?xi32>, memref<?xi32>, memref<?xf32>
    %dn = gpu.create_dn_tensor %e, %n : index into memref<?xf32>
    %s0 = gpu.spmv_buffer_size %coo{TRANSPOSE}, %dn, %dn into f32
    gpu.spmv %coo, %dn, %dn, %d : memref<?xf32> into f32
    %s1, %t4 = gpu.spmm_buffer_size async [%t3] %csr, %dn{TRANSPOSE}, %dn : index into f32
    gpu.spmm %csr, %dn, %dn, %d : memref<?xf32> into f32
    %s2 = gpu.sddmm_buffer_size %dn, %dn, %csc into f32
    gpu.sddmm %dn, %dn, %csc, %d : memref<?xf32> into f32
    gpu.destroy_dn_tensor %dn
    gpu.destroy_sp_mat %coo
    gpu.wait [%t4]
    gpu.dealloc %d : memref<?xf32>
    gpu.host_unregister %any : memref<*xf32>
    return
  }
}
