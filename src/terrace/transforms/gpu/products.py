"""Kernels in which a block computes one tile of a contraction, and then the members that follow.

    scf.for %k ... iter_args(%sums) {
      copy a tile of each input to shared memory, with zeros past its edges
      gpu.barrier
      vector.contract on reads of the tiles
      gpu.barrier
    }

The loop is complete as it stands. `--pipeline-loops` makes its copies run ahead.
"""

from collections.abc import Callable, Sequence
from functools import partial

from terrace.analysis import nests
from terrace.dialects import arith, gpu, memref, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim
from terrace.ir.attributes import UNIT, IntegerAttr
from terrace.ir.types import DYNAMIC, I1, MemRefType, Type, VectorType
from terrace.transforms.gpu import build, lanes, marks
from terrace.transforms.gpu.build import WARP
from terrace.transforms.gpu.lanes import Lanes, Run, run_for, widest_run
from terrace.transforms.gpu.members import Place, axis_counts, axis_sizes
from terrace.transforms.gpu.tiles import ProductPlan
from terrace.transforms.indices import add, apply, multiply
from terrace.transforms.structured.combiners import combine

_LINE = 128
"""The bytes of one pass over the banks of shared memory."""
_BAND = 8
"""Blocks walk down so many tiles before they move across, so that those of a wave share inputs."""
_QUAD = 4


def build_product(host: Builder, plan: ProductPlan) -> None:
    block = _Block(host, plan)
    (_on_tensor_cores if plan.tensor_cores else _by_multiply_adds)(block)


