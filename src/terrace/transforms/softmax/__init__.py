"""Give a softmax fewer and cheaper passes over its rows, above all between two contractions.

Requires groups. NaN, infinities and rows that are all minus infinity give what they gave. Only one
step rounds differently, and a strict context leaves it out: where a contraction follows, its
result is divided in place of its input, as an attention with a running maximum does.

    %p = exp(%x - max(%x))                  %p = exp(%x - maxnum(%x))
    %y = matmul(%p / sum(%p), %v)     =>    %y = matmul(%p, %v) / sum(%p)
"""

import math

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.analysis.softmax import (
    Softmax,
    along_rows,
    softmax_ending_in,
    source,
    start_of,
)
from terrace.dialects import arith, linalg
from terrace.dialects.builtin import Module
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import erase_dead, is_dead
from terrace.ir.types import DYNAMIC, F32, F64
from terrace.transforms.schedule.groups import Group, host_blocks, recorded_groups
from terrace.transforms.softmax.masks import skip_masked_columns
from terrace.transforms.structured import build, operands


@define_pass("shorten-softmax", reassociates=True)
def shorten_softmax(module: Module, options: NoOptions, context: Context) -> None:
    """Drop passes of a softmax, divide after its contraction, and skip what a mask hides."""
    for block in () if context.gpu else host_blocks(module):
        for position, group in enumerate(recorded_groups(block)):
            for op in list(group.members):
                found = op.block and softmax_ending_in(op)
                if found and all(
                    each in group.members
                    for each in (found.top, found.powers, found.total, found.shares)
                ):
                    _shorten(found, group, context)
            group.renumber(position)
    erase_dead(module)


def _shorten(softmax: Softmax, group: Group, context: Context) -> None:
    # A NaN reaches all of its row through the sum, so the maximum need not carry it.
    (maximum,) = softmax.top.find(arith.MaximumF)
    maximum.replace(Builder.before(maximum).add(arith.MaxNumF(maximum.lhs, maximum.rhs)).values)
    _drop_test_for_empty_rows(softmax)
    # No difference is above 0. Saying so costs less than the exponential's test for overflow.
    b, (use,) = Builder.after(softmax.subtract), softmax.subtract.result.uses
    use.set(b.add(arith.MinimumF(use.value, arith.constant(b, 1, use.value.type))).result)
    product = None if context.strict else _divide_afterwards(softmax, group)
    for op in reversed(list(group.members)):
        if is_dead(op):
            del group.members[op]
            op.erase()
    if product:
        message = "the softmax divides the result of this contraction, in place of its input"
        context.remarks.append(Remark("fusion", product.location, message))
        skip_masked_columns(softmax, product, group, context)


def _unless(value: AnyValue, unwanted: float, instead: float, b: Builder) -> AnyValue:
    test = b.add(arith.CmpF("oeq", value, arith.constant(b, unwanted, value.type))).result
    return b.add(arith.Select(test, arith.constant(b, instead, value.type), value)).result


def _drop_test_for_empty_rows(softmax: Softmax) -> None:
    """PyTorch's attention gives zeros for a row that is all minus infinity, and looks for such
    rows in a pass of its own. Shifting them by 0, and dividing their sum of 0 by 1, does the same.
    """
    shares, (choice, *others) = softmax.shares, softmax.divide.result.users or [None]
    if others or not isinstance(choice, arith.Select) or len(choice.condition.uses) > 1:
        return
    zero = arith.constant_number(choice.true_value)
    found = along_rows(source(shares, choice.condition), "and", 1)
    if zero != 0 or math.copysign(1, zero) < 0 or not found:
        return
    scan, test = found[0], found[1].producer
    if not isinstance(test, arith.CmpF) or scan.iterators != softmax.top.iterators:
        return
    read = source(scan, test.lhs)
    if test.predicate != "oeq" or arith.constant_number(test.rhs) != -math.inf:
        return
    if read and read.value is softmax.scores:
        subtract, divide, position = softmax.subtract, softmax.divide, choice.condition.index
        subtract.slots[1].set(_unless(subtract.rhs, -math.inf, 0, Builder.before(subtract)))
        divide.slots[1].set(_unless(divide.rhs, 0, 1, Builder.before(divide)))
        choice.replace([divide.result])
        operands.remove_input(shares, position)


def _divide_afterwards(softmax: Softmax, group: Group) -> linalg.Generic | None:
    """Move the division behind the contraction that reads the shares, and return that op."""
    shares, divide = softmax.shares, softmax.divide
    use, *others = shares.results[0].uses or [None]
    if others or not use or not isinstance(product := use.op, linalg.Generic):
        return None
    only_divides = shares.body.entry.terminator.operands == [divide.result]
    if not (only_divides and shares.maps[-1].is_identity and product in group.members):
        return None
    if not nests.is_contraction(product) or use.index > 1 or start_of(product) != 0:
        return None
    read, written = product.maps[use.index], product.maps[-1].positions
    (column,) = nests.loops(softmax.total, linalg.REDUCTION)
    summed = [read.positions[column]] if read.positions else None
    wide = divide.result.type in (F32, F64) and product.results[0].type.element in (F32, F64)
    if summed != nests.loops(product, linalg.REDUCTION) or written is None or not wide:
        return None
    if len(shares.inputs) != 2 or len(nests.computation(product)) != 2 or shares.all_effects():
        return None
    if nests.loop_sizes(shares)[column] == DYNAMIC and not divide.rhs.producer:
        # Rows without columns sum to 0, and their products are 0, not NaN.
        divide.slots[1].set(_unless(divide.rhs, 0, 1, Builder.before(divide)))

    b, result, readers = Builder.after(product), product.results[0], list(product.results[0].uses)
    loops = [Dim(written.index(i)) if i in written else 0 for i in range(len(product.iterators))]
    rows = softmax.total.maps[-1].substitute(read.results, read.dims)
    total = Access(softmax.total.results[0], rows.substitute(loops, len(written)))
    ins = [build.whole(result), total]
    if shares.inputs[0] is total.value:
        ins.reverse()
    dest = build.whole(build.empty_like(b, result))
    divided = build.generic(b, ins, [dest], [linalg.PARALLEL] * len(written), shares.body.clone({}))
    for reader in readers:
        reader.set(divided.results[0])
    use.set(softmax.powers.results[0])
    axes = group.members[product]
    group.insert(product, (product, axes), (divided, tuple(map(written.index, axes))))
    return product
