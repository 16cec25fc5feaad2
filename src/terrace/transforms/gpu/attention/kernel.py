"""Builds the launch for attention, in the plain form that later passes pipeline.

for each tile of queries:
  copy the queries
  for each tile of keys that they can see:
    copy the keys and the values
    scores = formula(queries x keys)
    most = max(most, scores along each row), and `sums` and `total` shrink to match it
    weights = exp(scores - most)
    total += weights along each row;  sums += weights x values
  result = sums / total
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from terrace.dialects import arith, bufferization, gpu, memref, scf, vector
from terrace.dialects import math as math_ops
from terrace.dialects.mixed import Index, dynamic_part
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.affine import Dim
from terrace.ir.attributes import UNIT, IntegerAttr
from terrace.ir.types import DYNAMIC, F32, INDEX, MemRefType, VectorType
from terrace.target import GpuTarget, Tuning
from terrace.transforms.gpu import build, choices, marks, warpgroups
from terrace.transforms.gpu.attention import operands
from terrace.transforms.gpu.attention.formulas import DEPTH, KEY, ROW, WIDTH
from terrace.transforms.gpu.attention.operands import Placed, Point
from terrace.transforms.gpu.attention.recognize import PANEL, Attention
from terrace.transforms.gpu.attention.vectors import TileBuilder, clamped, converted, spread
from terrace.transforms.indices import add, apply, multiply
from terrace.transforms.structured.build import declared_sizes

_ROWS, _TERMS = 64, 16
"""Of one `wgmma`."""
_MOST_STAGES = 4
_KEYS = {64: (128, 64), 128: (128, 64), 192: (64, 32), 256: (48, 32)}
"""How many keys a thread has registers for, by the heads' size, without and with masks to load."""


class Plan(NamedTuple):
    groups: int
    keys: int
    depth: int
    width: int
    """These two are the heads' sizes, in whole panels."""
    stages: int
    persistent: bool

    def __str__(self) -> str:
        block = "a persistent block" if self.persistent else "a block"
        return f"{block} takes {self.groups * _ROWS} queries, and {self.keys} keys at a time"


