"""What a rule asks of an op that works element by element, and which such op a reduction uses."""

from terrace.dialects import builtin
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.types import F16, F64, FloatType, Type, element_type

DOUBLE_DIGITS = 53
SPARE_BITS = (1 << 64 - DOUBLE_DIGITS) - 1
"""The last bits of a 64-bit integer, which an f64 may have no room for."""


def short_name(op: Operation) -> str:
    """Without the dialect's."""
    return op.name.partition(".")[2]


def source_element(op: Operation) -> Type:
    return element_type(op.operands[0].type)


def result_element(op: Operation) -> Type:
    return element_type(op.values[0].type)


def least_normal(type: Type) -> float:
    return 2.0 ** {F16: -14, F64: -1022}.get(type, -126)


def combining_op(kind: str, element: Type) -> str:
    """The short name of the `arith` op that takes one step of a reduction of this `vector.kind`."""
    if kind in ("add", "mul", "and", "or", "xor"):
        return kind + ("f" if isinstance(element, FloatType) else "i")
    return kind


def updating_op(kind: str) -> str:
    """Likewise for the kind of an atomic update, other than `assign`."""
    return f"{kind}i" if kind in ("maxs", "maxu", "mins", "minu") else kind


def require_rounding_to_nearest(op: Operation) -> None:
    if (mode := op.properties.get("roundingmode", "to_nearest_even")) != "to_nearest_even":
        raise UnsupportedError(f"rounding {mode} cannot be compiled", fix="round to nearest")


def require_same_bits(op: builtin.UnrealizedCast) -> None:
    if not op.keeps_bits:
        fix = "finish the conversion that left it"
        raise op.error("has no meaning of its own", fix=fix, kind=UnsupportedError)
