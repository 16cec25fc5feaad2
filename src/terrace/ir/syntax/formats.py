"""An op's `syntax` string, compiled into elements that both read and write its custom form.

    syntax = "{source}[{indices}]{?, {mask}?} {attrs} : {source.type}"

| Piece                | Stands for                                                              |
| -------------------- | ----------------------------------------------------------------------- |
| other text           | Itself. Its spaces are printed, and ignored when reading.               |
| `{field}`            | A field's operands, property, regions or successors.                    |
| `{field.type}`       | The types of an operand or result field.                                |
| `{attrs}`            | A dictionary of all attributes that the syntax has nowhere else.        |
| `{attributes}`       | The same after the word `attributes`, for where a region may follow.    |
| `{attrs(words)}`     | The same after other words.                                             |
| `{? ... ?}`          | An optional part: read if its start is there, written if its first      |
|                      | field is.                                                               |
| `{name(field, ...)}` | A directive: a reusable element, defined with `@directive`.             |
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from terrace.ir.core import AnyValue, Block, Operation, Region, Trait
from terrace.ir.fields import Field, Op, OperandField, RegionField, ResultField, SuccessorField
from terrace.ir.syntax.names import suggestion
from terrace.ir.syntax.scanner import TOKEN

if TYPE_CHECKING:
    from terrace.ir.syntax.draft import Draft
    from terrace.ir.syntax.parser import Parser
    from terrace.ir.syntax.printer import Printer

_PIECE = re.compile(r"(\s*)(?:(\{\?|\?\})|\{([\w.]+)(?:\((.*?)\))?\}|([^{?]*[^{?\s]))")


class Element:
    """A piece of an op's custom form. `fields` are those that it reads and writes."""

    names_arguments: ClassVar[bool] = False
    """It names the entry arguments of the region that follows."""
    hides: ClassVar[tuple[str, ...]] = ()
    """Attributes that it accounts for, and that `{attrs}` therefore leaves out."""
    space = ""

    def __init__(self, *fields: Any) -> None:
        self.fields = fields

    def parse(self, p: "Parser", draft: "Draft") -> None:
        raise NotImplementedError

    def text(self, p: "Printer", op: Any) -> str:
        raise NotImplementedError

    def starts(self, p: "Parser") -> bool:
        """Whether the next token begins this. Needed only first in an optional part."""
        raise NotImplementedError

    def is_present(self, op: Any) -> bool:
        """Whether an optional part that this decides on is written."""
        field = self.fields[0]
        if isinstance(field, OperandField | ResultField):
            return bool(field.values(op))
        return field.name in op.properties

    def fits(self, op: Any) -> bool:
        """Whether this can spell its part of `op`; if not, the op is written in generic form."""
        return True


ElementT = TypeVar("ElementT", bound=type[Element])
_DIRECTIVES: dict[str, type[Element]] = {}


def directive(name: str) -> Callable[[ElementT], ElementT]:
    """Let any syntax use an element class as `{name(...)}`.

    The class is called with the named fields; an argument that is no field's name stays a string.
    """

    def register(kind: ElementT) -> ElementT:
        _DIRECTIVES[name] = kind
        return kind

    return register


def values_of(field: Any, op: Operation) -> Sequence[AnyValue]:
    return field.values(op)


class _Literal(Element):
    def __init__(self, written: str) -> None:
        super().__init__()
        self.written, self.tokens = written, [token for token in TOKEN.findall(written) if token]

    def parse(self, p: "Parser", draft: "Draft") -> None:
        for token in self.tokens:
            if p.token != token:
                raise p.expected(f"'{token}' in {draft.kind.name}", f"write {outline(draft.kind)}")
            p.advance()

    def text(self, p: "Printer", op: Op) -> str:
        return self.written

    def starts(self, p: "Parser") -> bool:
        return p.token == self.tokens[0] and (len(self.tokens) == 1 or p.peek() == self.tokens[1])


class _OnField(Element):
    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.field = field


class _OnValues(_OnField):
    def __init__(self, field: Field, siblings: Sequence[Field]) -> None:
        super().__init__(field)
        is_fixed = all(each.arity == "one" for each in siblings[: field.position + 1])
        self.index = field.position if is_fixed else None
        """Its place among the op's operands or results, if that is always the same."""
        self.is_operand = isinstance(field, OperandField)


