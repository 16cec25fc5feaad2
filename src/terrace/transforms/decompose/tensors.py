"""Ops on whole tensors as generic ops, reshapes and loops."""

import operator
from collections.abc import Sequence
from functools import reduce

from terrace.analysis.nests import Access
from terrace.dialects import arith, bufferization, builtin, linalg, tensor
from terrace.dialects.linalg.whole import Pack, Relayout, Softmax, UnPack
from terrace.dialects.mixed import Index, Reassociation, Slice, dynamic_part, static_part
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.affine import AffineMap
from terrace.ir.rewrite import Rules
from terrace.ir.types import (
    DYNAMIC,
    INDEX,
    IntegerType,
    RankedTensorType,
    Type,
    dynamic_product,
    element_type,
)
from terrace.transforms.canonicalize.tensor import cast
from terrace.transforms.decompose.building import Values, nest, softmax
from terrace.transforms.indices import add, multiply, size_of, sizes_of, typed_sizes
from terrace.transforms.structured import build

TENSOR_OPS = Rules()


@TENSOR_OPS.rule(arith.Elementwise, tensor.Bitcast)
def map_elements(op: Operation, b: Builder) -> Values | None:
    """A selection by one `i1` stays: it picks a tensor as a whole, whatever the other's shape."""
    if not all(isinstance(use.value.type, RankedTensorType) for use in op.slots):
        return None

    def body(b: Builder, elements: Values) -> Values:
        types = [element_type(value.type) for value in op.values]
        operands = elements[: len(op.slots)]
        if isinstance(op, tensor.Bitcast):
            return [_same_bits(b, operands[0], types[0])]
        return b.add(op.create(operands, op.segments, types, dict(op.properties))).values

    sizes = build.declared_sizes(b, op.operands[0])
    outs = [build.whole(build.empty(b, sizes, element_type(value.type))) for value in op.values]
    ins = [build.whole(operand) for operand in op.operands]
    results = build.generic(b, ins, outs, [linalg.PARALLEL] * len(sizes), body).results
    return [cast(b, new, old.type) for new, old in zip(results, op.values, strict=True)]


def _same_bits(b: Builder, x: AnyValue, new: Type) -> AnyValue:
    """`arith.bitcast` knows signless integers only, so signs come off before and go on after."""
    old, plain = (IntegerType(t.width) if isinstance(t, IntegerType) else t for t in (x.type, new))
    if x.type is not old:
        x = b.add(builtin.UnrealizedCast([x], [old])).outputs[0]
    if old is not plain:
        x = b.add(arith.Bitcast(x, plain)).result
    return x if plain is new else b.add(builtin.UnrealizedCast([x], [new])).outputs[0]


@TENSOR_OPS.rule(Softmax)
def expand_softmax(op: Softmax, b: Builder) -> Values:
    x, type = op.input, RankedTensorType(op.input.type.shape, op.input.type.element)
    if not isinstance(x.type, RankedTensorType):
        x = b.add(bufferization.ToTensor(x, type, restrict=True)).result
    if op.results:
        return [softmax(b, x, op.dimension, op.output)]
    result = softmax(b, x, op.dimension, build.empty_like(b, x))
    b.add(bufferization.MaterializeInDestination(result, op.output, None, writable=True))
    return []


@TENSOR_OPS.rule(tensor.Pad)
def crop_before_padding(op: tensor.Pad, b: Builder) -> AnyValue | None:
    """A negative amount written in the op crops, which is what torch-mlir means by it."""
    before, after = op.crops
    lost = [start + end for start, end in zip(before, after, strict=True)]
    pairs = zip(op.source.type.shape, lost, strict=True)
    shape = [DYNAMIC if size == DYNAMIC else size - n for size, n in pairs]
    if not any(lost) or any(DYNAMIC < size < 0 for size in shape):
        return None
    sizes = [add(b, size, -n) for size, n in zip(sizes_of(b, op.source), lost, strict=True)]
    kept = Slice.dense(before, typed_sizes(b, sizes, shape))
    cropped = b.add(tensor.ExtractSlice.of(op.source, kept)).result
    low = tuple(map(operator.add, op.static_low, before))
    high = tuple(map(operator.add, op.static_high, after))
    return b.add(
        tensor.Pad(cropped, op.low, op.high, low, high, op.result.type, op.region.take(), op.nofold)
    ).result


def _tiling(op: Relayout, rank: int) -> tuple[list[int], Reassociation]:
    """The packed dimensions in the order of the plain ones that they make up, and their groups."""
    outer = op.outer_dims_perm or tuple(range(rank))
    order: list[int] = []
    groups: list[tuple[int, ...]] = []
    for dim in range(rank):
        inner = [rank + i for i, tiled in enumerate(op.inner_dims_pos) if tiled == dim]
        groups.append(tuple(range(len(order), len(order) + 1 + len(inner))))
        order += outer.index(dim), *inner
    return order, tuple(groups)


