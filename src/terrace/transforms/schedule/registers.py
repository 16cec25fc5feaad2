"""The register tile of a generic op: which loops one trip of its innermost code covers."""

from functools import lru_cache
from typing import NamedTuple

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.dialects import linalg
from terrace.ir.affine import AffineMap, Binary, Dim, Expr
from terrace.ir.attributes import DenseArrayAttr
from terrace.ir.types import I1, FloatType, Type, dtype_of, element_type
from terrace.target import CpuTarget

ATTRIBUTE = "terrace.registers"
NO_LOOP = -1
STREAMS = 4
"""One core reads memory faster at this many distant places than at one."""
FEWEST_TRIPS = 4
"""What a loop needs to be worth a side of a tile."""
MOST_ROWS = 8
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


def streamed_input(op: linalg.Generic, tile: RegisterTile) -> int:
    """Which of a product's two inputs is read as vectors; the other is read a scalar at a time."""
    return int(tile.lanes in op.maps[1].used_dims)


def even_strips(rows: int, height: int) -> list[tuple[int, int]]:
    """How many strips of `height` cover the rows, then how many of which other height.

    Several strips that are one row short keep the FMA units busier than one very short strip.
    """
    count = -(-rows // height)
    short = count * height - rows
    if short <= count and height > 1:
        return [(count - short, height), (short, height - 1)]
    return [(rows // height, height), (int(rows % height > 0), rows % height)]


def instructions(op: linalg.Generic) -> int:
    """Roughly what one trip of the body costs."""
    return sum(12 if inner.name.startswith("math.") else 1 for inner in nests.computation(op))


def native_width(op: linalg.Generic, target: CpuTarget) -> int:
    """The lanes of one register of the narrowest type that the body computes in."""
    values = [value for inner in nests.computation(op) for value in inner.values]
    types = [v.type for v in values or op.body.entry.arguments if v.type is not I1]
    floats = [max(4, bytes_of(type)) for type in types if isinstance(type, FloatType)]
    return target.vector_bytes // min(floats or [max(2, bytes_of(type)) for type in types] or [4])


def depth_of(op: linalg.Generic) -> int:
    """The nominal number of terms for each output."""
    sizes = nests.loop_sizes(op)
    return nests.nominal_count(sizes[loop] for loop in nests.loops(op, linalg.REDUCTION))
