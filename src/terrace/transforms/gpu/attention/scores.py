"""The formula of the scores that go into a softmax, and which keys it is sure to hide."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from terrace.dialects import arith
from terrace.ir import Block
from terrace.ir.affine import Expr
from terrace.ir.attributes import Elements
from terrace.ir.types import F32, I1
from terrace.transforms.gpu.attention import formulas
from terrace.transforms.gpu.attention.formulas import (
    CASTS,
    DEPTH,
    KEY,
    ROW,
    Applied,
    Comparison,
    Element,
    Formula,
    Number,
    Position,
    Product,
    factor,
    leaves,
    operands,
)
from terrace.transforms.gpu.attention.tracing import LARGEST_FORMULA, Reduction, Tracer

_DEEPEST = 24
_SAMPLES = Block([I1, F32]).arguments
_SELECT = arith.Select(_SAMPLES[0], _SAMPLES[1], _SAMPLES[1])
_ADD = arith.AddF(_SAMPLES[1], _SAMPLES[1])


@dataclass(frozen=True)
class Scores:
    """A score is `gain` times `formula`, or times `inside` where `diagonal` is at least 0."""

    formula: Formula
    inside: Formula
    gain: float = 1.0
    diagonal: Expr | None = None
    """Where it is negative, a finite product gives a score of minus infinity."""
    is_added: bool = False
    """There, a product that is not finite may still give NaN."""

    @property
    def loads(self) -> list[Element]:
        return list(dict.fromkeys(x for x in leaves(self.formula) if isinstance(x, Element)))


def _choice(condition: Formula, yes: Formula, no: Formula) -> Formula:
    return Applied((_SELECT.name, frozenset[None]()), (condition, yes, no), yes.type, _SELECT)


class Expansion:
    """Writes scores out in full, down to one contraction and to what must be loaded."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._known = tracer, dict[Element, Formula | None]()
        self._source: Element | None = None
        self.product: Reduction | None = None

    def expanded(self, formula: Formula, depth: int = 0) -> Formula | None:
        if isinstance(formula, Element):
            if formula not in self._known:
                self._known[formula] = self._element(formula, depth)
            return self._known[formula]
        if not isinstance(formula, Applied):
            return formula
        parts = [part for each in formula.operands if (part := self.expanded(each, depth))]
        if len(parts) < len(formula.operands):
            return None
        made = formulas.applied(formula.model, parts)
        return None if isinstance(made, Applied) and made.size > LARGEST_FORMULA else made

    def _element(self, element: Element, depth: int) -> Formula | None:
        if element.indices is None:
            return None
        is_large = element.uses(ROW) and element.uses(KEY)
        if is_large and self._source in (None, element):
            found = self._tracer.reduction(element, DEPTH)
            if found and found.kind == "add" and operands(found.term, arith.MulF):
                self._source, self.product = element, found
                return Product(1.0, element.type)
        inner = self._tracer.opened(element) if depth < _DEEPEST else None
        made = self.expanded(inner, depth + 1) if inner else self._pattern(element)
        # What is small is computed once, by another kernel, unless it needs no memory at all.
        is_cheap = not isinstance(made, Applied) or not any(
            isinstance(x, Element) for x in leaves(made)
        )
        if made and (is_large or is_cheap):
            return made
        return element if _is_readable(element) else made

    def _pattern(self, element: Element) -> Formula | None:
        """A constant that counts, or one that is the same on either side of a diagonal."""
        constant = arith.constant_value(element.tensor)
        if not isinstance(constant, Elements):
            return None
        data, at = constant.array(), [self._tracer.exact(each) for each in element.indices or ()]
        if data.ndim == 1 and data.size > 1 and element.type in formulas.WHOLE_NUMBERS:
            first = int(data[0])
            counts = abs(first) < data.size << 8 and (data == first + np.arange(data.size)).all()
            return Position(at[0] + first, element.type) if counts else None
        if set(at) != {ROW, KEY} or data.ndim != 2 or not data.size:
            return None
        data = data if at[0] is ROW else data.T
        bits = data.view(f"u{data.itemsize}")
        is_seen = bits == bits[-1, 0]
        offset = int(is_seen[0].sum() - 1 if is_seen[0, 0] else is_seen[:, 0].sum() - len(bits))
        rows, keys = (np.arange(int(size)) for size in data.shape)
        is_inside: NDArray[np.bool_] = keys <= rows[:, None] + offset
        if not ((is_seen & is_inside) | ((bits == bits[0, -1]) & ~is_inside)).all():
            return None
        seen, hidden = (Number.of(each.item(), element.type) for each in (data[-1, 0], data[0, -1]))
        if element.type is I1 and seen != hidden:
            return Comparison(ROW - KEY + offset, bool(seen.value))
        return _choice(Comparison(ROW - KEY + offset, True), seen, hidden)


