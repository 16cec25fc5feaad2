"""An emitter's table of rules, and the refusals that come of it."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from terrace.errors import UNKNOWN, UnsupportedError
from terrace.ir import Operation

EmitterT = TypeVar("EmitterT")
OpT = TypeVar("OpT", bound=Operation)


class Rules(dict[str, Callable[[EmitterT, Any], None]], Generic[EmitterT]):
    """By the op's name. A rule emits the op's code, and binds its results."""

    def __init__(self, machine: str, fix: str) -> None:
        """An op that has no rule "cannot be compiled for `machine`"."""
        super().__init__()
        self._machine, self._fix = machine, fix

    def rule(
        self, *ops: type[OpT]
    ) -> Callable[[Callable[[EmitterT, OpT], None]], Callable[[EmitterT, OpT], None]]:
        def register(emit: Callable[[EmitterT, OpT], None]) -> Callable[[EmitterT, OpT], None]:
            self.update({op.name: emit for op in ops})
            return emit

        return register

    def apply(self, emitter: EmitterT, op: Operation) -> None:
        if op.name not in self:
            message = f"cannot be compiled for {self._machine}"
            raise op.error(message, fix=self._fix, kind=UnsupportedError)
        with refusing_at(op):
            self[op.name](emitter, op)


@contextmanager
def refusing_at(op: Operation) -> Generator[None]:
    """A refusal that names no place, as that of a type does not, gets the place of `op`."""
    try:
        yield
    except UnsupportedError as error:
        if error.location is not UNKNOWN:
            raise
        raise UnsupportedError(error.message, op.location, error.fix) from None
