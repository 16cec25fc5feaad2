"""Kernels for sm_90 in which warp groups compute tiles of a contraction, and the members round it.

    scf.for %tile = %block to %tiles step %blocks {
      scf.for %k ... iter_args(%sums) {
        copy a whole tile of each input to shared memory, with zeros past its edges
        gpu.barrier
        vector.contract on this group's rows of one tile, and on all of the other
        gpu.barrier
      }
      the other members, on 64 columns of the sums at a time
    }

That is complete as it stands. Later passes make it fast.
"""

from collections.abc import Sequence

from terrace.dialects import arith, gpu, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim
from terrace.ir.attributes import UNIT, IntegerAttr
from terrace.ir.types import F32, VectorType
from terrace.transforms.gpu import build, marks, warpgroups
from terrace.transforms.gpu.choices import GroupPlan, terms_last
from terrace.transforms.gpu.epilogues import Epilogue
from terrace.transforms.gpu.members import axis_counts
from terrace.transforms.indices import add, apply, multiply

_BAND = 2048
"""Blocks walk down so many rows before they move across. Those that run at once then cover about a
square, which takes the least of the inputs, and so finds most of them in the L2 cache."""
_STRIP = 64


def build_group_product(host: Builder, plan: GroupPlan) -> None:
    _Product(host, plan).build()


class _Product:
    def __init__(self, host: Builder, plan: GroupPlan) -> None:
        self.plan, self.product, tile, loops = plan, plan.base.product, plan.tile, plan.loops
        self.counts = [*axis_counts(host, plan.members), self.product.count(host, loops.terms)]
        self.batch = [axis for axis in range(loops.terms) if axis not in loops]
        steps = tile.rows * plan.cluster, tile.columns, tile.terms
        self.down, self.across, self.trips = (
            build.pieces(host, self.counts[loop], step)
            for loop, step in zip(loops, steps, strict=True)
        )
        self.in_matrix = multiply(host, self.down, self.across)
        tiles = multiply(host, self.in_matrix, *(self.counts[axis] for axis in self.batch))
        self.kernel = warpgroups.Groups(host, tiles, plan.groups, plan.persistent, plan.cluster)
        self.height = tile.rows // plan.groups
        self.terms_last = [terms_last(plan.base, side, loops) for side in (0, 1)]
        self.tiles = [
            self.kernel.shared(self._in_order(side, tile[side], tile.terms), place.element)
            for side, place in enumerate(self.product.inputs)
        ]

    def _in_order(self, side: int, own: int, term: int) -> tuple[int, int]:
        """A tile lies the same way round as its input does."""
        return (own, term) if self.terms_last[side] else (term, own)

    def build(self) -> None:
        self.kernel.each_tile(self._one_tile)

    def _one_tile(self, b: Builder, number: Index) -> None:
        plan, corner = self.plan, self._corner(b, number)
        first_row, shape = multiply(b, self.kernel.group, self.height), (self.height, _STRIP)
        sums = self._sum(b, corner, first_row)
        corner[plan.loops.rows] = add(b, corner[plan.loops.rows], first_row)
        for left in range(0, plan.tile.columns, _STRIP):
            point = [add(b, x, left * (i == plan.loops.columns)) for i, x in enumerate(corner)]
            strip = build.slice_of(b, sums, (0, left), shape)
            epilogue = Epilogue(b, point, plan.loops[:2], shape)
            epilogue.run(plan.members, self.product, strip, self.kernel.thread)

    def _corner(self, b: Builder, number: Index) -> list[Index]:
        """The loops' indices at the first result of this block's part of a cluster's tile."""
        plan, corner = self.plan, list[Index]([0] * len(self.counts))
        sizes = [*(self.counts[axis] for axis in self.batch), self.in_matrix]
        *matrix, number = build.unravel(b, number, sizes)
        for axis, index in zip(self.batch, matrix, strict=True):
            corner[axis] = index
        band = _BAND // (plan.tile.rows * plan.cluster)
        outer, number = build.unravel(b, number, [0, multiply(b, self.across, band)])
        height: Index = band
        if not isinstance(self.down, int) or self.down % band:  # The last band is shorter.
            left = arith.as_value(b, apply(b, Dim(0) - Dim(1) * band, [self.down, outer]))
            short = isinstance(self.down, int) and self.down < band
            height = (
                self.down if short else b.add(arith.MinSI(left, arith.constant(b, band))).result
            )
        column, inner = build.unravel(b, number, [0, height])
        row = ((Dim(0) * band + Dim(1)) * plan.cluster + Dim(2)) * plan.tile.rows
        corner[plan.loops.rows] = apply(b, row, [outer, inner, self.kernel.rank])
        corner[plan.loops.columns] = multiply(b, column, plan.tile.columns)
        return corner

    def _sum(self, b: Builder, corner: Sequence[Index], first_row: Index) -> AnyValue:
        plan, (_, columns, terms) = self.plan, self.plan.tile

        def trip(b: Builder, number: AnyValue, sums: Sequence[AnyValue]) -> Sequence[AnyValue]:
            point = [*corner[:-1], multiply(b, number, terms)]
            self._copy(b, 0, point)
            if (shared := self._copy(b, 1, point)) and plan.cluster > 1:
                shared.attributes[marks.MULTICAST] = UNIT
            b.add(gpu.Barrier())
            at = (first_row, 0) if self.terms_last[0] else (0, first_row)
            shape = self.height, terms
            x = warpgroups.read_tile(b, self.tiles[0], at, shape, not self.terms_last[0])
            y = warpgroups.read_tile(b, self.tiles[1], (0, 0), (terms, columns), self.terms_last[1])
            total = warpgroups.product(b, x, y, sums[0])
            b.add(gpu.Barrier())
            return [total]

        zero = arith.constant(b, 0, VectorType((self.height, columns), F32))
        (sums,) = scf.loop(b, 0, self.trips, 1, [zero], trip)
        assert sums.producer
        sums.producer.attributes[marks.STAGES] = IntegerAttr(plan.stages)
        return sums

    def _copy(self, b: Builder, side: int, point: Sequence[Index]) -> vector.TransferRead:
        loops, place = self.plan.loops, self.product.inputs[self.plan.base.sides[side]]
        dim = warpgroups.dim_of(place, self._in_order(side, loops[side], loops.terms)[0])
        assert dim is not None
        indices = [apply(b, each, point) for each in place.subscripts]
        return warpgroups.copy_tile(b, place.value, indices, dim, self.tiles[side])
