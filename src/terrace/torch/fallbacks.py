"""Telling the user, once, what runs in PyTorch instead."""

import warnings
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from terrace.errors import Location
from terrace.torch.nodes import NO_FILE


class FallbackWarning(UserWarning):
    """A part of a model runs in PyTorch, or less well than was asked. Its results are right."""


class Fallback(NamedTuple):
    subject: str
    reason: str
    location: Location


_TOLD = weakref.WeakKeyDictionary[object, set[str]]()


class Reporter:
    """Warns of each reason once for all the graphs that share `scope`."""

    def __init__(self, scope: object | None) -> None:
        self._told = set[str]() if scope is None else _TOLD.setdefault(scope, set())

    def ops(self, fallbacks: Iterable[Fallback]) -> None:
        """One warning for all the ops that have not been named yet."""
        new: dict[str, Fallback] = {}
        for each in fallbacks:
            if each.subject not in self._told:
                new.setdefault(each.subject, each)
        self._told.update(new)
        if new:
            lines = [f"  {op}{_place(where)}: {why}" for op, why, where in new.values()]
            head = f"terrace leaves {', '.join(new)} to PyTorch, and compiles the rest:"
            _warn("\n".join([head, *lines]))

    def once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            _warn(message)


def summary(error: Exception) -> str:
    """One line on an error of PyTorch's, whose messages can fill a screen."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _place(location: Location) -> str:
    name = location.source.name if location.source else NO_FILE
    return "" if name == NO_FILE else f" at {name}:{location.line}"


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)
