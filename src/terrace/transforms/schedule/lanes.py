"""Choosing any op's register tile: above all, the loop that its vectors run along."""

import math

from terrace.analysis import nests
from terrace.analysis.nests import Access, nominal
from terrace.dialects import linalg, tensor
from terrace.ir import Effects
from terrace.ir.attributes import DenseArrayAttr
from terrace.ir.types import DYNAMIC
from terrace.target import CpuTarget
from terrace.transforms.schedule.products import product_tile
from terrace.transforms.schedule.registers import (
    ATTRIBUTE,
    FEWEST_TRIPS,
    MOST_ROWS,
    NO_LOOP,
    STREAMS,
    RegisterTile,
    bytes_of,
    depth_of,
    instructions,
    native_width,
    stride_along,
)

_TOO_SMALL_TO_REGROUP = 256
"""So few trips take well under a microsecond in any order, so they keep the source's."""


def register_tile(op: linalg.Generic, target: CpuTarget, strict: bool) -> RegisterTile:
    """The tile that an earlier pass recorded on a regular op, or else the best one."""
    if 0 in nests.loop_sizes(op):
        return RegisterTile()
    recorded = op.attributes.get(ATTRIBUTE)
    values = recorded.values if isinstance(recorded, DenseArrayAttr) else ()
    if len(values) == 4 and _is_legal(op, tile := RegisterTile(*values), strict):
        return tile
    return product_tile(op, target, strict) or _general_tile(op, target, strict)


def _is_legal(op: linalg.Generic, tile: RegisterTile, strict: bool) -> bool:
    """Attributes are text that anybody may have edited, so a recorded tile is not trusted."""
    blocks = [b for out in nests.outputs(op) for e in out.map.results if (b := nests.blocking(e))]
    parallel = nests.loops(op, linalg.PARALLEL)
    if tile.rows != NO_LOOP and not (
        tile.lanes not in (NO_LOOP, tile.rows) and tile.rows in parallel and _allows_rows(op)
    ):
        return False
    return (
        tile.lanes in (NO_LOOP, *_lane_choices(op, strict))
        and 0 < tile.width <= 1024
        and 0 < tile.height <= 64
        and all(size % tile.extent(loop) == 0 for loop, size in blocks)
    )


def _allows_rows(op: linalg.Generic) -> bool:
    return op.all_effects() == Effects.PURE


def _lane_choices(op: linalg.Generic, strict: bool) -> list[int]:
    found = nests.combiners(op)
    reorders = found is not None and not (strict and any(each.rounds for each in found))
    return [i for i, kind in enumerate(op.iterators) if kind == linalg.PARALLEL or reorders]


def _streams_rows(op: linalg.Generic, lanes: int, target: CpuTarget) -> bool:
    """Whether a reduction does little but read many rows from memory, and nothing rereads them."""
    parallel = nests.loops(op, linalg.PARALLEL)
    if not parallel or len(op.outputs) > 1 or instructions(op) > 4:
        return False
    return nominal(nests.loop_sizes(op)[parallel[-1]]) >= 8 * STREAMS and any(
        {lanes, parallel[-1]} <= read.used_dims
        and nests.nominal_count(shape := Access(value, read).shape) * bytes_of(value.type)
        > target.l2_bytes
        and DYNAMIC not in shape
        and len(value.uses) == 1
        and not isinstance(value.owner, linalg.Generic)
        for value, read in nests.inputs(op)
    )


def _general_tile(op: linalg.Generic, target: CpuTarget, strict: bool) -> RegisterTile:
    """The tile of an op that is no sum of outer products: its cheapest lanes, if any pay."""
    sizes, operands = nests.loop_sizes(op), nests.accesses(op)
    vector, reductions = native_width(op, target), nests.loops(op, linalg.REDUCTION)
    in_order = strict or nests.nominal_count(sizes) <= _TOO_SMALL_TO_REGROUP
    choices = [loop for loop in _lane_choices(op, in_order) if sizes[loop] != 1]
    costs = {loop: _lanes_cost(op, loop, vector) for loop in reversed(choices)}
    lanes = min(costs, key=costs.__getitem__, default=NO_LOOP)
    if lanes == NO_LOOP or costs[lanes] > instructions(op) + len(operands):
        return RegisterTile()  # Collecting the lanes one by one would cost more than it saves.
    rows = _turning_loop(op, lanes)
    gathers = any(stride_along(access, lanes) not in (-1, 0, 1, 2) for access in operands)
    simple = rows == NO_LOOP and not gathers and not (reductions and op.find(tensor.Extract))
    width = vector * (_vectors_at_once(op, lanes, vector, target) if simple else 1)
    for expr in (expr for access in operands for expr in access.map.results):
        if (block := nests.blocking(expr)) and block[0] == lanes:
            whole = simple and block[1] % vector == 0 and block[1] <= 8 * vector
            copies = len(operands) == 2 and not nests.computation(op)
            width = block[1] if whole and copies else math.gcd(width, block[1])
    if simple and lanes in reductions and _streams_rows(op, lanes, target):
        last = nests.loops(op, linalg.PARALLEL)[-1]
        tile = RegisterTile(lanes, min(width, 2 * vector), last, STREAMS)
        if _is_legal(op, tile, strict):
            return tile
    if simple and _is_short_chain(op, lanes) and (tile := _stacked(op, lanes, width, target)):
        return tile
    tile = RegisterTile(lanes, width, rows, 1 if rows == NO_LOOP else min(vector, MOST_ROWS))
    return tile if _is_legal(op, tile, strict) else RegisterTile()


