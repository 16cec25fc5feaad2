"""Immutable values that exist once each, so that comparing them is comparing addresses."""

from dataclasses import dataclass, fields
from typing import Any, dataclass_transform


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interning(type):
    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        dataclass(frozen=True, eq=False, repr=False)(cls)
        declared: Any = cls
        cls._names = tuple(f.name for f in fields(declared))
        cls._instances: dict[tuple[Any, ...], Any] = {}

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        if not keywords and (known := cls._instances.get(args)) is not None:
            return known
        made = super().__call__(*args, **keywords)
        made = cls._instances.setdefault(tuple(getattr(made, n) for n in cls._names), made)
        if not keywords:
            cls._instances[args] = made  # Also under the spelling that leaves defaults out.
        return made


class Interned(metaclass=_Interning):
    """A frozen dataclass whose equal instances are one object. Fields must be hashable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in type(self).__match_args__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.__reduce__()[1]))})"
