"""Elements, slices and views stay inside what they are taken from."""

from collections.abc import Sequence

from terrace.analysis.shapes import Extent, loop_extents
from terrace.dialects import arith, linalg, math, memref, scf, tensor
from terrace.dialects.mixed import Index, Sliced, mix
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.affine import AffineMap, Const, Dim, Expr
from terrace.ir.types import INDEX, MemRefType, ShapedType, VectorType, dtype_of
from terrace.transforms.checks.allocations import root_of
from terrace.transforms.checks.counts import countable
from terrace.transforms.checks.guard import LONGEST_REACH, Guard, checks, extents
from terrace.transforms.indices import add, apply, ends, folded, multiply


@checks(tensor.Extract, tensor.Insert, memref.Load, memref.Store)
@checks(memref.AtomicRMW, memref.GenericAtomicRMW)
def element(op: Operation, g: Guard) -> None:
    """The last operands of each are a tensor or a buffer, and then its indices."""
    whole, *indices = op.operands[-op.segments[-1] - 1 :]
    for dim, index in enumerate(indices):
        g.inside(index, whole, dim)


def span(g: Guard, offset: Index, size: Index, stride: Index, whole: Extent, message: str) -> None:
    """`size` elements, `stride` apart, lie inside a dimension. An empty span lies anywhere."""
    start, count, step, limit = map(g.form, (offset, size, stride, whole))
    if not count.terms and count.constant == 0:
        return
    if not step.terms or not count.terms:
        last = start + (step * (count.constant - 1) if step.terms else (count - 1) * step.constant)
        with g.ranges.scope():
            is_valid = g.ranges.proves(count)
            g.ranges.assume(count - 1)
            if is_valid and g.ranges.proves(start, limit - start - 1, last, limit - last - 1):
                return

    # No sum or product below counts unless the comparisons beside it show that it cannot wrap.
    steps = g.compute(arith.SubI, size, 1)
    if folded(stride) == 1:
        fits = [g.compare(steps, "ult", g.compute(arith.SubI, whole, offset))]
    else:
        distance = g.b.add(math.AbsI(g.value(stride))).result
        most = g.compute(arith.DivUI, whole, g.compute(arith.MaxUI, distance, 1))
        is_short = g.any(g.compare(steps, "ule", most), g.compare(stride, "eq", 0))
        end = g.compute(arith.AddI, offset, g.compute(arith.MulI, steps, stride))
        fits = [g.compare(size, "sgt", 0), is_short, g.compare(end, "ult", whole)]
    holds = g.all(g.compare(offset, "ult", whole), *fits)
    if not g.ranges.proves(count - 1):
        holds = g.any(g.compare(size, "eq", 0), holds)
    g.insist(holds, message)
    g.ranges.assume(count)


def _slice(op: Sliced, whole: AnyValue, g: Guard) -> None:
    for offset, size, stride, extent in zip(*op.slice, extents(whole), strict=True):
        message = (
            f"is out of bounds in dimension {extent.dim} of {whole.type};"
            " give an offset, a size and a stride that stay inside it"
        )
        span(g, offset, size, stride, extent, message)
        g.defuse(size, range(2**63))


@checks(tensor.ExtractSlice, memref.SubView)
def taken_slice(op: tensor.ExtractSlice | memref.SubView, g: Guard) -> None:
    _slice(op, op.source, g)
    if op.sizes and not all(arith.constant_int(stride) for stride in op.slice.strides):
        countable(op.slice.sizes, g)  # With a stride of 0, any size stays inside.


@checks(tensor.InsertSlice, tensor.ParallelInsertSlice)
def inserted_slice(op: tensor.InsertSlice | tensor.ParallelInsertSlice, g: Guard) -> None:
    _slice(op, op.dest, g)
    part = op.slice
    kept = part.kept_dims(op.source.type.shape) or ()
    for extent, dim in zip(extents(op.source), kept, strict=True):
        message = f"has a source of another size than its slice in dimension {dim}; make them equal"
        g.equal(extent, part.sizes[dim], message)


