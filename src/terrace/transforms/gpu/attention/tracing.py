"""Finds formulas by following an element back through generic ops, reshapes and slices.

Indices stay linear. If a reshape would divide a batch's loop, `Split` is raised, and the caller
starts again with two loops in its place.

An index that is just a loop runs over all of its dimension. Where a slice cuts a dimension, a
variable that is always 0 is added to the index, so that this stays true.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from terrace.analysis import nests
from terrace.analysis.shapes import Extent, same_size
from terrace.dialects import affine, arith, linalg, tensor
from terrace.dialects.mixed import Index, Reassociation
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.affine import Const, Dim, Expr, Symbol, as_expr
from terrace.ir.attributes import Elements, FloatAttr, IntegerAttr
from terrace.ir.types import DYNAMIC, INDEX, RankedTensorType
from terrace.transforms.gpu.attention import formulas
from terrace.transforms.gpu.attention.formulas import (
    BATCH,
    Applied,
    Element,
    Formula,
    Given,
    Number,
    Position,
)

Indices = tuple[Expr, ...]
LARGEST_FORMULA = 200
_LONGEST_SIZE = 4
"""How many ops may lie between a size and a scalar that is still taken for a sum of sizes."""


class Split(Exception):
    def __init__(self, loop: int, inner: int) -> None:
        self.loop, self.inner = loop, inner


class Reduction(NamedTuple):
    op: linalg.Generic
    kind: str
    start: Formula
    term: Formula
    trips: int
    """Or DYNAMIC."""


def shape_of(value: AnyValue) -> tuple[int, ...]:
    return value.typed(RankedTensorType).type.shape


class Tracer:
    """`sizes` are the loops' trip counts, or DYNAMIC."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes: list[int] = list(sizes)
        self.loops = len(sizes)
        self.symbols: list[AnyValue] = []
        self._zeros: dict[Hashable, Dim] = {}

    def size(self, loop: Dim) -> int:
        return self.sizes[loop.position]

    def exact(self, expr: Expr) -> Expr:
        """Without the variables that are 0."""
        dims = [Dim(n) if n < self.loops else 0 for n in range(len(self.sizes))]
        return expr.substitute(dims, [Symbol(n) for n in range(len(self.symbols))])

    def is_cut(self, expr: Expr) -> bool:
        return max(expr.dims, default=0) >= self.loops

    def _zero(self, *cause: Hashable) -> Dim:
        if cause not in self._zeros:
            self._zeros[cause] = Dim(len(self.sizes))
            self.sizes.append(1)
        return self._zeros[cause]

    def _symbol(self, index: Index) -> Expr:
        if (number := arith.constant_int(index)) is not None or isinstance(index, int):
            return Const(number or 0)
        found = next((n for n, each in enumerate(self.symbols) if same_size(each, index)), None)
        if found is None:
            self.symbols.append(index)
        return Symbol(len(self.symbols) - 1 if found is None else found)

    def resolved(self, formula: Formula) -> Formula:
        """Open an element until it is something else, or cannot be followed further."""
        while isinstance(formula, Element) and (inner := self.opened(formula)):
            if any(isinstance(e, Element) and e.indices is None for e in formulas.leaves(inner)):
                break
            formula = inner
        return formula

    def opened(self, element: Element) -> Formula | None:
        """What the op that makes an element computes it from."""
        at = element.indices
        match op := element.tensor.producer:
            case arith.Constant(value=Elements(splat=FloatAttr() | IntegerAttr() as splat)):
                return Number(splat)
            case tensor.ExpandShape():
                return Element(op.src, at and _joined(at, op.reassociation, op.result.type.shape))
            case tensor.CollapseShape():
                return Element(op.src, at and self._parted(at, op.reassociation, op.src))
            case tensor.ExtractSlice():
                return Element(op.source, None if at is None else self._sliced(op, at))
            case linalg.Generic() if nests.is_elementwise(op):
                loops = self._loops(op, element, None)
                return self._body(
                    op, loops, op.body.entry.terminator.operands[element.tensor.index]
                )
            case _:
                return None

    def reduction(self, formula: Formula, loop: Dim) -> Reduction | None:
        """An element as a reduction along one loop, if it is one."""
        if not isinstance(formula, Element) or formula.uses(loop):
            return None
        op, index = formula.tensor.producer, formula.tensor.index
        if not isinstance(op, linalg.Generic) or op.iterators.count(linalg.REDUCTION) != 1:
            return None
        combiners = nests.combiners(op) if nests.is_regular(op) else None
        if not combiners or not (loops := self._loops(op, formula, loop)):
            return None
        term = self._body(op, loops, combiners[index].term)
        start = self.resolved(Element(op.outputs[index], formula.indices))
        count = nests.loop_sizes(op)[op.iterators.index(linalg.REDUCTION)]
        return term and Reduction(op, combiners[index].kind, start, term, count)

    def moved_on(self, element: Element, user: Operation) -> Element | None:
        """Where the element lands in the result of an op that only moves or narrows elements."""
        at = element.indices or ()
        match user:
            case tensor.CollapseShape():
                found = _joined(at, user.reassociation, shape_of(user.src))
            case tensor.ExpandShape():
                found = self._parted(at, user.reassociation, user.result)
            case linalg.Generic(inputs=[source], results=[_]) if source is element.tensor:
                body, (read, written) = user.body.entry, (each.positions for each in user.maps)
                value = body.terminator.operands[0]
                narrows = isinstance(value.producer, arith.TruncF)
                value = value.producer.operands[0] if value.producer and narrows else value
                is_plain = value is body.arguments[0] and len(nests.computation(user)) == narrows
                if not (is_plain and nests.is_elementwise(user) and user.maps[0].is_permutation):
                    return None
                found = tuple(at[(read or ()).index(loop)] for loop in written or ())
            case _:
                return None
        return Element(user.values[0], found) if found else None

    def _parted(self, at: Indices, groups: Reassociation, fine: AnyValue) -> Indices | None:
        found = list[Expr]()
        for index, group in zip(at, groups, strict=True):
            inner = list[Expr]()
            for dim in reversed(group[1:]):
                if not (parts := self._divided(index, shape_of(fine)[dim])):
                    return None
                index = parts[0]
                inner.append(parts[1])
            found += [index, *reversed(inner)]
        return tuple(found)

    def _divided(self, index: Expr, by: int) -> tuple[Expr, Expr] | None:
        """The quotient and the remainder, if both are linear."""
        terms, constant = self.exact(index).linear
        if by <= 0 or not all(isinstance(x, Dim) and step > 0 for x, step in terms.items()):
            return None
        high, low, reach = as_expr(constant // by), as_expr(constant % by), constant % by
        for loop, step in terms.items():
            assert isinstance(loop, Dim)
            size = self.size(loop)
            if step % by == 0:
                high += loop * (step // by)
            elif size != DYNAMIC and size * step <= by:
                low, reach = low + loop * step, reach + (size - 1) * step
            elif loop.position >= BATCH and by % step == 0:
                if not self.is_cut(index) if size == DYNAMIC else size * step % by == 0:
                    raise Split(loop.position, by // step)
                return None
            else:
                return None
        cuts = index - self.exact(index)
        return (high + cuts, low + cuts) if reach < by else None

    def _sliced(self, op: tensor.ExtractSlice, at: Indices) -> Indices | None:
        if (kept := op.slice.kept_dims(op.result.type.shape)) is None:
            return None
        found = list[Expr]()
        for dim, (offset, size, stride) in enumerate(zip(*op.slice, strict=True)):
            if (step := arith.constant_int(stride)) is None:
                return None
            index = self._symbol(offset) + (at[kept.index(dim)] * step if dim in kept else 0)
            is_whole = dim not in kept or same_size(size, Extent(op.source, dim))
            found.append(index if is_whole else index + self._zero(op, dim))
        return tuple(found)

    def _loops(self, op: linalg.Generic, element: Element, inner: Expr | None) -> Indices | None:
        """An op's loops where it makes an element. A body that may fault cannot be done without."""
        positions = op.maps[len(op.inputs) + element.tensor.index].positions
        if element.indices is None or positions is None or Effects.FAULT in op.all_effects():
            return None
        known = dict(zip(positions, element.indices, strict=True))
        return tuple(known.get(loop, inner or Const(0)) for loop in range(len(op.iterators)))

    def _body(self, op: linalg.Generic, loops: Indices | None, wanted: AnyValue) -> Formula | None:
        known: dict[AnyValue, Formula | None] = dict.fromkeys(op.body.entry.arguments)
        for (value, map), argument in zip(nests.inputs(op), op.body.entry.arguments, strict=False):
            if isinstance(value.type, RankedTensorType):
                known[argument] = Element(value, self._mapped(op, map.results, loops))
            else:
                known[argument] = self._outer(value)

        def formula(value: AnyValue) -> Formula | None:
            return known[value] if value in known else self._outer(value)

        for inner in op.body.entry:
            if isinstance(inner, tensor.Extract):
                at = [
                    self._taken(op, inner, dim, formula(x), loops)
                    for dim, x in enumerate(inner.indices)
                ]
                found = tuple(filter(None, at))
                is_known = loops is not None and len(found) == len(at)
                known[inner.result] = Element(inner.operands[0], found if is_known else None)
            elif isinstance(inner, linalg.LoopIndex):
                known[inner.result] = (
                    Position(self.exact(loops[inner.dim]), INDEX) if loops else None
                )
            else:
                made = self._computed(inner, [formula(each) for each in inner.operands])
                known.update(dict.fromkeys(inner.values, made))
        return formula(wanted)

    def _mapped(
        self, op: Operation, exprs: Sequence[Expr], loops: Indices | None
    ) -> Indices | None:
        if loops is None or not all(isinstance(x, Dim) for e in exprs for x in e.linear.terms):
            return None
        return tuple(
            each.substitute(loops) + (0 if isinstance(each, Dim | Const) else self._zero(op, each))
            for each in exprs
        )

    def _taken(
        self,
        op: linalg.Generic,
        read: tensor.Extract,
        dim: int,
        index: Formula | None,
        loops: Indices | None,
    ) -> Expr | None:
        """One index of a `tensor.extract` in a body."""
        if not loops or not index or (expr := formulas.linear(index)) is None:
            return None
        counter, written = read.indices[dim].producer, op.maps[-1].positions or ()
        if isinstance(counter, linalg.LoopIndex) and counter.dim in written:
            count = Extent(op.outputs[-1], written.index(counter.dim))
            if same_size(count, Extent(read.operands[0], dim)):
                return loops[counter.dim]
        return expr if isinstance(expr, Const) else expr + self._zero(read, dim)

    def _computed(self, op: Operation, given: Sequence[Formula | None]) -> Formula | None:
        found = [each for each in given if each]
        if len(found) < len(given) or len(op.values) != 1:
            return None
        match op:
            case arith.Constant(value=FloatAttr() | IntegerAttr() as number):
                return Number(number)
            case affine.Apply(map=map) if not map.symbols:
                exprs = [expr for each in found if (expr := formulas.linear(each))]
                (result,) = map.results
                is_linear = len(exprs) == len(found) and all(
                    isinstance(x, Dim) for x in result.linear.terms
                )
                return Position(result.substitute(exprs), INDEX) if is_linear else None
            case arith.Elementwise() if op.all_effects() is Effects.PURE:
                made = formulas.applied(op, found)
                return None if isinstance(made, Applied) and made.size > LARGEST_FORMULA else made
            case _:
                return None

    def _outer(self, value: AnyValue, depth: int = 0) -> Formula | None:
        """Sizes are small enough to reason about. Any other scalar is only passed on."""
        op = value.producer
        if isinstance(op, tensor.Dim):
            return Position(self._symbol(value), INDEX)
        is_sum = isinstance(op, arith.IndexCast | arith.AddI | arith.SubI) and depth < _LONGEST_SIZE
        if op and (is_sum or isinstance(op, arith.Constant)):
            made = self._computed(op, [self._outer(each, depth + 1) for each in op.operands])
            if isinstance(made, Position | Number):
                return made
        return Given(value) if nests.is_number(value.type) else None


def _joined(at: Indices, groups: Reassociation, fine: Sequence[int]) -> Indices | None:
    found = list[Expr]()
    for first, *rest in groups:
        index = at[first]
        for dim in rest:
            if fine[dim] == DYNAMIC:
                return None
            index = index * fine[dim] + at[dim]
        found.append(index)
    return tuple(found)
