"""An op that is being read: its parts so far, and how they become an op."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from terrace.errors import Location, ParseError
from terrace.ir import attributes as a
from terrace.ir.core import AnyValue, Block, Region
from terrace.ir.fields import REQUIRED, Field, Op, ResultField
from terrace.ir.types import Type
from terrace.ir.verifier import describe

if TYPE_CHECKING:
    from terrace.ir.syntax.parser import Parser

SEGMENTS = "operandSegmentSizes"


class Argument(NamedTuple):
    """A block argument that is named before its block is read."""

    name: str
    at: int
    type: Type | AnyValue
    """Its type, or a value whose type it will share."""


class Draft:
    """The parts of an op that have been read so far, by the names of their fields."""

    def __init__(self, parser: "Parser", kind: type[Op], at: int) -> None:
        self.parser, self.kind, self.at = parser, kind, at
        self.operands: dict[str, list[AnyValue]] = {}
        self.results: dict[str, Sequence[Type]] = {}
        self.properties: dict[str, Any] = {}
        self.attributes: dict[str, a.Attribute] = {}
        self.regions: dict[str, list[Region]] = {}
        self.successors: dict[str, list[Block]] = {}
        self.arguments: list[Argument] | None = None
        """For the entry block of the next region, if the op's header names them."""

    @property
    def location(self) -> Location:
        return Location(self.parser.source, self.at)

    def error(self, message: str, fix: str | None = None, at: int | None = None) -> ParseError:
        place = self.at if at is None else at
        return self.parser.error(f"'{self.kind.name}' op {message}", place, fix)

    def type_of(self, operand: str) -> Any:
        """The type of a single operand, which fits its field if the syntax has spelled it."""
        return self.operands[operand][0].type

    def set_types(self, field: Field, types: Sequence[Type], at: int) -> None:
        """Give a result field its types, or check those written for an operand field."""
        for type in types:
            if not isinstance(type, field.constraint):
                message = f"needs {describe(field.constraint)} as its {field.name}, not {type}"
                raise self.error(message, at=at)
        if isinstance(field, ResultField):
            self.results[field.name] = types
        else:
            self.parser.check_types(self.operands.get(field.name, ()), types, at)

    def set_property(self, field: Field, attribute: a.Attribute, at: int) -> None:
        assert field.codec
        if (value := field.codec.decode(attribute)) is None:
            message = f"needs {field.codec.expected} as its {field.name}, not {attribute!s:.80}"
            raise self.error(message, at=at)
        self.properties[field.name] = value

    def add_attributes(self, entries: dict[str, a.Attribute], at: int) -> None:
        """Take a dictionary, of which some entries may be the op's properties."""
        for field in self.kind.schema.properties:
            if field.name in entries:
                self.set_property(field, entries.pop(field.name), at)
        self.attributes |= entries

    def complete_properties(self) -> dict[str, Any]:
        properties = self.properties
        for field in self.kind.schema.properties:
            if field.name in properties:
                if properties[field.name] == field.default:
                    del properties[field.name]
            elif field.default is REQUIRED:
                assert field.codec
                fix = f"add {field.name} = ..., which is {field.codec.expected}"
                raise self.error(f"needs the attribute '{field.name}'", fix)
        return properties

    def build(self) -> Op:
        schema = self.kind.schema
        operands: list[AnyValue] = []
        segments: list[int] = []
        for field in schema.operands:
            operands += (values := self.operands.get(field.name, ()))
            segments.append(len(values))
        types: list[Type] = []
        for field in schema.results:
            if field.name in self.results or not field.rule:
                types += self.results.get(field.name, ())
            elif source := field.rule.source:
                for value in self.operands.get(source, ()):
                    types.append(field.rule.derive(value.type))
            else:
                types.append(field.rule.derive(None))
        regions: list[Region] = []
        for field in schema.regions:
            regions += self.regions.get(field.name) or [Region()] * (field.arity == "one")
        successors: list[Block] = []
        for field in schema.successors:
            successors += self.successors.get(field.name, ())
        op = self.kind.__new__(self.kind)
        op.assemble(operands, segments, types, self.complete_properties(), regions, successors)
        if self.attributes:
            op.attributes = self.attributes
            op.attributes.pop(SEGMENTS, None)
        return op
