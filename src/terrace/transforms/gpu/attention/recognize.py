"""Recognises attention in a contraction's operands, whatever ops spell it, and changes nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from terrace.analysis import nests
from terrace.dialects import arith, linalg, tensor
from terrace.dialects import math as math_ops
from terrace.ir import Effects, Operation, Trait
from terrace.ir.affine import Dim, Expr, as_expr
from terrace.ir.types import BF16, DYNAMIC, F16, F32, Type
from terrace.transforms.gpu.attention import formulas
from terrace.transforms.gpu.attention.formulas import (
    BATCH,
    CASTS,
    DEPTH,
    KEY,
    ROW,
    WIDTH,
    Element,
    Formula,
    Number,
    Product,
    factor,
    operands,
)
from terrace.transforms.gpu.attention.scores import Expansion, Scores, scores_of
from terrace.transforms.gpu.attention.tracing import Reduction, Split, Tracer, shape_of

PANEL, _PIECE = 64, 8
"""The elements in a row of TMA's box, and in the 16 bytes that its addresses are multiples of."""
_WIDEST, _HIGHEST_RANK = 256, 5
_HALVES = F16, BF16
_LOWEST: dict[Type, float] = {
    F16: -65504.0,
    BF16: -(2 - 2**-7) * 2.0**127,
    F32: -(2 - 2**-23) * 2.0**127,
}


class Declined(Exception):
    """It is attention, but cannot be one kernel. The message says why."""


class Digit(NamedTuple):
    """A part of one of the second contraction's loops. Only the outermost may be DYNAMIC."""

    loop: int
    size: int
    stride: int


class Operand(NamedTuple):
    """Queries, keys or values: `scale` times numbers of 16 bits."""

    element: Element
    type: Type
    scale: float
    copy: tuple[list[int], float] | None = None
    """If TMA cannot read `element`: the loops of a copy, and its factor on the numbers."""


@dataclass(frozen=True)
class Attention:
    op: linalg.Generic
    """The second contraction."""
    tracer: Tracer
    loops: tuple[int, int]
    """Its loops over queries and over keys."""
    batch: Sequence[Digit]
    queries: Operand
    keys: Operand
    values: Operand
    result: Element
    scores: Scores
    hidden_is_zero: bool
    """A row whose scores are all minus infinity gives zeros, and not NaN."""


def recognize(op: linalg.Generic) -> Attention | None:
    """Raises `Declined` for attention that the kernel cannot take."""
    if not nests.is_contraction(op) or op.iterators.count(linalg.REDUCTION) != 1:
        return None
    *read, written = (each.positions for each in op.maps)
    for weights, values in read, read[::-1]:
        if weights is None or values is None or written is None:
            return None
        rows = [loop for loop in written if loop in weights and loop not in values]
        widths = [loop for loop in written if loop in values and loop not in weights]
        if rows and widths and (found := _with_loops(op, rows[-1], widths[-1])):
            return found
    return None


def _with_loops(op: linalg.Generic, row: int, width: int) -> Attention | None:
    sizes, key = nests.loop_sizes(op), op.iterators.index(linalg.REDUCTION)
    batch = [Digit(n, size, 1) for n, size in enumerate(sizes) if n not in (row, key, width)]
    while 0 not in sizes:
        tracer = Tracer([sizes[row], sizes[key], DYNAMIC, sizes[width], *(d.size for d in batch)])
        loops: dict[int, Expr] = {row: ROW, width: WIDTH}
        for number, digit in enumerate(batch, BATCH):
            loops[digit.loop] = loops.get(digit.loop, as_expr(0)) + Dim(number) * digit.stride
        result = Element(op.results[0], tuple(loops[n] for n in op.maps[-1].positions or ()))
        try:
            return _Matcher(tracer).attention(op, result, (row, key), batch)
        except Split as split:
            loop, size, stride = batch[place := split.loop - BATCH]
            outer = DYNAMIC if size == DYNAMIC else size // split.inner
            parts = Digit(loop, outer, stride * split.inner), Digit(loop, split.inner, stride)
            batch[place : place + 1] = parts
    return None


def _is(formula: Formula, number: float) -> bool:
    return isinstance(formula, Number) and formula.value == number


