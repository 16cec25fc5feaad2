"""Running a generic op's scalar body on a whole register tile."""

from collections.abc import Sequence
from typing import NamedTuple

from terrace.analysis import nests
from terrace.dialects import affine, arith, cf, linalg, tensor, vector
from terrace.ir import AnyValue, Builder, Operation, Trait
from terrace.ir.affine import AffineMap, Dim, Symbol
from terrace.ir.types import INDEX, VectorType, dtype_of, element_type
from terrace.transforms.indices import add
from terrace.transforms.vectorize.access import Place, Spread, reversed_lanes, transfer_read

_OUTER_PRODUCT = tuple(AffineMap.selecting(3, dims) for dims in ((0, 2), (2, 1), (0, 1)))


class Ramp(NamedTuple):
    """An index that moves evenly from lane to lane."""

    first: AnyValue
    step: int


def obstacle(op: linalg.Generic) -> Operation | None:
    """The first op of the body that has no form on vectors."""
    for inner in op.walk()[1:-1]:
        if isinstance(inner, affine.Apply):
            known = all(isinstance(a, Dim | Symbol) for a in inner.map.results[0].linear.terms)
        else:
            known = Trait.ELEMENTWISE in inner.traits or isinstance(
                inner, arith.Constant | linalg.LoopIndex | tensor.Extract | cf.Assert
            )
        if not known or not all(nests.is_number(value.type) for value in inner.values):
            return inner
    return None


