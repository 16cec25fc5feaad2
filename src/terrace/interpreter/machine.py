"""The table of rules, and the loop that runs blocks with them.

A rule is given an op once, reads what is static about it, and returns the function that runs
it. That function takes the frame and the operands' values. It returns the only result, a list of
results, or None. A terminator needs no rule unless it branches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from terrace.errors import ExecutionError, UnsupportedError
from terrace.interpreter.memory import Allocation, Buffer
from terrace.interpreter.values import Trap
from terrace.ir import AnyValue, Block, Operation, Region, Trait
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import RankedTensorType

Run = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Callable[[Any], Run])

RULES: dict[type[Operation] | str, Callable[[Any], Run]] = {}
"""By an op's name or class. A rule for a class also serves the classes derived from it."""


def rule(*kinds: type[Operation] | str) -> Callable[[RuleT], RuleT]:
    def register(prepare: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(kinds, prepare))
        return prepare

    return register


def giving(value: Any) -> Run:
    """What runs an op whose result is always the same."""
    return lambda *_: value


def prepare(op: Operation) -> Run:
    """The function that runs an op. If there is none, running the op is the error."""
    try:
        for key in (op.name, *type(op).__mro__):
            if key in RULES:
                return RULES[key](op)
        raise UnsupportedError(
            "cannot be run: terrace gives it no meaning",
            fix="lower it to other ops first, for example with mlir-opt",
        )
    except UnsupportedError as error:
        refusal = error

    def refuse(*_: Any) -> None:
        raise refusal

    return refuse


def located(op: Operation, fault: Trap | UnsupportedError | MemoryError) -> Exception:
    """A fault as an error that points at the op, unless it already points at one inside it."""
    if isinstance(fault, Trap):
        return op.error(fault.message, fix=fault.fix, note=fault.note, kind=ExecutionError)
    if isinstance(fault, MemoryError):
        return op.error("needs more memory than there is", kind=ExecutionError)
    if fault.location.source or fault.message.startswith("'"):  # As an op's error does.
        return fault
    return op.error(fault.message, fix=fault.fix, kind=UnsupportedError)


class Jump(NamedTuple):
    """What a branch gives."""

    target: Block
    arguments: Sequence[Any]


class _Step(NamedTuple):
    op: Operation
    run: Run
    operands: list[AnyValue]
    results: tuple[AnyValue, ...]
    dead: list[AnyValue]
    """Tensors that nothing uses after this step, whose memory can go."""


def _gather(_: "Frame", *values: Any) -> Sequence[Any]:
    return values


def _steps(block: Block, prepare: Callable[[Operation], Run]) -> list[_Step]:
    steps: dict[Operation, _Step] = {}
    for op in block:
        ends = Trait.TERMINATOR in op.traits and not op.successors and type(op) not in RULES
        steps[op] = _Step(op, _gather if ends else prepare(op), op.operands, op.values, [])
    position = {op: index for index, op in enumerate(steps)}
    for value in (value for op in steps for value in op.values):
        if isinstance(value.type, RankedTensorType):
            users = [use.op.ancestor_in(block) for use in value.uses]
            if users and None not in users:
                steps[max(filter(None, users), key=position.__getitem__)].dead.append(value)
    return list(steps.values())


class Machine:
    """What outlives a call: globals, the heap, prepared blocks and the world outside."""

    def __init__(
        self,
        externals: Mapping[str, Callable[..., Any]] | None = None,
        write: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.externals, self.write = externals or {}, write
        self.globals: dict[Operation, Buffer] = {}
        self.heap: dict[Allocation, None] = {}
        """The allocations that have not been freed, in order."""
        self.next_address = 1 << 20
        self.steps: dict[Block, list[_Step]] = {}
        self._tables: dict[Operation, SymbolTable] = {}

    def prepare(self, op: Operation) -> Run:
        """A machine that runs some ops in its own way overrides this."""
        return prepare(op)

    def lookup(self, user: Operation, *path: str) -> Operation | None:
        scope = next(a for a in user.ancestors() if Trait.SYMBOL_TABLE in a.traits)
        if scope not in self._tables:
            self._tables[scope] = SymbolTable(scope)
        return self._tables[scope].lookup(*path)


class Frame:
    """The values of one call. `thread` says where in a launch it runs, if it does."""

    __slots__ = ("depth", "lanes", "machine", "stack", "thread", "values")

    def __init__(self, machine: Machine, thread: Any = None, depth: int = 0) -> None:
        self.machine, self.thread, self.depth = machine, thread, depth
        self.values: dict[AnyValue | Operation, Any] = {}
        """Under a structured op that is running lie the indices of its loops."""
        self.lanes = 1
        """How many trips of its loops are running at once."""
        self.stack: list[Allocation] = []

    def own(self, buffer: Buffer) -> Buffer:
        """Record a new buffer as one that this call's end, or else the program, must free."""
        if buffer.allocation.kind == "stack":
            self.stack.append(buffer.allocation)
        else:
            self.machine.heap[buffer.allocation] = None
        return buffer

    def run(self, region: Region, arguments: Sequence[Any] = ()) -> Any:
        """Run a region until it leaves, and give its last terminator's operands."""
        values, prepared = self.values, self.machine.steps
        block, fetch = region.blocks[0], values.__getitem__
        while True:
            if (steps := prepared.get(block)) is None:
                steps = prepared[block] = _steps(block, self.machine.prepare)
            values.update(zip(block.arguments, arguments, strict=False))
            given: Any = ()
            for op, run, operands, results, dead in steps:
                try:
                    given = run(self, *map(fetch, operands))
                except (Trap, UnsupportedError, MemoryError) as fault:
                    raise located(op, fault) from None
                if given.__class__ is list:
                    values.update(zip(results, given, strict=True))
                elif results:
                    values[results[0]] = given
                for value in dead:
                    del values[value]
            if type(given) is not Jump:
                return given
            block, arguments = given

    def run_scope(self, region: Region, arguments: Sequence[Any] = ()) -> Any:
        """Run a region whose stack allocations end with it."""
        depth = len(self.stack)
        results = self.run(region, arguments)
        while len(self.stack) > depth:
            self.stack.pop().freed_by = region.blocks[-1].last
        return results
