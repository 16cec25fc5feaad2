"""Rules for the ops that make, view, convert or join tensors."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, tensor
from terrace.dialects.mixed import Index, Reassociation, Slice, static_part
from terrace.ir import AnyValue, Builder, affine
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.types import DYNAMIC, I64, INDEX, RankedTensorType
from terrace.torch import internals, nodes, scalars
from terrace.torch.function import Function
from terrace.torch.nodes import ELEMENTS, Expr
from terrace.torch.rules import rule
from terrace.transforms.decompose.building import Values, binary
from terrace.transforms.structured import build


@rule("alias detach clone lift_fresh_copy _to_copy prims.convert_element_type")
def same_values(f: Function, node: Node, x: Node, *_: Any) -> AnyValue:
    return f.operand(x, nodes.dtype(node))


@rule("expand")
def expand(f: Function, node: Node, x: Node, *_: Any) -> AnyValue:
    return f.broadcast(f.tensor(x), f.sizes(node))


@rule("copy fill.Tensor fill.Scalar full_like full")
def overwrite(f: Function, node: Node, _old: Any, new: Any, *_: Any) -> AnyValue:
    if nodes.is_tensor(new):
        return f.broadcast(f.operand(new, nodes.dtype(node)), f.sizes(node))
    return f.filled(f.sizes(node), f.scalar(new, nodes.dtype(node)))


@rule("scalar_tensor")
def scalar_tensor(f: Function, node: Node, number: Any, *_: Any) -> AnyValue:
    return f.operand(number, nodes.dtype(node))


@rule("empty.memory_format empty_like empty_strided empty_permuted new_empty")
def empty(f: Function, node: Node, *_: Any) -> AnyValue:
    """Zeros, because a program may not read what is undefined."""
    return f.filled(f.sizes(node), f.scalar(0, nodes.dtype(node)))


@rule("arange.start_step")
def arange(f: Function, node: Node, start: Any, _end: Any, step: Any, *_: Any) -> AnyValue:
    dtype = nodes.dtype(node)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    first, stride = f.scalar(start, wide), f.scalar(step, wide)

    def element(b: Builder, _: Values) -> AnyValue:
        i = b.add(arith.IndexCast(b.add(linalg.LoopIndex(0)).result, I64)).result
        offset = scalars.combine(b, "prod", scalars.convert(b, i, torch.int64, wide), stride, wide)
        return scalars.convert(b, scalars.combine(b, "sum", first, offset, wide), wide, dtype)

    return f.generate(f.sizes(node), ELEMENTS[dtype], [], element)


@rule("permute")
def permute(f: Function, node: Node, x: Node, dims: Sequence[int]) -> AnyValue:
    return f.permuted(f.tensor(x), [dim % nodes.rank(x) for dim in dims])


@rule("diagonal")
def diagonal(f: Function, node: Node, x: Node, offset: int, dim1: int, dim2: int) -> AnyValue:
    rank = nodes.rank(node)
    along = {
        dim1 % (rank + 1): Dim(rank - 1) + max(-offset, 0),
        dim2 % (rank + 1): Dim(rank - 1) + max(offset, 0),
    }
    others = map(Dim, range(rank))
    at = [along[dim] if dim in along else next(others) for dim in range(rank + 1)]
    return _gathered(f, node, x, at)


def _has_no_fixed_step(node: Node, x: Node, _dim: int, _size: Any, step: Any) -> str | None:
    return None if nodes.rank(x) and isinstance(step, int) else "on a scalar, or by a dynamic step"


@rule("unfold", unless=_has_no_fixed_step)
def windows(f: Function, node: Node, x: Node, dim: int, _size: Any, step: int) -> AnyValue:
    rank = nodes.rank(x)
    at = [Dim(i) * step + Dim(rank) if i == dim % rank else Dim(i) for i in range(rank)]
    return _gathered(f, node, x, at)


def _gathered(f: Function, node: Node, x: Node, at: Sequence[affine.Expr]) -> AnyValue:
    """Each element of the result is `x[at]`, where `at` is over the result's own indices."""
    source = f.tensor(x)

    def element(b: Builder, _: Values) -> AnyValue:
        return b.add(tensor.Extract(source, [build.loop_expression(b, e) for e in at])).result

    return f.generate(f.sizes(node), ELEMENTS[nodes.dtype(node)], [], element)


