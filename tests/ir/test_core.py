import itertools
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from terrace.dialects import arith, func
from terrace.errors import CompilerBugError
from terrace.ir import Block, Builder
from terrace.ir.affine import Binary, Const, Dim
from terrace.ir.rewrite import Rules, rewrite
from terrace.ir.symbols import SymbolTable, references
from terrace.ir.syntax import parse_text
from terrace.ir.types import F32, RankedTensorType
from terrace.ir.verifier import verify

ADDS = """func.func @f(%x: i32) -> i32 {
  %a = arith.addi %x, %x : i32
  %unused = arith.muli %a, %a : i32
  %b = arith.addi %a, %a : i32
  return %b : i32
}"""


def test_equal_types_are_one_object_even_after_pickling():
    type = RankedTensorType((2, 3), F32)
    assert type is RankedTensorType((6,), F32, None).with_shape([2, 3])
    assert type is pickle.loads(pickle.dumps(type))


EXPRESSIONS = st.recursive(
    st.builds(Dim, st.integers(0, 2)) | st.builds(Const, st.integers(-9, 9)),
    lambda inner: (
        st.builds(Binary, st.just("+"), inner, inner)
        | st.builds(
            Binary,
            st.sampled_from(["*", "mod", "floordiv", "ceildiv"]),
            inner,
            st.builds(Const, st.integers(1, 8)),
        )
    ),
)


@settings(derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS, st.tuples(*[st.integers(-40, 40)] * 3))
def test_an_affine_expression_keeps_its_value_in_normal_form(expr, point):
    assert expr.substitute([Dim(0), Dim(1), Dim(2)]).evaluate(point) == expr.evaluate(point)


def test_order_holds_after_many_insertions_at_one_place():
    b = Builder(Block())
    first, last = (arith.constant(b, n).owner for n in (0, 1))
    between = [arith.constant(Builder.before(last), n).owner for n in range(200)]
    ops = [first, *between, last]
    assert list(b.block) == ops
    assert all(x.is_before(y) and not y.is_before(x) for x, y in itertools.pairwise(ops))


def test_a_clone_follows_a_use_that_comes_before_its_definition():
    module = parse_text("""func.func @f() -> i32 {
      cf.br ^second
    ^third:
      return %x : i32
    ^second:
      %x = arith.constant 7 : i32
      cf.br ^third
    }""")
    twin = module.clone()
    verify(twin)
    assert twin.find(func.Return)[0].operands == [twin.find(arith.Constant)[0].result]


@pytest.mark.parametrize("frame", ["OPS", '"my.graph"() ({ OPS }) : () -> ()'])
def test_a_clone_of_a_graph_uses_nothing_of_the_original(frame):
    ops = "%sum = arith.addi %one, %one : i32 %one = arith.constant 1 : i32"
    twin = parse_text(frame.replace("OPS", ops), allow_unregistered=True).clone()
    assert twin.find(arith.AddI)[0].lhs is twin.find(arith.Constant)[0].result


def test_an_unknown_op_refers_to_the_symbols_among_its_properties():
    text = '"my.call"() <{callee = @f}> {others = [@g::@h]} : () -> ()'
    call = parse_text(text, allow_unregistered=True).body.entry.first
    assert set(references(call)) == {("f",), ("g", "h")}


def test_a_symbol_may_have_the_empty_name():
    module = parse_text('func.func @""() { call @""() : () -> () return }')
    assert SymbolTable(module).lookup("") is module.find(func.Func)[0]


def test_a_taken_symbol_gets_a_suffix():
    module = parse_text(ADDS)
    table = SymbolTable(module)
    names = [table.insert(table.get(func.Func, "f").clone()).sym_name for _ in range(2)]
    assert names == ["f_0", "f_1"]


def test_the_driver_rewrites_new_ops_and_deletes_dead_ones():
    rules, module = Rules(), parse_text(ADDS)
    rules.rule(arith.AddI)(lambda op, b: b.add(arith.SubI(op.lhs, op.rhs)).result)
    rules.rule(arith.SubI)(lambda op, b: op.lhs)
    assert rewrite(module, rules)
    assert [op.name for op in module.walk()] == ["builtin.module", "func.func", "func.return"]
    assert not rewrite(module, rules)


def test_rules_that_undo_each_other_are_a_bug_and_not_a_hang():
    rules = Rules()
    rules.rule(arith.AddI)(lambda op, b: b.add(arith.AddI(op.rhs, op.lhs)).result)
    with pytest.raises(CompilerBugError, match="for ever"):
        rewrite(parse_text(ADDS), rules)
