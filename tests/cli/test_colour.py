import io
import re

import pytest

from terrace.cli import colour
from terrace.errors import Error, Location, Source

ERROR = Error("[bold]no[/bold] " + "long " * 40, Location(Source("a.mlir", "%x = y"), 5), "mend it")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def show(stream):
        colour.show(ERROR, stream)
        return stream.getvalue()

    return show


def test_a_terminal_gets_the_same_words_in_colour(shown):
    text = shown(Terminal())
    assert "\x1b[1;31ma.mlir:1:6: error:" in text
    assert re.sub(r"\x1b\[[\d;]*m", "", text) == f"{ERROR}\n"


def test_a_pipe_gets_none(shown):
    assert shown(io.StringIO()) == f"{ERROR}\n"


def test_no_color_turns_it_off(shown, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(Terminal()) == f"{ERROR}\n"
