"""How a group is cut into tasks, for the caches and for the number of cores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from terrace.analysis import nests
from terrace.analysis.nests import nominal, nominal_count
from terrace.dialects import linalg
from terrace.ir.types import DYNAMIC
from terrace.target import CpuTarget
from terrace.transforms.schedule.blocks import (
    OpPlan,
    balanced,
    is_packed,
    is_product,
    panel_bytes,
    plan_op,
    reuse_count,
    reusing_loops,
    round_up,
    subtotals,
)
from terrace.transforms.schedule.groups import Group
from terrace.transforms.schedule.registers import (
    NO_LOOP,
    RegisterTile,
    bytes_of,
    instructions,
    streamed_input,
    stride_along,
)

PREFETCH = "terrace.prefetch"
"""Says how many bytes ahead the next task's part of each operand lies."""
STREAM = "terrace.stream"
"""Marks an op whose result is stored past the caches."""
CACHE_LINE = 64
"""In bytes."""
ONE_TASK = 1 << 14
"""Fewer trips than this take less time than waking another core does."""
_IN_FLIGHT = 4096
"""The bytes that one core reads in the time that memory takes to answer."""


@dataclass(frozen=True)
class TaskPlan:
    tiles: dict[int, int]
    """The tile size of each axis that is cut, outermost first."""
    ops: dict[linalg.Generic, OpPlan]


def plan_tasks(
    group: Group, tiles: dict[linalg.Generic, RegisterTile], target: CpuTarget, strict: bool
) -> TaskPlan:
    ops = {op: plan_op(op, tile, target, strict) for op, tile in tiles.items()}
    if not strict:
        ops = {op: replace(plan, subtotals=subtotals(op, plan)) for op, plan in ops.items()}
    ops |= {op: replace(ops[op], streams=True) for op in ops if STREAM in op.attributes}
    products = [op for op, tile in tiles.items() if is_product(op, tile)]
    largest = max(ops, key=lambda op: (nominal_count(nests.loop_sizes(op)), op in products))
    if products == [largest] and tiles[largest].lanes in group.members[largest]:
        chosen = _product_tasks(group, largest, ops[largest], target)
    else:
        chosen = _row_tasks(group, ops, target)
    sizes = group.axis_sizes()
    for axis in chosen:
        granule = math.lcm(*(nests.granules(op)[axes[axis]] for op, axes in group.members.items()))
        chosen[axis] = round_up(chosen[axis], granule)
    cuts = {axis: n for axis, n in chosen.items() if sizes[axis] == DYNAMIC or n < sizes[axis]}
    passes = [op for op in ops if not nests.only_moves(op)]
    if cuts and not products and len(passes) > 1 and not any(plan.block for plan in ops.values()):
        busiest = max(passes, key=lambda op: instructions(op) * nominal_count(nests.loop_sizes(op)))
        ops[busiest] = replace(ops[busiest], ahead=_next_task(group, busiest, cuts, target))
    for op, plan in ops.items():
        if plan.packs and plan.registers.lanes in (axes := group.members[op]):
            columns = cuts.get(axes.index(plan.registers.lanes))
            ops[op] = replace(plan, ahead=_later_rows(op, plan.registers, columns, target))
    return TaskPlan(cuts, ops)


