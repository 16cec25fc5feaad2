"""Walks the ops of a function and hands each to its rule.

Every function takes three hidden arguments before its own, and returns a status before its results:
0, or the fault site that failed.

    %call    the state of this call: see `CallWord`
    %table   the unit's table: see `unit`
    %place   a block's and a thread's coordinates, and its stack's limit: see `PLACE`
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from terrace.backends.cpu import runtime
from terrace.backends.cpu.emit.code import (
    INT,
    POINTER,
    WORD,
    Code,
    Index,
    Kind,
    Label,
    Reg,
    known,
    listed,
    word,
)
from terrace.backends.cpu.emit.unit import Unit
from terrace.backends.cpu.emit.values import Buffer, all_kinds, kinds
from terrace.backends.emitting.rules import Rules, refusing_at
from terrace.dialects import func, gpu
from terrace.ir import AnyValue, Block, Operation, Region, Value
from terrace.ir.dominance import reverse_postorder
from terrace.ir.types import BufferType, Type, VectorType
from terrace.target import CpuTarget

CALL, TABLE, COORDINATES = (Reg(POINTER, name) for name in ("%call", "%table", "%place"))
PLACE = ("grid_dim", "block_dim", "cluster_dim_blocks", "block_id", "thread_id")
"""Three words each: x, y and z."""
DYNAMIC_SHARED = 3 * len(PLACE)
"""The word with the size of dynamic shared memory. Its address follows."""
_STACK_LIMIT = DYNAMIC_SHARED + 2
"""The word with the address below which no function may make a call."""
PLACE_WORDS = _STACK_LIMIT + 1

QUICK = " noinline optnone"
"""The attributes of a function that is not worth optimizing."""

_MOST_STACK = 4 << 20  # Half of what a thread usually has.
_UNGUARDED_STACK = 32 << 10
"""Code that needs no more than this takes for granted that its thread has it."""
_SPARE_STACK = 64 << 10
"""Left for what is not counted: spills, the C library, Python and unguarded kernels."""
_CALL_BYTES = 128
_INLINED_OPS = 200


class CallWord(IntEnum):
    """The words that `%call` points at. The first two are the allocator's."""

    THREADS = 2
    CALLBACK = 3
    TABLE = 4
    ARGUMENTS = 5


class Kernel(NamedTuple):
    """What the host knows of a compiled kernel."""

    symbol: str
    scratch_bytes: int
    sites_before: int
    slots_before: int


@dataclass
class Module:
    """One LLVM module in the making."""

    unit: Unit
    target: CpuTarget
    strict: bool
    kernels: Mapping[tuple[str, ...], Kernel] = field(default_factory=dict[tuple[str, ...], Kernel])
    timers: int | None = None
    """For a profile, the slot of an array with the nanoseconds and the count of each launch."""
    offers: Mapping[Operation, int] = field(default_factory=dict[Operation, int])
    """The allocations that are results, each with the word of the call that may offer an array."""
    definitions: dict[str, None] = field(default_factory=dict[str, None])
    stack_margin: int = 0
    """The stack that must be free before a call, or 0 if no guard is needed. See `functions`."""

    def address(self, function: func.FunctionLike) -> Reg:
        return Reg(POINTER, f"@f{self.unit.functions[function]}")

    def functions(self, *, is_host: bool) -> list[str]:
        """The text of each function. Host code that runs once a call is not worth optimizing."""
        emitted = {function: Emitter(self).function(function) for function in self.unit.functions}
        self.stack_margin = self._margin({f: code.stack_bytes for f, (code, _) in emitted.items()})
        hot = [f for f, (code, _) in emitted.items() if code.computes or not is_host]
        for function in hot:
            hot += [f for f in dict.fromkeys(self.unit.callees[function]) if f not in hot]
        # What is inlined into a function that is not optimized would not be optimized either.
        apart = {f for caller in emitted if caller not in hot for f in self.unit.callees[caller]}
        texts: list[str] = []
        for function, (code, head) in emitted.items():
            is_small = not self.unit.callees[function] and len(function.walk()) < _INLINED_OPS
            # A launch takes far longer than a call, and a deep model has thousands of them.
            is_small = is_small and not (is_host and function.find(gpu.LaunchFunc))
            is_inlined = is_small and function not in apart
            if function in self.unit.roots:  # Its frame must not come before the guard.
                is_inlined = not is_host and not self.stack_margin
            if function not in hot:
                head += QUICK
            elif is_inlined:
                head += " alwaysinline"
            texts.append(code.text(head))
        return texts

    def _margin(self, frames: Mapping[func.FunctionLike, int]) -> int:
        """Enough for any function's frame, with that of a callee, which may be inlined into it."""
        total = sum(frames.values()) + _CALL_BYTES * len(frames)
        if total <= _UNGUARDED_STACK and not self.unit.may_recurse():
            return 0
        return _SPARE_STACK + max(
            frames[function] + max((frames[callee] for callee in called), default=0)
            for function, called in self.unit.callees.items()
        )

    def text(self, functions: Iterable[str]) -> str:
        return "\n\n".join([*functions, "\n".join(self.definitions)]) + "\n"


