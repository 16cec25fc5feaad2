"""What is known of a program's integers at each point of it.

During a `walk`, each integer has a `Form`: its signed value, in terms of unknowns such as
arguments, sizes and loop indices. An op that might wrap round gives a new unknown. Loop bounds,
branch conditions and assertions that have been passed are the inequalities to argue from.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import cast

from terrace import limits
from terrace.analysis.linear import UNBOUNDED, Form, Inequalities, Interval
from terrace.analysis.shapes import Combined, Extent, Size, loop_extents, measured, trace
from terrace.dialects import affine, arith, cf, gpu, linalg, math, memref, scf, tensor
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Operation, Value
from terrace.ir.affine import Expr
from terrace.ir.attributes import Elements, ResourceElements
from terrace.ir.types import (
    DYNAMIC,
    I1,
    I32,
    I64,
    INDEX,
    IntegerType,
    RankedTensorType,
    ShapedType,
    Type,
    width_of,
)

_LARGEST_SIZE = limits.ELEMENTS
"""No array that exists is longer than the address space."""
_MOST_READ = 2**20
"""The elements of a larger constant are weights, not indices."""
_MOST_CONDITIONS = 32
"""How many parts of a condition, joined by `and`, `or` and `not`, are taken into account."""
_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def _is_number(type: Type) -> bool:
    return type is INDEX or (isinstance(type, IntegerType) and type.width > 1)


def _limits(type: Type) -> Interval:
    half = 2 ** (width_of(type) - 1)
    return Interval(-half, half - 1)


def _trips_matter(op: linalg.Structured) -> bool:
    """Whether its body can gain from knowing that it runs, and for which indices."""
    types = (value.type for value in op.operands)
    is_dynamic = any(isinstance(t, ShapedType) and DYNAMIC in t.shape for t in types)
    return is_dynamic or bool(op.find(linalg.LoopIndex))


class Ranges(Inequalities):
    """The forms of integers, and the inequalities that hold at the current point of a `walk`."""

    def __init__(self) -> None:
        super().__init__()
        self._forms: dict[AnyValue | Extent, Form] = {}
        self._elements: dict[AnyValue, Interval] = {}
        """What holds of all the elements of a tensor of integers."""

    def limits(self, unknown: Hashable) -> Interval:
        if isinstance(unknown, Extent):
            return Interval(0, _LARGEST_SIZE)
        return _limits(value.type) if (value := _as_value(unknown)) else UNBOUNDED

    def form(self, size: Size) -> Form:
        """An integer, or a size of a tensor or a buffer."""
        if isinstance(size, Value):
            number = arith.constant_int(size) if _is_number(size.type) else None
            return self._forms.get(size, Form({size: 1})) if number is None else Form.of(number)
        if isinstance(size, int):
            return Form.of(size)
        assert isinstance(size, Extent)
        if size not in self._forms:
            self._forms[size] = self._size_form(size)
        return self._forms[size]

    def _size_form(self, extent: Extent) -> Form:
        size = trace(extent)
        if isinstance(size, Extent) and isinstance(op := size.value.owner, tensor.Reshape):
            given = op.shape.owner
            size = given.elements[size.dim] if isinstance(given, tensor.FromElements) else size
        if not isinstance(size, Combined):
            return Form({size: 1}) if isinstance(size, Extent) else self.form(size)
        total, *parts = map(self.form, size.parts)
        for part in parts:
            if size.operator == "+":
                total += part
            elif (product := _product(total, part)) is None:
                return Form({extent: 1})
            else:
                total = product
        return total

    def evaluate(
        self, expr: Expr, dims: Sequence[Form], symbols: Sequence[Form] = ()
    ) -> Form | None:
        """The form of an affine expression, unless it multiplies or divides by an unknown."""
        found: Form | int | None = expr.evaluate(dims, symbols, self._compute)
        return None if found is None else Form.of(found)

    def _compute(
        self, operator: str, lhs: Form | int | None, rhs: Form | int | None
    ) -> Form | None:
        if lhs is None or rhs is None:
            return None
        x, y = Form.of(lhs), Form.of(rhs)
        if operator in ("+", "*"):
            return x + y if operator == "+" else _product(x, y)
        # A ceildiv may be rewritten as the floordiv of a sum, which must not wrap round either.
        dividends = [x, x + y - 1] if operator == "ceildiv" else [x]
        fits = all(self._fits(dividend, INDEX) for dividend in dividends)
        return self._divide(operator, x, y) if fits else None

    def _divide(self, operator: str, x: Form, y: Form) -> Form | None:
        if y.terms or (by := y.constant) <= 0:
            return None
        if operator == "ceildiv":
            x += by - 1
        # The unknown is named after the division, so equal divisions have equal forms.
        quotient = Form({(x.shape, x.constant, by): 1}) if x.terms else Form.of(x.constant // by)
        remainder = x - quotient * by
        low, high = self.interval(x)
        self._bound(quotient * by, low - (by - 1), high)
        self.assume(remainder, -remainder + (by - 1))
        return remainder if operator == "mod" else quotient

    def _bound(self, form: Form, low: float, high: float) -> None:
        if low != UNBOUNDED.low:
            self.assume(form - int(low))
        if high != UNBOUNDED.high:
            self.assume(-form + int(high))

    def _fits(self, form: Form, type: Type) -> bool:
        low, high = _limits(type)
        return self.proves(form - int(low), -form + int(high))

    def _enter(self, block: Block) -> None:
        """Assume what holds whenever `block` runs."""
        if block.region is None or block is not block.region.entry:
            return
        match op := block.parent:
            case scf.For() if not op.unsignedCmp:
                self._count(block.arguments[0], op.lower, op.upper, op.step)
            case scf.Forall():
                for index, bounds in zip(block.arguments, op.bounds, strict=False):
                    self._count(index, *bounds)
            case scf.Parallel():
                for bounds in zip(block.arguments, op.lower, op.upper, op.steps, strict=True):
                    self._count(*bounds)
            case scf.If():
                self.suppose(op.condition, block.region is op.then_region)
            case gpu.Launch():
                for index, size in zip(block.arguments[:6], op.grid_and_block, strict=True):
                    self._count(index, 0, size, 1)
                for argument, size in zip(block.arguments[6:12], op.grid_and_block, strict=True):
                    self._forms[argument] = self.form(size)
            case linalg.Structured():
                if _trips_matter(op):
                    self.loop_indices(op)
                for argument, input in zip(block.arguments, op.inputs, strict=False):
                    if input in self._elements:
                        self._bound(self.form(argument), *self._elements[input])
            case tensor.Generate() | tensor.Pad():
                for dim, index in enumerate(block.arguments):
                    self._count(index, 0, Extent(op.result, dim), 1)
            case _:
                pass

    def loop_indices(self, op: linalg.Structured) -> list[Form]:
        """The indices of one trip of a structured op, which is assumed to have one."""
        indices = [Form({(op, dim): 1}) for dim in range(len(op.iterators))]
        for index, extents in zip(indices, loop_extents(op), strict=True):
            self._below(index, self.form(extents[0]))
        return indices

    def _below(self, index: Form, limit: Form) -> None:
        self._bound(index, 0, self.interval(limit).high - 1)
        self.assume(limit - index - 1)

    def _count(self, index: AnyValue, lower: Index, upper: Size, step: Index) -> None:
        """`index` is that of a loop: `lower` plus some whole steps, and below `upper`."""
        if not _is_number(index.type):
            return
        start, stride = self.form(lower), self.form(step)
        steps = Form({(index, "steps"): 1}) * (1 if stride.terms else max(stride.constant, 1))
        self._forms[index] = start + steps
        self._below(steps, self.form(upper) - start)

    def suppose(self, condition: AnyValue, holds: bool) -> None:
        """Assume what follows from a condition's being true, or false."""
        pending = [(condition, holds)]
        for _, (condition, holds) in zip(range(_MOST_CONDITIONS), pending, strict=False):
            match op := condition.producer:
                case arith.CmpI() if _is_number(op.lhs.type):
                    self._compare(op, holds)
                case arith.Binary() if type(op) is (arith.AndI if holds else arith.OrI):
                    pending += (op.lhs, holds), (op.rhs, holds)
                case arith.Binary() if type(op) is arith.XOrI and arith.constant_int(op.rhs):
                    pending.append((op.lhs, not holds))
                case _:
                    pass

    def _comparison(self, op: arith.CmpI, holds: bool) -> tuple[str, Form, Form]:
        """The outcome as "eq", "ne", "lt" or "le" between two forms."""
        relation = op.predicate[-2:] if holds else _NEGATED[op.predicate[-2:]]
        small, large = map(self.form, op.operands[:: -1 if relation[0] == "g" else 1])
        return relation.replace("g", "l"), small, large

    def _compare(self, op: arith.CmpI, holds: bool) -> None:
        relation, small, large = self._comparison(op, holds)
        if relation == "eq":
            self.assume(large - small, small - large)
        elif relation == "ne":
            for gap in large - small, small - large:
                if self.proves(gap):
                    self.assume(gap - 1)
                    break
        elif op.predicate[0] == "s":
            self.assume(large - small - (relation == "lt"))
        elif self.proves(large):
            self.assume(small, large - small - (relation == "lt"))

    def decide(self, condition: AnyValue) -> bool | None:
        """What a condition is sure to be, if anything."""
        op = condition.producer
        if not isinstance(op, arith.CmpI) or not _is_number(op.lhs.type):
            return None if (known := arith.constant_int(condition)) is None else bool(known)
        for holds in True, False:
            relation, small, large = self._comparison(op, holds)
            gap = large - small
            if relation == "ne":
                is_sure = self.proves(gap - 1) or self.proves(-gap - 1)
            elif relation == "eq":
                is_sure = self.proves(gap, -gap)
            else:
                is_signed = op.predicate[0] == "s" or self.proves(small)
                is_sure = is_signed and self.proves(gap - (relation == "lt"))
            if is_sure:
                return holds
        return None

    def chosen(self, op: Operation) -> AnyValue | None:
        """The operand that a selection, a minimum or a maximum is sure to equal."""
        if isinstance(op, arith.Select):
            if (outcome := self.decide(op.condition)) is not None:
                return op.true_value if outcome else op.false_value
            for holds in (True, False) if _is_number(op.result.type) else ():
                gap = self.form(op.true_value) - self.form(op.false_value)
                with self.scope():
                    self.suppose(op.condition, holds)
                    if self.proves(gap, -gap):
                        return op.false_value if holds else op.true_value
        elif type(op) in (arith.MinSI, arith.MaxSI) and _is_number(op.values[0].type):
            for small, large in op.operands, op.operands[::-1]:
                if self.proves(self.form(large) - self.form(small)):
                    return small if type(op) is arith.MinSI else large
        return None

    def walk(self, root: Operation) -> Iterator[Operation]:
        """Each op inside `root`, while all is known that holds just before it runs.

        The client may add ops in front of the current one, and may erase it.
        """
        for region in root.regions:
            with self.scope():
                for block in region.blocks:
                    # Of several blocks, only the entry is sure to have run before the others.
                    with nullcontext() if block is region.entry else self.scope():
                        self._enter(block)
                        for op in block:
                            yield op
                            if op.block:
                                yield from self.walk(op)
                                self.learn(op)

    def learn(self, op: Operation) -> None:
        """Take note of an op that has run."""
        if isinstance(op, cf.Assert):
            self.suppose(op.condition, True)
        else:
            self._learn_elements(op)
        for value in op.values:
            if isinstance(value.type, ShapedType):  # Now, so that no later query recurses far.
                for dim in (dim for dim, size in enumerate(value.type.shape) if size == DYNAMIC):
                    self.form(Extent(value, dim))
            elif _is_number(value.type) and not isinstance(op, arith.Constant):
                form = self._exact(op)
                if form is not None and self._fits(form, value.type):
                    self._forms[value] = form
                else:
                    self._approximate(op, Form({value: 1}))

    def _learn_elements(self, op: Operation) -> None:
        match op:
            case linalg.Yield(parent=linalg.Structured() as nest):
                maps = nest.maps[len(nest.inputs) :]
                for result, map, value in zip(nest.results, maps, op.yielded, strict=False):
                    if _is_number(value.type) and map.is_permutation:  # So each one is written.
                        self._elements[result] = self.interval(self.form(value))
            case arith.Constant(value=Elements(type=RankedTensorType() as type) as elements):
                is_given = (
                    not isinstance(elements, ResourceElements) or elements.blob.data is not None
                )
                if type.element in (INDEX, I32, I64) and 0 < type.size <= _MOST_READ and is_given:
                    numbers = elements.array()
                    self._elements[op.result] = Interval(int(numbers.min()), int(numbers.max()))
            case tensor.ExpandShape() | tensor.CollapseShape() | tensor.ExtractSlice():
                if (source := op.operands[0]) in self._elements:
                    self._elements[op.result] = self._elements[source]
            case _:
                pass

    def _exact(self, op: Operation) -> Form | None:
        """The op's result in unbounded arithmetic."""
        if chosen := self.chosen(op):
            return self.form(chosen)
        match op:
            case tensor.Dim() | memref.Dim():
                return (extent := measured(op)) and self.form(extent)
            case linalg.LoopIndex():
                return Form({(op.enclosing(linalg.Structured), op.dim): 1})
            case affine.Apply():
                return self._results(op)[0]
            case arith.Cast() if _is_number(op.operand.type):
                x = self.form(op.operand)
                if type(op) in (arith.ExtUI, arith.IndexCastUI):
                    return x if self.proves(x) else None
                return x if type(op) in (arith.ExtSI, arith.TruncI, arith.IndexCast) else None
            case arith.IntegerBinary():
                return self._arithmetic(type(op), self.form(op.lhs), self.form(op.rhs))
            case _:
                return None

    def _results(self, op: affine.Mapping) -> list[Form | None]:
        inputs, dims = [self.form(x) for x in op.inputs], op.map.dims
        return [self.evaluate(expr, inputs[:dims], inputs[dims:]) for expr in op.map.results]

    def _arithmetic(self, kind: type[Operation], x: Form, y: Form) -> Form | None:
        if kind in (arith.AddI, arith.SubI):
            return x + y if kind is arith.AddI else x - y
        if kind is arith.MulI:
            return _product(x, y)
        if kind in (arith.FloorDivSI, arith.CeilDivSI):
            return self._divide("floordiv" if kind is arith.FloorDivSI else "ceildiv", x, y)
        if kind in (arith.DivSI, arith.DivUI, arith.RemSI, arith.RemUI) and self.proves(x):
            return self._divide("floordiv" if kind in (arith.DivSI, arith.DivUI) else "mod", x, y)
        return None

    def _approximate(self, op: Operation, result: Form) -> None:
        """Bound a result that has no form of its own."""
        kind, operands = type(op), [self.form(x) for x in op.operands if _is_number(x.type)]
        if isinstance(op, affine.Min | affine.Max):
            parts = [x for x in self._results(op) if x is not None and self._fits(x, INDEX)]
            if len(parts) == len(op.map.results):
                self._choose(result, parts, isinstance(op, affine.Min))
        elif kind in (arith.MinSI, arith.MaxSI):
            self._choose(result, operands, kind is arith.MinSI)
        elif kind is math.AbsI and self._fits(-operands[0], op.values[0].type):
            self._choose(result, [operands[0], -operands[0], Form.of(0)], False)
        elif kind in (arith.MinUI, arith.AndI):
            for x in filter(self.proves, operands):
                self._below(result, x + 1)
        elif (kind is arith.RemUI and self.proves(operands[1])) or (
            kind is arith.RemSI and self.proves(*operands)
        ):
            self._below(result, operands[1])
        elif kind in (arith.ExtUI, arith.IndexCastUI):
            source = op.operands[0].type
            if _limits(source).high < _limits(op.values[0].type).high:
                self._bound(result, 0, 1 if source is I1 else 2 * _limits(source).high + 1)
        elif isinstance(op, gpu.Coordinate):
            self._bound(result, 0, 2**32)
        elif isinstance(op, arith.Select):
            arms: list[Interval] = []
            for holds, form in zip((True, False), operands, strict=True):
                with self.scope():
                    self.suppose(op.condition, holds)
                    arms.append(self.interval(form))
            self._bound(result, min(arm.low for arm in arms), max(arm.high for arm in arms))

    def _choose(self, result: Form, parts: Sequence[Form], least: bool) -> None:
        """`result` is the least, or else the greatest, of `parts`."""
        if not least:
            result, parts = -result, [-part for part in parts]
        lows, highs = zip(*map(self.interval, parts), strict=True)
        positive = least and self.proves(*(part - 1 for part in parts))
        floor = 1 if positive else 0 if least and self.proves(*parts) else UNBOUNDED.low
        self._bound(result, max(min(lows), floor), min(highs))
        self.assume(*(part - result for part in parts))


def _as_value(unknown: Hashable) -> AnyValue | None:
    return cast(AnyValue, unknown) if isinstance(unknown, Value) else None


def _product(x: Form, y: Form) -> Form | None:
    return None if x.terms and y.terms else x * y.constant if x.terms else y * x.constant
