"""Following a tensor's elements back through the ops that only move or count them.

torch-mlir spells `x[:, i] = y` as a scatter with one row of indices for each element of `y`. Traced
back, that one loop over rows falls into a loop for each dimension of `y`, and all but one column of
indices turn out to count those loops. No IR changes until `read`.

    indices[row, 0] = row floordiv 8        row = (m, n)
    indices[row, 1] = i[row mod 8]     =>   indices[row, 0] is m, and indices[row, 1] is i[n]
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from terrace.analysis.shapes import Combined, Extent, Size, measured, trace
from terrace.dialects import affine, arith, linalg, tensor
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Value
from terrace.ir.affine import Const, Dim, Symbol
from terrace.ir.types import DYNAMIC, I64, INDEX, IntegerType, RankedTensorType, Type
from terrace.transforms.indices import add, materialize, multiply


class Product(NamedTuple):
    """A size, as a number times sizes that are known only at run time."""

    number: int
    unknowns: tuple[Size, ...] = ()

    @staticmethod
    def of(*sizes: Size) -> "Product":
        number, unknowns, pending = 1, list[Size](), list(reversed(sizes))
        while pending:
            size = trace(pending.pop())
            if isinstance(size, int):
                number *= size
            elif factors := _factors(size):
                pending += reversed(factors)
            else:
                unknowns.append(size)
        return Product(number, tuple(unknowns))

    def over(self, divisor: "Product") -> "Product | None":
        """The quotient, if there is certainly no remainder."""
        left = list(self.unknowns)
        for unknown in divisor.unknowns:
            if unknown not in left:
                return None
            left.remove(unknown)
        exact = divisor.number > 0 and self.number % divisor.number == 0
        return Product(self.number // divisor.number, tuple(left)) if exact else None

    def computed(self, b: Builder) -> Index:
        return multiply(b, self.number, *(materialize(b, size) for size in self.unknowns))


_ONE = Product(1)


def _factors(size: Size) -> Sequence[Size]:
    if isinstance(size, Combined):
        return size.parts if size.operator == "*" else ()
    op = size.owner if isinstance(size, Value) else None
    if isinstance(op, affine.Apply) and len(op.inputs) == 1:
        terms, constant = op.map.results[0].linear
        if not constant and len(terms) == 1:
            [(atom, factor)] = terms.items()
            return (factor, op.inputs[0]) if factor > 0 and isinstance(atom, Dim | Symbol) else ()
    return _sizes_in(size) if isinstance(size, Value) else ()


def _sizes_in(value: AnyValue) -> list[Size]:
    """The sizes that a value is the product of. Other factors could be negative, and give none."""
    found, pending = list[Size](), [value]
    while pending:
        op = (each := pending.pop()).owner
        if isinstance(op, arith.MulI | arith.IndexCast) and each.type in (INDEX, I64):
            pending += op.operands
        elif isinstance(op, tensor.Dim) and (extent := measured(op)):
            found.append(extent)
        elif (number := arith.constant_int(each) or 0) > 0:
            found.append(number)
        else:
            return []
    return found


@dataclass(eq=False)
class Loop:
    """It counts from 0 up to `size`. Tracing may split it into an outer and an inner loop."""

    size: Product
    parts: "tuple[Loop, ...]" = ()


Place = tuple[Loop, ...] | int
"""An index: a constant, or the number of the trip of some nested loops."""


class Element(NamedTuple):
    tensor: AnyValue
    places: tuple[Place, ...]


Origin = Element | Place
"""A scalar. One that is a `Place` is an integer that equals that index."""


def over_dimension(value: AnyValue, dim: int) -> Place:
    """A new loop over one dimension, unless that has size 1."""
    size = Product.of(Extent(value, dim))
    return 0 if size == _ONE else (Loop(size),)


def loops_of(*origins: Origin) -> list[Loop]:
    """The loops that they vary with, as far as those are split by now, from the outermost."""
    places = [p for x in origins for p in (x.places if isinstance(x, Element) else [x])]
    found = dict[Loop, None]()
    pending = [loop for p in reversed(places) if not isinstance(p, int) for loop in reversed(p)]
    while pending:
        if (loop := pending.pop()).parts:
            pending += reversed(loop.parts)
        else:
            found[loop] = None
    return list(found)


def read(b: Builder, origin: Origin, type: Type, indices: Mapping[Loop, Index]) -> AnyValue:
    """The scalar, in the trip where each loop has its index."""
    if isinstance(origin, Element):
        at = [read(b, place, INDEX, indices) for place in origin.places]
        return b.add(tensor.Extract(origin.tensor, at)).result
    if isinstance(origin, int):
        return arith.constant(b, origin, type)
    outermost, *others = loops_of(origin)
    number = indices[outermost]
    for loop in others:
        number = add(b, multiply(b, number, loop.size.computed(b)), indices[loop])
    number = arith.as_value(b, number)
    return number if type is INDEX else b.add(arith.IndexCast(number, type)).result


def origin_of(value: AnyValue, places: Iterable[Place]) -> Origin:
    """The earliest thing that an element equals. Each loop must run over a whole dimension."""
    found: Origin = Element(value, tuple(places))
    is_whole = True
    while isinstance(found, Element):
        earlier: Origin | None = None
        match op := found.tensor.owner:
            case tensor.Cast() if isinstance(op.source.type, RankedTensorType):
                earlier = Element(op.source, found.places)
            case tensor.ExpandShape():
                earlier = _before_expansion(op, found.places)
            case tensor.CollapseShape():
                earlier = _before_collapse(op, found.places, is_whole)
            case tensor.Concat():
                earlier = _in_part(op, found.places)
            case tensor.InsertSlice():
                earlier = _in_source_or_dest(op, found.places)
            case linalg.Structured():
                if (earlier := _computed(op, found)) is None:
                    return _without_idle_loops(op, found)
                is_whole = False
            case _:
                pass
        if earlier is None:
            break
        found = earlier
    return found


def _size(place: Place) -> Product:
    sizes = [loop.size for loop in loops_of(place)]
    return Product(math.prod(s.number for s in sizes), tuple(u for s in sizes for u in s.unknowns))


def _divide(place: Place, divisor: Product) -> tuple[Place, Place] | None:
    """The quotient and the remainder, if loops can be split to give them."""
    if isinstance(place, int):
        return (0, 0) if place == 0 else None
    outer, inner = loops_of(place), list[Loop]()
    while divisor != _ONE:
        if not outer:
            return None
        loop = outer.pop()
        if rest := divisor.over(loop.size):
            inner.insert(0, loop)
            divisor = rest
        elif rest := loop.size.over(divisor):
            loop.parts = Loop(rest), Loop(divisor)
            outer += loop.parts
        else:
            return None
    return tuple(outer) or 0, tuple(inner) or 0


def _before_expansion(op: tensor.ExpandShape, places: Sequence[Place]) -> Element | None:
    joined: list[Place] = []
    for group in op.reassociation:
        first, *others = [dim for dim in group if op.result.type.shape[dim] != 1] or group[:1]
        if others and places[first] != 0 and isinstance(places[first], int):
            return None
        if any(_size(places[d]).over(Product.of(op.sizes[d])) != _ONE for d in others):
            return None
        parts = [places[dim] for dim in (first, *others)]
        loops = tuple(loop for part in parts for loop in loops_of(part))
        if len(set(loops)) < len(loops):  # A diagonal.
            return None
        joined.append(loops or places[first])
    return Element(op.src, tuple(joined))


def _before_collapse(
    op: tensor.CollapseShape, places: Sequence[Place], is_whole: bool
) -> Element | None:
    """`is_whole` says that the loops of each place run over all of its dimension."""
    shape = op.src.type.shape
    parted: list[Place] = [0] * len(shape)
    for group, place in zip(op.reassociation, places, strict=True):
        first, *others = [dim for dim in group if shape[dim] != 1] or group[:1]
        known = [shape[dim] for dim in group if shape[dim] != DYNAMIC]
        alone = is_whole and len(known) == len(group) - 1 and _size(place).over(Product.of(*known))
        for dim in reversed(others):
            size = alone if alone and shape[dim] == DYNAMIC else Product.of(Extent(op.src, dim))
            if not (both := _divide(place, size)):
                return None
            place, parted[dim] = both
        parted[first] = place
    return Element(op.src, tuple(parted))


def _in_part(op: tensor.Concat, places: Sequence[Place]) -> Element | None:
    at = places[op.dim]
    for part in op.inputs:
        if not isinstance(at, int) or at < 0 or (size := part.type.shape[op.dim]) == DYNAMIC:
            break
        if at < size:
            return Element(part, (*places[: op.dim], at, *places[op.dim + 1 :]))
        at -= size
    return None


def _in_source_or_dest(op: tensor.InsertSlice, places: Sequence[Place]) -> Element | None:
    within: list[Place] = []
    for place, offset, size, stride in zip(places, *op.slice, strict=True):
        if stride != 1 or not isinstance(offset, int):
            return None
        if isinstance(place, int) and isinstance(size, int):
            if not offset <= place < offset + size:
                return Element(op.dest, tuple(places))
            within.append(place - offset)
        elif (
            not isinstance(place, int)
            and not offset
            and _size(place).over(Product.of(size)) == _ONE
        ):
            within.append(place)
        else:
            return None
    return Element(op.source, tuple(within)) if op.source.type.rank == len(within) else None


def _writing_trip(op: linalg.Structured, element: Element) -> dict[int, Place] | None:
    """Each loop's index in the trip that writes an element, if just one trip does."""
    written, trip = op.maps[len(op.inputs) + element.tensor.index], dict[int, Place]()
    shape = element.tensor.typed(RankedTensorType).type.shape
    for expr, place, size in zip(written.results, element.places, shape, strict=True):
        if isinstance(expr, Dim) and expr.position not in trip:
            trip[expr.position] = place
        elif size != 1:
            return None
    return trip if len(trip) == len(op.iterators) and len(op.results) == len(op.outputs) else None


