"""The table of the kinds of computation that a program is made of."""

from collections.abc import Callable
from typing import NamedTuple

from generated.models.numbers import DTYPES

NUMBERS = tuple(element for element in DTYPES if element != "i1")
FOR_NAMED_OPS = tuple(element for element in NUMBERS if element != "index")


class Step(NamedTuple):
    write: Callable
    """Takes the program and a tensor, adds ops, and returns the last tensor that they make."""
    share: float
    ranks: tuple | None
    """None if it makes an argument for itself."""
    elements: tuple
    needs_data: bool
    """Its tensor has no size of 0."""
    needs_exact: bool
    """A small error in its tensor could make a large one."""
    rounds: bool
    keeps_type: bool
    is_pattern: bool
    """It is many ops, as a layer of a model is."""

    def suits(self, x):
        if (self.needs_data and 0 in x.shape) or (self.needs_exact and x.error):
            return False
        return x.rank in self.ranks and x.element in self.elements


STEPS = []


def step(share, ranks=(0, 1, 2, 2, 2, 3, 3, 4), elements=tuple(DTYPES), **facts):
    """Add a step with this share of all steps. A rank that is given twice is twice as likely."""
    defaults = dict.fromkeys(Step._fields[4:], False)

    def register(write):
        STEPS.append(Step(write, share, ranks, elements, **defaults | facts))
        return write

    return register


def _choose(p, steps):
    steps = [each for each in steps if p.numbers.may_round or not each.rounds]
    return p.rng.choices(steps, [s.share * (p.patterns if s.is_pattern else 1) for s in steps])[0]


def any_step(p):
    """On the latest tensor that suits it, at times on an earlier one, or else on a new argument."""
    chosen = _choose(p, p.steps)
    if chosen.ranks is None:
        return chosen.write(p, None)
    is_new_chain = p.counts and p.chance(0.25)
    if not is_new_chain and (fitting := [x for x in p.made if chosen.suits(x)]):
        return chosen.write(p, fitting[-1] if p.chance(p.chained) else p.rng.choice(fitting))
    element = p.element if p.element in chosen.elements else p.rng.choice(chosen.elements)
    sizes = p.sizes(p.rng.choice(chosen.ranks), least=chosen.needs_data)
    return chosen.write(p, p.keep(p.argument(sizes, element)))


def exact_step_of_same_type(p, x):
    fitting = [each for each in STEPS if each.keeps_type and not each.rounds and each.suits(x)]
    return _choose(p, fitting).write(p, x)
