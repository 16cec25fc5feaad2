"""All that we use of PyTorch's private interfaces, so that a new release is checked in one place."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

_decomp: Any = importlib.import_module("torch._decomp")


def decompositions(more: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into its core ops, and those that it has for `more`."""
    return {**_decomp.core_aten_decompositions(), **_decomp.get_decompositions(more)}