class Body:
    """What does not vary across the tile stays a scalar, and is computed once."""

    def __init__(self, b: Builder, place: Place) -> None:
        self._b, self._place = b, place
        self._spreads: dict[AnyValue, Spread] = {}
        self._ramps: dict[AnyValue, Ramp] = {}

    def run(self, op: linalg.Generic, elements: Sequence[Spread | None]) -> list[Spread]:
        """`elements` has None for the arguments that the body does not use."""
        block = op.body.entry
        pairs = zip(block.arguments, elements, strict=True)
        self._spreads.update((argument, x) for argument, x in pairs if x)
        if nests.sums_pairs(op):  # Whole words are broadcast, as the instruction takes them.
            self._spreads.update(
                (x, self._place.whole(self._b, self._get(x))) for x in block.arguments
            )
        elif nests.is_contraction(op) and (product := self._outer_product(op)):
            return [product]
        for inner in block:
            if inner is not block.last:
                self._add(inner)
        return [self._get(value) for value in block.terminator.operands]

    def _get(self, value: AnyValue) -> Spread:
        return self._spreads.get(value) or Spread(value)

    def _outer_product(self, op: linalg.Generic) -> Spread | None:
        b, place, block = self._b, self._place, op.body.entry
        x, y, total = map(self._get, block.arguments)
        if {(each.by_row, each.by_lane) for each in (x, y)} != {(True, False), (False, True)}:
            return None
        *casts, product, _ = nests.computation(op)
        for cast in casts:
            self._add(cast)
        row, column = sorted(map(self._get, product.operands), key=lambda x: x.by_row)
        type = VectorType((1, place.width), element_type(row.value.type))
        rhs = b.add(vector.ShapeCast(row.value, type)).result
        iterators = (linalg.PARALLEL, linalg.PARALLEL, linalg.REDUCTION)
        contract = vector.Contract(column.value, rhs, total.value, _OUTER_PRODUCT, iterators)
        return Spread(b.add(contract).result, True, True)

    def _add(self, op: Operation) -> None:
        operands = [self._get(value) for value in op.operands]
        by_row, by_lane = any(x.by_row for x in operands), any(x.by_lane for x in operands)
        if isinstance(op, linalg.LoopIndex):
            self._spreads[op.result] = self._index(op)
        elif not (by_row or by_lane):
            self._clone(op, [x.value for x in operands], False, False)
        elif isinstance(op, cf.Assert):
            holds = self._b.add(vector.Reduction("and", operands[0].value, None)).result
            self._clone(op, [holds], False, False)
        elif isinstance(op, tensor.Extract):
            self._spreads[op.result] = Spread(self._gather(op), False, True)
        elif isinstance(op, affine.Apply):
            self._spreads[op.result] = self._linear(op, by_row, by_lane)
        else:
            stretched = [self._place.stretch(self._b, x, by_row, by_lane) for x in operands]
            self._clone(op, stretched, by_row, by_lane)
        if by_lane and not by_row:
            self._follow_ramp(op)

    def _clone(
        self, op: Operation, operands: Sequence[AnyValue], by_row: bool, by_lane: bool
    ) -> None:
        new = self._b.add(op.clone(dict(zip(op.operands, operands, strict=True))))
        for old, value in zip(op.values, new.values, strict=True):
            value.retype(self._place.type(old.type, by_row, by_lane))
            self._spreads[old] = Spread(value, by_row, by_lane)

    def _index(self, op: linalg.LoopIndex) -> Spread:
        b, place = self._b, self._place
        start = Spread(arith.as_value(b, place.starts[op.dim]))
        by_row, by_lane = op.dim == place.rows, op.dim == place.lanes
        if not (by_row or by_lane):
            return start
        count = place.height if by_row else place.width
        steps: AnyValue = b.add(vector.Step(VectorType((count,), INDEX))).result
        if by_row:
            steps = b.add(vector.ShapeCast(steps, place.type(INDEX, True, False))).result
        else:
            self._ramps[op.result] = Ramp(start.value, 1)
        total = b.add(arith.AddI(place.stretch(b, start, by_row, by_lane), steps)).result
        return Spread(total, by_row, by_lane)

    def _linear(self, op: affine.Apply, by_row: bool, by_lane: bool) -> Spread:
        b, type = self._b, self._place.type(INDEX, by_row, by_lane)
        total = arith.constant(b, op.map.results[0].linear.constant, type)
        for value, factor in _terms(op):
            term = self._place.stretch(b, self._get(value), by_row, by_lane)
            term = b.add(arith.MulI(term, arith.constant(b, factor, type))).result
            total = b.add(arith.AddI(total, term)).result
        return Spread(total, by_row, by_lane)

    def _follow_ramp(self, op: Operation) -> None:
        """A ramp plus something uniform is a ramp; 64-bit casts keep one too."""
        if isinstance(op, affine.Apply):
            terms = _terms(op)
        elif isinstance(op, (arith.AddI, arith.SubI, arith.IndexCast)):
            signs = 1, -1 if isinstance(op, arith.SubI) else 1
            terms = list(zip(op.operands, signs, strict=False))
        else:
            return
        varying = [(value, factor) for value, factor in terms if self._get(value).by_lane]
        wide = dtype_of(op.values[0].type).itemsize == 8
        if wide and len(varying) == 1 and (ramp := self._ramps.get(varying[0][0])):
            firsts = {v: self._get(v).value for v in op.operands} | {varying[0][0]: ramp.first}
            if not any(isinstance(first.type, VectorType) for first in firsts.values()):
                first = self._b.add(op.clone(firsts)).values[0]
                self._ramps[op.values[0]] = Ramp(first, ramp.step * varying[0][1])

    def _gather(self, op: tensor.Extract) -> AnyValue:
        b, width = self._b, self._place.width
        indices = [self._get(index) for index in op.indices]
        varying = [dim for dim, index in enumerate(indices) if index.by_lane]
        ramp = self._ramps.get(op.indices[varying[0]]) if len(varying) == 1 else None
        if ramp and abs(ramp.step) == 1:
            lowest = arith.as_value(b, add(b, ramp.first, min(ramp.step, 0) * (width - 1)))
            starts = [lowest if index.by_lane else index.value for index in indices]
            row = transfer_read(b, op.tensor, starts, [Dim(varying[0])], [width])
            return row if ramp.step == 1 else reversed_lanes(b, row)

        def in_lane(index: Spread, lane: int) -> AnyValue:
            if not index.by_lane:
                return index.value
            return b.add(vector.Extract(index.value, (), (lane,), INDEX)).result

        elements = [
            b.add(tensor.Extract(op.tensor, [in_lane(index, lane) for index in indices])).result
            for lane in range(width)
        ]
        return b.add(vector.FromElements(elements, VectorType((width,), op.result.type))).result


def _terms(op: affine.Apply) -> list[tuple[AnyValue, int]]:
    terms = op.map.results[0].linear.terms
    return [(atom.evaluate(op.inputs, op.inputs[op.map.dims :]), f) for atom, f in terms.items()]
