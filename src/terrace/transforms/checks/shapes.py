"""Sizes are not negative, and those that an op takes to be equal are."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from terrace import limits
from terrace.analysis.shapes import Combined, Extent, Size, trace
from terrace.dialects import arith, bufferization, gpu, memref, tensor
from terrace.dialects.mixed import Index, mix
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.types import DYNAMIC, INDEX, ShapedType
from terrace.transforms.checks.allocations import element_count, loop, rank_of, unranked_size
from terrace.transforms.checks.guard import Guard, checks, extents

_TOO_LARGE = "needs more memory than there is; pass smaller sizes"


def _not_negative(sizes: Sequence[Index], g: Guard) -> None:
    for size in sizes:
        g.at_least(size, 0, "has a negative size; pass one that is at least 0")


def _are_modest(sizes: Sequence[Index], g: Guard) -> bool:
    """Whether they are about as small as the sizes of values that exist, which are trusted."""
    return g.ranges.proves(*(g.form(limits.ELEMENTS << 8) - g.form(size) for size in sizes))


def _fit_in_memory(sizes: Sequence[Size], g: Guard) -> None:
    """Or they could wrap round where a later pass multiplies them, and ask for too little."""
    count = g.product([g.compute(arith.MaxSI, size, 1) for size in sizes])
    g.insist(g.compare_floats(count, "ole", g.product([limits.ELEMENTS])), _TOO_LARGE)


def _possible(sizes: Sequence[AnyValue], made: AnyValue, g: Guard) -> None:
    _not_negative(sizes, g)
    fixed = [size for size in made.typed(ShapedType).type.shape if size > 0]
    if not _are_modest(sizes, g):
        _fit_in_memory([*sizes, *fixed], g)
        return
    # An outer product of arguments. Its test stands first in the block, where it parts no ops.
    block, traced = made.block, [trace(size) for size in sizes]
    given = tuple(x for x in traced if isinstance(x, Extent) and x.value.owner is block)
    is_part_of_one = len({x.value for x in given}) < 2 and len(set(given)) == len(given)
    if block and not is_part_of_one and given not in g.allocations.counted:
        g.allocations.counted.add(given)
        _fit_in_memory([*given, *fixed], g.within(Builder(block, block.first, g.op.location)))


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
    _not_negative([op.size] if op.size else [], g)


@checks(tensor.Dim, memref.Dim)
def dimension(op: tensor.Dim | memref.Dim, g: Guard) -> None:
    message = f"asks for a dimension that {op.source.type} lacks; keep it below the rank"
    g.below(op.index, rank_of(g.b, op.source), message)


def same_rank(value: AnyValue, rank: int, g: Guard) -> None:
    g.equal(rank_of(g.b, value), rank, f"needs rank {rank}; pass a value of that rank")


def _sizes(value: AnyValue, rank: int, g: Guard) -> Sequence[Size]:
    """The sizes of a value that must have this rank."""
    if isinstance(value.type, ShapedType):
        return extents(value)
    same_rank(value, rank, g)
    return [unranked_size(g.b, value, g.value(dim)) for dim in range(rank)]


def _as_declared(size: Size, result: AnyValue, dim: int, g: Guard) -> None:
    """A size that the op works out is the one in its result's type, if that has one."""
    if (declared := result.typed(ShapedType).type.shape[dim]) != DYNAMIC:
        message = f"gives another size in dimension {dim} than {result.type} has; write it as ?"
        g.equal(g.index(size), declared, message)


@checks(tensor.Cast, memref.Cast, bufferization.ToTensor, bufferization.ToBuffer)
def cast(op: Operation, g: Guard) -> None:
    source, result = op.operands[0], op.values[0]
    if isinstance(result.type, ShapedType):
        for dim, size in enumerate(_sizes(source, result.type.rank, g)):
            if (declared := result.type.shape[dim]) != DYNAMIC:
                message = (
                    f"finds a size other than {declared} in dimension {dim}; pass a {result.type}"
                )
                g.equal(size, declared, message)


@checks(memref.Copy, gpu.Memcpy, bufferization.MaterializeInDestination)
def copy(op: Operation, g: Guard) -> None:
    first, second = op.operands[-2:]
    if ranked := [x.type for x in (first, second) if isinstance(x.type, ShapedType)]:
        source, target = (_sizes(x, ranked[0].rank, g) for x in (first, second))
        for dim, (x, y) in enumerate(zip(source, target, strict=True)):
            g.equal(x, y, f"has sizes that disagree in dimension {dim}; give both the same shape")
        return

    def compare(b: Builder, dim: AnyValue) -> list[AnyValue]:
        x, y = (unranked_size(b, each, dim) for each in (first, second))
        g.within(b).equal(x, y, "has sizes that disagree; give both the same shape")
        return []

    rank = rank_of(g.b, first)
    g.equal(rank, rank_of(g.b, second), "has ranks that disagree; give both the same shape")
    loop(g.b, rank, [], compare)


