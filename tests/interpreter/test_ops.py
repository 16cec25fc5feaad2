"""The less common ops, each as a few lines that print."""

import numpy as np
import pytest
from interpreted import lists, program, results, trap

import terrace

PRELUDE = """
memref.global "private" @grid : memref<3x4xi32>
  = dense<[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]>
func.func private @printMemrefI32(memref<*xi32>)
func.func private @printMemrefF32(memref<*xf32>)
func.func @twice(%x: index) -> index { %y = index.add %x, %x return %y : index }
"""
START = """
%m = memref.get_global @grid : memref<3x4xi32>
%v = arith.constant dense<[10, -20, 30, 40]> : vector<4xi32>
%w = arith.constant dense<[[1, 2, 3], [4, 5, 6]]> : vector<2x3xi32>
%on = arith.constant dense<[true, false, true, true]> : vector<4xi1>
%i7 = arith.constant 7 : i32
"""
V, W, M = "vector<4xi32>", "vector<2x3xi32>", "memref<3x4xi32>"
MASKED = f"{M}, vector<4xi1>, {V}"
ROWS = f"%r = vector.transfer_read %m[%c1, %c0], %i7 : {M}, vector<2x4xi32>"

# Each body defines %r, of the given type. The texts are what mlir-runner 22 prints.
CASES = {
    "load across rows": (f"%r = vector.load %m[%c0, %c2] : {M}, {V}", V, "( 2, 3, 4, 5 )"),
    "maskedload": (
        f"%r = vector.maskedload %m[%c1, %c0], %on, %v : {MASKED} into {V}",
        V,
        "( 4, -20, 6, 7 )",
    ),
    "expandload": (
        f"%r = vector.expandload %m[%c2, %c1], %on, %v : {MASKED} into {V}",
        V,
        "( 9, -20, 10, 11 )",
    ),
    "gather": (
        f"""%at = arith.constant dense<[5, 99, -1, 0]> : {V}
        %r = vector.gather %m[%c1, %c0][%at], %on, %v : {M}, {V}, vector<4xi1>, {V} into {V}""",
        V,
        "( 9, -20, 3, 4 )",
    ),
    "masked stores": (
        f"""vector.maskedstore %m[%c1, %c0], %on, %v : {MASKED}
        vector.compressstore %m[%c2, %c1], %on, %v : {MASKED}
        {ROWS}""",
        "vector<2x4xi32>",
        "( ( 10, 5, 30, 40 ), ( 8, 10, 30, 40 ) )",
    ),
    "scatter": (
        f"""%at = arith.constant dense<[7, 99, 1, 1]> : {V}
        vector.scatter %m[%c1, %c0][%at], %on, %v : {M}, {V}, vector<4xi1>, {V}
        {ROWS}""",
        "vector<2x4xi32>",
        "( ( 4, 40, 6, 7 ), ( 8, 9, 10, 10 ) )",
    ),
    "masked reduction": (
        f"""%r = vector.mask %on {{ vector.reduction <minsi>, %v : {V} into i32 }}
          : vector<4xi1> -> i32""",
        "i32",
        "10",
    ),
    "masked read": (
        f"""%r = vector.mask %on {{
          vector.transfer_read %m[%c1, %c0], %i7 {{in_bounds = [true]}} : {M}, {V}
        }} : vector<4xi1> -> {V}""",
        V,
        "( 4, 7, 6, 7 )",
    ),
    "multi_reduction": (
        f"""%acc = arith.constant dense<2> : vector<3xi32>
        %r = vector.multi_reduction <mul>, %w, %acc [0] : {W} to vector<3xi32>""",
        "vector<3xi32>",
        "( 8, 20, 36 )",
    ),
    "outerproduct": (
        f"""%x = vector.extract_strided_slice %v {{offsets = [2], sizes = [2], strides = [1]}}
          : {V} to vector<2xi32>
        %y = vector.extract %w[0] : vector<3xi32> from {W}
        %r = vector.outerproduct %x, %y, %w : vector<2xi32>, vector<3xi32>""",
        W,
        "( ( 31, 62, 93 ), ( 44, 85, 126 ) )",
    ),
    "insert_strided_slice": (
        f"""%x = arith.constant dense<[8, 9]> : vector<2xi32>
        %r = vector.insert_strided_slice %x, %w {{offsets = [1, 1], strides = [1]}}
          : vector<2xi32> into {W}""",
        W,
        "( ( 1, 2, 3 ), ( 4, 8, 9 ) )",
    ),
    "interleave": (
        f"""%e, %o = vector.deinterleave %v : {V} -> vector<2xi32>
        %r = vector.interleave %o, %e : vector<2xi32> -> {V}""",
        V,
        "( -20, 10, 40, 30 )",
    ),
    "bitcast to nibbles": (
        """%x = arith.constant dense<[33, -121]> : vector<2xi8>
        %r = vector.bitcast %x : vector<2xi8> to vector<4xi4>""",
        "vector<4xi4>",
        "( 1, 2, 7, -8 )",
    ),
    "bitcast to floats": (
        """%x = arith.constant dense<[0, 16256]> : vector<2xi16>
        %r = vector.bitcast %x : vector<2xi16> to vector<1xf32>""",
        "vector<1xf32>",
        "( 1 )",
    ),
    "type_cast": (
        f"""%t = vector.type_cast %m : {M} to memref<vector<3x4xi32>>
        %x = memref.load %t[] : memref<vector<3x4xi32>>
        %r = vector.extract %x[2] : {V} from vector<3x4xi32>""",
        V,
        "( 8, 9, 10, 11 )",
    ),
    "constant_mask": (
        "%r = vector.constant_mask [2] : vector<3xi1>",
        "vector<3xi1>",
        "( 1, 1, 0 )",
    ),
    "index is unsigned": ("%r = index.sub %c0, %c1", "index", "18446744073709551615"),
    "floats": (
        "%r = arith.constant dense<[1.0e-5, 1234567.0, -0.0, 0xFFC00000]> : vector<4xf32>",
        "vector<4xf32>",
        "( 1e-05, 1.23457e+06, -0, -nan )",
    ),
    "mulsi_extended": (
        """%x = arith.constant -3 : i64 %y = arith.constant 2 : i64
        %low, %r = arith.mulsi_extended %x, %y : i64""",
        "i64",
        "-1",
    ),
    "mului_extended": (f"%low, %r = arith.mului_extended %v, %v : {V}", V, "( 0, -40, 0, 0 )"),
    "addui_extended": (
        f"%sum, %r = arith.addui_extended %v, %v : {V}, vector<4xi1>",
        "vector<4xi1>",
        "( 0, 1, 0, 0 )",
    ),
    "call_indirect": (
        """%f = func.constant @twice : (index) -> index
        %r = func.call_indirect %f(%c3) : (index) -> index""",
        "index",
        "6",
    ),
    "switch": (
        """cf.switch %i7 : i32, [default: ^end(%c1 : index), 7: ^end(%c2 : index)]
        ^end(%r: index):""",
        "index",
        "2",
    ),
    "parallel": (
        """%r = scf.parallel (%i, %j) = (%c1, %c0) to (%c4, %c4) step (%c1, %c2) init (%c8)
          -> index {
          %p = arith.muli %i, %j : index
          scf.reduce(%p : index) {
          ^bb0(%a: index, %b: index): %s = arith.addi %a, %b : index scf.reduce.return %s : index
          }
        }""",
        "index",
        "20",
    ),
    "affine loops": (
        f"""%r = affine.parallel (%i) = (0) to (min(3, 9)) step (2) reduce ("addi") -> i32 {{
          %s = affine.for %j = affine_map<(i) -> (i)>(%i) to 4 iter_args(%t = %i7) -> i32 {{
            %x = affine.if affine_set<(j) : (j mod 2 == 0)>(%j) -> i32 {{
              %y = affine.load %m[%i, %j + 1] : {M}
              affine.yield %y : i32
            }} else {{ affine.yield %i7 : i32 }}
            %u = arith.addi %t, %x : i32
            affine.yield %u : i32
          }}
          affine.yield %s : i32
        }}""",
        "i32",
        "50",
    ),
    "linearize": (
        """%d:3 = affine.delinearize_index %c7 into (2, %c3) : index, index, index
        %r = affine.linearize_index [%d#0, %d#1, %d#2] by (9, 10, 10) : index""",
        "index",
        "101",
    ),
    "atomics": (
        f"""%old = memref.atomic_rmw maxs %i7, %m[%c0, %c2] : (i32, {M}) -> i32
        %new = memref.load %m[%c0, %c2] : {M}
        %r = vector.from_elements %old, %new : vector<2xi32>""",
        "vector<2xi32>",
        "( 2, 7 )",
    ),
    "generic atomic": (
        f"""%r = memref.generic_atomic_rmw %m[%c0, %c2] : {M} {{
          ^bb0(%x: i32): %y = arith.muli %x, %i7 : i32 memref.atomic_yield %y : i32
        }}""",
        "i32",
        "2",
    ),
    "metadata": (
        f"""%t = memref.transpose %m (i, j) -> (j, i) : {M} to memref<4x3xi32, strided<[1, 4]>>
        %b, %o, %n:2, %s:2 = memref.extract_strided_metadata %t
          : memref<4x3xi32, strided<[1, 4]>> -> memref<i32>, index, index, index, index, index
        %r = vector.from_elements %o, %n#0, %n#1, %s#0, %s#1 : vector<5xindex>""",
        "vector<5xindex>",
        "( 0, 4, 3, 1, 4 )",
    ),
}

