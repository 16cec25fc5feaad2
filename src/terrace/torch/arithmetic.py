"""Rules for reductions, and for the few functions of elements that torch-mlir lacks or spoils."""

from typing import Any

import torch
from torch.fx import Node

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, math
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap
from terrace.torch import nodes, scalars
from terrace.torch.function import Function, spread
from terrace.torch.rules import rule
from terrace.torch.shapes import reshape
from terrace.transforms.decompose.building import Values
from terrace.transforms.structured import build

_COMBINATIONS = {"maximum": "amax", "minimum": "amin", "max": "amax", "min": "amin", "any": "amax"}
_FUNCTIONS: dict[str, Any] = {
    "copysign": math.CopySign,
    "erfc": math.Erfc,
    "exp2": math.Exp2,
    "fmod": arith.RemF,
    "trunc": math.Trunc,
}


def _family(node: Node) -> str:
    return nodes.op_name(node.target).split(".")[1]


@rule("sum sum.dim_IntList prod prod.dim_int amax amin max min any any.dim any.dims")
def reduce(f: Function, node: Node, x: Node, *_: Any) -> AnyValue:
    """Combine in the result's type, or in float32 if that is a half."""
    how = _COMBINATIONS.get(_family(node), _family(node))
    dtype = torch.bool if _family(node) == "any" else nodes.dtype(node)
    shape, dims = nodes.shape(x), nodes.arguments(node).get("dim")
    wide, loops = scalars.widened(dtype), range(len(shape))
    if dims is None or (dims == [] and _family(node) != "any"):
        dims = loops
    listed = [dims] if isinstance(dims, int) else dims
    kept = [loop for loop in loops if loop not in listed and loop - len(shape) not in listed]
    start = f.scalar(scalars.neutral(how, wide), wide)
    total = f.filled([f.index(shape[loop]) for loop in kept], start)
    if 0 not in shape:
        total = build.generic(
            f.b,
            [build.whole(f.converted(f.operand(x, dtype), dtype, wide))],
            [Access(total, AffineMap.selecting(len(shape), kept))],
            [linalg.PARALLEL if loop in kept else linalg.REDUCTION for loop in loops],
            lambda b, xs: [scalars.combine(b, how, xs[0], xs[1], wide)],
        ).results[0]
    total = reshape(f, total, [shape[loop] for loop in kept], nodes.shape(node))
    return f.converted(total, wide, nodes.dtype(node))


@rule("copysign.Tensor copysign.Scalar erfc exp2 fmod.Tensor fmod.Scalar maximum minimum trunc")
def apply(f: Function, node: Node, *operands: Any) -> AnyValue:
    """torch-mlir's `maximum` drops a NaN, and its `fmod` loses every digit of a large number."""
    name, wide, rank = _family(node), scalars.widened(nodes.dtype(node)), nodes.rank(node)

    def element(b: Builder, xs: Values) -> AnyValue:
        if name in _COMBINATIONS:
            return scalars.combine(b, _COMBINATIONS[name], xs[0], xs[1], wide)
        remainder = arith.RemSI if wide.is_signed else arith.RemUI
        return b.add((_FUNCTIONS[name] if wide.is_floating_point else remainder)(*xs)).result

    inputs = [spread(f.operand(each, wide), rank, range(rank)) for each in operands]
    found = f.generate(f.sizes(node), nodes.ELEMENTS[wide], inputs, element)
    return f.converted(found, wide, nodes.dtype(node))
