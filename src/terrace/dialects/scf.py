"""Structured control flow: loops and conditionals."""

from collections.abc import Callable, Sequence
from typing import Self

from terrace.dialects import arith, checks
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
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive, parse_region, values_of
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import I1, INDEX, IndexType, IntegerType, RankedTensorType, Type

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

    def verify(self) -> None:
        if not isinstance(counter := self.lower.type, IntegerType | IndexType):
            raise self.error(f"needs integer or index bounds, not {counter}")
        checks.signless_integers(self, "bounds", counter)
        carried = checks.types_of(self.inits)
        checks.body(self, self.body, [counter, *carried], Yield, carried)


@dialect.op("if", effects=Effects.PURE)
class If(Op):
    """`else_region` may have no block if there are no results."""

    syntax = "{condition} {arrow(results, round)} {then_region} {?else {else_region}?} {attrs}"
    implicit_terminator = Yield

    condition: Operand[IntegerType]
    results: Results[Type]
    then_region: Body
    else_region: Body

    def verify(self) -> None:
        checks.condition(self, self.condition)
        checks.branches(self, Yield)


@dialect.op("while", effects=Effects.PARTIAL)
class While(Op):
    syntax = (
        "{?{assignments(inits)}?} : {functional(inits, results)} {before} do {after} {attributes}"
    )
    inits: Operands[Type]
    results: Results[Type]
    before: Body
    after: Body

    def verify(self) -> None:
        carried, passed = checks.types_of(self.inits), checks.types_of(self.results)
        checks.body(self, self.before, carried, Condition, [I1, *passed])
        checks.body(self, self.after, passed, Yield, carried)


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

    def verify(self) -> None:
        if not self.region.blocks or self.region.entry.arguments:
            raise self.error("needs a region whose first block has no arguments")
        for block in self.region.blocks:
            if isinstance(block.last, Yield):
                wanted = checks.types_of(self.results)
                checks.same_types(block.last, "what it yields", block.last.yielded, wanted)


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

    def verify(self) -> None:
        checks.count(self, "case regions", len(self.case_regions), len(self.cases), "case")
        if len(set(self.cases)) < len(self.cases):
            raise self.error("has two cases for the same number", fix="remove one")
        for region in self.regions:
            checks.body(self, region, [], Yield, checks.types_of(self.results))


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
    mapping: Prop[ArrayAttr | None] = prop(codecs.ARRAY, default=None)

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

    def verify(self) -> None:
        lists = self.staticLowerBound, self.staticUpperBound, self.staticStep
        for static, field in zip(lists, self.schema.operands, strict=False):
            checks.count(self, "bounds", len(static), self.rank, "induction variable")
            checks.mixed(self, "bounds", static, field.values(self))
        if self.mapping and self.mapping.items and len(self.mapping.items) < self.rank:
            checks.count(self, "mappings", len(self.mapping.items), self.rank, "induction variable")
        arguments = [*(INDEX,) * self.rank, *checks.types_of(self.outputs)]
        end = checks.body(self, self.body, arguments, InParallel)
        for op in end.regions[0].entry:
            if op.name != "tensor.parallel_insert_slice":
                raise op.error(f"cannot stand in {end.name}", fix="move it before that")
            if (dest := op.operands[1]) not in self.body.entry.arguments[self.rank :]:
                raise op.error(f"inserts into {dest}, which is not among the loop's shared_outs")


@dialect.op(
    "forall.in_parallel", effects=Effects.PURE, traits=Trait.TERMINATOR | Trait.NO_TERMINATOR
)
class InParallel(Op):
    syntax = "{region} {attrs}"
    parents = ("scf.forall",)
    region: Body

    def verify(self) -> None:
        if len(self.region.blocks) != 1 or self.region.entry.arguments:
            raise self.error("needs exactly one block, with no arguments")


@directive("reductions")
class Reductions(Element):
    """`(%a, %b : f32, f32) {...}, {...}`: the operands, each with its region."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.accept("("):
            draft.operands["reduced"] = p.operands()
            p.expect(":")
            at = p.start
            draft.set_types(self.fields[0], p.separated(p.type), at)
            p.expect(")")
            draft.regions["reductions"] = p.separated(lambda: parse_region(p, draft))

    def text(self, p: Printer, op: "Reduce") -> str:
        regions = ", ".join(map(p.region, op.reductions))
        return regions and f"({p.values(op.reduced)} : {p.types_of(op.reduced)}) {regions}"


@dialect.op("reduce", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Reduce(Op):
    """Ends a trip of `scf.parallel`. Each region combines two partial values of one result."""

    syntax = "{reductions(reduced)} {attrs}"
    parents = ("scf.parallel",)
    reduced: Operands[Type] = optional(default=())
    reductions: Bodies = optional(default=())

    def verify(self) -> None:
        checks.count(self, "regions", len(self.reductions), len(self.reduced), "operand")
        for value, region in zip(self.reduced, self.reductions, strict=True):
            checks.body(self, region, [value.type] * 2, ReduceReturn, [value.type])


@dialect.op("reduce.return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class ReduceReturn(Op):
    syntax = "{value} {attrs} : {value.type}"
    parents = ("scf.reduce",)
    value: Operand[Type]


@dialect.op("parallel", effects=Effects.PURE)
class Parallel(Op):
    """Independent trips, whose `scf.reduce` combines values into the results."""

    syntax = (
        "{induction(all)} = ({lower}) to ({upper}) step ({steps}) {?init ({inits})?}"
        " {arrow(results)} {body} {attrs}"
    )
    implicit_terminator = Reduce
    lower: Operands[IndexType]
    upper: Operands[IndexType] = typed_like("lower")
    steps: Operands[IndexType] = typed_like("lower")
    inits: Operands[Type]
    body: Body
    results: Results[Type] = same_type_as("inits")

    @property
    def rank(self) -> int:
        return len(self.steps)

    def verify(self) -> None:
        if not self.rank:
            raise self.error("needs at least one induction variable")
        if any(step is not None and step <= 0 for step in map(arith.constant_int, self.steps)):
            raise self.error("needs positive steps")
        checks.body(self, self.body, [INDEX] * self.rank, Reduce, checks.types_of(self.inits))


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
