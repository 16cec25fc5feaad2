"""A program from `torch.export`, as a module."""

import warnings
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from terrace import system
from terrace.dialects import arith, tensor
from terrace.dialects.builtin import Module
from terrace.errors import Location, Source, UnsupportedError
from terrace.ir import AnyValue
from terrace.ir.collector import collector_paused
from terrace.ir.types import INDEX
from terrace.parameter import Array
from terrace.torch import decompositions, nodes, scalars
from terrace.torch.fallbacks import summary
from terrace.torch.function import Function
from terrace.torch.lowering import Lowering, obstacle
from terrace.torch.memory import to_array
from terrace.torch.nodes import Expr
from terrace.transforms.decompose.building import binary

_FIX = 'use torch.compile(model, backend="terrace"), which leaves such parts to PyTorch'
_STATE = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


def import_program(program: ExportedProgram) -> Module:
    """The module that `terrace.compile` makes of an exported program.

    `@main` takes the tensors and dynamic integers among the flattened inputs, and gives the
    flattened outputs that are not None. An input that the program mutates is a memref. Weights
    are copied, so later changes to the model do not reach the module, and a buffer that the
    program mutates is the module's own state.
    """
    program = _decomposed(program)
    graph: list[Node] = list(program.graph.nodes)
    lowering = Lowering(graph)
    for node in graph:
        if node in lowering.refusals:
            message = f"cannot compile {nodes.op_name(node.target)}: {lowering.refusals[node]}"
            raise UnsupportedError(message, nodes.location(node), _FIX)
    with collector_paused():
        f = Function(Location(Source("<exported program>", "")))
        stores, results = _outputs(program)
        _bind_inputs(f, program, stores)
        for node in graph:
            if node.op == "get_attr":
                f.add_weight(node, _snapshot(getattr(program.graph_module, str(node.target))))
            elif node.op == "call_function":
                lowering.lower(f, node)
        values = [_result(f, each) for each in results if each is not None]
        f.store(stores)
    if f.symbol_arguments:
        raise UnsupportedError(f"no input gives the size {f.symbol_arguments[0]}", fix=_FIX)
    return f.finish(values)


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    table = decompositions.table_for(program.graph)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code.
        try:
            return cast("Any", program).run_decompositions(table)
        except UnsupportedError:
            raise
        except Exception as error:  # It fails, for one, on mutated buffers that share memory.
            cause = summary(error)
            message = f"PyTorch cannot trace this program into ops without side effects: {cause}"
            raise UnsupportedError(message, fix=_FIX) from error


def _inputs(program: ExportedProgram) -> list[tuple[Any, Node]]:
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    return list(zip(program.graph_signature.input_specs, placeholders, strict=True))


def _outputs(program: ExportedProgram) -> tuple[dict[Node, Node], list[Any]]:
    """The last value of each mutated input, and the user's outputs."""
    stores, results = dict[Node, Node](), list[Any]()
    users = {node.name: node for _, node in _inputs(program)}
    state = {spec.target: node for spec, node in _inputs(program)}
    given: Any = program.graph.output_node().args[0]
    for spec, each in zip(program.graph_signature.output_specs, given, strict=True):
        if spec.kind in _STATE:
            stores[state[spec.target]] = each
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            stores[users[str(spec.target)]] = each
        else:
            results.append(each)
    return stores, results


def _bind_inputs(f: Function, program: ExportedProgram, stores: dict[Node, Node]) -> None:
    weights: dict[str, Any] = {**program.state_dict, **program.constants}
    sizes: list[tuple[Expr, AnyValue, str]] = []
    copies: dict[int, Array] = {}
    for spec, node in _inputs(program):
        if nodes.is_tensor(node) and (problem := obstacle(nodes.value(node))):
            raise UnsupportedError(f"cannot compute {problem}, as {node.name} needs", fix=_FIX)
        if spec.kind is not InputKind.USER_INPUT:
            if node.users or node in stores:
                weight = weights[spec.target]
                if id(weight) not in copies:
                    copies[id(weight)] = _snapshot(weight)
                f.add_weight(node, copies[id(weight)], node in stores)
        elif nodes.is_tensor(node):
            given = f.add_argument(node, range(nodes.rank(node)), node in stores)
            for dim, size in enumerate(nodes.shape(node)):
                if not isinstance(size, int):
                    sizes.append((size, f.dim(given, dim), f"dimension {dim} of {node.name}"))
        elif isinstance(nodes.value(node), torch.SymInt):
            sizes.append((nodes.expr(node), f.b.block.add_argument(INDEX), node.name))
    _bind_sizes(f, program, sizes)


