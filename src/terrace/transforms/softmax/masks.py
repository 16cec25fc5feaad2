"""Letting an attention skip the last columns of rows in which a mask hides them.

A hidden score is minus infinity, its power is 0, and that adds nothing to any sum, provided that
nothing is NaN or overflows on the way. So the operands are measured at run time, and if any is
huge or not finite, no column is skipped. The op that masks gets one more input, which it does not
read: for each row, how many columns count. `tile` stops each task at the largest of its rows'.
"""

import math
from collections.abc import Sequence

import numpy as np

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.analysis.softmax import Softmax, start_of
from terrace.dialects import arith, linalg
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder, Effects
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.attributes import IntegerAttr
from terrace.ir.pipeline import Context
from terrace.ir.types import F32, I32, element_type
from terrace.transforms.indices import size_of
from terrace.transforms.schedule.groups import LIVE, Group
from terrace.transforms.simplify.constants import constant_elements, fold_generic
from terrace.transforms.structured import build, operands

_FEWEST_COLUMNS = 256
"""In shorter rows, measuring the operands costs about what skipping saves."""
_LARGEST_SCALE = 2.0**8
_MOST_SCALES = 2
_LARGEST_SQUARES = 2.0**48
"""With all the scales, a score stays below 2**96: adding it cannot change whether a sum of masks
overflows to minus infinity."""


