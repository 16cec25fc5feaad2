"""Rules for the ops that read or write where a tensor of indices says.

They check no index themselves: the compiler guards each access that it cannot prove safe.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, tensor, tm_tensor
from terrace.dialects.mixed import Index, Slice, static_part
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import I64, RankedTensorType
from terrace.torch import nodes, scalars
from terrace.torch.function import Function, spread
from terrace.torch.nodes import ELEMENTS, Expr
from terrace.torch.rules import rule
from terrace.torch.shapes import from_start, reshape
from terrace.transforms.decompose.building import Values, nest
from terrace.transforms.structured import build

Indices = Sequence[Node | None]


class Selection(NamedTuple):
    """What `x[indices]` picks."""

    shape: list[Expr]
    picked: range
    """The dimensions of the selection that the tensors of indices span."""
    indices: dict[int, Node]
    """The tensor of indices of each dimension of `x` that has one."""
    kept: dict[int, int]
    """The dimension of the selection that each other dimension of `x` becomes."""


def _select(x: Node, given: Indices) -> Selection:
    indices = {dim: index for dim, index in enumerate(given) if index is not None}
    spanned: list[Expr] = [1] * max(map(nodes.rank, indices.values()))
    for index in indices.values():
        for dim, size in enumerate(nodes.shape(index), -nodes.rank(index)):
            spanned[dim] = spanned[dim] if size == 1 else size
    are_adjacent = max(indices) - min(indices) < len(indices)
    first = min(indices) if are_adjacent else 0
    others = [dim for dim in range(nodes.rank(x)) if dim not in indices]
    shape = [nodes.shape(x)[dim] for dim in others]
    shape[first:first] = spanned
    kept = {dim: i if i < first else i + len(spanned) for i, dim in enumerate(others)}
    return Selection(shape, range(first, first + len(spanned)), indices, kept)


def _masks(_node: Node, _x: Node, indices: Indices, *_: Any) -> str | None:
    kinds = {nodes.dtype(index) for index in indices if index is not None}
    return None if kinds and kinds <= {torch.int64, torch.int32} else "with a mask"


def _read(f: Function, x: Node, selection: Selection, wraps: bool) -> AnyValue:
    source, extents, rank = f.tensor(x), f.sizes(x), len(selection.shape)
    inputs = [spread(f.tensor(i), rank, selection.picked) for i in selection.indices.values()]

    def element(b: Builder, indices: Values) -> AnyValue:
        at: dict[int, AnyValue] = {}
        for dim, loop in selection.kept.items():
            at[dim] = b.add(linalg.LoopIndex(loop)).result
        for dim, index in zip(selection.indices, indices, strict=True):
            index = arith.as_index(b, index)
            at[dim] = from_start(b, index, extents[dim]) if wraps else index
        return b.add(tensor.Extract(source, [at[dim] for dim in sorted(at)])).result

    sizes = [f.expressions.index(size) for size in selection.shape]
    return f.generate(sizes, ELEMENTS[nodes.dtype(x)], inputs, element)


@rule("index.Tensor _unsafe_index.Tensor", unless=_masks)
def index(f: Function, node: Node, x: Node, indices: Indices) -> AnyValue:
    return _read(f, x, _select(x, indices), wraps=True)


@rule("embedding")
def embedding(f: Function, node: Node, table: Node, indices: Node, *_: Any) -> AnyValue:
    return _read(f, table, _select(table, [indices]), wraps=False)


def _scalars(node: Node, x: Node, _dim: int, indices: Node, *_: Any) -> str | None:
    is_row = nodes.op_name(node.target) == "aten.index_select"
    return None if nodes.rank(x) and (is_row or nodes.rank(indices)) else "on a tensor of rank 0"


@rule("index_select", unless=_scalars)
def index_select(f: Function, node: Node, x: Node, dim: int, indices: Node) -> AnyValue:
    selection = _select(x, [*[None] * (dim % nodes.rank(x)), indices])
    found = _read(f, x, selection, wraps=False)
    return found if nodes.rank(indices) else reshape(f, found, selection.shape, nodes.shape(node))


@rule("gather", unless=_scalars)
def gather(f: Function, node: Node, x: Node, dim: int, indices: Node, *_: Any) -> AnyValue:
    source = f.tensor(x)

    def element(b: Builder, xs: Values) -> AnyValue:
        at: list[AnyValue] = [b.add(linalg.LoopIndex(i)).result for i in range(nodes.rank(x))]
        at[dim] = arith.as_index(b, xs[0])
        return b.add(tensor.Extract(source, at)).result

    inputs = [build.whole(f.tensor(indices))]
    return f.generate(f.sizes(node), ELEMENTS[nodes.dtype(x)], inputs, element)


@rule("index_put _unsafe_index_put", unless=_masks)
def index_put(
    f: Function, node: Node, x: Node, indices: Indices, values: Node, accumulate: bool
) -> AnyValue:
    """Whole slices are written one after another, which leaves a cache where it lies."""
    selection, extents, dtype = _select(x, indices), f.sizes(x), nodes.dtype(x)
    sizes = [f.expressions.index(size) for size in selection.shape]
    if 0 in sizes:
        return f.tensor(x)
    updates = f.broadcast(f.operand(values, dtype), sizes)
    wrapped = {dim: _wrapped(f, each, extents[dim]) for dim, each in selection.indices.items()}
    if accumulate or not selection.kept:
        places: dict[int, Access | int] = dict(selection.kept)
        places |= {dim: spread(i, len(sizes), selection.picked) for dim, i in wrapped.items()}
        how = "sum" if accumulate else None
        return _scatter(f, f.tensor(x), updates, selection.shape, places, how, dtype)

    def write(b: Builder, counters: list[AnyValue], carried: Values) -> Values:
        at = {dim: arith.as_index(b, _element(b, each, counters)) for dim, each in wrapped.items()}
        point = dict(zip(selection.picked, counters, strict=True))
        shape = static_part(sizes[loop] for loop in selection.kept.values())
        part = b.add(tensor.ExtractSlice.of(updates, _box(point, sizes), shape)).result
        return [b.add(tensor.InsertSlice(part, carried[0], *_box(at, extents).fields())).result]

    return nest(f.b, [sizes[loop] for loop in selection.picked], [f.tensor(x)], write)[0]


def _wrapped(f: Function, indices: Node, extent: Index) -> AnyValue:
    def element(b: Builder, xs: Values) -> AnyValue:
        return b.add(arith.IndexCast(from_start(b, arith.as_index(b, xs[0]), extent), I64)).result

    return f.generate(f.sizes(indices), I64, [build.whole(f.tensor(indices))], element)


def _combination(node: Node) -> str | None:
    if nodes.op_name(node.target) == "aten.scatter_add":
        return "sum"
    how = nodes.arguments(node).get("reduce")
    return how and {"add": "sum", "multiply": "prod"}.get(how, how)


def _means(node: Node, *arguments: Any) -> str | None:
    return "for a mean" if _combination(node) == "mean" else _scalars(node, *arguments)


@rule(
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two",
    unless=_means,
)
def scatter(
    f: Function, node: Node, x: Node, dim: int, indices: Node, values: Any, *_: Any
) -> AnyValue:
    if 0 in nodes.shape(indices):
        return f.tensor(x)
    dtype, shape, sizes = nodes.dtype(x), nodes.shape(indices), f.sizes(indices)
    places: dict[int, Access | int] = {each: each for each in range(len(shape))}
    places[dim % len(shape)] = build.whole(f.operand(indices, torch.int64))
    start, updates, how = f.tensor(x), f.operand(values, dtype), _combination(node)
    if nodes.is_tensor(values) and nodes.rank(values) and nodes.shape(values) != shape:
        used = Slice.dense([0] * len(shape), sizes)
        updates = f.b.add(tensor.ExtractSlice.of(updates, used)).result
    if how and not nodes.arguments(node).get("include_self", True):
        blank = f.filled(sizes, f.scalar(scalars.neutral(how, dtype), dtype))
        start = _scatter(f, start, blank, shape, places, None, dtype)
    return _scatter(f, start, f.broadcast(updates, sizes), shape, places, how, dtype)


def _scatter(
    f: Function,
    into: AnyValue,
    updates: AnyValue,
    shape: Sequence[Expr],
    places: dict[int, Access | int],
    how: str | None,
    dtype: torch.dtype,
) -> AnyValue:
    """Combine each update with the element at its place, or replace that.

    For each dimension of `into`, the place is in a tensor or is one of the update's own indices.
    The rows of indices that `tm_tensor.scatter` wants are traced back, and never stored.
    """
    if how in ("sum", "prod") and (wide := scalars.widened(dtype)) is not dtype:
        into, updates = (f.converted(each, dtype, wide) for each in (into, updates))
        return f.converted(_scatter(f, into, updates, shape, places, how, wide), wide, dtype)
    count, sizes = math.prod(shape), [f.expressions.index(size) for size in shape]

    def column(place: Access | int) -> AnyValue:
        if isinstance(place, int):
            found = f.positions(sizes, place)
        else:
            found = f.generate(sizes, I64, [place], lambda _, xs: xs[0])
        return reshape(f, found, shape, [count, 1])

    columns, dims = [column(places[dim]) for dim in sorted(places)], tuple(sorted(places))
    type = RankedTensorType(static_part([f.index(count), len(dims)]), I64)
    rows = f.b.add(tensor.Concat(1, columns, type)).result
    block = Block([ELEMENTS[dtype]] * 2)
    b, (new, old) = f.b.inside(block), block.arguments
    b.add(tm_tensor.Yield([scalars.combine(b, how, old, new, dtype) if how else new]))
    inputs = [reshape(f, updates, shape, [count]), rows]
    op = tm_tensor.Scatter(inputs, [into], dims, False, Region(block), [into.type])
    return f.b.add(op).results[0]


def _element(b: Builder, value: AnyValue, point: Values) -> AnyValue:
    """The element at a point of a shape that the tensor is broadcast to."""
    shape = value.typed(RankedTensorType).type.shape
    pairs = zip(shape, point[len(point) - len(shape) :], strict=True)
    at = [arith.constant(b, 0) if size == 1 else i for size, i in pairs]
    return b.add(tensor.Extract(value, at)).result


def _box(fixed: dict[int, AnyValue], sizes: Sequence[Index]) -> Slice:
    """All of a tensor, except that some dimensions are fixed at one index."""
    offsets = [fixed.get(dim, 0) for dim in range(len(sizes))]
    return Slice.dense(offsets, [1 if dim in fixed else n for dim, n in enumerate(sizes)])
