"""Common subexpression elimination, and one copy of each constant at the top of its function.

An op is replaced by an equal one that dominates it. Ops with regions are equal if their bodies are
the same but for names. A read equals an earlier one of its block only if nothing was written in
between. A repeated assertion goes, as the first would have stopped the program. Nothing is shared
between a `gpu.launch` and the code round it, since that would undo sinking.
"""

from collections.abc import Hashable
from functools import cached_property

from terrace.dialects import arith, bufferization, cf, gpu, linalg, tensor, vector
from terrace.ir import AnyValue, Block, Effects, Operation, Region, Trait
from terrace.ir.dominance import immediate_dominators, reverse_postorder
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import erase_dead

Known = dict[Hashable, Operation]

_REPEATABLE = Effects.PARTIAL | Effects.FAULT | Effects.READ
_CLOBBERING = Effects.WRITE | Effects.FREE | Effects.OUTPUT


@define_pass("cse")
def cse(module: Operation, options: NoOptions, context: Context) -> None:
    """Replace each op by an equal one that dominates it, and delete dead ops."""
    erase_dead(module)
    hoist_constants(module)
    for region in module.regions:
        _visit_region(region, {})


def _is_sealed(op: Operation) -> bool:
    """Whether the op's regions are to share nothing new with what is outside."""
    return Trait.ISOLATED in op.traits or isinstance(op, gpu.Launch) or op.effects == Effects.ANY


def hoist_constants(root: Operation) -> bool:
    """Leave one of each constant, at the top of its function. Tell whether any were merged."""
    merged = False
    scopes = [region for region in root.regions if region.blocks]
    for scope in scopes:
        constants: dict[Hashable, Operation] = {}
        pending = [op for block in reversed(scope.blocks) for op in reversed(block)]
        while pending:
            op = pending.pop()
            if isinstance(op, arith.Constant):
                if (first := constants.setdefault(_key(op), op)) is not op:
                    op.replace(first.values)
                    merged = True
            elif op.regions and _is_sealed(op):
                scopes += (region for region in op.regions if region.blocks)
            else:
                blocks = [block for region in op.regions for block in region.blocks]
                pending += (inner for block in reversed(blocks) for inner in reversed(block))
        for op in reversed(constants.values()):
            scope.entry.insert(op.detach(), before=scope.entry.first)
    return merged


def _visit_region(region: Region, known: Known) -> None:
    """`known` holds the ops that dominate the region, and is left as it was."""
    outside = len(known)
    dominators = immediate_dominators(region) if len(region.blocks) > 1 else {}
    dominated: dict[Block | None, list[Block]] = {}
    for block in reverse_postorder(region):
        dominated.setdefault(dominators.get(block), []).append(block)
    pending = [(block, outside) for block in dominated.get(None, ())]
    while pending:
        block, dominating = pending.pop()
        _forget(known, dominating)
        _visit_block(block, known)
        pending += [(each, len(known)) for each in reversed(dominated.get(block, []))]
    _forget(known, outside)


def _forget(known: Known, kept: int) -> None:
    while len(known) > kept:
        known.popitem()


def _visit_block(block: Block, known: Known) -> None:
    reads: dict[Hashable, Operation] = {}
    local: dict[Hashable, Operation] = {}
    for op in block:
        for region in () if isinstance(op, vector.Mask) else op.regions:  # Its op means less there.
            _visit_region(region, {} if _is_sealed(op) else known)
        effects = op.all_effects()
        if effects & _CLOBBERING:
            reads.clear()
        if effects not in _REPEATABLE or (op is block.last and Trait.TERMINATOR in op.traits):
            continue
        if isinstance(op, arith.Constant | bufferization.ToBuffer):  # A buffer may be written to.
            continue
        # An empty tensor stays in its block: a task's scratch must not become the whole loop's.
        table = reads if Effects.READ in effects else local if type(op) is tensor.Empty else known
        if (first := table.setdefault(_key(op), op)) is not op:
            op.replace(first.values)


def _key(op: Operation) -> Hashable:
    if isinstance(op, cf.Assert):
        return op.condition
    if isinstance(op, linalg.LoopIndex):
        return op.enclosing(linalg.Structured), op.dim
    operands = frozenset(op.operands) if Trait.COMMUTATIVE in op.traits else tuple(op.operands)
    return _signature(op), operands, _Bodies(op) if op.regions else ()


def _signature(op: Operation) -> Hashable:
    types = tuple([value.type for value in op.values])
    properties, attributes = frozenset(op.properties.items()), frozenset(op.attributes.items())
    return op.name, op.segments, types, properties, attributes


class _Bodies:
    """A key for an op's regions. It reads them all only when another key is otherwise equal."""

    def __init__(self, op: Operation) -> None:
        self._op = op

    @cached_property
    def _contents(self) -> Hashable:
        return _contents(self._op)

    def __hash__(self) -> int:
        blocks = dict.fromkeys(block for region in self._op.regions for block in region.blocks)
        used = [use.value for block in blocks for inner in block for use in inner.slots]
        return hash((len(used), *[value for value in used if value.block not in blocks]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bodies) and self._contents == other._contents


def _contents(op: Operation) -> Hashable:
    """All that is inside an op, with numbers in place of the values and blocks defined there."""
    ops = op.walk()
    blocks = [block for inner in ops for region in inner.regions for block in region.blocks]
    defined = [
        *blocks,
        *(x for b in blocks for x in b.arguments),
        *(x for o in ops for x in o.values),
    ]
    numbers: dict[AnyValue | Block | None, int] = {x: i for i, x in enumerate(defined)}
    return (
        tuple(len(region.blocks) for inner in ops for region in inner.regions),
        tuple(tuple(argument.type for argument in block.arguments) for block in blocks),
        tuple(
            (
                _signature(inner),
                *(numbers.get(x, x) for x in (inner.block, *inner.operands, *inner.successors)),
            )
            for inner in ops[1:]
        ),
    )
