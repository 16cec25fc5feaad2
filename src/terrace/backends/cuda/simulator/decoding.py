"""The table of instructions, and what their rules share: types, operands and addresses.

A rule is given an instruction once, takes each modifier that it understands, and returns what runs
it. A modifier that is left over makes the instruction unknown, so none is ever ignored.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from terrace.backends.cuda.simulator.hazards import WARP, Array
from terrace.backends.cuda.simulator.lanes import Lanes
from terrace.backends.cuda.simulator.memory import POISON, WORDS
from terrace.backends.cuda.simulator.syntax import Entry, Instruction, Scope, Variable, bits_of
from terrace.errors import ParseError, UnsupportedError

DType = np.dtype[Any]
Run = Callable[[Lanes], None]
Read = Callable[[Lanes], Array]
Write = Callable[[Lanes, Array], None]

INTEGERS: dict[str, DType] = {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}")
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}
FLOATS: dict[str, DType] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
TYPES: dict[str, DType] = INTEGERS | FLOATS | {"pred": np.dtype(bool)}
_SPECIAL = re.compile(
    r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]"
    r"|%laneid|%warpid|%dynamic_smem_size|%cluster_n?ctarank"
)
_APART = re.compile(r"mbarrier|wgmma|setmaxnreg|mapa|fence|cluster|bulk|^bar.*arrive")


class Jump(NamedTuple):
    """A branch, or without a target the end of a thread."""

    target: int | None


class Wait(NamedTuple):
    """An instruction at which threads wait for a barrier's state."""

    passing: Read
    """Lets those of the running lanes pass that can, and says which they are."""
    why: Callable[[Lanes], str]
    """What the running lanes wait for."""
    may_give_up: bool = False


class Meeting(NamedTuple):
    """An instruction at which threads wait for each other: a warp's, or a block's at a barrier."""

    run: Run
    barrier: int | None = None
    members: Read | None = None
    """Which lanes of its warp each lane waits for, if not all."""
    width: int = WARP
    then: Wait | None = None


Action = Run | Jump | Meeting | Wait
RuleT = TypeVar("RuleT", bound=Callable[["Decoder"], Action])
RULES: dict[str, Callable[["Decoder"], Action]] = {}


def rule(*names: str) -> Callable[[RuleT], RuleT]:
    def register(decode: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(names, decode))
        return decode

    return register


def _parts_warps(instruction: Instruction) -> bool:
    """Whether it synchronizes in another way than by a barrier of the whole block."""
    opcode, operands = instruction.opcode, "".join(instruction.operands[:1])
    is_barrier = opcode.startswith("bar") and "warp" not in opcode
    is_partial = is_barrier and (len(instruction.operands) > 1 or not operands.isdigit())
    return is_partial or bool(_APART.search(opcode))


class Names:
    """Where a kernel's variables lie, and the slots of its registers."""

    def __init__(self, entry: Entry, addresses: Mapping[Variable, int]) -> None:
        self.addresses, self.directives = addresses, entry.directives
        self.run_apart = any(map(_parts_warps, entry.instructions))
        self.sums, self.factors = set[int](), set[int]()
        """The slots that some `wgmma` takes as accumulators, and as A."""
        self.slots: dict[tuple[Scope | None, str], int] = {}
        self.initial: list[Array] = []

    def slot(self, scope: Scope | None, name: str, width: int) -> int:
        if (scope, name) not in self.slots:
            self.slots[scope, name] = len(self.initial)
            poison = np.full(width, POISON, np.uint8)
            self.initial.append(poison.view(WORDS[width]) if width else np.zeros(1, bool))
        return self.slots[scope, name]


