"""A buffer has the strides and the offset that a cast or a collapse takes it to have."""

from collections.abc import Sequence
from dataclasses import replace

from terrace.dialects import arith, memref
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue
from terrace.ir.types import DYNAMIC, MemRefType, StridedLayout
from terrace.transforms.checks.guard import Guard, checks
from terrace.transforms.checks.shapes import same_rank
from terrace.transforms.indices import metadata


def _has_stride(
    found: memref.ExtractStridedMetadata, dim: int, stride: Index, g: Guard
) -> AnyValue:
    """The stride of a dimension of size 1 is never used."""
    return g.any(g.compare(found.sizes[dim], "eq", 1), g.compare(found.strides[dim], "eq", stride))


def _unless_empty(
    found: memref.ExtractStridedMetadata, holds: Sequence[AnyValue], message: str, g: Guard
) -> None:
    g.insist(g.any(*(g.compare(size, "eq", 0) for size in found.sizes), g.all(*holds)), message)


@checks(memref.Cast)
def layout(op: memref.Cast, g: Guard) -> None:
    source, wanted = op.source, op.result.type
    if not isinstance(wanted, MemRefType) or not isinstance(wanted.layout, StridedLayout | None):
        return
    claims = [wanted.strided.offset, *wanted.strided.strides]
    if not isinstance(source.type, MemRefType):
        same_rank(source, wanted.rank, g)
        unknown = StridedLayout((DYNAMIC,) * wanted.rank, DYNAMIC)
        source = g.b.add(memref.Cast(source, replace(wanted, layout=unknown))).result
    given = source.typed(MemRefType).type
    if given.layout == wanted.layout:
        return
    known = [given.strided.offset, *given.strided.strides]
    is_implied = all(claim in (DYNAMIC, x) for claim, x in zip(claims, known, strict=True))
    if is_implied and (wanted.layout is not None or DYNAMIC not in claims):
        return
    found = metadata(g.b, source)
    holds = [g.compare(found.offset, "eq", claims[0])] if claims[0] != DYNAMIC else []
    dense: Index = 1
    for dim in reversed(range(wanted.rank)):
        if wanted.layout is None or claims[dim + 1] != DYNAMIC:
            holds.append(_has_stride(found, dim, claims[dim + 1] if wanted.layout else dense, g))
        dense = g.compute(arith.MulI, dense, found.sizes[dim])
    _unless_empty(found, holds, f"finds another layout than {wanted} has; copy the buffer", g)


@checks(memref.CollapseShape)
def contiguity(op: memref.CollapseShape, g: Guard) -> None:
    type = op.src.type
    if type.layout is None or (type.is_static and DYNAMIC not in type.strided.strides):
        return
    found, holds = metadata(g.b, op.src), list[AnyValue]()
    for *outer, last in op.reassociation:
        count, stride = found.sizes[last], found.strides[last]
        for dim in reversed(outer):
            is_first = g.compare(count, "eq", 1)
            stride = g.b.add(arith.Select(is_first, found.strides[dim], stride)).result
            holds.append(_has_stride(found, dim, g.compute(arith.MulI, stride, count), g))
            count = g.compute(arith.MulI, count, found.sizes[dim])
    _unless_empty(found, holds, "merges dimensions that are not contiguous; copy the buffer", g)
