"""Structured ops against the plain loop nest that they mean."""

import tracemalloc

import numpy as np
import pytest
from interpreted import lists, program, results, trap

from terrace.errors import ExecutionError
from terrace.interpreter import evaluate
from terrace.ir.syntax import parse_text


def generic(dims, maps, iterators, ins, outs, body):
    maps = ", ".join(f"affine_map<({dims}) -> ({map})>" for map in maps)
    kinds = ", ".join('"parallel"' if kind == "p" else '"reduction"' for kind in iterators)
    result = f"-> {outs.partition(': ')[2]}" if "tensor" in outs else ""
    return f"""linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} // here
      {f"ins({ins})" if ins else ""} outs({outs}) {{ {body} }} {result}"""


def spelled(kind, shape):
    return f"{kind}<{''.join(f'{size}x' for size in shape)}f32>"


# The body neither commutes nor associates, so any change of order shows.
ORDERED = """^bb0(%a: f32, %b: f32, %o: f32):
  %p = arith.mulf %o, %b : f32
  %q = arith.subf %a, %p : f32
  linalg.yield %q : f32"""


@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize(
    ("sizes", "iterators", "second", "output"),
    [
        ((3, 4, 5), "ppr", "k, j", "i, j"),
        ((3, 4, 5), "rpr", "i * 2 + k", "j"),
        ((3, 4, 5), "rrr", "", ""),
        ((3, 4, 5), "ppp", "4 - k, i, i", "k, i, j"),
        ((3, 4, 5), "ppr", "k floordiv 2, (j + k) mod 3", "j, 0, i"),
        ((3, 4, 6), "ppp", "j ceildiv 2", "k floordiv 4, i * 4 + j, k mod 4"),
        ((3, 4, 6), "prp", "j", "k floordiv 4, i, k mod 4"),
        ((3, 4, 6), "ppp", "k", "i + j, k floordiv 2"),
        ((3, 4, 5), "prr", "k", "i, j + k"),
        ((3, 4, 5), "ppp", "k", "i, i"),
    ],
)
def test_any_maps_give_the_bits_of_the_nest(kind, sizes, iterators, second, output):
    def picked(map, point):
        python = (
            map.replace("floordiv", "//").replace("mod", "%").replace("ceildiv 2", "// -2 * -1")
        )
        return tuple(eval(f"[{python}]", dict(zip("ijk", point, strict=True))))

    maps, generator = ["i, j, k", second, output], np.random.default_rng(0)
    shapes = [np.max([picked(m, p) for p in np.ndindex(sizes)], axis=0) + 1 for m in maps]
    a, b, o = (np.asarray(generator.standard_normal(s.astype(int)), np.float32) for s in shapes)
    want = o.copy()
    for point in np.ndindex(sizes):
        at = picked(output, point)
        want[at] = a[point] - want[at] * b[picked(second, point)]
    x, y, z = (spelled(kind, array.shape) for array in (a, b, o))
    op = generic("i, j, k", maps, iterators, f"%x, %y : {x}, {y}", f"%z : {z}", ORDERED)
    body = f"%r = {op}\nreturn %r : {z}" if kind == "tensor" else f"{op}\nreturn %z : {z}"
    (got,) = results(program(f"(%x: {x}, %y: {y}, %z: {z}) -> {z}", body), a, b, o)
    assert got.tobytes() == want.tobytes()


def test_an_output_that_overlaps_an_input_sees_earlier_trips():
    head, tail = "memref<4xf32, strided<[1]>>", "memref<4xf32, strided<[1], offset: 1>>"
    add = "^bb0(%a: f32, %o: f32): %s = arith.addf %a, %o : f32 linalg.yield %s : f32"
    text = program(
        "(%m: memref<5xf32>)",
        f"""%head = memref.subview %m[0] [4] [1] : memref<5xf32> to {head}
        %tail = memref.subview %m[1] [4] [1] : memref<5xf32> to {tail}
        {generic("i", ["i", "i"], "p", f"%head : {head}", f"%tail : {tail}", add)}
        return""",
    )
    results(text, sums := np.ones(5, np.float32))
    assert sums.tolist() == [1, 2, 3, 4, 5]