MEMREF = program(
    "()",
    f"""{START}
    %e = memref.expand_shape %m [[0], [1, 2]] output_shape [3, 2, 2] : {M} into memref<3x2x2xi32>
    %s = memref.subview %e[1, 0, 0] [2, 2, 2] [1, 1, 1]
      : memref<3x2x2xi32> to memref<2x2x2xi32, strided<[4, 2, 1], offset: 4>>
    %u = memref.cast %s : memref<2x2x2xi32, strided<[4, 2, 1], offset: 4>> to memref<*xi32>
    call @printMemrefI32(%u) : (memref<*xi32>) -> ()
    %f = memref.alloca() : memref<f32>
    memref.store %one, %f[] : memref<f32>
    %g = memref.cast %f : memref<f32> to memref<*xf32>
    call @printMemrefF32(%g) : (memref<*xf32>) -> ()
    vector.print str "a"
    vector.print %i7 : i32 punctuation <comma>
    vector.print punctuation <close>
    return""",
    PRELUDE,
)


def printing(name):
    body, type, _ = CASES[name]
    return program("()", f"{START} {body}\nvector.print %r : {type}\nreturn", PRELUDE)


@pytest.mark.parametrize("name", CASES)
def test_prints_what_upstream_prints(name, capsys):
    results(printing(name))
    assert capsys.readouterr().out == CASES[name][2] + "\n"


