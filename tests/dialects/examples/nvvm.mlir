func.func @nvvm(%id: i32, %count: i32) {
  nvvm.fence.mbarrier.init
  nvvm.cluster.arrive
  nvvm.cluster.wait {aligned}
  nvvm.setmaxregister decrease 40
  nvvm.setmaxregister increase 232
  nvvm.wgmma.wait.group.sync.aligned 1
  nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>, space = #nvvm.shared_space<cta>}
  %one = nvvm.elect.sync -> i1
  nvvm.barrier
  nvvm.barrier id = %id number_of_threads = %count
  nvvm.cp.async.bulk.commit.group
  nvvm.cp.async.bulk.wait_group 0 {read}
  return
}
