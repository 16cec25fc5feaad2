"""`--verify-diagnostics`: compares what was reported with a file's `expected-error` comments."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from terrace.errors import Error, InputError, Location, Remark, Source
from terrace.ir.syntax.resources import Bytes, cut_payloads

_COMMENT = re.compile(
    r"expected-(error|note|remark|warning)(-re)? *"
    r"(?:@([-+]\d{1,9}|above|below|unknown))? *\{\{(.*)\}\}"
)


class _Expected(NamedTuple):
    severity: str
    line: int
    text: str
    is_pattern: bool
    comment: Location

    def matches(self, severity: str, location: Location, message: str) -> bool:
        if (severity, location.line) != (self.severity, self.line):
            return False
        if not self.is_pattern:
            return self.text in message
        parts = re.split(r"\{\{(.*?)\}\}", self.text)
        pattern = "".join(
            f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts)
        )
        try:
            return bool(re.search(pattern, message))
        except re.error as error:
            raise InputError(f"this is no regular expression: {error}", self.comment) from None


def _expectations(source: Source) -> Iterator[_Expected]:
    lines, offset = source.text.split("\n"), 0
    for number, line in enumerate(lines):
        if match := _COMMENT.search(line):
            severity, is_pattern, where, text = match.groups("")
            target = number + (int(where) if where[1:].isdigit() else 0)
            while where in ("above", "below") and 0 <= target < len(lines):
                if not _COMMENT.search(lines[target]):
                    break
                target += 1 if where == "below" else -1
            target = 0 if where == "unknown" else source.first_line + target
            comment = Location(source, offset + match.start())
            yield _Expected(severity, target, text, bool(is_pattern), comment)
        offset += len(line) + 1


class Expectations:
    def __init__(self, data: Bytes, name: str, first_line: int) -> None:
        text = cut_payloads(data)[0].decode("utf-8-sig", "replace")
        self._expected = list(_expectations(Source(name, text, first_line)))

    def unmet(self, errors: Sequence[Error], remarks: Sequence[Remark]) -> list[Error]:
        """Errors that nobody expected, and expectations that nothing met.

        Notes and remarks may be expected, but need not be: terrace gives more than mlir-opt does.
        """
        reported = [("error", error.location, error.message) for error in errors]
        reported += (("remark", remark.location, remark.message) for remark in remarks)
        notes = (note for each in (*errors, *remarks) for note in each.notes)
        reported += (("note", note.location, note.message) for note in notes)
        problems: list[Error] = [
            Error(f"unexpected error: {error.message}", error.location, error.fix, error.notes)
            for error in errors
            if not any(
                each.matches("error", error.location, error.message) for each in self._expected
            )
        ]
        for each in self._expected:
            if not any(each.matches(*diagnostic) for diagnostic in reported):
                message = f'expected {each.severity} "{each.text}" was not produced'
                problems.append(Error(message, each.comment))
        return problems
