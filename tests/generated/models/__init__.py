"""Seeded programs of the kind that models are made of, with inputs.

Each is a few `steps`, mostly in a chain. Importing a module of steps adds them to the table.
"""

import random

from generated.case import Case
from generated.models import contractions, control, convolutions, elementwise, reductions, shapes
from generated.models.numbers import DTYPES, Numbers
from generated.models.program import Program
from generated.models.steps import any_step

__all__ = [
    "contractions",
    "control",
    "convolutions",
    "elementwise",
    "generate",
    "reductions",
    "shapes",
]

_MOST_ELEMENTS = {40: 5, 400: 6, 4_000: 4, 40_000: 3, 200_000: 1}
_STEPS = {1: 9, 2: 6, 3: 3, 5: 1.5, 9: 0.5}
_NUMBERS = {Numbers.WHOLE: 7, Numbers.WITH_NAN: 1, Numbers.WITH_INFINITIES: 1, Numbers.FRACTIONS: 2}
"""Each table gives the share of each choice."""


def generate(seed):
    rng = random.Random(seed)
    most_elements, steps, numbers = (
        rng.choices(list(table), list(table.values()))[0]
        for table in (_MOST_ELEMENTS, _STEPS, _NUMBERS)
    )
    element = rng.choice(["f32"] * 10 + ["f16", "bf16", *DTYPES])
    p = Program(rng, most_elements, rng.choice([0, 0, 0, 0, 0.3, 1]), element, numbers)
    for _ in range(steps):
        any_step(p)
    results = [t for t in p.made if t.name not in p.used or p.chance(0.05)] or p.made[-1:]
    p.function("@main", [tensor for tensor, _ in p.arguments], results)
    text = "".join(p.functions)
    strict = numbers is Numbers.FRACTIONS or p.chance(0.1)
    donates = p.chance(0.2)
    return Case(
        text,
        [[data for _, data in p.arguments]],
        [t.error * max(t.bound, 1) for t in results],
        strict,
        tuple(i for i in range(len(p.arguments)) if donates and p.chance(0.5)),
        seed,
        needs_signed_zeros=strict and "numf" not in text,  # `maxnumf` may take either zero.
    )
