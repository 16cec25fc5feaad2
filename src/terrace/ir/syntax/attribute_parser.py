"""Reads types and attributes. Those of dialects are kept as their text."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from terrace import limits
from terrace.errors import Source
from terrace.ir import attributes as a
from terrace.ir import types as t
from terrace.ir.affine import AffineMap
from terrace.ir.attributes import Attribute
from terrace.ir.syntax import literals
from terrace.ir.syntax.affine import parse_map_or_set
from terrace.ir.syntax.attribute_printer import attribute_text, type_text
from terrace.ir.syntax.names import UPSTREAM_DIALECTS, suggestion
from terrace.ir.syntax.scanner import COMMENT, STRING, Scanner
from terrace.ir.types import DYNAMIC, Type

T = TypeVar("T")

_RARE_FLOATS = {"tf32": 19, "f80": 80, "f128": 128, "f4E2M1FN": 4, "f6E2M3FN": 6, "f6E3M2FN": 6}
_BYTE_FLOATS = "E5M2 E4M3 E4M3FN E5M2FNUZ E4M3FNUZ E4M3B11FNUZ E3M4 E8M0FNU"
_SCALARS: dict[str, Type] = {
    "index": t.INDEX,
    "none": t.NoneType(),
    **{f"i{width}": t.IntegerType(width) for width in (1, 8, 16, 32, 64)},
    **{known.name: known for known in literals.NATIVE_FLOATS},
    **{name: t.FloatType(name, width) for name, width in _RARE_FLOATS.items()},
    **{f"f8{name}": t.FloatType(f"f8{name}", 8) for name in _BYTE_FLOATS.split()},
}
_CONTAINERS = "tensor", "memref", "vector", "complex", "tuple"
_INTEGER_TYPE = re.compile(r"([su]?)i(\d{1,7})")
_PLAIN_CONTAINER = re.compile(r'\w+<[^<>"/]*+(?:<[^<>"/]*+>[^<>"/]*+)?>')
_PLAIN_DICTIONARY = re.compile(r"\{[^{}/]{,1000}+\}")
_PLAIN_MAP = re.compile(r"affine_map<[^<>/]*->[^<>/]*>")
_DIMENSION = re.compile(r"\s*(?:(\d{1,19})|(\?)|\[\s*(\d{1,19})\s*\])\s*x", re.ASCII)
_ALIAS_OR_STRING = re.compile(rf"{STRING}|[#!][\w$-]++(?![.<])")
_SPACING = re.compile(rf"({STRING})|(?<=<)\s++(?!=)|(?<!-)\s+(?=>$)|((?:\s|{COMMENT})+)")
_LONGEST_LOCATION = 10_000
"""Aliases that each use the last one twice would otherwise grow without bound."""
_SHORT_TEXT = 1 << 16
"""Any text may grow through its aliases as much as one of this length."""
_NUMBERS = t.IntegerType | t.IndexType | t.FloatType


class AttributeParser(Scanner):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.aliases: dict[str, Any] = {}
        """Attributes by `#name` and types by `!name`."""
        self.blobs: dict[str, a.Blob] = {}
        self.resource_uses: list[tuple[a.ResourceElements, int]] = []
        self._seen: dict[str, Any] = {}
        self._depth = self._deepest = self._growth = 0
        self._extents: dict[str, tuple[int, int]] = {}
        """Each alias's depth and length, with the aliases inside it spelled out."""
        self._is_defining = False

    def define_alias(self, name: str) -> None:
        start, growth = self.start, self._growth
        self._deepest, self._is_defining = 0, True
        self.aliases[name] = self.attribute() if name[0] == "#" else self.type()
        self._extents[name] = self._deepest, self.start - start + self._growth - growth
        self._is_defining = False

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > limits.ATTRIBUTE_DEPTH:
            fix = f"use at most {limits.ATTRIBUTE_DEPTH} levels of types and attributes"
            raise self.error("this is nested too deeply", fix=fix)

    def _nested(self, parse: Callable[[], T]) -> T:
        self._depth += 1
        self._reach(self._depth)
        made = parse()
        self._depth -= 1
        return made

    def _meaning(self, alias: str) -> Any:
        """Forty aliases that each use the last one twice would take a terabyte to hash or print."""
        depth, length = self._extents[alias]
        self._reach(self._depth + depth)
        self._growth += length
        if self._growth > limits.ALIAS_GROWTH * max(len(self.text), _SHORT_TEXT):
            message = f"aliases make this text over {limits.ALIAS_GROWTH} times as long"
            raise self.error(message, fix=f"use {alias} less often, or make it shorter")
        return self.aliases[alias]

    @property
    def at_type(self) -> bool:
        token = self.token
        return (
            token in _SCALARS
            or token in _CONTAINERS
            or token[:1] in ("!", "(")
            or bool(_INTEGER_TYPE.fullmatch(token))
        )

    def type(self) -> Type:
        token = self.token
        if scalar := _SCALARS.get(token):
            self.advance()
            return scalar
        if token in _CONTAINERS:
            return self._once(_PLAIN_CONTAINER, self._container)
        if token == "(":
            return self._nested(self.function_type)
        if token[:1] == "!" and len(token) > 1:
            return self._alias() if self._at_alias else t.OpaqueType(self._dialect_text())
        if integer := _INTEGER_TYPE.fullmatch(token):
            self.advance()
            signedness: Any = integer[1]
            return t.IntegerType(int(integer[2]), signedness)
        raise self.expected("a type", suggestion(token, [*_SCALARS, *_CONTAINERS]))

    def _once(self, plain: re.Pattern[str], parse: Callable[[], T]) -> T:
        """Programs repeat a few types, maps and dictionaries, so each spelling is parsed once."""
        if self._is_defining or (match := plain.match(self.text, self.start)) is None:
            return self._nested(parse)
        if (known := self._seen.get(match[0])) is not None:
            self.seek(match.end())
            return known
        made = self._nested(parse)
        if self.start >= match.end() and not self.text[match.end() : self.start].strip():
            self._seen[match[0]] = made  # The pattern has matched just what was parsed.
        return made

    def function_type(self) -> t.FunctionType:
        inputs = self.listed("(", self.type)
        self.expect("->")
        return t.FunctionType(tuple(inputs), tuple(self.result_types()))

    def result_types(self) -> list[Type]:
        """One type, or any number in parentheses."""
        return self.listed("(", self.type) if self.token == "(" else [self.type()]

    def _container(self) -> Type:
        at, kind = self.start, self.advance()
        if kind == "tuple":
            return t.TupleType(tuple(self.listed("<", self.type)))
        self.expect("<")
        is_ranked = kind not in ("tensor", "memref") or not self.accept("*")
        if not is_ranked:
            if self.token[:1] != "x":
                raise self.expected("'x'")
            self.seek(self.start + 1)
        shape, scalable = self._shape(kind) if is_ranked and kind != "complex" else ((), ())
        element = self._element(kind)
        extras = self.separated(self.attribute) if self.accept(",") else []
        self.expect(">")
        if len(extras) > {"tensor": is_ranked, "memref": 1 + is_ranked}.get(kind, 0):
            raise self.error(f"this {kind} type has too many attributes after its element", at)
        if kind == "complex":
            return t.ComplexType(element)
        if kind == "vector":
            return t.VectorType(shape, element, scalable)
        if kind == "memref":
            return self._memref(shape if is_ranked else None, element, extras, at)
        if is_ranked:
            return t.RankedTensorType(shape, element, *extras)
        return t.UnrankedTensorType(element)

    def _shape(self, kind: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape, scalable = list[int](), list[int]()
        while match := _DIMENSION.match(self.text, self.start):
            size = DYNAMIC if match[2] else int(match[1] or match[3])
            if size >= 2**63:
                raise self.error(f"the size {size} does not fit in 64 bits")
            if kind == "vector" and size <= 0:
                raise self.error("a vector's sizes must be positive constants", fix="use a tensor")
            if match[3]:
                if kind != "vector":
                    raise self.error("only a vector has scalable sizes", fix="drop the brackets")
                scalable.append(len(shape))
            shape.append(size)
            self.seek(match.end())
        return tuple(shape), tuple(scalable)

    def _element(self, kind: str) -> Type:
        at, element = self.start, self.type()
        allowed = {
            "complex": t.IntegerType | t.FloatType,
            "vector": _NUMBERS | t.OpaqueType,
            "tensor": _NUMBERS | t.OpaqueType | t.ComplexType | t.VectorType,
            "memref": _NUMBERS | t.OpaqueType | t.ComplexType | t.VectorType | t.BufferType,
        }
        if not isinstance(element, allowed[kind]):
            raise self.error(f"a {kind} cannot have elements of type {element}", at)
        return element

    def _memref(
        self, shape: tuple[int, ...] | None, element: Type, extras: list[Attribute], at: int
    ) -> Type:
        layout: t.StridedLayout | Attribute | None = None
        rank = None if shape is None else len(shape)
        match extras:
            case [a.StridedLayoutAttr(value=layout), *extras]:
                layout_rank = len(layout.strides)
            case [a.AffineMapAttr(value=map) as given, *extras]:
                layout, layout_rank = None if map.is_identity else given, map.dims
            case _:
                layout_rank = rank
        if layout_rank != rank:
            raise self.error(
                f"the layout is for rank {layout_rank}, which is not this memref's rank",
                at,
                "give one stride, or one dimension of the map, for each size",
            )
        spaces = a.IntegerAttr | a.StringAttr | a.DictionaryAttr | a.OpaqueAttr
        if len(extras) > 1 or not all(isinstance(space, spaces) for space in extras):
            raise self.error("expected a layout, then a memory space, after the element type", at)
        space = extras[0] if extras else None
        if isinstance(space, a.IntegerAttr) and not space.value:
            space = None
        if shape is None:
            return t.UnrankedMemRefType(element, space)
        return t.MemRefType(shape, element, layout, space)

    @property
    def _at_alias(self) -> bool:
        return "." not in self.token and not self.text.startswith("<", self.end)

    def _alias(self) -> Any:
        if self.token not in self.aliases:
            fix = suggestion(self.token, self.aliases) or f"define {self.token} before its use"
            raise self.error(f"the alias {self.token} is not defined", fix=fix)
        meaning = self._meaning(self.token)
        self.advance()
        return meaning

    def _dialect_text(self) -> str:
        has_body, name = self.text.startswith("<", self.end), self.advance()
        if not has_body:
            return name
        if name[1:].partition(".")[0] in UPSTREAM_DIALECTS:
            return name + self.dialect_body()
        # Not even the spaces of another dialect's text are ours to judge.
        return name + self.bracketed().replace("\r\n", "\n")

    def dialect_body(self) -> str:
        """The `<...>` of an upstream dialect's type or attribute, in one spelling."""
        return self.expanded(_SPACING.sub(lambda m: m[1] or (m[2] and " ") or "", self.bracketed()))

    def expanded(self, text: str) -> str:
        """`text` with each alias spelled out."""

        def spelled(match: re.Match[str]) -> str:
            if match[0] not in self.aliases:
                return match[0]
            meaning = self._meaning(match[0])
            return type_text(meaning) if isinstance(meaning, Type) else attribute_text(meaning)

        return _ALIAS_OR_STRING.sub(spelled, text)

    def attribute(self, type: Type | None = None) -> Attribute:
        """`type` is given where the syntax has it elsewhere than after the attribute."""
        at = self.start
        try:
            return self._attribute(type)
        except literals.LiteralError as error:
            raise self.error(error.message, at, error.fix) from None

    def _attribute(self, type: Type | None) -> Attribute:
        token = self.token
        if self.at_number:
            text = self.number()
            return number(text, type or self._suffix() or (t.F64 if "." in text else t.I64))
        if token[:1] == "#" and len(token) > 1:
            if self._at_alias:
                return self._alias()
            text = self._dialect_text()
            return a.OpaqueAttr(text, type or self._suffix())
        if self.at_string:
            value = self.string()
            typed = type or self._suffix()
            return a.OpaqueAttr(literals.quote(value), typed) if typed else a.StringAttr(value)
        if token[:1] == "@":
            path = [self.symbol()]
            while self.text.startswith("::", self.start):
                self.seek(self.start + 2)
                path.append(self.symbol())
            return a.SymbolRefAttr(tuple(path))
        match token:
            case "[":
                return a.ArrayAttr(tuple(self._nested(lambda: self.listed("[", self.attribute))))
            case "{":
                return self._once(_PLAIN_DICTIONARY, self._dictionary_attribute)
            case "true" | "false" | "unit":
                return {"true": a.TRUE, "false": a.FALSE, "unit": a.UNIT}[self.advance()]
            case "affine_map" | "affine_set":
                return self._once(_PLAIN_MAP, self._affine)
            case "dense" | "dense_resource" | "sparse":
                return self._elements(type)
            case "array":
                return self._dense_array()
            case "strided":
                return self._strided()
            case "loc":
                at = self.start
                return a.OpaqueAttr(f"loc({self.spelled_location(self.location() or '', at)})")
            case "distinct":
                return a.OpaqueAttr(
                    self.expanded(self.advance() + self._group("[") + self._group("<"))
                )
            case _ if self.at_type:
                return a.TypeAttr(self.type())
            case _:
                raise self.expected("an attribute")

    def _suffix(self) -> Type | None:
        return self.type() if self.accept(":") else None

    def _dictionary_attribute(self) -> Attribute:
        return a.DictionaryAttr(tuple(sorted(self.dictionary().items())))

    def dictionary(self) -> dict[str, Attribute]:
        entries: dict[str, Attribute] = {}

        def entry() -> None:
            at, name = self.start, self.name("an attribute's name")
            if name in entries or not name:
                message = f"'{name}' is given twice" if name else "an attribute's name is empty"
                raise self.error(message, at, "give each attribute a name of its own")
            entries[name] = self.attribute() if self.accept("=") else a.UNIT

        self.listed("{", entry)
        return entries

    def _affine(self) -> Attribute:
        at, keyword = self.start, self.advance()
        self.expect("<")
        parsed = parse_map_or_set(self)
        self.expect(">")
        if isinstance(parsed, AffineMap) != (keyword == "affine_map"):
            fix = "a map has '->' before its results, and a set has ':' before its constraints"
            raise self.error(f"this is not an {keyword}", at, fix)
        return (
            a.AffineMapAttr(parsed) if isinstance(parsed, AffineMap) else a.IntegerSetAttr(parsed)
        )

    def _elements(self, type: Type | None) -> Attribute:
        at, keyword = self.start, self.advance()
        if self.token != "<":
            raise self.expected("'<'")
        if keyword == "dense_resource":
            self.advance()
            body = self.name("a resource's name")
            self.expect(">")
        else:
            body = self.bracketed()[1:-1].strip()
        if type is None:
            self.expect(":")
            type = self.type()
        if not isinstance(type, t.ShapedType) or not type.is_static:
            fix = "give it a tensor or vector type with no '?'"
            raise self.error(f"a constant cannot have the type {type}", at, fix)
        is_vast = not type.size and math.prod(filter(None, type.shape)) > limits.ELEMENTS
        if type.rank > limits.CONSTANT_RANK or is_vast:
            raise self.error("no array can have this constant's shape", at, "make it smaller")
        if keyword == "dense_resource":
            made = a.ResourceElements(type, self.blobs.setdefault(body, a.Blob(body)))
            self.resource_uses.append((made, at))
            return made
        if keyword == "sparse" or not literals.is_native(type.element):
            return a.OpaqueAttr(f"{keyword}<{body}>".replace("\r\n", "\n"), type)
        if body.startswith('"0x'):
            return literals.dense_from_hex(body[3:-1], type)
        return literals.dense_from_list(body, type)

    def _dense_array(self) -> Attribute:
        self.advance()
        self.expect("<")
        at, element = self.start, self.type()
        is_whole = element is t.I1 or (isinstance(element, t.IntegerType) and not element.width % 8)
        if not is_whole and element not in literals.NATIVE_FLOATS:
            raise self.error(f"an array cannot have elements of type {element}", at)

        def item() -> int:
            value = number(self.number() if self.at_number else self.keyword("a number"), element)
            assert isinstance(value, a.IntegerAttr | a.FloatAttr)
            return value.bits if isinstance(value, a.FloatAttr) else value.value

        values = self.separated(item) if self.accept(":") else []
        self.expect(">")
        return a.DenseArrayAttr(tuple(values), element)

    def _strided(self) -> Attribute:
        def extent() -> int:
            return DYNAMIC if self.accept("?") else self.integer()

        self.advance()
        self.expect("<")
        strides, offset = self.listed("[", extent), 0
        if self.accept(","):
            self.expect("offset")
            self.expect(":")
            offset = extent()
        self.expect(">")
        return a.StridedLayoutAttr(t.StridedLayout(tuple(strides), offset))

    def _group(self, opener: str) -> str:
        if self.token != opener:
            raise self.expected(f"'{opener}'")
        return self.bracketed()

    def location(self) -> str | None:
        """What stands inside `loc(...)`, if that comes next."""
        return self._group("(")[1:-1] if self.accept("loc") else None

    def spelled_location(self, text: str, at: int) -> str:
        """The inside of a `loc(...)`, with each alias spelled out."""

        def spelled(match: re.Match[str]) -> str:
            if (name := match[0])[0] != "#":
                return name
            if (meaning := self.aliases.get(name)) is None:
                raise self.error(
                    f"the location {name} is not defined", at, f"add {name} = loc(...)"
                )
            whole = attribute_text(meaning)
            return whole[4:-1] if whole.startswith("loc(") else whole

        text = _ALIAS_OR_STRING.sub(spelled, text)
        return text if len(text) <= _LONGEST_LOCATION else "unknown"


def number(text: str, type: Type) -> Attribute:
    if isinstance(type, t.IntegerType | t.IndexType):
        return a.IntegerAttr(literals.integer_value(text, type), type)
    if not isinstance(type, t.FloatType):
        fix = f"write dense<{text}>" if isinstance(type, t.ShapedType) else None
        raise literals.LiteralError(f"a number cannot have the type {type}", fix)
    if type in literals.NATIVE_FLOATS:
        return literals.float_value(text, type)
    literals.check_float(text, type)
    return a.OpaqueAttr(text, type)
