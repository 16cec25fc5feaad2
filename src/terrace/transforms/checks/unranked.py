"""Ranks and sizes of values whose rank may be known only at run time."""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, memref, scf, tensor
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import INDEX, ShapedType, UnrankedTensorType
from terrace.transforms.indices import multiply, sizes_of


def rank_of(b: Builder, value: AnyValue) -> Index:
    if isinstance(value.type, ShapedType):
        return value.type.rank
    kind = tensor.Rank if isinstance(value.type, UnrankedTensorType) else memref.Rank
    return b.add(kind(value)).result


def unranked_size(b: Builder, value: AnyValue, dim: AnyValue) -> AnyValue:
    kind = tensor.Dim if isinstance(value.type, UnrankedTensorType) else memref.Dim
    return b.add(kind(value, dim)).result


def each_dimension(
    b: Builder, rank: Index, starts: Sequence[AnyValue], step: Callable[..., Sequence[AnyValue]]
) -> Sequence[AnyValue]:
    """Add a loop. `step(builder, dim, *carried)` builds its body, and gives what is carried on."""
    body = Block([INDEX, *(start.type for start in starts)])
    lower, upper, one = (arith.as_value(b, x) for x in (0, rank, 1))
    made = b.add(scf.For(lower, upper, one, starts, Region(body)))
    inner = b.inside(body)
    inner.add(scf.Yield(step(inner, *body.arguments)))
    return made.values


def element_count(b: Builder, value: AnyValue) -> Index:
    if isinstance(value.type, ShapedType):
        return multiply(b, *sizes_of(b, value))

    def step(b: Builder, dim: AnyValue, count: AnyValue) -> list[AnyValue]:
        return [b.add(arith.MulI(count, unranked_size(b, value, dim))).result]

    return each_dimension(b, rank_of(b, value), [arith.constant(b, 1)], step)[0]
