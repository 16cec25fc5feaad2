"""A build of a program whose host code times each launch, and the table made from it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from terrace.api import Compilation
from terrace.backends.cpu.executable import Executable
from terrace.backends.cpu.link import Layout
from terrace.dialects import func
from terrace.errors import Location, Source, excerpts
from terrace.ir.types import DYNAMIC
from terrace.profile.peaks import Peaks
from terrace.profile.work import Work
from terrace.program import Program

_OP_NAME = re.compile(r'(?:%[^=]*=\s*)?"?(?:linalg\.)?([\w.]+)')
_SHOWN_OPS = 4


class Row(NamedTuple):
    """One kernel, or all those of one group, in one call of the program."""

    name: str
    seconds: float
    calls: int
    work: Work | None
    locations: list[Location]


class Profiler:
    """Call `program` some times, each followed by `record`. Requires a lowered compilation."""

    def __init__(self, compilation: Compilation, work: Mapping[str, Work]) -> None:
        options, self._work = compilation.options, work
        self._layout = Layout(compilation.module, compilation.context, timed=True)
        image, handlers = self._layout.image(compilation.externals)
        linked = Executable(image, options.threads, handlers)
        self.program = Program(compilation.signature, "cpu", linked.run)
        self.threads = linked.threads
        self._timers = linked.globals[-1].view(np.int64).reshape(-1, 2)
        self._recorded: list[np.typing.NDArray[np.int64]] = []

    def record(self) -> None:
        self._recorded.append(self._timers.copy())
        self._timers[...] = 0

    def rows(self) -> list[Row]:
        """Slowest first. A time is the median over the calls of the sum over the launches."""
        rows: dict[str, Row] = {}
        medians = np.median(self._recorded, axis=0).tolist()
        for launch, (nanoseconds, calls) in zip(self._layout.host.launches, medians, strict=True):
            function = launch.enclosing(func.Func)
            work = self._work.get(function.sym_name) if function else None
            name = function.sym_name if function and work else launch.kernel[0]
            locations = work.locations if work else [launch.location]
            row = rows.get(name, Row(name, 0.0, 0, work, locations))
            calls = max(row.calls, int(calls)) if work else row.calls + int(calls)
            rows[name] = row._replace(seconds=row.seconds + nanoseconds / 1e9, calls=calls)
        return sorted((row for row in rows.values() if row.calls), key=lambda row: -row.seconds)


def table(rows: Sequence[Row], peaks: Peaks) -> list[str]:
    places = excerpts(place for row in rows for place in row.locations)
    total = sum(row.seconds for row in rows) or 1.0
    heads = "kernel", "ms", "share", "calls", "GFLOP/s", "GB/s", "of limit", "loops", "source:line"
    cells: list[list[str]] = [list(heads)]
    for row in rows:
        loops = ["?" if n == DYNAMIC else str(n) for n in row.work.loops] if row.work else []
        cells.append(
            [
                _printable(row.name),
                f"{row.seconds * 1e3:.3f}",
                f"{row.seconds / total:.1%}",
                str(row.calls),
                *_rates(row, peaks),
                "x".join(loops),
                _sources([places[place] for place in row.locations]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map("{:{}{}}".format, line, "<>>>>>><<", widths)).rstrip() for line in cells]


def _rates(row: Row, peaks: Peaks) -> tuple[str, str, str]:
    if row.work is None:
        return "", "", "not counted"
    if row.work.operations is None or row.work.bytes is None:
        return "", "", "dynamic sizes"
    seconds, moved = max(row.seconds, 1e-9), row.calls * row.work.bytes
    operations, bandwidth = row.calls * row.work.operations / seconds, moved / seconds
    shares = (operations / peaks.operations, "FMA"), (bandwidth / peaks.bandwidth(moved), "mem")
    share, limit = max(shares)
    return f"{operations / 1e9:.1f}", f"{bandwidth / 1e9:.1f}", f"{share:.0%} {limit}"


def _label(source: Source, offset: int) -> str:
    """The op's name in MLIR text. An op from PyTorch has a line of Python, and its file's name."""
    found = _OP_NAME.match(source.text, offset)
    if found and not source.name.endswith(".py"):
        return found[1]
    return _printable(PurePath(source.name).name)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _sources(places: Sequence[Location]) -> str:
    named = {f"{_label(p.source, p.offset)}:{p.line}": None for p in places if p.source}
    more = [f"+{len(named) - _SHOWN_OPS}"] if len(named) > _SHOWN_OPS else []
    return " ".join([*list(named)[:_SHOWN_OPS], *more])
