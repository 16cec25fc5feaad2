"""What is proved about symbolic boxes holds for every value of the symbols."""

import math
import random
from itertools import product

import pytest

from terrace.transforms.bufferize.extents import (
    Range,
    add,
    contains,
    disjoint,
    hull,
    joined,
    symbol,
)
from terrace.transforms.bufferize.reshapes import common_shape


def _number(size, n):
    return size if isinstance(size, int) else size.constant + sum(f * n for _, f in size.terms)


def _elements(box, n):
    numbers = ([_number(size, n) for size in each] for each in box)
    return set(
        product(*([offset + i * step for i in range(size)] for offset, size, step in numbers))
    )


def test_proofs_agree_with_enumeration():
    choose, proved = random.Random(0), {"disjoint": 0, "contains": 0, "joined": 0}

    def size(most):
        return add(choose.randrange(most), symbol("n"), choose.choice([0, 0, 1]))

    for _ in range(4000):
        x, y = ((Range(size(6), size(5), choose.choice([1, 1, 2, 3])),) for _ in range(2))
        both = joined(x, y)
        for n in range(4):
            mine, theirs = _elements(x, n), _elements(y, n)
            assert not disjoint(x, y) or not mine & theirs
            assert not contains(x, y) or theirs <= mine
            assert hull(x, y) is None or _elements(hull(x, y), n) >= mine | theirs
            assert both is None or _elements(both, n) == mine | theirs
        for name, held in zip(proved, (disjoint(x, y), contains(x, y), both), strict=True):
            proved[name] += bool(held)
    assert min(proved.values()) > 50


@pytest.mark.parametrize(
    ("one", "other", "common"),
    [
        ((2, 3, 4), (6, 4), (6, 4)),
        ((4, 6), (3, 8), (24,)),
        ((1, 6, 1), (2, 1, 3), (6,)),
        ((1, 1), (), ()),
    ],
)
def test_two_shapes_collapse_to_a_common_one(one, other, common):
    shape, *groupings = common_shape(one, other)
    assert shape == common
    for sizes, groups in zip((one, other), groupings, strict=True):
        assert tuple(math.prod(sizes[dim] for dim in group) for group in groups) == common
        assert not common or [dim for group in groups for dim in group] == [*range(len(sizes))]
