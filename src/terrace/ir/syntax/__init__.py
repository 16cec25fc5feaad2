"""MLIR as text: the generic form of every op, and the custom form of those that declare one."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from terrace.errors import (
    CompilerBugError,
    Error,
    Location,
    ParseError,
    Source,
    crash_text,
)
from terrace.files import read_mapped
from terrace.ir.collector import collector_paused
from terrace.ir.core import Operation
from terrace.ir.syntax import directives
from terrace.ir.syntax.attribute_printer import attribute_text, type_text
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.syntax.resources import Bytes, cut_payloads
from terrace.ir.verifier import verify

if TYPE_CHECKING:
    from terrace.dialects.builtin import Module

__all__ = [
    "attribute_text",
    "directives",
    "op_pieces",
    "op_text",
    "parse_bytes",
    "parse_file",
    "parse_text",
    "read_file",
    "type_text",
]

_BYTECODE = b"ML\xefR"


def read_file(path: str | os.PathLike[str]) -> Bytes:
    return read_mapped(path, fix="give the path of an .mlir file")


def parse_bytes(
    data: Bytes, name: str, allow_unregistered: bool = False, first_line: int = 1
) -> "Module":
    """Read and verify UTF-8 text. Ops that are not in one module get one round them."""
    if data[:4] == _BYTECODE:
        fix = "turn it into text with: mlir-opt FILE -o FILE.mlir"
        raise ParseError(f"{name} is MLIR bytecode, and terrace reads only text", fix=fix)
    code, payloads = cut_payloads(data)
    try:
        source = Source(name, code.decode("utf-8-sig"), first_line)
    except UnicodeDecodeError as error:
        before = Source(name, error.object[: error.start].decode(), first_line)
        place = Location(before, len(before.text))
        raise ParseError(
            "this is not UTF-8 text", place, "give MLIR text, saved as UTF-8"
        ) from None
    parser = Parser(source, payloads, allow_unregistered)
    with collector_paused():
        try:
            module: Any = parser.file()
            verify(module)
        except RecursionError:
            raise parser.error("this is nested too deeply", fix="use fewer levels") from None
        except (Error, MemoryError):
            raise
        except Exception as cause:
            message = f"the parser or the verifier failed: {crash_text(cause)}"
            fix = f"this is a fault in terrace: please report it, with {name}"
            raise CompilerBugError(message, Location(source, parser.start), fix) from cause
    return module


def parse_text(text: str, name: str = "<string>", allow_unregistered: bool = False) -> "Module":
    return parse_bytes(text.encode(errors="surrogatepass"), name, allow_unregistered)


def parse_file(path: str | os.PathLike[str], allow_unregistered: bool = False) -> "Module":
    return parse_bytes(read_file(path), os.fspath(path), allow_unregistered)


def op_pieces(
    op: Operation, *, generic: bool = False, debuginfo: bool = False, aliases: bool = True
) -> Iterator[str]:
    """An op's text in pieces, so that its resources can be written without being held as text."""
    return Printer(op, generic, debuginfo, aliases).pieces()


def op_text(op: Operation, *, generic: bool = False, debuginfo: bool = False) -> str:
    """A module's text is complete, with aliases and resources; it has no final newline."""
    with collector_paused():
        return "".join(op_pieces(op, generic=generic, debuginfo=debuginfo))
