"""Rules for attention and sorting, which become `tm_tensor` ops."""

import math
from typing import Any

import torch
from torch.fx import Node

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, tensor, tm_tensor
from terrace.dialects.math import Sqrt
from terrace.dialects.mixed import Slice
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.affine import AffineMap
from terrace.ir.types import I1, element_type
from terrace.torch import nodes, scalars
from terrace.torch.function import Function
from terrace.torch.rules import rule
from terrace.torch.shapes import reshape
from terrace.transforms.decompose.building import Values, binary
from terrace.transforms.structured import build


def _beyond_inference(
    node: Node, q: Node, k: Node, _v: Node, dropout: float, causal: bool, mask: Any, _scale: Any
) -> str | None:
    if dropout or nodes.uses_result(node, 1) or (causal and mask is not None):
        return "with dropout, with two masks or for its log-sum-exp"
    heads = nodes.shape(q)[1], nodes.shape(k)[1]
    is_known = heads[0] == heads[1] or all(isinstance(count, int) for count in heads)
    return None if is_known and 0 not in nodes.shape(k) else "with these heads or keys"


@rule("_scaled_dot_product_flash_attention_for_cpu", unless=_beyond_inference)
def attend(f: Function, node: Node, q: Node, k: Node, v: Node, *options: Any) -> AnyValue:
    _, causal, mask, scale = options
    dtype, (*outer, depth) = nodes.dtype(q), nodes.shape(q)
    queries = f.tensor(q)
    is_usual = isinstance(depth, int) and isinstance(scale, float)
    if scale is not None and not (is_usual and math.isclose(scale, depth**-0.5, rel_tol=1e-15)):
        dtype = scalars.widened(dtype)
        root = f.b.add(Sqrt(f.scalar(depth, dtype))).result  # The op itself divides by this.
        factor = binary(f.b, arith.MulF, f.scalar(scale, dtype), root)
        read = [build.whole(f.operand(q, dtype))]
        queries = f.generate(
            f.sizes(q), factor.type, read, lambda b, xs: binary(b, arith.MulF, xs[0], factor)
        )
    inputs = [queries, *(_for_each_head(f, each, outer[1], dtype) for each in (k, v))]
    scores = [f.index(size) for size in (*outer, nodes.shape(k)[2])]
    if causal:
        inputs.append(f.generate(scores, I1, [], _is_earlier_key))
    elif mask is not None:
        kind = torch.bool if nodes.dtype(mask) is torch.bool else dtype
        inputs.append(f.broadcast(f.operand(mask, kind), scores))
    out = build.empty(f.b, f.sizes(nodes.tensors(node)[0]), nodes.ELEMENTS[dtype])
    found = f.b.add(tm_tensor.Attention(inputs, [out], [out.type])).results[0]
    return f.converted(found, dtype, nodes.dtype(q))


def _is_earlier_key(b: Builder, _: Values) -> AnyValue:
    query, key = (b.add(linalg.LoopIndex(loop)).result for loop in (2, 3))
    return scalars.compare(b, "le", key, query, torch.int64)


def _for_each_head(f: Function, x: Node, heads: nodes.Expr, dtype: torch.dtype) -> AnyValue:
    """Keys or values, of which neighbouring heads may share one."""
    value, (batch, groups, *rest) = f.operand(x, dtype), nodes.shape(x)
    if groups == heads:
        return value
    split = [batch, groups, heads // groups, *rest]
    read = [Access(value, AffineMap.selecting(5, (0, 1, 3, 4)))]
    copies = f.generate([*map(f.index, split)], nodes.ELEMENTS[dtype], read, lambda _, xs: xs[0])
    return reshape(f, copies, split, [batch, heads, *rest])


def _has_no_rows(node: Node, x: Node, *_: Any) -> str | None:
    return None if nodes.rank(x) else "on a tensor of rank 0"


@rule("sort sort.stable topk", unless=_has_no_rows)
def sort(f: Function, node: Node, x: Node, *_: Any) -> Values:
    """The first elements of a stable sort, with NaN as the greatest number."""
    arguments, dtype = nodes.arguments(node), nodes.dtype(x)
    dim = arguments["dim"] % nodes.rank(x)
    descends = arguments.get("descending") or arguments.get("largest")
    rows = [f.tensor(x), f.positions(f.sizes(x), dim)]
    block = Block(element_type(each.type) for each in rows for _ in range(2))
    b, (first, second) = f.b.inside(block), block.arguments[:2]
    b.add(tm_tensor.Yield([scalars.compare(b, "ge" if descends else "le", first, second, dtype)]))
    op = f.b.add(tm_tensor.Sort([], rows, dim, Region(block), [each.type for each in rows]))
    kept = Slice.dense([0] * nodes.rank(x), f.sizes(nodes.tensors(node)[0]))
    return [f.b.add(tensor.ExtractSlice.of(each, kept)).result for each in op.results]
