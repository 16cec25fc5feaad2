"""Each case gives the right results with exactly the copies that it lists."""

import pytest
from bufferized import bufferized, program

import terrace
from terrace.transforms.bufferize.plan import Rule, disabled


def double(source, dest, type="!t", map="#id"):
    return f"""linalg.generic {{indexing_maps = [{map}, #id], iterator_types = ["parallel"]}}
      ins({source} : {type}) outs({dest} : {type}) {{
    ^bb0(%in: f32, %out: f32):
      %twice = arith.addf %in, %in : f32
      linalg.yield %twice : f32
    }} -> {type}"""


POKE = """func.func private @poke(%t: !t, %from: !t, %i: index) -> !t {
  %c7 = arith.constant 7 : index
  %v = tensor.extract %from[%c7] : !t
  %u = tensor.insert %v into %t[%i] : !t
  %w = tensor.extract %from[%i] : !t
  %r = tensor.insert %w into %u[%c7] : !t
  return %r : !t
}"""
BOTH = """func.func private @both(%s: !t, %t: !t, %f: f32, %g: f32) -> (!t, !t) {
  %u = linalg.fill ins(%f : f32) outs(%s : !t) -> !t
  %v = linalg.fill ins(%g : f32) outs(%t : !t) -> !t
  return %u, %v : !t, !t
}"""

