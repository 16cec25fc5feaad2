"""Groups on their way to threads: the results, and the kernels that they get."""

import numpy as np
import pytest
from arrays import FLOATS
from filechecked import same_results, transformed
from on_gpu import agree, lowered, ptx_of, whole

import terrace
from terrace import interpreter
from terrace.backends.cuda.simulator import Function
from terrace.ir.pipeline import Observer
from terrace.ir.types import dtype_of
from terrace.target import Tuning

DTYPES = FLOATS | {"i8": np.int8}


def tensor(shape, element):
    return f"tensor<{'x'.join(map(str, shape))}x{element}>"


def matmul(m, n, k, element, turned=(False, False)):
    """c + a b, squared. Each of `turned` stores an input the other way round."""
    wide, kind = ("i32", "i") if element == "i8" else ("f32", "f")
    a = tensor((k, m) if turned[0] else (m, k), element)
    b = tensor((n, k) if turned[1] else (k, n), element)
    c, maps = (
        tensor((m, n), wide),
        ("k, m" if turned[0] else "m, k", "n, k" if turned[1] else "k, n"),
    )
    return f"""
    func.func @main(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %p = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> ({maps[0]})>,
          affine_map<(m, n, k) -> ({maps[1]})>, affine_map<(m, n, k) -> (m, n)>]
          ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      %r = arith.mul{kind} %p, %p : {c}
      return %r : {c}
    }}"""


def operands(m, n, k, element, turned=(False, False)):
    a, b = whole(m, k, dtype=DTYPES[element]), whole(k, n, dtype=DTYPES[element], seed=1)
    c = whole(m, n, dtype=np.int32 if element == "i8" else np.float32)
    return [a.T.copy() if turned[0] else a, b.T.copy() if turned[1] else b, c]


