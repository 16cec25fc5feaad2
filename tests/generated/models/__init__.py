"""Seeded programs of the kind that models are made of, with inputs.

Each is a few `steps`, mostly in a chain. Importing a module of steps adds them to the table.
"""

import random
from typing import NamedTuple

from generated.case import Case
from generated.models import (
    contractions,
    control,
    convolutions,
    elementwise,
    layers,
    nests,
    reductions,
    repeats,
    shapes,
)
from generated.models.miniature import Miniature
from generated.models.numbers import DTYPES, Numbers
from generated.models.program import HUGE, LARGE, MEDIUM, SMALL, Program
from generated.models.steps import STEPS, any_step

__all__ = [
    "contractions",
    "control",
    "convolutions",
    "elementwise",
    "generate",
    "generate_graph",
    "generate_large",
    "generate_miniature",
    "layers",
    "nests",
    "reductions",
    "repeats",
    "shapes",
]

_LARGE_EVERY, _GRAPH_EVERY = 16, 32
_NUMBERS = {Numbers.WHOLE: 7, Numbers.WITH_NAN: 1, Numbers.WITH_INFINITIES: 1, Numbers.FRACTIONS: 2}


class _Scale(NamedTuple):
    """Each table gives the share of each choice."""

    most_elements: dict
    steps: dict
    dynamic_share: dict
    patterns: float
    """How much more often than their shares say the steps of many ops are chosen."""


_SMALL = _Scale({40: 8, 400: 6, 4_000: 3, 40_000: 2}, {1: 7, 2: 3}, {0: 14, 0.3: 2, 1: 1}, 0.2)
_LARGE = _Scale(
    {400: 3, 4_000: 4, 40_000: 4, 200_000: 1},
    {1: 2, 2: 3, 3: 3, 5: 2, 9: 1},
    {0: 6, 0.3: 1, 1: 1},
    2,
)
_GRAPH = _Scale({4_000: 1, 40_000: 2, 200_000: 3}, {5: 2, 8: 2, 12: 1}, {0: 5, 0.2: 1}, 1)
_MINIATURE = _Scale({1_000: 1, 4_000: 1}, {3: 1, 6: 1}, {0: 3, 0.3: 1}, 2)
_SUMS = _Scale({2_000: 1}, {10: 1, 14: 1}, {0: 3, 0.1: 1}, 1)
_USUAL = elementwise.binary, reductions.reduction, contractions.contraction, shapes.transpose


def generate(seed):
    """Mostly a program of a step or two, since compiling is what takes the time."""
    if seed % _GRAPH_EVERY == _GRAPH_EVERY - 1:
        return generate_graph(seed)
    return _generate(seed, _SMALL if seed % _LARGE_EVERY else _LARGE)


def generate_large(seed):
    return _generate(seed, _LARGE)


def generate_graph(seed):
    """Long programs that branch. Those of even seeds are compiled as if they were large."""
    if seed % 2:
        return _generate_alike(seed)
    return _generate_sums(seed) if seed % 4 else generate_miniature(seed)


def generate_miniature(seed):
    return _finished(*_started(seed, _MINIATURE), seed, returned=0.3, kind=Miniature)


def _generate_alike(seed):
    """Many steps of few kinds, on tensors of few sizes, so that like groups meet and share."""
    p, steps = _started(seed, _GRAPH)
    usual = [each for each in STEPS if each.write in _USUAL and p.chance(0.7)]
    exact = [each for each in STEPS if not each.rounds]
    p.steps = [*usual, *p.rng.sample(STEPS, 2), p.rng.choice(exact)]
    p.counts = [p.rng.choice(kind) for kind in (SMALL, MEDIUM, SMALL + LARGE, LARGE + 3 * HUGE)]
    p.chained = 0.4
    return _finished(p, steps, seed, returned=0.3)


def _generate_sums(seed):
    """Many reductions of matrices side by side, so that split ones stand among whole ones."""
    p, steps = _started(seed, _SUMS)
    for _ in range(steps):
        kinds = (SMALL[2:], LARGE[:8]) if p.chance(0.25) else (MEDIUM[6:], SMALL[2:] + MEDIUM)
        x = p.argument([p.size(p.rng.choice(kind)) for kind in kinds], p.element)
        reductions.reduction(p, x, [1])
    return _finished(p, 2, seed, returned=0.3, kind=Miniature)


def _generate(seed, scale):
    return _finished(*_started(seed, scale), seed, returned=0.05)


def _started(seed, scale):
    """An empty program, and how many steps it is to take."""
    rng = random.Random(seed)
    most_elements, steps, dynamic_share, numbers = (
        rng.choices(list(table), list(table.values()))[0] for table in (*scale[:3], _NUMBERS)
    )
    element = rng.choice(["f32"] * 10 + ["f16", "bf16", *DTYPES])
    p = Program(rng, most_elements, dynamic_share, element, numbers, scale.patterns, STEPS)
    return p, steps


def _finished(p, steps, seed, returned, kind=Case):
    """`returned` is the share of the tensors that are results although something uses them."""
    for _ in range(steps):
        any_step(p)
    results = [t for t in p.made if t.name not in p.used or p.chance(returned)] or p.made[-1:]
    p.function("@main", [tensor for tensor, _ in p.arguments], results)
    text = "".join(p.functions)
    strict = p.numbers is Numbers.FRACTIONS or p.chance(0.1)
    donates = p.chance(0.2)
    donate = tuple(i for i in range(len(p.arguments)) if donates and p.chance(0.5))
    exactly = None if strict and "numf" not in text else 0  # `maxnumf` may take either zero.
    tolerances = [t.error * max(t.bound, 1) or exactly for t in results]
    return kind(text, [[data for _, data in p.arguments]], tolerances, strict, donate, seed)
