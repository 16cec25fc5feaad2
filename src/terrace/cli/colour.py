"""Colour for reports and errors: only on a terminal, and not under `NO_COLOR`."""

import os
from typing import TextIO

_STYLES = {
    r"(?m)^(\S.*: )?error:": "bold red",
    r"(?m)^(\S.*: )?note:": "bold cyan",
    r"(?m)^ *fix:": "bold green",
    r"(?m)^ +\^$": "bold green",
    r"(?m)^[A-Z][a-z]+:": "bold",
    r"(?m)^ +\d+ \|": "blue",
}


def show(report: object, stream: TextIO) -> None:
    """Print `report`. Its words are the same with colour and without."""
    if not stream.isatty() or os.environ.get("NO_COLOR"):
        print(report, file=stream)
        return
    from rich.console import Console
    from rich.text import Text

    text = Text(str(report))
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    Console(file=stream).print(text, soft_wrap=True)
