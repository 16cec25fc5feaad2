"""Source locations, and the errors and remarks that point at them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pathlib import Path

_WIDEST_QUOTE = 120


@dataclass(frozen=True, eq=False)
class Source:
    """The text that some IR was parsed from. A part of a larger file says where it starts."""

    name: str
    text: str = field(repr=False)
    first_line: int = 1
    first_column: int = 1


class Location(NamedTuple):
    """A place in a source. Lines are counted only when somebody asks."""

    source: Source | None = None
    offset: int = 0
    written: str | None = None
    """What stood inside the op's own `loc(...)`, if it had one."""

    @property
    def line(self) -> int:
        if self.source is None:
            return 0
        return self.source.first_line + self.source.text.count("\n", 0, self.offset)

    @property
    def column(self) -> int:
        if self.source is None:
            return 0
        newline = self.source.text.rfind("\n", 0, self.offset)
        return self.offset + (self.source.first_column if newline < 0 else -newline)

    def quote(self) -> list[str]:
        """The source line, shortened if need be, and a caret under this place."""
        if self.source is None:
            return []
        start = self.offset - min(self.column - 1, _WIDEST_QUOTE // 2)
        line = self.source.text[start : start + _WIDEST_QUOTE].partition("\n")[0]
        shown = "".join(c if c.isprintable() else " " for c in line).rstrip()
        return [shown, " " * (self.offset - start) + "^"]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}" if self.source else "<unknown>"


UNKNOWN = Location()


def excerpts(locations: Iterable[Location]) -> dict[Location, Location]:
    """For each location one that reads the same, and whose source is only a part of its line.

    A source may have hundreds of megabytes. This counts its lines once, and lets it be freed.
    """
    found: dict[Location, Location] = {}
    counted: dict[Source, tuple[int, int]] = {}
    for location in sorted(dict.fromkeys(locations), key=lambda location: location.offset):
        if (source := location.source) is None:
            found[location] = location
            continue
        offset, line = counted.get(source, (0, source.first_line))
        line += source.text.count("\n", offset, location.offset)
        counted[source] = location.offset, line
        column = location.column
        start = location.offset - min(column - 1, _WIDEST_QUOTE // 2)
        text = source.text[start : start + _WIDEST_QUOTE].partition("\n")[0]
        part = Source(source.name, text, line, column - (location.offset - start))
        found[location] = Location(part, location.offset - start, location.written)
    return found


class Note(NamedTuple):
    """A second place that helps to explain an error or a remark."""

    location: Location
    message: str


def _render(severity: str, location: Location, message: str) -> list[str]:
    place = f"{location}: " if location.source else ""
    return [f"{place}{severity}: {message}", *(f"  {line}" for line in location.quote())]


class Error(Exception):
    """Something that a user can get wrong: its cause, its place where it has one, and a fix."""

    def __init__(
        self,
        message: str,
        location: Location = UNKNOWN,
        fix: str | None = None,
        notes: Sequence[Note] = (),
    ) -> None:
        super().__init__(message, location, fix, tuple(notes))
        self.message, self.location, self.fix, self.notes = message, location, fix, tuple(notes)

    def __str__(self) -> str:
        lines = _render("error", self.location, self.message)
        for note in self.notes:
            lines += _render("note", note.location, note.message)
        return "\n".join([*lines, f"fix: {self.fix}"] if self.fix else lines)


class ParseError(Error):
    """Text that is not MLIR."""


class InvalidIRError(Error):
    """IR that breaks a rule of one of its ops."""


class UnsupportedError(Error):
    """Valid IR that terrace cannot compile or run."""


class InputError(Error):
    """A file, an option or an argument that does not fit."""


class ExecutionError(Error):
    """A fault while a program ran, such as a failed assertion or an index out of range."""


class CompilerBugError(Error):
    """A broken invariant inside terrace. It is never the user's fault."""

    reproducer: "Path | None" = None
    """A file on which `terrace-opt FILE --run-reproducer` runs the pass that is to blame."""


def crash_text(cause: Exception) -> str:
    """An exception that nobody expected, in words. If it only wraps a Ctrl-C, that is raised."""
    if isinstance(cause.__cause__, KeyboardInterrupt):  # As in Python 3.11's __set_name__.
        raise cause.__cause__ from None
    return f"{type(cause).__name__}: {cause}"


@dataclass(frozen=True)
class Remark:
    """A decision that a pass took, and why. `data` holds the same facts as JSON values."""

    kind: str
    location: Location
    message: str
    notes: tuple[Note, ...] = ()
    fix: str | None = None
    data: Mapping[str, Any] = field(default_factory=dict[str, Any])
