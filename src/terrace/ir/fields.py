"""Declare an op once, as a class whose annotated fields are its parts.

    @dialect.op("insert", effects=Effects.PARTIAL)
    class Insert(Op):
        scalar: Operand[Type] = element_of("dest")
        dest: Operand[RankedTensorType]
        indices: Operands[IndexType]
        result: Result[RankedTensorType] = same_type_as("dest")

The constructor takes the fields in order: values for operands, Python values for properties,
types for results (unless a rule gives them), then regions and blocks. Operands are declared in
the order that the generic form lists them. A trailing underscore is not part of a name.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
    overload,
)

from terrace.ir.codecs import Codec
from terrace.ir.core import AnyValue, Block, Operation, Region, Value
from terrace.ir.types import Type, element_type

if TYPE_CHECKING:
    from terrace.ir.symbols import SymbolTable
    from terrace.ir.syntax.draft import Draft

T = TypeVar("T", bound=Type)
P = TypeVar("P")
REQUIRED: Any = object()
_VALUE = attrgetter("value")


class TypeRule(NamedTuple):
    """A field's type follows from that of the operand or result field `source`."""

    source: str
    derive: Callable[[Any], Type]


@dataclass
class Field:
    name: str = ""
    position: int = 0
    """Among the fields of its kind."""
    constraint: Any = Type
    """The class, or union of classes, in the annotation's brackets."""
    default: Any = REQUIRED
    rule: TypeRule | None = None
    codec: Codec[Any] | None = None
    arity: ClassVar[Literal["one", "optional", "many"]] = "one"


