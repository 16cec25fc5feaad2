"""How an op takes part in bufferization: its model says what it does to its tensors.

The analysis asks `accesses`, `flows` and `origin`, and changes no IR. `rewrite` follows the plan
and decides nothing. When unsure, claim `READ | WRITE` and `may_share`: that costs a copy, never a
wrong answer.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from terrace.dialects.mixed import Index, Slice
from terrace.ir import AnyValue, Builder, Operation, Use
from terrace.ir.attributes import FloatAttr, IntegerAttr
from terrace.ir.core import OpT
from terrace.ir.types import BufferType, RankedTensorType, UnrankedTensorType

if TYPE_CHECKING:
    from terrace.transforms.bufferize.builder import BufferBuilder
    from terrace.transforms.bufferize.layouts import Layouts

Scalar = AnyValue | IntegerAttr | FloatAttr


class Mode(Flag):
    NONE = 0
    READ = auto()
    WRITE = auto()


NONE, READ, WRITE = Mode.NONE, Mode.READ, Mode.WRITE


class Access(NamedTuple):
    """What an op does to the buffer of one tensor operand. An operand with none is only measured.

    `WRITE` without `READ` promises that every element of `part` is overwritten.
    """

    use: Use
    mode: Mode
    same_buffer: AnyValue | None = None
    """The result that has this operand's elements in the same row-major order."""
    part: Slice | None = None
    """The elements that are read, written or viewed; None is all."""
    view: AnyValue | None = None
    """The result that is `part` of this operand."""
    reshapes: bool = False
    """`same_buffer` has other sizes."""
    may_share: tuple[AnyValue, ...] = ()
    """Results that may lie anywhere in this operand's buffer."""
    source: Use | None = None
    """The write only moves this operand into `part`, so it is nothing if that is there already."""
    in_step: tuple[Use, ...] = ()
    """Operands of which each element is read before the same element is written, never after."""
    inside: AnyValue | None = None
    """The block argument that stands for this operand's buffer in the op's region."""
    shared: tuple[tuple[Use, Slice], ...] = ()
    """For a thread's write to a shared output, which is always in place: all that it writes."""
    pinned: bool = False
    """The program asks for this very buffer to be written."""
    escapes: bool = False
    """The buffer is handed out as a memref, which may be read at any later time."""


class Flow(NamedTuple):
    """Control may pass an operand on as a block argument or a result."""

    use: Use
    target: AnyValue


class Kind(Flag):
    """What a buffer may be, besides all of a fresh allocation."""

    OWNED = 0
    READ_ONLY = auto()
    PART = auto()
    ARGUMENT = auto()
    FOREIGN = auto()
    """Memory that the program's own memrefs, or code that we cannot see, may refer to."""
    PENDING = auto()
    """The result of a recursive call, before anything is known about it."""


class Origin(NamedTuple):
    """What is known of a result, apart from how it relates to operands."""

    kind: Kind = Kind.OWNED
    undefined: bool = False
    """Its elements have no values yet, so they never need to be kept or copied."""
    filled: Scalar | None = None
    """What every element is, so that filling again can stand in for a copy."""
    sizes: Sequence[Index] | None = None
    shares: tuple[AnyValue, ...] = ()
    """Earlier results of the op that it may overlap."""


class Model(Generic[OpT]):
    """The defaults describe an op that reads its operands and allocates its results."""

    repeats = True
    """Its regions may run many times. Otherwise one of them runs, once."""
    sealed = False
    """Its regions admit no other ops, so allocations and copies go before it."""
    drops_carried = False
    """A carried tensor that stays in one buffer can be left out of the loop."""

    def decompose(self, op: OpT, b: Builder) -> Sequence[AnyValue] | None:
        """Before the analysis, spell the op's results with simpler ops on tensors."""
        return None

    def accesses(self, op: OpT) -> Iterable[Access]:
        return (Access(use, READ) for use in tensor_uses(op))

    def flows(self, op: OpT) -> Iterable[Flow]:
        """Those of the op's own operands, and of the terminators of its regions."""
        return ()

    def origin(self, op: OpT, result: AnyValue) -> Origin:
        return Origin()

    def result_type(self, op: OpT, result: AnyValue, layouts: "Layouts") -> BufferType | None:
        """The memref type of a result, unless it is its operand's or has the identity layout."""
        return None

    def required_type(self, op: OpT, use: Use, given: BufferType) -> BufferType:
        """The type that an operand's buffer must have. One that cannot be cast to it is copied."""
        return given

    def rewrite(self, op: OpT, b: "BufferBuilder") -> None:
        """Add ops on buffers and bind each result, or call `b.convert`. Regions are done by now."""
        raise NotImplementedError(f"the model of {op.name} cannot rewrite it")


ModelT = TypeVar("ModelT", bound=type[Model[Any]])


class Models:
    """Models by op class or op name. One for a base class serves its subclasses."""

    def __init__(self) -> None:
        self._models: dict[type[Operation] | str, Model[Any]] = {}

    def register(self, *kinds: type[Operation] | str) -> Callable[[ModelT], ModelT]:
        def add(model: ModelT) -> ModelT:
            instance: Any = model()
            for kind in kinds:
                self._models[kind] = instance
            return model

        return add

    def unregister(self, kind: type[Operation] | str) -> None:
        del self._models[kind]

    def find(self, op: Operation) -> Model[Any] | None:
        for key in op.name, *type(op).__mro__:
            if key in self._models:
                return self._models[key]
        return None


MODELS = Models()


def is_tensor(value: AnyValue) -> bool:
    return isinstance(value.type, RankedTensorType | UnrankedTensorType)


def tensors(values: Iterable[AnyValue]) -> list[AnyValue]:
    return [value for value in values if is_tensor(value)]


def tensor_uses(op: Operation) -> list[Use]:
    return [use for use in op.slots if is_tensor(use.value)]


def touches_tensors(op: Operation) -> bool:
    return any(is_tensor(use.value) for use in op.slots) or any(map(is_tensor, op.values))


def passing(uses: Iterable[Use], *targets: Iterable[AnyValue]) -> list[Flow]:
    """Flows from each operand to the value at its position in each list."""
    uses = list(uses)
    pairs = (pair for values in targets for pair in zip(uses, values, strict=True))
    return [Flow(use, target) for use, target in pairs if is_tensor(target)]
