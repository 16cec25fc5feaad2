"""The register tile of a generic op: which loops one trip of its innermost code covers."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from terrace.analysis import nests
from terrace.analysis.nests import Access, nominal
from terrace.dialects import arith, linalg, tensor
from terrace.ir import Effects
from terrace.ir.affine import AffineMap, Binary, Dim, Expr
from terrace.ir.attributes import DenseArrayAttr
from terrace.ir.types import DYNAMIC, I1, FloatType, Type, dtype_of, element_type
from terrace.target import CpuTarget

ATTRIBUTE = "terrace.registers"
NO_LOOP = -1
STREAMS = 4
"""One core reads memory faster at this many distant places than at one."""
_TOO_SMALL_TO_REGROUP = 256
"""So few trips take well under a microsecond in any order, so they keep the source's."""
_FEWEST = 4
"""The trips that a loop needs to be worth a side of a tile."""
_WAYS, _WAY_BYTES = 8, 4096
"""Of a typical L1 cache."""
_MOST_ROWS = _WAYS
"""More rows at a stride of a power of two would evict each other from the L1 cache."""


class RegisterTile(NamedTuple):
    """`width` trips of the loop `lanes`, as a vector, for each of `height` trips of `rows`."""

    lanes: int = NO_LOOP
    width: int = 1
    rows: int = NO_LOOP
    height: int = 1

    def extent(self, loop: int) -> int:
        return self.width if loop == self.lanes else self.height if loop == self.rows else 1

    def interleaves(self, op: linalg.Generic) -> bool:
        """Whether its rows are separate reductions, which lie as far apart as they can."""
        return self.rows != NO_LOOP and self.lanes in nests.loops(op, linalg.REDUCTION)

    def record(self, op: linalg.Generic) -> None:
        op.attributes[ATTRIBUTE] = DenseArrayAttr(tuple(self))


def bytes_of(type: Type) -> int:
    return dtype_of(element_type(type)).itemsize


@lru_cache(4096)
def step_along(expr: Expr, loop: int, extent: int = 1) -> int | None:
    """How far `expr` moves for each trip of `loop` within an aligned strip, if evenly."""
    if loop not in expr.dims:
        return 0
    if block := nests.blocking(expr):
        within = isinstance(expr, Binary) and expr.operator == "mod"
        return int(within) if block[1] % extent == 0 else None
    terms = expr.linear.terms
    even = all(atom is Dim(loop) or loop not in atom.dims for atom in terms)
    return terms.get(Dim(loop), 0) if even else None


def stride_along(access: Access, loop: int) -> int | None:
    """The distance in elements between a loop's trips, if only the last dimension moves."""
    return _stride_along(access.map, loop)


@lru_cache(4096)
def _stride_along(read: AffineMap, loop: int) -> int | None:
    steps = [step_along(expr, loop) for expr in read.results]
    return None if any(step != 0 for step in steps[:-1]) else steps[-1] if steps else 0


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


def streamed_input(op: linalg.Generic, tile: RegisterTile) -> int:
    """Which of a product's two inputs is read as vectors; the other is read a scalar at a time."""
    return int(tile.lanes in op.maps[1].used_dims)


def product_tile(op: linalg.Generic, target: CpuTarget, strict: bool) -> RegisterTile | None:
    """The cheapest tile for a contraction as a sum of outer products, if it is best seen so.

    Matmuls, batch matmuls and convolutions differ only in their maps: `lanes` is a loop that only
    one input has, and `rows` is one that only the other has.
    """
    if not nests.is_contraction(op) or op.maps[2].positions is None or 0 in nests.loop_sizes(op):
        return None
    return min(_product_tiles(op, target, strict), default=(0, None))[1]


