"""The pieces that regrouping a reduction needs."""

import numpy as np

from terrace.analysis.nests import Combiner
from terrace.dialects import arith
from terrace.ir import AnyValue, Builder
from terrace.ir.types import I1, FloatType, IntegerType, Type, element_type


def combine(b: Builder, combiner: Combiner, x: AnyValue, y: AnyValue) -> AnyValue:
    return b.add(combiner.op.create([x, y], (1, 1), [x.type])).values[0]


def neutral(b: Builder, combiner: Combiner) -> AnyValue:
    """The value that combining leaves any other unchanged with, a zero's sign included."""
    type: Type = element_type(combiner.term.type)
    if isinstance(type, FloatType):
        numbers = {"add": -0.0, "mul": 1, "maximumf": -np.inf, "minimumf": np.inf}
        return arith.constant(b, numbers.get(combiner.kind, np.nan), type)
    bits = type.width if isinstance(type, IntegerType) else 64
    ones, lowest = (1, 1) if type is I1 else (-1, -(1 << bits - 1))
    highest = (1 << bits - 1) - 1
    numbers = {"mul": 1, "and": ones, "minui": ones, "maxsi": lowest, "minsi": highest}
    return arith.constant(b, numbers.get(combiner.kind, 0), type)
