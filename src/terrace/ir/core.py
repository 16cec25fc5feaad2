"""The IR graph: ops in blocks in regions, and the values that connect them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Flag, auto
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from terrace.errors import UNKNOWN, Error, InvalidIRError, Location, Note
from terrace.ir.attributes import Attribute
from terrace.ir.types import Type

if TYPE_CHECKING:
    from terrace.ir.fields import OperandField, Schema

T_co = TypeVar("T_co", bound=Type, covariant=True)
T = TypeVar("T", bound=Type)
OpT = TypeVar("OpT", bound="Operation")
FlagT = TypeVar("FlagT", bound=Flag)

_TYPE = attrgetter("type")


def _tabulated(flags: type[FlagT]) -> type[FlagT]:
    """`Flag` works out its operators in Python each time. These are looked up."""
    quick: Any = flags
    quick.__hash__ = object.__hash__
    for name in "__and__", "__or__", "__invert__", "__contains__":
        setattr(flags, name, cache(getattr(flags, name)))
    return flags


@_tabulated
class Effects(Flag):
    """What running an op may do besides giving its results."""

    PURE = 0
    PARTIAL = auto()
    """Undefined on some operands, as a division is: it may be deleted, but not run early."""
    READ = auto()
    WRITE = auto()
    ALLOCATE = auto()
    FREE = auto()
    FAULT = auto()
    """May stop the program with an error, as an assertion does."""
    OUTPUT = auto()
    """Seen outside the program, or by other threads, as printing and barriers are."""
    ANY = PARTIAL | READ | WRITE | ALLOCATE | FREE | FAULT | OUTPUT


@_tabulated
class Trait(Flag):
    NONE = 0
    TERMINATOR = auto()
    NO_TERMINATOR = auto()
    """Its blocks end without a terminator."""
    ISOLATED = auto()
    """Its regions use no value from outside."""
    SYMBOL_TABLE = auto()
    COMMUTATIVE = auto()
    ELEMENTWISE = auto()
    """Declared on scalars, it applies to vectors and tensors element by element."""
    UNREGISTERED = auto()
    """Terrace does not know it. Its properties are plain attributes."""


_HOLDS_GRAPHS = Trait.SYMBOL_TABLE | Trait.UNREGISTERED


class Value(Generic[T_co]):
    """The `index`-th result of an op, or the `index`-th argument of a block."""

    __slots__ = ("index", "name", "owner", "type", "uses")

    def __init__(self, type: T_co, owner: "Operation | Block", index: int) -> None:
        self.type: T_co = type
        self.owner, self.index = owner, index
        self.uses: dict[Use, None] = {}  # An ordered set.
        self.name: str | None = None  # As in the source, without the %.

    @property
    def producer(self) -> "Operation | None":
        return self.owner if isinstance(self.owner, Operation) else None

    @property
    def block(self) -> "Block | None":
        """The block that this is defined in."""
        return self.owner.block if isinstance(self.owner, Operation) else self.owner

    @property
    def location(self) -> Location:
        op = self.owner if isinstance(self.owner, Operation) else self.owner.parent
        return op.location if op else UNKNOWN

    @property
    def users(self) -> "list[Operation]":
        return list(dict.fromkeys(use.op for use in self.uses))

    def typed(self, kind: "type[T]") -> "Value[T]":
        """This value, known to have a type of class `kind`."""
        assert isinstance(self.type, kind), f"{self} is {self.type}, not a {kind.__name__}"
        same: Any = self
        return same

    def retype(self: "Value[Any]", new: Type) -> None:
        self.type = new

    def replace_uses(
        self, new: "Value[Type]", where: "Callable[[Use], bool] | None" = None
    ) -> None:
        for use in list(self.uses):
            if where is None or where(use):
                use.set(new)

    def __repr__(self) -> str:
        return f"%{self.name}" if self.name else f"a value of type {self.type}"


AnyValue = Value[Type]


class Use:
    """The `index`-th operand of an op."""

    __slots__ = ("index", "op", "value")

    def __init__(self, op: "Operation", index: int, value: AnyValue) -> None:
        self.op, self.index, self.value = op, index, value
        value.uses[self] = None

    def set(self, value: AnyValue) -> None:
        del self.value.uses[self]
        self.value = value
        value.uses[self] = None


class Operation:
    """One op. Dialects declare their ops as subclasses of `terrace.ir.Op`."""

    __slots__ = (
        "attributes",
        "block",
        "location",
        "next",
        "order",
        "previous",
        "properties",
        "regions",
        "segments",
        "slots",
        "successors",
        "values",
    )

    name: str
    schema: ClassVar["Schema"]
    effects: ClassVar[Effects] = Effects.ANY
    traits: ClassVar[Trait] = Trait.NONE

    slots: list[Use]
    """One use for each operand."""
    segments: tuple[int, ...]
    """How many operands each declared operand field has."""
    values: tuple[AnyValue, ...]
    """All results."""
    properties: dict[str, Any]
    """The declared attributes, as hashable Python values. One at its default is left out."""
    attributes: dict[str, Attribute]
    """Attributes that the op does not declare, such as `terrace.*`."""
    regions: tuple["Region", ...]
    successors: list["Block"]
    location: Location
    block: "Block | None"
    previous: "Operation | None"
    next: "Operation | None"
    order: float

    @classmethod
    def create(
        cls,
        operands: Iterable[AnyValue] = (),
        segments: Iterable[int] = (),
        types: Iterable[Type] = (),
        properties: dict[str, Any] | None = None,
        regions: Iterable["Region"] = (),
        successors: Iterable["Block"] = (),
    ) -> Self:
        """Make an op from its raw parts, as a parser does."""
        op = cls.__new__(cls)
        op.assemble(operands, segments, types, properties or {}, regions, successors)
        return op

    def assemble(
        self,
        operands: Iterable[AnyValue],
        segments: Iterable[int],
        types: Iterable[Type],
        properties: dict[str, Any],
        regions: Iterable["Region"],
        successors: Iterable["Block"],
    ) -> None:
        self.slots = []
        for value in operands:  # Most lists are so short that a comprehension's call would show.
            self.slots.append(Use(self, len(self.slots), value))
        self.segments = tuple(segments)
        results: list[AnyValue] = []
        for type in types:
            results.append(Value(type, self, len(results)))
        self.values = tuple(results)
        self.properties, self.attributes = properties, {}
        self.regions, self.successors = tuple(regions), list(successors)
        for region in self.regions:
            region.parent = self
        self.location, self.order = UNKNOWN, 0.0
        self.block = self.previous = self.next = None

    @property
    def operands(self) -> list[AnyValue]:
        return [use.value for use in self.slots]

    def uses(self, field: "OperandField") -> list[Use]:
        """The operands of one declared field."""
        start = sum(self.segments[: field.position])
        return self.slots[start : start + self.segments[field.position]]

    def use(self, field: "OperandField") -> Use:
        return self.uses(field)[0]

    def set_operands(self, operands: Iterable[AnyValue], segments: Iterable[int]) -> None:
        for use in self.slots:
            del use.value.uses[use]
        self.slots = [Use(self, i, value) for i, value in enumerate(operands)]
        self.segments = tuple(segments)

    @property
    def parent(self) -> "Operation | None":
        return self.block.parent if self.block else None

    def ancestors(self) -> "Iterator[Operation]":
        """The ops round this one, innermost first."""
        op = self.parent
        while op:
            yield op
            op = op.parent

    def enclosing(self, kind: type[OpT]) -> OpT | None:
        return next((op for op in self.ancestors() if isinstance(op, kind)), None)

    def ancestor_in(self, block: "Block") -> "Operation | None":
        """This op, or the one round it, that stands directly in `block`."""
        op: Operation | None = self
        while op and op.block is not block:
            op = op.parent
        return op

    def defines(self, value: AnyValue) -> bool:
        """Whether `value` is defined inside one of this op's regions."""
        op = value.block.parent if value.block else None
        while op and op is not self:
            op = op.parent
        return op is self

    def is_before(self, other: "Operation") -> bool:
        """Whether this comes before another op of the same block, in amortized constant time."""
        assert self.block and self.block is other.block
        if not self.block.is_ordered:
            for position, op in enumerate(self.block):
                op.order = position
            self.block.is_ordered = True
        return self.order < other.order

    def walk(self) -> "list[Operation]":
        """This op and all inside it, in textual order. Changing the IR leaves the list alone."""
        found: list[Operation] = [self]
        pending: list[Operation | None] = []  # Where to go on, each time to the end of that block.
        for region in self.regions[::-1]:
            for block in region.blocks[::-1]:
                pending.append(block.first)
        while pending:
            op = pending.pop()
            while op is not None:
                found.append(op)
                if op.regions:
                    pending.append(op.next)
                    for region in op.regions[::-1]:
                        for block in region.blocks[::-1]:
                            pending.append(block.first)
                    break
                op = op.next
        return found

    def find(self, kind: type[OpT]) -> list[OpT]:
        return [op for op in self.walk() if isinstance(op, kind)]

    def captures(self) -> list[AnyValue]:
        """The values that this op's regions use from outside, in order of first use."""
        if not self.regions:
            return []
        inner = self.walk()[1:]
        owners = {*inner, *[b for op in (self, *inner) for r in op.regions for b in r.blocks]}
        used = [use.value for op in inner for use in op.slots if use.value.owner not in owners]
        return list(dict.fromkeys(used))

    def own_effects(self) -> Effects:
        """The effects of this op, apart from those of the ops inside it."""
        return self.effects

    def all_effects(self) -> Effects:
        effects = self.own_effects()
        for op in self.walk()[1:] if self.regions else ():
            effects |= op.own_effects()
        return effects

    def detach(self) -> Self:
        """Take this out of its block. It keeps its operands and its users."""
        if self.block:
            self.block.unlink(self)
        return self

    def erase(self) -> None:
        """Delete this op and all inside it. Its results must have no users by the next check."""
        for op in self.walk() if self.regions else (self,):
            for use in op.slots:
                del use.value.uses[use]
            op.slots, op.segments = [], ()
            if op.block:
                op.block.unlink(op)

    def replace(self, values: Sequence[AnyValue]) -> None:
        """Give the users of each result another value, and erase this op."""
        for old, new in zip(self.values, values, strict=True):
            old.replace_uses(new)
            new.name = new.name or old.name  # So that remarks can still speak of it.
        self.erase()

    def move_before(self, other: "Operation") -> None:
        assert other.block
        other.block.insert(self.detach(), before=other)

    def clone(self, mapping: dict[AnyValue, AnyValue] | None = None) -> Self:
        """A detached deep copy. Operands go through `mapping`, which gains the new values."""
        mapping = {} if mapping is None else mapping
        op = self.create(
            [mapping.get(use.value, use.value) for use in self.slots],
            self.segments,
            map(_TYPE, self.values),
            self.properties.copy(),
            [region.clone(mapping) for region in self.regions] if self.regions else (),
            self.successors,
        )
        op.attributes, op.location = self.attributes.copy(), self.location
        for old in self.values:
            mapping[old] = new = op.values[old.index]
            new.name = old.name
        return op

    def verify(self) -> None:
        """Check what the declared fields cannot say."""

    def error(
        self,
        message: str,
        *,
        fix: str | None = None,
        note: Note | None = None,
        kind: type[Error] = InvalidIRError,
    ) -> Error:
        return kind(f"'{self.name}' op {message}", self.location, fix, [note] if note else [])

    def __str__(self) -> str:
        from terrace.ir.syntax import op_text

        return op_text(self)

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"


