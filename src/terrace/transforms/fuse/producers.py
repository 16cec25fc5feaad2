"""Rules that move an elementwise op into the body of its consumer, across reshapes too."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from terrace.analysis import nests
from terrace.dialects import linalg, tensor
from terrace.dialects.mixed import Index, Reassociation
from terrace.ir import AnyValue, Builder, Effects, Use
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.rewrite import Rules
from terrace.transforms.structured import build, loops, operands

INLINE, SPLIT, MERGE = Rules(), Rules(), Rules()
_LARGEST_BODY = 300
"""In ops."""


def _should_inline(op: linalg.Generic, read: AffineMap, value: AnyValue, sole: bool) -> bool:
    """Whether computing `value` where `op` reads it is right, and no more work than storing it."""
    producer = value.owner
    if not isinstance(producer, linalg.Generic) or producer.block is not op.block:
        return False
    if not (nests.is_elementwise(producer) and nests.is_regular(op)):
        return False
    work = nests.computation(producer)
    once = sole and sum(len(result.uses) for result in producer.results) == 1
    if Effects.FAULT in producer.all_effects():
        # Each assertion must still run, so the consumer must read every element.
        every = read.is_permutation and not nests.is_contraction(op)
        return once and every and len(work) + len(nests.computation(op)) <= _LARGEST_BODY
    if len(producer.inputs) <= 1 and all(isinstance(inner, nests.WIDENINGS) for inner in work):
        return not (nests.is_contraction(op) and (not producer.inputs or len(work) > 1))
    # A contraction too may read each element only once, as a product with a vector does.
    return once and read.is_permutation and len(work) + len(nests.computation(op)) <= _LARGEST_BODY


def try_inline(op: linalg.Generic, use: Use) -> bool:
    producer = use.value.owner
    pays = _should_inline(op, op.maps[use.index], use.value, sole=True)
    if not pays or not operands.can_inline(op, use):
        return False
    operands.inline_producer(op, use)
    if isinstance(producer, linalg.Generic) and not any(r.uses for r in producer.results):
        producer.erase()  # Even one with assertions: they have moved into `op`.
    return True


@INLINE.rule(linalg.Generic)
def inline_producers(op: linalg.Generic, b: Builder) -> Literal[True] | None:
    """g(f(x)) with f's result stored is g(f(x)) with nothing stored."""
    changed = None
    while any(try_inline(op, use) for use in op.uses(linalg.Generic.inputs)):
        changed = True
    return changed


def _loops_of(read: AffineMap, groups: Reassociation) -> list[list[int]] | None:
    """The loops that index each group of several dimensions, if they are plain loops."""
    runs = [[read.results[dim] for dim in group] for group in groups if len(group) > 1]
    plain = [[e.position for e in run if isinstance(e, Dim)] for run in runs]
    return plain if groups and list(map(len, plain)) == list(map(len, runs)) else None


@SPLIT.rule(linalg.Generic)
def split_to_inline(op: linalg.Generic, b: Builder) -> Literal[True] | None:
    """g(collapse(f(x))) is collapse(g(f(x))), if g's loops are split to match."""
    for use in op.uses(linalg.Generic.inputs):
        reshape, read = use.value.owner, op.maps[use.index]
        if not isinstance(reshape, tensor.CollapseShape) or read.positions is None:
            continue
        source = reshape.src
        if 1 in source.type.shape or not _should_inline(op, read, source, len(use.value.uses) == 1):
            continue
        sizes = build.declared_sizes(Builder.before(reshape), source)
        splits: dict[int, Sequence[Index]] = {
            loop: [sizes[dim] for dim in group]
            for loop, group in zip(read.positions, reshape.reassociation, strict=True)
            if len(group) > 1
        }
        if all(loops.can_split(op, loop, sizes) for loop, sizes in splits.items()):
            position = use.index
            new, results = loops.split_loops(op, b, splits)
            op.replace(results)
            expanded = new.slots[position].value.producer
            new.slots[position].set(source)
            for dead in expanded, reshape:
                if dead and not dead.values[0].uses:
                    dead.erase()
            inline_producers(new, b)
            return True
    return None


@SPLIT.rule(tensor.ExpandShape)
def split_broadcast(op: tensor.ExpandShape, b: Builder) -> Literal[True] | None:
    """expand(broadcast(x)) is a broadcast, which a reduction can start from without storing it."""
    producer, (use, *others) = op.src.owner, op.result.uses or [None]
    if not isinstance(producer, linalg.Generic) or others or len(op.src.uses) > 1:
        return None
    starts = use and isinstance(use.op, linalg.Generic) and use.index >= len(use.op.inputs)
    if not (starts and nests.only_moves(producer) and producer.maps[-1].is_identity):
        return None
    shape = op.result.type.shape
    splits: dict[int, Sequence[Index]] = {
        loop: [shape[dim] for dim in group]
        for loop, group in enumerate(op.reassociation)
        if len(group) > 1
    }
    if not splits or 1 in shape or not op.result.type.is_static:
        return None
    if not all(loops.can_split(producer, loop, sizes) for loop, sizes in splits.items()):
        return None
    producer.replace(loops.split_loops(producer, Builder.before(producer), splits)[1])
    return True


def _merged(op: linalg.Generic, runs: list[list[int]] | None) -> Sequence[AnyValue] | None:
    pairs = [pair for run in runs or () for pair in pairwise(run)]
    if runs and nests.is_regular(op) and all(loops.can_merge(op, *pair) for pair in pairs):
        return loops.merge_loops(op, Builder.before(op), runs)
    return None


@MERGE.rule(linalg.Generic)
def merge_below_expansion(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """g(expand(f(x))) is expand(g(f(x))), if g's loops can be merged to match."""
    for value, read in nests.inputs(op):
        reshape = value.owner
        if (
            isinstance(reshape, tensor.ExpandShape)
            and isinstance(reshape.src.owner, linalg.Generic)
            and (results := _merged(op, _loops_of(read, reshape.reassociation)))
        ):
            return results
    return None


@MERGE.rule(tensor.CollapseShape)
def merge_above_collapse(op: tensor.CollapseShape, b: Builder) -> Literal[True] | None:
    """collapse(f(x)) is f(collapse(x)), if f's loops can be merged to match."""
    if not isinstance(producer := op.src.owner, linalg.Generic):
        return None
    written = nests.outputs(producer)[op.src.index].map
    if not (results := _merged(producer, _loops_of(written, op.reassociation))):
        return None
    producer.replace(results)
    return True


@MERGE.rule(linalg.Generic)
def merge_contraction(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """Longer loops leave fewer remainders, as when a 1x1 convolution becomes a matmul."""
    return _merged(op, loops.mergeable_runs(op)) if nests.is_contraction(op) else None
