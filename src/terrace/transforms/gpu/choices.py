"""Whether a contraction suits sm_90's warp groups, and its tile and kind of kernel if so."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from terrace.analysis import nests
from terrace.errors import InputError
from terrace.ir.pipeline import Context
from terrace.ir.types import DYNAMIC
from terrace.target import KERNELS, GpuTarget, Tuning
from terrace.transforms.gpu import epilogues, warpgroups
from terrace.transforms.gpu.members import Member, axis_sizes
from terrace.transforms.gpu.tiles import ProductPlan, Tile, best_sides

_SIDES = (128, 256), (256, 128), (128, 128), (256, 64), (64, 256), (128, 64), (64, 128), (64, 64)
"""A thread has room for 128 sums, and two groups for 256 rows."""
_TERMS, _MOST_STAGES = (64, 128), 8
_SHORTEST_RUN = 48
"""Of rows or columns that are made of several loops. A tile takes only the innermost."""
_RESERVED = 34 << 10
"""Shared memory for results on their way out, and for barriers."""
_CP_ASYNC = [
    Tuning(tile, warps, stages, KERNELS[0])
    for tile, warps in [
        ((128, 256, 32), (2, 4)),
        ((256, 128, 32), (4, 2)),
        ((128, 128, 32), (2, 2)),
        ((128, 128, 64), (2, 2)),
        ((128, 64, 32), (2, 2)),
        ((64, 128, 32), (2, 2)),
        ((64, 64, 32), (2, 2)),
    ]
    for stages in (3, 4)
]


class Loops(NamedTuple):
    """The loops along which a tile runs. Each other axis picks a matrix of the batch."""

    rows: int
    columns: int
    terms: int


@dataclass(frozen=True)
class GroupPlan:
    base: ProductPlan
    loops: Loops
    tile: Tile
    stages: int
    persistent: bool
    cluster: int
    """How many blocks, one below the other, share each tile of the right operand."""

    @property
    def members(self) -> list[Member]:
        return [*self.base.members]

    @property
    def groups(self) -> int:
        return min(self.tile.rows // 64, 2)

    def __str__(self) -> str:
        block = "a persistent block" if self.persistent else "a block"
        groups = "one warp group" if self.groups == 1 else f"{self.groups} warp groups"
        text = "{} of {} takes {}x{} results, {} terms at a time, by TMA and wgmma"
        shares = f", in a cluster of {self.cluster}" * (self.cluster > 1)
        return text.format(block, groups, *self.tile) + shares


def tunings(gpu: GpuTarget) -> list[Tuning]:
    """Choices for contractions of f16 or bf16 that are legal on `gpu`, and worth timing."""
    plain = [
        each
        for each in _CP_ASYNC
        if each.tile and (each.stages or 0) * _stage_bytes(Tile(*each.tile)) <= room(gpu)
    ]
    if not gpu.has_warp_groups:
        return plain
    tiles = [Tile(*sides, terms) for sides, terms in itertools.product(_SIDES, _TERMS)]
    return plain + [
        Tuning(tile, None, stages, kernel)
        for tile in tiles
        for stages in sorted({3, 4, _fitting_stages(tile, gpu)})
        if 2 < stages <= _fitting_stages(tile, gpu)
        for kernel in KERNELS[-2:]
    ]


def room(gpu: GpuTarget) -> int:
    return gpu.shared_bytes - _RESERVED


def _stage_bytes(tile: Tile) -> int:
    return 2 * (tile.rows + tile.columns) * tile.terms


def _fitting_stages(tile: Tile, gpu: GpuTarget) -> int:
    return min(room(gpu) // _stage_bytes(tile), _MOST_STAGES)


def _is_legal(tile: tuple[int, int, int]) -> bool:
    return tile[:2] in _SIDES and tile[2] in _TERMS


def terms_last(plan: ProductPlan, side: int, loops: Loops) -> bool:
    place = plan.product.inputs[plan.sides[side]]
    return warpgroups.dim_of(place, loops.terms) == len(place.subscripts) - 1


def plan_groups(plan: ProductPlan, context: Context) -> GroupPlan | str:
    """A better plan for a contraction on the tensor cores, or why there is none."""
    gpu, tuning, sizes = context.gpu, context.tuning, axis_sizes(plan.members)
    loops = Loops(plan.rows[-1], plan.columns[-1], plan.product.inner[-1])
    assert gpu
    if not tuning.allows("tma"):
        return f"the kind of kernel is set to {tuning.kernel}"
    if not tuning.kernel and (tuning.warps or (tuning.tile and not _is_legal(tuning.tile))):
        return "the tile or the warps that were asked for do not suit warp groups"
    if reason := _obstacle(plan, loops):
        return reason
    if tuning.warps or (tuning.tile and not _is_legal(tuning.tile)):
        sides = ", ".join(f"{rows}x{columns}" for rows, columns in _SIDES)
        raise InputError(
            f"this contraction cannot be tiled as asked in a kernel of the kind {tuning.kernel}",
            plan.product.op.location,
            f"choose no warps, 64 or 128 terms, and rows and columns of {sides}",
        )
    count = nests.nominal_count(n for axis, n in enumerate(sizes) if axis not in loops[:2])
    height, width = (nests.nominal_count([sizes[axis]]) for axis in loops[:2])
    tile = Tile(*tuning.tile or (*best_sides(_SIDES, count, height, width, gpu), _TERMS[0]))
    down, across = -(-height // tile.rows), -(-width // tile.columns)
    # Pairs pay where the L2 cache is busy, and must not add a row of tiles that is all padding.
    pairs = sizes[loops.rows] != DYNAMIC and down % 2 == 0
    pairs &= 2 * count * down * across > gpu.multiprocessors
    cluster = 2 if tuning.kernel == "clustered" or (pairs and not tuning.kernel) else 1
    stages = tuning.stages or _fitting_stages(tile, gpu)
    return GroupPlan(plan, loops, tile, stages, tuning.allows("persistent"), cluster)


def _obstacle(plan: ProductPlan, loops: Loops) -> str | None:
    product, sizes = plan.product, axis_sizes(plan.members)
    if product.inputs[0].bytes != 2:
        return "its operands are not f16 or bf16"
    if len(product.inner) > 1:
        return "its sum runs over several loops"
    if plan.widest == 1:
        return "the program's buffers may not start at multiples of 16 bytes"
    for side, name in enumerate(("left", "right")):
        along = (loops[side], loops.terms)[:: 1 if terms_last(plan, side, loops) else -1]
        if reason := warpgroups.obstacle(product.inputs[plan.sides[side]], *along):
            return f"its {name} operand {reason}"
    for *outer, last in plan.rows, plan.columns:
        if 0 < sizes[last] < _SHORTEST_RUN and any(sizes[axis] != 1 for axis in outer):
            return f"its rows or columns come in runs of {sizes[last]}, too few for a tile"
    return epilogues.obstacle(plan.members, product, loops[:2])