def _padded(b: Builder, x: AnyValue, sizes: Sequence[Index], padding: AnyValue) -> AnyValue:
    pairs = zip(sizes, sizes_of(b, x), strict=True)
    high = [add(b, new, multiply(b, old, -1)) for new, old in pairs]
    block = Block([INDEX] * len(sizes))
    b.inside(block).add(tensor.Yield(padding))
    type = x.typed(RankedTensorType).type
    shape = [
        n + h if n >= 0 and h >= 0 else min(n, h)
        for n, h in zip(type.shape, static_part(high), strict=True)
    ]
    zeros = (0,) * len(sizes)
    pad = tensor.Pad(
        x, (), dynamic_part(high), zeros, static_part(high), type.with_shape(shape), Region(block)
    )
    return b.add(pad).result


@TENSOR_OPS.rule(Pack)
def expand_pack(op: Pack, b: Builder) -> AnyValue:
    """Pad to whole tiles, split each tiled dimension in two, and transpose."""
    order, groups = _tiling(op, op.source.type.rank)
    split = [size_of(b, op.dest, dim) for dim in order]
    x = op.source
    if op.padding_value:
        x = _padded(b, x, [multiply(b, *(split[i] for i in g)) for g in groups], op.padding_value)
    shape = [reduce(dynamic_product, static_part(split[i] for i in group)) for group in groups]
    x = build.expand(b, cast(b, x, op.source.type.with_shape(shape)), groups, split)
    source = Access(x, AffineMap.selecting(len(order), order))
    return build.copy(b, source, build.whole(op.dest)).results[0]


@TENSOR_OPS.rule(UnPack)
def expand_unpack(op: UnPack, b: Builder) -> AnyValue:
    """Transpose, join the two halves of each tiled dimension, and crop."""
    order, groups = _tiling(op, op.dest.type.rank)
    empty = build.empty(b, [size_of(b, op.source, dim) for dim in order], op.source.type.element)
    source = Access(op.source, AffineMap.selecting(len(order), map(order.index, sorted(order))))
    x = build.collapse(b, build.copy(b, source, build.whole(empty)).results[0], groups)
    sizes = build.declared_sizes(b, op.dest)
    return b.add(tensor.ExtractSlice.of(x, Slice.dense([0] * len(sizes), sizes))).result


def _coordinates(
    b: Builder, indices: AnyValue, dims: Sequence[int], rank: int, at: Values
) -> list[AnyValue]:
    """Where the element `at` of the gathered parts lies in the whole, which has this rank."""
    batch = indices.typed(RankedTensorType).type.rank - 1
    within = list(at[batch:])
    if len(within) == rank:
        within = [index for dim, index in enumerate(within) if dim not in dims]
    for position, dim in enumerate(dims):
        given = b.add(tensor.Extract(indices, [*at[:batch], arith.constant(b, position)])).result
        within.insert(dim, arith.as_index(b, given))
    return within


@TENSOR_OPS.rule(tensor.Gather)
def expand_gather(op: tensor.Gather, b: Builder) -> AnyValue:
    rank, batch = op.source.type.rank, sizes_of(b, op.indices)[:-1]
    keeps_units = op.result.type.rank == len(batch) + rank
    dims = [dim for dim in range(rank) if keeps_units or dim not in op.gather_dims]
    sizes = [*batch, *(1 if dim in op.gather_dims else size_of(b, op.source, dim) for dim in dims)]

    def body(b: Builder, _: Values) -> Values:
        at = [b.add(linalg.LoopIndex(dim)).result for dim in range(len(sizes))]
        where = _coordinates(b, op.indices, op.gather_dims, rank, at)
        return [b.add(tensor.Extract(op.source, where)).result]

    out = build.whole(build.empty(b, sizes, op.result.type.element))
    gathered = build.generic(b, [], [out], [linalg.PARALLEL] * len(sizes), body)
    return cast(b, gathered.results[0], op.result.type)


@TENSOR_OPS.rule(tensor.Scatter)
def expand_scatter(op: tensor.Scatter, b: Builder) -> Values:
    def body(b: Builder, at: list[AnyValue], dest: Values) -> Values:
        where = _coordinates(b, op.indices, op.scatter_dims, op.dest.type.rank, at)
        return [
            b.add(tensor.Insert(b.add(tensor.Extract(op.source, at)).result, dest[0], where)).result
        ]

    return nest(b, sizes_of(b, op.source), [op.dest], body)
