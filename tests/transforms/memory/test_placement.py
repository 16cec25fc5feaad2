import itertools
import random

import pytest

from terrace.transforms.memory.placement import Lifetime, extent, peak, place


def random_buffers(seed, count, longest):
    rng = random.Random(seed)
    firsts = [rng.randrange(count) for _ in range(count)]
    return [Lifetime(64 * rng.randrange(20), t, t + rng.randrange(longest)) for t in firsts]


@pytest.mark.parametrize(
    ("seed", "count", "longest"), [*((seed, 60, 8) for seed in range(20)), (0, 600, 600)]
)
def test_buffers_alive_together_do_not_overlap(seed, count, longest):
    buffers = random_buffers(seed, count, longest)
    offsets = place(buffers)
    assert all(offset >= 0 and offset % 64 == 0 for offset in offsets)
    for (a, x), (b, y) in itertools.combinations(zip(buffers, offsets, strict=True), 2):
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert x + a.size <= y or y + b.size <= x
    assert peak(buffers)[0] <= extent(buffers, offsets) <= 1.15 * peak(buffers)[0]


def test_the_peak_is_the_largest_sum_alive_at_once():
    assert peak([Lifetime(4, 0, 1), Lifetime(2, 1, 3), Lifetime(5, 2, 2)]) == (7, 2)


def test_a_buffer_takes_the_place_that_was_used_last():
    cold, held, warm, new = (
        Lifetime(8, 0, 1),
        Lifetime(8, 0, 9),
        Lifetime(8, 1, 4),
        Lifetime(8, 5, 6),
    )
    offsets = place([cold, held, warm, new])
    assert offsets[3] == offsets[2]
