"""How a declared attribute, held as a plain Python value, is written as an MLIR attribute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from terrace import limits
from terrace.ir import attributes as a
from terrace.ir.types import I1, I32, I64, INDEX, Type, VectorType, width_of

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
    form: Literal["attribute", "integer", "integers", "flag"] = "attribute"
    """How an op's custom syntax writes it: in full, as `1`, as `[1, 2]` or as its own name."""
    discardable: bool = False
    """Upstream keeps it among the op's other attributes, not among its properties."""
    bits: int = 64
    """How wide the integers of its form may be."""
    may_name: bool = True
    """Whether a reference to a symbol can be among what it encodes."""


def discardable(codec: Codec[P]) -> Codec[P]:
    return replace(codec, discardable=True)


def attribute(kind: type[A], expected: str) -> Codec[A]:
    return Codec(expected, lambda x: x, lambda x: x if isinstance(x, kind) else None)


def _wrapped(kind: Any, expected: str) -> Codec[Any]:
    def decode(x: Any) -> Any:
        return x.value if type(x) is kind else None

    return Codec(expected, kind, decode, may_name=False)


def _spelling(integer: Type) -> str:
    """As `str` gives it, which needs the printer, and that imports this module."""
    return "index" if integer is INDEX else f"i{width_of(integer)}"


def integer(type: Type) -> Codec[int]:
    return Codec(
        f"an integer of type {_spelling(type)}",
        lambda x: a.IntegerAttr(x, type),
        lambda x: x.value if isinstance(x, a.IntegerAttr) and x.type is type else None,
        form="integer",
        may_name=False,
        bits=width_of(type),
    )


def dense_array(element: Type) -> Codec[tuple[int, ...]]:
    return Codec(
        f"a dense array of {_spelling(element)}",
        lambda x: a.DenseArrayAttr(x, element),
        lambda x: x.values if isinstance(x, a.DenseArrayAttr) and x.element is element else None,
        form="integers",
        may_name=False,
        bits=width_of(element),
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
        may_name=item.may_name,
    )


def enumeration(keywords: Sequence[str], encode: Callable[[str], a.Attribute]) -> Codec[str]:
    spelled = {encode(keyword): keyword for keyword in keywords}
    expected = f"one of {', '.join(keywords)}"
    return Codec(expected, encode, spelled.get, tuple(keywords), may_name=False)


def numbered(keywords: str, type: Type = I64) -> Codec[str]:
    """An enumeration that is stored as the keyword's position."""
    words = keywords.split()
    return enumeration(words, lambda word: a.IntegerAttr(words.index(word), type))


def spelled(template: str, keywords: str) -> Codec[str]:
    """An enumeration that is stored as a dialect's attribute, such as `#vector.kind<{}>`."""
    return enumeration(keywords.split(), lambda word: a.OpaqueAttr(template.format(word)))


def flag_set(name: str, keywords: str) -> Codec[str]:
    """Any of some keywords, such as `#arith.fastmath<nnan,ninf>`, held joined by commas."""

    def decode(x: a.Attribute) -> str | None:
        if not isinstance(x, a.OpaqueAttr) or not x.text.startswith(f"{name}<"):
            return None
        given = x.text[len(name) + 1 : -1].replace(" ", "")
        return given if set(given.split(",")) <= set(keywords.split()) else None

    expected = f"any of {', '.join(keywords.split())}"
    return Codec(expected, lambda words: a.OpaqueAttr(f"{name}<{words}>"), decode)


ANY = attribute(a.Attribute, "an attribute")
ARRAY = attribute(a.ArrayAttr, "a list")
DENSE = attribute(a.DenseElements, "dense<...>")
DICTIONARY = attribute(a.DictionaryAttr, "a dictionary")
STRING = _wrapped(a.StringAttr, "a string")
TYPE = _wrapped(a.TypeAttr, "a type")
MAP = _wrapped(a.AffineMapAttr, "an affine map")
SET = _wrapped(a.IntegerSetAttr, "an integer set")
INT32, INT64, INDEX_INT = integer(I32), integer(I64), integer(INDEX)
INT32S, INT64S = dense_array(I32), dense_array(I64)
FLAG = Codec[bool](
    "a unit attribute", lambda _: a.UNIT, lambda x: True if x == a.UNIT else None, form="flag"
)
BOOL = Codec[bool](
    "true or false",
    lambda x: a.IntegerAttr(int(x), I1),
    lambda x: bool(x.value) if isinstance(x, a.IntegerAttr) and x.type is I1 else None,
    may_name=False,
)
SYMBOL = Codec[str](
    "a symbol",
    lambda x: a.SymbolRefAttr((x,)),
    lambda x: x.path[0] if isinstance(x, a.SymbolRefAttr) and len(x.path) == 1 else None,
)
SYMBOL_PATH = Codec[tuple[str, ...]](
    "a symbol", a.SymbolRefAttr, lambda x: x.path if isinstance(x, a.SymbolRefAttr) else None
)


def listed_integers(x: a.Attribute, element: Type) -> tuple[int, ...] | None:
    """The numbers of a `dense<...>` that stands for a short list, and so is no huge splat."""
    if not isinstance(x, a.DenseElements) or x.type.size > limits.VECTOR_ELEMENTS:
        return None
    return tuple(map(int, x.array().flat)) if x.type.element is element else None


INT_VECTOR = Codec[tuple[int, ...]](
    "a dense list of 64-bit integers",
    lambda x: a.DenseElements(VectorType((len(x),), I64), np.array(x, np.int64)),
    lambda x: listed_integers(x, I64),
)
