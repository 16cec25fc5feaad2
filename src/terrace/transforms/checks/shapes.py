"""Sizes and ranks that an op takes to be equal are."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from terrace import limits
from terrace.analysis.shapes import Combined, Extent, Size
from terrace.dialects import arith, bufferization, gpu, memref, tensor
from terrace.dialects.mixed import Index, mix
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.types import DYNAMIC, INDEX, ShapedType
from terrace.transforms.checks.counts import TOO_LARGE, at_least_one, countable, is_countable
from terrace.transforms.checks.guard import LONGEST_REACH, Guard, checks, extents
from terrace.transforms.checks.unranked import each_dimension, element_count, rank_of, unranked_size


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


@checks(tensor.Cast, memref.Cast, bufferization.Clone)
@checks(bufferization.ToTensor, bufferization.ToBuffer)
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
    each_dimension(g.b, rank, [], compare)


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
        countable(ys, g)  # Beside a size of 0, the others could be anything.


def _all_ones(sizes: Sequence[Size], g: Guard) -> None:
    for size in sizes:
        g.equal(size, 1, "reshapes to or from rank 0 with a size other than 1; make each size 1")


@checks(tensor.CollapseShape, memref.CollapseShape)
def collapse(op: tensor.CollapseShape | memref.CollapseShape, g: Guard) -> None:
    if not op.reassociation:
        _all_ones(extents(op.src), g)


@checks(tensor.ExpandShape, memref.ExpandShape)
def expansion(op: tensor.ExpandShape | memref.ExpandShape, g: Guard) -> None:
    shape, sizes = op.result.type.shape, op.sizes
    products = tuple(math.prod(shape[dim] for dim in group) for group in op.reassociation)
    if not op.output_shape and sizes == shape and products == op.src.type.shape:
        return
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise op.error("has a negative size in its output_shape", fix="give sizes of at least 0")
    g.not_negative(op.output_shape)
    if not op.reassociation:
        _all_ones(sizes, g)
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
    g.not_negative([size])
    return size


@checks(tensor.Reshape, memref.Reshape)
def reshape(op: Reshape, g: Guard) -> None:
    source, result = op.source.type, op.result.type
    message = "changes the number of elements; pass a shape with as many as the source has"
    counts = [x.size for x in (source, result) if isinstance(x, ShapedType) and x.is_static]
    if len(counts) == 2 and counts[0] == counts[1]:
        return
    had = extents(op.source) if isinstance(source, ShapedType) else [element_count(g.b, op.source)]
    if isinstance(result, ShapedType):
        sizes = [_requested(op, dim, g) for dim in range(result.rank)]
        for dim, size in enumerate(sizes):
            _as_declared(size, op.result, dim, g)
        _same_count(had, sizes, message, g)
        return

    def multiply(b: Builder, dim: AnyValue, total: AnyValue, bound: AnyValue) -> list[AnyValue]:
        inner = g.within(b)
        size = _requested(op, dim, inner)
        return [inner.product([total, size]), inner.product([bound, at_least_one(size, inner)])]

    total, bound = each_dimension(g.b, g.index(Extent(op.shape, 0)), [g.as_float(1)] * 2, multiply)
    g.insist(g.compare_floats(g.product(had), "oeq", total), message)
    g.insist(is_countable(bound, g), TOO_LARGE)


@checks(tensor.Pad)
def padding(op: tensor.Pad, g: Guard) -> None:
    crops = "pads by a negative amount"
    if any(map(any, op.crops)):  # `decompose` has taken out all the crops that are possible.
        fix = "crop at most the size of each dimension"
        raise op.error(crops, fix=fix, kind=UnsupportedError)
    for amount in *op.low, *op.high:
        g.at_least(amount, 0, f"{crops}; crop with tensor.extract_slice")
        if not g.ranges.proves(-g.form(amount) + LONGEST_REACH):
            g.below(amount, limits.ELEMENTS, TOO_LARGE)
            g.defuse(amount, range(limits.ELEMENTS))
    lows, highs = mix(op.static_low, op.low), mix(op.static_high, op.high)
    sizes = [Combined("+", parts) for parts in zip(lows, extents(op.source), highs, strict=True)]
    countable(sizes, g)
    for dim, size in enumerate(sizes):
        _as_declared(size, op.result, dim, g)


@checks(tensor.Concat)
def concatenation(op: tensor.Concat, g: Guard) -> None:
    by_dimension = list(zip(*map(extents, op.inputs), strict=True))
    sizes: list[Size] = [first for first, *_ in by_dimension]
    sizes[op.dim] = Combined("+", by_dimension[op.dim])
    countable(sizes, g)
    for dim, (first, *others) in enumerate(by_dimension):
        _as_declared(sizes[dim], op.result, dim, g)
        for size in others if dim != op.dim else ():
            g.equal(size, first, f"has sizes that disagree in dimension {dim}; make them equal")