def _product_tiles(
    op: linalg.Generic, target: CpuTarget, strict: bool
) -> Iterator[tuple[float, RegisterTile]]:
    """Each candidate, with its cycles for one trip of all the other parallel loops."""
    sizes, (*ins, out) = nests.loop_sizes(op), nests.accesses(op)
    parallel = nests.loops(op, linalg.PARALLEL)
    reductions = nests.loops(op, linalg.REDUCTION)
    depth = _depth(op)
    vector = target.vector_bytes // bytes_of(out.value.type)
    fused = target.has_fma and not strict and isinstance(element_type(out.value.type), FloatType)
    registers = target.vector_registers - (1 if fused else 2)
    for streamed, other in ins, ins[::-1]:
        blocked = any(nests.blocking(expr) for expr in streamed.map.results)
        if streamed.map.positions is None or blocked:
            continue
        own = [i for i in parallel if i not in other.map.used_dims]
        across = [i for i in parallel if i not in streamed.map.used_dims]
        reuse = nests.nominal_count(sizes[loop] for loop in across)
        wide = [i for i in own if i in streamed.map.used_dims and nominal(sizes[i]) >= _FEWEST]
        for lanes in _without_batches(wide, streamed, sizes):
            constant = isinstance(streamed.value.owner, arith.Constant)
            contiguous = stride_along(streamed, lanes) == 1
            if reuse == 1 and not (constant or contiguous):
                continue  # Dot products along the reduction read it once, as it lies.
            # Both in cycles for each vector of products.
            packing = 0 if constant else (2 if contiguous else 6) / reuse
            turning = 0 if stride_along(out, lanes) == 1 else 12 / depth
            if other.map.positions and not any(stride_along(other, i) == 1 for i in reductions):
                turning += 12 / nominal(sizes[lanes])  # The other input must be transposed.
            for rows in _without_batches(across, other, sizes) or [NO_LOOP]:
                m, n = sizes[rows] if across else 1, nominal(sizes[lanes])
                scattered = 0.02 * (stride_along(other, rows) is None and len(across) > 1)
                competes = m > 64 and _share_sets(other, rows)
                for height, count, cycles in _timed_shapes(m, n, vector, registers, target):
                    crowded = 0.06 * (height > _WAYS // 2 and competes)
                    # A narrower last panel makes sizes dynamic, which rules out prefetching.
                    ragged = 0.03 * (n % vector == 0 and n % (count * vector) not in (0, n))
                    cost = cycles * vector + packing + turning + scattered + crowded + ragged
                    yield cost, RegisterTile(lanes, count * vector, rows, height)


def _without_batches(loops: Sequence[int], read: Access, sizes: Sequence[int]) -> list[int]:
    """A dynamic loop outside a long one is most likely a batch, often of 1, which fills no tile."""
    depths = {i: dim for dim, expr in enumerate(read.map.results) for i in expr.dims}
    long = [depths.get(i, -1) for i in loops if nominal(sizes[i]) >= _FEWEST]
    return [i for i in loops if sizes[i] != DYNAMIC or depths.get(i, -1) == max(long)]


def _share_sets(access: Access, rows: int) -> bool:
    """Whether the elements of successive rows compete for one set of the L1 cache."""
    dims = [dim for dim, expr in enumerate(access.map.results) if rows in expr.dims]
    later = access.shape[dims[-1] + 1 :] if dims else ()
    return DYNAMIC not in later and math.prod(later) * bytes_of(access.value.type) % _WAY_BYTES == 0


@lru_cache(1024)
def _timed_shapes(
    m: int, n: int, vector: int, registers: int, target: CpuTarget
) -> list[tuple[int, int, float]]:
    """Each of `_shapes`, with its cycles for each element of an m by n outer product."""
    return [
        (height, count, _cycles(m, n, height, count, vector, target) / (nominal(m) * n))
        for height, count in _shapes(nominal(m), -(-n // vector), registers, target)
    ]


def _shapes(
    rows: int, vectors: int, registers: int, target: CpuTarget
) -> Iterator[tuple[int, int]]:
    """Rows by vectors of accumulators that leave a register for each vector that is loaded."""
    for height in range(1, min(rows, _MOST_ROWS) + 1):
        for count in range(1, min(vectors, 8) + 1):
            # NEON multiplies by a lane, and LLVM loads all the rows' scalars before it starts.
            scalars = height - 1 if target.architecture == "aarch64" else 0
            if height * count + (count if height > 1 else 1) + scalars <= registers:
                yield height, count


def even_strips(rows: int, height: int) -> list[tuple[int, int]]:
    """How many strips of `height` cover the rows, then how many of which other height.

    Several strips that are one row short keep the FMA units busier than one very short strip.
    """
    count = -(-rows // height)
    short = count * height - rows
    if short <= count and height > 1:
        return [(count - short, height), (short, height - 1)]
    return [(rows // height, height), (int(rows % height > 0), rows % height)]


def _cycles(m: int, n: int, height: int, count: int, vector: int, target: CpuTarget) -> float:
    """The cycles that tiles of `height` by `count` vectors take over one m by n outer product."""

    def tile(rows: int, vectors: int) -> float:
        # With no accumulator to spare, any late load stalls a chain.
        arithmetic = max(rows * vectors / target.fma_units, target.fma_latency * 1.15)
        loads = (rows + vectors) / 2
        # The vectors come from the L2 cache and the scalars from L1, so favour taller tiles.
        return max(arithmetic, loads) + 0.15 * vectors + 0.02 * rows

    def strips(size: int, step: int) -> list[tuple[int, int]]:
        return [(size // step, step), (int(size % step > 0), size % step)]

    timed = 120 * height  # Rows that stand for a dynamic number: so many leave no remainder.
    row_strips = even_strips(timed if m == DYNAMIC else m, height)
    total = sum(
        tall * wide * tile(rows, vectors)
        for tall, rows in row_strips
        for wide, vectors in strips(-(-n // vector), count)
    )
    return total * nominal(m) / timed if m == DYNAMIC else total


def instructions(op: linalg.Generic) -> int:
    """Roughly what one trip of the body costs."""
    return sum(12 if inner.name.startswith("math.") else 1 for inner in nests.computation(op))


def native_width(op: linalg.Generic, target: CpuTarget) -> int:
    """The lanes of one register of the narrowest type that the body computes in."""
    values = [value for inner in nests.computation(op) for value in inner.values]
    types = [v.type for v in values or op.body.entry.arguments if v.type is not I1]
    floats = [max(4, bytes_of(type)) for type in types if isinstance(type, FloatType)]
    return target.vector_bytes // min(floats or [max(2, bytes_of(type)) for type in types] or [4])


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
    tile = RegisterTile(lanes, width, rows, 1 if rows == NO_LOOP else min(vector, _MOST_ROWS))
    return tile if _is_legal(op, tile, strict) else RegisterTile()


def _is_short_chain(op: linalg.Generic, lanes: int) -> bool:
    """Whether each output is one chain of a few cheap steps, as under a window."""
    reductions = nests.loops(op, linalg.REDUCTION)
    is_light = len(op.outputs) == 1 and 0 < len(nests.computation(op)) <= 2
    return is_light and bool(reductions) and lanes not in reductions and _depth(op) <= 64


def _stacked(op: linalg.Generic, lanes: int, width: int, target: CpuTarget) -> RegisterTile | None:
    """Where a row has too few chains to hide their latency, a tile of several rows."""
    written, vectors = op.maps[-1].positions or (), -(-width // native_width(op, target))
    if written[-1:] != (lanes,) or len(written) < 2:
        return None
    rows, most = written[-2], min(target.fma_units * target.fma_latency // vectors, _MOST_ROWS)
    size = nominal(nests.loop_sizes(op)[rows])
    tile = RegisterTile(lanes, width, rows, -(-size // -(-size // max(most, 1))))
    return tile if tile.height > 1 and _is_legal(op, tile, True) else None


def _depth(op: linalg.Generic) -> int:
    """The nominal number of terms for each output."""
    sizes = nests.loop_sizes(op)
    return nests.nominal_count(sizes[loop] for loop in nests.loops(op, linalg.REDUCTION))


def _turning_loop(op: linalg.Generic, lanes: int) -> int:
    """A loop along which some input is contiguous that is not so along `lanes`."""
    if linalg.REDUCTION in op.iterators:
        return NO_LOOP
    sizes = nests.loop_sizes(op)
    crossing = [access for access in nests.inputs(op) if stride_along(access, lanes) is None]
    rows = [i for access in crossing for i in range(len(sizes)) if stride_along(access, i) == 1]
    blocked = nests.blocked_loops(op)
    usable = [i for i in rows if i != lanes and i not in blocked and nominal(sizes[i]) >= _FEWEST]
    return usable[0] if usable and _allows_rows(op) else NO_LOOP


def _lanes_cost(op: linalg.Generic, lanes: int, vector: int) -> float:
    """Roughly, instructions for each trip of the innermost loop."""
    size, depth, rows = nominal(nests.loop_sizes(op)[lanes]), _depth(op), _turning_loop(op, lanes)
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
