"""CSE, loop-invariant code motion, inlining and the deletion of dead symbols."""

import numpy as np
import pytest
from filechecked import check, same_results, transformed
from tensor_programs import count


def test_cse_follows_dominance():
    text = """
    func.func @main(%c: i1, %x: i32, %y: i32) -> (i32, i32, i32) {
      %0 = arith.addi %x, %y : i32
      %1 = scf.if %c -> i32 {
        %same = arith.addi %y, %x : i32
        %inner = arith.subi %same, %y : i32
        scf.yield %inner : i32
      } else {
        %swapped = arith.subi %y, %0 : i32
        scf.yield %swapped : i32
      }
      %2 = arith.subi %0, %y : i32
      return %0, %1, %2 : i32, i32, i32
    }"""
    module = transformed(text, "cse")
    assert (count(module, "arith.addi"), count(module, "arith.subi")) == (1, 3)
    same_results(text, module, False, np.int32(3), np.int32(5))


def test_cse_crosses_only_dominating_blocks():
    text = """
    func.func @main(%c: i1, %x: i32) -> i32 {
      cf.br ^first
    ^join(%r: i32):
      %0 = arith.muli %x, %x : i32
      %1 = arith.addi %x, %x : i32
      %2 = arith.xori %0, %1 : i32
      %3 = arith.xori %2, %r : i32
      return %3 : i32
    ^first:
      %4 = arith.muli %x, %x : i32
      cf.cond_br %c, ^side, ^join(%4 : i32)
    ^side:
      %5 = arith.addi %x, %x : i32
      cf.br ^join(%5 : i32)
    }"""
    module = transformed(text, "cse")
    assert (count(module, "arith.muli"), count(module, "arith.addi")) == (1, 2)
    same_results(text, module, False, np.int32(3))


def test_cse_respects_effects():
    text = """
    func.func @main(%m: memref<f32>, %c: i1) -> (f32, f32) {
      cf.assert %c, "first"
      cf.assert %c, "second"
      %0 = memref.load %m[] : memref<f32>
      %1 = memref.load %m[] : memref<f32>
      %sum = arith.addf %0, %1 : f32
      scf.if %c {
        memref.store %sum, %m[] : memref<f32>
      }
      %2 = memref.load %m[] : memref<f32>
      return %1, %2 : f32, f32
    }"""
    module = transformed(text, "cse")
    assert (count(module, "memref.load"), count(module, "cf.assert")) == (2, 1)
    assert same_results(text, module, np.float32(2), True) == [2, 4]


def test_cse_compares_bodies():
    def mapped(name, operands):
        return f"""
      %{name} = linalg.generic {{indexing_maps = [#id, #id], iterator_types = ["parallel"]}}
          ins(%t : tensor<4xf32>) outs(%t : tensor<4xf32>) {{
      ^bb0(%in: f32, %out: f32):
        %r = arith.subf {operands} : f32
        linalg.yield %r : f32
      }} -> tensor<4xf32>"""

    text = f"""
    #id = affine_map<(d0) -> (d0)>
    func.func @main(%t: tensor<4xf32>, %x: f32) -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {{
      {mapped("a", "%in, %x")} {mapped("b", "%in, %x")} {mapped("c", "%x, %in")}
      return %a, %b, %c : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
    }}"""
    module = transformed(text, "cse")
    assert count(module, "linalg.generic") == 2
    same_results(text, module, np.arange(4, dtype=np.float32), np.float32(1))


def test_cse_finds_an_equal_body_from_an_inner_block():
    def chosen(name, value):
        return f"""%{name} = scf.if %c -> i32 {{
          %r = arith.muli {value}, %x : i32
          scf.yield %r : i32
        }} else {{
          scf.yield %x : i32
        }}"""

    text = f"""
    func.func @main(%c: i1, %d: i1, %x: i32, %y: i32) -> i32 {{
      {chosen("outer", "%y")}
      %0 = scf.if %d -> i32 {{
        {chosen("same", "%y")} {chosen("other", "%outer")}
        %sum = arith.addi %same, %other : i32
        scf.yield %sum : i32
      }} else {{
        scf.yield %outer : i32
      }}
      return %0 : i32
    }}"""
    module = transformed(text, "cse")
    assert count(module, "arith.muli") == 2
    assert same_results(text, module, True, True, np.int32(3), np.int32(5)) == [60]


def test_nothing_crosses_a_launch():
    check(
        """
    // CHECK: arith.constant 1 : index
    // CHECK-NOT: arith.constant 7
    // CHECK: gpu.launch
    // CHECK-NEXT: arith.constant 1 : index
    // CHECK-NEXT: arith.constant 7 : index
    // CHECK-NEXT: memref.store
    func.func @main(%m: memref<2xindex>) {
      %c1 = arith.constant 1 : index
      gpu.launch blocks(%a, %b, %c) in (%d = %c1, %e = %c1, %f = %c1)
          threads(%g, %h, %i) in (%j = %c1, %k = %c1, %l = %c1) {
        %one = arith.constant 1 : index
        %seven = arith.constant 7 : index
        %again = arith.constant 7 : index
        memref.store %again, %m[%one] : memref<2xindex>
        gpu.terminator
      }
      return
    }""",
        "cse",
    )


