"""Each rule of an op refuses a program that breaks just that rule, and says where and why."""

import pytest
from op_examples import function
from upstream_opt import mlir_opt, needs_mlir_opt

from terrace.errors import Error
from terrace.ir.syntax import parse_text

PREAMBLE = """
!t = tensor<4x6xf32>
!r = tensor<4xf32>
!m = memref<4x6xf32>
!v = vector<4xf32>
!w = vector<2x4xf32>
#i = affine_map<(i) -> (i)>
#ij = affine_map<(i, j) -> (i, j)>
memref.global @g : memref<2xf32>
"""
ARGUMENTS = (
    "%n: index, %c: i1, %k: i32, %x: f32, %t: !t, %r: !r, %m: !m, %v: !v, %w: !w,"
    " %mask: vector<4xi1>, %line: memref<4xf32>, %sparse: memref<4x6xf32, strided<[16, 2]>>"
)
BODY = "{ ^bb0(%a: f32, %b: f32): linalg.yield %a : f32 }"
LAUNCH = (
    "gpu.launch blocks(%a, %b, %d) in (%e = %n, %f = %n, %g = %n)"
    " threads(%h, %i, %j) in (%o = %n, %p = %n, %q = %n)"
)


def generic(maps, iterators='"parallel"', body=BODY, operands="ins(%r : !r) outs(%r : !r)"):
    traits = f"{{indexing_maps = [{maps}], iterator_types = [{iterators}]}}"
    return f"%0 = linalg.generic {traits} {operands} {body} -> !r"


def transfer(attributes, rest=": !m, !v"):
    return f"%0 = vector.transfer_read %m[%n, %n], %x {attributes} {rest}"