class _Block:
    """One block's place in the result, and the steps that both kinds of kernel take."""

    def __init__(self, host: Builder, plan: ProductPlan) -> None:
        self.plan, tile, product = plan, plan.tile, plan.product
        self.counts = axis_counts(host, plan.members) + [
            product.count(host, i) for i in product.inner
        ]
        self.loops = plan.rows, plan.columns, product.inner
        self.totals = [multiply(host, *(self.counts[i] for i in each)) for each in self.loops]
        down, across, self.trips = map(partial(build.pieces, host), self.totals, tile)
        band = _BAND if isinstance(down, int) and down % _BAND == 0 else 1
        grid = [*(self.counts[axis] for axis in plan.batch), apply(host, Dim(0) // band, [down])]
        grid += across, band
        self.kernel = build.Kernel(host, multiply(host, *grid), plan.threads)
        self.b = b = self.kernel.b
        *self.batch, outer, column, inner = build.unravel(b, self.kernel.block, grid)
        row = apply(b, (Dim(0) * band + Dim(1)) * tile.rows, [outer, inner])
        self.corner = row, multiply(b, column, tile.columns)
        self.inputs = [_Input(self, side, host) for side in (0, 1)]
        self.type = product.outputs[0].element

    def point(self, b: Builder, flat: dict[int, Index]) -> tuple[list[Index], AnyValue | None]:
        """The loops' indices at a row (0), a column (1) or a term (2), and whether those exist."""
        point: list[Index] = [0] * len(self.counts)
        inside: AnyValue | None = None
        for axis, index in zip(self.plan.batch, self.batch, strict=True):
            point[axis] = index
        for kind, number in flat.items():
            loops, size = self.loops[kind], self.plan.tile[kind]
            indices = build.unravel(b, number, [self.counts[loop] for loop in loops])
            for loop, index in zip(loops, indices, strict=True):
                point[loop] = index
            inside = build.both(b, inside, build.below(b, number, self.totals[kind], size))
        return point, inside

    def sum(
        self,
        shape: tuple[int, int],
        count: int,
        multiply_tiles: Callable[[Builder, list[AnyValue]], Sequence[AnyValue]],
    ) -> Sequence[AnyValue]:
        """The loop over the terms, which carries `count` vectors."""

        def trip(b: Builder, number: AnyValue, sums: Sequence[AnyValue]) -> Sequence[AnyValue]:
            for each in self.inputs:
                each.copy(b, number)
            b.add(gpu.Barrier())
            sums = multiply_tiles(b, list(sums))
            b.add(gpu.Barrier())
            return sums

        zero = arith.constant(self.b, 0, VectorType(shape, self.type))
        sums = scf.loop(self.b, 0, self.trips, 1, [zero] * count, trip)
        loop = sums[0].producer
        assert loop
        loop.attributes[marks.STAGES] = IntegerAttr(self.plan.stages)
        return sums

    def result_run(self, most: int) -> Run:
        along, members = self.plan.columns[-1], self.plan.members
        return run_for(members, along, axis_sizes(members)[along], min(most, self.plan.widest))

    def finish(
        self, b: Builder, row: Index, column: Index, run: Run, sums: Sequence[AnyValue]
    ) -> None:
        """Run all the members on one run of the tile's results."""
        flat = {0: add(b, self.corner[0], row), 1: add(b, self.corner[1], column)}
        point, inside = self.point(b, flat)

        def body(b: Builder) -> None:
            here = Lanes(b, point, run)
            for member in self.plan.members:
                if member is not self.plan.product:
                    here.map(member)
                    continue
                place, combiner = member.outputs[0], (nests.combiners(member.op) or [])[0]
                pairs = zip(here.load(place), sums, strict=True)
                here.store(place, [combine(b, combiner, *pair) for pair in pairs])
            here.flush(None)

        build.guarded(b, inside, body)


class _Input:
    """An input, and its tile in shared memory, which lies the same way round as the input does."""

    def __init__(self, block: _Block, side: int, host: Builder) -> None:
        self.block, self.side, plan = block, side, block.plan
        product, own, inner = plan.product, block.loops[side], plan.product.inner
        self.place = place = product.inputs[plan.sides[side]]
        users = product.op.body.entry.arguments[plan.sides[side]].users
        self.widening = users[0] if isinstance(users[0], nests.WIDENINGS) else None
        self.terms_last = 0 < place.stride(inner[-1]) < place.stride(own[-1])
        along = inner[-1] if self.terms_last else own[-1]
        size = product.sizes[along]
        if self.terms_last and (merged := self._with_merged_terms(host)):
            self.place, along = merged, len(product.loops)
            size = nests.nominal_count(product.sizes[inner.start :])
        sides = plan.tile[side], plan.tile.terms
        self.shape = sides if self.terms_last else sides[::-1]
        most = min(plan.widest, self.shape[1], sides[0] * sides[1] // plan.threads)
        self.width = widest_run([self.place], along, size, most).width
        self.tile = block.kernel.shared(self.shape, place.element)

    def _with_merged_terms(self, host: Builder) -> Place | None:
        """If the sum's loops are the last dimensions, as in a filter, make them one."""
        (value, subscripts, _), product = self.place, self.block.plan.product
        type, first = value.typed(MemRefType).type, len(subscripts) - len(product.inner)
        if (
            len(product.inner) < 2
            or subscripts[first:] != tuple(map(Dim, product.inner))
            or type.layout
            or DYNAMIC in type.shape[first:]
        ):
            return None
        groups = *((dim,) for dim in range(first)), tuple(range(first, type.rank))
        type = type.with_shape([*type.shape[:first], nests.nominal_count(type.shape[first:])])
        kernel = Builder(host.block, self.block.kernel.op, host.location)
        merged = kernel.add(memref.CollapseShape(value, groups, type)).result
        return Place(merged, (*subscripts[:first], Dim(len(product.loops))))

    def copy(self, b: Builder, trip: AnyValue) -> None:
        """Neighbouring threads take neighbouring runs."""
        block, (rows, columns), width = self.block, self.shape, self.width
        threads, runs = block.plan.threads, columns // width
        for first in range(0, rows * runs, threads):
            at = (Dim(0) + first) // runs, (Dim(0) + first) % runs * width
            own, term = at if self.terms_last else at[::-1]
            own = apply(b, own + Dim(1), [block.kernel.thread, block.corner[self.side]])
            term = apply(b, term + Dim(1) * block.plan.tile.terms, [block.kernel.thread, trip])
            point, inside = block.point(b, {self.side: own, 2: term})
            mask = inside and b.add(vector.Broadcast(inside, VectorType((width,), I1))).result
            subscripts = [apply(b, each, [*point, term]) for each in self.place.subscripts]
            run = lanes.read(b, self.place.value, subscripts, [width], mask).result
            lanes.write(b, run, self.tile, [apply(b, each, [block.kernel.thread]) for each in at])

    def read(
        self, b: Builder, own: Index, term: int, shape: tuple[int, int], apart: int
    ) -> AnyValue:
        """An operand of `vector.contract`. Threads that read at once are `apart` rows apart."""
        indices = [own, term] if self.terms_last else [term, own]
        op = lanes.read(b, self.tile, indices, shape, turned=self.terms_last == bool(self.side))
        if apart:
            distance = max(apart * self.shape[1] * self.place.bytes, _LINE)
            op.attributes[marks.SWIZZLE] = IntegerAttr(distance)
        return op.result

    def widened(self, b: Builder, value: AnyValue, element: Type) -> AnyValue:
        if not self.widening:
            return value
        wide = value.typed(VectorType).type.with_element(element)
        return b.add(type(self.widening)(value, wide)).result


def _by_multiply_adds(block: _Block) -> None:
    """Each thread has squares of 4x4 results. Those of neighbouring threads are neighbours."""
    b, plan, (lhs, rhs), square = block.b, block.plan, block.inputs, (_QUAD, _QUAD)
    mine = build.unravel(b, block.kernel.thread, plan.workers)
    rows, columns = (
        [
            apply(b, Dim(0) * _QUAD + first, [mine[side]])
            for first in range(0, plan.tile[side], _QUAD * plan.workers[side])
        ]
        for side in (0, 1)
    )

    def multiply_tiles(b: Builder, sums: list[AnyValue]) -> Sequence[AnyValue]:
        for term in range(0, plan.tile.terms, _QUAD):
            xs = [lhs.widened(b, lhs.read(b, row, term, square, 0), block.type) for row in rows]
            ys = [rhs.read(b, column, term, square, _QUAD * rhs.terms_last) for column in columns]
            ys = [rhs.widened(b, y, block.type) for y in ys]
            pairs = ((x, y) for x in xs for y in ys)
            sums = [
                build.contract(b, *pair, total).result
                for pair, total in zip(pairs, sums, strict=True)
            ]
        return sums

    sums, run = block.sum(square, len(rows) * len(columns), multiply_tiles), block.result_run(_QUAD)
    corners = ((row, column) for row in rows for column in columns)
    for (row, column), total in zip(corners, sums, strict=True):
        for down in range(_QUAD):
            found = lanes.elements(b, total, down)
            for along in range(0, _QUAD, run.width):
                at = add(b, row, down), add(b, column, along)
                block.finish(b, *at, run, found[along : along + run.width])


def _on_tensor_cores(block: _Block) -> None:
    """Each warp has strips of 16 rows. They leave through shared memory, to be stored in runs."""
    b, plan, (lhs, rhs), thread = block.b, block.plan, block.inputs, block.kernel.thread
    height, width = (plan.tile[side] // plan.workers[side] for side in (0, 1))
    warp, depth = apply(b, Dim(0) // WARP, [thread]), 32 // lhs.place.bytes
    down, across = build.unravel(b, warp, plan.workers)
    rows = [apply(b, Dim(0) * height + first, [down]) for first in range(0, height, 16)]
    column = multiply(b, across, width)

    def multiply_tiles(b: Builder, sums: list[AnyValue]) -> Sequence[AnyValue]:
        for term in range(0, plan.tile.terms, depth):
            y = rhs.read(b, column, term, (depth, width), 1)
            for strip, row in enumerate(rows):
                op = build.contract(b, lhs.read(b, row, term, (16, depth), 1), y, sums[strip])
                op.attributes[marks.MMA], sums[strip] = UNIT, op.result
        return sums

    sums, run = block.sum((16, width), len(rows), multiply_tiles), block.result_run(8)
    strips = block.kernel.shared([plan.threads // WARP, 16, width], block.type)

    def trip(row: Index, b: Builder, number: AnyValue, _: Sequence[AnyValue]) -> Sequence[AnyValue]:
        first = (Dim(0) * WARP + Dim(1) % WARP) * run.width
        down, along = (apply(b, each, [number, thread]) for each in (first // width, first % width))
        found = lanes.elements(b, lanes.read(b, strips, [warp, down, along], [run.width]).result)
        block.finish(b, add(b, row, down), add(b, column, along), run, found)
        return ()

    for strip, (row, total) in enumerate(zip(rows, sums, strict=True)):
        if strip:
            b.add(gpu.Barrier())
        lanes.write(b, total, strips, [warp, 0, 0]).attributes[marks.SWIZZLE] = IntegerAttr(_LINE)
        b.add(gpu.Barrier())
        scf.loop(b, 0, 16 * width // (WARP * run.width), 1, (), partial(trip, row))
