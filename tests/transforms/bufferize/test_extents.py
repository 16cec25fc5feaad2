"""What is proved about symbolic boxes holds for every value of the symbols."""

import random
from itertools import product

from terrace.transforms.bufferize.extents import (
    Range,
    add,
    contains,
    disjoint,
    hull,
    joined,
    symbol,
)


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
