"""Moves allocations out of sequential loops.

A buffer that lives for one trip is allocated once, before the loop. One that an `scf.for` carries
for at most N more trips becomes N + 1 buffers, which the loop rotates:

    scf.for iter_args(%old = %x) {          %a = memref.alloc(); %b = memref.alloc()
      %new = memref.alloc()          =>     scf.for iter_args(%old = %x, %new = %a, %spare = %b) {
      scf.yield %new                          scf.yield %new, %spare, %new
    }                                       }
"""

from collections.abc import Callable

from terrace.analysis.aliases import CHOICES, LOOPS, Aliases
from terrace.analysis.shapes import measured
from terrace.dialects import arith, memref, scf
from terrace.ir import AnyValue, Builder, Operation
from terrace.transforms.licm import is_harmless
from terrace.transforms.memory import edit
from terrace.transforms.memory.lifetimes import spread

_LONGEST_COMPUTATION = 3
"""How many ops deep a size's computation is repeated in front of the loop."""


def hoist_allocations(aliases: Aliases, stays: Callable[[memref.Alloc], bool]) -> bool:
    """Move each allocation out of one loop, and tell whether any moved.

    `stays` names those that need not move if they live for one trip, as the arena will hold them.
    """
    moves: list[tuple[memref.Alloc, Operation, int]] = []
    ages: dict[Operation, Callable[[AnyValue], int | None]] = {}
    sources, unmanaged = aliases.sources(), aliases.unmanaged()
    for value in aliases.parents:
        op = value.owner
        if isinstance(op, memref.Alloc) and value not in unmanaged and (loop := _loop(op)):
            if loop not in ages:
                ages[loop] = _ages(sources, loop)
            age = ages[loop](value)
            if age is not None and (isinstance(loop, scf.For) if age else not stays(op)):
                moves.append((op, loop, age))
    for op, loop, age in moves:
        _move(op, loop, age)
    return bool(moves)


def _loop(op: memref.Alloc) -> Operation | None:
    """The innermost loop round `op`, if every trip of it would allocate the same size."""
    for outer in op.ancestors():
        if isinstance(outer, LOOPS):
            is_invariant = all(_is_invariant(size, outer) for size in op.operands)
            # Only an `scf.for` can tell beforehand whether its body will run.
            always_runs = isinstance(outer, scf.While) and op.ancestor_in(outer.before.entry)
            is_safe = always_runs or isinstance(outer, scf.For) or _is_like_another(op)
            return outer if is_invariant and is_safe and not op.symbol_operands else None
        # A size may be absurd unless the condition holds, and a branch may be a loop.
        if not isinstance(outer, CHOICES) or op.slots or len(outer.regions[0].blocks) > 1:
            return None
    return None


def _is_like_another(op: memref.Alloc) -> bool:
    """Whether its sizes are those of different dimensions of one buffer, and so are not absurd."""
    dims = [measured(size.owner) for size in op.dynamic_sizes if isinstance(size.owner, memref.Dim)]
    extents = {extent for extent in dims if extent}
    return len(extents) == len(op.dynamic_sizes) and len({x.value for x in extents}) <= 1


def _is_invariant(size: AnyValue, loop: Operation, depth: int = _LONGEST_COMPUTATION) -> bool:
    if not loop.defines(size):
        return True
    op = size.producer
    if op is None or op.regions or not is_harmless(op) or not depth:
        return False
    return all(_is_invariant(operand, loop, depth - 1) for operand in op.operands)


def _ages(
    sources: dict[AnyValue, list[AnyValue]], loop: Operation
) -> Callable[[AnyValue], int | None]:
    """For how many more trips the loop may carry a buffer, or None if there is no bound."""
    inner = {
        value: [] if value.block and value.block.parent is loop and not value.producer else flows
        for value in (v for op in loop.walk() for v in _defined(op, loop))
        if (flows := sources.get(value)) is not None
    }
    inner = {value: [v for v in flows if v in inner] for value, flows in inner.items()}
    if not isinstance(loop, scf.For):
        passed = spread((v for r in loop.regions for v in r.entry.terminator.operands), inner)
        return lambda value: None if value in passed else 0
    body = loop.body.entry
    flows_into = [spread([value], inner) for value in body.terminator.operands]

    def age(value: AnyValue) -> int | None:
        holders = [value]
        for trips in range(len(flows_into) + 1):
            slots = (i for i, flows in enumerate(flows_into) if not flows.isdisjoint(holders))
            if not (holders := [body.arguments[1 + slot] for slot in slots]):
                return trips
        return None

    return age


def _defined(op: Operation, loop: Operation) -> list[AnyValue]:
    arguments = [a for region in op.regions for block in region.blocks for a in block.arguments]
    return arguments if op is loop else [*arguments, *op.values]


def _move(op: memref.Alloc, loop: Operation, age: int) -> None:
    b = Builder.before(loop)
    b.location = op.location
    is_trusted = _is_like_another(op)
    for use in op.slots:
        size = _recomputed(b, use.value, loop)
        use.set(size if is_trusted else _zero_unless_needed(b, size, loop))
    buffers = [b.add(op.clone()).result for _ in range(age + 1)]
    if age:
        body = loop.regions[0].entry
        edit.append_operands(loop, buffers)
        for buffer in buffers:
            edit.append_result(loop, buffer.type)
        buffers = [body.add_argument(buffer.type) for buffer in buffers]
        edit.append_operands(body.terminator, [*buffers[1:], buffers[0]])
    op.replace(buffers[:1])


def _recomputed(b: Builder, value: AnyValue, loop: Operation) -> AnyValue:
    if not loop.defines(value):
        return value
    assert value.producer
    mapping = {operand: _recomputed(b, operand, loop) for operand in value.producer.operands}
    return b.add(value.producer.clone(mapping)).values[value.index]


def _zero_unless_needed(b: Builder, size: AnyValue, loop: Operation) -> AnyValue:
    """A loop that makes no trip may have an absurd size, which the allocation must not see."""
    zero = arith.constant(b, 0)
    size = b.add(arith.MaxSI(size, zero)).result
    if not isinstance(loop, scf.For):
        return size
    runs = b.add(arith.CmpI("ult" if loop.unsignedCmp else "slt", loop.lower, loop.upper))
    return b.add(arith.Select(runs.result, size, zero)).result
