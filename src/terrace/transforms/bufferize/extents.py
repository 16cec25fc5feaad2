"""Symbolic sizes, and boxes of elements: enough to prove slices equal, nested or disjoint.

Every test answers True only if it holds for all values of the symbols.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from terrace import limits
from terrace.dialects import affine, arith, tensor
from terrace.dialects.mixed import Index, Slice
from terrace.ir import AnyValue, Operation
from terrace.ir.affine import Dim, Symbol
from terrace.ir.types import DYNAMIC, INDEX, RankedTensorType

_MOST_TERMS = 8
"""A longer sum becomes one symbol, so that a long chain of additions stays cheap."""
_LARGEST_FACTOR = 2**31
"""So does one with huge numbers: `i + 2**64` differs from `i` here, but not when it runs."""
_ARITHMETIC = "arith.addi", "arith.subi", "arith.muli"


class Dimension(NamedTuple):
    """The symbol for a tensor's size, which is never negative."""

    tensor: AnyValue
    axis: int


@dataclass(frozen=True, slots=True)
class Sum:
    """Multiples of symbols, plus a constant."""

    terms: frozenset[tuple[Hashable, int]]
    constant: int = 0


Size = int | Sum


def symbol(key: Hashable) -> Sum:
    return Sum(frozenset([(key, 1)]))


def add(x: Size, y: Size, times: int = 1) -> Size:
    """`x + y * times`."""
    if isinstance(y, int):
        return x + y * times if isinstance(x, int) else Sum(x.terms, x.constant + y * times)
    terms, constant = ({}, x) if isinstance(x, int) else (dict(x.terms), x.constant)
    for key, factor in y.terms:
        terms[key] = terms.get(key, 0) + factor * times
    kept = frozenset(term for term in terms.items() if term[1])
    constant += y.constant * times
    return Sum(kept, constant) if kept else constant


def multiply(x: Size, y: Size) -> Size:
    if isinstance(y, int):
        return add(0, x, y)
    return add(0, y, x) if isinstance(x, int) else symbol(frozenset([x, y]))


def at_most(x: Size, y: Size) -> bool:
    gap = add(y, x, -1)
    if isinstance(gap, int):
        return gap >= 0
    return gap.constant >= 0 and all(isinstance(k, Dimension) and f > 0 for k, f in gap.terms)


class Range(NamedTuple):
    offset: Size
    size: Size
    stride: Size = 1

    @property
    def end(self) -> Size | None:
        """One past the last element, if the range is known to ascend."""
        if self.stride == 1:
            return add(self.offset, self.size)
        if not isinstance(self.stride, int) or self.stride < 1:
            return None
        return add(add(self.offset, self.size, self.stride), 1 - self.stride)

    @property
    def may_repeat(self) -> bool:
        """Whether the stride may be 0, which makes all its elements the same one."""
        return not (at_most(1, self.stride) or at_most(self.stride, -1))

    def part(self, inner: "Range") -> "Range":
        stride = 1 if inner.size == 1 else multiply(self.stride, inner.stride)
        return Range(add(self.offset, multiply(inner.offset, self.stride)), inner.size, stride)

    def misses(self, other: "Range") -> bool:
        mine, theirs = self.end, other.end
        if mine is None or theirs is None:
            return False
        if at_most(mine, other.offset) or at_most(theirs, self.offset):
            return True
        gap, stride = add(self.offset, other.offset, -1), self.stride  # Interleaved ranges.
        return stride == other.stride and isinstance(gap, int) and _uneven(gap, stride)

    def holds(self, inner: "Range") -> bool:
        if self == inner:
            return True
        mine, theirs = self.end, inner.end
        if self.stride != 1 or mine is None or theirs is None:
            return False
        return at_most(self.offset, inner.offset) and at_most(theirs, mine)


def _uneven(gap: int, stride: Size) -> bool:
    return isinstance(stride, int) and gap % stride != 0


Box = tuple[Range, ...]


def disjoint(x: Box, y: Box) -> bool:
    return any(p.misses(q) for p, q in zip(x, y, strict=True))


def contains(outer: Box, inner: Box) -> bool:
    return all(p.holds(q) for p, q in zip(outer, inner, strict=True))


