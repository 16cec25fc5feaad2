"""The pieces that regrouping a reduction needs."""

from terrace.analysis import neutrals
from terrace.analysis.nests import Combiner
from terrace.dialects import arith
from terrace.ir import AnyValue, Builder
from terrace.ir.types import element_type


def combine(b: Builder, combiner: Combiner, x: AnyValue, y: AnyValue) -> AnyValue:
    return b.add(combiner.op.create([x, y], (1, 1), [x.type])).values[0]


def neutral(b: Builder, combiner: Combiner) -> AnyValue:
    """The value that combining leaves any other unchanged with, a zero's sign included."""
    element = element_type(combiner.term.type)
    return arith.constant(b, neutrals.neutral(combiner.kind, element), element)
