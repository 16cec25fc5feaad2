"""The ops that go through torch-mlir, and how each is put to it.

Only what has been compared with PyTorch is listed: torch-mlir accepts more, and gets some of it
wrong. Operands are promoted here, so it sees one type an op, and never a narrow or unsigned one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from terrace.dialects import func
from terrace.errors import Location
from terrace.ir import AnyValue
from terrace.ir.types import RankedTensorType
from terrace.torch import nodes, scalars, torch_mlir
from terrace.torch.function import Function
from terrace.torch.nodes import ELEMENTS


class Operand(NamedTuple):
    """A tensor or a number, rounded to the type `promoted` and then passed as `passed`."""

    given: Any
    promoted: torch.dtype
    passed: torch.dtype


@dataclass(frozen=True)
class Call:
    """An op with one result, of the type `computed`. A node among its arguments is an integer."""

    op: str
    arguments: list[Any]
    computed: torch.dtype

    def request(self, node: Node) -> str:
        def described(given: Any) -> Any:
            if isinstance(given, Operand):
                shape = nodes.static_shape(given.given) if nodes.is_tensor(given.given) else ()
                return torch_mlir.Tensor(shape, given.passed)
            if isinstance(given, list | tuple):
                return [described(each) for each in nodes.items(given)]
            return torch_mlir.Integer() if isinstance(given, Node) else given

        result = torch_mlir.Tensor(nodes.static_shape(nodes.tensors(node)[0]), self.computed)
        return torch_mlir.request(self.op, map(described, self.arguments), [result])

    def inline(self, f: Function, node: Node, lowered: func.Func) -> AnyValue:
        def passed(given: Operand | Node) -> AnyValue:
            if isinstance(given, Node):
                return f.scalar(given, torch.int64)
            return f.converted(f.operand(given.given, given.promoted), given.promoted, given.passed)

        values = [passed(each) for each in self._parameters()]
        last, result = f.b.block.last, nodes.tensors(node)[0]
        [value] = f.b.inline(lowered.body.entry, values)
        _relocate(f, last, f.b.location)
        value = f.cast(value, RankedTensorType(nodes.static_shape(result), ELEMENTS[self.computed]))
        return f.converted(value, self.computed, result.dtype)

    def _parameters(self) -> Iterator[Operand | Node]:
        for given in self.arguments:
            for each in [given] if isinstance(given, Operand) else nodes.items(given):
                if isinstance(each, Operand | Node):
                    yield each


def _relocate(f: Function, last: object, location: Location) -> None:
    for op in reversed(f.b.block):
        if op is last:
            break
        for inner in op.walk():
            inner.location = location


Plan = Callable[[Node, dict[str, Any]], Call | str]
"""Takes a node and its arguments, and gives the call, or what about them prevents one."""

CALLS: dict[str, Plan] = {}


def _plan(names: str) -> Callable[[Plan], Plan]:
    def register(plan: Plan) -> Plan:
        CALLS.update({f"aten.{name}": plan for name in names.split()})
        return plan

    return register


def _wide(dtype: torch.dtype) -> torch.dtype:
    is_narrow = dtype.itemsize < 4 and not dtype.is_floating_point
    return torch.int32 if is_narrow else scalars.widened(dtype)


def _tensor_overload(node: Node) -> str:
    """The op's overload for tensors, of which a number can be one."""
    name = nodes.op_name(node.target)
    if name.startswith("aten.pow."):
        return "aten.pow.Tensor_Tensor"
    return name.replace(".Scalar", ".Tensor").replace("true_divide", "div")


def _arithmetic(node: Node, arguments: dict[str, Any], passed: torch.dtype) -> Call:
    dtype, op = nodes.dtype(node), _tensor_overload(node)

    def operand(name: str, given: Any) -> Any:
        if name not in ("self", "other", "exponent"):
            return given
        is_factor = name == "other" and op in ("aten.mul.Tensor", "aten.div.Tensor")
        # Neither a number nor a factor of rank 0 is rounded to a half first.
        is_exact = not nodes.is_tensor(given) or (is_factor and not nodes.rank(given))
        return Operand(given, scalars.widened(dtype) if is_exact else dtype, passed)

    return Call(op, [operand(*each) for each in arguments.items()], passed)


@_plan("abs neg add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar relu")
def arithmetic(node: Node, arguments: dict[str, Any]) -> Call | str:
    return _arithmetic(node, arguments, _wide(nodes.dtype(node)))


@_plan(
    "div.Tensor div.Scalar exp expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan "
    "sinh cosh tanh asinh acosh atanh erf sigmoid gelu floor ceil round atan2 "
    "true_divide.Tensor pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar"
)
def real_function(node: Node, arguments: dict[str, Any]) -> Call | str:
    dtype = nodes.dtype(node)
    return _arithmetic(node, arguments, _wide(dtype)) if dtype.is_floating_point else f"on {dtype}"


