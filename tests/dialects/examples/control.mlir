module @outer attributes {demo.version = 3 : i32} {
  func.func private @"needs quotes"(f32 {demo.a}) -> (f32 {demo.b = "x"})

  func.func @branches(%c: i1, %k: i32, %x: f32) -> f32 attributes {no_inline} {
    cf.assert %c, "tab\there, \"quoted\""
    %f = constant @"needs quotes" : (f32) -> f32
    cf.cond_br %c weights([3, 1]), ^second, ^last(%x : f32)
  ^third:
    cf.switch %k : i32, [default: ^last(%later : f32), -1: ^third, 8: ^last(%x : f32)]
  ^second:
    %y = call @"needs quotes"(%x) : (f32) -> f32
    %later = call_indirect %f(%y) : (f32) -> f32
    cf.br ^third
  ^last(%r: f32):
    return %r : f32
  }

  func.func @loops(%c: i1, %n: index, %k: i32, %x: f32, %t: tensor<8xf32>) {
    scf.for unsigned %i = %k to %k step %k : i32 {
    }
    %0 = scf.for %i = %n to %n step %n iter_args(%a = %x) -> f32 {
      %b = scf.if %c -> f32 {
        scf.yield %a : f32
      } else {
        scf.yield %x : f32
      }
      scf.yield %b : f32
    }
    scf.if %c {
    }
    %1 = scf.while (%a = %x) : (f32) -> index {
      scf.condition(%c) %n : index
    } do {
    ^bb0(%b: index):
      scf.yield %x : f32
    }
    %2 = scf.execute_region -> f32 {
      cf.br ^next
    ^next:
      scf.yield %x : f32
    }
    %3 = scf.index_switch %n -> f32
    case 4 {
      scf.yield %0 : f32
    }
    default {
      scf.yield %x : f32
    }
    scf.forall (%i, %j) = (1, 0) to (%n, 4) step (2, 1) {
    } {mapping = [#gpu.block<y>, #gpu.block<x>]}
    %4 = scf.forall (%i) in (1) shared_outs(%out = %t) -> tensor<8xf32> {
      scf.forall.in_parallel {
        tensor.parallel_insert_slice %t into %out[%i] [8] [1] : tensor<8xf32> into tensor<8xf32>
      }
    }
    %5 = scf.parallel (%i) = (%n) to (%n) step (%n) init (%x) -> f32 {
      scf.reduce(%x : f32) {
      ^bb0(%a: f32, %b: f32):
        scf.reduce.return %b : f32
      }
    }
    return
  }
}
