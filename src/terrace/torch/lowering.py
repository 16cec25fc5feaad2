"""Which nodes of a functional ATen graph can be compiled, and lowering those that can."""

from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from terrace.dialects import func
from terrace.errors import CompilerBugError, Location
from terrace.ir import AnyValue, Value
from terrace.torch import (
    arithmetic,
    assertions,
    compound,
    indexing,
    nodes,
    scalars,
    shapes,
    torch_mlir,
)
from terrace.torch.calls import CALLS, Call
from terrace.torch.function import Function
from terrace.torch.nodes import ELEMENTS, Expr
from terrace.torch.rules import RULES
from terrace.transforms.decompose.building import Values
from terrace.transforms.structured import build

_RULE_MODULES = arithmetic, assertions, compound, indexing, shapes
"""Importing them fills `RULES`."""


def is_supported(op: object) -> bool:
    return nodes.op_name(op) in RULES or nodes.op_name(op) in CALLS


class Lowering:
    """How each op of a graph is to be lowered. `refusals` says why some cannot be."""

    def __init__(self, graph: Iterable[Node]) -> None:
        self.refusals: dict[Node, str] = {}
        self._calls: dict[Node, tuple[Call, func.Func]] = {}
        self._locations: dict[Node, Location] = {}
        calls: dict[Node, tuple[Call, str]] = {}
        for node in graph:
            if node.op == "call_function" and not is_derived(node):
                self._locations[node] = nodes.location(node)
                if isinstance(plan := _plan(node), Call):
                    calls[node] = plan, plan.request(node)
                elif plan is not None:
                    self.refusals[node] = plan
        answers = torch_mlir.lower(request for _, request in calls.values())
        for node, (call, request) in calls.items():
            if isinstance(answer := answers[request], str):
                self.refusals[node] = answer
            else:
                self._calls[node] = call, answer

    def node_at(self, location: Location) -> Node | None:
        """The node that an op with this location came from."""
        return next((node for node, own in self._locations.items() if own == location), None)

    def lower(self, f: Function, node: Node) -> None:
        """Add a node's ops, after those of its tensor operands. Numbers are computed on demand."""
        if nodes.is_item(node):
            source, position = node.args
            assert isinstance(source, Node) and isinstance(position, int)
            f.values[node] = f.values[source][position : position + 1]
        if is_derived(node):
            return
        f.b.location = self._locations[node]
        try:
            self._lower(f, node)
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as cause:
            message = f"lowering {nodes.op_name(node.target)} failed: {cause!r}"
            raise CompilerBugError(message, f.b.location, "please report this") from cause

    def _lower(self, f: Function, node: Node) -> None:
        found: AnyValue | Values
        if _gives_nothing(node):
            results = nodes.tensors(node)
            found = [build.empty(f.b, f.sizes(each), ELEMENTS[each.dtype]) for each in results]
        elif node in self._calls:
            call, lowered = self._calls[node]
            found = call.inline(f, node, lowered)
        else:
            found = RULES[nodes.op_name(node.target)].lower(
                f, node, *nodes.arguments(node).values()
            )
        f.values[node] = [found] if isinstance(found, Value) else found
        if nodes.is_tensor(node):
            f.values[node] = [f.cast(f.tensor(node), nodes.tensor_type(node))]
            f.tensor(node).name = f.tensor(node).name or node.name


def is_derived(node: Node) -> bool:
    """Whether a node only names something: another's result, or an expression of sizes."""
    if nodes.is_item(node):
        return True
    reads_data = any(map(nodes.is_tensor, node.all_input_nodes))
    return nodes.is_number(node) and (not reads_data or "aten.sym_" in str(node.target))


def expressions(node: Node) -> Iterator[Expr]:
    """The sizes and other symbolic numbers that lowering a node may need."""
    for each in (node, *node.all_input_nodes):
        for result in nodes.tensors(each):
            yield from nodes.shape(result)
        if each is not node and nodes.is_number(each):
            yield nodes.expr(each)


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why a tensor cannot cross into a program, if it cannot."""
    if tensor.device.type != "cpu":
        return f"on the device {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "on a sparse or nested tensor"
    if tensor.is_neg():
        return "on a lazily negated tensor"
    return None if tensor.dtype in ELEMENTS else f"on {tensor.dtype}"


def _gives_nothing(node: Node) -> bool:
    results = nodes.tensors(node)
    return bool(results) and all(0 in nodes.shape(each) for each in results)


def _plan(node: Node) -> Call | str | None:
    """A call of torch-mlir, None for a rule of our own, or the reason why there is neither."""
    name, op = nodes.op_name(node.target), node.target
    if not is_supported(op):
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        return (
            "it draws PyTorch's random numbers" if is_random else "terrace has no lowering for it"
        )
    found: Call | str | None = _objection(node)
    if found is None and not _gives_nothing(node):
        arguments = nodes.arguments(node)
        if name in CALLS:
            is_empty = any(0 in nodes.shape(x) for x in node.all_input_nodes if nodes.is_tensor(x))
            found = "on an empty tensor" if is_empty else CALLS[name](node, arguments)
        elif objection := RULES[name].objection:
            found = objection(node, *arguments.values())
    if isinstance(found, Call) and any(map(_is_real_node, found.arguments)):
        found = "with a symbolic float"
    return f"terrace has no lowering for it {found}" if isinstance(found, str) else found


def _is_real_node(given: object) -> bool:
    return isinstance(given, Node) and not isinstance(nodes.value(given), torch.SymInt | int)


def _objection(node: Node) -> str | None:
    for each in (node, *node.all_input_nodes):
        if found := next(filter(None, map(obstacle, nodes.tensors(each))), None):
            return found
    if any(isinstance(given, complex) for given in nodes.arguments(node).values()):
        return "with a complex number"
    unknown = (expr for expr in expressions(node) if not scalars.can_compute(expr))
    return next((f"with the size or number {expr}" for expr in unknown), None)
