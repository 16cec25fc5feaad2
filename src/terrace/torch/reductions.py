"""Rules for reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg
from terrace.ir import AnyValue
from terrace.ir.affine import AffineMap
from terrace.torch import nodes, scalars
from terrace.torch.function import Function
from terrace.torch.rules import rule
from terrace.torch.shapes import reshape
from terrace.transforms.decompose.building import binary
from terrace.transforms.structured import build

Dims = Sequence[int] | int | None


def _reduce(
    f: Function, node: Node, x: Node, dims: Dims, kind: type[arith.Binary], start: float
) -> AnyValue:
    """Combine in the result's type, or in float32 if that is a half. No dims are all dims."""
    dtype, shape = nodes.dtype(node), nodes.shape(x)
    wide, loops = scalars.widened(dtype), range(len(shape))
    listed = [dims] if isinstance(dims, int) else dims or loops
    kept = [loop for loop in loops if loop not in listed and loop - len(shape) not in listed]
    total = f.filled([f.index(shape[loop]) for loop in kept], f.scalar(start, wide))
    if 0 not in shape:
        total = build.generic(
            f.b,
            [build.whole(f.converted(f.operand(x, dtype), dtype, wide))],
            [Access(total, AffineMap.selecting(len(shape), kept))],
            [linalg.PARALLEL if loop in kept else linalg.REDUCTION for loop in loops],
            lambda b, xs: [binary(b, kind, xs[0], xs[1])],
        ).results[0]
    total = reshape(f, total, [shape[loop] for loop in kept], nodes.shape(node))
    return f.converted(total, wide, dtype)


@rule("sum sum.dim_IntList")
def total(f: Function, node: Node, x: Node, *_: Any) -> AnyValue:
    dtype = nodes.dtype(node)
    kind = (
        arith.OrI if dtype is torch.bool else arith.AddF if dtype.is_floating_point else arith.AddI
    )
    return _reduce(f, node, x, nodes.arguments(node).get("dim"), kind, 0)


@rule("prod prod.dim_int")
def product(f: Function, node: Node, x: Node, *_: Any) -> AnyValue:
    kind = arith.MulF if nodes.dtype(node).is_floating_point else arith.MulI
    return _reduce(f, node, x, nodes.arguments(node).get("dim"), kind, 1)


@rule("amax amin max min")
def extreme(f: Function, node: Node, x: Node, dims: Dims = None, *_: Any) -> AnyValue:
    dtype, is_max = nodes.dtype(node), "max" in nodes.op_name(node.target)
    if dtype.is_floating_point:
        kinds, starts = (arith.MinimumF, arith.MaximumF), (math.inf, -math.inf)
    elif dtype in (torch.bool, torch.uint8):
        kinds, starts = (arith.MinUI, arith.MaxUI), (255, 0)
    else:
        kinds, starts = (arith.MinSI, arith.MaxSI), (torch.iinfo(dtype).max, torch.iinfo(dtype).min)
    return _reduce(f, node, x, dims, kinds[is_max], starts[is_max])


def _not_boolean(node: Node, _x: Node, dims: Dims = None, *_: Any) -> str | None:
    if dims == []:
        return "over no dimension"
    return None if nodes.dtype(node) is torch.bool else f"on {nodes.dtype(node)}"


@rule("any any.dim any.dims", unless=_not_boolean)
def any_true(f: Function, node: Node, x: Node, dims: Dims = None, *_: Any) -> AnyValue:
    return _reduce(f, node, x, dims, arith.OrI, 0)
