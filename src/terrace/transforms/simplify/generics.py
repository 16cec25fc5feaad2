"""Rules that rid a generic op of the operands, results and loops that it does not need."""

from collections.abc import Sequence
from typing import Literal

from terrace.analysis import nests
from terrace.analysis.parts import before_cast, is_part_of_tensor
from terrace.dialects import arith, linalg, tensor
from terrace.dialects.linalg.structured import shape_of
from terrace.ir import AnyValue, Builder, Effects, Operation
from terrace.ir.affine import Dim, Expr
from terrace.ir.attributes import Elements
from terrace.ir.rewrite import Rules, erase_dead
from terrace.ir.types import DYNAMIC, IntegerType, RankedTensorType
from terrace.transforms.simplify.reshapes import Reshape
from terrace.transforms.structured import build, operands
from terrace.transforms.structured.loops import drop_unit_dims, reindexed

GENERICS = Rules()


@GENERICS.rule(linalg.Generic)
def skip_empty_nest(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """A nest with no trips leaves its outputs as they were."""
    return op.outputs if 0 in nests.loop_sizes(op) and nests.is_on_tensors(op) else None


@GENERICS.rule(linalg.Generic)
def see_through_casts(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """An operand whose sizes a cast has only forgotten is better read before the cast."""
    sources = [before_cast(use.value) for use in op.slots]
    if sources == op.operands or not nests.is_on_tensors(op):
        return None
    new = list(map(nests.Access, sources, op.maps))
    # Sizes that disagree must fail their check at run time, and not make the op invalid now.
    sizes: dict[Expr, int] = {}
    for access in new:
        for expr, size in zip(access.map.results, access.shape, strict=True):
            if size != DYNAMIC and sizes.setdefault(expr, size) != size:
                return None
    last = [sizes.get(Dim(loop), 1) - 1 for loop in range(len(op.iterators))]
    corners = [0] * len(last), last
    if any(not 0 <= e.evaluate(at) < size for e, size in sizes.items() for at in corners):
        return None
    known = reindexed(op, b, [Dim(loop) for loop in range(len(last))], op.iterators, new)
    return [
        value if value.type is result.type else b.add(tensor.Cast(value, result.type)).result
        for value, result in zip(known.results, op.results, strict=True)
    ]


@GENERICS.rule(linalg.Generic)
def drop_units(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """Dimensions of size 1 only hide that two ops walk the same elements."""
    has_units = any(1 in shape_of(use.value.type) for use in op.slots)
    return drop_unit_dims(op, b) if has_units and nests.is_on_tensors(op) else None


@GENERICS.rule(linalg.Generic)
def order_loops(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """Parallel loops may nest in any order, so they take that of the first output's dimensions."""
    written = op.maps[len(op.inputs)].positions if op.outputs else None
    if written is None or list(written) == sorted(written) or not nests.is_regular(op):
        return None
    moved = dict(zip(written, sorted(written), strict=True))
    indices = [Dim(moved.get(loop, loop)) for loop in range(len(op.iterators))]
    permuted = [
        nests.Access(v, each.substitute(indices, len(indices))) for v, each in nests.accesses(op)
    ]
    return reindexed(op, b, indices, op.iterators, permuted).results


def uniform_value(value: AnyValue, b: Builder) -> AnyValue | None:
    """The scalar that every element of a tensor equals, if that is plain to see."""
    while isinstance(op := value.owner, Reshape):
        value = op.src
    if isinstance(op, arith.Constant) and isinstance(op.value, Elements):
        splat = op.value.splat
        if not splat or (isinstance(splat.type, IntegerType) and splat.type.signedness):
            return None  # A scalar constant must be signless.
        return b.add(arith.Constant.of(splat)).result
    if isinstance(op, linalg.Generic) and not op.inputs and nests.only_moves(op):
        scalar = op.body.entry.terminator.operands[0]
        if not op.defines(scalar):
            return scalar
        return (
            b.add(scalar.owner.clone()).values[0] if isinstance(scalar.owner, Operation) else None
        )
    return None


@GENERICS.rule(linalg.Generic)
def prune_inputs(op: linalg.Generic, b: Builder) -> Literal[True] | None:
    """Scalars and uniform tensors move into the body; repeated and unread inputs go."""
    ins, changed = nests.inputs(op), None
    firsts = {access: position for position, access in reversed(list(enumerate(ins)))}
    for position in reversed(range(len(ins))):
        value, element = ins[position].value, op.body.entry.arguments[position]
        if element.uses:
            if (first := firsts[ins[position]]) < position:
                same = op.body.entry.arguments[first]
            elif nests.is_number(value.type):
                same = value
            else:
                same = uniform_value(value, b) if isinstance(value.type, RankedTensorType) else None
            if same:
                element.replace_uses(same)
                changed = True
        if not element.uses and op.results and operands.can_remove(op, position):
            operands.remove_input(op, position)
            changed = True
    return changed


@GENERICS.rule(linalg.Generic)
def prune_results(op: linalg.Generic, b: Builder) -> Literal[True] | None:
    """An unused result goes if no other depends on it, as the index of a softmax's maximum."""
    if len(op.results) < 2 or all(r.uses for r in op.results) or not nests.is_regular(op):
        return None
    block, count = op.body.entry, len(op.inputs)
    yielded = block.terminator.operands
    kept = [i for i, result in enumerate(op.results) if result.uses]
    pending = [yielded[i] for i in kept]
    pending += (
        v for inner in op.walk()[1:] if Effects.FAULT in inner.effects for v in inner.operands
    )
    pending += (v for inner in block if inner.regions for v in (*inner.operands, *inner.captures()))
    needed: set[AnyValue] = set()
    while pending:
        if (value := pending.pop()) not in needed and value.block is block:
            needed.add(value)
            if value.producer:
                pending += value.producer.operands
            elif value.index >= count:
                kept.append(value.index - count)
                pending.append(yielded[value.index - count])
    kept = sorted(set(kept))
    if len(kept) in (0, len(op.results)):
        return None
    outs = nests.outputs(op)
    block.terminator.set_operands([yielded[i] for i in kept], [len(kept)])
    erase_dead(op)
    for i in reversed(range(len(outs))):
        if i not in kept:
            block.erase_argument(count + i)
    new = build.generic(b, nests.inputs(op), [outs[i] for i in kept], op.iterators, op.body.take())
    for i, result in zip(kept, new.results, strict=True):
        op.results[i].replace_uses(result)
    op.erase()
    return True


@GENERICS.rule(linalg.Generic)
def forward_copy(op: linalg.Generic, b: Builder) -> AnyValue | None:
    """An unchanged copy of a tensor is that tensor, unless it is there to fill a slice."""
    if len(op.inputs) != 1 or op.maps[0] is not op.maps[-1] or not nests.only_moves(op):
        return None
    copies = op.body.entry.terminator.operands == op.body.entry.arguments[:1]
    same = copies and op.inputs[0].type is op.results[0].type
    return op.inputs[0] if same and isinstance(op.outputs[0].owner, tensor.Empty) else None


@GENERICS.rule(linalg.Generic)
def forget_unread_outputs(op: linalg.Generic, b: Builder) -> Literal[True] | None:
    """What is wholly overwritten need not be computed, and a uniform start is a fill."""
    changed = None
    for use in op.uses(linalg.Generic.outputs):
        old = use.value.owner
        if isinstance(old, linalg.Generic | arith.Constant) and nests.is_elementwise(op):
            if not is_part_of_tensor(_first_destination(use.value)):
                use.set(build.empty_like(b, use.value))
                changed = True
        elif (
            isinstance(old, arith.Constant | Reshape)
            and nests.is_regular(op)
            and (scalar := uniform_value(use.value, b))
        ):
            use.set(build.fill(b, scalar, build.empty_like(b, use.value)))
            changed = True
    return changed


def _first_destination(value: AnyValue) -> AnyValue:
    while isinstance(value.owner, linalg.Generic):
        value = value.owner.outputs[value.index]
    return value