def skip_masked_columns(
    softmax: Softmax, second: linalg.Generic, group: Group, context: Context
) -> None:
    masking, (column,) = softmax.scores.owner, nests.loops(softmax.top, linalg.REDUCTION)
    if not isinstance(masking, linalg.Generic) or masking not in group.members:
        return
    first = _masked_product(masking, group)
    if not first or nests.nominal(nests.loop_sizes(masking)[column]) < _FEWEST_COLUMNS:
        return
    if not _only_attention_reads_columns(softmax, second, group):
        return
    values = [v for v in (*first.inputs, *second.inputs) if v is not softmax.powers.results[0]]
    sources = list(dict.fromkeys(map(_unscaled, values)))
    masks = [value for value in masking.inputs if value.owner is not first]
    if any(value.owner in group.members for value in (*sources, *masks)):
        return
    if any(element_type(value.type) is not F32 for value in (*sources, softmax.scores)):
        return
    for member in list(group.members)[:-1]:  # Behind all that is to be measured.
        member.move_before(group.last)
    b = Builder.before(masking)
    if not (counts := _live_columns(masking, first, column, b)):
        return
    squares = [_sum_of_squares(value, b) for value in sources]

    def guarded(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        count, limit = elements[0], arith.constant(b, _LARGEST_SQUARES, F32)
        for total in elements[1:-1]:
            small = b.add(arith.CmpF("olt", total, limit)).result
            count = b.add(arith.Select(small, count, arith.constant(b, 2**31 - 1, I32))).result
        return [count]

    rows = build.whole(counts.value)
    ins = [rows, *(Access(total, AffineMap.of(rows.map.dims, [])) for total in squares)]
    dest = build.whole(build.empty_like(b, rows.value))
    live = build.generic(b, ins, [dest], [linalg.PARALLEL] * rows.map.dims, guarded).results[0]
    operands.add_input(masking, Access(live, counts.map))
    masking.attributes[LIVE] = IntegerAttr(column)
    message = "tasks skip the last columns that this mask hides, unless an operand is not finite"
    context.remarks.append(Remark("tiling", masking.location, message))


def _only_attention_reads_columns(softmax: Softmax, second: linalg.Generic, group: Group) -> bool:
    """All members that walk the columns stop early, which another sum or an assertion must not."""
    (column,) = nests.loops(softmax.top, linalg.REDUCTION)
    walking, own = group.loops_in_step(softmax.top, column), (softmax.top, softmax.total, second)
    return walking is not None and all(
        op in own or (op.iterators[loop] == linalg.PARALLEL and not op.all_effects())
        for op, loop in walking.items()
    )


def _scales(op: object, value: AnyValue) -> bool:
    """Whether `op` multiplies or divides `value` by a constant of moderate size."""
    if not isinstance(op, arith.MulF | arith.DivF):
        return False
    swapped = op.name == arith.MulF.name and op.rhs is value
    scale = arith.constant_number(op.lhs if swapped else op.rhs)
    return scale is not None and 1 / _LARGEST_SCALE <= abs(scale) <= _LARGEST_SCALE


def _unscaled(value: AnyValue) -> AnyValue:
    """What `value` was moved or scaled from, which is cheaper to reach and as good to measure."""
    scales = 0
    while isinstance(op := value.owner, linalg.Generic) and len(op.inputs) == len(op.results) == 1:
        element, work = op.body.entry.arguments[0], nests.computation(op)
        last = work[-1].values[0] if work and work[-1].values else element
        scales += len(work)
        if not nests.is_elementwise(op) or op.body.entry.terminator.operands[0] is not last:
            break
        if scales > _MOST_SCALES or len(work) > 1 or not all(_scales(w, element) for w in work):
            break
        value = op.inputs[0]
    return value


def _masked_product(masking: linalg.Generic, group: Group) -> linalg.Generic | None:
    """The contraction whose result `masking` only scales, adds to and replaces."""
    products = [v.owner for v in masking.inputs if v.owner in group.members]
    first = products[0] if len(products) == 1 else None
    if not isinstance(first, linalg.Generic) or not nests.is_contraction(first):
        return None
    plain = nests.is_elementwise(masking) and masking.all_effects() == Effects.PURE
    if not (plain and masking.maps[-1].is_identity and len(masking.results) == 1):
        return None
    score, scales = masking.body.entry.arguments[masking.inputs.index(first.results[0])], 0
    while len(score.uses) == 1:
        (step,) = score.users
        if step is masking.body.entry.terminator:
            return first if start_of(first) == 0 and scales <= _MOST_SCALES else None
        scales += not isinstance(step, arith.AddF | arith.Select)
        if not isinstance(step, arith.AddF | arith.Select) and not _scales(step, score):
            break
        score = step.values[0]
    return None


def _live_columns(
    masking: linalg.Generic, first: linalg.Generic, column: int, b: Builder
) -> Access | None:
    """For each row of the mask, one more than the last column that it does not hide.

    None, if there is no mask, if it is as large as the scores, or if it is known to hide little.
    """
    masks = [access for access in nests.inputs(masking) if access.value.owner is not first]
    loops = sorted({loop for mask in masks for loop in mask.map.used_dims})
    count, sizes = len(masking.iterators), nests.loop_sizes(masking)
    indices = [Dim(loops.index(i)) if i in loops else 0 for i in range(count)]
    ins = [Access(value, each.substitute(indices, len(loops))) for value, each in masks]
    constant = all(constant_elements(mask.value) for mask in masks)
    if column not in loops or not nests.bounds_all_loops((a.map for a in ins), len(loops)):
        return None
    if masking.find(linalg.LoopIndex) or (len(loops) == count and not constant):
        return None

    def extend(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        given, zero = iter(elements), arith.constant(b, 0, F32)
        arguments = [zero if value.owner is first else next(given) for value in masking.inputs]
        (score,) = b.inline(masking.body.entry, [*arguments, zero])
        hidden = b.add(arith.CmpF("oeq", score, arith.constant(b, -math.inf, F32))).result
        reach = build.loop_expression(b, Dim(loops.index(column)) + 1)
        reach = b.add(arith.IndexCast(reach, I32)).result
        reach = b.add(arith.Select(hidden, arith.constant(b, 0, I32), reach)).result
        return b.add(arith.MaxSI(reach, elements[-1])).values

    rows = [loop for loop in loops if loop != column]
    bounds = {expr: (v, dim) for v, each in masks for dim, expr in enumerate(each.results)}
    dest = build.empty(b, [size_of(b, *bounds[Dim(loop)]) for loop in rows], I32)
    # At least one column counts, so that a row's NaN or infinity shows as it would have.
    start = build.fill(b, arith.constant(b, 1, I32), dest)
    out = Access(start, AffineMap.selecting(len(loops), map(loops.index, rows)))
    kinds = [linalg.REDUCTION if loop == column else linalg.PARALLEL for loop in loops]
    op = build.generic(b, ins, [out], kinds, extend)
    (counts,) = fold_generic(op, b) or op.results
    known = constant_elements(counts)
    if known and np.mean(known.array()) > 0.9 * sizes[column]:
        return None
    return Access(counts, AffineMap.selecting(count, rows))


def _sum_of_squares(value: AnyValue, b: Builder) -> AnyValue:
    def add(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        square = b.add(arith.MulF(elements[0], elements[0])).result
        return b.add(arith.AddF(elements[1], square)).values

    read, zero = build.whole(value), arith.constant(b, 0, F32)
    out = Access(build.fill(b, zero, build.empty(b, [], F32)), AffineMap.of(read.map.dims, []))
    return build.generic(b, [read], [out], [linalg.REDUCTION] * read.map.dims, add).results[0]
