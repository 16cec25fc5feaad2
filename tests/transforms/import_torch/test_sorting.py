"""Each way to order a row against NumPy's stable sort, which also puts NaN last."""

import numpy as np
import pytest
from filechecked import same_results, transformed

import terrace
from terrace.dialects import scf, tensor

FLOATS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7, 1.5, -1.5, 3, -700]


def sorting(element, test, length, kept=None):
    """What torch-mlir makes of `x.sort(1)`, or with `kept` of `x.topk(kept)`."""
    keys, places = (f"tensor<2x{length}x{each}>" for each in (element, "i64"))
    types = [each.replace(f"x{length}x", f"x{kept or length}x") for each in (keys, places)]
    slices = [
        f"%s{i} = tensor.extract_slice %r#{i}[0, 0] [2, {kept}] [1, 1] : {whole} to {types[i]}"
        for i, whole in enumerate((keys, places))
    ]
    return f"""
    func.func @main(%x: {keys}) -> ({", ".join(types)}) {{
      %one = arith.constant 1 : index
      %n = tensor.dim %x, %one : {keys}
      %e = tensor.empty({"%n" if length == "?" else ""}) : {places}
      %i = linalg.generic {{indexing_maps = [affine_map<(m, n) -> (m, n)>],
          iterator_types = ["parallel", "parallel"]}} outs(%e : {places}) {{
      ^bb0(%out: i64):
        %0 = linalg.index 1 : index
        %1 = arith.index_cast %0 : index to i64
        linalg.yield %1 : i64
      }} -> {places}
      %r:2 = tm_tensor.sort dimension(1) outs(%x, %i : {keys}, {places}) {{
      ^bb0(%a: {element}, %b: {element}, %c: i64, %d: i64):
        {test} : {element}
        tm_tensor.yield %ok : i1
      }} -> {keys}, {places}
      {" ".join(slices) if kept else ""}
      return {"%s0, %s1" if kept else "%r#0, %r#1"} : {", ".join(types)}
    }}"""


def assert_sorted(results, x, by, descends=False, kept=None):
    ranks = np.unique(by, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if descends else ranks, kind="stable")[:, :kept]
    np.testing.assert_array_equal(results[1], order)
    assert results[0].tobytes() == np.take_along_axis(x, order, 1).tobytes()


@pytest.mark.parametrize(
    ("element", "dtype", "test", "descends"),
    [
        ("f32", np.float32, "ole, %a, %b", False),
        ("f64", np.float64, "olt, %b, %a", True),
        ("f16", np.float16, "oge, %a, %b", True),
    ],
)
def test_floats_in_short_and_long_rows(rng, element, dtype, test, descends):
    text = sorting(element, f"%ok = arith.cmpf {test}", "?")
    program = terrace.compile(terrace.parse(text))
    for length in 0, 1, 64, 65, 300:
        x = rng.choice(np.array(FLOATS, dtype), (2, length))
        assert_sorted(program(x), x, x, descends)
    same_results(text, transformed(text, "convert-tm-tensor"), x[:, :12])


@pytest.mark.parametrize(
    ("element", "dtype", "meant", "predicate"),
    [
        ("i64", np.int64, np.int64, "sle"),
        ("i16", np.int16, np.uint16, "ugt"),
        ("i1", bool, bool, "ule"),
    ],
)
def test_integers(rng, element, dtype, meant, predicate):
    text = sorting(element, f"%ok = arith.cmpi {predicate}, %a, %b", 100)
    x = np.stack([rng.integers(-(2**62), 2**62, 100), rng.integers(0, 3, 100)]).astype(dtype)
    assert_sorted(terrace.compile(terrace.parse(text))(x), x, x.view(meant), "g" in predicate)


def test_any_other_order_is_merged(rng):
    test = "%p = math.absi %a : i32 %q = math.absi %b : i32 %ok = arith.cmpi sle, %p, %q"
    program = terrace.compile(terrace.parse(sorting("i32", test, "?")))
    for length in 9, 131:
        x = rng.integers(-9, 9, (2, length), np.int32)
        assert_sorted(program(x), x, abs(x))


@pytest.mark.parametrize("length", [200, "?"])
def test_a_prefix_is_selected_without_sorting_the_rest(rng, length):
    text = sorting("f32", "%ok = arith.cmpf oge, %a, %b", length, kept=40)
    program = terrace.compile(terrace.parse(text))
    x = rng.choice(np.array(FLOATS, np.float32), (2, 200))
    assert_sorted(program(x), x, x, descends=True, kept=40)
    if length == "?":
        with pytest.raises(terrace.Error, match="out of bounds"):
            program(x[:, :39])
    else:
        [tasks] = transformed(text, "convert-tm-tensor").find(scf.Forall)
        assert {op.result.type.shape for op in tasks.find(tensor.Empty)} == {(40,)}


def test_top_k_of_given_indices_keeps_few_or_many(rng):
    text = """
    !values = tensor<?xf32>
    !labels = tensor<?xi32>
    func.func @main(%x: !values, %i: !labels, %v: !values, %j: !labels) -> (!values, !labels) {
      %r:2 = tm_tensor.topk dimension(0) ins(%x, %i : !values, !labels)
          outs(%v, %j : !values, !labels) {
      ^bb0(%a: f32, %b: f32):
        %0 = arith.cmpf olt, %a, %b : f32
        tm_tensor.yield %0 : i1
      } -> !values, !labels
      return %r#0, %r#1 : !values, !labels
    }"""
    program = terrace.compile(terrace.parse(text))
    x, labels = rng.integers(0, 9, 200).astype(np.float32), rng.permutation(200).astype(np.int32)
    for kept in 0, 7, 80:
        best, places = program(x[kept:], labels[kept:], x[:kept], labels[:kept])
        order = np.lexsort((labels, x))[:kept]
        assert (best.tolist(), places.tolist()) == (x[order].tolist(), labels[order].tolist())
