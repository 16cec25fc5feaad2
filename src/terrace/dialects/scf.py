"""Structured control flow: loops and conditionals."""

from collections.abc import Callable, Sequence
from typing import Self

from terrace.dialects import arith
from terrace.dialects.mixed import Index, dynamic_part, mix, static_part
from terrace.ir import AnyValue, Block, Builder, Dialect, Effects, Op, Region, Trait, codecs
from terrace.ir.attributes import ArrayAttr
from terrace.ir.fields import (
    Bodies,
    Body,
    Operand,
    Operands,
    Prop,
    Results,
    optional,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.syntax.directives import mixed_text, parse_mixed
from terrace.ir.syntax.formats import Element, directive, parse_region, values_of
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import INDEX, IndexType, IntegerType, RankedTensorType, Type

dialect = Dialect("scf")


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = ("scf.for", "scf.if", "scf.while", "scf.execute_region", "scf.index_switch")
    yielded: Operands[Type] = optional(default=())


@directive("counter_type")
class CounterType(Element):
    """`: i32`, the type of a loop's bounds and induction variable, unless it is `index`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        assert draft.arguments
        at, type = p.start, p.type() if p.accept(":") else INDEX
        draft.set_types(self.fields[0], [type], at)
        draft.arguments[0] = draft.arguments[0]._replace(type=type)

    def text(self, p: Printer, op: "For") -> str:
        return "" if op.lower.type is INDEX else f": {p.type(op.lower.type)}"


@dialect.op("for", effects=Effects.PURE)
class For(Op):
    """The body takes the induction variable, then one argument for each of `inits`."""

    syntax = (
        "{keyword(unsignedCmp, unsigned)} {induction()} = {lower} to {upper} step {step}"
        " {?iter_args{assignments(inits)} {carried(inits)}?} {counter_type(lower)} {body} {attrs}"
    )
    implicit_terminator = Yield

    lower: Operand[Type]
    upper: Operand[Type] = typed_like("lower")
    step: Operand[Type] = typed_like("lower")
    inits: Operands[Type]
    body: Body
    results: Results[Type] = same_type_as("inits")
    unsignedCmp: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("if", effects=Effects.PURE)
class If(Op):
    """`else_region` may have no block if there are no results."""

    syntax = "{condition} {arrow(results, round)} {then_region} {?else {else_region}?} {attrs}"
    implicit_terminator = Yield

    condition: Operand[IntegerType]
    results: Results[Type]
    then_region: Body
    else_region: Body


@dialect.op("while", effects=Effects.PARTIAL)
class While(Op):
    syntax = (
        "{?{assignments(inits)}?} : {functional(inits, results)} {before} do {after} {attributes}"
    )
    inits: Operands[Type]
    results: Results[Type]
    before: Body
    after: Body


@dialect.op("condition", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Condition(Op):
    syntax = "({condition}) {attrs} {?{arguments} : {arguments.type}?}"
    parents = ("scf.while",)
    condition: Operand[IntegerType]
    arguments: Operands[Type]


@dialect.op("execute_region", effects=Effects.PURE)
class ExecuteRegion(Op):
    syntax = "{arrow(results)} {no_inline} {region} {attrs}"
    results: Results[Type]
    region: Body
    no_inline: Prop[bool] = prop(codecs.FLAG, default=False)


@directive("cases")
class Cases(Element):
    """`cases(numbers, regions)`: `case 2 {...}`, each on a new line, and then `default`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        numbers, regions = list[int](), list[Region]()
        while p.accept("case"):
            numbers.append(p.integer())
            regions.append(parse_region(p, draft))
        p.expect("default")
        draft.properties["cases"], draft.regions["case_regions"] = tuple(numbers), regions

    def text(self, p: Printer, op: "IndexSwitch") -> str:
        pairs = zip(op.cases, op.case_regions, strict=False)
        cases = [f"case {number} {p.region(region)}" for number, region in pairs]
        return "".join(f"\n{p.indent}{text}" for text in [*cases, "default"])


@dialect.op("index_switch", effects=Effects.PURE)
class IndexSwitch(Op):
    syntax = "{argument} {attrs} {?-> {results.type}?}{cases(cases, case_regions)} {default_region}"
    implicit_terminator = Yield
    argument: Operand[IndexType]
    cases: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    results: Results[Type]
    default_region: Body
    case_regions: Bodies


@directive("ranges")
class Ranges(Element):
    """Lower bounds, upper bounds and steps: `= (0) to (%n) step (1)`, or just `in (%n)`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.accept("in"):
            upper = parse_mixed(p, "(")
            parts = [((), (0,) * len(upper[1])), upper, ((), (1,) * len(upper[1]))]
        else:
            parts = [p.expect(word) or parse_mixed(p, "(") for word in ("=", "to", "step")]
        for (values, static), operands, field in zip(
            parts, self.fields[:3], self.fields[3:], strict=True
        ):
            draft.operands[operands.name], draft.properties[field.name] = list(values), static

    def text(self, p: Printer, op: Op) -> str:
        static = [op.properties[field.name] for field in self.fields[3:]]
        pairs = zip(self.fields[:3], static, strict=True)
        lower, upper, step = (mixed_text(p, values_of(f, op), each) for f, each in pairs)
        if set(static[0]) <= {0} and set(static[2]) <= {1}:
            return f"in ({upper})"
        return f"= ({lower}) to ({upper}) step ({step})"


@dialect.op("forall", effects=Effects.PURE)
class Forall(Op):
    """Independent trips. The body takes the induction variables, then the shared outputs."""

    syntax = (
        "{induction(all)} {ranges(dynamic_lower, dynamic_upper, dynamic_steps,"
        " staticLowerBound, staticUpperBound, staticStep)}"
        " {?shared_outs{assignments(outputs)} {carried(outputs)}?} {body} {attrs}"
    )
    implicit_terminator = staticmethod(lambda: InParallel(Region(Block())))

    dynamic_lower: Operands[IndexType]
    dynamic_upper: Operands[IndexType]
    dynamic_steps: Operands[IndexType]
    staticLowerBound: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    staticUpperBound: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    staticStep: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    outputs: Operands[RankedTensorType]
    body: Body
    results: Results[RankedTensorType] = same_type_as("outputs")
    mapping: Prop[ArrayAttr | None] = prop(codecs.attribute(ArrayAttr, "a list"), default=None)

    @classmethod
    def counting(cls, counts: Sequence[Index], outputs: Sequence[AnyValue], body: Region) -> Self:
        """From 0 to each count in steps of 1."""
        zeros, ones = (0,) * len(counts), (1,) * len(counts)
        return cls((), dynamic_part(counts), (), zeros, static_part(counts), ones, outputs, body)

    @property
    def rank(self) -> int:
        return len(self.staticStep)

    @property
    def bounds(self) -> list[tuple[Index, Index, Index]]:
        """Each induction variable's lower bound, upper bound and step."""
        lower = mix(self.staticLowerBound, self.dynamic_lower)
        upper = mix(self.staticUpperBound, self.dynamic_upper)
        return list(zip(lower, upper, mix(self.staticStep, self.dynamic_steps), strict=True))


@dialect.op(
    "forall.in_parallel", effects=Effects.PURE, traits=Trait.TERMINATOR | Trait.NO_TERMINATOR
)
class InParallel(Op):
    syntax = "{region} {attrs}"
    parents = ("scf.forall",)
    region: Body


def loop(
    b: Builder,
    lower: Index,
    upper: Index,
    step: Index,
    inits: Sequence[AnyValue],
    body: Callable[[Builder, AnyValue, Sequence[AnyValue]], Sequence[AnyValue]],
) -> Sequence[AnyValue]:
    """Add an `scf.for`. `body` gets a builder, the index and the carried values, and yields."""
    bounds = [arith.as_value(b, bound) for bound in (lower, upper, step)]
    block = Block([INDEX, *(value.type for value in inits)])
    op = b.add(For(bounds[0], bounds[1], bounds[2], inits, Region(block)))
    inner = b.inside(block)
    inner.add(Yield(body(inner, block.arguments[0], block.arguments[1:])))
    return op.results