RULES = Rules["Emitter"]("the CPU", "express it with other ops, or lower it first with mlir-opt")
rule = RULES.rule


class Emitter:
    """One function in the making."""

    def __init__(self, module: Module) -> None:
        self.module, self.code = module, Code(module.definitions)
        self.target, self.strict = module.target, module.strict
        self.registers: dict[AnyValue, list[Reg]] = {}
        self.labels: dict[Block, Label] = {}
        self.cleanups: dict[Block | None, list[Callable[[], None]]] = {}
        """What to emit at the end of a block."""
        self.unread: dict[AnyValue, list[Reg]] = {}
        """Vectors whose elements are loaded where they are used, each with their addresses."""
        self.is_repeating = False
        """Whether this is a later trip of several that are unrolled, which share one prefetch."""
        self._failed = self.code.label([INT])

    # Values.

    def rows(self, value: AnyValue) -> list[Reg]:
        return self.registers[value]

    def one(self, value: AnyValue) -> Reg:
        return self.registers[value][0]

    def flat(self, values: Iterable[AnyValue]) -> list[Reg]:
        return [register for value in values for register in self.registers[value]]

    def index(self, value: AnyValue | int) -> Index:
        if not isinstance(value, Value):
            return value
        return known(self.code.resize(self.one(value), "i64"))

    def indices(self, values: Iterable[AnyValue | int]) -> list[Index]:
        return [self.index(value) for value in values]

    def buffer(self, value: AnyValue) -> Buffer:
        assert isinstance(value.type, BufferType)
        return Buffer.unpack(self.code, value.type, self.registers[value])

    def bind(self, value: AnyValue, to: Reg | Buffer | Iterable[Reg]) -> None:
        if isinstance(to, Buffer):
            assert isinstance(value.type, BufferType)
            to = to.pack(value.type)
        self.registers[value] = [to] if isinstance(to, Reg) else list(to)
        self.code.computes |= isinstance(value.type, VectorType)

    def bind_all(self, values: Iterable[AnyValue], registers: Iterable[Reg]) -> None:
        rest = iter(registers)
        for value in values:
            self.registers[value] = [next(rest) for _ in kinds(value.type)]

    def label(self, values: Iterable[AnyValue]) -> Label:
        return self.code.label(all_kinds(value.type for value in values))

    def slot(self, op: Operation, kind: Kind) -> Reg:
        """What the table holds for `op`."""
        position = self.module.unit.slots[op]
        at = self.code.value(POINTER, f"getelementptr i64, {TABLE}, i64 {position}", early=True)
        facts = ", !align !{i64 64}" if kind == POINTER else ""
        return self.code.value(kind, f"load {kind}, {at}, !invariant.load !{{}}{facts}", early=True)

    # Faults.

    def site(self, op: Operation) -> Reg:
        return INT.all(self.module.unit.sites[op])

    def require(self, condition: Reg, status: Reg) -> None:
        """Return `status` unless `condition` holds."""
        onward = self.code.label()
        likely = ', !prof !{!"branch_weights", i32 2000, i32 1}'
        self.code.branch(condition, (onward, ()), (self._failed, [status]), likely)
        self.code.enter(onward)

    def finish(self, returned: Callable[[Reg], object]) -> None:
        """End the function with the block that failures lead to."""
        if self._failed.incoming:
            (status,) = self.code.enter(self._failed)
            self.code.do(f"ret {returned(status)}")

    # Functions and regions.

    def call(self, function: func.FunctionLike, arguments: Sequence[Reg]) -> list[Reg]:
        callee = self.module.address(function)
        return self.call_address(callee, function.function_type.results, arguments)

    def call_address(
        self, callee: Reg, types: Iterable[Type], arguments: Sequence[Reg]
    ) -> list[Reg]:
        code, results = self.code, all_kinds(types)
        kind, passed = _outcome(results), listed([CALL, TABLE, COORDINATES, *arguments])
        outcome = code.value(kind, f"call {kind} {callee.name}({passed})")
        status, *values = (
            code.value(kind, f"extractvalue {outcome}, {position}")
            for position, kind in enumerate([INT, *results])
        )
        self.require(code.compare("eq", status, 0), status)
        return values

    def function(self, op: func.FunctionLike) -> tuple[Code, str]:
        """The body of a function, and its head."""
        code, parameters = self.code, [f"{CALL}", f"{TABLE}", f"{COORDINATES}"]
        with refusing_at(op):
            outcome = _outcome(all_kinds(op.function_type.results))
            for index, argument in enumerate(op.body.entry.arguments):
                self.bind(argument, map(code.fresh, kinds(argument.type)))
                for register in self.rows(argument):
                    distinct = register.kind == POINTER and _is_distinct(op, index)
                    parameters.append(f"{register.kind}{' noalias' * distinct} {register.name}")
        if self.module.unit.callees[op] or op.find(func.CallIndirect):
            self._check_stack(op)
        results = self.region(op.body, op.function_type.results)

        def returned(*values: Reg) -> Reg:
            total = outcome.poison
            for position, value in enumerate(values):
                total = code.value(outcome, f"insertvalue {total}, {value}, {position}")
            return total

        code.do(f"ret {returned(INT.all(0), *results)}")
        self.finish(returned)
        symbol = self.module.address(op).name
        return code, f"define internal {outcome} {symbol}({listed(parameters)}) nounwind"

    def guard_stack(self, root: func.FunctionLike) -> None:
        """Set the stack's limit, before `root` is called from outside the module."""
        code, at = self.code, self.code.offset(COORDINATES, _STACK_LIMIT)
        if not (margin := self.module.stack_margin):
            code.store(word(0), at)
            return
        code.definitions[f"declare i64 @{runtime.STACK_END}()"] = None
        lowest = code.op("add", code.call(WORD, runtime.STACK_END), margin)
        deepest = code.op("sub", self._stack_pointer(), _MOST_STACK)
        code.store(code.intrinsic("smax", lowest, deepest), at)
        self._check_stack(root)

    def _check_stack(self, op: Operation) -> None:
        limit = self.code.load(WORD, self.code.offset(COORDINATES, _STACK_LIMIT))
        self.require(self.code.compare("uge", self._stack_pointer(), limit), self.site(op))

    def _stack_pointer(self) -> Reg:
        return self.code.cast("ptrtoint", self.code.call(POINTER, "llvm.stacksave"), "i64")

    def block(self, block: Block) -> list[Reg]:
        """Emit all but the terminator, and return its operands."""
        for op in block:
            if op is not block.last:
                self.emit(op)
        for cleanup in self.cleanups.pop(block, ()):
            cleanup()
        return self.flat(block.terminator.operands)

    def region(self, region: Region, types: Iterable[Type]) -> list[Reg]:
        """Emit a region whose arguments are bound, and return what it yields."""
        code, blocks = self.code, reverse_postorder(region)
        if len(blocks) == 1 and not blocks[0].terminator.successors:
            return self.block(blocks[0])
        code.computes = True
        done = code.label(all_kinds(types))
        self.labels |= {block: self.label(block.arguments) for block in blocks[1:]}
        for block in blocks:
            if block is not region.entry:
                self.bind_all(block.arguments, code.enter(self.labels[block]))
            yielded = self.block(block)
            if block.terminator.successors:
                self.emit(block.terminator)
            else:
                code.jump(done, yielded)
        return code.enter(done)

    def emit(self, op: Operation) -> None:
        if op.name in RULES:  # If not, that is the better reason to refuse it.
            with refusing_at(op):
                self.registers |= {result: [] for result in op.values if not kinds(result.type)}
        RULES.apply(self, op)


def _outcome(results: Sequence[Kind]) -> Kind:
    return Kind(f"{{{listed([INT, *results])}}}")


def _is_distinct(function: func.FunctionLike, index: int) -> bool:
    """Whether nothing else in the function reaches what this argument points at."""
    if index >= len(function.function_type.inputs):
        return True  # A workgroup or private buffer.
    return function.argument_attribute(index, "llvm.noalias") is not None