def gather(load):
    body = f"""^bb0(%id: index, %o: f32):
      {load}
      linalg.yield %v : f32"""
    op = generic("i", ["i", "i"], "p", "%ids : tensor<3xindex>", "%e : tensor<3xf32>", body)
    return program(
        "(%table: tensor<4xf32>, %ids: tensor<3xindex>) -> tensor<3xf32>",
        f"%e = tensor.empty() : tensor<3xf32>\n%r = {op.replace('// here', '', 1)}\n"
        "return %r : tensor<3xf32>",
    )


def test_a_gather_checks_each_index():
    text = gather("%v = tensor.extract %table[%id] : tensor<4xf32> // here")
    assert lists(text, [5, 6, 7, 8], [3, 0, 3]) == [[8, 5, 8]]
    assert "index -1" in trap(text, [5, 6, 7, 8], [3, -1, 3])


def test_a_branch_guards_its_own_points_only():
    text = gather("""%ok = arith.cmpi ult, %id, %c4 : index
      %i = linalg.index 0 : index
      %v = scf.if %ok -> f32 {
        %j = arith.subi %id, %i : index
        %x = tensor.extract %table[%j] : tensor<4xf32>
        scf.yield %x : f32
      } else { scf.yield %one : f32 }""")
    assert lists(text, [5, 6, 7, 8], [3, 99, 3]) == [[8, 1, 6]]


def test_an_assertion_in_a_body():
    text = gather("""%ok = arith.cmpi ult, %id, %c4 : index
      cf.assert %ok, "past the table" // here
      %v = tensor.extract %table[%id] : tensor<4xf32>""")
    assert "past the table" in trap(text, [5, 6, 7, 8], [0, 4, 0])


MATMUL = """%r = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>) {}
  outs(%e : tensor<2x2xf32>) -> tensor<2x2xf32>"""


def test_sizes_that_disagree_trap():
    text = program(
        "(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>, %e: tensor<2x2xf32>) -> tensor<2x2xf32>",
        MATMUL.format("// here") + "\nreturn %r : tensor<2x2xf32>",
    )
    a, b, e = (np.ones(shape, np.float32) for shape in [(2, 3), (1, 2), (2, 2)])
    assert "loop d2 has 3 trips by operand 0, and 1 by operand 1" in trap(text, a, b, e)
    assert lists(text, a[:, :0], b[:0], e) == [e.tolist()]


def test_accumulating_into_an_empty_tensor_is_undefined():
    text = program(
        "(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<2x2xf32>",
        f"%e = tensor.empty() : tensor<2x2xf32>\n{MATMUL.format('')}\n"
        "return %r : tensor<2x2xf32> // here",
    )
    assert "'tensor.empty' left it undefined" in trap(text, *np.ones((2, 2, 2), np.float32))


def folded(body, type="tensor<512x1024xf32>"):
    op = generic("i, j", ["j, i", "i, j"], "pp", f"%w : {type}", "%o : tensor<1024x512xf32>", body)
    text = program(f"(%w: {type}, %o: tensor<1024x512xf32>)", f"%r = {op}\nreturn")
    return next(op for op in parse_text(text).walk() if op.name == "linalg.generic")


def test_evaluating_a_transpose_gives_a_view_and_takes_no_memory():
    op = folded("^bb0(%a: f32, %b: f32): linalg.yield %a : f32")
    weight = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024)
    tracemalloc.start()
    (result,) = evaluate(op, [weight, None])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(result, weight) and (result == weight.T).all()
    assert peak < weight.nbytes / 16


def test_evaluate_finds_constants_and_refuses_undefined_results():
    weight = np.zeros((512, 1024), np.float32)
    add = "^bb0(%a: f32, %b: f32): %s = arith.addf %a, {} : f32 linalg.yield %s : f32"
    assert (evaluate(folded(add.format("%one")), [weight, None])[0] == 1).all()
    with pytest.raises(ExecutionError, match="undefined"):
        evaluate(folded(add.format("%b")), [weight, None])
