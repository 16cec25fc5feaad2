"""Tokens, read one at a time. A token is its own text, and the end of the input is ""."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from terrace import limits
from terrace.errors import Location, Note, ParseError, Source
from terrace.ir.syntax.literals import unquote

T = TypeVar("T")

STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
COMMENT = r"//[^\r\n]*+"
# Alternatives, commonest first, in place of optional groups, which cost `re` far more.
TOKEN = re.compile(
    rf"""\s*+( [,:=()\[\]] | %\d[\d#]*+ | %[\w$.-][\w$.#-]*+ | [A-Za-z_][\w$.]*+
        | 0x[0-9A-Fa-f]++ | \d++\.\d*+[eE][-+]?\d++ | \d++\.?\d*+ | -> | @[A-Za-z_][\w$.]*+
        | \#-\}} | [#!^]\d++ | [#!^][\w$.-]++ | @?{STRING} | \{{-\# | {COMMENT} | . | )""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_match: Callable[[str, int], Any] = TOKEN.match  # It matches anywhere, if only the empty text.
_BRACKETS = re.compile(rf"{STRING}|->|>=|<=|{COMMENT}|[][(){{}}<>\"]")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Scanner:
    """`token` is the next token, which spans `start` to `end` in the text."""

    def __init__(self, source: Source) -> None:
        self.source, self.text = source, source.text
        self.token: str = ""
        self.start: int = 0
        self.end: int = 0
        self.advance()

    def advance(self) -> str:
        """Move on, and return the token that was passed."""
        passed, match = self.token, _match(self.text, self.end)
        while (token := match[1])[:2] == "//":
            match = _match(self.text, match.end())
        self.token = token
        self.end = end = match.end()
        self.start = end - len(token)
        return passed

    def seek(self, offset: int) -> None:
        self.end = offset
        self.advance()

    def peek(self) -> str:
        """The token after the next."""
        match = _match(self.text, self.end)
        while match[1].startswith("//"):
            match = _match(self.text, match.end())
        return match[1]

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str) -> None:
        if self.token != token:
            raise self.expected(f"'{token}'")
        self.advance()

    def error(
        self, message: str, at: int | None = None, fix: str | None = None, note: Note | None = None
    ) -> ParseError:
        location = Location(self.source, self.start if at is None else at)
        return ParseError(message, location, fix, [note] if note else [])

    def expected(self, what: str, fix: str | None = None) -> ParseError:
        if not self.token:
            end = len(self.text.rstrip())
            return self.error(
                f"expected {what}, but the text ends here", end, "check that it was not cut short"
            )
        if self.token == '"':
            return self.error("this string does not end on its line", fix='close it with "')
        if not self.token[0].isascii():
            fix = 'outside comments and strings MLIR is ASCII: a symbol may be quoted, as in @"é"'
        return self.error(f"expected {what}, found {self.token[:40]!r}", fix=fix)

    @property
    def at_keyword(self) -> bool:
        return self.token[:1].isascii() and self.token[:1].isidentifier()

    @property
    def at_number(self) -> bool:
        return "0" <= self.token[:1] <= "9" or self.token == "-"

    @property
    def at_string(self) -> bool:
        return len(self.token) > 1 and self.token[0] == '"'

    def keyword(self, what: str = "a keyword") -> str:
        if not self.at_keyword:
            raise self.expected(what)
        return self.advance()

    def string(self, skip: int = 0) -> str:
        if not skip and not self.at_string:
            raise self.expected("a string")
        if (value := unquote(self.token[skip:])) is None:
            fix = r"write \\, \", \n, \t, or a backslash and two hexadecimal digits"
            raise self.error("this string holds an unknown escape", fix=fix)
        self.advance()
        return value

    def name(self, what: str) -> str:
        """A keyword or a string."""
        return self.string() if self.at_string else self.keyword(what)

    def symbol(self) -> str:
        if self.token[:1] != "@" or len(self.token) == 1:
            raise self.expected("a symbol, such as @name")
        return self.string(skip=1) if self.token[1] == '"' else self.advance()[1:]

    def number(self) -> str:
        """A number's text, with its sign."""
        sign = "-" if self.accept("-") else ""
        if not "0" <= self.token[:1] <= "9":
            raise self.expected("a number")
        if len(self.token) > limits.NUMBER_DIGITS:
            fix = f"write it with at most {limits.NUMBER_DIGITS} digits"
            raise self.error("this number is too long", fix=fix)
        return sign + self.advance()

    def integer(self, bits: int = 64) -> int:
        at, text = self.start, self.number()
        if "." in text:
            raise self.error(f"expected an integer, found {text}", at)
        value = int(text, 16 if "x" in text else 10)
        if not -(1 << bits - 1) <= value < 1 << bits - 1:
            raise self.error(f"{text[:40]} does not fit in {bits} bits", at)
        return value

    def separated(self, item: Callable[[], T]) -> list[T]:
        """One item or more, with commas between."""
        items = [item()]
        while self.token == ",":
            self.advance()
            items.append(item())
        return items

    def listed(self, opener: str, item: Callable[[], T]) -> list[T]:
        """Any number of items in brackets."""
        self.expect(opener)
        closer = _CLOSERS[opener]
        items = [] if self.token == closer else self.separated(item)
        if self.token != closer:
            raise self.expected(f"',' or '{closer}'")
        self.advance()
        return items

    def bracketed(self) -> str:
        """The text from the next token, which is a bracket, to its partner, both included."""
        start, open_ = self.start, [_CLOSERS[self.token]]
        for match in _BRACKETS.finditer(self.text, self.end):
            if (found := match[0]) in _CLOSERS:
                open_.append(_CLOSERS[found])
            elif found == '"':
                self.seek(match.start())
                raise self.expected("a string")
            elif len(found) == 1 or (found == ">=" and open_ == [">"]):
                if found[0] != open_.pop():
                    raise self.error(f"'{found}' closes no bracket", match.start())
                if not open_:
                    self.seek(match.start() + 1)
                    return self.text[start : match.start() + 1]
        raise self.error(f"this '{self.token}' is never closed")
