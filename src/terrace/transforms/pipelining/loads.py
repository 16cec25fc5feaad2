"""Which of a loop's loads may run trips ahead, and what must run ahead with them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from terrace.analysis.provenance import Provenance, origin
from terrace.dialects import gpu, linalg, memref, nvgpu, scf, tensor, vector
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.types import BufferType
from terrace.transforms.pipelining.schedule import body_ops, inputs, source

_PASSIVE = Effects.READ | Effects.PARTIAL
_TENSOR_LOADS = vector.TransferRead, vector.Gather, tensor.Extract
_WRAPPERS = scf.If, scf.IndexSwitch, scf.ExecuteRegion, vector.Mask


class Obstacle(NamedTuple):
    """Why something cannot run ahead. `reason` says what `op` does."""

    op: Operation
    reason: str


def is_load(op: Operation) -> bool:
    """Whether the op only reads, perhaps under a condition."""
    if op.regions and not isinstance(op, _WRAPPERS):
        return False
    inner = op.walk()
    reads = any(Effects.READ in x.own_effects() or isinstance(x, _TENSOR_LOADS) for x in inner)
    return reads and op.all_effects() in _PASSIVE and not contracts(op)


def contracts(op: Operation) -> bool:
    return bool(op.find(vector.Contract))


def feeding(loop: scf.For, ops: Iterable[Operation]) -> dict[Operation, None]:
    """These ops of the body, and all that they depend on in the same trip or in earlier ones."""
    found = dict.fromkeys(ops)
    pending = list(found)
    for op in pending:
        for value in inputs(op):
            if (maker := source(loop, value)) and maker[0] not in found:
                found[maker[0]] = None
                pending.append(maker[0])
    return found


def contraction_loads(loop: scf.For) -> list[Operation]:
    """The loads that a contraction of the loop depends on, through whatever lies between."""
    ops = body_ops(loop)
    needed = feeding(loop, filter(contracts, ops))
    return [op for op in ops if op in needed and is_load(op)]


def changes_memory(op: Operation) -> bool:
    changes = bool(op.own_effects() & (Effects.WRITE | Effects.FREE))
    return changes and not isinstance(op, gpu.Barrier)


def _buffers(values: Iterable[AnyValue]) -> list[AnyValue]:
    return [value for value in values if isinstance(value.type, BufferType)]


def _changed(op: Operation) -> list[AnyValue]:
    """The buffers that an op changes. An empty list means that it may change any."""
    match op:
        case memref.Copy() | nvgpu.AsyncCopy():
            return [op.target]
        case memref.AtomicRMW() | memref.GenericAtomicRMW():
            return []  # It may be how the thread learns of another one's stores.
        case linalg.Structured():
            return _buffers(op.outputs)
        case _:
            return [] if Effects.OUTPUT in op.own_effects() else _buffers(op.operands)


def _is_attribution_apart(buffer: AnyValue, other: AnyValue) -> bool:
    """Whether `buffer` is a launch's own memory, which `other` cannot be."""
    root, other = origin(buffer).root, origin(other).root
    launch = root.block.parent if root.block and not root.producer else None
    if not isinstance(launch, gpu.Launch) or root.block is not launch.body.entry or other is root:
        return False
    is_global = isinstance(other.producer, memref.GetGlobal)
    return is_global or other.owner is root.owner or not launch.defines(other)


class Hazards:
    """What a load crosses when it runs ahead: all of the loop's body, from earlier trips."""

    def __init__(self, loop: scf.For, provenance: Provenance) -> None:
        self._loop, self._provenance = loop, provenance
        self._changes = [op for op in loop.walk() if changes_memory(op)]

    def overwrites(self, change: Operation, read: Operation) -> bool:
        changed, sources = _changed(change), _buffers(read.operands)
        apart = (self._are_apart(x, y) for x in changed for y in sources)
        return not (changed and sources and all(apart))

    def _are_apart(self, x: AnyValue, y: AnyValue) -> bool:
        """Whether `x` on any trip is apart from `y` on any other."""
        if _is_attribution_apart(x, y) or _is_attribution_apart(y, x):
            return True
        # Two buffers that one trip derives together may have swapped places by the next.
        a, b = origin(x).root, origin(y).root
        may_swap = a.owner is b.owner and self._loop.defines(a)
        return not may_swap and self._provenance.independent(x, y)

    def ahead(self, ops: Sequence[Operation]) -> dict[Operation, None] | Obstacle:
        """All that must run early for `ops` to, or the op that prevents it."""
        needed = feeding(self._loop, ops)
        for op in needed:
            if contracts(op):
                return Obstacle(op, "is a contraction that it depends on")
            if op not in ops and op.all_effects() not in _PASSIVE:
                return Obstacle(op, "has side effects, and it depends on that")
            for read in (x for x in op.walk() if Effects.READ in x.own_effects()):
                for change in self._changes:
                    if self.overwrites(change, read):
                        return Obstacle(change, "may change the memory that it reads")
        return needed