class Decoder:
    """One instruction, as a rule sees it."""

    def __init__(self, instruction: Instruction, names: Names) -> None:
        self.instruction, self.names = instruction, names
        parts = instruction.opcode.split(".")
        length = next((n for n in (3, 2) if ".".join(parts[:n]) in RULES), 1)
        self.name, self.modifiers = ".".join(parts[:length]), parts[length:]
        self.read, self.written = set[int](), set[int]()
        """The slots that it touches."""

    def decode(self) -> Action:
        if self.name not in RULES:
            raise self.unknown()
        action = RULES[self.name](self)
        if self.modifiers:
            raise self.unknown()
        return action

    def unknown(self) -> UnsupportedError:
        message = f"the simulator does not know this form of {self.instruction.opcode}"
        return UnsupportedError(message, self.instruction.location)

    def invalid(self, message: str) -> ParseError:
        return ParseError(f"{self.instruction.opcode}: {message}", self.instruction.location)

    def take(self, *choices: str) -> str | None:
        """Remove and give the first modifier that is one of these."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if (modifier := self.take(*choices)) is None:
            raise self.unknown()
        return modifier

    def type(self, types: Mapping[str, DType] = TYPES) -> DType:
        return types[self.need(*types)]

    def operands(self, *counts: int) -> list[str]:
        if len(self.instruction.operands) not in counts:
            raise self.unknown()
        return self.instruction.operands

    def elements(self, operand: str, count: int | None = None) -> list[str]:
        """The names in a pair of braces."""
        names = operand.strip("{}()").split(",")
        if count not in (None, len(names)):
            raise self.invalid(f"expected {count} registers in {operand}")
        return names

    def number(self, operand: str) -> int:
        try:
            return bits_of(operand)
        except ValueError:
            raise self.invalid(f"{operand} is not declared, and is no number") from None

    def label(self, name: str) -> int:
        for scope in self.instruction.scope.chain:
            if name in scope.labels:
                return scope.labels[name]
        raise self.invalid(f"there is no label {name}")

    def variable(self, name: str) -> Variable | None:
        scopes = self.instruction.scope.chain
        return next((scope.variables[name] for scope in scopes if name in scope.variables), None)

    def register(self, name: str) -> tuple[int, int] | None:
        """The slot and the width of a register. A call's parameters count as registers."""
        for scope in self.instruction.scope.chain:
            if (width := scope.width(name)) is not None:
                return self.names.slot(scope, name, width), width
            if (variable := scope.variables.get(name)) and variable not in self.names.addresses:
                if variable.size not in WORDS:
                    raise self.invalid(f"the parameter {name} does not have a register's size")
                return self.names.slot(scope, name, variable.size), variable.size
        return (self.names.slot(None, name, 4), 4) if _SPECIAL.fullmatch(name) else None

    def _require_width(self, name: str, width: int, dtype: DType, wider: bool) -> None:
        wanted = 0 if dtype.kind == "b" else dtype.itemsize
        if width != wanted and not (wider and 0 < wanted < width):
            raise self.invalid(f"the register {name} has the wrong size")

    def slot(self, name: str, dtype: DType) -> int:
        if (register := self.register(name)) is None:
            raise self.invalid(f"there is no register {name}")
        self._require_width(name, register[1], dtype, wider=False)
        return register[0]

    def reader(self, operand: str, dtype: DType, wider: bool = False) -> Read:
        """With `wider`, a register may have more bits than the type, and gives its low ones."""
        if operand.startswith("!") and operand[1:2] != "!":
            positive = self.reader(operand[1:], dtype)
            return lambda lanes: ~positive(lanes)
        if (register := self.register(name := operand.strip("{}"))) is None:
            constant = self._constant(name, dtype)
            return lambda _: constant
        slot, width = register
        self._require_width(name, width, dtype, wider)
        self.read.add(slot)
        if width > dtype.itemsize:
            whole, low = WORDS[width], WORDS[dtype.itemsize]
            return lambda lanes: lanes.registers[slot].view(whole).astype(low).view(dtype)

        def read(lanes: Lanes) -> Array:
            value = lanes.registers[slot]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def _constant(self, text: str, dtype: DType) -> Array:
        if dtype in FLOATS.values():
            if text[:2].lower() not in ("0f", "0d"):
                raise self.invalid(f"{text} is not declared, and is no float in hexadecimal")
            width = 4 if text[1] in "fF" else 8
            if len(text) != 2 + 2 * width or not text.isalnum():
                raise self.invalid(f"{text} does not have {2 * width} hexadecimal digits")
            value = np.array([self.number(text)], WORDS[width]).view(f"f{width}")
            with np.errstate(all="ignore"):
                return value.astype(dtype)
        name, _, offset = text.partition("+")
        variable = self.variable(name)
        if variable and variable not in self.names.addresses:
            raise self.invalid(f"the parameter {name} has no address")
        bits = self.names.addresses[variable] if variable else self.number(name)
        bits += self.number(offset) if offset else 0
        return np.array([bits % 2**64], np.uint64).astype(dtype)

    def writer(self, operand: str, dtype: DType, wider: bool = False) -> Write:
        """With `wider`, a value is extended to the register's size as its type says."""
        if (name := operand.strip("{}")) == "_":
            return lambda _, value: None
        if (register := self.register(name)) is None:
            raise self.invalid(f"there is no register {name}")
        slot, width = register
        self._require_width(name, width, dtype, wider)
        self.written.add(slot)

        def write(lanes: Lanes, value: Array) -> None:
            if lanes.mask is not None:
                value = np.where(lanes.mask, value, lanes.registers[slot].view(value.dtype))
            lanes.registers[slot] = value

        if width <= dtype.itemsize:
            return write
        narrow = dtype if dtype.kind == "i" else WORDS[dtype.itemsize]
        return lambda lanes, value: write(lanes, value.view(narrow).astype(WORDS[width]))

    def address(self, operand: str) -> Read:
        """`[base+offset]`, as 64-bit signed numbers. A sum with a 32-bit base wraps there."""
        base, _, offset = operand.strip("[]").partition("+")
        register = self.register(base)
        dtype = TYPES["u32" if register and register[1] == 4 else "s64"]
        read, added = self.reader(base, dtype), self._constant(offset or "0", dtype)
        if not added[0]:
            return lambda lanes: read(lanes).astype(np.int64, copy=False)
        return lambda lanes: (read(lanes) + added).astype(np.int64, copy=False)

    def compute(
        self, function: Callable[..., Array], result: DType, sources: Sequence[DType]
    ) -> Run:
        """An instruction whose first operand gets a function of the others."""
        target, *operands = self.operands(1 + len(sources))
        write = self.writer(target, result)
        reads = [self.reader(*pair) for pair in zip(operands, sources, strict=True)]
        if len(reads) == 2:
            left, right = reads
            return lambda lanes: write(lanes, function(left(lanes), right(lanes)))
        return lambda lanes: write(lanes, function(*[read(lanes) for read in reads]))
