"""What a node of an FX graph says: its op, its arguments, its tensor's type and its place."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Node

from terrace.errors import Location, Source
from terrace.ir import types
from terrace.ir.types import DYNAMIC, RankedTensorType, Type

Expr = Any
"""A Python number, or a SymPy expression over the graph's symbols."""

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool

ELEMENTS: Mapping[torch.dtype, Type] = {
    torch.bool: types.I1,
    torch.uint8: types.I8,
    torch.int8: types.I8,
    torch.int16: types.I16,
    torch.int32: types.I32,
    torch.int64: types.I64,
    torch.bfloat16: types.BF16,
    torch.float16: types.F16,
    torch.float32: types.F32,
    torch.float64: types.F64,
}

NO_FILE = "<graph>"

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n +(.*)')
_LIBRARY = os.path.join(os.path.dirname(torch.__file__), "")


def value(node: Node) -> Any:
    """What tracing saw there: a tensor without data, a symbolic number, or a list of them."""
    return node.meta.get("val")


def items(given: Any) -> list[Any]:
    """A list's items, or else the one thing given."""
    return list(cast("Sequence[Any]", given)) if isinstance(given, list | tuple) else [given]


def tensors(node: Node) -> list[torch.Tensor]:
    return [each for each in items(value(node)) if isinstance(each, torch.Tensor)]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def is_number(node: Node) -> bool:
    return isinstance(value(node), SYMBOLIC | int | float)


def is_item(node: Node) -> bool:
    """Whether this picks one of another node's results."""
    return node.target is operator.getitem


def uses_result(node: Node, position: int) -> bool:
    return any(is_item(user) and user.args[1] == position and user.users for user in node.users)


def is_view(node: Node) -> bool:
    """Whether a node's result is its first operand's memory."""
    return getattr(node.target, "is_view", False) or op_name(node.target) == "aten._unsafe_view"


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def expr(number: Any) -> Expr:
    """A number, or a node that gives one, as an expression. Reading it adds no guard."""
    if isinstance(number, Node):
        number = value(number)
    if not isinstance(number, SYMBOLIC):
        return number
    symbolic: Any = number
    found = symbolic.node.expr
    return symbolic.node.pytype(found) if not found.free_symbols else found


def shape(tensor: Node | torch.Tensor) -> list[Expr]:
    return [expr(size) for size in (value(tensor) if isinstance(tensor, Node) else tensor).shape]


def rank(node: Node) -> int:
    return value(node).ndim


def static_shape(tensor: Node | torch.Tensor) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else DYNAMIC for size in shape(tensor))


def tensor_type(node: Node) -> RankedTensorType:
    return RankedTensorType(static_shape(node), ELEMENTS[dtype(node)])


def _example(number: Any) -> int:
    """The number in the call that was traced. One that depends on data counts as large."""
    hint = number if isinstance(number, int) else number.node.hint
    return 1 << 20 if hint is None else hint


def order(tensor: Node | torch.Tensor) -> list[int]:
    """The dimensions as they lie in memory, outermost first."""
    strides = (value(tensor) if isinstance(tensor, Node) else tensor).stride()
    dims = list(range(len(strides)))
    places = [dim for dim in dims if shape(tensor)[dim] != 1 and _example(strides[dim])]
    for place, dim in zip(places, sorted(places, key=lambda d: -_example(strides[d])), strict=True):
        dims[place] = dim
    return dims


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their memory from its start, each once."""
    count = 1
    for dim in reversed(order(tensor)):
        size = _example(tensor.shape[dim])
        if size != 1 and _example(tensor.stride(dim)) != count:
            return False
        count *= size
    return _example(tensor.storage_offset()) == 0


def schema(op: object) -> Any:
    return getattr(op, "_schema", None)


def op_name(op: object) -> str:
    """Such as `aten.add.Tensor`, or `aten.mm` for the default overload."""
    name = str(op) if schema(op) else getattr(op, "__name__", str(op))
    return name.removesuffix(".default")


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, in its schema's order and with its defaults."""
    found: dict[str, Any] = {}
    for position, parameter in enumerate(schema(node.target).arguments):
        default = node.kwargs.get(parameter.name, parameter.default_value)
        found[parameter.name] = node.args[position] if position < len(node.args) else default
    return found


def location(node: Node) -> Location:
    """The innermost line outside PyTorch that made the node. Each call gives a new source."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    for file, line, code in [frame for frame in frames if not frame[0].startswith(_LIBRARY)][::-1]:
        return Location(Source(file, code, int(line)))
    return Location(Source(NO_FILE, f"{node.name} = {op_name(node.target)}"))
