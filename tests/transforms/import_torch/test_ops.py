import numpy as np
import pytest
from arrays import as_tuple
from filechecked import same_results, transformed

import terrace
from terrace.dialects import tm_tensor
from terrace.interpreter import run


def results(text, *arguments):
    """What the imported program gives, which must be the same when compiled."""
    module = transformed(text, "convert-tm-tensor")
    assert not module.find(tm_tensor.Combining)
    found = run(module, "main", list(arguments))
    compiled = terrace.compile(terrace.parse(text))(*arguments)
    for x, y in zip(as_tuple(compiled), found, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
    return found


@pytest.mark.parametrize("inclusive", ["true", "false"])
@pytest.mark.parametrize("dim", [0, 1])
def test_scan(rng, dim, inclusive):
    text = f"""
    !all = tensor<?x?xi32>
    func.func @main(%x: !all, %start: tensor<?xi32>) -> (!all, tensor<?xi32>) {{
      %r:2 = tm_tensor.scan dimension({dim}) inclusive({inclusive}) ins(%x : !all)
          outs(%x, %start : !all, tensor<?xi32>) {{
      ^bb0(%total: i32, %next: i32):
        %0 = arith.subi %total, %next : i32
        tm_tensor.yield %0 : i32
      }} -> !all, tensor<?xi32>
      return %r#0, %r#1 : !all, tensor<?xi32>
    }}"""
    module = transformed(text, "convert-tm-tensor")
    for shape in (3, 5), (1, 1), (0, 2):
        x, start = (rng.integers(-9, 9, size, np.int32) for size in (shape, shape[1 - dim]))
        same_results(text, module, x, start)


SCATTER = """
func.func @main(%u: tensor<4x2xf32>, %i: tensor<4x1xi32>, %o: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %r = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
      ins(%u, %i : tensor<4x2xf32>, tensor<4x1xi32>) outs(%o : tensor<3x2xf32>) {
  ^bb0(%new: f32, %old: f32):
    %0 = arith.subf %old, %new : f32
    tm_tensor.yield %0 : f32
  } -> tensor<3x2xf32>
  return %r : tensor<3x2xf32>
}"""


def test_scatter_combines_repeated_rows_and_checks_them(rng):
    updates, output = rng.random((4, 2), np.float32), rng.random((3, 2), np.float32)
    rows = np.array([[2], [0], [2], [2]], np.int32)
    [found] = results(SCATTER, updates, rows, output)
    np.subtract.at(output, rows[:, 0], updates)
    np.testing.assert_array_equal(found, output)
    with pytest.raises(terrace.Error, match="out of bounds"):
        terrace.compile(terrace.parse(SCATTER))(updates, rows + 1, output)


@pytest.mark.parametrize(("dim", "predicate"), [(0, "ole"), (1, "olt")])
def test_sort_is_stable(rng, dim, predicate):
    text = f"""
    !keys = tensor<?x?xf32>
    !places = tensor<?x?xi64>
    func.func @main(%x: !keys, %i: !places) -> (!keys, !places) {{
      %r:2 = tm_tensor.sort dimension({dim}) outs(%x, %i : !keys, !places) {{
      ^bb0(%a: f32, %b: f32, %c: i64, %d: i64):
        %0 = arith.cmpf {predicate}, %a, %b : f32
        tm_tensor.yield %0 : i1
      }} -> !keys, !places
      return %r#0, %r#1 : !keys, !places
    }}"""
    for shape in (13, 8), (1, 2), (0, 3):
        x = rng.integers(0, 5, shape).astype(np.float32)
        keys, places = results(text, x, np.indices(shape)[dim])
        np.testing.assert_array_equal(keys, np.sort(x, dim))
        np.testing.assert_array_equal(places, np.argsort(x, dim, kind="stable"))


def test_top_k(rng):
    text = """
    !best = tensor<2x3xf32>
    !places = tensor<2x3xi32>
    func.func @main(%x: tensor<2x9xf32>) -> (!best, !places) {
      %low = arith.constant dense<-100.0> : !best
      %none = arith.constant dense<0> : !places
      %r:2 = tm_tensor.topk dimension(1) ins(%x : tensor<2x9xf32>)
          outs(%low, %none : !best, !places) {
      ^bb0(%a: f32, %b: f32):
        %0 = arith.cmpf ogt, %a, %b : f32
        tm_tensor.yield %0 : i1
      } -> !best, !places
      return %r#0, %r#1 : !best, !places
    }"""
    x = rng.integers(0, 6, (2, 9)).astype(np.float32)
    best, places = results(text, x)
    np.testing.assert_array_equal(places, np.argsort(-x, kind="stable")[:, :3])
    np.testing.assert_array_equal(best, -np.sort(-x)[:, :3])


@pytest.mark.parametrize("element", ["f32", "i1"])
def test_attention(rng, element):
    types = f"tensor<2x3x4xf32>, tensor<2x5x4xf32>, tensor<2x5x6xf32>, tensor<2x3x5x{element}>"
    parameters = ", ".join(f"%{n}: {t}" for n, t in zip("qkvm", types.split(", "), strict=True))
    text = f"""
    func.func @main({parameters}) -> tensor<2x3x6xf32> {{
      %e = tensor.empty() : tensor<2x3x6xf32>
      %r = tm_tensor.attention ins(%q, %k, %v, %m : {types}) outs(%e : tensor<2x3x6xf32>)
          -> tensor<2x3x6xf32>
      return %r : tensor<2x3x6xf32>
    }}"""
    q, k, v = (rng.random(shape, np.float32) for shape in [(2, 3, 4), (2, 5, 4), (2, 5, 6)])
    shown = np.broadcast_to(np.tri(3, 5, dtype=bool), (2, 3, 5))
    added = np.where(shown, 0, -np.inf).astype(np.float32)
    weights = np.exp(q @ k.swapaxes(1, 2) / 2 + added)
    [found] = results(text, q, k, v, shown if element == "i1" else added)
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ v, rtol=1e-5)


