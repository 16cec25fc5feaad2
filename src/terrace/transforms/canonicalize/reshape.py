"""`tensor.reshape` with a shape that is in sight, as the two reshapes that other passes know."""

from collections.abc import Sequence
from functools import reduce
from itertools import takewhile

from terrace.analysis.shapes import Extent, same_size
from terrace.dialects import arith, tensor
from terrace.dialects.mixed import Index, Reassociation, dynamic_part, static_part
from terrace.ir import AnyValue, Builder
from terrace.ir.types import DYNAMIC, I64, INDEX, RankedTensorType, dynamic_product, may_equal
from terrace.transforms.canonicalize.rules import CANONICAL
from terrace.transforms.canonicalize.tensor import cast
from terrace.transforms.indices import folded


def _as_index(size: AnyValue) -> Index:
    op = size.owner
    if isinstance(op, arith.IndexCast) and (op.operand.type, size.type) == (INDEX, I64):
        return folded(op.operand)
    return folded(size)


def _wanted_sizes(op: tensor.Reshape, shape: Sequence[int]) -> list[Index] | None:
    if DYNAMIC not in shape:
        return list(shape)
    if not isinstance(given := op.shape.producer, tensor.FromElements):
        return None
    sizes = [
        _as_index(x) if n == DYNAMIC else n for x, n in zip(given.elements, shape, strict=True)
    ]
    return None if any(isinstance(size, int) and size < 0 for size in sizes) else sizes


def _groups(rank: int, before: int, after: int) -> Reassociation:
    """Each dimension alone, but for those in the middle."""
    middle = tuple(range(before, rank - after))
    return (*((d,) for d in range(before)), middle, *((d,) for d in range(rank - after, rank)))


@CANONICAL.rule(tensor.Reshape)
def regroup_dimensions(op: tensor.Reshape, b: Builder) -> AnyValue | None:
    """The dimensions at either end that keep their size stay; the rest collapse, then expand."""
    old, new = op.source.type, op.result.type
    if not (isinstance(old, RankedTensorType) and isinstance(new, RankedTensorType)):
        return None
    if not (old.rank and new.rank) or (sizes := _wanted_sizes(op, new.shape)) is None:
        return None
    extents, spare = [Extent(op.source, d) for d in range(old.rank)], min(old.rank, new.rank) - 1
    before = len(list(takewhile(bool, map(same_size, extents[:spare], sizes))))
    after = len(list(takewhile(bool, map(same_size, extents[::-1][: spare - before], sizes[::-1]))))

    inner, outer = _groups(old.rank, before, after), _groups(new.rank, before, after)
    shape = static_part(sizes)
    joined, needed = (
        old.with_shape(reduce(dynamic_product, (of[d] for d in group)) for group in groups)
        for of, groups in ((old.shape, inner), (shape, outer))
    )
    if not may_equal(joined.shape, needed.shape):
        return None
    value = op.source
    if joined.rank < old.rank:
        value = b.add(tensor.CollapseShape(value, inner, joined)).result
    value = cast(b, value, needed)
    if needed.rank < new.rank:
        dynamic = [arith.as_index(b, size) for size in dynamic_part(sizes)]
        expanded = tensor.ExpandShape(value, dynamic, shape, outer, new.with_shape(shape))
        value = b.add(expanded).result
    return cast(b, value, new)
