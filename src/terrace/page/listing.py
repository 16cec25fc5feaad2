"""Text for reading: without weights, and with the source line that each of its lines came from."""

import bisect
import re
from typing import NamedTuple

from terrace.dialects import func
from terrace.errors import Location
from terrace.ir import Operation, Trait
from terrace.ir.attributes import Attribute, DenseElements
from terrace.ir.syntax.printer import Printer

_MOST_ELEMENTS = 16
_LONGEST_LINE = 4000
_LONG_CONSTANT = re.compile(r"dense<[^<>]{200,}+>")


class Listing(NamedTuple):
    text: str
    origins: list[int]
    """A source line for each line of the text, or 0."""


class SourceLines:
    """The lines of the file that a module was parsed from."""

    def __init__(self, module: Operation) -> None:
        sources = list(dict.fromkeys(s for op in module.walk() if (s := op.location.source)))
        self.name = sources[0].name if sources else "<module>"
        self._ends = {
            source: [found.start() for found in re.finditer("\n", source.text)]
            for source in sources
            if source.name == self.name
        }
        """A saved program has a source for each op, which is only a part of its line."""

    def number(self, location: Location) -> int:
        if (source := location.source) is None or source not in self._ends:
            return 0
        return source.first_line + bisect.bisect_left(self._ends[source], location.offset)

    def _lines(self) -> list[str]:
        known: dict[int, str] = {}
        for source in reversed(self._ends):
            known.update(enumerate(source.text.removesuffix("\n").split("\n"), source.first_line))
        return [known.get(number, "") for number in range(1, max(known, default=1) + 1)]

    def extents(self, module: Operation) -> dict[int, int]:
        """For each line that starts an op, the last line that starts one in its regions.

        A function or a module stands for its first line alone, or it would stand for everything.
        """
        extents: dict[int, int] = {}
        lasts: dict[Operation, int] = {}
        for op in reversed(module.walk()):
            line = self.number(op.location)
            last = max(line, lasts.get(op, 0))
            if op.parent:
                lasts[op.parent] = max(last, lasts.get(op.parent, 0))
            is_scope = isinstance(op, func.FunctionLike) or Trait.SYMBOL_TABLE in op.traits
            extents[line] = max(line if is_scope else last, extents.get(line, 0))
        return extents

    def listing(self, starts: dict[int, int]) -> Listing:
        """The source. A line that continues an op, as a block's label does, is that op's."""
        lines = self._lines()
        origins: list[int] = []
        opened: list[int] = []
        current = 0
        for number, line in enumerate(lines, 1):
            code = "" if line.lstrip().startswith("//") else line.strip()
            if number in starts:
                current = number
            if code.startswith("}") and opened:
                closed = opened.pop()
                current = current if number in starts else closed
            if code.startswith("{-#"):
                current = 0
            if code.endswith("{"):
                opened.append(current)
            origins.append(0 if not code or code.startswith("#") else current)
        elided = (_LONG_CONSTANT.sub("dense<…>", line.rstrip()) for line in lines)
        return Listing("\n".join(map(_shortened, elided)), origins)


def listing(root: Operation, source: SourceLines) -> Listing:
    printer = _Tracing(root, source)
    text = printer.op(root)
    aliases = printer.alias_definitions()
    shown = "\n".join(map(_shortened, (aliases + text).split("\n")))
    return Listing(shown, [0] * aliases.count("\n") + printer.printed[0][1])


def _shortened(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…"


class _Tracing(Printer):
    def __init__(self, root: Operation, source: SourceLines) -> None:
        super().__init__(root, generic=False, debuginfo=False, aliases=True)
        self._source = source
        self.printed: list[tuple[str, list[int]]] = []
        """The ops so far within the one that is being printed: their lines, and their origins."""

    def untyped(self, attribute: Attribute) -> str:
        if isinstance(attribute, DenseElements) and attribute.data.size > _MOST_ELEMENTS:
            return "dense_resource<__elided__>"
        return super().untyped(attribute)

    def op(self, op: Operation, with_results: bool = True) -> str:
        siblings, self.printed = self.printed, []
        text = super().op(op, with_results)
        origins = [self._source.number(op.location)] * (text.count("\n") + 1)
        offset = line = 0
        for inner, inner_origins in self.printed:
            # An op that shares its parent's line, as in `vector.mask`, is not found.
            if (found := text.find(inner, offset)) >= 0:
                line += text.count("\n", offset, found) + 1
                origins[line : line + len(inner_origins)] = inner_origins
                offset, line = found + len(inner), line + len(inner_origins) - 1
        self.printed = siblings
        siblings.append((f"\n{self.indent}{text}", origins))
        return text
