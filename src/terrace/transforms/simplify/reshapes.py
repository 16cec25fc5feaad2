"""Rules that shorten chains of reshapes, so that ops meet their producers."""

import math
from collections.abc import Sequence

from terrace.analysis.shapes import Combined, Extent, Size, trace
from terrace.dialects import tensor
from terrace.dialects.mixed import Index, Reassociation
from terrace.ir import AnyValue, Builder, Value
from terrace.ir.rewrite import Rules
from terrace.ir.types import DYNAMIC, RankedTensorType
from terrace.transforms.indices import multiply, sizes_of, typed_sizes
from terrace.transforms.structured import build

RESHAPES = Rules()
Reshape = tensor.ExpandShape | tensor.CollapseShape

# A dynamic size is stood in for by one of these. They share no factor with each other or with any
# real size, so products of stand-ins are equal only if the sizes are equal whatever their values.
_STAND_INS = [2**p - 1 for p in (89, 107, 127, 521, 607, 1279, 2203, 2281)]


def _result_sizes(op: Reshape, b: Builder) -> Sequence[Index]:
    if isinstance(op, tensor.ExpandShape):
        return op.sizes
    if op.src.type.is_static:
        return op.result.type.shape
    source = sizes_of(b, op.src)
    return [multiply(b, *(source[dim] for dim in group)) for group in op.reassociation]


@RESHAPES.rule(tensor.ExpandShape, tensor.CollapseShape)
def reshape_empty(op: Reshape, b: Builder) -> AnyValue | None:
    """reshape(empty) is empty."""
    if not isinstance(op.src.owner, tensor.Empty) or op.result.type.encoding:
        return None
    sizes = typed_sizes(b, _result_sizes(op, b), op.result.type.shape)
    return build.empty(b, sizes, op.result.type.element)


@RESHAPES.rule(tensor.ExpandShape, tensor.CollapseShape)
def compose_reshapes(op: Reshape, b: Builder) -> AnyValue | None:
    """reshape(reshape(x)) is x, or one reshape of x, where one can say it."""
    first = op.src.owner
    if not isinstance(first, Reshape) or not (shapes := _stand_in_shapes(first, op)):
        return None
    (before, after), source, wanted = shapes, first.src, op.result.type
    if before == after:
        return source if source.type is wanted else None
    if len(before) > len(after):
        groups = _grouping(before, after)
        if groups is not None and _fits(source.type.shape, groups, wanted.shape):
            return build.collapse(b, source, groups)
    elif len(before) < len(after):
        groups = _grouping(after, before)
        if groups is not None and _fits(wanted.shape, groups, source.type.shape):
            sizes = typed_sizes(b, _result_sizes(op, b), wanted.shape)
            return build.expand(b, source, groups, sizes)
    return None


def _fits(fine: Sequence[int], groups: Reassociation, coarse: Sequence[int]) -> bool:
    """Whether the two types agree on which sizes are dynamic."""
    pairs = zip(groups, coarse, strict=True)
    return all(any(fine[d] == DYNAMIC for d in group) == (n == DYNAMIC) for group, n in pairs)


def _grouping(fine: Sequence[int], coarse: Sequence[int]) -> Reassociation | None:
    """Runs of `fine` whose products are `coarse`."""
    groups: list[tuple[int, ...]] = []
    end = 0
    for position, size in enumerate(coarse):
        start, end = end, end + 1
        while end < len(fine) and (
            math.prod(fine[start:end]) < size or position == len(coarse) - 1
        ):
            end += 1
        if end > len(fine) or math.prod(fine[start:end]) != size:
            return None
        groups.append(tuple(range(start, end)))
    return tuple(groups)


def _stand_in_shapes(first: Reshape, second: Reshape) -> tuple[list[int], list[int]] | None:
    """The shapes before and after both reshapes, with stand-ins for their dynamic sizes."""
    start, end = first.src.type.shape, second.result.type.shape
    if 0 in (sizes := (*start, *first.result.type.shape, *end)):
        return None
    if DYNAMIC not in sizes:
        return [*start], [*end]
    known: dict[Size, int] = {}

    def stand_in(size: Size) -> int:
        """Zero, if the stand-ins have run out."""
        if isinstance(size := trace(size), int):
            return size
        if isinstance(size, Combined) and size.operator == "*":
            return math.prod(map(stand_in, size.parts))
        return known.setdefault(size, (*_STAND_INS, 0)[min(len(known), len(_STAND_INS))])

    def stand_ins(value: Value[RankedTensorType]) -> list[int]:
        return [stand_in(Extent(value, dim)) for dim in range(value.type.rank)]

    def products(shape: Sequence[int], groups: Reassociation) -> list[int]:
        return [math.prod(shape[dim] for dim in group) for group in groups]

    def divided(op: tensor.ExpandShape, source: Sequence[int]) -> list[int]:
        """An expansion's sizes; one that is alone in being dynamic follows from the source's."""
        shape = stand_ins(op.result)
        for group, size in zip(op.reassociation, source, strict=True):
            dynamic = [dim for dim in group if op.result.type.shape[dim] == DYNAMIC]
            rest = math.prod(shape[dim] for dim in group if dim not in dynamic)
            if len(dynamic) == 1 and rest and size % rest == 0:
                shape[dynamic[0]] = size // rest
        return shape

    if isinstance(first, tensor.ExpandShape):
        middle = stand_ins(first.result)
    else:
        middle = products(stand_ins(first.src), first.reassociation)
    if isinstance(second, tensor.CollapseShape):
        after = products(middle, second.reassociation)
    else:
        after = divided(second, middle)
    if isinstance(first, tensor.ExpandShape):
        before = products(middle, first.reassociation)
    else:
        before = stand_ins(first.src)
    same = math.prod(before) == math.prod(after) != 0
    return (before, after) if same else None
