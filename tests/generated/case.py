"""A generated program with its inputs, and what any way of running it must give."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import terrace
from terrace import api
from terrace.comparison import describe, difference
from terrace.interpreter import Interpreter


@dataclass
class Case:
    text: str
    calls: list
    """The arguments of each call. One array may stand in several places."""
    tolerances: list | None = None
    """For each result, the largest absolute error allowed, or None for the very same bits."""
    strict: bool = False
    donate: tuple = ()
    seed: int = 0
    """A judge's own choices, such as the machine to compile for, come from this."""
    faulty_calls: Sequence = ()
    """The arguments of calls that must raise `ExecutionError`."""

    @cached_property
    def module(self):
        return terrace.parse(self.text, f"{self.seed}.mlir")

    @cached_property
    def expected(self):
        interpreter = Interpreter(self.module)
        return [interpreter.call("main", arguments) for arguments in self.calls]

    def prepared(self, target="cpu", **options):
        options = api.Options(target, strict=self.strict, donate=self.donate, **options)
        compilation = api.prepare(self.module, options)
        compilation.context.saves_bugs = False
        return compilation

    def results(self, call, arguments, place=None):
        """Make one call, which must not change, or hand back, what it was not given to keep."""
        copies = {}
        for position, array in enumerate(arguments):
            if id(array) not in copies:
                copies[id(array)] = (place or _copy)(array, position in self.donate)
        given = [copies[id(array)] for array in arguments]
        results = call(*given)
        results = list(results) if isinstance(results, tuple | list) else [results]
        kept = [i for i in range(len(given)) if i not in self.donate]
        for i in kept:
            assert given[i].tobytes() == arguments[i].tobytes(), f"argument {i} was changed"
        for i, result in enumerate(results):
            others = [*results[:i], *(given[k] for k in kept)]
            assert not any(np.shares_memory(result, x) for x in others), f"result {i} is shared"
        return results

    def provoke(self, call, place=None):
        """Assert that each faulty call raises an error."""
        for arguments in self.faulty_calls:
            with suppress(terrace.ExecutionError):
                self.results(call, arguments, place)
                raise AssertionError(f"no fault for the arguments {arguments[:2]}")

    def compare(self, call, place=None):
        """Assert that `call` gives what the interpreter does. `place` copies an argument."""
        for arguments, expected in zip(self.calls, self.expected, strict=True):
            results = self.results(call, arguments, place)
            for i, (got, want) in enumerate(zip(results, expected, strict=True)):
                problem = _difference(got, want, self.tolerances and self.tolerances[i])
                assert not problem, f"result {i} {problem}"


def _difference(got, want, tolerance):
    if tolerance is None or describe(got) != describe(want) or want.dtype.kind in "bi":
        return difference(got, want, 0)
    with np.errstate(invalid="ignore"):
        got, want = got.astype(np.float64), want.astype(np.float64)
        return difference(np.where(np.abs(got - want) <= tolerance, want, got), want, 0)


def _copy(array, is_writable):
    copy = array.copy()
    copy.flags.writeable = is_writable
    return copy