CASES = {
    "%0 = arith.addf %k, %k : i32": "works on floats, not on i32",
    "%0 = arith.addi %x, %x : f32": "works on signless integers or indices",
    "%0 = arith.addf %m, %m : !m": "not on memref<4x6xf32>",
    "%0 = arith.addf %x, %k : f32": "needs its rhs to be f32, not i32",
    "%0 = arith.constant 1 : ui8": "cannot give ui8",
    '%0 = "arith.constant"() <{value = 1 : i8}> : () -> i32': "has a value of type i8",
    '%0 = arith.constant "text"': "needs a value with a type",
    "%0 = arith.extf %x : f32 to f16": "needs a result that is wider",
    "%0 = arith.bitcast %x : f32 to i8": "equally wide",
    "%0 = arith.fptosi %v : !v to i32": "differ only in their elements",
    "%0 = arith.index_cast %k : i32 to i64": "from index or to index",
    "%0 = arith.select %k, %x, %x : i32, f32": "needs its condition to be i1",
    "%0 = arith.cmpi lt, %k, %k : i32": "needs one of eq, ne",
    "%0 = arith.addf %x, %x fastmath<quick> : f32": "needs any of none, reassoc",
    "%0 = math.fpowi %x, %x : f32, f32": "works on signless integers",
    "%0 = index.casts %n : index to index": "from index or to index",
    'cf.assert %k, "m"': "needs its condition to be i1",
    "cf.br ^b(%x : f32) ^b(%a: i32):": "passes to a block to be (i32), not (f32)",
    "cf.switch %k : i32, [default: ^b, 1: ^b(%x : f32)] ^b:": "passes to a block to be ()",
    "func.call @missing() : () -> ()": "@missing, which is not a function",
    "func.call @f(%n) : (index) -> ()": "the arguments of @f",
    "%0 = func.constant @f : () -> ()": "needs its result to be (index, i1",
    "return %x : f32 ^b:": "the results of @f to be (), not (f32)",
    "module { func.func @h() }": "is public, but has no body",
    "module { func.func private @h(f32 {plain}) }": "'plain' on an argument or a result",
    "module attributes {plain} {}": "cannot have the attribute 'plain'",
    "scf.yield ^b:": "cannot stand in func.func",
    "scf.for %i = %x to %x step %x : f32 {}": "integer or index bounds",
    "%0 = scf.for %i = %n to %n step %n iter_args(%a = %x) -> f32 {}": "to be (f32), not ()",
    "%u = builtin.unrealized_conversion_cast %k : i32 to ui32"
    " scf.for %i = %u to %u step %u : ui32 {}": "needs signless integers as its bounds",
    "%0 = scf.if %c -> f32 { scf.yield %x : f32 }": "has results, but no 'else'",
    "scf.if %c { cf.br ^b ^b: scf.yield }": "a region of one block, not 2",
    "scf.while : () -> () { scf.yield } do { scf.yield }": "end with scf.condition",
    "%0 = scf.execute_region -> f32 { scf.yield }": "what it yields to be (f32)",
    "scf.index_switch %n case 1 {} case 1 {} default {}": "two cases",
    "scf.forall (%i) in (2, 3) {}": "its block's arguments to be (index, index)",
    "scf.forall (%i) in (1) { scf.forall.in_parallel {"
    " tensor.parallel_insert_slice %r into %r[0] [4] [1] : !r into !r } }": "shared_outs",
    "%z = arith.constant 0 : index scf.parallel (%i) = (%n) to (%n) step (%z) {}": "positive steps",
    "%0 = tensor.empty(%n) : !t": "has 1 dynamic sizes, but needs 0",
    "%0 = tensor.cast %t : !t to tensor<5x?xf32>": "the same shape",
    "%0 = tensor.cast %r : !r to tensor<4xi32>": "the same element type",
    "%0 = tensor.extract %t[%n] : !t": "indexes %t, of rank 2, with 1 indices",
    "%0 = tensor.insert %k into %r[%n] : !r": "needs its scalar to be f32",
    "%0 = tensor.extract_slice %r[0] [3] [1] : !r to tensor<2xf32>": "not those of tensor<2xf32>",
    "%0 = tensor.extract_slice %r[1] [2] [3] : !r to tensor<2xf32>": "reaches index 4",
    "%0 = tensor.extract_slice %r[-1] [4] [1] : !r to !r": "negative offsets",
    "%0 = tensor.insert_slice %r into %t[0] [4] [1] : !r into !t": "has 1 offsets, but needs 2",
    "%0 = tensor.collapse_shape %t [[1, 0]] : !t into tensor<24xf32>": "once, in order",
    "%0 = tensor.collapse_shape %t [[0, 1]] : !t into tensor<25xf32>": "as [24]",
    "%0 = tensor.expand_shape %r [[0, 1]] output_shape [4] : !r into tensor<2x2xf32>": "1 output",
    "%s = tensor.from_elements %n : tensor<1xindex>"
    " %0 = tensor.reshape %t(%s) : (!t, tensor<1xindex>) -> !r": "as many elements",
    "%0 = tensor.pad %r low[1] high[0] { ^bb0(%i: index): tensor.yield %x : f32 }"
    " : !r to !r": "[5]",
    "%0 = tensor.concat dim(0) %r, %r : (!r, !r) -> !r": "the shape [8]",
    "%0 = tensor.concat dim(1) %r : (!r) -> !r": "does not fit rank 1",
    "%0 = tensor.from_elements %x : !r": "has 1 elements, but needs 4",
    "%0 = tensor.bitcast %r : !r to tensor<4xi8>": "equally wide",
    "%0 = bufferization.to_buffer %r : !r to memref<?xf32>": "the same shape",
    "bufferization.materialize_in_destination %t in %m : (!t, !m) -> ()": "'writable' wrong",
    "%0 = memref.alloc() : memref<2xf32, strided<[?]>>": "has 0 symbols, but needs 1",
    "%0 = memref.load %line[%n] {alignment = 3} : memref<4xf32>": "the alignment 3",
    "%0 = memref.cast %m : !m to memref<4x6xf32, strided<[7, 1]>>": "cannot turn the layout",
    "%0 = memref.cast %m : !m to memref<4x6xf32, 1>": "the same memory space",
    "%0 = memref.subview %m[1, 0] [1, 6] [1, 1] : !m to memref<6xf32>": "the wrong layout",
    "%0 = memref.collapse_shape %sparse [[0, 1]] : memref<4x6xf32, strided<[16, 2]>>"
    " into memref<24xf32, strided<[2]>>": "not contiguous",
    "%0 = memref.transpose %m (i, j) -> (j, i) : !m to memref<6x4xf32>": "the wrong layout",
    "%0 = memref.reinterpret_cast %m to offset: [1], sizes: [4], strides: [1]"
    " : !m to memref<4xf32>": "has the offset [1]",
    "%0 = memref.view %m[%n][] : !m to !m": "a memref of i8",
    "%0 = memref.get_global @g : !m": "needs its result to be memref<2xf32>",
    "%0 = memref.get_global @f : !m": "not a global",
    "%0 = memref.atomic_rmw addi %x, %m[%n, %n] : (f32, !m) -> f32": "works on signless integers",
    generic("#i"): "1 indexing maps for 2 operands",
    generic("#i, #ij"): "map 1 must take 1 dimensions",
    generic("#i, #i", '"window"'): "needs a list, each item one of parallel, reduction",
    generic("affine_map<(i) -> (i + 1)>, #i"): "from 1 to 4",
    generic("affine_map<(i) -> (0)>, affine_map<(i) -> (1)>"): "the size of loop d0",
    generic(
        "#i, #i", operands="ins(%line : memref<4xf32>) outs(%r : !r)"
    ): "mixes tensors and memrefs",
    generic("#i, #i", body=BODY.replace("%a : f32", "%k : i32")): "to be (f32), not (i32)",
    generic("#i, #i", body=BODY.replace("linalg", "%i = linalg.index 1 : index linalg")): "loop 1",
    "%0 = linalg.matmul ins(%t, %t : !t, !t) outs(%t : !t) -> !t": "dimension 0 of operand 1",
    "%0 = linalg.matmul ins(%t : !t) outs(%t : !t) -> !t": "has 1 inputs and 1 outputs",
    "%0 = linalg.fill ins(%k : i32) outs(%r : !r) -> !r": "needs its value to be f32",
    "%0 = linalg.div_unsigned ins(%r, %r : !r, !r) outs(%r : !r) -> !r": "cannot compute",
    "%0 = linalg.transpose ins(%t : !t) outs(%t : !t) permutation = [0, 0]": "does not fit rank 2",
    "%0 = linalg.reduce { arith.addf } ins(%t : !t) outs(%r : !r) dimensions = [0]": "shape [6]",
    "%0 = linalg.index 0 : index": "directly in the body",
    "%0 = linalg.pack %r inner_dims_pos = [0] inner_tiles = [3] into %t : !r -> !t": "not divide 4",
    transfer("{permutation_map = affine_map<(i, j) -> (i + j)>}"): "no projected permutation",
    transfer("{in_bounds = [true, true]}"): "entries in in_bounds",
    transfer(", %mask", ": !m, !w"): "its mask to be vector<2x4xi1>",
    "vector.transfer_write %v, %m[%n, %n] {permutation_map = affine_map<(i, j) -> (0)>}"
    " : !v, !m": "cannot broadcast",
    "%0 = vector.load %sparse[%n, %n] : memref<4x6xf32, strided<[16, 2]>>, !v": "last stride",
    "%0 = vector.broadcast %v : !v to vector<4x2xf32>": "cannot stretch",
    "%0 = vector.shape_cast %w : !w to !v": "as many elements",
    "%0 = vector.extract %w[2] : !v from !w": "outside vector<2x4xf32>",
    "%0 = vector.shuffle %v, %v [8] : !v, !v": "from 0 to 7",
    "%0 = vector.reduction <xor>, %v : !v into f32": "cannot combine",
    "%0 = vector.constant_mask [5] : vector<4xi1>": "do not fit",
    "%0 = vector.insert_strided_slice %v, %w {offsets = [0, 1], strides = [1]}"
    " : !v into !w": "leave",
    "%0 = vector.mask %mask { arith.addf %v, %v : !v } : vector<4xi1> -> !v": "cannot mask",
    "%0 = affine.apply #ij(%n, %n)": "just one result",
    "%0 = affine.apply #i()[%n]": "gives 0 dimensions and 1 symbols",
    "scf.for %i = %n to %n step %n {"
    " %0 = affine.load %line[%i] : memref<4xf32> }": "as a dimension",
    "affine.for %i = 0 to 4 { affine.for %j = 0 to %i {} }": "cannot use %i as a symbol",
    "%0:3 = affine.delinearize_index %n into (2) : index, index, index": "a basis of 1",
    LAUNCH + " private(%s : memref<1xf32, #gpu.address_space<global>>) { gpu.terminator }": "space",
    "gpu.launch_func @a::@b blocks in (%n, %n, %n) threads in (%n, %n, %n)": "container_module",
    '%0 = "gpu.wait"() : () -> !gpu.token': "async_token to be !gpu.async.token",
    '%0 = "gpu.memcpy"(%m, %m) : (!m, !m) -> !gpu.token': "async_token to be !gpu.async.token",
    "gpu.module @a { gpu.func @b() -> f32 kernel { %0 = arith.constant 0.0 : f32"
    " gpu.return %0 : f32 } }": "cannot have results",
    "%0 = nvgpu.device_async_copy %m[%n, %n], %m[%n, %n], 4 : !m to !m": "in shared memory",
    "%0 = tensor.dim %x, %n : f32": "needs a ranked tensor or an unranked tensor as its source",
    "%0 = tensor.concat dim(0) : () -> !r": "needs at least one input",
    "%0 = tensor.from_elements %x : tensor<?xf32>": "a result with no '?'",
    "%0 = tensor.reshape %t(%r) : (!t, !r) -> !t": "needs integers as its shape",
    "%0 = memref.realloc %m : !m to !m": "needs memrefs of one dimension",
    "memref.prefetch %line[%n], read, locality<4>, data : memref<4xf32>": "a locality from 0 to 3",
    "module { memref.global @s : memref<?xf32> }": "a memref type with no '?'",
    "scf.execute_region { ^b(%a: f32): scf.yield }": "first block has no arguments",
    "scf.parallel () = () to () step () {}": "at least one induction variable",
    "scf.forall (%i) in (2) { scf.forall.in_parallel { %0 = index.sizeof } }": "cannot stand in",
    "linalg.yield ^b:": "'linalg.yield' op cannot stand in func.func",
    "%0 = linalg.map { arith.negf } ins(%r : !r) outs(%t : !t)": "to have the shape of its output",
    "%0 = linalg.map { arith.neg } ins(%r : !r) outs(%r : !r)": "has no op 'arith.neg'",
    "%0 = linalg.contract indexing_maps = [#ij, #ij, #ij] ins(%t, %t : !t, !t)"
    " outs(%t : !t) -> !t": "needs a loop to sum over",
    '%0 = arith.constant "text" : i32': "cannot have a string as its value",
    'module { memref.global @s : memref<2xf32> = "text" }': "a string as its value",
    'module { memref.global "secret" @s : memref<2xf32> }': "needs a visibility",
    "%0 = memref.transpose %m (i, j, k) -> (j, i) : !m to memref<6x4xf32, strided<[1, 6]>>": (
        "has 3 dimensions in its map"
    ),
    "%0 = memref.transpose %m (i, j) -> (j, i) : !m to memref<?x4xf32, strided<[1, 6]>>": (
        "to have the shape [6, 4]"
    ),
    "%0 = tensor.empty() : tensor<1xui8> %1 = tensor.reshape %r(%0) : (!r, tensor<1xui8>) -> !r": (
        "needs signless integers as its shape"
    ),
    "%e = tensor.empty() : tensor<5xf32> "
    + generic(
        "affine_map<(i) -> (i + 0)>, #i", operands="ins(%e : tensor<5xf32>) outs(%r : !r)"
    ): "indexes dimension 0 of operand 1",
    "%0 = vector.extract %v[0] : vector<f32> from !v": "the part to be f32",
    "%0 = vector.broadcast %x : f32 to vector<1xf32>"
    " %1 = vector.insert %0, %v[0] : vector<1xf32> into !v": "the part to be f32",
    "%0 = vector.broadcast %x : f32 to vector<f32> %1 = vector.broadcast %c : i1 to vector<i1>"
    " vector.maskedstore %line[%n], %1, %0 : memref<4xf32>, vector<i1>, vector<f32>": "dimensions",
    "%0 = memref.alloca() : memref<2x!v>"
    " vector.maskedstore %0[%n], %mask, %v : memref<2x!v>, vector<4xi1>, !v": (
        "elements of its base"
    ),
    "%0 = memref.alloca() : memref<2x!v> %1 = vector.constant_mask [1] : vector<2xi1>"
    " vector.transfer_write %w, %0[%n], %1 : !w, memref<2x!v>": "cannot have a mask",
    "%0 = vector.type_cast %sparse : memref<4x6xf32, strided<[16, 2]>>"
    " to memref<vector<4x6xf32>>": "may have gaps",
    "%0 = vector.mask %mask, %x { vector.reduction <add>, %v : !v into f32 }"
    " : vector<4xi1> -> f32": "takes a passthru only",
    "%0 = vector.contract {indexing_maps = [#ij, affine_map<(i, j) -> (j)>,"
    ' affine_map<(i, j) -> ()>], iterator_types = ["parallel", "reduction"]}'
    " %w, %v, %x : !w, !v into f32": "as its accumulator",
    "vector.print %m : !m": "cannot print",
    'vector.print %k : i32 str "a"': "beside its string",
    "%0 = affine.for %i = 0 to 4 iter_args(%a = %n) -> index {"
    " %1 = affine.load %line[%a] : memref<4xf32> affine.yield %a : index }": "%a as a dimension",
    '"affine.parallel"() <{lowerBoundsGroups = dense<[1, 0]> : tensor<2xi32>, reductions = [],'
    " lowerBoundsMap = affine_map<() -> (0)>, upperBoundsMap = affine_map<() -> (3)>, steps = [1],"
    " upperBoundsGroups = dense<1> : tensor<1xi32>}> ({^b(%i: index): affine.yield}) : () -> ()": (
        "has 2 bounds"
    ),
    "%0, %1 = gpu.shuffle xor %n, %k, %k : index": "between lanes",
    "gpu.launch_func @a::@b blocks in (%x, %x, %x) threads in (%x, %x, %x) : f32": "of type f32",
    "gpu.module @a { gpu.func @b() kernel attributes {known_block_size = array<i32: 2>}"
    " { gpu.return } }": "known sizes",
    "%0 = gpu.wait async nvgpu.mbarrier.init %0[%n], %n : !gpu.async.token": "mbarrier.group",
}
ORDER = "{ ^bb0(%a: f32, %b: f32): tm_tensor.yield %c : i1 }"


