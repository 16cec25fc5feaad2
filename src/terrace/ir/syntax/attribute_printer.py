"""Writes types and attributes."""

from collections.abc import Iterable, Mapping, Sequence

from terrace.ir import attributes as a
from terrace.ir import types as t
from terrace.ir.affine import AffineMap, IntegerSet
from terrace.ir.attributes import Attribute
from terrace.ir.syntax.affine import map_or_set_text
from terrace.ir.syntax.literals import dense_text, float_text, name_text, quote
from terrace.ir.types import DYNAMIC, Type


def _extent(size: int) -> str:
    return "?" if size == DYNAMIC else str(size)


def _strided(layout: t.StridedLayout) -> str:
    offset = f", offset: {_extent(layout.offset)}" if layout.offset else ""
    return f"strided<[{', '.join(map(_extent, layout.strides))}]{offset}>"


class AttributePrinter:
    """It collects the resources that it names and, if `use_aliases`, the maps and sets."""

    def __init__(self, use_aliases: bool = False) -> None:
        self.use_aliases = use_aliases
        self.aliases: dict[str, dict[AffineMap | IntegerSet, str]] = {"map": {}, "set": {}}
        self.blobs: dict[str, a.Blob] = {}
        self._types: dict[Type, str] = {}

    def type(self, type: Type) -> str:
        return self._types.get(type) or self._types.setdefault(type, self._spell(type))

    def types(self, types: Iterable[Type]) -> str:
        return ", ".join(map(self.type, types))

    def result_types(self, types: Sequence[Type]) -> str:
        is_bare = len(types) == 1 and not isinstance(types[0], t.FunctionType)
        return self.type(types[0]) if is_bare else f"({self.types(types)})"

    def _spell(self, type: Type) -> str:
        match type:
            case t.IntegerType():
                return f"{type.signedness}i{type.width}"
            case t.FloatType():
                return type.name
            case t.IndexType():
                return "index"
            case t.RankedTensorType():
                return self._container("tensor", map(_extent, type.shape), type, type.encoding)
            case t.MemRefType():
                sizes = map(_extent, type.shape)
                return self._container("memref", sizes, type, type.layout, type.space)
            case t.VectorType():
                sizes = (f"[{n}]" if i in type.scalable else n for i, n in enumerate(type.shape))
                return self._container("vector", sizes, type)
            case t.UnrankedTensorType():
                return self._container("tensor", "*", type)
            case t.UnrankedMemRefType():
                return self._container("memref", "*", type, type.space)
            case t.FunctionType():
                return f"({self.types(type.inputs)}) -> {self.result_types(type.results)}"
            case t.ComplexType():
                return f"complex<{self.type(type.element)}>"
            case t.TupleType():
                return f"tuple<{self.types(type.members)}>"
            case t.OpaqueType():
                return type.text
            case _:
                return "none"

    def _container(
        self,
        kind: str,
        sizes: Iterable[object],
        type: Type,
        *extras: t.StridedLayout | Attribute | None,
    ) -> str:
        parts = ["".join(f"{size}x" for size in sizes) + self.type(t.element_type(type))]
        for extra in filter(None, extras):
            parts.append(
                _strided(extra) if isinstance(extra, t.StridedLayout) else self.item(extra)
            )
        return f"{kind}<{', '.join(parts)}>"

    def item(self, attribute: Attribute) -> str:
        """As inside a list, where an `i64` needs no type."""
        if isinstance(attribute, a.IntegerAttr) and attribute.type is t.I64:
            return str(attribute.value)
        return self.attribute(attribute)

    def attribute(self, attribute: Attribute) -> str:
        text = self.untyped(attribute)
        type: Type | None = getattr(attribute, "type", None)
        if type is None or (type is t.I1 and isinstance(attribute, a.IntegerAttr)):
            return text
        return f"{text} : {self.type(type)}"

    def untyped(self, attribute: Attribute) -> str:
        """Without the colon and type that end a number or a constant."""
        match attribute:
            case a.IntegerAttr(value=value, type=type):
                return ("true" if value else "false") if type is t.I1 else str(value)
            case a.FloatAttr():
                return float_text(attribute)
            case a.AffineMapAttr(value=value) | a.IntegerSetAttr(value=value):
                return self._affine(value)
            case a.ArrayAttr(items=items):
                return f"[{', '.join(map(self.item, items))}]"
            case a.StringAttr(value=value):
                return quote(value)
            case a.OpaqueAttr(text=text):
                return text
            case a.SymbolRefAttr(path=path):
                return "::".join(f"@{name_text(name)}" for name in path)
            case a.TypeAttr(value=value):
                return self.type(value)
            case a.DictionaryAttr(items=items):
                return self.dictionary(dict(items))
            case a.DenseArrayAttr(values=values, element=element):
                items = (
                    a.FloatAttr(x, element)
                    if isinstance(element, t.FloatType)
                    else a.IntegerAttr(x, element)
                    for x in values
                )
                listed = ", ".join(map(self.untyped, items))
                return f"array<{self.type(element)}{listed and ': '}{listed}>"
            case a.DenseElements():
                return f"dense<{dense_text(attribute)}>"
            case a.ResourceElements(blob=blob):
                name = blob.name
                while self.blobs.setdefault(name, blob) is not blob:
                    name += "_"
                return f"dense_resource<{name_text(name)}>"
            case a.StridedLayoutAttr(value=value):
                return _strided(value)
            case _:
                assert isinstance(attribute, a.UnitAttr), f"{attribute!r} is not an attribute"
                return "unit"

    def dictionary(self, entries: Mapping[str, Attribute]) -> str:
        texts = (
            name_text(name)
            if isinstance(value, a.UnitAttr)
            else f"{name_text(name)} = {self.attribute(value)}"
            for name, value in sorted(entries.items())
        )
        return f"{{{', '.join(texts)}}}"

    def _affine(self, subject: AffineMap | IntegerSet) -> str:
        kind = "map" if isinstance(subject, AffineMap) else "set"
        if not self.use_aliases:
            return f"affine_{kind}<{map_or_set_text(subject)}>"
        known = self.aliases[kind]
        return known.get(subject) or known.setdefault(subject, f"#{kind}{len(known) or ''}")

    def alias_definitions(self) -> str:
        return "".join(
            f"{alias} = affine_{kind}<{map_or_set_text(subject)}>\n"
            for kind, known in self.aliases.items()
            for subject, alias in known.items()
        )


def type_text(type: Type) -> str:
    return AttributePrinter().type(type)


def attribute_text(attribute: Attribute) -> str:
    return AttributePrinter().attribute(attribute)
