"""Immutable values that exist once each, so that comparing them is comparing addresses.

A weak table holds every instance, so that those of a forgotten program are freed. A small strong
one in front of it answers nearly every request, at the speed of a plain dictionary.
"""

import os
import threading
import weakref
from dataclasses import dataclass, fields
from typing import Any, dataclass_transform

_MOST_RECENT = 1024
_lock = threading.RLock()


def _renew_lock() -> None:
    """Another thread may have held it when this process was forked."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interning(type):
    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        dataclass(frozen=True, eq=False, repr=False)(cls)
        declared: Any = cls
        cls._names = tuple(f.name for f in fields(declared))
        cls._instances = weakref.WeakValueDictionary[tuple[Any, ...], Any]()
        cls._recent: dict[tuple[Any, ...], Any] = {}

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        if not keywords and (known := cls._recent.get(args)) is not None:
            return known
        made = super().__call__(*args, **keywords)
        key = tuple(getattr(made, name) for name in cls._names)
        with _lock:
            made = cls._instances.setdefault(key, made)
        if len(cls._recent) >= _MOST_RECENT:
            cls._recent.clear()
        cls._recent[key if keywords else args] = made
        return made


class Interned(metaclass=_Interning):
    """A frozen dataclass whose equal instances are one object. Fields must be hashable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in type(self).__match_args__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.__reduce__()[1]))})"
