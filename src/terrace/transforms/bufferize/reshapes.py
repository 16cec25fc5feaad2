"""Any reshape between static shapes, as a collapse of as little as possible and an expansion."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from terrace.dialects import tensor
from terrace.dialects.mixed import Reassociation
from terrace.ir import AnyValue, Builder
from terrace.ir.types import RankedTensorType


def common_shape(
    one: Sequence[int], other: Sequence[int]
) -> tuple[tuple[int, ...], Reassociation, Reassociation]:
    """The finest shape that two of equal size both collapse to, and the groups of each."""
    ends = sorted({*accumulate(one, mul)} & {*accumulate(other, mul)} - {0, 1})
    shape = tuple(end // start for start, end in zip([1, *ends], ends, strict=False))

    def groups(sizes: Sequence[int]) -> Reassociation:
        found: list[list[int]] = [[] for _ in ends]
        for dim, product in enumerate(accumulate(sizes, mul) if ends else ()):
            found[sum(end < product for end in ends)].append(dim)
        return tuple(map(tuple, found))

    return shape, groups(one), groups(other)


def reshaped(b: Builder, value: AnyValue, type: RankedTensorType) -> AnyValue:
    given = value.typed(RankedTensorType).type
    if given is type:
        return value
    shape, merged, split = common_shape(given.shape, type.shape)
    if shape != given.shape:
        value = b.add(tensor.CollapseShape(value, merged, given.with_shape(shape))).result
    if shape != type.shape:
        value = b.add(tensor.ExpandShape(value, (), type.shape, split, type)).result
    return value