def _is_short_chain(op: linalg.Generic, lanes: int) -> bool:
    """Whether each output is one chain of a few cheap steps, as under a window."""
    reductions = nests.loops(op, linalg.REDUCTION)
    is_light = len(op.outputs) == 1 and 0 < len(nests.computation(op)) <= 2
    return is_light and bool(reductions) and lanes not in reductions and depth_of(op) <= 64


def _stacked(op: linalg.Generic, lanes: int, width: int, target: CpuTarget) -> RegisterTile | None:
    """Where a row has too few chains to hide their latency, a tile of several rows."""
    written, vectors = op.maps[-1].positions or (), -(-width // native_width(op, target))
    if written[-1:] != (lanes,) or len(written) < 2:
        return None
    rows, most = written[-2], min(target.fma_units * target.fma_latency // vectors, MOST_ROWS)
    size = nominal(nests.loop_sizes(op)[rows])
    tile = RegisterTile(lanes, width, rows, -(-size // -(-size // max(most, 1))))
    return tile if tile.height > 1 and _is_legal(op, tile, True) else None


def _turning_loop(op: linalg.Generic, lanes: int) -> int:
    """A loop along which some input is contiguous that is not so along `lanes`."""
    if linalg.REDUCTION in op.iterators:
        return NO_LOOP
    sizes = nests.loop_sizes(op)
    crossing = [access for access in nests.inputs(op) if stride_along(access, lanes) is None]
    rows = [i for access in crossing for i in range(len(sizes)) if stride_along(access, i) == 1]
    blocked = nests.blocked_loops(op)
    usable = [
        i for i in rows if i != lanes and i not in blocked and nominal(sizes[i]) >= FEWEST_TRIPS
    ]
    return usable[0] if usable and _allows_rows(op) else NO_LOOP


def _lanes_cost(op: linalg.Generic, lanes: int, vector: int) -> float:
    """Roughly, instructions for each trip of the innermost loop."""
    size, depth, rows = nominal(nests.loop_sizes(op)[lanes]), depth_of(op), _turning_loop(op, lanes)
    total = float(instructions(op))
    for position, access in enumerate(nests.accesses(op)):
        stride, written = stride_along(access, lanes), position >= len(op.inputs)
        if stride in (0, 1):
            each = 1 if stride else 0.5
        elif stride in (2, -1) or (not written and stride_along(access, rows) == 1):
            each = 3  # Shuffled into place.
        else:
            each = 3 * vector
        total += each * (2 / depth if written else 1)
    if op.iterators[lanes] == linalg.REDUCTION:
        total += 2 * vector / (depth / min(size, vector))  # Summing the lanes at the end.
    return total * -(-size // vector) / size


def _vectors_at_once(op: linalg.Generic, lanes: int, vector: int, target: CpuTarget) -> int:
    """Several registers at a time hide the latency of a chain, above all an accumulator's."""
    size, reductions = nominal(nests.loop_sizes(op)[lanes]), nests.loops(op, linalg.REDUCTION)
    alone, light = len(op.outputs) == 1, 0 < len(nests.computation(op)) <= 2
    if _is_short_chain(op, lanes):
        if nests.loop_sizes(op)[lanes] == DYNAMIC:
            return 2  # The rows of an image are often short.
        vectors = -(-size // vector)
        strips = -(-vectors // (target.fma_units * target.fma_latency))
        return -(-vectors // strips)
    count = 4 if alone and (reductions or light) else 2
    while count > 1 and size < count * vector:
        count //= 2
    return count