def _bind_sizes(
    f: Function, program: ExportedProgram, sizes: list[tuple[Expr, AnyValue, str]]
) -> None:
    """Give each symbol its value, and check all that the export assumed of the sizes."""
    b, known, titles = f.b, f.expressions.known, dict[Expr, str]()
    known.clear()
    for size, given, title in sorted(sizes, key=lambda each: not getattr(each[0], "is_Symbol", 0)):
        for symbol in (symbol for symbol in scalars.symbols(size) if symbol not in known):
            offset, factor = int(size.subs(symbol, 0)), int(size.coeff(symbol))  # As in 2 * n + 1.
            root = binary(b, arith.DivSI, binary(b, arith.SubI, given, offset), factor)
            known[symbol] = given if size is symbol else root
            titles[symbol] = title if size is symbol else str(symbol)
        if (wanted := arith.as_value(b, f.expressions.index(size))) is not given:
            same = scalars.compare(b, "eq", given, wanted, torch.int64)
            f.require(same, f"the program was exported with {title} equal to {_text(size, titles)}")
    ranges: dict[Expr, Any] = cast("Any", program).range_constraints
    conditions = [guard for guard in _guards(program) if scalars.can_compute(guard)]
    for symbol in (symbol for symbol in titles if symbol in ranges):
        low, high = ranges[symbol].lower, ranges[symbol].upper
        # Tracing takes every size to be at least 2, but PyTorch itself lets 0 and 1 pass.
        conditions += [symbol >= low] * bool(low.is_Integer and low > 2)
        conditions += [symbol <= high] if high.is_Integer else []
        if low >= 0 and not isinstance(known[symbol].owner, tensor.Dim):  # SymPy would drop this.
            holds = scalars.compare(b, "ge", known[symbol], arith.constant(b, 0), torch.int64)
            f.require(holds, f"the program was exported for {titles[symbol]} >= 0")
    for condition in conditions:
        if (used := scalars.symbols(condition)) and all(symbol in titles for symbol in used):
            message = f"the program was exported for {_text(condition, titles)}"
            f.require(f.expressions.value(condition), message)


def _guards(program: ExportedProgram) -> list[Expr]:
    """What tracing assumed of sizes that were left to it, such as that one is even."""
    for _, node in _inputs(program):
        for size in (size for each in nodes.tensors(node) for size in each.shape):
            if environment := getattr(getattr(size, "node", None), "shape_env", None):
                return [environment.replace(guard.expr) for guard in environment.guards]
    return []


def _text(expr: Expr, titles: dict[Expr, str]) -> str:
    if not scalars.symbols(expr):
        return str(expr)
    return str(expr.xreplace({s: type(s)(titles[s]) for s in scalars.symbols(expr)}))


def _snapshot(weight: torch.Tensor) -> Array:
    source = to_array(weight)
    copy = system.allocate(source.nbytes).view(source.dtype).reshape(source.shape)
    copy[...] = source
    return copy


def _result(f: Function, given: Any) -> AnyValue:
    if nodes.is_tensor(given):
        return f.result(given, range(nodes.rank(given)))
    number = nodes.value(given) if isinstance(given, Node) else given
    if isinstance(number, bool | torch.SymBool):
        return f.scalar(given, torch.bool)
    if isinstance(number, int | torch.SymInt):
        return f.scalar(given, torch.int64)
    if isinstance(number, float | torch.SymFloat):
        return f.scalar(given, torch.float64)
    raise UnsupportedError(f"cannot give the output {given!r}, which is no tensor", fix=_FIX)
