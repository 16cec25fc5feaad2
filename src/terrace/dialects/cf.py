"""Branches between blocks, and assertions."""

from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.fields import Operand, Operands, Prop, Successor, prop
from terrace.ir.types import IntegerType, Type

dialect = Dialect("cf")


@dialect.op("assert", effects=Effects.FAULT)
class Assert(Op):
    syntax = "{condition}, {msg} {attrs}"
    condition: Operand[IntegerType]
    msg: Prop[str] = prop(codecs.STRING)


@dialect.op("br", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Branch(Op):
    syntax = "{dest}{?({dest_operands} : {dest_operands.type})?} {attrs}"
    dest: Successor
    dest_operands: Operands[Type]


@dialect.op("cond_br", effects=Effects.PURE, traits=Trait.TERMINATOR)
class CondBranch(Op):
    syntax = (
        "{condition} {?weights({branch_weights})?},"
        " {true_dest}{?({true_operands} : {true_operands.type})?},"
        " {false_dest}{?({false_operands} : {false_operands.type})?} {attrs}"
    )
    condition: Operand[IntegerType]
    true_dest: Successor
    true_operands: Operands[Type]
    false_dest: Successor
    false_operands: Operands[Type]
    branch_weights: Prop[tuple[int, ...] | None] = prop(codecs.INT32S, default=None)
