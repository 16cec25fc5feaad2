"""How one op runs within a task: whether it packs an input, and the blocks of its reduction.

Blocks decide rounding, so nothing here depends on the number of cores.
"""

import math
from dataclasses import dataclass

from terrace.analysis import nests
from terrace.analysis.nests import nominal, nominal_count
from terrace.dialects import linalg
from terrace.ir.types import DYNAMIC
from terrace.target import CpuTarget
from terrace.transforms.schedule.registers import (
    NO_LOOP,
    STREAMS,
    RegisterTile,
    bytes_of,
    streamed_input,
    stride_along,
)

_LONG_SUM = 1 << 13
"""The terms in a block of a sum whose blocks need not fit any cache."""
_SUBTOTAL, _SHORTEST_SUBTOTAL = 1 << 12, 1 << 7
"""The terms that are summed apart, and the fewest for which that keeps the error down."""


@dataclass(frozen=True)
class OpPlan:
    registers: RegisterTile
    block: int | None = None
    """How many trips of the first reduction loop run before the outputs are revisited."""
    packs: bool = False
    """Whether each task first copies its part of the streamed input into panels."""
    ahead: tuple[int, ...] = ()
    """For each operand, how many bytes further on the next task's part is; 0 is no prefetch.
    For an op that packs, how far the copy looks ahead in its source."""
    streams: bool = False
    """Whether its result goes to memory past the caches."""
    subtotals: tuple[tuple[int, int], ...] = ()
    """Reduction loops, each with how many of its trips are summed apart from the others."""


def is_packed(op: linalg.Generic) -> bool:
    return any(nests.blocking(expr) for access in nests.inputs(op) for expr in access.map.results)


def is_product(op: linalg.Generic, tile: RegisterTile) -> bool:
    """Whether `op` is a contraction that `tile` runs as outer products."""
    if tile.lanes not in nests.loops(op, linalg.PARALLEL) or not nests.is_contraction(op):
        return False
    streamed = streamed_input(op, tile)
    plain = op.maps[streamed].positions is not None or is_packed(op)
    return plain and [tile.lanes in each.used_dims for each in op.maps[:2]].count(True) == 1


def panel_bytes(op: linalg.Generic, tile: RegisterTile) -> int:
    """The size of a product's streamed input for one trip of its batch loops."""
    sizes = nests.loop_sizes(op)
    loops = [tile.lanes, *nests.loops(op, linalg.REDUCTION)]
    return nominal_count(sizes[loop] for loop in loops) * bytes_of(op.results[0].type)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def balanced(size: int, most: int, multiple: int = 1) -> int:
    """A tile of about `most`, such that the last one is not much smaller than the others."""
    most = max(most // multiple, 1) * multiple
    if size == DYNAMIC:
        return most
    return round_up(-(-max(size, 1) // -(-max(size, 1) // most)), multiple)


def reusing_loops(op: linalg.Generic, tile: RegisterTile) -> list[int]:
    """The loops of a product over which its streamed input is read again."""
    streamed = op.maps[streamed_input(op, tile)]
    return [i for i in nests.loops(op, linalg.PARALLEL) if i not in streamed.used_dims]


def reuse_count(op: linalg.Generic, tile: RegisterTile) -> int:
    """How often a product uses each element of its streamed input."""
    return nominal_count(nests.loop_sizes(op)[loop] for loop in reusing_loops(op, tile))


def is_bound_by_weights(op: linalg.Generic, tile: RegisterTile, target: CpuTarget) -> bool:
    """Whether a product has so few rows that reading its streamed input is the work."""
    streamed = nests.inputs(op)[streamed_input(op, tile)]
    large = nominal_count(streamed.shape) * bytes_of(streamed.value.type) > target.l2_bytes // 2
    return large and reuse_count(op, tile) <= 8


def plan_op(op: linalg.Generic, tile: RegisterTile, target: CpuTarget, strict: bool) -> OpPlan:
    sizes, reductions = nests.loop_sizes(op), nests.loops(op, linalg.REDUCTION)
    if not reductions or reductions[0] not in nests.granules(op):
        return OpPlan(tile)
    first, inner = sizes[reductions[0]], nominal_count(sizes[loop] for loop in reductions[1:])
    depth, packs = nominal(first) * inner, False
    if is_product(op, tile):
        streamed = nests.inputs(op)[streamed_input(op, tile)]
        reuse = reuse_count(op, tile)
        element = bytes_of(op.results[0].type)
        # A block of panels fills half of the L2 cache, and is read once for each strip of rows.
        most = target.l2_bytes // 2 // (max(tile.width, 64) * element)
        if is_packed(op) and reuse <= tile.height:
            most = _LONG_SUM  # The panels are read once.
        elif not is_packed(op):
            as_it_lies = stride_along(streamed, tile.lanes) == 1
            small = panel_bytes(op, tile) <= target.l1_bytes and first != DYNAMIC
            packs = not as_it_lies or (reuse > tile.height and not small)
            if as_it_lies and not small and reuse <= 64:
                # Reading the input is most of the work, so read long pieces of few rows.
                most = 256 if packs else STREAMS
    elif tile.lanes not in (NO_LOOP, *reductions) and depth > 64:
        most = STREAMS
    elif not strict and any(each.rounds for each in nests.combiners(op) or ()):
        # Sums of sums: the error grows with the square root of the length.
        most = round_up(max(_LONG_SUM, math.isqrt(depth * tile.width)), tile.width)
    else:
        return OpPlan(tile)
    multiple = math.lcm(nests.granules(op)[reductions[0]], tile.extent(reductions[0]))
    block = balanced(first, most // inner, multiple)
    return OpPlan(tile, block if first == DYNAMIC or block < first else None, packs)


def subtotals(op: linalg.Generic, plan: OpPlan) -> tuple[tuple[int, int], ...]:
    """Keep the error of a long sum from growing in step with its length, where blocks do not."""
    sizes, reductions = nests.loop_sizes(op), nests.loops(op, linalg.REDUCTION)
    if not reductions or not any(each.rounds for each in nests.combiners(op) or ()):
        return ()
    tile = plan.registers
    if reductions == [tile.lanes]:
        return ()  # Each block of a row is summed apart already.
    granules, found = nests.granules(op), list[tuple[int, int]]()
    for loop in reductions:
        block = plan.block if loop == reductions[0] else None
        if sizes[loop] != DYNAMIC:
            is_long = sizes[loop] > 4 * _SUBTOTAL
        elif is_product(op, tile):
            # The loop may be short, so pay for subtotals only where blocks cannot serve as them.
            inner = nominal_count(sizes[each] for each in reductions[1:])
            is_long = block is not None and block * inner < _SHORTEST_SUBTOTAL
        else:
            is_long = True
        if is_long and loop in granules:
            multiple = math.lcm(granules[loop], tile.extent(loop), block or 1)
            length = max(_SUBTOTAL, math.isqrt(nominal(sizes[loop])))
            found.append((loop, round_up(length, multiple)))
    return tuple(found)