class Block:
    """Arguments, and a doubly linked list of ops."""

    __slots__ = ("arguments", "first", "is_ordered", "last", "region")

    def __init__(self, types: Iterable[Type] = ()) -> None:
        self.arguments: list[AnyValue] = [Value(type, self, i) for i, type in enumerate(types)]
        self.first: Operation | None = None
        self.last: Operation | None = None
        self.region: Region | None = None
        self.is_ordered = True

    @property
    def parent(self) -> Operation | None:
        return self.region.parent if self.region else None

    @property
    def terminator(self) -> Operation:
        assert self.last
        return self.last

    def __iter__(self) -> Iterator[Operation]:
        """The ops in order. The current one may be moved or erased meanwhile."""
        op = self.first
        while op:
            following = op.next
            yield op
            op = following

    def __reversed__(self) -> Iterator[Operation]:
        op = self.last
        while op:
            preceding = op.previous
            yield op
            op = preceding

    def add_argument(self, type: Type, index: int | None = None) -> AnyValue:
        value = Value(type, self, len(self.arguments) if index is None else index)
        self.arguments.insert(value.index, value)
        self._renumber(value.index)
        return value

    def erase_argument(self, index: int) -> None:
        del self.arguments[index]
        self._renumber(index)

    def _renumber(self, start: int) -> None:
        for index in range(start, len(self.arguments)):
            self.arguments[index].index = index

    def insert(self, op: OpT, before: Operation | None = None) -> OpT:
        """Put a detached op before another, or at the end."""
        assert op.block is None
        after = before.previous if before else self.last
        op.block, op.previous, op.next = self, after, before
        if after:
            after.next = op
        else:
            self.first = op
        if before:
            before.previous = op
            op.order = (after.order + before.order) / 2 if after else before.order - 1
            if after and not after.order < op.order < before.order:
                self.is_ordered = False
        else:
            self.last = op
            op.order = after.order + 1 if after else 0.0
        return op

    def unlink(self, op: Operation) -> None:
        if op.previous:
            op.previous.next = op.next
        else:
            self.first = op.next
        if op.next:
            op.next.previous = op.previous
        else:
            self.last = op.previous
        op.block = op.previous = op.next = None


