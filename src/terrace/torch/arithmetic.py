"""Rules for reductions, and for the few functions of elements that torch-mlir lacks or spoils."""

from collections.abc import Callable, Sequence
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
from terrace.transforms.decompose.building import Values, binary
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
    name, wide = _family(node), scalars.widened(nodes.dtype(node))

    def element(b: Builder, xs: Values) -> AnyValue:
        if name in _COMBINATIONS:
            return scalars.combine(b, _COMBINATIONS[name], xs[0], xs[1], wide)
        remainder = arith.RemSI if wide.is_signed else arith.RemUI
        return b.add((_FUNCTIONS[name] if wide.is_floating_point else remainder)(*xs)).result

    return _for_each_element(f, node, operands, nodes.dtype(node), element)


@rule("div.Tensor_mode div.Scalar_mode")
def divide(f: Function, node: Node, x: Any, y: Any, rounding: str | None) -> AnyValue:
    wide = scalars.widened(nodes.dtype(node))

    def element(b: Builder, xs: Values) -> AnyValue:
        if not wide.is_floating_point:
            signed = arith.FloorDivSI if rounding == "floor" else arith.DivSI
            return binary(b, signed if wide.is_signed else arith.DivUI, *xs)
        if rounding == "floor":
            return _floored_quotient(b, xs[0], xs[1], wide)
        quotient = binary(b, arith.DivF, *xs)
        return b.add(math.Trunc(quotient)).result if rounding else quotient

    return _for_each_element(f, node, (x, y), wide, element)


def _floored_quotient(b: Builder, x: AnyValue, y: AnyValue, dtype: torch.dtype) -> AnyValue:
    """From the exact remainder, since `floor(x / y)` makes 1 // 0.1 ten, and Python nine."""
    zero, rest = scalars.constant(b, 0, dtype), binary(b, arith.RemF, x, y)
    signs = [scalars.compare(b, "lt", each, zero, dtype) for each in (rest, y)]
    is_inexact = scalars.compare(b, "ne", rest, zero, dtype)
    is_high = binary(b, arith.AndI, is_inexact, binary(b, arith.XOrI, *signs))
    quotient = binary(b, arith.DivF, binary(b, arith.SubF, x, rest), y)
    quotient = binary(b, arith.SubF, quotient, scalars.convert(b, is_high, torch.bool, dtype))
    whole, plain = b.add(math.RoundEven(quotient)).result, binary(b, arith.DivF, x, y)
    signed = b.add(math.CopySign(whole, plain)).result
    return b.add(arith.Select(scalars.compare(b, "eq", y, zero, dtype), plain, signed)).result


def _for_each_element(
    f: Function,
    node: Node,
    operands: Sequence[Any],
    promoted: torch.dtype,
    body: Callable[[Builder, Values], AnyValue],
) -> AnyValue:
    """The operands are rounded to `promoted`, and `body` gets halves as float32."""
    wide, rank = scalars.widened(promoted), nodes.rank(node)
    values = (f.converted(f.operand(each, promoted), promoted, wide) for each in operands)
    inputs = [spread(value, rank, range(rank)) for value in values]
    found = f.generate(f.sizes(node), nodes.ELEMENTS[wide], inputs, body)
    return f.converted(found, wide, nodes.dtype(node))
