"""A compiled program."""

from collections.abc import Callable
from typing import Any

from terrace.signature import Array, Signature


class Program:
    """What `terrace.compile` returns. Call it with arrays, from any thread.

    A tensor argument is never modified unless it was donated, and a memref argument is modified
    in place. A result belongs to the caller: no later call changes it.
    """

    def __init__(
        self, signature: Signature, target: str, run: Callable[[list[Array]], list[Array]]
    ) -> None:
        self.signature, self.target, self._run = signature, target, run

    def __call__(self, *arguments: Any) -> Any:
        """One result, or a tuple of them. Each is a NumPy array; a scalar has rank 0."""
        arrays, copies = self.signature.bind(arguments)
        try:
            results = self._run(arrays)
        finally:
            for copy in copies:
                copy.write_back()
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<terrace.Program {self.signature} for {self.target}>"