@pytest.mark.parametrize(
    ("sizes", "element", "turned", "instruction"),
    [
        ((40, 24, 72), "f16", (False, False), "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        ((40, 24, 72), "bf16", (True, True), "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        ((17, 9, 35), "f16", (False, True), "ldmatrix"),
        ((36, 12, 20), "f32", (False, True), "fma.rn.f32"),
        ((9, 11, 18), "i8", (True, False), "mul.lo.s32"),
    ],
)
def test_a_contraction_and_its_epilogue_are_one_kernel(sizes, element, turned, instruction):
    kernels = agree(matmul(*sizes, element, turned), operands(*sizes, element, turned))
    assert any(instruction in ptx for ptx in kernels)
    assert len(kernels) <= 2  # The other copies the argument that is accumulated into.


def test_tf32_is_used_only_on_request():
    text = matmul(16, 16, 24, "f32")
    assert any("tf32" in ptx for ptx in agree(text, operands(16, 16, 24, "f32"), tf32=True))
    assert not any("tf32" in ptx for ptx in ptx_of(lowered(text)))


def test_dynamic_sizes_get_wide_copies_where_the_rows_allow():
    calls = (operands(*sizes, "f16") for sizes in [(5, 16, 40), (5, 16, 7), (3, 8, 0), (0, 8, 8)])
    kernels = agree(matmul("?", "?", "?", "f16"), *calls, tuning=Tuning((32, 32, 32)))
    assert sorted("cp.async.cg" in ptx for ptx in kernels if "mma" in ptx) == [False, True]


@pytest.mark.parametrize("turned", [(False, False), (True, True)])
def test_the_main_loop_has_no_bank_conflicts(turned, monkeypatch):
    found, launch = [], Function.launch
    monkeypatch.setattr(
        Function, "launch", lambda *a: found.extend(launch(*a, count_conflicts=True))
    )
    sizes, tuning = (128, 128, 160), Tuning((128, 128, 32), (2, 2), 4)
    agree(matmul(*sizes, "f16", turned), operands(*sizes, "f16", turned), tuning=tuning)
    assert sum(each.requests for each in found) > 500
    assert [each for each in found if each.conflicts] == []


def test_a_tile_that_cannot_be_built_is_refused():
    with pytest.raises(terrace.Error, match="cannot be tiled"):
        lowered(matmul(64, 64, 64, "f16"), Tuning((64, 48, 32)))


def test_a_strided_convolution_is_an_implicit_matmul():
    x, w, y = "tensor<2x4x9x9xf16>", "tensor<10x4x2x3xf16>", "tensor<2x10x4x4xf32>"
    text = f"""
    func.func @main(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %r = linalg.conv_2d_nchw_fchw {{strides = dense<2> : tensor<2xi64>}}
          ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}"""
    given = whole(2, 4, 9, 9, dtype=np.float16), whole(10, 4, 2, 3, dtype=np.float16)
    assert any("mma.sync" in ptx for ptx in agree(text, [*given, whole(2, 10, 4, 4)]))


def softmax(rows, length, dimension=1):
    type = tensor((rows, length), "f32")
    return f"""
    func.func @main(%x: {type}) -> {type} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %rows = tensor.dim %x, %c0 : {type}
      %length = tensor.dim %x, %c1 : {type}
      %e = tensor.empty({"%rows, %length" * (rows == "?")}) : {type}
      %r = linalg.softmax dimension({dimension}) ins(%x : {type}) outs(%e : {type}) -> {type}
      return %r : {type}
    }}"""


def close(got, want):
    np.testing.assert_allclose(got, want, 1e-4)  # The interpreter's serial sums are the looser.


@pytest.mark.parametrize(("rows", "length"), [(5, 3), (3, 77), (2, 1028), (1, 16400)])
def test_a_row_group_is_one_kernel(rows, length):
    (ptx,) = agree(softmax(rows, length), [whole(rows, length)], same=close)
    assert "shfl.sync.bfly" in ptx
    assert ("ld.global.v4" in ptx) == (length % 4 == 0)


def test_a_row_that_fits_in_registers_is_read_and_written_once():
    (ptx,) = ptx_of(lowered(softmax(64, 128)))
    assert (ptx.count("ld.global"), ptx.count("st.global")) == (1, 1)


def test_rows_of_dynamic_length_and_columns():
    agree(softmax("?", "?"), [whole(3, 16)], [whole(2, 131)], [whole(0, 4)], same=close)
    agree(softmax(6, 40, 0), [whole(6, 40)], same=close)


SUM = """
func.func @main(%x: tensor<{0}x{1}xf32>, %s: tensor<{2}xf32>) -> tensor<{2}xf32> {{
  %r = linalg.reduce {{ arith.addf }} ins(%x : tensor<{0}x{1}xf32>) outs(%s : tensor<{2}xf32>)
      dimensions = [{3}]
  return %r : tensor<{2}xf32>
}}"""


def test_strict_sums_keep_their_order():
    x = np.random.default_rng(0).standard_normal((3, 200), np.float32)
    kernels = agree(SUM.format(3, 200, 3, 1), [x, whole(3)], strict=True)
    assert not any("shfl" in ptx for ptx in kernels)


def test_a_long_column_sum_runs_in_parts():
    assert len(agree(SUM.format(515, 8, 8, 0), [whole(515, 8), whole(8)])) > 2


def test_an_index_that_fails_in_a_team_is_an_error():
    text = """
    func.func @main(%t: tensor<8xf32>, %i: tensor<2x300xindex>, %s: tensor<2xf32>)
        -> tensor<2xf32> {
      %r = linalg.generic {iterator_types = ["parallel", "reduction"],
          indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>]}
          ins(%i : tensor<2x300xindex>) outs(%s : tensor<2xf32>) {
      ^bb0(%at: index, %sum: f32):
        %x = tensor.extract %t[%at] : tensor<8xf32>
        %next = arith.addf %sum, %x : f32
        linalg.yield %next : f32
      } -> tensor<2xf32>
      return %r : tensor<2xf32>
    }"""
    indices = whole(2, 300, dtype=np.int64) + 3
    assert any("shfl" in ptx for ptx in agree(text, [whole(8), indices, whole(2)]))
    indices[1, 0] = 8
    with pytest.raises(terrace.Error, match=r"test\.mlir:8"):
        lowered(text).link()(whole(8), indices, whole(2))


def test_a_window_does_not_give_its_loop_a_size():
    text = """
    func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
      %r = linalg.generic {iterator_types = ["parallel"],
          indexing_maps = [affine_map<(i) -> (i + 1)>, affine_map<(i) -> (i)>]}
          ins(%x : tensor<?xf32>) outs(%y : tensor<?xf32>) {
      ^bb0(%a: f32, %b: f32):
        linalg.yield %a : f32
      } -> tensor<?xf32>
      return %r : tensor<?xf32>
    }"""
    agree(text, [whole(24), whole(23)], [whole(24), whole(16)])


def test_a_transpose():
    text = """
    func.func @main(%x: tensor<32x24xf32>) -> tensor<24x32xf32> {
      %e = tensor.empty() : tensor<24x32xf32>
      %r = linalg.transpose ins(%x : tensor<32x24xf32>) outs(%e : tensor<24x32xf32>)
          permutation = [1, 0]
      return %r : tensor<24x32xf32>
    }"""
    (ptx,) = agree(text, [np.arange(768, dtype=np.float32).reshape(32, 24)])
    assert "st.global.v4" in ptx


def shifted_copy(source, target):
    view = "memref<16xf32, strided<[1], offset: {}>>".format
    return f"""
    func.func @main(%m: memref<40xf32>, %n: memref<40xf32>) {{
      %from = memref.subview %m[1] [16] [1] : memref<40xf32> to {view(1)}
      %to = memref.subview {source}[{target}] [16] [1] : memref<40xf32> to {view(target)}
      linalg.copy ins(%from : {view(1)}) outs(%to : {view(target)})
      return
    }}"""


def test_only_aligned_views_get_wide_accesses():
    (ptx,) = agree(shifted_copy("%n", 4), [whole(40), whole(40, seed=1)])
    assert "st.global.v4" in ptx and "ld.global.v" not in ptx


def test_an_op_whose_buffers_overlap_runs_in_order():
    (ptx,) = agree(shifted_copy("%m", 0), [whole(40), whole(40, seed=1)])
    assert ".maxntid 1, 1, 1" in ptx


def test_a_users_parallel_loop_and_a_serial_loop_with_a_result():
    text = """
    func.func @main(%m: memref<?x3xindex>, %n: index) -> index {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.forall (%i, %j) = (1, 0) to (%n, 3) step (2, 1) {
        %v = arith.muli %i, %j : index
        memref.store %v, %m[%i, %j] : memref<?x3xindex>
      }
      %sum = scf.for %i = %c0 to %n step %c1 iter_args(%s = %c0) -> index {
        %v = memref.load %m[%i, %c1] : memref<?x3xindex>
        %next = arith.addi %s, %v : index
        scf.yield %next : index
      }
      return %sum : index
    }"""
    assert len(agree(text, *([np.ones((99, 3), np.int64), n] for n in (0, 99)))) == 2


@pytest.mark.parametrize(
    ("text", "arguments"),
    [(matmul(8, 8, 8, "f16"), operands(8, 8, 8, "f16")), (softmax(4, 20), [whole(4, 20)])],
)
def test_the_launches_run_in_the_interpreter_too(text, arguments):
    found = []

    class Runner(Observer):
        def after(self, step, module, seconds):
            if step.name == "map-to-threads":
                found.extend(interpreter.run(module, "main", [x.copy() for x in arguments]))

    lowered(text, observers=[Runner()])
    close(found[0], interpreter.run(terrace.parse(text), "main", arguments)[0])


def test_a_team_reads_a_rows_old_value_before_one_thread_replaces_it():
    text = """
    #all = affine_map<(i, j) -> (i, j)>
    #row = affine_map<(i, j) -> (i)>
    #each = affine_map<(i) -> (i)>
    !x = tensor<3x2048xf32>
    !r = tensor<3xf32>
    func.func @main(%x: !x, %old: !r) -> (!x, !r) {
      %zero = arith.constant dense<0.0> : !r
      %sum = linalg.reduce { arith.addf } ins(%x : !x) outs(%zero : !r) dimensions = [1]
      %new = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]}
          ins(%sum : !r) outs(%old : !r) {
      ^bb0(%s: f32, %o: f32):
        %t = arith.subf %s, %o : f32
        linalg.yield %t : f32
      } -> !r
      %empty = tensor.empty() : !x
      %y = linalg.generic
          {indexing_maps = [#all, #row, #all], iterator_types = ["parallel", "parallel"]}
          ins(%x, %new : !x, !r) outs(%empty : !x) {
      ^bb0(%a: f32, %n: f32, %o: f32):
        %t = arith.mulf %a, %n : f32
        linalg.yield %t : f32
      } -> !x
      return %y, %new : !x, !r
    }"""
    compilation, x, old = lowered(text, donate=(1,)), whole(3, 2048), whole(3)
    (ptx,) = ptx_of(compilation)
    assert "bar" in ptx[ptx.rindex("ld.global") : ptx.rindex("st.global")]
    y, new = compilation.link()(x, old.copy())
    np.testing.assert_array_equal(new, x.sum(1) - old)
    np.testing.assert_array_equal(y, x * new[:, None])


def test_a_team_reads_a_donated_input_before_one_thread_reuses_it():
    text = """
    !x = tensor<3x2048xf32>
    !w = tensor<2048xf32>
    !r = tensor<3xf32>
    func.func @main(%x: !x, %w: !w, %bias: !r) -> !r {
      %zero = arith.constant dense<0.0> : !r
      %sum = linalg.matvec ins(%x, %w : !x, !w) outs(%zero : !r) -> !r
      %empty = tensor.empty() : !r
      %r = linalg.add ins(%sum, %bias : !r, !r) outs(%empty : !r) -> !r
      return %r : !r
    }"""
    x, w, bias = whole(3, 2048), whole(2048), whole(3)
    result = lowered(text, donate=(2,)).link()(x, w, bias.copy())
    np.testing.assert_array_equal(result, x @ w + bias)


@pytest.mark.parametrize("size", ["24", "?"])
def test_unsigned_arguments_and_results_are_converted_by_many_threads(size):
    unsigned, plain = tensor([size], "ui8"), tensor([size], "i8")
    text = f"""
    func.func @main(%a: {unsigned}) -> {unsigned} {{
      %x = tensor.bitcast %a : {unsigned} to {plain}
      %y = arith.addi %x, %x : {plain}
      %r = tensor.bitcast %y : {plain} to {unsigned}
      return %r : {unsigned}
    }}"""
    kernels = agree(text, [np.arange(24, dtype=np.uint8) * 11])
    assert all("%tid.x" in each for each in kernels)
    main = lowered(text).module
    assert not [op for op in main.walk() if op.name in ("memref.load", "memref.store")]


def serial_remarks(text):
    return [each.message for each in lowered(text).context.remarks if each.kind == "serial"]


@pytest.mark.parametrize("element", ["i4", "i12", "i33"])
def test_integers_of_odd_widths_get_a_thread_for_each_result(element):
    a, b, c = (tensor(shape, element) for shape in ([9, 16], [16, 8], [9, 8]))
    text = f"""
    func.func @main(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %product = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      %r = arith.maxsi %product, %c : {c}
      return %r : {c}
    }}"""
    agree(text, random_small(text))
    assert serial_remarks(text) == []


def random_small(text):
    inputs, rng = terrace.parse(text).body.entry.last.function_type.inputs, np.random.default_rng(0)
    return [rng.integers(-8, 8, type.shape).astype(dtype_of(type.element)) for type in inputs]


def test_a_body_that_no_kernel_can_hold_runs_on_the_host_and_says_so():
    text = """
    func.func @main(%x: tensor<2x4xf32>) -> tensor<2x4xf32> {
      %r = linalg.generic {iterator_types = ["parallel", "parallel"],
          indexing_maps = [affine_map<(i, j) -> (i, j)>]} outs(%x : tensor<2x4xf32>) {
      ^bb0(%a: f32):
        %whole = vector.broadcast %a : f32 to vector<1xf32>
        %halves = vector.bitcast %whole : vector<1xf32> to vector<2xi16>
        %upper = vector.extract %halves[1] : i16 from vector<2xi16>
        %b = arith.sitofp %upper : i16 to f32
        linalg.yield %b : f32
      } -> tensor<2x4xf32>
      return %r : tensor<2x4xf32>
    }"""
    assert (lowered(text).link()(np.ones((2, 4), np.float32)) == 0x3F80).all()
    assert serial_remarks(text) == [
        "this loop runs on the host, because only the host can run this 'vector.bitcast'"
    ]


def test_a_loop_that_only_starts_kernels_needs_no_remark():
    text = """
    func.func @main(%x: memref<8xf32>, %n: index) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %i = %c0 to %n step %c1 {
        linalg.add ins(%x, %x : memref<8xf32>, memref<8xf32>) outs(%x : memref<8xf32>)
      }
      return
    }"""
    assert serial_remarks(text) == []


@pytest.mark.parametrize("kind", ["constant", ""])
def test_a_global_that_a_loop_names_is_an_argument_of_its_kernel(kind):
    text = f"""
    memref.global "private" {kind} @ones : memref<9000xf32> = dense<1.0>
    func.func @main(%x: memref<8xf32>) {{
      scf.forall (%i) in (8) {{
        %ones = memref.get_global @ones : memref<9000xf32>
        %v = memref.load %ones[%i] : memref<9000xf32>
        memref.store %v, %x[%i] : memref<8xf32>
      }}
      return
    }}"""
    (ptx,) = agree(text, [whole(8)])
    assert len(ptx) < 9000


def test_ops_of_one_group_whose_sizes_may_differ_get_a_kernel_each():
    negations = "".join(
        f"""linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>],
            iterator_types = ["parallel"]}} outs({name} : memref<?xf32>)
            attrs = {{terrace.group = 0}} {{
        ^bb0(%a: f32):
          %b = arith.negf %a : f32
          linalg.yield %b : f32
        }}
        """
        for name in ("%x", "%y")
    )
    text = f"func.func @main(%x: memref<?xf32>, %y: memref<?xf32>) {{ {negations} return }}"
    same_results(text, transformed(text, "map-to-threads"), whole(3), whole(7))
