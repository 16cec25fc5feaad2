"""Rules for the ops that give no tensor: assertions, and reading a tensor's one number."""

from typing import Any

import torch
from torch.fx import Node

from terrace.dialects import arith, tensor
from terrace.ir import AnyValue
from terrace.ir.types import I64
from terrace.torch import nodes
from terrace.torch.function import Function
from terrace.torch.rules import rule
from terrace.transforms.decompose.building import Values


def _only_element(f: Function, x: Node, dtype: torch.dtype) -> AnyValue:
    first = [arith.constant(f.b, 0)] * nodes.rank(x)
    return f.b.add(tensor.Extract(f.operand(x, dtype), first)).result


@rule("_assert_async.msg _assert_async")
def assert_tensor(f: Function, node: Node, x: Node, message: str = "an assertion failed") -> Values:
    f.require(_only_element(f, x, torch.bool), message)
    return []


@rule("_assert_scalar")
def assert_number(f: Function, node: Node, condition: Any, message: str) -> Values:
    f.require(f.scalar(condition, torch.bool), message)
    return []


@rule("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def assert_traced(f: Function, node: Node, *_: Any) -> Values:
    """Types are checked at the call, and tracing adds an `_assert_scalar` for each range."""
    return []


@rule("_local_scalar_dense item")
def read_number(f: Function, node: Node, x: Node) -> Values:
    """Gives a value to the symbol that stands for the tensor's one element."""
    if (dtype := nodes.dtype(x)) is not torch.bool:
        dtype = torch.float64 if dtype.is_floating_point else torch.int64
    found = _only_element(f, x, dtype)
    if found.type is I64:
        found = arith.as_index(f.b, found)
    f.expressions.known.setdefault(nodes.expr(node), found)
    return []
