"""Loops and conditionals whose bounds are affine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import arith, checks
from terrace.dialects.affine.indexing import check_affine, dialect, input_count
from terrace.ir import AnyValue, Effects, Op, Trait, codecs
from terrace.ir.affine import AffineMap, IntegerSet
from terrace.ir.attributes import DenseElements
from terrace.ir.fields import (
    Body,
    Operands,
    Prop,
    Results,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.types import (
    I32,
    INDEX,
    IndexType,
    RankedTensorType,
    Type,
    element_type,
)


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = "affine.for", "affine.if", "affine.parallel"
    yielded: Operands[Type] = optional(default=())


@dialect.op("for", effects=Effects.PURE)
class For(Op):
    """From the largest result of the lower map to the smallest of the upper one."""

    syntax = (
        "{induction()} = {bound(lowerBoundMap, lower_inputs, max)}"
        " to {bound(upperBoundMap, upper_inputs, min)} {step_size(step)}"
        " {?iter_args{assignments(inits)} {carried(inits)}?} {body} {attrs}"
    )
    implicit_terminator = Yield
    lowerBoundMap: Prop[AffineMap] = prop(codecs.MAP)
    lower_inputs: Operands[IndexType]
    upperBoundMap: Prop[AffineMap] = prop(codecs.MAP)
    upper_inputs: Operands[IndexType]
    step: Prop[int] = prop(codecs.INDEX_INT)
    inits: Operands[Type]
    body: Body
    results: Results[Type] = same_type_as("inits")

    def verify(self) -> None:
        check_affine(self, self.lowerBoundMap, self.lower_inputs)
        check_affine(self, self.upperBoundMap, self.upper_inputs)
        if self.step <= 0 or not (self.lowerBoundMap.results and self.upperBoundMap.results):
            raise self.error("needs a positive step, and a result in each bound's map")
        carried = checks.types_of(self.inits)
        checks.body(self, self.body, [INDEX, *carried], Yield, carried)


@dialect.op("if", effects=Effects.PURE)
class If(Op):
    """Runs `then_region` if `inputs` lie in the set."""

    syntax = (
        "{applied(condition, inputs)} {arrow(results)} {then_region} {?else {else_region}?} {attrs}"
    )
    implicit_terminator = Yield
    condition: Prop[IntegerSet] = prop(codecs.SET)
    inputs: Operands[IndexType]
    results: Results[Type]
    then_region: Body
    else_region: Body

    def verify(self) -> None:
        check_affine(self, self.condition, self.inputs)
        checks.branches(self, Yield)


_GROUPS = codecs.Codec[tuple[int, ...]](
    "a dense list of 32-bit integers",
    lambda x: DenseElements(RankedTensorType((len(x),), I32), np.array(x, np.int32)),
    lambda x: codecs.listed_integers(x, I32),
)


@dialect.op("parallel", effects=Effects.PURE)
class Parallel(Op):
    """Independent trips. The groups say how many results of a map bound each loop."""

    syntax = (
        "{induction(all)} = {grouped_bounds(lowerBoundsMap, lowerBoundsGroups, lower_inputs, max)}"
        " to {grouped_bounds(upperBoundsMap, upperBoundsGroups, upper_inputs, min)}"
        " {steps_and_kinds(steps, reductions)} {arrow(results, round)} {body} {attrs}"
    )
    implicit_terminator = Yield
    lowerBoundsMap: Prop[AffineMap] = prop(codecs.MAP)
    lowerBoundsGroups: Prop[tuple[int, ...]] = prop(_GROUPS)
    lower_inputs: Operands[IndexType]
    upperBoundsMap: Prop[AffineMap] = prop(codecs.MAP)
    upperBoundsGroups: Prop[tuple[int, ...]] = prop(_GROUPS)
    upper_inputs: Operands[IndexType]
    steps: Prop[tuple[int, ...]] = prop(codecs.array_of(codecs.INT64))
    reductions: Prop[tuple[str, ...]] = prop(codecs.array_of(arith.ATOMIC_KIND))
    results: Results[Type]
    body: Body

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        return (lower := input_count(properties["lowerBoundsMap"])), len(operands) - lower

    @property
    def rank(self) -> int:
        return len(self.steps)

    def verify(self) -> None:
        for map, groups, inputs in (
            (self.lowerBoundsMap, self.lowerBoundsGroups, self.lower_inputs),
            (self.upperBoundsMap, self.upperBoundsGroups, self.upper_inputs),
        ):
            check_affine(self, map, inputs)
            checks.count(self, "bounds", len(groups), self.rank, "loop")
            if min(groups, default=1) <= 0:
                raise self.error("has a bound with no expression", fix="give each at least one")
            checks.count(self, "results in a map", len(map.results), sum(groups), "bound")
        checks.count(self, "reductions", len(self.reductions), len(self.results), "result")
        for kind, value in zip(self.reductions, self.results, strict=True):
            checks.is_type(self, "each result", value.type, element_type(value.type))
            arith.check_atomic(self, kind, value.type)
        checks.body(self, self.body, [INDEX] * self.rank, Yield, checks.types_of(self.results))
