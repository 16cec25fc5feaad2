"""The analysis's decisions, as data: which operands cannot use their own buffer, and why."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from terrace.ir import AnyValue, Operation, Use
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.model import Kind, Scalar, tensor_uses
from terrace.transforms.bufferize.places import Place


class Rule(Enum):
    """A reason why an operand may not use its own buffer."""

    LATER_READ = "its old elements are read later"
    SAME_OP_READ = "the same op reads it through another operand"
    DOUBLE_WRITE = "the same op writes it through another operand"
    READ_ONLY = "it is read-only"
    CAPTURED = "it comes from outside a region that may run many times"
    CARRIED = "the next trip writes it, but it is not this loop's alone"
    ESCAPED = "it was handed out as a memref"
    OWNERSHIP = "the caller must get a whole buffer of its own"
    LAYOUT = "its layout does not suit this op"
    CROWDED = "too many live tensors share its buffer to compare them all"
    REQUESTED = "copy-before-write asks for it"


DISABLED: ContextVar[frozenset[Rule]] = ContextVar("disabled rules", default=frozenset())


@contextmanager
def disabled(*rules: Rule) -> Generator[None]:
    """Make the analysis unsound on purpose, so that a test can show that it would notice."""
    token = DISABLED.set(frozenset(rules))
    try:
        yield
    finally:
        DISABLED.reset(token)


class Conflict(NamedTuple):
    rule: Rule
    value: AnyValue | None = None
    """The tensor whose elements the write would destroy."""
    read: Use | None = None


class Relocation(NamedTuple):
    """An operand gets a new buffer: a copy, one filled again, or one left undefined."""

    contents: Literal["copy", "refill", "undefined"]
    conflict: Conflict
    scalar: Scalar | None = None
    writer: Use | None = None
    """The later write that it is made for, if that is not the operand's own op."""


class Returned(NamedTuple):
    """What a function's result is to its caller."""

    same: int | None = None
    """The argument whose buffer it is."""
    reshapes: bool = False
    within: frozenset[int] = frozenset()
    """The arguments that it may overlap."""
    shares: frozenset[int] = frozenset()
    """The earlier results that it may overlap."""
    kind: Kind = Kind.OWNED

    def join(self, other: "Returned") -> "Returned":
        if Kind.PENDING in self.kind:
            return other._replace(kind=other.kind & ~Kind.PENDING)
        return Returned(
            self.same if self.same == other.same else None,
            self.reshapes or other.reshapes,
            self.within | other.within,
            self.shares | other.shares,
            self.kind | other.kind & ~Kind.PENDING,
        )


class Summary(NamedTuple):
    """What a function does to its tensor arguments, by position, and what it returns."""

    reads: frozenset[int]
    writes: frozenset[int]
    escapes: frozenset[int]
    results: tuple[Returned, ...]

    def join(self, other: "Summary") -> "Summary":
        results = tuple(x.join(y) for x, y in zip(self.results, other.results, strict=True))
        return Summary(
            self.reads | other.reads,
            self.writes | other.writes,
            self.escapes | other.escapes,
            results,
        )


@dataclass
class FunctionPlan:
    body: Body
    places: dict[AnyValue, Place] = field(default_factory=dict[AnyValue, Place])
    relocations: dict[Use, Relocation] = field(default_factory=dict[Use, Relocation])
    donors: dict[Use, Use] = field(default_factory=dict[Use, Use])
    """Destinations that take another operand's buffer: a dying input's, or an earlier copy's."""
    undefined: set[AnyValue] = field(default_factory=set[AnyValue])
    """Tensors of which no element has a value."""
    settled: set[Use] = field(default_factory=set[Use])
    """Destinations whose source is there already, and operands that a slice takes all of."""
    stationary: dict[AnyValue, Use] = field(default_factory=dict[AnyValue, Use])
    """Carried tensors and loop results that are always in the buffer of this initial operand."""

    def in_place(self, use: Use) -> bool:
        return use not in self.relocations and use not in self.donors

    def alias_set(self, value: AnyValue) -> list[AnyValue]:
        """The values that may share memory with this one."""
        return self.places[value].aliases.values

    def equivalent(self, x: AnyValue, y: AnyValue) -> bool:
        """Whether two values certainly have the same elements of the same buffer."""
        return self.places[x].elements == self.places[y].elements

    def lines(self) -> Iterable[str]:
        sets: dict[object, list[AnyValue]] = {}
        classes: dict[object, list[AnyValue]] = {}
        for value, place in self.places.items():
            sets.setdefault(place.aliases, []).append(value)
            classes.setdefault(place.elements, []).append(value)
        for title, groups in ("may alias", sets), ("equivalent", classes):
            for group in groups.values():
                if len(group) > 1:
                    yield f"{title}: {', '.join(map(str, group))}"
        for op in self.body.ops:
            for use in tensor_uses(op):
                yield f"{op.location}: {op.name} operand {use.index}: {self._decision(use)}"

    def _decision(self, use: Use) -> str:
        if use in self.donors:
            return f"takes the buffer of {self.donors[use].value}"
        if use not in self.relocations:
            return f"{use.value} in place"
        contents, conflict, *_ = self.relocations[use]
        return f"{use.value} in a new buffer ({contents}), as {conflict.rule.value}"


@dataclass
class Plan:
    """For one module. `str(plan)` lists alias sets, equivalence classes and every decision."""

    functions: dict[Operation, FunctionPlan] = field(default_factory=dict[Operation, FunctionPlan])
    summaries: dict[str, Summary] = field(default_factory=dict[str, Summary])

    def __str__(self) -> str:
        lines: list[str] = []
        for owner, plan in self.functions.items():
            if plan.places:
                lines.append(f"@{owner.properties.get('sym_name', '')}")
                lines += (f"  {line}" for line in plan.lines())
        return "\n".join(lines)