class _Gives(Generic[P]):
    """A descriptor that gives a `P` on an op, and itself on the op's class.

    A subclass's `_get` becomes its `__get__`. So it inherits these overloads, and reading a field
    still takes only one call.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__get__ = cls._get

    def _get(self, op: Operation | None, owner: Any) -> Any:
        raise NotImplementedError

    @overload
    def __get__(self, op: None, owner: Any) -> Self: ...
    @overload
    def __get__(self, op: Operation, owner: Any) -> P: ...
    def __get__(self, op: Operation | None, owner: Any) -> Any:
        return self._get(op, owner)


class OperandField(Field):
    def values(self, op: Operation) -> tuple[Value[Any], ...]:
        if not (count := op.segments[position := self.position]):
            return ()
        start = position and sum(op.segments[:position])
        if count == 1:
            return (op.slots[start].value,)
        return tuple(map(_VALUE, op.slots[start : start + count]))

    def assign(self, op: Operation, values: Sequence[AnyValue]) -> None:
        start, operands, segments = sum(op.segments[: self.position]), op.operands, [*op.segments]
        operands[start : start + segments[self.position]] = values
        segments[self.position] = len(values)
        op.set_operands(operands, segments)


class Operand(OperandField, _Gives[Value[T]]):
    def _get(self, op: Operation | None, owner: Any) -> Any:
        if op is None:
            return self
        return op.slots[self.position and sum(op.segments[: self.position])].value

    def __set__(self, op: Operation, value: AnyValue) -> None:
        op.use(self).set(value)


class OptionalOperand(OperandField, _Gives[Value[T] | None]):
    arity = "optional"

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else next(iter(self.values(op)), None)

    def __set__(self, op: Operation, value: AnyValue | None) -> None:
        self.assign(op, [value] if value else [])


class Operands(OperandField, _Gives[tuple[Value[T], ...]]):
    arity = "many"

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else self.values(op)

    def __set__(self, op: Operation, values: Sequence[AnyValue]) -> None:
        self.assign(op, values)


class ResultField(Field):
    def values(self, op: Operation) -> tuple[Value[Any], ...]:
        """Fields of any length share equally what the single ones leave."""
        fields = op.schema.results
        if len(fields) == 1:
            return op.values
        varying = sum(field.arity != "one" for field in fields)
        share = (len(op.values) - len(fields) + varying) // max(varying, 1)
        sizes = [1 if field.arity == "one" else share for field in fields]
        start = sum(sizes[: self.position])
        return op.values[start : start + sizes[self.position]]


class Result(ResultField, _Gives[Value[T]]):
    def _get(self, op: Operation | None, owner: Any) -> Any:
        if op is None:
            return self
        return op.values[0] if self.position == 0 else self.values(op)[0]

    def __set__(self, op: Operation, type: Type) -> None:
        self.values(op)[0].retype(type)


class OptionalResult(ResultField, _Gives[Value[T] | None]):
    arity = "optional"

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else next(iter(self.values(op)), None)

    def __set__(self, op: Operation, type: Type | None) -> None:
        for value, new in zip(self.values(op), [type] if type else [], strict=True):
            value.retype(new)


class Results(ResultField, _Gives[tuple[Value[T], ...]]):
    arity = "many"

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else self.values(op)

    def __set__(self, op: Operation, types: Sequence[Type]) -> None:
        for value, new in zip(self.values(op), types, strict=True):
            value.retype(new)


class Prop(Field, _Gives[P]):
    """A declared attribute, held as a hashable Python value."""

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else op.properties.get(self.name, self.default)

    def __set__(self, op: Operation, value: P) -> None:
        if value == self.default:
            op.properties.pop(self.name, None)
        else:
            op.properties[self.name] = value


class RegionField(Field):
    pass


class Body(RegionField, _Gives[Region]):
    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else op.regions[self.position]

    def __set__(self, op: Operation, region: Region) -> None:
        region.parent = op
        op.regions = (*op.regions[: self.position], region, *op.regions[self.position + 1 :])


class Bodies(RegionField, _Gives[tuple[Region, ...]]):
    """Any number of regions, after the single ones."""

    arity = "many"

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else op.regions[self.position :]

    def __set__(self, op: Operation, regions: Sequence[Region]) -> None:
        for region in regions:
            region.parent = op
        op.regions = (*op.regions[: self.position], *regions)


class SuccessorField(Field):
    pass


class Successor(SuccessorField, _Gives[Block]):
    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else op.successors[self.position]

    def __set__(self, op: Operation, block: Block) -> None:
        op.successors[self.position] = block


class Successors(SuccessorField, _Gives[list[Block]]):
    """Any number of blocks, after the single ones."""

    arity = "many"

    def _get(self, op: Operation | None, owner: Any) -> Any:
        return self if op is None else op.successors[self.position :]

    def __set__(self, op: Operation, blocks: Sequence[Block]) -> None:
        op.successors[self.position :] = blocks


def prop(codec: Codec[Any], *, default: Any = REQUIRED, kw_only: bool = False) -> Any:
    """A property. With a default, it may be left out."""
    return Field(codec=codec, default=default)


def optional(*, default: Any) -> Any:
    """An operand or result field that the constructor may leave out: None, or `()`."""
    return Field(default=default)


def by_keyword(kw_only: Literal[True] = True) -> Any:
    """A required field that follows optional ones."""
    return Field()


def typed_like(source: str, derive: Callable[[Any], Type] = lambda type: type) -> Any:
    """An operand whose type follows from another field's."""
    return Field(rule=TypeRule(source, derive))


def element_of(source: str) -> Any:
    """An operand of the element type of another field."""
    return typed_like(source, element_type)


def of_type(type: Type) -> Any:
    """An operand of one fixed type."""
    return typed_like("", lambda _: type)


def same_type_as(
    source: str, derive: Callable[[Any], Type] = lambda type: type, init: Literal[False] = False
) -> Any:
    """A result whose type follows from an operand's; it is not given to the constructor."""
    return Field(rule=TypeRule(source, derive))


def always(type: Type, init: Literal[False] = False) -> Any:
    """A result of one fixed type; it is not given to the constructor."""
    return same_type_as("", lambda _: type)


