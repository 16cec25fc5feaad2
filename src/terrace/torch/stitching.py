"""Compiling a partition's segments, and joining them to PyTorch's ops in one graph."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from terrace import api
from terrace.errors import Error, Location, Source
from terrace.ir.collector import collector_paused
from terrace.parameter import Array
from terrace.program import Program
from terrace.torch import nodes
from terrace.torch.fallbacks import Fallback
from terrace.torch.function import Function, Order
from terrace.torch.lowering import Lowering
from terrace.torch.memory import to_array, to_tensor
from terrace.torch.nodes import Expr
from terrace.torch.partition import Partition, Role, Segment, is_bookkeeping


class CompiledSegment(torch.nn.Module):
    """Takes tensors and then numbers. A tensor crosses with its dimensions in memory's order."""

    def __init__(self, program: Program, inputs: Sequence[Order], outputs: Sequence[Order]) -> None:
        super().__init__()
        self.program = program
        self._inputs = [None if list(order) == sorted(order) else order for order in inputs]
        self._outputs = [[order.index(dim) for dim in sorted(order)] for order in outputs]

    def forward(self, *arguments: Any) -> list[torch.Tensor]:
        arrays = list(arguments)
        for index, order in enumerate(self._inputs):
            array = to_array(arguments[index])
            arrays[index] = array if order is None else array.transpose(order)
        results = self.program(*arrays)
        results = (results,) if len(self._outputs) == 1 else results
        pairs = zip(results, self._outputs, strict=True)
        return [to_tensor(result.transpose(order)) for result, order in pairs]


class _Refused(Exception):
    """terrace could not compile a segment, because of these nodes."""

    def __init__(self, culprits: Sequence[Node], error: Error) -> None:
        self.culprits, self.error = culprits, error


def stitch(
    source: GraphModule, constants: Mapping[Node, Array], options: api.Options
) -> tuple[GraphModule, list[Fallback]]:
    """A graph that computes what `source` does, and what in it is left to PyTorch."""
    graph: list[Node] = list(source.graph.nodes)
    lowering = Lowering(graph)
    while True:
        partition = Partition(graph, lowering.refusals)
        try:
            joined = _join(source, partition, lowering, constants, options)
            break
        except _Refused as refusal:
            reason = f"terrace could not compile it ({refusal.error.message})"
            lowering.refusals.update(dict.fromkeys(refusal.culprits, reason))
    left = [node for node in graph if partition.roles[node] is Role.EAGER and _costs(node)]
    reasons = [lowering.refusals.get(node, "its sizes or strides are hidden") for node in left]
    return joined, list(map(_fallback, left, reasons))


def _costs(node: Node) -> bool:
    is_free = is_bookkeeping(node) or nodes.is_view(node) or "_assert" in str(node.target)
    return node.op == "call_function" and not is_free


def _fallback(node: Node, reason: str) -> Fallback:
    name, original = nodes.op_name(node.target), node.meta.get("original_aten")
    if original is not None and nodes.op_name(original) != name:
        name += f" (in {nodes.op_name(original)})"
    elif isinstance(wrapped := next(iter(node.args), None), type(torch.ops.aten.mm.default)):
        name = nodes.op_name(wrapped)  # A custom op that mutates is the argument of another op.
    return Fallback(name, reason, nodes.location(node))


def _join(
    source: GraphModule,
    partition: Partition,
    lowering: Lowering,
    constants: Mapping[Node, Array],
    options: api.Options,
) -> GraphModule:
    graph, copies, parts = Graph(), dict[Node, Node](), dict[str, Any]()

    def number(symbol: Expr) -> Node:
        node, dim = partition.symbols[symbol]
        return copies[node] if dim is None else graph.call_method("size", (copies[node], dim))

    for step in partition.steps:
        if isinstance(step, Segment):
            if not (step.outputs or step.stores or any(map(_asserts, step.body))):
                continue
            name = f"terrace_{len(parts)}"
            parts[name], symbols = _compile(step, lowering, constants, options)
            tensors = [copies[node] for node in step.inputs if node not in constants]
            call = graph.call_module(name, (*tensors, *map(number, symbols)))
            for index, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
        elif partition.roles[step] is Role.STORE:
            copies[step] = copies[step.all_input_nodes[0]]
        else:
            copies[step] = graph.node_copy(step, copies.__getitem__)
            copies[step].meta = {}
            if step.op == "get_attr":
                parts[str(step.target)] = operator.attrgetter(str(step.target))(source)
    return GraphModule(parts, graph)


def _asserts(node: Node) -> bool:
    return "_assert_async" in str(node.target)


def _compile(
    segment: Segment,
    lowering: Lowering,
    constants: Mapping[Node, Array],
    options: api.Options,
) -> tuple[CompiledSegment, list[Expr]]:
    """The compiled segment, and the symbols that it takes after its tensors."""
    f = Function(Location(Source("<torch.compile>", "")))
    inputs = {node: nodes.order(node) for node in segment.inputs if node not in constants}
    outputs = [nodes.order(node) for node in segment.outputs]
    try:
        with collector_paused():
            for node in segment.inputs:
                if node in constants:
                    f.add_weight(node, constants[node])
                else:
                    f.add_argument(node, inputs[node], node in segment.stores)
            for node in segment.body:
                lowering.lower(f, node)
            results = list(map(f.result, segment.outputs, outputs))
            f.store(segment.stores)
        program = api.build(f.finish(results), options)
    except Error as error:
        culprit = lowering.node_at(error.location)
        raise _Refused([culprit] if culprit in segment.body else segment.body, error) from error
    return CompiledSegment(program, list(inputs.values()), outputs), f.symbol_arguments