@_plan(
    "bitwise_not bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar "
    "bitwise_xor.Tensor bitwise_xor.Scalar logical_not logical_and logical_or logical_xor"
)
def bitwise(node: Node, arguments: dict[str, Any]) -> Call | str:
    dtype = nodes.dtype(node)
    return _arithmetic(node, arguments, dtype if dtype is torch.bool else _wide(dtype))


@_plan(" ".join(f"{name}.Tensor {name}.Scalar" for name in ("eq", "ne", "lt", "le", "gt", "ge")))
def comparison(node: Node, arguments: dict[str, Any]) -> Call | str:
    def sample(given: Any) -> Any:
        if nodes.is_tensor(given):
            shape = (1,) * bool(nodes.rank(given))
            return torch.empty(shape, dtype=nodes.dtype(given), device="meta")
        number = nodes.value(given) if isinstance(given, Node) else given
        return number.node.pytype() if hasattr(number, "node") else number

    dtype = torch.result_type(*map(sample, arguments.values()))
    operands = [Operand(given, dtype, _wide(dtype)) for given in arguments.values()]
    return Call(_tensor_overload(node), operands, torch.bool)


@_plan("where.self")
def where(node: Node, arguments: dict[str, Any]) -> Call | str:
    (condition, *choices), dtype = arguments.values(), nodes.dtype(node)
    passed = torch.int8 if dtype is torch.uint8 else dtype
    operands = [Operand(choice, dtype, passed) for choice in choices]
    return Call("aten.where.self", [Operand(condition, torch.bool, torch.bool), *operands], passed)


def _with_tensors_as(node: Node, arguments: dict[str, Any], passed: torch.dtype) -> Call:
    dtype = nodes.tensors(node)[0].dtype
    given = [Operand(x, dtype, passed) if nodes.is_tensor(x) else x for x in arguments.values()]
    return Call(nodes.op_name(node.target), given, passed)


@_plan("mm bmm")
def product(node: Node, arguments: dict[str, Any]) -> Call | str:
    """Halves stay halves, which torch-mlir sums in float32."""
    dtype = nodes.dtype(node)
    return _with_tensors_as(node, arguments, dtype if dtype.is_floating_point else _wide(dtype))


@_plan("flip")
def flip(node: Node, arguments: dict[str, Any]) -> Call | str:
    dims = [dim % max(nodes.rank(node), 1) for dim in arguments["dims"]]
    return _with_tensors_as(node, arguments | {"dims": dims}, _wide(nodes.dtype(node)))


@_plan("constant_pad_nd")
def pad(node: Node, arguments: dict[str, Any]) -> Call | str:
    dtype, fill = nodes.dtype(node), arguments["value"]
    if not dtype.is_floating_point and not isinstance(fill, Node):
        fill = int(bool(fill) if dtype is torch.bool else fill)
    elif not isinstance(fill, Node):
        fill = float(fill)
    return _with_tensors_as(node, arguments | {"value": fill}, _wide(dtype))


@_plan("cumsum cumprod")
def scan(node: Node, arguments: dict[str, Any]) -> Call | str:
    """PyTorch carries a float32 scan in float64."""
    dtype = nodes.dtype(node)
    passed = torch.float64 if dtype is torch.float32 else _wide(dtype)
    return _with_tensors_as(node, arguments | {"dtype": None}, passed)


def _for_each_dimension(arguments: dict[str, Any], count: int) -> dict[str, Any]:
    """A list of one number stands for that number in each dimension of a window."""
    found = dict(arguments)
    for name in ("kernel_size", "stride", "padding", "dilation", "output_padding"):
        if name in found:
            given = nodes.items(found[name]) or found["kernel_size"]
            found[name] = given * count if len(given) == 1 else given
    return found


@_plan("convolution")
def convolution(node: Node, arguments: dict[str, Any]) -> Call | str:
    if not (dtype := nodes.dtype(node)).is_floating_point:
        return f"on {dtype}"
    arguments = _for_each_dimension(arguments, nodes.rank(arguments["weight"]) - 2)
    return _with_tensors_as(node, arguments, _wide(dtype))


@_plan("avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices")
def pooling(node: Node, arguments: dict[str, Any]) -> Call | str:
    name, dtype = nodes.op_name(node.target), nodes.tensors(node)[0].dtype
    if not dtype.is_floating_point:
        return f"on {dtype}"
    if "indices" in name and nodes.uses_result(node, 1):
        return "with indices"
    arguments = _for_each_dimension(arguments, 2 if "2d" in name else 3)
    call = _with_tensors_as(node, arguments, _wide(dtype))
    return Call(name.removesuffix("_with_indices"), call.arguments, call.computed)