def plan_attention(found: Attention, target: GpuTarget, tuning: Tuning) -> Plan:
    rows, keys, *heads = found.tracer.sizes[:4]
    depth, width = (-(-size // PANEL) * PANEL for size in heads)
    groups = 1 if rows != DYNAMIC and rows <= _ROWS else 2
    step = _KEYS[max(depth, width)][bool(found.scores.loads)]
    step = step if keys == DYNAMIC or keys > 64 else min(step, 64)
    room = choices.room(target) - 2 * groups * _ROWS * depth
    stages = min(room // (2 * step * (depth + width)), tuning.stages or _MOST_STAGES)
    # Causal tiles differ in length, and the GPU hands out blocks more evenly than a fixed stride.
    # The widest sums leave no registers for a loop over tiles.
    persistent = tuning.allows("persistent") and found.scores.diagonal is None and width <= 192
    return Plan(groups, step, depth, width, stages, persistent)


def build_attention(host: Builder, found: Attention, plan: Plan) -> AnyValue:
    """Gives what replaces the tensor of `found.result`."""
    made = _Attention(host, found, plan)
    made.kernel.each_tile(made.one_tile)
    type = found.result.tensor.type
    return host.add(bufferization.ToTensor(made.result.buffer, type, True, True)).result


def _binary(b: Builder, kind: type[arith.Binary], x: AnyValue, y: AnyValue | float) -> AnyValue:
    """`y` may be a number, or have one column."""
    if isinstance(y, float | int):
        y = arith.constant(b, y, x.type)
    elif y.type is not x.type:
        y = spread(b, y, x.typed(VectorType).type.shape)
    return b.add(kind(x, y)).result


def _replaced(b: Builder, x: AnyValue, old: float, new: float) -> AnyValue:
    is_old = b.add(arith.CmpF("oeq", x, arith.constant(b, old, x.type))).result
    return b.add(arith.Select(is_old, arith.constant(b, new, x.type), x)).result


def _along_rows(b: Builder, kind: str, x: AnyValue, start: AnyValue) -> AnyValue:
    flat = b.add(vector.ShapeCast(start, VectorType((_ROWS,), F32))).result
    reduced = b.add(vector.MultiReduction(kind, x, flat, (1,))).result
    return b.add(vector.ShapeCast(reduced, VectorType((_ROWS, 1), F32))).result


class _Attention:
    def __init__(self, host: Builder, found: Attention, plan: Plan) -> None:
        self.found, self.plan, self.scores = found, plan, found.scores
        self.counts = operands.counts_of(host, found)
        self.rows, self.keys, _, _, *self.batch = self.counts
        given = found.queries, found.keys, found.values
        inputs = [operands.readable(host, found.tracer, each, self.counts) for each in given]
        self.ends: list[Placed] = []
        if self.scores.diagonal:
            checked = inputs[1 if self.scores.is_added else 2 :]
            self.ends = [operands.placed(host, operands.finite_from(host, x)) for x in checked]
        self.inputs = [operands.placed(host, each) for each in inputs]
        self.loads = {each: operands.placed(host, each) for each in self.scores.loads}
        sizes = dynamic_part(declared_sizes(host, found.result.tensor))
        result = host.add(memref.Alloc(sizes, operands.buffer_type(found.result.tensor))).result
        self.result = Placed(result, found.result.indices or ())

        self.height = plan.groups * _ROWS
        self.down = build.pieces(host, self.rows, self.height)
        tiles = multiply(host, self.down, *self.batch)
        self.kernel = warpgroups.Groups(host, tiles, plan.groups, plan.persistent)
        shapes = (self.height, plan.depth), (plan.keys, plan.depth), (plan.keys, plan.width)
        self.tiles = [self.kernel.shared(s, x.type) for s, x in zip(shapes, given, strict=True)]

    def one_tile(self, b: Builder, number: Index) -> None:
        *batch, down = build.unravel(b, number, [*self.batch, self.down])
        # The last queries see the most keys, so they start first.
        top = apply(b, (Dim(0) - 1 - Dim(1)) * self.height, [self.down, down])
        block = Point(self.found.tracer, [top, 0, 0, 0, *batch])
        own = multiply(b, self.kernel.group, _ROWS)
        group = block.moved(ROW, add(b, top, own))

        def trip(b: Builder, number: Index, state: Sequence[AnyValue]) -> Sequence[AnyValue]:
            first = multiply(b, number, self.plan.keys)
            for operand in 1, 2:
                self._copy(b, operand, block.moved(KEY, first), KEY)
            b.add(gpu.Barrier())
            sums, most, total = state
            corner, products = group.moved(KEY, first), self._products(b, own)
            weights, shrinking, most = self._weights(b, corner, products, first, most)
            total = _along_rows(b, "add", weights, _binary(b, arith.MulF, total, shrinking))
            sums = self._added(b, weights, _binary(b, arith.MulF, sums, shrinking))
            b.add(gpu.Barrier())
            return sums, most, total

        starts = (self.plan.width, 0), (1, -math.inf), (1, 0)
        state = [arith.constant(b, start, VectorType((_ROWS, n), F32)) for n, start in starts]
        trips = self._trips(b, block)
        self._copy(b, 0, block, ROW)
        if trips == 1:  # The queries then come and go with the keys.
            sums, _, total = trip(b, 0, state)
        else:
            b.add(gpu.Barrier())
            sums, _, total = scf.loop(b, 0, trips, 1, state, trip)
            assert sums.producer
            sums.producer.attributes[marks.STAGES] = IntegerAttr(self.plan.stages)
            b.add(gpu.Barrier())
        self._store(b, group, sums, total)

    def _copy(self, b: Builder, operand: int, point: Point, loop: Dim) -> None:
        place = self.inputs[operand]
        at, dim = point.indices(b, place), place.indices.index(loop)
        warpgroups.copy_tile(b, place.buffer, at, dim, self.tiles[operand])

    def _trips(self, b: Builder, block: Point) -> Index:
        end = self.keys
        if self.scores.diagonal:
            end = clamped(b, block.index(b, self.scores.diagonal + self.height), 0, self.keys)
            for place in self.ends:
                (finite := block.load(b, place)).attributes[marks.INVARIANT] = UNIT
                finite = b.add(arith.IndexCast(finite.result, INDEX)).result
                end = b.add(arith.MaxSI(end, finite)).result
        return build.pieces(b, end, self.plan.keys)

    def _products(self, b: Builder, first_row: Index) -> AnyValue:
        terms = -(-self.found.tracer.size(DEPTH) // _TERMS) * _TERMS
        queries = warpgroups.read_tile(b, self.tiles[0], (first_row, 0), (_ROWS, terms))
        keys = warpgroups.read_tile(b, self.tiles[1], (0, 0), (terms, self.plan.keys), turned=True)
        zero = arith.constant(b, 0, VectorType((_ROWS, self.plan.keys), F32))
        return warpgroups.product(b, queries, keys, zero)

    def _weights(
        self, b: Builder, corner: Point, products: AnyValue, first: Index, most: AnyValue
    ) -> Sequence[AnyValue]:
        """Only a tile on the diagonal, or at the end of the keys, pays for masks.

        Both branches go on to the weights. If they gave scores, `ptxas` would keep two sets.
        """
        scores, step = self.scores, self.plan.keys
        is_ragged = not isinstance(self.keys, int) or self.keys % step
        last_key = apply(b, Dim(0) - Dim(1) - 1, [self.keys, first])

        def computed(b: Builder, is_edge: bool) -> Sequence[AnyValue]:
            tile = TileBuilder(b, corner, products, self.loads)
            value = converted(b, tile.value(scores.formula if is_edge else scores.inside), F32)
            if is_edge and is_ragged:
                lowest = arith.constant(b, -math.inf, value.type)
                value = b.add(arith.Select(tile.compared(-1 * KEY, last_key), value, lowest)).result
            return self._exponentials(b, value, most)

        margins = [corner.index(b, scores.diagonal)] if scores.diagonal else []
        margins += [last_key] if is_ragged else []
        if not margins:
            return computed(b, is_edge=False)
        least = arith.as_value(b, margins[0])
        least = b.add(arith.MinSI(least, arith.as_value(b, margins[-1]))).result
        is_edge = b.add(arith.CmpI("slt", least, arith.constant(b, step - 1))).result
        branches = Block(), Block()
        for block in branches:
            b.inside(block).add(scf.Yield(computed(b.inside(block), block is branches[0])))
        types = products.type, most.type, most.type
        return b.add(scf.If(is_edge, types, *map(Region, branches))).results

    def _exponentials(self, b: Builder, scores: AnyValue, most: AnyValue) -> Sequence[AnyValue]:
        """The weights, the factor by which earlier ones shrink, and the new maximum."""
        new_most = _along_rows(b, "maximumf", scores, most)
        shift = _replaced(b, new_most, -math.inf, 0)  # A row may have seen nothing so far.

        def weight(x: AnyValue) -> AnyValue:
            """Scaling first would save an instruction, but overflow where scores are huge."""
            power = _binary(b, arith.SubF, x, shift)
            power = _binary(b, arith.MulF, power, self.scores.gain / math.log(2))
            return b.add(math_ops.Exp2(power, fastmath="afn")).result

        return weight(scores), weight(most), new_most

    def _added(self, b: Builder, weights: AnyValue, sums: AnyValue) -> AnyValue:
        narrow = converted(b, weights, self.found.values.type)
        values = warpgroups.read_tile(b, self.tiles[2], (0, 0), (self.plan.keys, self.plan.width))
        return warpgroups.product(b, narrow, values, sums)

    def _store(self, b: Builder, group: Point, sums: AnyValue, total: AnyValue) -> None:
        """A total of zero gives NaN, as a softmax does, unless there are no keys at all."""
        if self.found.hidden_is_zero:
            total = _replaced(b, total, 0, 1)
        elif not isinstance(self.keys, int):
            one = arith.constant(b, 1, total.type)
            total = b.add(arith.Select(build.is_zero(b, self.keys), one, total)).result
        inverse = _binary(b, arith.DivF, arith.constant(b, 1, total.type), total)
        buffer, element = self.result.buffer, self.result.buffer.typed(MemRefType).type.element
        for left in range(0, self.plan.width, PANEL):
            strip = build.slice_of(b, sums, (0, left), (_ROWS, PANEL))
            strip = _binary(b, arith.MulF, strip, inverse)
            at = group.moved(WIDTH, left).indices(b, self.result)
            dim = self.result.indices.index(ROW)
            warpgroups.write_tile(b, converted(b, strip, element), buffer, at, dim)
