"""The table of the ops that terrace lowers itself, which the modules beside this one fill.

They are those that move data, whose sizes PyTorch knows as expressions that torch-mlir would
forget, and those whose results for NaN, ties and empty tensors it would not make PyTorch's.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from terrace.ir import AnyValue
from terrace.transforms.decompose.building import Values

Lower = Callable[..., AnyValue | Values]
"""Takes the `Function`, the node and the op's arguments, and gives the op's results."""

Objection = Callable[..., str | None]
"""Takes the node and the op's arguments, and says what about them the rule cannot handle."""

L = TypeVar("L", bound=Lower)


class Rule(NamedTuple):
    lower: Lower
    objection: Objection | None


RULES: dict[str, Rule] = {}


def rule(names: str, unless: Objection | None = None) -> Callable[[L], L]:
    """Register a lowering for some ops. A name such as `slice.Tensor` is in `aten` by default."""

    def register(lower: L) -> L:
        for name in names.split():
            RULES[name if name.startswith("prims.") else f"aten.{name}"] = Rule(lower, unless)
        return lower

    return register
