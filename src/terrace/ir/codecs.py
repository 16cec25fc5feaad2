"""How a declared attribute, held as a plain Python value, is written as an MLIR attribute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from terrace.ir import attributes as a
from terrace.ir.types import I1, I32, I64, Type, VectorType

P = TypeVar("P")
A = TypeVar("A", bound=a.Attribute)


@dataclass(frozen=True)
class Codec(Generic[P]):
    """`decode` gives None for an attribute of the wrong kind, which `expected` then describes."""

    expected: str
    encode: Callable[[P], a.Attribute]
    decode: Callable[[a.Attribute], P | None]
    keywords: tuple[str, ...] = ()
    """The spellings of an enumeration."""


def attribute(kind: type[A], expected: str) -> Codec[A]:
    return Codec(expected, lambda x: x, lambda x: x if isinstance(x, kind) else None)


def _wrapped(kind: Any, expected: str) -> Codec[Any]:
    def decode(x: Any) -> Any:
        return x.value if type(x) is kind else None

    return Codec(expected, kind, decode)


def integer(type: Type) -> Codec[int]:
    return Codec(
        "an integer",
        lambda x: a.IntegerAttr(x, type),
        lambda x: x.value if isinstance(x, a.IntegerAttr) and x.type is type else None,
    )


def dense_array(element: Type) -> Codec[tuple[int, ...]]:
    return Codec(
        "a dense array of integers",
        lambda x: a.DenseArrayAttr(x, element),
        lambda x: x.values if isinstance(x, a.DenseArrayAttr) and x.element is element else None,
    )


def array_of(item: Codec[P]) -> Codec[tuple[P, ...]]:
    def decode(x: a.Attribute) -> tuple[P, ...] | None:
        if not isinstance(x, a.ArrayAttr):
            return None
        items = tuple(value for each in x.items if (value := item.decode(each)) is not None)
        return items if len(items) == len(x.items) else None

    return Codec(
        f"a list, each item {item.expected}",
        lambda x: a.ArrayAttr(tuple(map(item.encode, x))),
        decode,
    )


def enumeration(keywords: Sequence[str], encode: Callable[[str], a.Attribute]) -> Codec[str]:
    spelled = {encode(keyword): keyword for keyword in keywords}
    return Codec(f"one of {', '.join(keywords)}", encode, spelled.get, tuple(keywords))


def numbered(keywords: str, type: Type = I64) -> Codec[str]:
    """An enumeration that is stored as the keyword's position."""
    words = keywords.split()
    return enumeration(words, lambda word: a.IntegerAttr(words.index(word), type))


def spelled(template: str, keywords: str) -> Codec[str]:
    """An enumeration that is stored as a dialect's attribute, such as `#vector.kind<{}>`."""
    return enumeration(keywords.split(), lambda word: a.OpaqueAttr(template.format(word)))


ANY = attribute(a.Attribute, "an attribute")
DICTIONARY = attribute(a.DictionaryAttr, "a dictionary")
STRING = _wrapped(a.StringAttr, "a string")
TYPE = _wrapped(a.TypeAttr, "a type")
MAP = _wrapped(a.AffineMapAttr, "an affine map")
INT32, INT64 = integer(I32), integer(I64)
INT32S, INT64S = dense_array(I32), dense_array(I64)
FLAG = Codec("a unit attribute", lambda _: a.UNIT, lambda x: True if x == a.UNIT else None)
BOOL = Codec[bool](
    "true or false",
    lambda x: a.IntegerAttr(int(x), I1),
    lambda x: bool(x.value) if isinstance(x, a.IntegerAttr) and x.type is I1 else None,
)
SYMBOL = Codec[str](
    "a symbol",
    lambda x: a.SymbolRefAttr((x,)),
    lambda x: x.path[0] if isinstance(x, a.SymbolRefAttr) and len(x.path) == 1 else None,
)
SYMBOL_PATH = Codec[tuple[str, ...]](
    "a symbol", a.SymbolRefAttr, lambda x: x.path if isinstance(x, a.SymbolRefAttr) else None
)
INT_VECTOR = Codec[tuple[int, ...]](
    "a dense list of 64-bit integers",
    lambda x: a.DenseElements(VectorType((len(x),), I64), np.array(x, np.int64)),
    lambda x: (
        tuple(map(int, x.array().flat))
        if isinstance(x, a.DenseElements) and x.type.element is I64
        else None
    ),
)
