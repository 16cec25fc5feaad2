"""Structured control flow: loops and conditionals."""

from collections.abc import Callable, Sequence
from typing import Self

from terrace.dialects import arith
from terrace.dialects.mixed import Index, dynamic_part, mix, static_part
from terrace.ir import AnyValue, Block, Builder, Dialect, Effects, Op, Region, Trait, codecs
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
from terrace.ir.types import INDEX, IndexType, IntegerType, RankedTensorType, Type

dialect = Dialect("scf")


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    yielded: Operands[Type] = optional(default=())


@dialect.op("for", effects=Effects.PURE)
class For(Op):
    """The body takes the induction variable, then one argument for each of `inits`."""

    lower: Operand[Type]
    upper: Operand[Type] = typed_like("lower")
    step: Operand[Type] = typed_like("lower")
    inits: Operands[Type]
    body: Body
    results: Results[Type] = same_type_as("inits")


@dialect.op("if", effects=Effects.PURE)
class If(Op):
    """`else_region` may have no block if there are no results."""

    condition: Operand[IntegerType]
    results: Results[Type]
    then_region: Body
    else_region: Body


@dialect.op("while", effects=Effects.PARTIAL)
class While(Op):
    inits: Operands[Type]
    results: Results[Type]
    before: Body
    after: Body


@dialect.op("condition", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Condition(Op):
    condition: Operand[IntegerType]
    arguments: Operands[Type]


@dialect.op("execute_region", effects=Effects.PURE)
class ExecuteRegion(Op):
    results: Results[Type]
    region: Body


@dialect.op("index_switch", effects=Effects.PURE)
class IndexSwitch(Op):
    argument: Operand[IndexType]
    cases: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    results: Results[Type]
    default_region: Body
    case_regions: Bodies


@dialect.op("forall", effects=Effects.PURE)
class Forall(Op):
    """Independent trips. The body takes the induction variables, then the shared outputs."""

    dynamic_lower: Operands[IndexType]
    dynamic_upper: Operands[IndexType]
    dynamic_steps: Operands[IndexType]
    staticLowerBound: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    staticUpperBound: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    staticStep: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    outputs: Operands[RankedTensorType]
    body: Body
    results: Results[RankedTensorType] = same_type_as("outputs")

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