class Schema:
    """The fields of an op class, by kind, each in declared order."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self.fields = fields
        """By their Python names."""
        self.operands = [f for f in fields.values() if isinstance(f, OperandField)]
        self.results = [f for f in fields.values() if isinstance(f, ResultField)]
        self.properties = [f for f in fields.values() if f.codec]
        self.regions = [f for f in fields.values() if isinstance(f, RegionField)]
        self.successors = [f for f in fields.values() if isinstance(f, SuccessorField)]
        for kind in self.operands, self.results, self.regions, self.successors:
            for position, field in enumerate(kind):
                field.position = position
        self.parameters = [
            name for name, f in fields.items() if not (isinstance(f, ResultField) and f.rule)
        ]


def _listed(field: Field, given: Any) -> Iterable[Any]:
    return given if field.arity == "many" else () if given is None else (given,)


@dataclass_transform(
    eq_default=False,
    field_specifiers=(
        prop,
        optional,
        by_keyword,
        typed_like,
        element_of,
        of_type,
        same_type_as,
        always,
    ),
)
class _Declared(Operation):
    __slots__ = ()
    schema = Schema({})

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        declared: dict[str, Field] = {}
        for name, annotation in inspect.get_annotations(cls).items():
            kind = get_origin(annotation) or annotation
            if isinstance(kind, type) and issubclass(kind, Field):
                spec = cls.__dict__.get(name, Field())
                constraint = (*get_args(annotation), Type)[0]
                declared[name] = kind(
                    name.rstrip("_"), 0, constraint, spec.default, spec.rule, spec.codec
                )
        chosen: dict[Any, Any] = {}  # A class of types for each parameter of a generic base.
        for base in cls.__dict__.get("__orig_bases__", ()):
            parameters = getattr(get_origin(base), "__parameters__", ())
            chosen.update(zip(parameters, get_args(base), strict=False))
        if declared or chosen:
            inherited = {
                name: replace(field, constraint=chosen.get(field.constraint, field.constraint))
                for name, field in cls.schema.fields.items()
            }
            cls.schema = Schema(inherited | declared)
            for name, field in cls.schema.fields.items():
                setattr(cls, name, field)

    def __init__(self, *args: Any, **given: Any) -> None:
        schema = self.schema
        given.update(zip(schema.parameters, args, strict=False))
        assert len(args) <= len(schema.parameters) and given.keys() <= schema.fields.keys()
        operands: list[AnyValue] = []
        segments: list[int] = []
        types: list[Type] = []
        properties: dict[str, Any] = {}
        regions: list[Region] = []
        successors: list[Block] = []
        for name, field in schema.fields.items():
            if field.rule and isinstance(field, ResultField):
                source, derive = field.rule
                like = _listed(schema.fields[source], given[source]) if source else None
                types += [derive(None)] if like is None else [derive(v.type) for v in like]
                continue
            value = given.setdefault(name, field.default)
            assert value is not REQUIRED, f"{self.name} needs its {name}"
            if field.codec:
                if value != field.default:
                    properties[field.name] = value
            elif isinstance(field, OperandField):
                before = len(operands)
                operands += _listed(field, value)
                segments.append(len(operands) - before)
            elif isinstance(field, ResultField):
                types += _listed(field, value)
            elif isinstance(field, RegionField):
                regions += _listed(field, value)
            else:
                successors += _listed(field, value)
        self.assemble(operands, segments, types, properties, regions, successors)


class Op(_Declared):
    """The base of every declared op."""

    __slots__ = ()
    syntax: ClassVar[str | None] = None
    """The custom form, which drives both the parser and the printer."""
    implicit_terminator: ClassVar[Any] = None
    """Called with no arguments, it makes the terminator that the custom form may leave out."""
    parents: ClassVar[tuple[str, ...]] = ()
    """The ops that this may stand directly in, if not just any."""
    result_names: ClassVar[tuple[str, ...]] = ()
    """What the printer calls the results, in place of numbers."""
    argument_names: ClassVar[tuple[str, str] | None] = None
    """What the printer calls the body's arguments for the first and the second operand field."""

    @classmethod
    def infer(cls, draft: "Draft") -> None:
        """Add to a parsed op what its custom form leaves unsaid."""

    def inferred_properties(self) -> dict[str, Any]:
        """What `infer` would add, and the custom form may therefore leave out."""
        return {}

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int] | None:
        """How many operands each field has, or None if `operandSegmentSizes` must say so."""
        single = [field.arity == "one" for field in cls.schema.operands]
        if single.count(False) > 1:
            return None
        return [1 if is_single else len(operands) - sum(single) for is_single in single]

    def suggested_names(self) -> tuple[str, ...]:
        return self.result_names

    def verify_symbols(self, table: "SymbolTable") -> None:
        """Check the symbols that this op refers to, in the nearest table round it."""
