"""Sizes are not negative, and those that an op takes to be equal are."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from terrace.analysis.shapes import Combined, Extent, Size
from terrace.dialects import arith, bufferization, memref, tensor
from terrace.dialects.mixed import Index, mix
from terrace.ir import AnyValue, Operation
from terrace.ir.types import DYNAMIC, F64, I64, INDEX, ShapedType, UnrankedTensorType
from terrace.transforms.checks.guard import Guard, checks, extents


def _not_negative(sizes: Sequence[Index], g: Guard) -> None:
    for size in sizes:
        g.at_least(size, 0, "has a negative size; pass one that is at least 0")


@checks(tensor.Empty, tensor.Splat, memref.Allocation, bufferization.AllocTensor)
def allocation(
    op: tensor.Empty | tensor.Splat | memref.Allocation | bufferization.AllocTensor, g: Guard
) -> None:
    _not_negative(op.dynamic_sizes, g)


@checks(tensor.Generate)
def generation(op: tensor.Generate, g: Guard) -> None:
    _not_negative(op.dynamic_extents, g)


@checks(memref.Realloc)
def reallocation(op: memref.Realloc, g: Guard) -> None:
    _not_negative([op.size] if op.size else [], g)


@checks(tensor.Dim, memref.Dim)
def dimension(op: tensor.Dim | memref.Dim, g: Guard) -> None:
    message = f"asks for a dimension that {op.source.type} lacks; keep it below the rank"
    g.below(op.index, _rank(op.source, g), message)


def _rank(value: AnyValue, g: Guard) -> Index:
    if isinstance(value.type, ShapedType):
        return value.type.rank
    kind = tensor.Rank if isinstance(value.type, UnrankedTensorType) else memref.Rank
    return g.b.add(kind(value)).result


def same_rank(value: AnyValue, rank: int, g: Guard) -> None:
    g.equal(_rank(value, g), rank, f"needs rank {rank}; pass a value of that rank")


def _sizes(value: AnyValue, rank: int, g: Guard) -> Sequence[Size]:
    """The sizes of a value that must have this rank."""
    if isinstance(value.type, ShapedType):
        return extents(value)
    same_rank(value, rank, g)
    kind = tensor.Dim if isinstance(value.type, UnrankedTensorType) else memref.Dim
    return [g.b.add(kind(value, g.value(dim))).result for dim in range(rank)]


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


@checks(memref.Copy, bufferization.MaterializeInDestination)
def copy(op: Operation, g: Guard) -> None:
    ranked = [x.type for x in op.operands if isinstance(x.type, ShapedType)]
    if ranked:
        source, target = (_sizes(x, ranked[0].rank, g) for x in op.operands)
        for dim, (x, y) in enumerate(zip(source, target, strict=True)):
            g.equal(x, y, f"has sizes that disagree in dimension {dim}; give both the same shape")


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
    if _factors(xs, g) == _factors(ys, g):
        return

    def product(sizes: Sequence[Size]) -> AnyValue:
        """As a float, which is exact for any array that exists, and cannot wrap round."""
        total = arith.constant(g.b, 1, F64)
        for size in sizes:
            integer = g.b.add(arith.IndexCast(g.value(size), I64)).result
            total = g.compute(arith.MulF, total, g.b.add(arith.SIToFP(integer, F64)).result)
        return total

    g.insist(g.b.add(arith.CmpF("oeq", product(xs), product(ys))).result, message)


@checks(tensor.ExpandShape, memref.ExpandShape)
def expansion(op: tensor.ExpandShape | memref.ExpandShape, g: Guard) -> None:
    _not_negative(op.output_shape, g)
    for dim in range(op.result.type.rank):
        _as_declared(op.sizes[dim], op.result, dim, g)
    for dim, group in enumerate(op.reassociation):
        message = (
            f"splits dimension {dim} of {op.src.type} into sizes that do not multiply to it;"
            " pass a size that they divide"
        )
        _same_count([Extent(op.src, dim)], [op.sizes[inner] for inner in group], message, g)


@checks(tensor.Reshape, memref.Reshape)
def reshape(op: tensor.Reshape | memref.Reshape, g: Guard) -> None:
    if not (isinstance(op.source.type, ShapedType) and isinstance(op.result.type, ShapedType)):
        return
    if op.source.type.is_static and op.result.type.is_static:
        return
    sizes: list[AnyValue] = []
    for dim in range(op.result.type.rank):
        if isinstance(given := op.shape.producer, tensor.FromElements):
            size = given.elements[dim]
        else:
            kind = tensor.Extract if isinstance(op, tensor.Reshape) else memref.Load
            size = g.b.add(kind(op.shape, [g.value(dim)])).result
        if size.type is not INDEX:
            g.ranges.learn(converted := g.b.add(arith.IndexCast(size, INDEX)))
            size = converted.result
        sizes.append(size)
        _as_declared(size, op.result, dim, g)
    _not_negative(sizes, g)
    message = "changes the number of elements; pass a shape with as many as the source has"
    _same_count(extents(op.source), sizes, message, g)


@checks(tensor.Pad)
def padding(op: tensor.Pad, g: Guard) -> None:
    lows, highs = mix(op.static_low, op.low), mix(op.static_high, op.high)
    for dim, (low, high) in enumerate(zip(lows, highs, strict=True)):
        for amount in low, high:
            g.at_least(amount, 0, "pads by a negative amount; crop with tensor.extract_slice")
        _as_declared(Combined("+", (low, Extent(op.source, dim), high)), op.result, dim, g)


@checks(tensor.Concat)
def concatenation(op: tensor.Concat, g: Guard) -> None:
    for dim, sizes in enumerate(zip(*map(extents, op.inputs), strict=True)):
        _as_declared(Combined("+", sizes) if dim == op.dim else sizes[0], op.result, dim, g)
        for size in sizes[1:] if dim != op.dim else ():
            g.equal(size, sizes[0], f"has sizes that disagree in dimension {dim}; make them equal")
