"""All that we use of PyTorch's private interfaces, in one place to check for a new release."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

_torch: Any = torch


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def decompositions(more: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into its core ops, and those that it has for `more`."""
    tables = _module("_decomp")
    return {**tables.core_aten_decompositions(), **tables.get_decompositions(more)}


def is_composite(op: Any) -> bool:
    """Whether eager PyTorch, too, runs the op as a sequence of others."""
    return op.has_kernel_for_dispatch_key(_torch._C.DispatchKey.CompositeImplicitAutograd)


def functionalize(
    graph: GraphModule,
    inputs: Sequence[Any],
    table: dict[Any, Callable[..., Any]],
    compile: Callable[[GraphModule, Sequence[int]], Callable[[list[Any]], Any]],
) -> Callable[..., Any]:
    """Trace a captured graph into ATen ops that mutate inputs only at the end, by `copy_`.

    `compile` gets that graph and the positions of its weights. What is returned wraps its result,
    and restores what the graph no longer says, such as that an output is a view of an input.
    """

    def compiler(traced: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        weights = _torch._guards.TracingContext.get().fw_metadata.static_input_indices
        compiled = compile(traced, weights)

        def boxed(arguments: list[Any]) -> Any:
            return compiled(arguments)

        vars(boxed)["_boxed_call"] = True
        return boxed

    return _module("_dynamo.backends.common").aot_autograd(
        fw_compiler=_module("_dynamo.backends.debugging").boxed_nop,
        inference_compiler=compiler,
        decompositions=table,
        keep_inference_input_mutations=True,
    )(graph, inputs)


def data_may_make_one(size: int | torch.SymInt) -> bool:
    """Whether a size depends on data and may be 1. Tracing goes on as if it could not be."""
    shapes = _module("fx.experimental.symbolic_shapes")
    return shapes.has_free_unbacked_symbols(size) and not shapes.statically_known_true(size != 1)


def asks_to_capture_again(error: Exception) -> bool:
    return isinstance(error, _module("_dynamo.exc").RestartAnalysis)


def current_compile() -> object | None:
    """What all the graphs of one `torch.compile(...)` share, while one of them is compiled."""
    translator = getattr(_module("_dynamo.symbolic_convert").tls, "current_tx", None)
    return translator and translator.output.compiler_fn


def watch(tensor: torch.Tensor) -> None:
    """Mark a tensor's storage as copy-on-write, until somebody asks for it in order to write.

    The clone dies at once, so that request copies nothing and moves nothing.
    """
    _torch._lazy_clone(tensor.detach())


def is_watched(tensor: torch.Tensor) -> bool:
    return _torch._C._is_cow_tensor(tensor)
