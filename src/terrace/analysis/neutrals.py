"""The number that each kind of reduction starts from.

A kind is spelled as `vector` spells it (`add`, `maxsi`) or as atomics do (`addf`, `maxs`). The
interpreter keeps a table of its own, so that it can check this one.
"""

import math

from terrace.ir.types import FloatType, IntegerType, Type

_INDEX_BITS = 64
_FOR_FLOATS = {
    "add": -0.0,  # Adding +0 would change a total of -0.
    "mul": 1.0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "maxnum": math.nan,
    "minnum": math.nan,
}


def neutral(kind: str, element: Type) -> float:
    """The number that leaves any other unchanged when the two are combined, even a zero's sign."""
    if isinstance(element, FloatType):
        return _FOR_FLOATS[kind.removesuffix("f")]
    bits = element.width if isinstance(element, IntegerType) else _INDEX_BITS
    lowest = -(1 << bits - 1)
    numbers = {"add": 0, "or": 0, "xor": 0, "maxu": 0, "mul": 1, "and": -1, "minu": -1}
    number = (numbers | {"maxs": lowest, "mins": ~lowest})[kind.removesuffix("i")]
    return abs(number) if bits == 1 else number


def of_no_terms(kind: str, element: Type) -> float:
    """What a reduction without a start gives for no terms: the neutral, but +0 for a sum."""
    return neutral(kind, element) or 0
