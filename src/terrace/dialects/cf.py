"""Branches between blocks, and assertions."""

from collections.abc import Sequence

from terrace.dialects import checks
from terrace.ir import AnyValue, Block, Dialect, Effects, Op, Trait, codecs
from terrace.ir.attributes import DenseElements
from terrace.ir.fields import Operand, Operands, Prop, Successor, Successors, prop
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.literals import LiteralError, dense_from_list, is_native
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import IntegerType, Type, VectorType

dialect = Dialect("cf")


@dialect.op("assert", effects=Effects.FAULT)
class Assert(Op):
    syntax = "{condition}, {msg} {attrs}"
    condition: Operand[IntegerType]
    msg: Prop[str] = prop(codecs.STRING)

    def verify(self) -> None:
        checks.condition(self, self.condition)


@dialect.op("br", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Branch(Op):
    syntax = "{dest}{?({dest_operands} : {dest_operands.type})?} {attrs}"
    dest: Successor
    dest_operands: Operands[Type]

    def verify(self) -> None:
        checks.branch(self, self.dest, self.dest_operands)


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

    def verify(self) -> None:
        checks.condition(self, self.condition)
        checks.branch(self, self.true_dest, self.true_operands)
        checks.branch(self, self.false_dest, self.false_operands)


@directive("switch_cases")
class SwitchCases(Element):
    """`[default: ^a, 1: ^b(%x : f32)]`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        def target() -> tuple[Block, list[AnyValue]]:
            p.expect(":")
            block, values = p.successor(), list[AnyValue]()
            if p.accept("("):
                values = p.operands()
                p.expect(":")
                at = p.start
                p.check_types(values, p.separated(p.type), at)
                p.expect(")")
            return block, values

        p.expect("[")
        p.expect("default")
        block, draft.operands["default_operands"] = target()
        draft.successors["default_dest"] = [block]
        at, numbers, targets = p.start, list[str](), list[tuple[Block, list[AnyValue]]]()
        while p.accept(","):
            numbers.append(p.number())
            targets.append(target())
        p.expect("]")
        draft.successors["case_dests"] = [block for block, _ in targets]
        draft.operands["case_operands"] = [value for _, values in targets for value in values]
        draft.properties["case_operand_segments"] = tuple(len(values) for _, values in targets)
        if numbers:
            type = VectorType((len(numbers),), draft.type_of("flag"))
            if not is_native(type.element):
                fix = "use an integer of 1 to 64 bits"
                raise draft.error(f"cannot have cases of type {type.element}", fix)
            try:
                draft.properties["case_values"] = dense_from_list(f"[{','.join(numbers)}]", type)
            except LiteralError as error:
                raise p.error(error.message, at, error.fix) from None

    def text(self, p: Printer, op: "Switch") -> str:
        lines = (
            f"\n{p.indent}  {label}: {p.label(block)}"
            + (f"({p.values(values)} : {p.types_of(values)})" if values else "")
            for label, block, values in [
                ("default", op.default_dest, op.default_operands),
                *op.cases,
            ]
        )
        return f"[{','.join(lines)}\n{p.indent}]"


@dialect.op("switch", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Switch(Op):
    syntax = "{flag} : {flag.type}, {switch_cases(case_values, case_operand_segments)} {attrs}"
    flag: Operand[IntegerType]
    default_dest: Successor
    default_operands: Operands[Type]
    case_dests: Successors
    case_operands: Operands[Type]
    case_operand_segments: Prop[tuple[int, ...]] = prop(codecs.INT32S)
    case_values: Prop[DenseElements | None] = prop(codecs.DENSE, default=None)

    @property
    def cases(self) -> list[tuple[int, Block, Sequence[AnyValue]]]:
        """Each value of `flag` that has a block of its own, with what is passed to that block."""
        numbers = map(int, self.case_values.array().flat) if self.case_values else ()
        values = iter(self.case_operands)
        passed = ([next(values) for _ in range(count)] for count in self.case_operand_segments)
        return list(zip(numbers, self.case_dests, passed, strict=True))

    def verify(self) -> None:
        blocks, counts, given = len(self.case_dests), self.case_operand_segments, self.case_values
        checks.count(self, "case values", given.type.size if given else 0, blocks, "block")
        checks.count(self, "operand counts", len(counts), blocks, "block")
        checks.count(self, "case operands", len(self.case_operands), sum(map(abs, counts)), "count")
        checks.same_elements(self, self.flag.type, *([given.type] if given else []))
        checks.branch(self, self.default_dest, self.default_operands)
        for _, block, values in self.cases:
            checks.branch(self, block, values)
