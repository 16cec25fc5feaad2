"""What the vector dialect's ops share: kinds of reduction, and sizes that may be scalable."""

from collections.abc import Sequence

from terrace.dialects import arith, checks
from terrace.ir import Dialect, Op, codecs
from terrace.ir.types import (
    I1,
    FloatType,
    Type,
    VectorType,
)

dialect = Dialect("vector")

KIND = codecs.spelled("#vector.kind<{}>", arith.COMBINING_KINDS)
ITERATORS = codecs.array_of(codecs.spelled("#vector.iterator_type<{}>", "parallel reduction"))
INTEGERS = codecs.array_of(codecs.INT64)


def mask_type(vector: VectorType) -> VectorType:
    return vector.with_element(I1)


def dims_of(type: Type) -> list[tuple[int, bool]]:
    """Each size of a vector, and whether it is scalable. A scalar has none."""
    if not isinstance(type, VectorType):
        return []
    return [(size, dim in type.scalable) for dim, size in enumerate(type.shape)]


def of_dims(dims: Sequence[tuple[int, bool]], element: Type) -> VectorType:
    scalable = tuple(dim for dim, (_, is_scalable) in enumerate(dims) if is_scalable)
    return VectorType(tuple(size for size, _ in dims), element, scalable)


def check_part(
    op: Op, what: str, type: Type, dims: Sequence[tuple[int, bool]], element: Type
) -> None:
    """`type` has these sizes; with none it may be a scalar or a vector of rank 0."""
    wanted = of_dims(dims, element) if dims or isinstance(type, VectorType) else element
    checks.is_type(op, what, type, wanted)


def check_has_lanes(op: Op, vector: VectorType) -> None:
    if not vector.rank:
        fix = f"use vector<1x{vector.element}>"
        raise op.error(f"needs a vector with dimensions, not {vector}", fix=fix)


def combines(kind: str, element: Type) -> bool:
    """Whether a kind of reduction is one for this type."""
    return kind in ("add", "mul") or kind.endswith("f") == isinstance(element, FloatType)


def check_kind(op: Op, kind: str, element: Type) -> None:
    if not combines(kind, element):
        fix = "choose a kind for that type"
        raise op.error(f"cannot combine values of type {element} by <{kind}>", fix=fix)