class _Matcher:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.expansion = tracer, Expansion(tracer)

    def attention(
        self, op: linalg.Generic, result: Element, loops: tuple[int, int], batch: list[Digit]
    ) -> Attention | None:
        second = self.tracer.reduction(result, KEY)
        if not second or not (factors := self._factors(second, ROW, WIDTH)):
            return None
        softmax, first = self._softmax(factors[0]), self.expansion.product
        if not softmax or not first or not (sides := self._factors(first, ROW, KEY)):
            return None
        if not any(isinstance(each, Product) for each in formulas.leaves(softmax[0])):
            return None
        depth, width = first.trips, self.tracer.size(WIDTH)
        self.tracer.sizes[DEPTH.position] = depth
        if not all(0 < size <= _WIDEST and size % _PIECE == 0 for size in (depth, width)):
            raise Declined(f"its heads' sizes are not constant multiples of 8 up to {_WIDEST}")
        if not (_is(first.start, 0) and _is(second.start, 0)):
            raise Declined("one of its sums does not start at zero")
        queries, keys = self._operand(sides[0], ROW, DEPTH), self._operand(sides[1], KEY, DEPTH)
        values, result = self._operand(factors[1], KEY, WIDTH), self._destination(result)
        if queries.type is not keys.type or values.scale != 1:
            raise Declined("its queries and keys differ in type, or its values are scaled")
        if factors[0].type not in _HALVES and result.type not in _HALVES:
            raise Declined("it keeps its weights and its result in more than 16 bits")
        if result.type not in (*_HALVES, F32):
            raise Declined(f"its result is {result.type}")
        if _escapes(first.op, op):
            raise Declined("something else uses its scores or its weights")
        scores = scores_of(softmax[0], queries.scale * keys.scale)
        return Attention(
            op, self.tracer, loops, batch, queries, keys, values, result, scores, softmax[1]
        )

    def _factors(self, sum: Reduction, left: Dim, right: Dim) -> tuple[Element, Element] | None:
        """A contraction's inputs: the one that only `left` runs along, then that of `right`."""
        factors = [(operands(x, arith.ExtF) or [x])[0] for x in operands(sum.term, arith.MulF)]
        found = [each for each in factors if isinstance(each, Element)]
        for x, y in (found, found[::-1]) if len(found) == 2 else ():
            if x.uses(left) and y.uses(right) and not (x.uses(right) or y.uses(left)):
                return x, y
        return None

    def _bare(self, formula: Formula) -> Formula:
        """Without the conversions round it. The kernel has its own roundings."""
        while inner := operands(formula := self.tracer.resolved(formula), *CASTS):
            formula = inner[0]
        return formula

    def _parts(self, formula: Formula, *kinds: type[Operation]) -> list[Formula]:
        return [self.tracer.resolved(each) for each in operands(self._bare(formula), *kinds)]

    def _scores(self, formula: Formula) -> Formula | None:
        found = self.expansion.expanded(formula)
        while found and (inner := operands(found, arith.ExtF)):
            found = inner[0]
        return Product(found.scale, F32) if isinstance(found, Product) else found

    def _softmax(self, weight: Formula) -> tuple[Formula, bool] | None:
        """The scores, and whether a row of minus infinity has weights of zero."""
        guard = None
        if (choice := self._parts(weight, arith.Select)) and _is(choice[1], 0):
            guard, weight = choice[0], choice[2]
        if not (quotient := self._quotient(weight)) or not (top := self._shifted(quotient[0])):
            return None
        (scores, largest), total, is_raised = top, quotient[1], False
        bounds = self._parts(total, arith.MaximumF)
        for other, known in (bounds, bounds[::-1]) if bounds else ():
            if _is(known, 1):
                total, is_raised = other, True
        sum = self.tracer.reduction(self._bare(total), KEY)
        if not sum or sum.kind != "add" or not _is(sum.start, 0) or self._shifted(sum.term) != top:
            return None
        most = self.tracer.reduction(largest, KEY)
        if (
            not most
            or most.kind not in ("maximumf", "maxnumf")
            or self._scores(most.term) != scores
        ):
            return None
        if not isinstance(most.start, Number):
            return None
        if most.start.value > _LOWEST.get(most.start.type, -math.inf):
            return None
        if math.isnan(most.start.value) or (guard and not self._is_all_hidden(guard, scores)):
            return None
        return scores, bool(guard) or (is_raised and math.isfinite(most.start.value))

    def _quotient(self, formula: Formula) -> Sequence[Formula]:
        sides = self._parts(formula, arith.MulF)
        for term, other in (sides, sides[::-1]) if sides else ():
            if (inverse := self._parts(other, arith.DivF)) and _is(inverse[0], 1):
                return term, inverse[1]
        return self._parts(formula, arith.DivF)

    def _shifted(self, formula: Formula) -> tuple[Formula, Formula] | None:
        """The two sides of exp(x - y)."""
        power = self._parts(formula, math_ops.Exp)
        if not power or not (sides := operands(self._bare(power[0]), arith.SubF)):
            return None
        scores = self._scores(sides[0])
        return (scores, self._bare(sides[1])) if scores else None

    def _is_all_hidden(self, guard: Formula, scores: Formula) -> bool:
        every = self.tracer.reduction(guard, KEY)
        if not every or every.kind != "and" or not isinstance(every.start, Number):
            return False
        test = self.tracer.resolved(every.term)
        if len(sides := operands(test, arith.CmpF)) != 2 or not every.start.value:
            return False
        assert isinstance(test, formulas.Applied) and isinstance(test.model, arith.CmpF)
        return test.model.predicate == "oeq" and any(
            _is(self._bare(known), -math.inf) and self._scores(other) == scores
            for other, known in (sides, sides[::-1])
        )

    def _sources(self, formula: Formula | None) -> Iterator[tuple[Element, float]]:
        """Ever earlier elements, each with the factor that makes this one of it."""
        scale = 1.0
        while formula:
            if isinstance(formula, Element):
                yield formula, scale
                formula = self.tracer.opened(formula)
            elif formula.type is F32 and (scaled := formulas.multiplier(formula)):
                formula, scale = scaled[0], scale * scaled[1]
            else:
                formula = next(iter(operands(formula, arith.ExtF)), None)

    def _operand(self, element: Element, row: Dim, last: Dim) -> Operand:
        sources = list(self._sources(element))
        type, scale = sources[-1][0].type, sources[-1][1]
        if type not in _HALVES:
            raise Declined(f"it multiplies {type}, and not f16 or bf16")
        for each, _ in reversed(sources):
            if each.type is type and self._fits(each, row, last):
                return Operand(each, type, scale)
        each, own = next(pair for pair in reversed(sources) if pair[0].indices is not None)
        batch = [n for n in range(BATCH, self.tracer.loops) if each.uses(Dim(n))]
        if len(loops := [*batch, row.position, last.position]) > _HIGHEST_RANK:
            raise Declined("one of its operands has too many dimensions for TMA")
        return Operand(each, type, scale, (loops, scale / own))

    def _destination(self, result: Element) -> Element:
        """The last place to which the result is only moved or narrowed, and that TMA can write."""
        best, each = None, result
        while each:
            is_view = not isinstance(each.tensor.producer, linalg.Generic)
            if not is_view and self._fits(each, ROW, WIDTH):
                best = each
            users = [use.op for use in each.tensor.uses if not isinstance(use.op, tensor.Dim)]
            is_near = len(users) == 1 and users[0].block is result.tensor.block
            each = self.tracer.moved_on(each, users[0]) if is_near else None
        if not best:
            raise Declined("TMA cannot write its result")
        return best

    def _fits(self, element: Element, row: Dim, last: Dim) -> bool:
        """Whether its boxes are aligned, and end where the loops do or are not ragged."""
        if not element.indices or len(element.indices) > _HIGHEST_RANK:
            return False
        (*outer, inner), length = element.indices, shape_of(element.tensor)[-1]
        tiled = [each for each in outer if factor(each, row) or factor(each, last)]
        if tiled != [row] or factor(inner, row) or length == DYNAMIC or length % _PIECE:
            return False
        terms, constant = self.tracer.exact(inner - last).linear
        is_aligned = all(step % _PIECE == 0 for step in (*terms.values(), constant))
        fills_panels = self.tracer.size(last) % PANEL == 0
        return inner is last or (last not in terms and is_aligned and fills_panels)


def _escapes(first: Operation, second: Operation) -> bool:
    """Whether anything lasting depends on `first`, other than through `second`."""
    pending, seen = [first], {first, second}
    while pending:
        op = pending.pop()
        if Trait.TERMINATOR in op.traits or op.all_effects() not in Effects.PARTIAL:
            return True
        for user in (user for value in op.values for user in value.users):
            user = next(
                (each for each in user.ancestors() if isinstance(each, linalg.Generic)), user
            )
            if user not in seen and not isinstance(user, tensor.Dim):
                seen.add(user)
                pending.append(user)
    return False
