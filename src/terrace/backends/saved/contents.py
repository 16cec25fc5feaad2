"""All that is kept of a program, and its payload, which is read without running any of it."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from terrace.backends.saved import file
from terrace.backends.saved.blocks import Reader, Writer
from terrace.backends.saved.source import KeptSource
from terrace.backends.saved.weights import Layout, Weight
from terrace.errors import InputError
from terrace.files import replacing, require_writable
from terrace.version import VERSION

if TYPE_CHECKING:
    from terrace.backends.cpu.stored import Native

KEYWORDS: dict[str, tuple[type, ...]] = {
    "target": (str,),
    "entry": (str,),
    "donate": (list,),
    "arch": (str, type(None)),
    "strict": (bool,),
    "tf32": (bool,),
    "kernel": (str, type(None)),
}
"""The keywords of `compile` that are kept, with their types in JSON."""


class Contents(NamedTuple):
    keywords: dict[str, Any]
    externals: list[str]
    """The names of the functions that were bound."""
    source: KeptSource
    native: "Native | None"

    def pieces(self) -> list[memoryview]:
        """The payload, in pieces that copy no weights."""
        writer, source = Writer(), self.source
        native = self.native and self.native.describe(writer, source.file)
        description = {
            "release": VERSION,
            "keywords": self.keywords,
            "externals": self.externals,
            "file": source.file,
            "ir": writer.place(source.text),
            "places": writer.place(source.places),
            "weights": {
                name: {"block": writer.place(block), "layout": layout and layout._asdict()}
                for name, (block, layout) in source.weights.items()
            },
            "native": native,
        }
        return writer.pieces(description)

    def to_bytes(self) -> bytes:
        pieces = self.pieces()
        return b"".join([file.header(pieces), *pieces])

    def save(self, path: Path) -> None:
        require_writable(path)
        pieces = self.pieces()
        with replacing(path) as stream:
            stream.writelines([file.header(pieces), *pieces])


def unpack(reader: Reader, renamed: str | None) -> Contents:
    """All but the native code, which only the compiler that wrote it can read."""
    found = reader.description
    keywords = {name: _typed(found["keywords"], name, kinds) for name, kinds in KEYWORDS.items()}
    weights = {
        name: Weight(reader.block(each["block"]), each["layout"] and Layout(**each["layout"]))
        for name, each in found["weights"].items()
    }
    text, places = reader.block(found["ir"]), reader.block(found["places"])
    source = KeptSource(renamed or _typed(found, "file", (str,)), text, places, weights)
    return Contents(keywords, [*map(str, found["externals"])], source, None)


def _typed(fields: dict[str, Any], name: str, kinds: tuple[type, ...]) -> Any:
    if not isinstance(fields[name], kinds):
        raise TypeError(f"{name!r} is a {type(fields[name]).__name__}")
    return fields[name]


@contextmanager
def reading(name: str) -> Generator[None]:
    """Refuse a payload that has the right checksum, and yet is not what terrace writes."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        reason = f"its description is malformed ({type(e).__name__}: {str(e)[:100]})"
        raise file.damaged(name, reason) from None
    except MemoryError as error:
        message = f"{name} needs more memory than there is: {error}"
        raise InputError(message, fix="load it on a machine with more memory") from None
