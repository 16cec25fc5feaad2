"""Computes formulas for a warp group's tile of queries and keys."""

from collections.abc import Mapping

from terrace.dialects import arith, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Expr
from terrace.ir.types import F32, I32, I64, INDEX, Type, VectorType, element_type
from terrace.transforms.gpu import warpgroups
from terrace.transforms.gpu.attention.formulas import (
    KEY,
    ROW,
    Applied,
    Comparison,
    Element,
    Formula,
    Given,
    Number,
    Position,
    Product,
    factor,
)
from terrace.transforms.gpu.attention.operands import Placed, Point
from terrace.transforms.indices import multiply

_FAR = 1 << 29
"""No tile reaches so far, so a comparison of anything larger may as well use this."""


def spread(b: Builder, value: AnyValue, shape: tuple[int, ...]) -> AnyValue:
    return b.add(vector.Broadcast(value, VectorType(shape, element_type(value.type)))).result


def converted(b: Builder, value: AnyValue, element: Type) -> AnyValue:
    """A vector of floats, one of whose two types is f32."""
    type = value.typed(VectorType).type
    if type.element is element:
        return value
    widens = getattr(element, "width", 0) > getattr(type.element, "width", 0)
    return b.add((arith.ExtF if widens else arith.TruncF)(value, type.with_element(element))).result


def clamped(b: Builder, index: Index, low: Index, high: Index) -> AnyValue:
    above = b.add(arith.MaxSI(arith.as_value(b, index), arith.as_value(b, low))).result
    return b.add(arith.MinSI(above, arith.as_value(b, high))).result


class TileBuilder:
    """`corner` is the tile's first query and key, and `products` holds their unscaled products."""

    def __init__(
        self, b: Builder, corner: Point, products: AnyValue, loads: Mapping[Element, Placed]
    ) -> None:
        self.b, self._corner, self._products, self._loads = b, corner, products, loads
        self._shape, self._made = products.typed(VectorType).type.shape, dict[Formula, AnyValue]()

    def value(self, formula: Formula) -> AnyValue:
        if formula not in self._made:
            self._made[formula] = self._computed(formula)
        return self._made[formula]

    def _computed(self, formula: Formula) -> AnyValue:
        b, type = self.b, VectorType(self._shape, formula.type)
        match formula:
            case Number():
                return arith.constant(b, formula.value, type)
            case Given(value):
                return spread(b, value, self._shape)
            case Product(scale):
                value = self._products
                if scale != 1:
                    value = b.add(arith.MulF(value, self.value(Number.of(scale, F32)))).result
                return converted(b, value, type.element)
            case Element():
                return self._loaded(self._loads[formula])
            case Position(expr):
                terms = self._terms(expr, self._corner.index(b, expr), I64, 1)
                value = b.add(arith.AddI(*terms)).result
                cast = arith.IndexCast if formula.type is INDEX else arith.TruncI
                return value if formula.type is I64 else b.add(cast(value, type)).result
            case Comparison(expr, holds):
                return self.compared(expr, self._corner.index(b, expr), holds)
            case Applied(model=model):
                given = [self.value(each) for each in formula.operands]
                made = model.create(given, model.segments, [type], dict(model.properties))
                return b.add(made).values[0]

    def compared(self, expr: Expr, first: Index, holds: bool = True) -> AnyValue:
        """Where `expr` is at least 0, if it is `first` at the corner."""
        is_near = max(abs(factor(expr, loop)) for loop in (ROW, KEY)) * max(self._shape) < _FAR
        first = clamped(self.b, first, -_FAR, _FAR) if is_near else first
        sides = self._terms(expr, first, I32 if is_near else I64, -1)
        return self.b.add(arith.CmpI("sge" if holds else "slt", *sides)).result

    def _terms(self, expr: Expr, first: Index, type: Type, sign: int) -> tuple[AnyValue, AnyValue]:
        """What depends on the query, and `sign` times the rest.

        With `first` among the queries, each thread would keep all its keys' numbers in registers.
        """
        b, (rows, keys) = self.b, self._shape
        start = b.add(arith.IndexCast(arith.as_value(b, multiply(b, first, sign)), type)).result
        across = self._ramp((1, keys), sign * factor(expr, KEY), type)
        across = b.add(arith.AddI(across, spread(b, start, (1, keys)))).result
        down = self._ramp((rows, 1), factor(expr, ROW), type)
        return spread(b, down, self._shape), spread(b, across, self._shape)

    def _ramp(self, shape: tuple[int, int], step: int, element: Type) -> AnyValue:
        b, type = self.b, VectorType(shape, element)
        if step == 0:
            return arith.constant(b, 0, type)
        steps = b.add(vector.Step(VectorType((type.size,), INDEX))).result
        steps = b.add(vector.ShapeCast(steps, VectorType(shape, INDEX))).result
        steps = b.add(arith.IndexCast(steps, type)).result
        return (
            steps if step == 1 else b.add(arith.MulI(steps, arith.constant(b, step, type))).result
        )

    def _loaded(self, place: Placed) -> AnyValue:
        dims = [
            next((dim for dim, each in enumerate(place.indices) if factor(each, loop)), None)
            for loop in (ROW, KEY)
        ]
        if dims == [None, None]:
            return spread(self.b, self._corner.load(self.b, place).result, self._shape)
        at = self._corner.indices(self.b, place)
        return warpgroups.read_ragged(self.b, place.buffer, at, dims, self._shape).result