def test_only_harmless_ops_leave_a_loop():
    text = """
    // CHECK: arith.muli
    // CHECK: scf.for
    // CHECK-NEXT: arith.addi
    // CHECK-NEXT: scf.for
    // CHECK-NEXT: arith.divsi
    // CHECK-NEXT: memref.load
    func.func @main(%m: memref<?xindex>, %n: index, %x: index) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %i = %c0 to %n step %c1 {
        scf.for %j = %c0 to %n step %c1 {
          %0 = arith.muli %x, %x : index
          %1 = arith.addi %0, %i : index
          %2 = arith.divsi %x, %n : index
          %3 = memref.load %m[%c0] : memref<?xindex>
          %4 = arith.addi %2, %3 : index
          %5 = arith.addi %4, %1 : index
          memref.store %5, %m[%j] : memref<?xindex>
        }
      }
      return
    }"""
    module = check(text, "loop-invariant-code-motion")
    for size in 0, 3:
        same_results(text, module, np.arange(size), size, 7)


SUM = "{ scf.reduce(%j : index) { ^bb0(%a: index, %b: index): scf.reduce.return %a : index } }"
MAY_FAULT = {
    "math.ipowi": "%r = math.ipowi %n, K : index",
    "affine.delinearize_index": "%r, %s = affine.delinearize_index %n into (K) : index, index",
    "affine.linearize_index": "%r = affine.linearize_index [%n, %n] by (K) : index",
    "scf.parallel": "%r = scf.parallel (%j) = (%n) to (%n) step (K) init (%n) -> index " + SUM,
    "affine.for": """%r = affine.for %j = 0 to affine_map<(d0)[s0] -> (d0 floordiv BY)>(%n)[%k]
        iter_args(%last = %n) -> index { affine.yield %j : index }""",
}


def leaves_its_loop(ops, name):
    text = f"""
    func.func @main(%n: index, %k: index, %out: memref<?xindex>) {{
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      scf.for %i = %c0 to %n step %c2 {{
        {ops}
        memref.store %r, %out[%i] : memref<?xindex>
      }}
      return
    }}"""
    module = transformed(text, "loop-invariant-code-motion")
    [op] = (op for op in module.walk() if op.name == name)
    return op.parent.name == "func.func"


@pytest.mark.parametrize("name", MAY_FAULT)
def test_licm_moves_an_op_only_with_operands_that_cannot_make_it_fault(name):
    assert not leaves_its_loop(MAY_FAULT[name].replace("K", "%k").replace("BY", "s0"), name)
    assert leaves_its_loop(MAY_FAULT[name].replace("K", "%c2").replace("BY", "2"), name)


def test_licm_leaves_a_loop_of_branches_that_may_never_end():
    endless = """%r = scf.execute_region -> index {
      cf.br ^again
    ^again:
      %stop = arith.cmpi eq, %k, %c0 : index
      cf.cond_br %stop, ^done, ^again
    ^done:
      scf.yield %k : index
    }"""
    assert not leaves_its_loop(endless, "scf.execute_region")


CALLS = """
memref.global "private" constant @table : memref<i32> = dense<5>
memref.global "private" constant @unused : memref<i32> = dense<6>
func.func private @leaf(%x: i32) -> i32 {
  %m = memref.get_global @table : memref<i32>
  %y = memref.load %m[] : memref<i32>
  %r = arith.addi %x, %y : i32
  return %r : i32
}
func.func @twice(%x: i32) -> i32 {
  %0 = call @leaf(%x) : (i32) -> i32
  %1 = call @leaf(%0) : (i32) -> i32
  return %1 : i32
}
func.func private @endless(%x: i32) -> i32 {
  %0 = call @endless(%x) : (i32) -> i32
  return %0 : i32
}
func.func @main(%x: i32) -> i32 {
  %0 = call @twice(%x) : (i32) -> i32
  return %0 : i32
}
func.func @other() { return }
"""


def symbols(module):
    return [op.sym_name for op in module.body.entry]


def test_inlining_leaves_recursion_and_public_functions():
    module = transformed(CALLS, "inline")
    assert symbols(module) == ["table", "unused", "twice", "endless", "main", "other"]
    assert count(module, "func.call") == 1
    assert same_results(CALLS, module, np.int32(1)) == [11]


def test_inlining_stops_before_it_explodes():
    functions = [
        f"""func.func private @f{i}(%m: memref<i32>) {{
          call @f{i + 1}(%m) : (memref<i32>) -> ()
          call @f{i + 1}(%m) : (memref<i32>) -> ()
          return }}"""
        for i in range(40)
    ]
    module = transformed("\n".join([*functions, "func.func private @f40(memref<i32>)"]), "inline")
    assert len(module.walk()) < 100_000


def test_dead_symbols_go():
    assert symbols(transformed(CALLS, "symbol-dce")) == ["table", "leaf", "twice", "main", "other"]
    assert symbols(transformed(CALLS, "symbol-dce", entry="twice")) == ["table", "leaf", "twice"]