class _Operands(_OnValues):
    def parse(self, p: "Parser", draft: "Draft") -> None:
        field = self.field
        if field.arity == "many":
            draft.operands[field.name] = p.operands()
        elif field.arity == "one" or p.token[:1] == "%":
            draft.operands[field.name] = [p.operand()]

    def text(self, p: "Printer", op: Op) -> str:
        if self.index is not None:
            return p.names[op.slots[self.index].value]
        return p.values(values_of(self.field, op))

    def starts(self, p: "Parser") -> bool:
        return p.token[:1] == "%"


class _Types(_OnValues):
    def parse(self, p: "Parser", draft: "Draft") -> None:
        field, at = self.field, p.start
        if field.arity == "one":
            types = [type := p.type()]
            given = draft.operands.get(field.name)
            if given and given[0].type is type and isinstance(type, field.constraint):
                return
        elif self.is_operand and not draft.operands.get(field.name):
            types = []
        elif field.arity == "optional":
            types = [p.type()]
        else:
            types = p.separated(p.type) if p.at_type else []
        draft.set_types(field, types, at)

    def text(self, p: "Printer", op: Op) -> str:
        if (index := self.index) is not None:
            return p.type((op.slots[index].value if self.is_operand else op.values[index]).type)
        return p.types_of(values_of(self.field, op))

    def starts(self, p: "Parser") -> bool:
        return p.at_type


class _Property(_OnField):
    def __init__(self, field: Field) -> None:
        super().__init__(field)
        assert field.codec
        self.codec = field.codec

    def parse(self, p: "Parser", draft: "Draft") -> None:
        name, codec, at = self.field.name, self.codec, p.start
        if codec.keywords:
            if (word := p.name(codec.expected)) not in codec.keywords:
                message = f"needs {codec.expected} as its {name}, not '{word}'"
                raise draft.error(message, suggestion(word, codec.keywords), at)
            draft.properties[name] = word
        elif codec.form == "flag":
            if p.accept(name):
                draft.properties[name] = True
        elif codec.form == "integer":
            draft.properties[name] = p.integer(codec.bits)
        elif codec.form == "integers":
            draft.properties[name] = tuple(p.listed("[", lambda: p.integer(codec.bits)))
        else:
            draft.set_property(self.field, p.attribute(), at)

    def text(self, p: "Printer", op: Op) -> str:
        codec, value = self.codec, op.properties.get(self.field.name, self.field.default)
        if codec.keywords or codec.form == "integer":
            return str(value)
        if codec.form == "flag":
            return self.field.name if value else ""
        if codec.form == "integers":
            return f"[{', '.join(map(str, value))}]"
        return p.attribute(codec.encode(value))

    def starts(self, p: "Parser") -> bool:
        if self.codec.form == "flag":
            return p.token == self.field.name
        return p.token in self.codec.keywords if self.codec.keywords else p.at_string


def parse_region(p: "Parser", draft: "Draft") -> Region:
    """Read a region, with the arguments that the op has named and its implicit terminator."""
    kind = draft.kind
    region, draft.arguments = p.region(kind, draft.arguments), None
    if not region.blocks and (kind.implicit_terminator or Trait.NO_TERMINATOR in kind.traits):
        region.append(Block())
    if kind.implicit_terminator:
        last = region.blocks[-1].last
        if last is None or Trait.TERMINATOR not in last.traits:
            added = region.blocks[-1].insert(kind.implicit_terminator())
            added.location = draft.location
    return region


def region_text(p: "Printer", op: Op, region: Region, with_arguments: bool = True) -> str:
    last = region.blocks[-1].last if region.blocks and type(op).implicit_terminator else None
    inside = (block.first for each in last.regions for block in each.blocks) if last else ()
    is_implied = last and not (last.slots or last.attributes or any(inside))
    return p.region(region, with_arguments=with_arguments, left_out=last if is_implied else None)


class _Regions(_OnField):
    with_arguments = True

    def parse(self, p: "Parser", draft: "Draft") -> None:
        draft.regions[self.field.name] = [parse_region(p, draft)]

    def text(self, p: "Printer", op: Op) -> str:
        return region_text(p, op, op.regions[self.field.position], self.with_arguments)

    def starts(self, p: "Parser") -> bool:
        return p.token == "{"

    def is_present(self, op: Op) -> bool:
        return bool(op.regions[self.field.position].blocks)


class _Successor(_OnField):
    def parse(self, p: "Parser", draft: "Draft") -> None:
        draft.successors[self.field.name] = [p.successor()]

    def text(self, p: "Printer", op: Op) -> str:
        return p.label(op.successors[self.field.position])