CASES = {
    "read before the write": (
        """%v = tensor.extract %a[%n] : !t
        %r = tensor.insert %v into %a[%c0] : !t
        return %r : !t""",
        [],
    ),
    "read after the write": (
        """%r = tensor.insert %f into %a[%c1] : !t
        %v = tensor.extract %a[%n] : !t
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "read of another element": (
        """%r = tensor.insert %f into %a[%n] : !t
        %next = arith.addi %n, %c1 : index
        %v = tensor.extract %a[%next] : !t
        return %r, %v : !t, f32""",
        [],
        "!t, f32",
    ),
    "read of the same element, at an index that has wrapped round": (
        f"""%quarter = arith.constant {2**62} : index
        %whole = arith.muli %quarter, %c4 : index
        %i = arith.addi %n, %whole : index
        %r = tensor.insert %f into %a[%i] : !t
        %v = tensor.extract %a[%n] : !t
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "write to a slice whose stride may be 0": (
        """%s = tensor.extract_slice %a[0] [2] [%n] : !t to tensor<2xf32>
        %r = tensor.insert %f into %s[%c1] : tensor<2xf32>
        %v = tensor.extract %r[%c0] : tensor<2xf32>
        return %v : f32""",
        ["read-only"],
        "f32",
    ),
    "a thread inserts what overlaps the place that it goes to": (
        """%r = scf.forall (%i) in (1) shared_outs(%s = %a) -> !t {
          %h = tensor.extract_slice %s[0] [4] [1] : !t to !h
          scf.forall.in_parallel {
            tensor.parallel_insert_slice %h into %s[2] [4] [1] : !h into !t
          }
        }
        return %r : !t""",
        ["move", "same-op-read"],
    ),
    "a thread's first insert overwrites the source of its second": (
        """%r:2 = scf.forall (%i) in (2) shared_outs(%s = %a, %t = %b) -> (!t, !t) {
          %at = arith.muli %i, %c4 : index
          %old = tensor.extract_slice %s[%at] [4] [1] : !t to !h
          %new = tensor.extract_slice %t[%at] [4] [1] : !t to !h
          scf.forall.in_parallel {
            tensor.parallel_insert_slice %new into %s[%at] [4] [1] : !h into !t
            tensor.parallel_insert_slice %old into %t[%at] [4] [1] : !h into !t
          }
        }
        return %r#0, %r#1 : !t, !t""",
        ["move", "move", "same-op-read", "same-op-read"],
        "!t, !t",
    ),
    "a scatter and a gather": (
        """%all = arith.constant dense<true> : vector<2xi1>
        %at = arith.constant dense<[5, 1]> : vector<2xindex>
        %v = vector.broadcast %f : f32 to vector<2xf32>
        %r = vector.scatter %a[%c0] [%at], %all, %v
          : !t, vector<2xindex>, vector<2xi1>, vector<2xf32> -> !t
        %old = vector.gather %a[%c0] [%at], %all, %v
          : !t, vector<2xindex>, vector<2xi1>, vector<2xf32> into vector<2xf32>
        %w = vector.transfer_write %old, %r[%c2] : vector<2xf32>, !t
        return %w : !t""",
        ["later-read"],
    ),
    "an unranked tensor is written, and read later": (
        """%u = tensor.cast %a : !t to tensor<*xf32>
        %t = tensor.cast %u : tensor<*xf32> to !t
        %r = tensor.insert %f into %t[%c1] : !t
        %v = tensor.extract %a[%n] : !t
        bufferization.dealloc_tensor %b : !t
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "a reshape to no rank": (
        """%two = tensor.from_elements %c2, %c4 : tensor<2xindex>
        %shape = tensor.cast %two : tensor<2xindex> to tensor<?xindex>
        %u = tensor.reshape %a(%shape) : (!t, tensor<?xindex>) -> tensor<*xf32>
        %m = tensor.cast %u : tensor<*xf32> to tensor<2x4xf32>
        %r = tensor.insert %f into %a[%c1] : !t
        %v = tensor.extract %m[%c0, %n] : tensor<2x4xf32>
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "a loop materializes in a tensor from outside that is read afterwards": (
        """%own = arith.addf %a, %a : !t
        %s = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %f) -> f32 {
          %m = bufferization.materialize_in_destination %x in %own : (!t, !t) -> !t
          %v = tensor.extract %m[%i] : !t
          scf.yield %v : f32
        }
        return %own, %s : !t, f32""",
        ["move"],
        "!t, f32",
    ),
    "a result is computed in the buffer that it is materialized in": (
        """%m = memref.alloc() : memref<8xf32>
        %e = tensor.empty() : !t
        %r = linalg.add ins(%x, %x : !t, !t) outs(%e : !t) -> !t
        bufferization.materialize_in_destination %r in restrict writable %m
          : (!t, memref<8xf32>) -> ()
        %v = memref.load %m[%n] : memref<8xf32>
        return %v : f32""",
        [],
        "f32",
    ),
    "a choice between undefined tensors": (
        """%d = tensor.empty() : !t
        %e = tensor.empty() : !t
        %s = arith.select %p, %d, %e : !t
        %u = tensor.insert %f into %s[%c0] : !t
        %w = tensor.insert %g into %s[%c0] : !t
        %y = tensor.extract %u[%c0] : !t
        %z = tensor.extract %w[%c0] : !t
        return %y, %z : f32, f32""",
        [],
        "f32, f32",
    ),
    "a piece is placed before the size that it is given is known": (
        """%e = tensor.empty(%n) : !d
        %h = linalg.fill ins(%f : f32) outs(%e : !d) -> !d
        %size = tensor.dim %h, %c0 : !d
        %r = tensor.insert_slice %h into %a[%c1] [%size] [1] : !d into !t
        return %r : !t""",
        [],
    ),
    "a piece is placed through a reshape": (
        """%e = tensor.empty() : tensor<2x2xf32>
        %m = linalg.fill ins(%f : f32) outs(%e : tensor<2x2xf32>) -> tensor<2x2xf32>
        %h = tensor.collapse_shape %m [[0, 1]] : tensor<2x2xf32> into !h
        %r = tensor.insert_slice %h into %a[%n] [4] [1] : !h into !t
        return %r : !t""",
        [],
    ),
    "read through an earlier view": (
        """%s = tensor.extract_slice %a[0] [4] [1] : !t to !h
        %r = tensor.insert %f into %a[%n] : !t
        %v = tensor.extract %s[%c1] : !h
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "read through a reshape": (
        """%m = tensor.expand_shape %a [[0, 1]] output_shape [2, 4] : !t into tensor<2x4xf32>
        %r = tensor.insert %f into %a[%n] : !t
        %v = tensor.extract %m[%c0, %c1] : tensor<2x4xf32>
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "interleaved slices": (
        """%even = tensor.extract_slice %a[0] [4] [2] : !t to !h
        %odd = tensor.extract_slice %a[1] [4] [2] : !t to !h
        %u = tensor.insert %f into %even[%n] : !h
        %r = tensor.insert_slice %u into %a[0] [4] [2] : !h into !t
        %v = tensor.extract %odd[%n] : !h
        return %r, %v : !t, f32""",
        [],
        "!t, f32",
    ),
    "slices that share one element": (
        """%low = tensor.extract_slice %a[0] [4] [1] : !t to !h
        %high = tensor.extract_slice %a[3] [4] [1] : !t to !h
        %u = tensor.insert %f into %low[%n] : !h
        %v = tensor.extract %high[%c0] : !h
        %w = tensor.extract %u[%c1] : !h
        return %v, %w : f32, f32""",
        ["later-read"],
        "f32, f32",
    ),
    "an argument that is not donated": (
        "%r = tensor.insert %f into %x[%n] : !t\nreturn %r : !t",
        ["read-only"],
    ),
    "wholly overwritten": (
        "%r = linalg.fill ins(%f : f32) outs(%x : !t) -> !t\nreturn %r : !t",
        [],
    ),
    "overwritten by two halves": (
        """%v = vector.broadcast %f : f32 to vector<4xf32>
        %u = vector.transfer_write %v, %x[%c0] : vector<4xf32>, !t
        %r = vector.transfer_write %v, %u[%c4] : vector<4xf32>, !t
        return %r : !t""",
        [],
    ),
    "a masked write keeps the rest": (
        """%v = vector.broadcast %f : f32 to vector<8xf32>
        %m = vector.create_mask %n : vector<8xi1>
        %r = vector.transfer_write %v, %x[%c0], %m : vector<8xf32>, !t
        return %r : !t""",
        ["read-only"],
    ),
    "a constant mask that covers the tensor overwrites it": (
        """%v = vector.broadcast %f : f32 to vector<16xf32>
        %all = arith.constant 8 : index
        %m = vector.create_mask %all : vector<16xi1>
        %r = vector.transfer_write %v, %x[%c0], %m : vector<16xf32>, !t
        return %r : !t""",
        [],
    ),
    "a constant mask that is one short keeps the rest": (
        """%v = vector.broadcast %f : f32 to vector<16xf32>
        %most = arith.constant 7 : index
        %m = vector.create_mask %most : vector<16xi1>
        %r = vector.transfer_write %v, %x[%c0], %m : vector<16xf32>, !t
        return %r : !t""",
        ["read-only"],
    ),
    "a write inside vector.mask": (
        """%v = vector.broadcast %f : f32 to vector<8xf32>
        %m = vector.create_mask %n : vector<8xi1>
        %r = vector.mask %m { vector.transfer_write %v, %x[%c0] : vector<8xf32>, !t }
          : vector<8xi1> -> !t
        return %r : !t""",
        ["read-only"],
    ),
    "a slice of a read-only tensor is updated": (
        """%s = tensor.extract_slice %x[%n] [4] [1] : !t to !h
        %u = tensor.insert %f into %s[%c1] : !h
        %r = tensor.insert_slice %u into %x[%n] [4] [1] : !h into !t
        return %r : !t""",
        ["read-only"],
    ),
    "a shift within one tensor": (
        """%s = tensor.extract_slice %a[0] [4] [1] : !t to !h
        %r = tensor.insert_slice %s into %a[%n] [4] [1] : !h into !t
        return %r : !t""",
        ["move", "same-op-read"],
    ),
    "elementwise in place": (f"%r = {double('%a', '%a')}\nreturn %r : !t", []),
    "a shared fill": (
        """%e = tensor.empty() : !t
        %z = linalg.fill ins(%g : f32) outs(%e : !t) -> !t
        %u = tensor.insert %f into %z[%n] : !t
        %v = tensor.insert %f into %z[%c4] : !t
        return %u, %v : !t, !t""",
        [],
        "!t, !t",
    ),
    "a constant": (
        """%k = arith.constant dense<[1., 2., 3., 4., 5., 6., 7., 8.]> : !t
        %r = tensor.insert %f into %k[%n] : !t
        return %r : !t""",
        ["read-only"],
    ),
    "a write and a read in different branches": (
        """%r = scf.if %p -> !t {
          %u = tensor.insert %f into %a[%n] : !t
          scf.yield %u : !t
        } else {
          scf.yield %a : !t
        }
        return %r : !t""",
        [],
    ),
    "a write to a choice": (
        """%either = arith.select %p, %a, %b : !t
        %r = tensor.insert %f into %either[%n] : !t
        %v = tensor.extract %b[%n] : !t
        return %r, %v : !t, f32""",
        ["later-read"],
        "!t, f32",
    ),
    "a captured tensor is written in a loop": (
        """%r = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %g) -> f32 {
          %u = tensor.insert %f into %a[%i] : !t
          %v = tensor.extract %u[%c0] : !t
          %more = arith.addf %sum, %v : f32
          scf.yield %more : f32
        }
        return %r : f32""",
        ["captured"],
        "f32",
    ),
    "a loop reads its own initial tensor": (
        """%r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %a) -> !t {
          %v = tensor.extract %a[%c0] : !t
          %w = arith.addf %v, %v : f32
          %u = tensor.insert %w into %t[%i] : !t
          scf.yield %u : !t
        }
        return %r : !t""",
        ["later-read"],
    ),
    "a loop swaps its tensors, and both are written afterwards": (
        """%r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%s = %a, %t = %b) -> (!t, !t) {
          %u = tensor.insert %f into %s[%i] : !t
          scf.yield %t, %u : !t, !t
        }
        %v = tensor.insert %g into %r#0[%n] : !t
        %w = tensor.insert %f into %r#1[%c4] : !t
        return %v, %w : !t, !t""",
        [],
        "!t, !t",
    ),
    "a loop yields one tensor twice": (
        """%r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%s = %a, %t = %b) -> (!t, !t) {
          %u = tensor.insert %f into %s[%i] : !t
          %old = tensor.extract %t[%i] : !t
          %w = tensor.insert %old into %u[%c4] : !t
          scf.yield %w, %w : !t, !t
        }
        return %r#0 : !t""",
        ["carried"],
    ),
    "a loop yields an outer tensor that it then writes": (
        """%r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %a) -> !t {
          %u = tensor.insert %f into %t[%i] : !t
          %next = arith.select %p, %x, %u : !t
          scf.yield %next : !t
        }
        return %r : !t""",
        ["carried"],
    ),
    "two results of a while start from one buffer": (
        """%r:3 = scf.while (%i = %c0, %s = %a, %t = %a) : (index, !t, !t) -> (index, !t, !t) {
          %go = arith.cmpi slt, %i, %n : index
          scf.condition(%go) %i, %s, %t : index, !t, !t
        } do {
        ^bb0(%i: index, %s: !t, %t: !t):
          %u = tensor.insert %f into %t[%i] : !t
          %j = arith.addi %i, %c1 : index
          scf.yield %j, %t, %u : index, !t, !t
        }
        %dead = tensor.insert %g into %r#1[%n] : !t
        return %r#2 : !t""",
        ["later-read"],
    ),
    "a loop of branches updates its tensor": (
        """cf.br ^head(%c0, %a : index, !t)
        ^head(%i: index, %t: !t):
          %go = arith.cmpi slt, %i, %n : index
          cf.cond_br %go, ^body, ^done
        ^done:
          %v = tensor.extract %t[%c1] : !t
          return %v : f32
        ^body:
          %u = tensor.insert %f into %t[%i] : !t
          %j = arith.addi %i, %c1 : index
          cf.br ^head(%j, %u : index, !t)""",
        [],
        "f32",
    ),
    "a cycle with two ways in": (
        """cf.cond_br %p, ^one(%c0, %a : index, !t), ^two(%c0, %b : index, !t)
        ^one(%i: index, %s: !t):
          %u = tensor.insert %f into %s[%i] : !t
          cf.br ^two(%i, %u : index, !t)
        ^two(%j: index, %t: !t):
          %k = arith.addi %j, %c1 : index
          %go = arith.cmpi slt, %j, %n : index
          cf.cond_br %go, ^one(%k, %t : index, !t), ^done
        ^done:
          %v = tensor.extract %t[%c1] : !t
          %w = tensor.extract %a[%c1] : !t
          return %v, %w : f32, f32""",
        ["read-only"],
        "f32, f32",
    ),
    "threads update their own slices": (
        f"""%r = scf.forall (%i) in (2) shared_outs(%o = %a) -> !t {{
          %at = affine.apply affine_map<(i) -> (i * 4)>(%i)
          %s = tensor.extract_slice %o[%at] [4] [1] : !t to !h
          %u = {double("%s", "%s", "!h")}
          scf.forall.in_parallel {{
            tensor.parallel_insert_slice %u into %o[%at] [4] [1] : !h into !t
          }}
        }}
        return %r : !t""",
        [],
    ),
    "threads read each other's slices": (
        f"""%r = scf.forall (%i) in (2) shared_outs(%o = %a) -> !t {{
          %at = affine.apply affine_map<(i) -> (i * 4)>(%i)
          %other = affine.apply affine_map<(i) -> (4 - i * 4)>(%i)
          %s = tensor.extract_slice %o[%other] [4] [1] : !t to !h
          %e = tensor.empty() : !h
          %u = {double("%s", "%e", "!h")}
          scf.forall.in_parallel {{
            tensor.parallel_insert_slice %u into %o[%at] [4] [1] : !h into !t
          }}
        }}
        return %r : !t""",
        ["later-read"],
    ),
    "no thread inserts into a shared output": (
        """%r = scf.forall (%i) in (1) shared_outs(%o = %x) -> !t {
          %u = linalg.fill ins(%f : f32) outs(%o : !t) -> !t
          scf.forall.in_parallel {}
        }
        return %r : !t""",
        ["read-only"],
    ),
    "a call with different tensors": (
        "%r = func.call @poke(%a, %x, %n) : (!t, !t, index) -> !t\nreturn %r : !t",
        [],
        "!t",
        POKE,
    ),
    "a call with one tensor twice": (
        "%r = func.call @poke(%a, %a, %n) : (!t, !t, index) -> !t\nreturn %r : !t",
        ["same-op-read"],
        "!t",
        POKE,
    ),
    "a call overwrites one tensor twice": (
        """%r:2 = func.call @both(%a, %a, %f, %g) : (!t, !t, f32, f32) -> (!t, !t)
        %v = tensor.extract %r#0[%n] : !t
        return %v, %r#1 : f32, !t""",
        [],
        "f32, !t",
        BOTH,
    ),
    "mutual recursion": (
        "%r = func.call @ping(%a, %n, %f) : (!t, index, f32) -> !t\nreturn %r : !t",
        [],
        "!t",
        """func.func private @ping(%t: !t, %i: index, %f: f32) -> !t {
          %c0 = arith.constant 0 : index
          %go = arith.cmpi sgt, %i, %c0 : index
          %r = scf.if %go -> !t {
            %u = func.call @pong(%t, %i, %f) : (!t, index, f32) -> !t
            scf.yield %u : !t
          } else {
            scf.yield %t : !t
          }
          return %r : !t
        }
        func.func private @pong(%t: !t, %i: index, %f: f32) -> !t {
          %c1 = arith.constant 1 : index
          %j = arith.subi %i, %c1 : index
          %u = tensor.insert %f into %t[%i] : !t
          %r = func.call @ping(%u, %j, %f) : (!t, index, f32) -> !t
          return %r : !t
        }""",
    ),
    "a tensor that was handed out": (
        """%m = bufferization.to_buffer %a read_only : !t to memref<8xf32>
        %u = tensor.insert %f into %a[%n] : !t
        %v = memref.load %m[%n] : memref<8xf32>
        return %u, %v : !t, f32""",
        ["escaped"],
        "!t, f32",
    ),
    "a buffer changes under a tensor": (
        """%m = memref.alloca() : memref<8xf32>
        linalg.fill ins(%f : f32) outs(%m : memref<8xf32>)
        %t = bufferization.to_tensor %m : memref<8xf32> to !t
        memref.store %g, %m[%n] : memref<8xf32>
        return %t : !t""",
        ["move"],
    ),
    "results that the caller would not own": (
        """%s = tensor.extract_slice %b[0] [4] [1] : !t to !h
        return %a, %a, %x, %s : !t, !t, !t, !h""",
        ["ownership"] * 3,
        "!t, !t, !t, !h",
    ),
    "a strided window is flattened, then written": (
        """%m = tensor.expand_shape %a [[0, 1]] output_shape [2, 4] : !t into tensor<2x4xf32>
        %w = tensor.extract_slice %m[0, 1] [2, 2] [1, 1] : tensor<2x4xf32> to tensor<2x2xf32>
        %flat = tensor.collapse_shape %w [[0, 1]] : tensor<2x2xf32> into !h
        %r = tensor.insert %f into %flat[%n] : !h
        return %r, %a : !h, !t""",
        ["layout"],
        "!h, !t",
    ),
    "pieces are computed in their padded concatenation": (
        f"""%s = tensor.extract_slice %x[0] [%n] [1] : !t to !d
        %e = tensor.empty(%n) : !d
        %u = {double("%s", "%e", "!d")}
        %v = {double("%u", "%e", "!d")}
        %j = tensor.concat dim(0) %u, %v : (!d, !d) -> !d
        %r = tensor.pad %j low[1] high[%n] {{
        ^bb0(%i: index):
          tensor.yield %f : f32
        }} : !d to !d
        return %r : !d""",
        [],
        "!d",
    ),
    "a flat producer is computed in a row": (
        f"""%e = tensor.empty() : !t
        %u = {double("%x", "%e")}
        %m = tensor.expand_shape %u [[0, 1]] output_shape [2, 4] : !t into tensor<2x4xf32>
        %r = tensor.pad %m low[1, 0] high[1, 0] {{
        ^bb0(%i: index, %j: index):
          tensor.yield %f : f32
        }} : tensor<2x4xf32> to tensor<4x4xf32>
        return %r : tensor<4x4xf32>""",
        [],
        "tensor<4x4xf32>",
    ),
    "a producer reads the slice that it ends in": (
        f"""%e = tensor.empty() : !t
        %u = {double("%a", "%e", map="#back")}
        %r = tensor.insert_slice %u into %a[0] [8] [1] : !t into !t
        return %r : !t""",
        ["move"],
    ),
    "a loop changes the size of what ends in a slice": (
        """%e = tensor.empty(%c4) : !d
        %z = linalg.fill ins(%f : f32) outs(%e : !d) -> !d
        %u = scf.for %i = %c0 to %c1 step %c1 iter_args(%t = %z) -> !d {
          %s = tensor.extract_slice %t[2] [%c2] [1] : !d to !d
          scf.yield %s : !d
        }
        %r = tensor.insert_slice %u into %a[%n] [%c2] [1] : !d into !t
        return %r : !t""",
        ["move"],
    ),
    "arithmetic, splats and reshapes": (
        """%s = tensor.splat %f : !t
        %sum = arith.addf %s, %x : !t
        %shape = tensor.from_elements %c2, %c4 : tensor<2xindex>
        %r = tensor.reshape %sum(%shape) : (!t, tensor<2xindex>) -> tensor<?x?xf32>
        return %r : tensor<?x?xf32>""",
        [],
        "tensor<?x?xf32>",
    ),
}


def run(name):
    body, _, *rest = CASES[name]
    return bufferized(program(body, *rest))


@pytest.mark.parametrize("name", CASES)
def test_copies(name):
    assert run(name).reasons == CASES[name][1]


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (Rule.LATER_READ, "read after the write"),
        (Rule.SAME_OP_READ, "a call with one tensor twice"),
        (Rule.DOUBLE_WRITE, "a call overwrites one tensor twice"),
        (Rule.READ_ONLY, "an argument that is not donated"),
        (Rule.CAPTURED, "a captured tensor is written in a loop"),
        (Rule.CARRIED, "a loop yields one tensor twice"),
        (Rule.ESCAPED, "a tensor that was handed out"),
    ],
)
def test_each_rule_prevents_a_wrong_answer(rule, name):
    with disabled(rule), pytest.raises((AssertionError, terrace.Error), match="not equal"):
        run(name)


def test_elementwise_ops_reuse_dying_inputs():
    steps = f"""%e = tensor.empty() : !t
        %u = {double("%x", "%e")}
        %v = {double("%u", "%e")}
        %w = {double("%v", "%e", map="MAP")}
        return %w : !t"""
    assert bufferized(program(steps.replace("MAP", "#id"))).count("memref.alloc") == 1
    assert bufferized(program(steps.replace("MAP", "#back"))).count("memref.alloc") == 2


@pytest.mark.parametrize(("returned", "allocations"), [("%b", 0), ("%a", 1)])
def test_a_marked_call_reuses_an_input_only_if_it_dies(returned, allocations):
    group = f"""func.func private @group(%t: !t, %dest: !t {{terrace.reuses = 0}}) -> !t {{
      %r = {double("%t", "%dest")}
      return %r : !t
    }}"""
    body = f"""%e = tensor.empty() : !t
      %r = func.call @group(%a, %e) : (!t, !t) -> !t
      return %r, {returned} : !t, !t"""
    outcome = bufferized(program(body, "!t, !t", group))
    assert (outcome.count("memref.alloc"), outcome.reasons) == (allocations, [])


def test_a_remark_names_the_definition_the_write_and_the_read():
    (remark,) = run("read through an earlier view").remarks
    lines = [note.location.quote()[0] for note in remark.notes]
    assert ["extract_slice" in lines[0], "insert" in lines[1], "extract %s" in lines[2]] == [
        True
    ] * 3
    assert remark.location == remark.notes[1].location
    assert "before the write" in remark.fix
    assert remark.data == {
        "type": "tensor<8xf32>",
        "bytes": 32,
        "function": "main",
        "reason": "later-read",
    }


@pytest.mark.parametrize(("last", "reasons"), [("%c0", []), ("%c1", ["crowded"])])
def test_hundreds_of_reads_are_compared_at_once_or_cost_one_copy(last, reasons):
    at = [*["%c0"] * 600, last]
    reads = "\n".join(f"%v{i} = tensor.extract %a[{index}] : !t" for i, index in enumerate(at))
    body = f"%r = tensor.insert %f into %a[%c1] : !t\n{reads}\nreturn %r : !t"
    assert bufferized(program(body)).reasons == reasons


def test_a_function_collapses_slices_at_different_offsets():
    """The first call alone would ask for the identity layout, which the second cannot give."""
    first = """func.func private @first(%half: !h) -> !t {
      %c0 = arith.constant 0 : index
      %rows = tensor.expand_shape %half [[0, 1]] output_shape [2, 2] : !h into tensor<2x2xf32>
      %row = tensor.extract_slice %rows[0, 0] [1, 2] [1, 1] : tensor<2x2xf32> to tensor<1x2xf32>
      %flat = tensor.collapse_shape %row [[0, 1]] : tensor<1x2xf32> into tensor<2xf32>
      %v = tensor.extract %flat[%c0] : tensor<2xf32>
      %new = tensor.splat %v : !t
      return %new : !t
    }"""
    body = """
      %front = tensor.extract_slice %x[0] [4] [1] : !t to !h
      %u = func.call @first(%front) : (!h) -> !t
      %back = tensor.extract_slice %u[4] [4] [1] : !t to !h
      %v = func.call @first(%back) : (!h) -> !t
      return %v : !t"""
    assert bufferized(program(body, others=first)).reasons == []


def test_an_op_does_not_overwrite_a_shifted_view_of_its_input():
    body = f"""
    %early = tensor.extract_slice %a[0] [4] [1] : !t to !h
    %late = tensor.extract_slice %a[1] [4] [1] : !t to !h
    %doubled = {double("%early", "%late", "!h")}
    %r = tensor.insert_slice %doubled into %a[1] [4] [1] : !h into !t
    return %r : !t"""
    assert bufferized(program(body)).count("memref.alloc") == 1