def scatter(updates, indices):
    return (
        f"%u = tensor.empty() : {updates} %i = tensor.empty({'%n' * indices.count('?')})"
        f" : {indices}"
        " %0 = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(true)"
        f" ins(%u, %i : {updates}, {indices}) outs(%t : !t)"
        " { ^bb0(%a: f32, %b: f32): tm_tensor.yield %a : f32 } -> !t"
    )


def softmax(source, output):
    return (
        f"%a = arith.constant dense<0x0> : {source} %b = tensor.empty() : {output}"
        f" %0 = linalg.softmax dimension(0) ins(%a : {source}) outs(%b : {output}) -> {output}"
    )


ONLY_OURS = {
    "cf.switch %c : i1, [default: ^b, 7: ^b] ^b:": "7 is out of range for i1",
    "%0 = tensor.expand_shape %r [[0, 1]] output_shape [1, 4] : !r into tensor<2x2xf32>": (
        "has the output_shape [1, 4]"
    ),
    "%0 = bufferization.clone %line : memref<4xf32> to memref<8xf32>": "the same shape",
    "%0 = bufferization.clone %line : memref<4xf32> to memref<4xi8>": "the same element type",
    "%0 = arith.constant 1 : i128 cf.switch %0 : i128, [default: ^b, 1: ^b] ^b:": "cases of type",
    "%d = tensor.empty(%n) : tensor<?xf32> "
    + generic(
        "#i, affine_map<(i) -> (i + 4 mod (1 - 1))>",
        operands="ins(%d : tensor<?xf32>) outs(%r : !r)",
    ): "divides by zero in map 1",
    softmax("tensor<4xi32>", "tensor<4xi32>"): "works on floats, not on tensor<4xi32>",
    softmax("tensor<4xf16>", "!r"): "to have the same element type",
    softmax("!v", "!r"): "needs tensors or memrefs as its operands",
    scatter("tensor<2x7xf32>", "tensor<2x1xi32>"): "cannot put the rows",
    scatter("tensor<2x6xf32>", "tensor<2x1xui8>"): "needs signless integers as its indices",
    scatter("tensor<2x6xf32>", "tensor<2x1xi1>"): "truth values as its indices",
    scatter("tensor<2x6xf32>", "tensor<2x?xi32>"): "a known number of indices",
    "tm_tensor.attention ins(%t : !t)": "needs 3 or 4 inputs and 1 outputs",
    "%0 = tm_tensor.attention ins(%r, %r, %r : !r, !r, !r) outs(%r : !r) -> !r": "rank 2 or more",
    f"tm_tensor.sort dimension(0) outs(%v : !v) {ORDER}": "needs tensors or memrefs",
    f"%0:2 = tm_tensor.topk dimension(0) ins(%r : !r) outs(%r, %r : !r, !r) {ORDER} -> !r, !r": (
        "needs integers as its indices"
    ),
    "%i = tensor.empty() : tensor<4xi32> %0:2 = tm_tensor.topk dimension(0) ins(%r, %r : !r, !r)"
    f" outs(%r, %i : !r, tensor<4xi32>) {ORDER} -> !r, tensor<4xi32>": "the same element type",
    "tm_tensor.yield ^b:": "cannot stand in func.func",
    "%0 = vector.outerproduct %v, %r : !v, !r": "may be a scalar",
    "%0 = vector.mask %mask, %x { vector.yield %x : f32 } : vector<4xi1> -> f32": "differ only",
    "%i = vector.step : vector<4xindex> %0 = vector.scatter %line[%n][%i], %mask, %v"
    " : memref<4xf32>, vector<4xindex>, vector<4xi1>, !v -> !r": "its result to be memref",
    '"affine.delinearize_index"(%n) <{static_basis = array<i64>}> : (index) -> ()': (
        "needs a result"
    ),
}
"""Programs with no meaning that upstream's verifier lets through, or whose ops it lacks."""
ALL = CASES | ONLY_OURS
LINE = PREAMBLE.count("\n") + 2


def program(line):
    return PREAMBLE + function(ARGUMENTS, [line])


def test_the_frame_alone_is_valid():
    assert parse_text(program(generic("#i, #i")))
    assert parse_text(program(scatter("tensor<2x6xf32>", "tensor<2x1xi32>")))
    assert parse_text(program(softmax("!r", "!r")))


def test_a_result_that_comes_to_a_dimension_gives_its_loop_a_size():
    maps = "affine_map<(i) -> (i + 0)>, affine_map<(i) -> ((i * 2) floordiv 2)>"
    assert str(parse_text(program(generic(maps)))) == str(parse_text(program(generic("#i, #i"))))


@pytest.mark.parametrize("line", ALL, ids=ALL.values())
def test_the_error_has_its_place_and_cause(line):
    with pytest.raises(Error) as caught:
        parse_text(program(line), "bad.mlir")
    assert ALL[line] in caught.value.message
    assert str(caught.value).startswith(f"bad.mlir:{LINE}:")


@needs_mlir_opt
def test_upstream_refuses_them_too():
    outputs = mlir_opt(map(program, CASES))
    assert [line for line, output in zip(CASES, outputs, strict=True) if output] == []
