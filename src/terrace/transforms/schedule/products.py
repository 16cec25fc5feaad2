"""Choosing the register tile of a contraction, which runs as a sum of outer products."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from terrace.analysis import nests
from terrace.analysis.nests import Access, nominal
from terrace.dialects import arith, linalg
from terrace.ir.types import DYNAMIC, FloatType, element_type
from terrace.target import CpuTarget
from terrace.transforms.schedule.registers import (
    FEWEST_TRIPS,
    MOST_ROWS,
    NO_LOOP,
    RegisterTile,
    bytes_of,
    depth_of,
    even_strips,
    stride_along,
)

_WAYS, _WAY_BYTES = 8, 4096
"""Of a typical L1 cache."""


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
    depth = depth_of(op)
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
        wide = [i for i in own if i in streamed.map.used_dims and nominal(sizes[i]) >= FEWEST_TRIPS]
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
    long = [depths.get(i, -1) for i in loops if nominal(sizes[i]) >= FEWEST_TRIPS]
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
    for height in range(1, min(rows, MOST_ROWS) + 1):
        for count in range(1, min(vectors, 8) + 1):
            # NEON multiplies by a lane, and LLVM loads all the rows' scalars before it starts.
            scalars = height - 1 if target.architecture == "aarch64" else 0
            if height * count + (count if height > 1 else 1) + scalars <= registers:
                yield height, count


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
