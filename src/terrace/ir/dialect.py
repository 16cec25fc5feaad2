"""Dialects: named sets of op classes."""

from collections.abc import Callable
from typing import Any, TypeVar

from terrace.ir.core import Effects, Trait
from terrace.ir.fields import Op

OpT = TypeVar("OpT", bound=Op)

DIALECTS: dict[str, "Dialect"] = {}
"""Every dialect defined so far, by name."""


class Dialect:
    def __init__(self, name: str) -> None:
        self.name = name
        self.ops: dict[str, type[Op]] = {}
        """By their full names."""
        DIALECTS[name] = self

    def op(
        self, name: str, *, effects: Effects | None = None, traits: Trait = Trait.NONE
    ) -> Callable[[type[OpT]], type[OpT]]:
        """Register a class. It inherits its base's traits, and its effects unless given."""

        def register(kind: type[OpT]) -> type[OpT]:
            kind.name = f"{self.name}.{name}"
            kind.effects = kind.effects if effects is None else effects
            kind.traits |= traits
            self.ops[kind.name] = kind
            return kind

        return register

    def row(
        self,
        family: type[OpT],
        name: str,
        *,
        effects: Effects | None = None,
        traits: Trait = Trait.NONE,
        **settings: Any,
    ) -> type[OpT]:
        """Register an op that differs from the rest of its family only in class attributes."""
        kind: Any = type(name, (family,), {"__slots__": (), **settings})
        return self.op(name, effects=effects, traits=traits)(kind)