class Region:
    """A list of blocks; control enters at the first."""

    __slots__ = ("blocks", "parent")

    def __init__(self, *blocks: Block) -> None:
        self.blocks: list[Block] = []
        self.parent: Operation | None = None
        for block in blocks:
            self.append(block)

    @property
    def entry(self) -> Block:
        return self.blocks[0]

    @property
    def is_graph(self) -> bool:
        """Whether the ops of its only block may use each other's results in any order."""
        return self.parent is not None and bool(self.parent.traits & _HOLDS_GRAPHS)

    def append(self, block: Block) -> Block:
        block.region = self
        self.blocks.append(block)
        return block

    def take(self) -> "Region":
        """Move all blocks to a new region, for another op."""
        blocks, self.blocks = self.blocks, []
        return Region(*blocks)

    def clone(self, mapping: dict[AnyValue, AnyValue]) -> "Region":
        copies = {block: Block(a.type for a in block.arguments) for block in self.blocks}
        for block, copy in copies.items():
            for old, new in zip(block.arguments, copy.arguments, strict=True):
                mapping[old], new.name = new, old.name
        for block, copy in copies.items():
            for op in block:
                twin = copy.insert(op.clone(mapping))
                if op.successors:
                    twin.successors = [copies.get(target, target) for target in op.successors]
        if len(copies) > 1 or self.is_graph:  # A use may come before its definition.
            for op in (op for copy in copies.values() for op in copy):
                for inner in (op,) if Trait.ISOLATED in op.traits else op.walk():
                    for use in inner.slots:
                        if use.value.block in copies:
                            use.set(mapping[use.value])
        return Region(*copies.values())
