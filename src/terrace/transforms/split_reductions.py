"""Give a long reduction with few outputs a parallel loop of its own.

It takes the reductions that fusion left alone. The number of parts depends on the shape only, so
the result is the same on any number of cores. A strict context keeps what would round differently.

    %s = sum over n of %x[n]    =>      %parts = sum over q of %x[p * Q + q], for each p
                                        %s = sum over p of %parts[p]
"""

import math
from collections.abc import Sequence

from terrace.analysis import nests
from terrace.analysis.nests import Access, Combiner
from terrace.dialects import linalg
from terrace.dialects.builtin import Module
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import DYNAMIC, element_type
from terrace.transforms.indices import sizes_of
from terrace.transforms.schedule.groups import Group, host_blocks, recorded_groups
from terrace.transforms.schedule.lanes import register_tile
from terrace.transforms.schedule.tasks import ONE_TASK
from terrace.transforms.simplify.constants import constant_elements
from terrace.transforms.structured import build, loops, tiles
from terrace.transforms.structured.combiners import combine, neutral
from terrace.transforms.structured.tiles import Span

_MOST_PARTS = 32
_SHORTEST_PART = 128
_MOST_GPU_PARTS = 512
_GPU_THREADS, _GPU_TEAM, _SHORTEST_GPU_PART = 1 << 18, 512, 64
"""The threads that fill a GPU, those that share one row, and the fewest terms for each."""
_FEW_ROWS, _FEW_COLUMNS = 8, 4096
"""Outputs that are too few to share out: each of a row of its own, or side by side in memory."""


@define_pass("split-reductions", reassociates=True)
def split_reductions(module: Module, options: NoOptions, context: Context) -> None:
    """Cut long reductions with few outputs into parts that run in parallel."""
    for block in host_blocks(module):
        for op in [group.last for group in recorded_groups(block) if _is_alone(group)]:
            combiners = nests.combiners(op)
            if not combiners or (context.strict and any(each.rounds for each in combiners)):
                continue
            if (parts := _parts(op, context)) > 1:
                message = f"it has too few outputs for the cores, so it runs in {parts} parts"
                context.remarks.append(Remark("tiling", op.location, message))
                op.replace(_split(op, parts))


def _is_alone(group: Group) -> bool:
    """Whether all that comes before its last member is what that starts from."""
    return all(nests.only_moves(op) for op in group.members if op is not group.last)


def _parts(op: linalg.Generic, context: Context) -> int:
    sizes, reductions = nests.loop_sizes(op), nests.loops(op, linalg.REDUCTION)
    if DYNAMIC in sizes or not reductions or nests.granules(op).get(reductions[0]) != 1:
        return 1
    if any(map(constant_elements, op.inputs)) or not loops.can_split(op, reductions[0], [1, 1]):
        return 1  # Packed weights are read in order however narrow a task is.
    outputs = math.prod(sizes[loop] for loop in nests.loops(op, linalg.PARALLEL))
    if context.gpu:
        return _parts_on_gpu(op, outputs)
    by_rows = register_tile(op, context.target, context.strict).lanes in reductions
    if outputs > (_FEW_ROWS if by_rows else _FEW_COLUMNS):
        return 1
    work = math.prod(sizes)
    length = sizes[reductions[0]]
    return min(_MOST_PARTS, length // 2, work // max(outputs * _SHORTEST_PART, 2 * ONE_TASK))


def _parts_on_gpu(op: linalg.Generic, outputs: int) -> int:
    """Many threads share a row that is contiguous, and one takes any other."""
    sizes, reductions = nests.loop_sizes(op), nests.loops(op, linalg.REDUCTION)
    largest = max(nests.accesses(op), key=lambda access: math.prod(access.shape))
    by_rows = any(set(last.dims) & set(reductions) for last in largest.map.results[-1:])
    team = _GPU_TEAM if by_rows else 1
    worth = math.prod(sizes[loop] for loop in reductions) // (team * _SHORTEST_GPU_PART)
    if worth < 4 or nests.is_contraction(op):
        return 1
    return min(
        worth, _GPU_THREADS // max(outputs * team, 1), sizes[reductions[0]] // 2, _MOST_GPU_PARTS
    )


def _split(op: linalg.Generic, parts: int) -> Sequence[AnyValue]:
    b, loop = Builder.before(op), nests.loops(op, linalg.REDUCTION)[0]
    length = nests.loop_sizes(op)[loop]
    even = length - length % parts

    def stretch(start: int, end: int, outputs: Sequence[AnyValue]) -> linalg.Generic:
        box = {loop: Span(start, end - start)} if end - start < length else {}
        values = [tiles.part_of(b, access, box) for access in nests.inputs(op)]
        return tiles.restricted(b, op, box, [*values, *outputs])

    main = stretch(0, even, op.outputs)
    nest, _ = loops.split_loops(main, b, {loop: [parts, even // parts]})
    main.erase()
    combiners = nests.combiners(op) or []
    partial = _in_parallel(nest, loop, parts, combiners, b)
    totals = [_total(b, *each) for each in zip(combiners, partial, op.outputs, strict=True)]
    return stretch(even, length, totals).results if even < length else totals


def _in_parallel(
    op: linalg.Generic, loop: int, parts: int, combiners: Sequence[Combiner], b: Builder
) -> Sequence[AnyValue]:
    """Give each trip of a reduction loop results of its own."""
    outs: list[Access] = []
    for (value, written), combiner in zip(nests.outputs(op), combiners, strict=True):
        dest = build.empty(b, [parts, *sizes_of(b, value)], element_type(value.type))
        wider = AffineMap.of(written.dims, [Dim(loop), *written.results])
        outs.append(Access(build.fill(b, neutral(b, combiner), dest), wider))
    iterators = [linalg.PARALLEL if i == loop else kind for i, kind in enumerate(op.iterators)]
    new = build.generic(b, nests.inputs(op), outs, iterators, op.body.take())
    op.erase()
    return new.results


def _total(b: Builder, combiner: Combiner, partial: AnyValue, start: AnyValue) -> AnyValue:
    source = build.whole(partial)
    rank = source.map.dims
    out = Access(start, AffineMap.selecting(rank, range(1, rank)))
    iterators = [linalg.REDUCTION, *[linalg.PARALLEL] * (rank - 1)]
    op = build.generic(
        b, [source], [out], iterators, lambda b, x: [combine(b, combiner, x[1], x[0])]
    )
    return op.results[0]