def test_memrefs_and_punctuation_print_as_upstream(capsys):
    results(MEMREF)
    assert capsys.readouterr().out.split("\n") == [
        "Unranked Memref base@ = 0x0 rank = 3 offset = 4 sizes = [2, 2, 2] strides = [4, 2, 1]"
        " data = ",
        "[[[4,    5], ",
        "  [6,    7]], ",
        " [[8,    9], ",
        "  [10,    11]]]",
        "Unranked Memref base@ = 0x0 rank = 0 offset = 0 sizes = [] strides = [] data = ",
        "[1]",
        "a7,  )",
    ]


def test_printf(capsys):
    body = """%n = arith.constant -1 : i32
    gpu.printf "%d %x%% %5.2f %lu\\n", %n, %n, %one, %c8 : i32, i32, f32, index
    return"""
    results(program("()", body))
    assert capsys.readouterr().out == "-1 ffffffff%  1.00 8\n"


def computed(signature, body, *arguments):
    type = signature.rpartition("-> ")[2]
    return lists(program(signature, f"{body}\nreturn %r : {type}"), *arguments)[0]


@pytest.mark.parametrize(
    ("mode", "want"),
    {
        "downward": [2048, -2050, 65504],
        "upward": [2050, -2048, np.inf],
        "toward_zero": [2048, -2048, 65504],
        "to_nearest_away": [2050, -2050, np.inf],
        "to_nearest_even": [2048, -2048, np.inf],
    }.items(),
)
def test_rounding_modes(mode, want):
    body = f"%r = arith.truncf %x {mode} : vector<3xf32> to vector<3xf16>"
    assert computed("(%x: vector<3xf32>) -> vector<3xf16>", body, [2049, -2049, 1e6]) == want


