"""`--lay-out` moves each group into a function, which only equal groups share."""

import numpy as np
import pytest
from filechecked import same_results, transformed
from tensor_programs import SUM, Program, generics

from terrace.dialects import func, tensor

ROW = "tensor<8xf32>"
DATA = np.arange(8, dtype=np.float32)


def branching(name, below, above):
    """Branches on each element. The block `^negated` uses a value that a later block defines."""
    return f"""%{name} = linalg.map ins(%x : {ROW}) outs(%e : {ROW}) (%v: f32, %old: f32) {{
      %r = scf.execute_region -> f32 {{
        %three = arith.constant 3.0 : f32
        %low = arith.cmpf olt, %v, %three : f32
        cf.cond_br %low, ^{below}, ^{above}
      ^keep:
        scf.yield %v : f32
      ^negated:
        scf.yield %minus : f32
      ^negate:
        %minus = arith.negf %v : f32
        cf.br ^negated
      }}
      linalg.yield %r : f32
    }}"""


@pytest.mark.parametrize(
    ("targets", "functions"), [(("keep", "negate"), 2), (("negate", "keep"), 3)]
)
def test_groups_that_differ_only_in_where_they_branch_share_no_function(targets, functions):
    text = f"""func.func @main(%x: {ROW}) -> ({ROW}, {ROW}) {{
      %e = tensor.empty() : {ROW}
      {branching("a", "keep", "negate")}
      {branching("b", *targets)}
      return %a, %b : {ROW}, {ROW}
    }}"""
    module = transformed(text, "simplify", "lay-out")
    assert len(module.find(func.Func)) == functions
    same_results(text, module, DATA)


def test_a_long_chain_of_slices_moves_in_with_its_reader():
    count = 1100
    slices = (
        f"%x{i + 1} = tensor.extract_slice %x{i}[%at] [8] [1] : {ROW} to {ROW}"
        for i in range(count)
    )
    text = f"""func.func @main(%x0: {ROW}, %at: index) -> {ROW} {{
      {" ".join(slices)}
      %r = arith.negf %x{count} : {ROW}
      return %r : {ROW}
    }}"""
    _, outlined = transformed(text, "decompose", "lay-out").find(func.Func)
    assert len(outlined.find(tensor.ExtractSlice)) == count


def test_what_is_left_of_a_split_reduction_joins_no_other_group():
    shapes = (2, 70000), (3000, 20), (3001, 20), (3002, 20), (3, 70000)
    p = Program()
    text = p.text(*(p.generic("m n -> m", SUM, p.argument(*shape)) for shape in shapes))
    module = transformed(text, "simplify", "fuse", "split-reductions", "lay-out")
    rows = [[op.results[0].type.shape[0] for op in generics(f)] for f in module.find(func.Func)]
    assert [each for each in rows if len(each) > 1] == [[3000] * 2, [3001] * 2, [3002] * 2]
