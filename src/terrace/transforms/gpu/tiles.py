"""Seeing a contraction as a batch of matmuls, and choosing its tiles.

Loops that only one input has are its rows or its columns, and each kind of loop is flattened into
one. So a convolution is a matmul whose operand is gathered as its tiles are loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from terrace.analysis import nests
from terrace.errors import InputError
from terrace.ir.pipeline import Context
from terrace.ir.types import BF16, F16, F32, F64
from terrace.target import KERNELS, GpuTarget, Tuning
from terrace.transforms.gpu.build import WARP
from terrace.transforms.gpu.members import Member, Place, axis_sizes

_SHORTEST_SIDE = 8
_SIDES = (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (64, 32), (32, 32)
_LOAD_COST = 48
"""What loading a tile's row or column costs, in multiply-adds."""


class Tile(NamedTuple):
    rows: int
    columns: int
    terms: int


@dataclass(frozen=True)
class ProductPlan:
    members: Sequence[Member]
    product: Member
    sides: tuple[int, int]
    """Which of the product's inputs has the rows, and which the columns."""
    batch: Sequence[int]
    rows: Sequence[int]
    columns: Sequence[int]
    """The axes of each kind, outermost first."""
    tile: Tile
    tensor_cores: bool
    workers: tuple[int, int]
    """How many warps, or without tensor cores how many threads, share the rows and the columns."""
    stages: int
    widest: int
    """The most elements that one access to global memory may take."""
    no_tma: str | None = None
    """On a GPU that has TMA, why the kernel does without."""

    @property
    def threads(self) -> int:
        return self.workers[0] * self.workers[1] * (WARP if self.tensor_cores else 1)

    def __str__(self) -> str:
        how = "on the tensor cores" if self.tensor_cores else "by multiply-adds"
        text = "a block of {} threads takes {}x{} results, {} terms at a time, {}"
        why = f", without TMA and wgmma because {self.no_tma}" if self.no_tma else ""
        return text.format(self.threads, *self.tile, how) + why


def plan_product(members: Sequence[Member], widest: int, context: Context) -> ProductPlan | None:
    """None unless one member is a contraction, and the others only work on its result."""
    product, *others = [each for each in members if each.inner] or [None]
    if not product or others or context.strict:
        return None
    if product.spreads or not nests.sums_products(product.op):
        return None
    result, written = product.outputs[0], {p.value for each in members for p in each.outputs}
    if result.element in (F16, BF16) or any(place.value in written for place in product.inputs):
        return None
    sizes = axis_sizes(members)
    axes = sorted(range(len(sizes)), key=lambda axis: (sizes[axis] != 1, -result.stride(axis)))
    x, y = product.inputs
    sides = (1, 0) if axes and x.uses(axes[-1]) and not y.uses(axes[-1]) else (0, 1)
    lhs, rhs = (product.inputs[side] for side in sides)
    rows = [axis for axis in axes if lhs.uses(axis) and not rhs.uses(axis)]
    columns = [axis for axis in axes if rhs.uses(axis) and not lhs.uses(axis)]
    batch = [axis for axis in axes if axis not in rows + columns]
    count, height, width = (
        nests.nominal_count(sizes[a] for a in each) for each in (batch, rows, columns)
    )
    if min(height, width) < _SHORTEST_SIDE or 0 in product.sizes:
        return None

    tensor_cores = _suits_tensor_cores(lhs, rhs, result, context)
    terms = 32 if tensor_cores and lhs.bytes == 2 else 16
    # What is asked of a kernel with TMA does not suit the others.
    tuning = context.tuning if context.tuning.kernel in (None, KERNELS[0]) else Tuning()
    fitting = [each for each in _SIDES if max(each) <= 64 or result.bytes < F64.width // 8]
    assert context.gpu
    tile = Tile(*tuning.tile or (*best_sides(fitting, count, height, width, context.gpu), terms))
    workers = min(tile.rows // 4, 16), min(tile.columns // 4, 16)
    if tensor_cores:
        workers = tuning.warps or (2, 2)
    stages = tuning.stages or (4 if tensor_cores else 3)
    plan = ProductPlan(
        members, product, sides, batch, rows, columns, tile, tensor_cores, workers, stages, widest
    )
    _check(plan)
    return plan


def _suits_tensor_cores(lhs: Place, rhs: Place, result: Place, context: Context) -> bool:
    inputs = (F16, BF16, F32) if context.tf32 else (F16, BF16)
    return result.element is F32 and lhs.element is rhs.element and lhs.element in inputs


def best_sides(
    choices: Sequence[tuple[int, int]], count: int, height: int, width: int, gpu: GpuTarget
) -> tuple[int, int]:
    """Large tiles load less, and small ones waste less and keep more multiprocessors busy."""

    def cost(sides: tuple[int, int]) -> int:
        blocks = count * -(-height // sides[0]) * -(-width // sides[1])
        return -(-blocks // gpu.multiprocessors) * (sides[0] * sides[1] + _LOAD_COST * sum(sides))

    return min(choices, key=cost)


def _check(plan: ProductPlan) -> None:
    """The compiler's own choices always pass."""
    tile, least = plan.tile, 16 if plan.tensor_cores else 4
    numbers = *tile, *plan.workers
    if (
        any(number < 1 or number & number - 1 for number in numbers)
        or plan.stages < 1
        or min(tile.rows // plan.workers[0], tile.columns // plan.workers[1], tile.terms) < least
        or not WARP <= plan.threads <= min(1024, min(tile.rows, tile.columns) * tile.terms)
    ):
        raise InputError(
            f"this contraction cannot be tiled so that {plan}, in {plan.stages} stages",
            plan.product.op.location,
            "choose powers of two that give each warp at least 16 rows, columns and terms",
        )