def _is_readable(element: Element) -> bool:
    """Whether a transfer can read a tile of it."""
    steps = [(factor(each, ROW), factor(each, KEY)) for each in element.indices or ()]
    steps = [step for step in steps if any(step)]
    return len(set(steps)) == len(steps) and set(steps) <= {(1, 0), (0, 1)}


def _is_tame(formula: Formula) -> bool:
    """Whether it is neither NaN nor plus infinity, if products are finite."""
    if isinstance(formula, Number):
        return formula.value < math.inf
    parts = operands(formula, arith.AddF, *CASTS) or operands(formula, arith.Select)[1:]
    return isinstance(formula, Product) or (bool(parts) and all(map(_is_tame, parts)))


def _hides(formula: Formula) -> bool:
    """Whether it is minus infinity, if products are finite."""
    if isinstance(formula, Number):
        return formula.value == -math.inf
    if terms := operands(formula, arith.AddF):
        return any(map(_hides, terms)) and all(_hides(x) or _is_tame(x) for x in terms)
    parts = operands(formula, *CASTS) or operands(formula, arith.Select)[1:]
    parts = parts or (formulas.multiplier(formula) or ())[:1]
    return bool(parts) and all(map(_hides, parts))


def _only_scale(formula: Formula) -> float | None:
    """The scale, if this is a scaled product and no more."""
    if isinstance(formula, Product):
        return formula.scale
    parts = operands(formula, arith.AddF, *CASTS)
    rest = [each for each in parts if not (isinstance(each, Number) and each.value == 0)]
    return _only_scale(rest[0]) if len(rest) == 1 else None


def _assuming(formula: Formula, diagonal: Expr, is_inside: bool) -> Formula:
    def decided(leaf: Formula) -> Formula:
        if isinstance(leaf, Comparison) and leaf.expr is diagonal:
            return Number.of(leaf.holds == is_inside, I1)
        return leaf

    return formulas.rebuilt(formula, decided)


def scores_of(formula: Formula, scale: float) -> Scores:
    """`scale` is what was taken off the queries and the keys."""
    formula = formulas.rebuilt(
        formula, lambda x: Product(x.scale * scale, x.type) if isinstance(x, Product) else x
    )
    raw, lowest = Product(1.0, F32), Number.of(-math.inf, F32)
    if gain := _only_scale(formula):
        return Scores(raw, raw, gain)
    for diagonal in dict.fromkeys(x.expr for x in leaves(formula) if isinstance(x, Comparison)):
        inside, outside = (_assuming(formula, diagonal, each) for each in (True, False))
        if (factor(diagonal, ROW), factor(diagonal, KEY)) != (1, -1) or not _hides(outside):
            continue
        is_added = any(isinstance(each, Product) for each in leaves(outside))
        if gain := _only_scale(inside):
            hidden = formulas.applied(_ADD, [raw, lowest]) if is_added else lowest
            masked = _choice(Comparison(diagonal, True), raw, hidden)
            return Scores(masked, raw, gain, diagonal, is_added)
        return Scores(formula, inside, 1.0, diagonal, is_added)
    return Scores(formula, formula)
