"""Linear inequalities over unbounded integers, and a quick, incomplete way to prove others."""

import math
from collections import ChainMap
from collections.abc import Generator, Hashable, Mapping
from contextlib import contextmanager
from typing import NamedTuple

_MOST_GOALS = 120
"""How many consequences one proof may try before it gives up."""


class Interval(NamedTuple):
    low: float
    high: float


UNBOUNDED = Interval(-math.inf, math.inf)


class Form:
    """Multiples of unknowns, which may be anything hashable, plus a constant."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Mapping[Hashable, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    @staticmethod
    def of(number: "Form | int") -> "Form":
        return number if isinstance(number, Form) else Form({}, number)

    @property
    def shape(self) -> Hashable:
        """The same for forms that differ only in their constant."""
        return frozenset(self.terms.items())

    def __add__(self, other: "Form | int") -> "Form":
        other, terms = Form.of(other), dict(self.terms)
        for unknown, factor in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + factor
        return Form({x: f for x, f in terms.items() if f}, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Form":
        return Form(
            {x: f * factor for x, f in self.terms.items() if factor}, self.constant * factor
        )

    def __sub__(self, other: "Form | int") -> "Form":
        return self + other * -1

    def __neg__(self) -> "Form":
        return self * -1

    def reduced(self) -> "Form":
        """The smallest form that is at least 0 for the same integers: 2x - 1 gives x - 1."""
        by = math.gcd(*self.terms.values())
        if by <= 1:
            return self
        return Form({x: f // by for x, f in self.terms.items()}, self.constant // by)


class Inequalities:
    """Forms that are known to be at least 0, in nested scopes."""

    def __init__(self) -> None:
        self._least: ChainMap[Hashable, int] = ChainMap()
        """By a form's shape, the least that its terms can add up to."""
        self._mentions: ChainMap[Hashable, tuple[Form, ...]] = ChainMap()

    @contextmanager
    def scope(self) -> Generator[None]:
        """What is assumed inside is forgotten afterwards."""
        saved = self._least, self._mentions
        self._least, self._mentions = self._least.new_child(), self._mentions.new_child()
        try:
            yield
        finally:
            self._least, self._mentions = saved

    def limits(self, unknown: Hashable) -> Interval:
        """What holds of an unknown without any assumption."""
        return UNBOUNDED

    def assume(self, *forms: Form) -> None:
        for form in map(Form.reduced, forms):
            if not form.terms or self._lowest(form) >= 0:
                continue
            self._least[form.shape] = -form.constant
            for unknown in form.terms if len(form.terms) > 1 else ():
                self._mentions[unknown] = (form, *self._mentions.get(unknown, ())[:_MOST_GOALS])

    def interval(self, form: Form) -> Interval:
        return Interval(self._lowest(form), -self._lowest(-form))

    def _lowest(self, form: Form) -> float:
        total: float = 0
        for unknown, factor in form.terms.items():
            low, high = self.limits(unknown)
            sign = 1 if factor > 0 else -1
            assumed = self._least.get(frozenset([(unknown, sign)]), -math.inf)
            total += abs(factor) * max(assumed, low if factor > 0 else -high)
        return max(total, self._least.get(form.shape, -math.inf)) + form.constant

    def proves(self, *forms: Form) -> bool:
        """Whether each form is certainly at least 0."""
        return all(map(self._proves, forms))

    def _proves(self, form: Form) -> bool:
        # A goal holds if it is a positive multiple of a known form plus another goal that holds.
        goals, seen = [form.reduced()], set[Hashable]()
        for goal in goals:
            if self._lowest(goal) >= 0:
                return True
            for unknown, wanted in goal.terms.items():
                for known in self._mentions.get(unknown, ()):
                    if wanted * (given := known.terms[unknown]) < 0 or len(goals) > _MOST_GOALS:
                        continue
                    rest = (goal * abs(given) - known * abs(wanted)).reduced()
                    if (key := (rest.shape, rest.constant)) not in seen:
                        seen.add(key)
                        goals.append(rest)
        return False