def test_scan_of_a_vector():
    body = f"""%start = arith.constant dense<[10, 20]> : vector<2xi32>
    %r, %last = vector.scan <add>, %w, %start {{inclusive = false, reduction_dim = 1}}
      : {W}, vector<2xi32>"""
    assert computed(f"(%w: {W}) -> {W}", body, [[1, 2, 3], [4, 5, 6]]) == [
        [10, 11, 13],
        [20, 24, 29],
    ]


def test_pack_pads_and_unpack_drops_the_padding():
    tiling = "outer_dims_perm = [1, 0] inner_dims_pos = [1] inner_tiles = [2]"
    plain, packed = "tensor<2x3xf32>", "tensor<2x2x2xf32>"
    text = program(
        f"(%x: {plain}) -> ({packed}, {plain})",
        f"""%e = tensor.empty() : {packed}
        %p = linalg.pack %x padding_value(%zero : f32) {tiling} into %e : {plain} -> {packed}
        %f = tensor.empty() : {plain}
        %u = linalg.unpack %p {tiling} into %f : {packed} -> {plain}
        return %p, %u : {packed}, {plain}""",
    )
    x = [[1, 2, 3], [4, 5, 6]]
    assert lists(text, x) == [[[[1, 2], [4, 5]], [[3, 0], [6, 0]]], x]


def test_padding_that_depends_on_its_index():
    body = """%r = tensor.pad %x low[1] high[%c2] {
      ^bb0(%i: index):
        %j = arith.subi %i, %c1 : index
        %q = arith.divsi %c8, %j : index
        tensor.yield %q : index
    } : tensor<1xindex> to tensor<?xindex>"""
    assert computed("(%x: tensor<1xindex>) -> tensor<?xindex>", body, [50]) == [-8, 50, 8, 4]


def test_gather_then_scatter_of_columns():
    x, at = "tensor<2x3xi32>", "tensor<2x1xindex>"
    body = f"""%to = arith.constant dense<[[0], [1]]> : {at}
    %g = tensor.gather %x[%at] gather_dims([1]) : ({x}, {at}) -> tensor<2x2x1xi32>
    %r = tensor.scatter %g into %x[%to] scatter_dims([1]) unique
      : (tensor<2x2x1xi32>, {x}, {at}) -> {x}"""
    got = computed(f"(%x: {x}, %at: {at}) -> {x}", body, [[1, 2, 3], [4, 5, 6]], [[2], [0]])
    assert got == [[3, 1, 3], [6, 4, 6]]


def test_softmax_and_attention():
    t = "tensor<1x3x3xf32>"
    text = program(
        f"(%q: {t}, %k: {t}, %mask: tensor<1x3x3xi1>) -> ({t}, {t})",
        f"""%s = linalg.softmax dimension(1) ins(%q : {t}) outs(%q : {t}) -> {t}
        %a = tm_tensor.attention ins(%q, %k, %k, %mask : {t}, {t}, {t}, tensor<1x3x3xi1>)
          outs(%q : {t}) -> {t}
        return %s, %a : {t}, {t}""",
    )
    q, k = np.random.default_rng(0).standard_normal((2, 3, 3), np.float32)
    softmax, attention = results(text, q[None], k[None], np.tri(3, dtype=bool)[None])
    weights = np.tril(np.exp(q @ k.T / 3**0.5))
    np.testing.assert_allclose(softmax[0], np.exp(q) / np.exp(q).sum(0), rtol=1e-5)
    np.testing.assert_allclose(attention[0], weights / weights.sum(1)[:, None] @ k, rtol=1e-5)


@pytest.mark.parametrize("predicate", ["sle", "slt"])
def test_sort_is_stable(predicate):
    t = "tensor<4xi32>"
    body = f"""%keys, %r = tm_tensor.sort dimension(0) outs(%x, %y : {t}, {t}) {{
      ^bb0(%a: i32, %b: i32, %c: i32, %d: i32):
        %ok = arith.cmpi {predicate}, %a, %b : i32
        tm_tensor.yield %ok : i1
    }} -> {t}, {t}"""
    assert computed(f"(%x: {t}, %y: {t}) -> {t}", body, [5, 1, 5, 1], [0, 1, 2, 3]) == [1, 3, 0, 2]