def _computed(op: linalg.Structured, element: Element) -> Origin | None:
    """What the body yields, if it only reads, and takes indices apart."""
    if (trip := _writing_trip(op, element)) is None:
        return None
    body, known = op.body.entry, dict[AnyValue, Origin | None]()

    def meaning(value: AnyValue) -> Origin | None:
        return known[value] if value in known else arith.constant_int(value)

    def place(value: AnyValue) -> Place | None:
        return None if isinstance(found := meaning(value), Element) else found

    for value, each, argument in zip(op.inputs, op.maps, body.arguments, strict=False):
        if not isinstance(value.type, RankedTensorType):
            known[argument] = meaning(value) if value.type is argument.type else None
        elif all(isinstance(expr, Dim | Const) for expr in each.results):
            places = (
                trip[e.position] if isinstance(e, Dim) else e.linear.constant for e in each.results
            )
            known[argument] = Element(value, tuple(places))
    for inner in body:
        match inner:
            case linalg.LoopIndex():
                known[inner.result] = trip[inner.dim]
            case arith.IndexCast() if (at := place(inner.operand)) is not None:
                known[inner.result] = at if _fits(at, inner.result.type) else None
            case arith.DivSI() | arith.DivUI() | arith.RemSI() | arith.RemUI():
                at, sizes = place(inner.lhs), _sizes_in(inner.rhs)
                if at is not None and sizes and (both := _divide(at, Product.of(*sizes))):
                    known[inner.result] = both[type(inner) in (arith.RemSI, arith.RemUI)]
            case tensor.Extract() if not op.defines(inner.tensor):
                indices = tuple(at for at in map(place, inner.indices) if at is not None)
                if len(indices) == len(inner.indices):
                    known[inner.result] = Element(inner.tensor, indices)
            case _:
                pass
    return meaning(body.terminator.operands[element.tensor.index])


def _fits(place: Place, type: Type) -> bool:
    if type in (INDEX, I64) or not isinstance(type, IntegerType):
        return True
    size = Product(abs(place) + 1) if isinstance(place, int) else _size(place)
    return not size.unknowns and size.number <= 1 << (type.width - 1)


def _without_idle_loops(op: linalg.Structured, element: Element) -> Element:
    """Along a loop that the body takes no notice of, the first element stands for all."""
    if _writing_trip(op, element) is None:
        return element
    noticed = {index.dim for index in op.find(linalg.LoopIndex)}
    for argument, each in zip(op.body.entry.arguments, op.maps, strict=False):
        noticed |= each.used_dims if argument.uses else set[int]()
    written = op.maps[len(op.inputs) + element.tensor.index].results
    places = (p if e.dims & noticed else 0 for e, p in zip(written, element.places, strict=True))
    return Element(element.tensor, tuple(places))