def joined(x: Box, y: Box) -> Box | None:
    """One box for two that lie side by side."""
    different = [axis for axis in range(len(x)) if x[axis] != y[axis]]
    if len(different) != 1:
        return None if different else x
    (axis,) = different
    for first, second in (x[axis], y[axis]), (y[axis], x[axis]):
        if first.stride == second.stride == 1 and first.end == second.offset:
            return (*x[:axis], Range(first.offset, add(first.size, second.size)), *x[axis + 1 :])
    return None


def hull(x: Box, y: Box) -> Box | None:
    """A box round two, if along each axis they are equal or their ends are numbers."""
    ranges: list[Range] = []
    for p, q in zip(x, y, strict=True):
        match p.offset, p.end, q.offset, q.end:
            case int(start), int(end), int(other_start), int(other_end):
                first = min(start, other_start)
                ranges.append(Range(first, max(end, other_end) - first))
            case _ if p == q:
                ranges.append(p)
            case _:
                return None
    return tuple(ranges)


def _is_simple(size: Size) -> bool:
    if isinstance(size, int):
        return abs(size) <= limits.ELEMENTS
    is_small = all(abs(factor) <= _LARGEST_FACTOR for _, factor in size.terms)
    return is_small and _is_simple(size.constant) and len(size.terms) <= _MOST_TERMS


class Extents:
    """The symbolic values of one function's indices, and the sizes of its tensors."""

    def __init__(self) -> None:
        self._indices: dict[AnyValue, Size] = {}
        self._shapes: dict[AnyValue, tuple[Size, ...]] = {}

    def index(self, index: Index) -> Size:
        if isinstance(index, int):
            return index
        if index not in self._indices:
            self._indices[index] = symbol(index)
        return self._indices[index]

    def shape(self, value: AnyValue) -> tuple[Size, ...]:
        """Empty for an unranked tensor."""
        if value not in self._shapes:
            self.set_shape(value, ())
        return self._shapes[value]

    def set_shape(self, value: AnyValue, sizes: Sequence[Size]) -> None:
        static = value.type.shape if isinstance(value.type, RankedTensorType) else ()
        if len(sizes) != len(static):
            sizes = [symbol(Dimension(value, axis)) for axis in range(len(static))]
        pairs = zip(static, sizes, strict=True)
        self._shapes[value] = tuple(size if fixed == DYNAMIC else fixed for fixed, size in pairs)

    def box(self, part: Slice) -> Box:
        ranges = (map(self.index, each) for each in zip(*part, strict=True))
        return tuple(Range(o, size, 1 if size == 1 else stride) for o, size, stride in ranges)

    def whole(self, value: AnyValue) -> Box:
        return tuple(Range(0, size) for size in self.shape(value))

    def define(self, op: Operation) -> None:
        """Learn what an op's index result is. Ops must come in an order of definition."""
        is_index = len(op.values) == 1 and op.values[0].type is INDEX
        if is_index and (size := self._evaluate(op)) is not None and _is_simple(size):
            self._indices[op.values[0]] = size

    def _evaluate(self, op: Operation) -> Size | None:
        if isinstance(op, arith.Constant):
            return arith.constant_int(op.result)
        if isinstance(op, tensor.Dim):
            axis, shape = self.index(op.index), self.shape(op.source)
            return shape[axis] if isinstance(axis, int) and 0 <= axis < len(shape) else None
        if isinstance(op, arith.Binary) and op.name in _ARITHMETIC:
            x, y = self.index(op.lhs), self.index(op.rhs)
            if op.name == "arith.muli":
                return multiply(x, y) if isinstance(x, int) or isinstance(y, int) else None
            return add(x, y, 1 if op.name == "arith.addi" else -1)
        if not isinstance(op, affine.Mapping):
            return None
        inputs = tuple(map(self.index, op.inputs))
        if not isinstance(op, affine.Apply):
            return symbol((op.name, op.map, inputs))
        terms, constant = op.map.results[0].linear
        total: Size = constant
        for atom, factor in terms.items():
            if isinstance(atom, Dim | Symbol):
                term = inputs[atom.position + isinstance(atom, Symbol) * op.map.dims]
            else:
                term = symbol((atom, op.map.dims, inputs))
            total = add(total, term, factor)
        return total