class _Attributes(Element):
    def __init__(self, keyword: str) -> None:
        super().__init__()
        self.keyword, self.opener = keyword, keyword.partition(" ")[0] or "{"
        self.unplaced: list[Field] = []
        self.hidden: list[str] = []

    def parse(self, p: "Parser", draft: "Draft") -> None:
        if p.token == self.opener:
            for word in self.keyword.split():
                p.expect(word)
            at = p.start
            draft.add_attributes(p.dictionary(), at)

    def text(self, p: "Printer", op: Op) -> str:
        entries = op.attributes
        if entries and self.hidden:
            entries = {name: value for name, value in entries.items() if name not in self.hidden}
        if op.properties and self.unplaced:
            entries, inferred = dict(entries), op.inferred_properties()
            for field in self.unplaced:
                value = op.properties.get(field.name)
                if field.codec and value is not None and value != inferred.get(field.name):
                    entries[field.name] = field.codec.encode(value)
        if not entries:
            return ""
        return f"{self.keyword} {p.dictionary(entries)}" if self.keyword else p.dictionary(entries)


class _Optional(Element):
    def __init__(self, elements: list[Element]) -> None:
        super().__init__()
        self.elements, self.anchor = elements, next(each for each in elements if each.fields)

    def parse(self, p: "Parser", draft: "Draft") -> None:
        if self.elements[0].starts(p):
            for element in self.elements:
                element.parse(p, draft)

    def text(self, p: "Printer", op: Op) -> str:
        if not self.anchor.is_present(op):
            return ""
        return "".join([each.space + text for each in self.elements if (text := each.text(p, op))])


class Format:
    """The compiled `syntax` of an op class."""

    def __init__(self, kind: type[Op]) -> None:
        syntax = kind.syntax or ""
        self._kind, self._leaves = kind, list[Element]()
        self.elements = self._compile(_PIECE.finditer(syntax))
        if self.elements and not syntax.startswith(("(", "[")):
            self.elements[0].space = " "
        placed = {f.name for each in self._leaves for f in each.fields if isinstance(f, Field)}
        unplaced = [field for field in kind.schema.properties if field.name not in placed]
        has_dictionary = has_arguments = False
        for leaf in self._leaves:
            has_arguments |= leaf.names_arguments
            if isinstance(leaf, _Attributes):
                leaf.unplaced, has_dictionary = unplaced, True
                leaf.hidden = [name for each in self._leaves for name in each.hides]
            elif isinstance(leaf, _Regions):
                leaf.with_arguments, has_arguments = not has_arguments, False
        if not has_dictionary and "{no_attrs()}" not in syntax:
            raise ValueError(f"the syntax of {kind.name} needs {{attrs}} or {{attributes}}")
        self._choosy = [leaf for leaf in self._leaves if type(leaf).fits is not Element.fits]

    def fits(self, op: Op) -> bool:
        return not self._choosy or all(element.fits(op) for element in self._choosy)

    def _compile(self, pieces: Iterator[re.Match[str]]) -> list[Element]:
        elements: list[Element] = []
        for piece in pieces:
            space, bracket, name, arguments, literal = piece.groups()
            if bracket == "?}":
                break
            if bracket:
                element = _Optional(self._compile(pieces))
            else:
                element = _Literal(literal) if literal else self._element(name, arguments)
                self._leaves.append(element)
            element.space = space
            elements.append(element)
        return elements

    def _element(self, name: str, arguments: str | None) -> Element:
        fields = self._kind.schema.fields
        if arguments is not None and name in _DIRECTIVES:
            given = arguments.replace(",", " ").split()
            return _DIRECTIVES[name](*(fields.get(each, each) for each in given))
        if name in ("attrs", "attributes"):
            return _Attributes(arguments or "" if name == "attrs" else name)
        if (field := fields.get(name.removesuffix(".type"))) is None:
            raise ValueError(f"the syntax of {self._kind.name} has the unknown name '{name}'")
        schema = self._kind.schema
        if isinstance(field, OperandField | ResultField):
            siblings = schema.operands if isinstance(field, OperandField) else schema.results
            return (_Types if name.endswith(".type") else _Operands)(field, siblings)
        if isinstance(field, RegionField):
            return _Regions(field)
        return _Successor(field) if isinstance(field, SuccessorField) else _Property(field)


format_of = cache(Format)


def outline(kind: type[Op]) -> str:
    """An op's name and syntax, for people."""
    syntax = kind.syntax or ""
    return kind.name + ("" if syntax.startswith(("(", "[")) else " ") + syntax
