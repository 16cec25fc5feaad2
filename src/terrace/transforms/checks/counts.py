"""The number of a value's elements, or of a parallel loop's trips, does not wrap round in 64 bits.

Later passes multiply sizes freely, and would otherwise allocate or compute too little.
A size of 0 counts as 1, since a reshape may multiply the others without it.
"""

import math
from collections.abc import Sequence

from terrace import limits
from terrace.analysis.linear import Form
from terrace.analysis.shapes import Combined, Extent, Size
from terrace.dialects import arith, bufferization, gpu, memref, scf, tensor
from terrace.dialects.mixed import mix
from terrace.ir import AnyValue
from terrace.ir.types import DYNAMIC, ShapedType
from terrace.transforms.checks.guard import Guard, checks, extents
from terrace.transforms.indices import bounds_of, trip_count

TOO_LARGE = "needs more memory than there is; pass smaller sizes"
_NEVER_WRAPS = 2**62
"""A count that is proved to be at most this needs no test: if it is too large, allocating fails."""


def countable(sizes: Sequence[Size], g: Guard, enough: int = _NEVER_WRAPS) -> None:
    """Their product is at most `limits.ELEMENTS`, unless it is proved to be at most `enough`."""
    forms = [_form(size, g) for size in sizes]
    is_known = not any(form.terms for form in forms)  # Then it may become a type's static shape.
    if _most(forms, g) <= (limits.ELEMENTS if is_known else enough):
        return
    key = tuple((form.shape, form.constant) for form in forms)
    if key in (prelude := g.prelude).tested:
        return
    prelude.tested.add(key)
    # A size that may be anything is tested where it stands, after whatever else it must satisfy.
    is_modest = all(_highest(form, g) <= _NEVER_WRAPS for form in forms)
    if is_modest and (early := _in_prelude(sizes, g)):
        sizes, g = early, g.within(prelude.b)
    g.insist(is_countable(g.product([at_least_one(size, g) for size in sizes]), g), TOO_LARGE)


def at_least_one(size: Size, g: Guard) -> AnyValue:
    """As a float."""
    if isinstance(size, int):
        return g.as_float(max(size, 1))
    return g.compute(arith.MaximumF, g.as_float(size), g.as_float(1))


def is_countable(count: AnyValue, g: Guard) -> AnyValue:
    return g.compare_floats(count, "ole", limits.ELEMENTS)


def _in_prelude(sizes: Sequence[Size], g: Guard) -> list[Size] | None:
    found: list[Size] = [early for size in sizes if (early := g.prelude.size(size)) is not None]
    return found if len(found) == len(sizes) else None


def _form(size: Size, g: Guard) -> Form:
    """Of a size, or of a sum of sizes."""
    return sum(map(g.form, size.parts), Form.of(0)) if isinstance(size, Combined) else g.form(size)


def _highest(form: Form, g: Guard) -> float:
    return max(g.ranges.interval(form).high, 1)


def _most(forms: Sequence[Form], g: Guard) -> float:
    """A bound on the product of these sizes.

    Those that follow different dimensions of one value are bounded together, as it is countable.
    """
    followed: dict[Extent, None] = {}
    together: float = 1
    for form in forms:
        match list(form.terms.items()):
            case [(Extent() as extent, factor)] if extent not in followed:
                followed[extent] = None
                together *= max(factor, 1) + max(form.constant, 0)
            case _:
                together *= _highest(form, g)
    for value in dict.fromkeys(extent.value for extent in followed):
        fixed = math.prod(size for size in value.typed(ShapedType).type.shape if size > 0)
        together *= max(limits.ELEMENTS // fixed, 1)
    return min(together, math.prod(_highest(form, g) for form in forms))


def _possible(dynamic: Sequence[AnyValue], made: AnyValue, g: Guard) -> None:
    g.not_negative(dynamic)
    if dynamic:
        countable(mix(made.typed(ShapedType).type.shape, dynamic), g)


@checks(tensor.Empty, tensor.Splat, memref.Allocation, bufferization.AllocTensor)
def allocation(
    op: tensor.Empty | tensor.Splat | memref.Allocation | bufferization.AllocTensor, g: Guard
) -> None:
    _possible(op.dynamic_sizes, op.values[0], g)


@checks(tensor.Generate)
def generation(op: tensor.Generate, g: Guard) -> None:
    _possible(op.dynamic_extents, op.result, g)


@checks(memref.Realloc)
def reallocation(op: memref.Realloc, g: Guard) -> None:
    g.not_negative([op.size] if op.size else [])


@checks(tensor.CollapseShape, memref.CollapseShape)
def merged_sizes(op: tensor.CollapseShape | memref.CollapseShape, g: Guard) -> None:
    """All that `Ranges` knows of a product of unknown sizes is that it is within the limit."""
    shape = op.src.type.shape
    if any(sum(shape[dim] == DYNAMIC for dim in group) > 1 for group in op.reassociation):
        countable(extents(op.src), g, enough=limits.ELEMENTS)


def countable_trips(op: scf.Forall | scf.Parallel, g: Guard) -> None:
    """An outermost loop's trips are numbered when it becomes a launch. Its steps are positive."""
    if any(isinstance(outer, scf.Forall | scf.Parallel | gpu.Launch) for outer in op.ancestors()):
        return
    if _most([g.form(upper) - g.form(lower) for lower, upper, _ in bounds_of(op)], g) < 2**63:
        return
    counts = [trip_count(g.b, bounds) for bounds in bounds_of(op)]
    is_few = g.compare_floats(g.product(counts), "ole", _NEVER_WRAPS)
    holds = g.all(is_few, *(g.compare(count, "sge", 0) for count in counts))
    g.insist(holds, "has more trips than can be counted; pass closer bounds")
