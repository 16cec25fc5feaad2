"""The back end that `torch.compile(model, backend="terrace")` finds."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from terrace import api, target
from terrace.errors import InputError, UnsupportedError
from terrace.torch import decompositions, frozen, internals, nodes, torch_mlir
from terrace.torch.fallbacks import Reporter, summary
from terrace.torch.lowering import obstacle
from terrace.torch.memory import to_array
from terrace.torch.shapes import rank_depends_on_data
from terrace.torch.stitching import stitch

OPTIONS = "frozen", "threads", "strict", "arch"

CHANGES_TO_THAW = 2
"""A frozen weight that has differed this often becomes an argument, and causes no more compiles."""


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo captured. What terrace cannot compile runs in PyTorch.

    Args:
        options: `frozen=True` makes constants of the weights. `threads`, `strict` and `arch` are
            those of `terrace.compile`, but by default there are as many threads as PyTorch has.
        mode: Ignored: the modes of `torch.compile` are settings of its default back end.
    """
    freezes, chosen = _settings(options or {})
    reporter = Reporter(internals.current_compile())
    if (needy := _first_with_gradient(graph)) is not None:
        reporter.once(
            "training",
            f"terrace leaves this model to PyTorch, because {nodes.op_name(needy.target)} needs a "
            "gradient, and terrace compiles only inference. For that, call it in torch.no_grad().",
        )
        return graph.forward

    def compile(traced: GraphModule, weights: Sequence[int]) -> CompiledGraph:
        if any(map(rank_depends_on_data, traced.graph.nodes)):
            raise UnsupportedError("the rank of a squeeze's result depends on data")
        return CompiledGraph(traced, weights if freezes else [], chosen, reporter)

    torch_mlir.installed()
    try:
        table = decompositions.table_for(graph.graph)
        return internals.functionalize(graph, example_inputs, table, compile)
    except UnsupportedError as error:
        cause = error.message
    except Exception as error:  # Tracing runs PyTorch's and the user's code.
        if internals.asks_to_capture_again(error):
            raise
        cause = summary(error)
    reporter.once(cause, f"terrace leaves a graph to PyTorch, which could not trace it: {cause}")
    return graph.forward


def _settings(options: Mapping[str, Any]) -> tuple[bool, api.Options]:
    for name, given in options.items():
        if name not in OPTIONS:
            fix = f"choose among {', '.join(OPTIONS)}"
            raise InputError(f"the terrace back end has no option {name!r}", fix=fix)
        if name in ("frozen", "strict") and not isinstance(given, bool):
            raise InputError(f"the option {name} is {given!r}", fix="give True or False")
    keywords: dict[str, Any] = {"threads": torch.get_num_threads(), **options}
    freezes = bool(keywords.pop("frozen", False))
    chosen = api.Options(**keywords)
    if chosen.arch is not None:
        target.named(chosen.arch)
    return freezes, chosen


def _first_with_gradient(graph: GraphModule) -> Node | None:
    """The first op that autograd records, if a gradient can flow back from the graph's caller."""

    def is_recorded(node: Node) -> bool:
        each = nodes.items(node.meta.get("example_value"))
        return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in each)

    every: list[Node] = list(graph.graph.nodes)
    inputs = [node for node in every if node.op == "placeholder"]
    recorded = [node for node in every if node.op != "placeholder" and is_recorded(node)]
    leaves = any(map(is_recorded, [*every[-1].all_input_nodes, *inputs]))
    return recorded[0] if recorded and leaves else None


class _Variant(NamedTuple):
    """The graph, compiled for the weights that had these contents."""

    contents: dict[int, object]
    run: Callable[..., Any]


class CompiledGraph:
    """Compiles at the first call, which brings the weights, and again if a frozen one changes."""

    def __init__(
        self,
        graph: GraphModule,
        weights: Sequence[int],
        options: api.Options,
        reporter: Reporter,
    ) -> None:
        self._graph, self._options, self._reporter = graph, options, reporter
        self._inputs: list[Node] = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._frozen = [index for index in weights if _can_freeze(self._inputs[index])]
        self._variants: list[_Variant] = []
        self._changes, self._lock = Counter[int](), threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        variant = self._matching(arguments)
        if variant is None:
            with self._lock:
                variant = self._matching(arguments) or self._compile(arguments)
        return variant.run(*arguments)

    def _contents(self, arguments: Sequence[Any]) -> dict[int, object]:
        return {index: frozen.contents(arguments[index]) for index in self._frozen}

    def _matching(self, arguments: Sequence[Any]) -> _Variant | None:
        contents = self._contents(arguments)
        return next((each for each in self._variants if each.contents == contents), None)

    def _compile(self, arguments: Sequence[Any]) -> _Variant:
        now = self._contents(arguments)
        for last in self._variants[-1:]:
            self._changes.update(index for index in now if now[index] != last.contents[index])
        shared = [index for index in now if now[index] is None]
        kept = [i for i in now if i not in shared and self._changes[i] < CHANGES_TO_THAW]
        if kept != self._frozen:
            self._frozen, self._variants = kept, []
        constants = {self._inputs[index]: to_array(arguments[index]) for index in kept}
        joined, fallbacks = stitch(self._graph, constants, self._options)
        variant = _Variant(self._contents(arguments), joined.forward)
        self._variants = [*self._variants[-1:], variant]
        self._reporter.ops(fallbacks)
        if shared:
            self._reporter.once(
                "shared",
                f"terrace does not freeze {len(shared)} of the weights: a file, NumPy or another "
                "process shares their memory, and could change it unseen. To freeze them, compile "
                "copy.deepcopy(model).",
            )
        return variant


def _can_freeze(node: Node) -> bool:
    if not nodes.is_tensor(node) or obstacle(nodes.value(node)):
        return False
    is_mutated = any(nodes.op_name(user.target) == "aten.copy_" for user in node.users)
    return nodes.tensor_type(node).is_static and bool(node.users) and not is_mutated
