"""Seeded tensor programs that tempt a bufferizer to share a buffer wrongly.

They compute on `i32`, so any order of evaluation gives the same bits. Each is valid on every input
and reads nothing undefined. `@main` takes `%z`, which is always 0, any `%k`, a depth of recursion,
and then tensors.
"""

import numpy as np

from generated.aliasing.control import Writer
from generated.case import Case


def _arguments(k, shapes, donate):
    """For odd `k`, tensors of one shape that are not donated are one array."""
    rng, shared, arrays = np.random.default_rng(k), {}, []
    for position, shape in enumerate(shapes, 3):
        array = rng.integers(-99, 99, shape, np.int32)
        is_shared = k % 2 and position not in donate
        arrays.append(shared.setdefault(shape, array) if is_shared else array)
    return [*map(np.array, (0, k, 1 + k // 2)), *arrays]


def generate(seed):
    writer = Writer(seed)
    for name in [*["f", "g"][: writer.random.choice([0, 0, 0, 1, 1, 2])], "main"]:
        writer.function(name)
    shapes = [kind.shape for kind in writer.current.inputs]
    donate = tuple(position for position in range(3, 3 + len(shapes)) if writer.chance(0.4))
    calls = [_arguments(k, shapes, donate) for k in range(3)]
    return Case("\n".join(writer.lines) + "\n", calls, donate=donate, seed=seed)