@rule("view _unsafe_view unsqueeze")
def view(f: Function, node: Node, x: Node, *_: Any) -> AnyValue:
    return reshape(f, f.tensor(x), nodes.shape(x), nodes.shape(node))


def _squeezed_dims(x: Node, dims: Any = None) -> Sequence[int]:
    return range(nodes.rank(x)) if dims is None or not nodes.rank(x) else nodes.items(dims)


def rank_depends_on_data(node: Node) -> bool:
    """Whether this squeezes a dimension that data may give size 1, which tracing would keep."""
    if not nodes.op_name(node.target).startswith("aten.squeeze"):
        return False
    x, *dims = nodes.arguments(node).values()
    sizes = nodes.value(x).shape
    return any(internals.data_may_make_one(sizes[dim]) for dim in _squeezed_dims(x, *dims))


@rule("squeeze squeeze.dim squeeze.dims")
def squeeze(f: Function, node: Node, x: Node, dims: Any = None) -> AnyValue:
    """Tracing keeps a dynamic dimension, which an exported program may then get with size 1."""
    sizes = f.sizes(x)
    for dim in _squeezed_dims(x, dims):
        if not isinstance(size := sizes[dim], int):
            stays = scalars.compare(f.b, "ne", size, arith.constant(f.b, 1), torch.int64)
            f.require(stays, f"this squeeze was traced to keep dimension {dim}, now of size 1")
    return view(f, node, x)


def reshape(f: Function, value: AnyValue, old: Sequence[Expr], new: Sequence[Expr]) -> AnyValue:
    """Collapse and expand only the runs of dimensions that differ, so the rest keep their sizes."""
    before, after = _runs(old, new)
    value = build.collapse(f.b, value, before)
    sizes = [f.expressions.index(size) for size in new]
    static = static_part(sizes)
    joined = [
        DYNAMIC if DYNAMIC in (part := [static[dim] for dim in run]) else _products(part)[-1]
        for run in after
    ]
    value = f.cast(value, value.typed(RankedTensorType).type.with_shape(joined))
    return build.expand(f.b, value, after, sizes)


def _products(sizes: Sequence[Expr]) -> list[Expr]:
    found: list[Expr] = list(itertools.accumulate(sizes, operator.mul))
    return [each if isinstance(each, int) else each.expand() for each in found]


def _runs(old: Sequence[Expr], new: Sequence[Expr]) -> tuple[Reassociation, Reassociation]:
    """Cut both shapes wherever as many elements lie before the cut in one as in the other."""
    if not old or not new:
        return (), ()
    ends = [{count: dim + 1 for dim, count in enumerate(_products(sizes))} for sizes in (old, new)]
    cuts = [(ends[0][count], ends[1][count]) for count in ends[0] if count in ends[1]]
    cuts = [(0, 0), *((i, j) for i, j in cuts if i < len(old) and j < len(new))]
    before, after = zip(*cuts, (len(old), len(new)), strict=True)
    return _between(before), _between(after)


def _between(cuts: Sequence[int]) -> Reassociation:
    return tuple(tuple(range(start, end)) for start, end in itertools.pairwise(cuts))


def from_start(b: Builder, index: AnyValue, size: Index) -> AnyValue:
    """An index as it counts from the start. A negative one counted from the end."""
    is_negative = b.add(arith.CmpI("slt", index, arith.constant(b, 0, INDEX))).result
    return b.add(arith.Select(is_negative, binary(b, arith.AddI, index, size), index)).result


def _position(f: Function, index: Any, size: Expr) -> Index:
    index = nodes.expr(index)
    if isinstance(index, int) or index.is_nonnegative:
        return f.expressions.index(index + size if isinstance(index, int) and index < 0 else index)
    return from_start(f.b, f.expressions.value(index), f.expressions.index(size))