@checks(linalg.Structured)
def structured(op: linalg.Structured, g: Guard) -> None:
    """The operands agree on each loop's trip count, and every window stays inside its operand."""
    shaped = [
        (operand, map)
        for operand, map in zip(op.operands, op.maps, strict=True)
        if isinstance(operand.type, ShapedType) and map.results
    ]
    if _fit_statically(shaped):
        return
    loops = loop_extents(op)
    for first, *others in loops:
        for other in others:
            message = (
                f"has sizes that disagree: dimension {first.dim} of {first.value.type} and"
                f" dimension {other.dim} of {other.value.type}; give them the same size"
            )
            g.equal(other, first, message)
    for operand, map in shaped:
        for expr, extent in zip(map.results, extents(operand), strict=True):
            if not isinstance(expr, Dim) and not _is_window_inside(op, expr, extent, g):
                _window(expr, [found[0] for found in loops], extent, g)


def _fit_statically(shaped: Sequence[tuple[AnyValue, AffineMap]]) -> bool:
    """Whether each index is a loop's, with one static size, or a constant that is in bounds."""
    sizes: dict[Expr, int] = {}
    for operand, map in shaped:
        for expr, size in zip(map.results, operand.typed(ShapedType).type.shape, strict=True):
            if isinstance(expr, Const) and 0 <= expr.value < size:
                continue
            if not isinstance(expr, Dim) or size <= 0 or sizes.setdefault(expr, size) != size:
                return False
    return True


def _is_window_inside(op: linalg.Structured, expr: Expr, extent: Extent, g: Guard) -> bool:
    with g.ranges.scope():
        index = g.ranges.evaluate(expr, g.ranges.loop_indices(op))
        return index is not None and g.ranges.proves(index, g.form(extent) - index - 1)


def _window(expr: Expr, loops: Sequence[Extent], extent: Extent, g: Guard) -> None:
    message = (
        f"is out of bounds in dimension {extent.dim} of {extent.value.type};"
        " enlarge that operand, or shrink those that give the loops their sizes"
    )
    counts = [g.index(loop) for loop in loops]
    if 0 in counts:
        return
    idle = [g.compare(count, "eq", 0) for count in counts if not isinstance(count, int)]
    terms, constant = expr.linear
    if all(isinstance(atom, Dim) for atom in terms):
        extremes = (
            sum(((atom - 1) * f for atom, f in terms.items() if f * sign > 0), Const(constant))
            for sign in (1, -1)
        )
        fits = [g.compare(apply(g.b, end, counts), "ult", extent) for end in extremes]
        for dim, count in enumerate(counts):  # No product in those wraps round.
            most = LONGEST_REACH // abs(terms.get(Dim(dim), 1)) + 1
            if not g.ranges.proves(-g.form(loops[dim]) + most):
                fits.append(g.compare(count, "ule", most))
        g.insist(g.any(*idle, g.all(*fits)), message)
        return
    # With a division, the extremes need not lie at the ends of the loops: try every index.
    outer, indices = g.b, list[Index](counts)
    for dim in sorted(expr.dims):
        body = Block([INDEX])
        g.b.add(scf.For(g.value(0), g.value(counts[dim]), g.value(1), (), Region(body)))
        g.b, indices[dim] = Builder.before(g.b.inside(body).add(scf.Yield())), body.arguments[0]
    g.insist(g.any(*idle, g.compare(apply(g.b, expr, indices), "ult", extent)), message)
    g.b = outer


def _bytes(type: MemRefType) -> int:
    cell = type.element
    if isinstance(cell, VectorType):
        return cell.size * dtype_of(cell.element).itemsize
    return dtype_of(cell).itemsize


@checks(memref.View)
def view(op: memref.View, g: Guard) -> None:
    message = f"does not fit in {op.source.type}; enlarge the source, or shrink the view"
    g.not_negative(op.sizes)
    factors = [_bytes(op.result.type), *mix(op.result.type.shape, op.sizes)]
    countable(factors, g)
    span(g, op.byte_shift, multiply(g.b, *factors), 1, Extent(op.source, 0), message)


@checks(memref.ReinterpretCast)
def reinterpretation(op: memref.ReinterpretCast, g: Guard) -> None:
    (offset,), sizes, strides = op.slice
    g.not_negative(sizes)
    bounds = g.allocations.bounds(g.b, op.source)
    holds = [g.allocated(bounds, offset, *ends(g.b, offset, sizes, strides))]
    for size, stride in zip(sizes, strides, strict=True):  # No product in `ends` wraps round.
        holds.append(g.is_short([add(g.b, size, -1), stride]))
    idle = [g.compare(size, "eq", 0) for size in sizes]
    message = (
        f"reaches outside {root_of(op.source).type};"
        " give an offset, sizes and strides that stay inside"
    )
    g.insist(g.any(*idle, g.all(*holds)), message)
    countable(sizes, g)
