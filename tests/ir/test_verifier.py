"""The verifier's rules of structure, and dominance."""

import itertools
import random

import pytest

from terrace.dialects import arith, cf, func
from terrace.errors import InvalidIRError
from terrace.ir import Block, Region
from terrace.ir.dominance import Dominance, reverse_postorder, successors
from terrace.ir.syntax import parse_text
from terrace.ir.verifier import verify

DIAMOND = """func.func @f(%c: i1) -> i32 {
  cf.cond_br %c, ^left, ^right
^left:
  %x = arith.constant 1 : i32
  cf.br ^join
^right:
  RIGHT
^join:
  return %x : i32
}"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DIAMOND.replace("RIGHT", "cf.br ^join"), "does not dominate"),
        ("func.func @f() { %a = index.add %b, %b %b = index.sizeof return }", "does not dominate"),
        ("func.func @f() { %a = index.add %a, %a return }", "does not dominate"),
        ("func.func @f() { %a = index.sizeof }", "does not end with a terminator"),
        ("func.func @f() { return return }", "must be the last op"),
        ("func.func @f() { ^entry: cf.br ^entry }", "branches to the entry block"),
        ("func.func private @f() func.func private @f()", "defines @f a second time"),
        ('"builtin.module"() ({}) : () -> ()', "exactly one block"),
        ('%0 = "index.add"() : () -> index', "has 0 operands, but takes at least 2"),
        ('"index.sizeof"() : () -> ()', "has 0 results"),
        ('%0 = "index.sizeof"() ({}) : () -> index', "has 1 regions"),
        ('%0 = "tensor.empty"() : () -> f32', "needs a ranked tensor as its result, not f32"),
        (
            '%0 = "memref.alloc"() <{operandSegmentSizes = array<i32: 1, 0>}> : () -> memref<f32>',
            "do not split into",
        ),
    ],
)
def test_a_broken_structure_is_refused(text, cause):
    with pytest.raises(InvalidIRError, match=cause):
        parse_text(text)


def test_a_value_may_come_from_any_block_that_dominates():
    module = parse_text(DIAMOND.replace("RIGHT", "cf.br ^left"))
    (constant,), (end,) = module.find(arith.Constant), module.find(func.Return)
    assert Dominance().dominates(constant.result, end)
    assert not Dominance().dominates(constant.result, constant)
    assert not Dominance().dominates(constant.result, module.find(cf.CondBranch)[0])


def test_what_only_a_pass_could_break_is_found():
    text = "func.func @f() -> i32 { %x = arith.constant 1 : i32 return %x : i32 }"
    module = parse_text(text)
    constant = module.find(arith.Constant)[0]
    constant.move_before(constant.parent)
    with pytest.raises(InvalidIRError, match=r"defined outside the func\.func"):
        verify(module)
    constant.erase()
    with pytest.raises(InvalidIRError, match="has been erased"):
        verify(module)


def test_an_inner_op_is_checked_alone_but_against_the_symbols_round_it():
    module = parse_text(
        "func.func @f(%c: i1) { scf.if %c { func.call @f(%c) : (i1) -> () } return }"
    )
    (call,) = module.find(func.Call)
    verify(call.parent)
    call.callee = "g"
    with pytest.raises(InvalidIRError, match="@g, which is not a function"):
        verify(call.parent)


def reachable(region, without):
    found = [region.entry] if region.entry is not without else []
    for block in found:
        found += dict.fromkeys(b for b in successors(block) if b not in (*found, without))
    return found


@pytest.mark.parametrize("seed", range(30))
def test_a_block_dominates_those_that_cannot_be_reached_without_it(seed):
    choose, blocks = random.Random(seed), [Block() for _ in range(8)]
    region, dominance = Region(*blocks), Dominance()
    for block in blocks:
        block.insert(cf.Switch.create(successors=choose.sample(blocks[1:], choose.randint(1, 2))))
    assert set(reverse_postorder(region)) == set(reachable(region, None))
    for first, second in itertools.product(blocks, blocks):
        assert dominance.block_dominates(first, second) == (second not in reachable(region, first))


def test_a_long_chain_of_blocks_needs_no_recursion():
    blocks = "".join(f"cf.br ^b{i} ^b{i}: " for i in range(2000))
    assert len(parse_text(f"func.func @f() {{ {blocks} return }}").find(cf.Branch)) == 2000
