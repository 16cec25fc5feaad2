"""A compiled program."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from terrace.errors import InputError, UnsupportedError
from terrace.outputs import Outputs
from terrace.parameter import Array
from terrace.signature import Signature

if TYPE_CHECKING:
    from terrace.backends.saved.contents import Contents


class Origin(NamedTuple):
    """All that is needed to make a program again."""

    contents: "Contents"
    keywords: dict[str, Any]
    """Those of `load` that a pickle keeps, and a file does not."""


class Program:
    """What `terrace.compile` and `terrace.load` return. Call it with arrays, from any thread.

    A tensor argument is never modified unless it was donated, and a memref argument is modified
    in place. A result belongs to the caller: no later call changes it.
    """

    origin: Origin | None = None

    def __init__(
        self,
        signature: Signature,
        target: str,
        run: Callable[[list[Array]], list[Array]],
        run_into: Callable[[list[Array], Sequence[Array | None]], list[Array]] | None = None,
    ) -> None:
        """`run_into` is `run`, but may put each result in the array that is offered for it."""
        self.signature, self.target, self._run, self._run_into = signature, target, run, run_into

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        """One result, or a tuple of them. Each is a NumPy array; a scalar has rank 0.

        `out` is an array to put the result in, or a tuple with an array or None for each result.
        """
        outputs = None if out is None else Outputs(self.signature, out)
        arrays, copies = self.signature.bind(arguments)
        try:
            if outputs is None or self._run_into is None:
                results = self._run(arrays)
            else:
                read = [*arrays, *(copy.original for copy in copies)]
                results = self._run_into(arrays, outputs.offers(read))
        finally:
            for copy in copies:
                copy.write_back()
        if outputs is not None:
            results = outputs.fill(results)
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `terrace.load`. If that fails, what was at `path` is still there."""
        given = cast("object", path)
        if not isinstance(given, str | os.PathLike):
            message = f"Program.save takes a path, not a {type(given).__name__}"
            raise InputError(message, fix='name a file, such as "model.terrace"')
        self._known_origin().contents.save(Path(path))

    def __reduce__(self) -> tuple[Callable[..., "Program"], tuple[Any, ...]]:
        from terrace.loading import from_pickle

        contents, keywords = self._known_origin()
        return from_pickle, (contents.to_bytes(), keywords)

    def _known_origin(self) -> Origin:
        if self.origin is None:
            raise UnsupportedError(
                "this program was built by hand, and did not keep its IR",
                fix="make it with terrace.compile",
            )
        return self.origin

    def __repr__(self) -> str:
        donated = [p.index for p in self.signature.parameters if p.is_donated]
        donation = f", donate={donated}" if donated else ""
        return f"<terrace.Program {self.signature} for {self.target}{donation}>"
