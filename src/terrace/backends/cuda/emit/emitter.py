"""Walks the ops of a kernel and hands each to its rule. Calls are inlined."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from terrace.analysis.provenance import origin
from terrace.backends.cuda.abi import MapSpec
from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.code import Code, Reg
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Buffer, Held, Join, Scalar
from terrace.backends.emitting.rules import Rules
from terrace.dialects import cf, gpu
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Block, Operation, Region
from terrace.ir.dominance import reverse_postorder
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import DYNAMIC, I1, MemRefType, ShapedType, VectorType

_FIX = "move it out of the kernel, or express it with other ops"
RULES = Rules["Emitter"]("a GPU", _FIX)
SHARED_RULES = Rules["Emitter"]("a GPU on a warp group's vectors", _FIX)
"""Those that take the place of `RULES` for ops on vectors that a warp group shares out."""
rule = RULES.rule


class Target(NamedTuple):
    """Where a branch to a block goes."""

    label: str
    arguments: Join


class Emitter:
    """One kernel in the making."""

    def __init__(self, kernel: gpu.Func, strict: bool, cluster: int) -> None:
        assert kernel.parent
        self.kernel, self.strict, self.code = kernel, strict, Code()
        self.symbols = SymbolTable(kernel.parent)
        self.held: dict[AnyValue, Held] = {}
        self.targets: dict[Block, Target] = {}
        self.fragments: dict[AnyValue, str] = {}
        """The vectors that a warp's threads share out, each with its part in a contraction."""
        self.warp: Index | None = None
        """In a kernel of warp groups, the warp's number, known to be the same in all its lanes."""
        self.by_rows: set[AnyValue] = set()
        """The vectors of one dimension that are shared out as a column is."""
        self.cluster, self.persistent = cluster, False
        self.maps: dict[MapSpec, str] = {}
        """The tensor maps that the kernel takes, with their parameters' names."""
        self.sites: dict[cf.Assert, int] = {}
        self.calls: list[Operation] = []
        self.globals: dict[object, str] = {}
        """The names of what `definitions` defines."""
        self.definitions: list[str] = []
        self.shared_bytes = self.local_bytes = 0
        self.allocations: list[Operation] = []
        """The `memref.alloc` ops so far."""
        self._started: dict[Block, int] = {}
        """How many of those came before each block."""

    def elements(self, value: AnyValue) -> list[Scalar]:
        held = self.held[value]
        assert not isinstance(held, Buffer)
        return held

    def registers(self, value: AnyValue) -> list[Reg]:
        return [values.register(self.code, each) for each in self.elements(value)]

    def one(self, value: AnyValue) -> Reg:
        return self.registers(value)[0]

    def index(self, value: AnyValue | int) -> Index:
        """Any integer scalar, as a signed number."""
        if isinstance(value, int):
            return Index(value)
        if isinstance(held := self.elements(value)[0], Index):
            return held
        if value.type is I1:
            return index.select(self.code, held, Index(-1), Index(0))
        return Index.of(held)

    def indices(self, given: Iterable[AnyValue | int]) -> list[Index]:
        return [self.index(value) for value in given]

    def buffer(self, value: AnyValue) -> Buffer:
        held = self.held[value]
        assert isinstance(held, Buffer)
        return held

    def all(self, given: Iterable[AnyValue]) -> list[Held]:
        return [self.held[value] for value in given]

    def bind(self, value: AnyValue, to: Scalar | Buffer | Iterable[Scalar]) -> None:
        if isinstance(to, Buffer):
            self.held[value] = _refined(to, value)
        else:
            self.held[value] = [to] if isinstance(to, Reg | Index) else list(to)

    def bind_all(self, targets: Iterable[AnyValue], held: Iterable[Held]) -> None:
        for value, each in zip(targets, held, strict=True):
            self.bind(value, each)

    def passed(self, held: Sequence[Held], to: Sequence[AnyValue]) -> list[Held]:
        """Values on their way to others. A splat that becomes a fragment loses most of itself."""
        return [
            each[: value.type.size // 32]
            if value in self.fragments
            and isinstance(each, list)
            and isinstance(value.type, ShapedType)
            else each
            for each, value in zip(held, to, strict=True)
        ]

    def is_shared_out(self, value: AnyValue) -> bool:
        is_matrix = isinstance(value.type, VectorType) and value.type.rank == 2
        return self.warp is not None and (is_matrix or value in self.by_rows)

    def shared(self, size: int, alignment: int = 128) -> Index:
        """The address of `size` more bytes of the block's shared memory."""
        start = -(-self.shared_bytes // alignment) * alignment
        self.shared_bytes = start + size
        return Index.of(self.code.early(32, "mov.u32", "shared"), (0, 2**24)) + start

    def local(self, size: int) -> Index:
        """The address of `size` more bytes of the thread's own memory."""
        name = f"local{len(self.code.declarations)}"
        self.code.declarations.append(f"  .local .align 16 .b8 {name}[{max(size, 1)}];")
        self.local_bytes += -(-size // 16) * 16
        return Index.of(self.code.early(64, "mov.u64", name))

    def block(self, block: Block) -> list[Held]:
        """Emit all but the terminator, and return its operands."""
        self._started[block] = len(self.allocations)
        for op in block:
            if op is not block.last:
                self.emit(op)
        return self.all(block.terminator.operands)

    def region(self, region: Region) -> list[Held]:
        """Emit a region whose arguments are bound, and return what it yields."""
        code, blocks = self.code, reverse_postorder(region)
        if len(blocks) == 1 and not blocks[0].terminator.successors:
            return self.block(blocks[0])
        done = Target(code.label(), Join(code))
        for block in blocks:  # A function is emitted again for each call.
            self._started.pop(block, None)
        self.targets |= {block: Target(code.label(), Join(code)) for block in blocks}
        with code.scope():  # What moves out of a block goes before them all.
            for block in blocks:
                with code.scope(self.targets[block].label):
                    if block is not region.entry:
                        self.bind_all(block.arguments, self.targets[block].arguments.read())
                    yielded = self.block(block)
                    if block.terminator.successors:
                        self.emit(block.terminator)
                    else:
                        self.jump(done, yielded)
        code.place(done.label)
        return done.arguments.read()

    def check_repeat(self, block: Block, passed: Sequence[AnyValue]) -> None:
        """An allocation has one place, so a loop cannot hand it back to its first `block`."""
        repeated = self.allocations[self._started.get(block, len(self.allocations)) :]
        roots = (origin(value).root for value in passed if isinstance(value.type, MemRefType))
        if repeated and any(root.owner is not block and _is_under(root, block) for root in roots):
            raise repeated[0].error(
                "may still be in use when its loop runs it again, which a GPU kernel cannot do",
                fix="allocate before the loop, and let the trips take turns with the buffers",
                kind=UnsupportedError,
            )

    def jump(self, target: Target, held: Sequence[Held]) -> None:
        target.arguments.assign(held)
        self.code.do("bra", target.label)

    def emit(self, op: Operation) -> None:
        shares = self.warp and any(map(self.is_shared_out, (*op.operands, *op.values)))
        (SHARED_RULES if shares else RULES).apply(self, op)


def _is_under(value: AnyValue, block: Block) -> bool:
    """Whether it is defined in the op that `block` belongs to."""
    return block.parent is not None and block.parent.defines(value)


def _refined(buffer: Buffer, value: AnyValue) -> Buffer:
    """With whatever the type knows of the sizes and the strides."""
    if not isinstance(type := value.type, MemRefType):
        raise UnsupportedError(
            f"a kernel cannot hold a value of type {type}", fix="give the memref a rank"
        )

    def best(held: Sequence[Index], static: Sequence[int]) -> tuple[Index, ...]:
        return tuple(x if n == DYNAMIC else Index(n) for x, n in zip(held, static, strict=True))

    sizes, strides = best(buffer.sizes, type.shape), best(buffer.strides, type.strided.strides)
    return replace(buffer, element=type.element, sizes=sizes, strides=strides)