def _factors(sizes: Sequence[Size], g: Guard) -> tuple[int, Counter[Hashable]]:
    """A product of sizes, as a number and how often each unknown factor occurs."""
    number, unknown = 1, Counter[Hashable]()
    for form in map(g.form, sizes):
        if not form.terms:
            number *= form.constant
        else:
            number *= 1 if form.constant else math.gcd(*form.terms.values())
            unknown[(form if form.constant else form.reduced()).shape, form.constant] += 1
    return number, unknown


def _same_count(xs: Sequence[Size], ys: Sequence[Size], message: str, g: Guard) -> None:
    """Two lists of sizes, none negative, have the same product."""
    if _factors(xs, g) != _factors(ys, g):
        g.insist(g.compare_floats(g.product(xs), "oeq", g.product(ys)), message)


@checks(tensor.ExpandShape, memref.ExpandShape)
def expansion(op: tensor.ExpandShape | memref.ExpandShape, g: Guard) -> None:
    shape, sizes = op.result.type.shape, op.sizes
    products = tuple(math.prod(shape[dim] for dim in group) for group in op.reassociation)
    if not op.output_shape and sizes == shape and products == op.src.type.shape:
        return
    _not_negative(op.output_shape, g)
    for dim, size in enumerate(sizes):
        _as_declared(size, op.result, dim, g)
    for dim, group in enumerate(op.reassociation):
        message = (
            f"splits dimension {dim} of {op.src.type} into sizes that do not multiply to it;"
            " pass a size that they divide"
        )
        _same_count([Extent(op.src, dim)], [sizes[inner] for inner in group], message, g)


Reshape = tensor.Reshape | memref.Reshape


def _requested(op: Reshape, dim: Index, g: Guard) -> AnyValue:
    """One of the sizes that a reshape asks for."""
    if isinstance(given := op.shape.producer, tensor.FromElements) and isinstance(dim, int):
        size = given.elements[dim]
    else:
        kind = tensor.Extract if isinstance(op, tensor.Reshape) else memref.Load
        size = g.b.add(kind(op.shape, [g.value(dim)])).result
    if size.type is not INDEX:
        g.ranges.learn(converted := g.b.add(arith.IndexCast(size, INDEX)))
        size = converted.result
    _not_negative([size], g)
    return size


@checks(tensor.Reshape, memref.Reshape)
def reshape(op: Reshape, g: Guard) -> None:
    source, result = op.source.type, op.result.type
    message = "changes the number of elements; pass a shape with as many as the source has"
    if all(isinstance(type, ShapedType) and type.is_static for type in (source, result)):
        return
    had = extents(op.source) if isinstance(source, ShapedType) else [element_count(g.b, op.source)]
    if isinstance(result, ShapedType):
        sizes = [_requested(op, dim, g) for dim in range(result.rank)]
        for dim, size in enumerate(sizes):
            _as_declared(size, op.result, dim, g)
        _same_count(had, sizes, message, g)
        return

    def multiply(b: Builder, dim: AnyValue, total: AnyValue) -> list[AnyValue]:
        inner = g.within(b)
        return [inner.product([_requested(op, dim, inner)], total)]

    [total] = loop(g.b, g.index(Extent(op.shape, 0)), [g.product([])], multiply)
    g.insist(g.compare_floats(g.product(had), "oeq", total), message)


@checks(tensor.Pad)
def padding(op: tensor.Pad, g: Guard) -> None:
    crops = "pads by a negative amount"
    if any(DYNAMIC < amount < 0 for amount in (*op.static_low, *op.static_high)):
        raise op.error(crops, fix="crop with tensor.extract_slice", kind=UnsupportedError)
    for amount in *op.low, *op.high:
        g.at_least(amount, 0, f"{crops}; crop with tensor.extract_slice")
    is_modest = _are_modest([*op.low, *op.high], g)
    for amount in () if is_modest else (*op.low, *op.high):
        g.below(amount, limits.ELEMENTS, _TOO_LARGE)
        g.defuse(amount, range(limits.ELEMENTS))
    lows, highs = mix(op.static_low, op.low), mix(op.static_high, op.high)
    sizes = [Combined("+", parts) for parts in zip(lows, extents(op.source), highs, strict=True)]
    for dim, size in enumerate(sizes):
        _as_declared(size, op.result, dim, g)
    if not is_modest:
        _fit_in_memory(sizes, g)


@checks(tensor.Concat)
def concatenation(op: tensor.Concat, g: Guard) -> None:
    for dim, sizes in enumerate(zip(*map(extents, op.inputs), strict=True)):
        _as_declared(Combined("+", sizes) if dim == op.dim else sizes[0], op.result, dim, g)
        for size in sizes[1:] if dim != op.dim else ():
            g.equal(size, sizes[0], f"has sizes that disagree in dimension {dim}; make them equal")