def _later_rows(
    op: linalg.Generic, tile: RegisterTile, columns: int | None, target: CpuTarget
) -> tuple[int, ...]:
    """Hardware prefetchers start afresh with each piece of a row, so packing looks ahead."""
    streamed = nests.inputs(op)[streamed_input(op, tile)]
    element, row = bytes_of(streamed.value.type), streamed.shape[-1]
    large = nominal_count(streamed.shape) * element > target.l2_bytes
    if not (columns and large and row != DYNAMIC and stride_along(streamed, tile.lanes) == 1):
        return ()
    return (-(-_IN_FLIGHT // (columns * element)) * row * element,)


def _next_task(
    group: Group, op: linalg.Generic, cuts: dict[int, int], target: CpuTarget
) -> tuple[int, ...]:
    """Passes over a row would take turns waiting for memory and computing. So the busiest pass
    fetches the rows of the next task, which the same core will most likely run.
    """
    axis, size = list(cuts.items())[-1]
    leaving = {group.first_destination(result) for result in group.escaping()}
    distances: list[int] = []
    for position, access in enumerate(nests.accesses(op)):
        output = position - len(op.inputs)
        shared = (op, output) in leaving if output >= 0 else access.value.owner not in group.members
        shared &= output < 0 or STREAM not in op.attributes
        large = nominal_count(access.shape) * bytes_of(access.value.type) > target.l2_bytes
        row = access.shape[group.members[op][axis] + 1 :]
        streams = shared and large and access.map.is_identity and DYNAMIC not in row
        distance = size * math.prod(row) * bytes_of(access.value.type)
        distances.append(distance if streams and distance <= target.l2_bytes // 8 else 0)
    return tuple(distances)


def shares_panels(op: linalg.Generic, tile: RegisterTile, target: CpuTarget) -> bool:
    """Whether a product has so many rows for its columns that its tasks would pack the same."""
    sizes = nests.loop_sizes(op)
    if DYNAMIC in sizes or math.prod(sizes) < 256 * ONE_TASK:
        return False
    tall = reuse_count(op, tile) >= 4 * sizes[tile.lanes]
    return (
        tall and panel_bytes(op, tile) <= target.l2_bytes and plan_op(op, tile, target, False).packs
    )


def _counts(most: int) -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on, and `most` itself."""
    yield from sorted({most} | {n for p in range(20) for n in (1 << p, 3 << p) if n < most})


def _fill(sizes: Sequence[int], multiples: Sequence[int], points: int) -> list[int]:
    """Tiles of about `points` elements in all, using up the first dimensions first."""
    tiles: list[int] = []
    for position, (size, multiple) in enumerate(zip(sizes, multiples, strict=True)):
        pairs = zip(sizes[position + 1 :], multiples[position + 1 :], strict=True)
        later = math.prod(min(nominal(n), m) for n, m in pairs)
        most = points // max(later, 1)
        if size == DYNAMIC and len(sizes) > 1:
            most = min(most, max(nominal(size), multiple))
        tiles.append(balanced(size, most, multiple))
        points //= max(min(tiles[-1], nominal(size)), 1)
    return tiles


def _product_tasks(
    group: Group, op: linalg.Generic, plan: OpPlan, target: CpuTarget
) -> dict[int, int]:
    """Try blocks of panels against blocks of rows, and keep the pair with the least time."""
    tile, sizes, axes = plan.registers, nests.loop_sizes(op), group.members[op]
    reductions = nests.loops(op, linalg.REDUCTION)
    element = bytes_of(op.results[0].type)
    per_cycle = target.fma_units * target.vector_bytes / element
    if DYNAMIC not in sizes and math.prod(sizes) < per_cycle * ONE_TASK:
        return {}
    across = sorted(
        (i for i in reusing_loops(op, tile) if i in axes), key=lambda i: (i != tile.rows, -i)
    )
    batch = [loop for loop in axes if loop != tile.lanes and loop not in across]
    batches = nominal_count(sizes[loop] for loop in batch)
    m, n = nominal_count(sizes[loop] for loop in across), nominal(sizes[tile.lanes])
    k = nominal_count(sizes[loop] for loop in reductions)
    block = k * plan.block // nominal(sizes[reductions[0]]) if plan.block else k
    has_epilogue = op is not group.last

    def time(row_tiles: Sequence[int], columns: int) -> float:
        pairs = zip(across, row_tiles, strict=True)
        down = math.prod(-(-nominal(sizes[loop]) // size) for loop, size in pairs)
        along = -(-n // columns)
        rows, wide = m / down, n / along
        cycles = rows * wide * k / per_cycle + 300
        # Bytes over bytes a cycle; a short piece of a long row defeats the prefetchers.
        piece = 0 if is_packed(op) else (512 if plan.packs else 4096) / (wide * element)
        cycles += wide * k * element / (8 if plan.packs else 24) * (1 + piece / 2)
        cycles += rows * k * element / 48
        if rows * wide * element > target.l2_bytes / 4:
            cycles += rows * wide * element / 8 * (has_epilogue + k / block - 1)
        tasks = batches * down * along
        return (-(-tasks // target.cores) + 0.5) * cycles

    most_panels = max(target.l2_bytes // 2 // (max(block, 1) * tile.width * element), 1)
    row_sizes, strips = [sizes[loop] for loop in across], [tile.extent(loop) for loop in across]
    heights = [round_up(-(-m // down), tile.height) for down in _counts(-(-m // tile.height))]
    if DYNAMIC in row_sizes:  # The real size may be far below the nominal one.
        heights = [min(height, 2 * nests.NOMINAL_SIZE) for height in heights]
    candidates = [
        (
            _fill(row_sizes, strips, height),
            balanced(sizes[tile.lanes], panels * tile.width, tile.width),
        )
        for height in dict.fromkeys(heights)
        for panels in _counts(min(most_panels, -(-n // tile.width)))
    ]
    row_tiles, columns = min(candidates, key=lambda candidate: time(*candidate))
    chosen = dict.fromkeys(batch, 1) | {tile.lanes: columns}
    chosen |= reversed(list(zip(across, row_tiles, strict=True)))
    return {axes.index(loop): size for loop, size in chosen.items()}


def _row_tasks(
    group: Group, ops: dict[linalg.Generic, OpPlan], target: CpuTarget
) -> dict[int, int]:
    """Tasks whose intermediate results stay in the nearest cache that can hold a row."""
    sizes = group.axis_sizes()
    work = {op: nominal_count(nests.loop_sizes(op)) for op in group.members}
    if DYNAMIC not in sizes and max(work.values()) <= ONE_TASK:
        return {}
    multiples, floors = [1] * len(sizes), [1] * len(sizes)
    priority = list(reversed(range(len(sizes))))
    points, row, budget = nominal_count(sizes), 1, ONE_TASK
    passes = [
        op
        for op in group.members
        if not nests.only_moves(op) and 4 * work[op] >= max(work.values())
    ]
    if len(passes) > 1:
        # Stores past the caches drain while the next rows are computed, if they come in few.
        budget = target.l1_bytes // (32 if any(plan.streams for plan in ops.values()) else 16)
    for op in sorted(group.members, key=work.__getitem__):
        plan, axes, loop_sizes = ops[op], group.members[op], nests.loop_sizes(op)
        tile, trips = plan.registers, work[op]
        if is_product(op, tile):
            trips //= max(
                nominal_count(loop_sizes[i] for i in nests.loops(op, linalg.REDUCTION)), 1
            )
            budget = target.l2_bytes // 32
        elif 4 * trips < max(work.values()):
            continue  # Too little work to shape the tasks.
        row = max(row, trips // max(points, 1))
        if tile.interleaves(op) and tile.rows in axes:
            axis = axes.index(tile.rows)
            multiples[axis], budget = math.lcm(multiples[axis], tile.height), 4 * ONE_TASK
            priority.insert(0, priority.pop(priority.index(axis)))
            continue
        # Stores past the caches may come in any order, so a transpose then reads long rows.
        last_is_longest = (tile.lanes, tile.rows) if plan.streams else (tile.rows, tile.lanes)
        for loop in (loop for loop in last_is_longest if loop in axes):
            axis, least = axes.index(loop), 1
            if tile.rows != NO_LOOP and not is_product(op, tile):
                least = 1 if plan.streams else 64  # A transpose should use up whole cache lines.
            elif plan.block and loop == tile.lanes:
                # A sum down columns reads long pieces of rows, and keeps its outputs in L1.
                least = min(points // target.cores, nominal(sizes[axis]), target.l1_bytes // 8)
                if len(passes) > 1:  # The next pass should find its input in L2.
                    least = min(least, max(target.l2_bytes // 16 // row, 64))
            elif is_product(op, tile) and panel_bytes(op, tile) > target.l2_bytes // 4:
                least = 4 * tile.height  # Or it would do little but read panels.
            multiples[axis] = math.lcm(multiples[axis], tile.extent(loop))
            floors[axis] = max(floors[axis], least)
            priority.insert(0, priority.pop(priority.index(axis)))
    multiples = list(map(round_up, floors, multiples))
    wanted = max(1, min(budget // row, points // (2 * target.cores)))
    tiles = _fill([sizes[a] for a in priority], [multiples[a] for a in priority], wanted)
    return dict(sorted(zip(priority, tiles, strict=True)))