def test_buffers_are_updated_in_place_even_if_they_overlap():
    text = """
    func.func @main(%x: memref<?xi32>, %total: memref<i32>) {
      tm_tensor.sort dimension(0) outs(%x : memref<?xi32>) {
      ^bb0(%a: i32, %b: i32):
        %0 = arith.cmpi sle, %a, %b : i32
        tm_tensor.yield %0 : i1
      }
      tm_tensor.scan dimension(0) inclusive(true) ins(%x : memref<?xi32>)
          outs(%x, %total : memref<?xi32>, memref<i32>) {
      ^bb0(%a: i32, %b: i32):
        %0 = arith.addi %a, %b : i32
        tm_tensor.yield %0 : i32
      }
      return
    }"""
    x, total = np.array([3, 1, 4, 2], np.int32), np.zeros((), np.int32)
    same_results(text, transformed(text, "convert-tm-tensor"), x, total)
    terrace.compile(terrace.parse(text))(x, total)
    assert (x.tolist(), total) == ([1, 3, 6, 10], 10)


def test_half_attention_sums_in_f32_and_a_hidden_row_is_zero():
    q, kv, mask = "tensor<?x2xf16>", "tensor<?x2xf16>", "tensor<?x?xi1>"
    text = f"""
    func.func @main(%q: {q}, %kv: {kv}, %m: {mask}) -> {q} {{
      %r = tm_tensor.attention ins(%q, %kv, %kv, %m : {q}, {kv}, {kv}, {mask}) outs(%q : {q}) -> {q}
      return %r : {q}
    }}"""
    # Each score is 180,000, which f16 cannot hold.
    arguments = np.full((2, 2), 300, np.float16), np.full((4, 2), 300, np.float16)
    arguments += (np.array([[True] * 4, [False] * 4]),)
    assert results(text, *arguments)[0].tolist() == [[300, 300], [0, 0]]
    same_results(text, transformed(text, "convert-tm-tensor"), *arguments)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_scan_shares_rows_between_tasks(rng, dim):
    shape = 3, 5, 70
    x, totals = (
        f"tensor<{'x'.join(map(str, s))}xf32>" for s in (shape, np.delete(shape, dim).tolist())
    )
    text = f"""
    func.func @main(%x: {x}, %t: {totals}) -> ({x}, {totals}) {{
      %r:2 = tm_tensor.scan dimension({dim}) inclusive(true) ins(%x : {x})
          outs(%x, %t : {x}, {totals}) {{
      ^bb0(%a: f32, %b: f32):
        %0 = arith.addf %a, %b : f32
        tm_tensor.yield %0 : f32
      }} -> {x}, {totals}
      return %r#0, %r#1 : {x}, {totals}
    }}"""
    numbers = rng.standard_normal(shape, np.float32)
    sums, last = terrace.compile(terrace.parse(text))(numbers, numbers.sum(dim))
    np.testing.assert_array_equal(sums, numbers.cumsum(dim))
    np.testing.assert_array_equal(last, sums.take(-1, dim))


def test_sizes_that_disagree_are_an_error():
    program = terrace.compile(terrace.parse(SCATTER.replace("<4x", "<?x")))
    zeros = np.zeros((3, 2), np.float32)
    with pytest.raises(terrace.Error, match="scatter has sizes that disagree"):
        program(zeros, np.zeros((5, 1), np.int32), zeros)