def _range(f: Function, whole: Node, part: Node, dim: int, start: Any, step: Any) -> Slice:
    """The box of a slice. Its length is that of `part`, which PyTorch has worked out."""
    size, length, start = nodes.shape(whole)[dim], nodes.shape(part)[dim], nodes.expr(start) or 0
    if isinstance(start, int) and isinstance(size, int):
        first = slice(start, None).indices(size)[0]
    else:
        first = _position(f, start, size)
        if not (start >= 0 if isinstance(start, int) else start.is_nonnegative):
            first = binary(f.b, arith.MaxSI, arith.as_value(f.b, first), 0)
        if start != 0 and not (length > 0 if isinstance(length, int) else length.is_positive):
            first = binary(f.b, arith.MinSI, arith.as_value(f.b, first), f.index(size))
    offsets: list[Index] = [0] * nodes.rank(whole)
    strides: list[Index] = [1] * nodes.rank(whole)
    offsets[dim], strides[dim] = first, 1 if length == 1 else f.index(step)
    return Slice(tuple(offsets), tuple(f.sizes(part)), tuple(strides))


def _layer(f: Function, whole: Node, dim: int, index: Any) -> Slice:
    offsets: list[Index] = [0] * nodes.rank(whole)
    sizes = f.sizes(whole)
    offsets[dim], sizes[dim] = _position(f, index, nodes.shape(whole)[dim]), 1
    return Slice.dense(offsets, sizes)


@rule("slice.Tensor")
def take_range(
    f: Function, node: Node, x: Node, dim: int, start: Any, _end: Any, step: Any
) -> AnyValue:
    if nodes.shape(node) == nodes.shape(x):
        return f.tensor(x)
    box = _range(f, x, node, dim, start, step)
    return f.b.add(tensor.ExtractSlice.of(f.tensor(x), box)).result


@rule("select.int")
def take_layer(f: Function, node: Node, x: Node, dim: int, index: Any) -> AnyValue:
    box = _layer(f, x, dim, index)
    return f.b.add(tensor.ExtractSlice.of(f.tensor(x), box, nodes.static_shape(node))).result


@rule("slice_scatter")
def put_range(
    f: Function, node: Node, x: Node, new: Node, dim: int, start: Any, _end: Any, step: Any
) -> AnyValue:
    if 0 in nodes.shape(new):
        return f.tensor(x)
    part = f.operand(new, nodes.dtype(x))
    if nodes.shape(new) == nodes.shape(x):
        return part
    box = _range(f, x, new, dim, start, step)
    return f.b.add(tensor.InsertSlice(part, f.tensor(x), *box.fields())).result


@rule("select_scatter")
def put_layer(f: Function, node: Node, x: Node, new: Node, dim: int, index: Any) -> AnyValue:
    part, box = f.operand(new, nodes.dtype(x)), _layer(f, x, dim, index)
    return f.b.add(tensor.InsertSlice(part, f.tensor(x), *box.fields())).result


@rule("cat")
def concatenate(f: Function, node: Node, parts: Sequence[Node], dim: int) -> AnyValue:
    values = [f.operand(part, nodes.dtype(node)) for part in parts if 0 not in nodes.shape(part)]
    if len(values) == 1:
        return values[0]
    return f.b.add(tensor.Concat(dim % nodes.rank(node), values, nodes.tensor_type(node))).result


@rule("repeat")
def repeat(f: Function, node: Node, x: Node, counts: Sequence[Any]) -> AnyValue:
    old = [1] * (len(counts) - nodes.rank(x)) + nodes.shape(x)
    pairs = [size for count, n in zip(counts, old, strict=True) for size in (nodes.expr(count), n)]
    loops = range(len(pairs) - 2 * nodes.rank(x) + 1, len(pairs), 2)
    read = Access(f.tensor(x), AffineMap.selecting(len(pairs), loops))
    sizes = [f.expressions.index(size) for size in pairs]
    copies = f.generate(sizes, ELEMENTS[nodes.dtype(x)], [read], lambda _, xs: xs[0])
    return reshape(f, copies, pairs, nodes.shape(node))