def test_top_k_prefers_the_lower_index():
    t = "tensor<2xi32>"
    body = f"""%low = arith.constant dense<-99> : {t}
    %best, %r = tm_tensor.topk dimension(0) ins(%x : tensor<4xi32>) outs(%low, %low : {t}, {t}) {{
      ^bb0(%a: i32, %b: i32):
        %ok = arith.cmpi sgt, %a, %b : i32
        tm_tensor.yield %ok : i1
    }} -> {t}, {t}"""
    assert computed(f"(%x: tensor<4xi32>) -> {t}", body, [1, 5, 7, 5]) == [2, 1]


def test_torch_scatter_and_scan():
    t = "tensor<3xi32>"
    add = "{ ^bb0(%a: i32, %b: i32): %s = arith.addi %a, %b : i32 tm_tensor.yield %s : i32 }"
    body = f"""%at = arith.constant dense<[[2], [0], [2]]> : tensor<3x1xi32>
    %y = tm_tensor.scatter {{dimension_map = array<i64: 0>}} unique_indices(false)
      ins(%x, %at : {t}, tensor<3x1xi32>) outs(%x : {t}) {add} -> {t}
    %start = arith.constant dense<0> : tensor<i32>
    %r, %total = tm_tensor.scan dimension(0) inclusive(true)
      ins(%y : {t}) outs(%x, %start : {t}, tensor<i32>) {add} -> {t}, tensor<i32>"""
    assert computed(f"(%x: {t}) -> {t}", body, [1, 10, 100]) == [11, 21, 222]


@pytest.mark.parametrize(
    "body",
    [
        """%t = arith.constant dense<1.0> : tensor<f32>
        %r = tensor.expand_shape %t [] output_shape [%c2] : tensor<f32> into tensor<?xf32>""",
        """%v = arith.constant dense<1.0> : vector<[4]xf32>
        %r = vector.scalable.extract %v[4] : vector<4xf32> from vector<[4]xf32>""",
        """%v = arith.constant dense<1.0> : vector<[4]xf32> %p = vector.broadcast %one : f32
          to vector<4xf32>
        %r = vector.scalable.insert %p, %v[4] : vector<4xf32> into vector<[4]xf32>""",
        """%t = tensor.empty(%c3) : tensor<?xf32>
        %r = tensor.collapse_shape %t [] : tensor<?xf32> into tensor<f32>""",
        """%t = tensor.empty(%c3) : tensor<?xf32>
        %r = tensor.bitcast %t : tensor<?xf32> to tensor<4xi32>""",
        """%m = memref.alloc(%c3) : memref<?xf32>
        %r = bufferization.clone %m : memref<?xf32> to memref<4xf32>""",
        """%t = tensor.empty() : tensor<2xi8> %at = arith.constant dense<true> : tensor<1xi1>
        %r = tensor.gather %t[%at] gather_dims([0]) : (tensor<2xi8>, tensor<1xi1>) -> tensor<i8>""",
        f"{START} %r = vector.load %m[%c0, %c2] : {M}, {W}",
        f"{START} %r = vector.load %m[%c2, %c1] : {M}, {V}",
        f"{START} vector.maskedstore %m[%c2, %c1], %on, %v : {MASKED}",
    ],
)
def test_reaching_past_the_end_traps(body):
    message = trap(program("()", f"{body} // here\nreturn", PRELUDE))
    assert "out of bounds" in message or "sizes that disagree" in message


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_lanes_may_leave_a_view_but_not_its_allocation(target):
    view = "memref<2x2xi32, strided<[4, 1], offset: 4>>"
    text = program(
        "(%i: index, %j: index) -> i32",
        f"""{START} %s = memref.subview %m[1, 0] [2, 2] [1, 1] : {M} to {view}
        %x = vector.load %s[%i, %j] : {view}, {V}
        %r = vector.extract %x[3] : i32 from {V}
        return %r : i32""",
        PRELUDE,
    )
    compiled = terrace.compile(terrace.parse(text), target=target)
    assert (compiled(0, 1), compiled(1, 0)) == (8, 11)
    with pytest.raises(terrace.ExecutionError, match="out of bounds"):
        compiled(1, 1)
