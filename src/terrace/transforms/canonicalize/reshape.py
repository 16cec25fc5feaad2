"""`tensor.reshape` with a shape that is in sight, as the two reshapes that other passes know."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import takewhile

from terrace.analysis.shapes import Combined, Extent, Size, same_size, trace
from terrace.dialects import arith, tensor
from terrace.dialects.mixed import Index, Reassociation, dynamic_part, static_part
from terrace.ir import AnyValue, Builder, Operation, Value
from terrace.ir.types import DYNAMIC, I64, INDEX, RankedTensorType, dynamic_product, may_equal
from terrace.transforms.canonicalize.rules import CANONICAL
from terrace.transforms.canonicalize.tensor import cast
from terrace.transforms.indices import folded

_MOST_FACTORS = 64


def _keeps_all_bits(op: Operation) -> bool:
    types = {value.type for value in (*op.operands, *op.values)}
    return isinstance(op, arith.IndexCast) and types == {INDEX, I64}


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


def _factors(size: Size) -> Counter[Size] | None:
    """The unknown factors of a product of sizes, and one number for all the known ones."""
    pending, found, number = [size], Counter[Size](), 1
    for each in pending:
        if len(pending) > _MOST_FACTORS:
            return None
        each = trace(each)
        op = each.producer if isinstance(each, Value) else None
        if isinstance(each, int):
            number *= each
        elif isinstance(each, Combined) and each.operator == "*":
            pending += each.parts
        elif op and (type(op) is arith.MulI or _keeps_all_bits(op)):
            pending += op.operands
        else:
            found[each] += 1
    return found + Counter([number])


def _is_implied(size: Index, middle: Sequence[Extent], kept: Sequence[Extent]) -> bool:
    """Whether a size is sure to be the product of the dimensions `middle`.

    The number of elements says so unless it is 0: 0x2x3 may be reshaped to 0x5.
    """
    if all(isinstance(known := trace(extent), int) and known for extent in kept):
        return True
    factors = _factors(size)
    return factors is not None and factors == _factors(Combined("*", tuple(middle)))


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
    middle = [extents[dim] for dim in inner[before]]
    kept = [extent for extent in extents if extent not in middle]
    is_derived = needed.rank == new.rank and isinstance(sizes[before], Value)
    if is_derived and not _is_implied(sizes[before], middle, kept):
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
