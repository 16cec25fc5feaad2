"""Makes the temporaries of static size views of one allocation, which they share by lifetime.

An internal function allocates nothing of static size. What it returns, and its own arena, become
arguments: each caller allocates them, and so places them in its arena in turn.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from terrace.analysis.aliases import ARENA, CHOICES, LOOPS, Aliases
from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, func, memref
from terrace.errors import Note, Remark, excerpts
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.attributes import UNIT
from terrace.ir.types import I8, MemRefType
from terrace.system import ALIGNMENT
from terrace.transforms.memory import edit, placement
from terrace.transforms.memory.lifetimes import Lifetimes, carried
from terrace.transforms.memory.noalias import NOALIAS
from terrace.transforms.memory.placement import Lifetime

_LARGEST = 2**40
"""A larger buffer is allocated alone, so that a failure names its line and no sum wraps round."""


def byte_size(type: MemRefType) -> int | None:
    each = element_bytes(type.element)
    return type.size * each if each and type.is_static else None


def is_sequential(op: Operation) -> bool:
    """Whether only plain loops and branches stand between `op` and its function."""
    return all(isinstance(outer, LOOPS | CHOICES) for outer in _inside_function(op))


def _inside_function(op: Operation) -> list[Operation]:
    ancestors = list(op.ancestors())
    depth = next(i for i, outer in enumerate(ancestors) if isinstance(outer, func.FunctionLike))
    return ancestors[:depth]


def fits_arena(op: memref.Alloc) -> bool:
    type = op.result.type
    size = byte_size(type)
    is_plain = type.layout is None and type.space is None and (op.alignment or 1) <= ALIGNMENT
    return is_plain and size is not None and size < _LARGEST and is_sequential(op)


class Buffer(NamedTuple):
    op: memref.Alloc
    life: Lifetime
    """Its size is 0 if that is not known."""
    place: Literal["arena", "result", "heap"]


class ArenaPlan:
    """Where the allocations of one function go."""

    def __init__(self, aliases: Aliases, has_arena: bool) -> None:
        self.function = aliases.function
        lifetimes, unbounded = Lifetimes(aliases), carried(aliases) | aliases.unmanaged()
        self.buffers: list[Buffer] = []
        self.handed_up: list[memref.Alloc] = []
        """The results that a caller could allocate."""
        for op in lifetimes.allocations:
            size = byte_size(op.result.type) or 0
            is_fixed = has_arena and op.result not in unbounded and fits_arena(op)
            place = "result" if op.result in lifetimes.returned else "arena" if is_fixed else "heap"
            self.buffers.append(Buffer(op, Lifetime(size, *lifetimes.span(op)), place))
            self.handed_up += [op] if is_fixed and place == "result" else []
        self.temporaries = [buffer for buffer in self.buffers if buffer.place == "arena"]
        lives = [buffer.life for buffer in self.temporaries]
        padded = [life._replace(size=life.size + -life.size % ALIGNMENT) for life in lives]
        self.offsets = placement.place(padded)
        self.size = placement.extent(padded, self.offsets)
        self.least = placement.peak(lives)[0]

    def allocate_here(self) -> None:
        if self.temporaries:
            start = self.function.body.entry.first
            assert start
            b = Builder(self.function.body.entry, start, self.function.location)
            arena = b.add(memref.Alloc([], MemRefType((self.size,), I8), alignment=ALIGNMENT))
            arena.attributes[ARENA] = UNIT
            self._make_views(arena.result)

    def allocate_in_callers(self, calls: Sequence[func.Call]) -> None:
        for op in self.handed_up:
            op.replace([self._parameter(op.result.type, calls)])
        if self.temporaries:
            arena = self._parameter(MemRefType((self.size,), I8), calls)
            self.function.set_argument_attribute(arena.index, ARENA, UNIT)
            self._make_views(arena)

    def _parameter(self, type: MemRefType, calls: Sequence[func.Call]) -> AnyValue:
        parameter = self.function.add_parameter(type)
        self.function.set_argument_attribute(parameter.index, NOALIAS, UNIT)
        for call in calls:
            buffer = Builder.before(call).add(memref.Alloc([], type, alignment=ALIGNMENT))
            edit.append_operands(call, [buffer.result])
        return parameter

    def _make_views(self, arena: AnyValue) -> None:
        for (op, _, _), offset in zip(self.temporaries, self.offsets, strict=True):
            b = Builder.before(op)
            view = b.add(memref.View(arena, arith.constant(b, offset), [], op.result.type))
            view.result.name = op.result.name
            op.replace([view.result])

    def remark(self) -> Remark:
        """The peak, with a note for each buffer that is alive then, largest first."""
        lives = [life._replace(size=life.size or 1) for _, life, _ in self.buffers]
        _, step = placement.peak(lives)  # Buffers of unknown size break ties.
        alive = [buffer for buffer in self.buffers if buffer.life.first <= step <= buffer.life.last]
        alive.sort(key=lambda buffer: -buffer.life.size)
        most = sum(buffer.life.size for buffer in alive)
        return Remark(
            "memory",
            self.function.location,
            f"@{self.function.sym_name} has at most {most} bytes of static size alive at once; "
            f"{len(self.temporaries)} temporaries share an arena of {self.size} bytes",
            tuple(Note(op.location, f"{op.result.type} is alive then") for op, _, _ in alive),
            data={
                "function": self.function.sym_name,
                "peak_bytes": most,
                "arena_bytes": self.size,
                "arena_live_bytes": self.least,
                "temporaries": len(self.temporaries),
                "result_bytes": sum(b.life.size for b in self.buffers if b.place == "result"),
                "heap_allocations": sum(b.place == "heap" for b in self.buffers),
                "dynamic_allocations": sum(not b.op.result.type.is_static for b in self.buffers),
                "alive": [
                    {"type": str(op.result.type), "bytes": byte_size(op.result.type), "kept_in": at}
                    for op, _, at in alive
                ],
                "peak_step": step,
                "buffers": self._lifetimes(),
            },
        )

    def _lifetimes(self) -> list[dict[str, str | int | None]]:
        offsets = {b.op: offset for b, offset in zip(self.temporaries, self.offsets, strict=True)}
        places = excerpts(buffer.op.location for buffer in self.buffers)
        return [
            {
                "type": str(op.result.type),
                "bytes": byte_size(op.result.type),
                "kept_in": at,
                "offset": offsets.get(op),
                "first_step": life.first,
                "last_step": life.last,
                "line": places[op.location].line or None,
            }
            for op, life, at in self.buffers
        ]
