"""Tabulating the part of a gather's body that depends only on a few loops and on constants.

Resampling, reflected padding and pooling compute each coordinate, and check it, for every element.
A coordinate depends on one loop, so all its values fit in a small constant, and its check is made
once, now.

    y[c, i] = x[c, checked(floor(i / 2))]     =>     y[c, i] = x[c, table[i]]
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.dialects import affine, arith, linalg, tensor
from terrace.errors import Error
from terrace.interpreter import evaluate
from terrace.ir import AnyValue, Builder, Operation, Trait
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.attributes import DenseElements
from terrace.ir.rewrite import erase_dead
from terrace.ir.types import DYNAMIC, I1, INDEX, RankedTensorType, dtype_of
from terrace.transforms.simplify.constants import constant_elements
from terrace.transforms.structured import build, operands

_LARGEST_TABLE = 1 << 14
_FEWEST_READS = 4
"""Of each entry. A table that is read less often saves nothing."""

Loops = frozenset[int]


def tabulate(op: linalg.Generic) -> None:
    if not op.find(tensor.Extract) or not nests.is_regular(op):
        return
    known = _known_values(op)
    wanted = [
        value
        for value in known
        if not isinstance(value.producer, arith.Constant | linalg.LoopIndex | None)
        and any(not user.values or user.values[0] not in known for user in value.users)
    ]
    tables = [_table(op, value, sorted(known[value]), known) for value in wanted]
    for value, table in zip(wanted, tables, strict=True):
        if table is not None:
            value.replace_uses(_lookup(op, value, sorted(known[value]), table))
    erase_dead(op)


def _known_values(op: linalg.Generic) -> dict[AnyValue, Loops]:
    """The body's values that a small table could hold, each with the loops that it depends on."""
    sizes, block = nests.loop_sizes(op), op.body.entry
    most = min(_LARGEST_TABLE, nests.nominal_count(sizes) // _FEWEST_READS)
    known = {value: Loops() for value in op.captures() if arith.constant_value(value)}

    def note(value: AnyValue, loops: Loops) -> None:
        counts = [sizes[loop] for loop in loops]
        if DYNAMIC not in counts and math.prod(counts) <= most and nests.is_number(value.type):
            known[value] = loops

    for element, (value, read) in zip(block.arguments, nests.inputs(op), strict=False):
        if constant_elements(value) and read.positions is not None:
            note(element, Loops(read.positions))
    for inner in block:
        plain = Trait.ELEMENTWISE in inner.traits or isinstance(
            inner, arith.Constant | affine.Apply
        )
        if isinstance(inner, linalg.LoopIndex):
            note(inner.result, Loops([inner.dim]))
        elif plain and len(inner.values) == 1 and all(x in known for x in inner.operands):
            note(inner.values[0], Loops().union(*(known[x] for x in inner.operands)))
    return known


def _table(
    op: linalg.Generic, value: AnyValue, loops: Sequence[int], known: dict[AnyValue, Loops]
) -> NDArray[Any] | None:
    """`value` at every trip of `loops`, unless computing it faults."""
    needed, pending = {value}, [value]
    for each in pending:
        fresh = [x for x in (each.producer.operands if each.producer else ()) if x not in needed]
        needed.update(fresh)
        pending += fresh
    indices = [Dim(loops.index(i)) if i in loops else 0 for i in range(len(op.iterators))]
    elements = [x for x in op.body.entry.arguments if x in needed]
    reads = [nests.inputs(op)[x.index] for x in elements]
    ins = [Access(source, read.substitute(indices, len(loops))) for source, read in reads]
    steps: list[Operation] = [x.producer for x in known if x in needed and x.producer]

    def body(b: Builder, arguments: Sequence[AnyValue]) -> Sequence[AnyValue]:
        mapping = dict(zip(elements, arguments, strict=False))
        for step in steps:
            if isinstance(step, linalg.LoopIndex):
                mapping[step.result] = b.add(linalg.LoopIndex(loops.index(step.dim))).result
            else:
                b.add(step.clone(mapping))
        return [mapping[value]]

    b, shape = Builder.before(op), [nests.loop_sizes(op)[loop] for loop in loops]
    dest = build.whole(build.empty(b, shape, value.type))
    recipe = build.generic(b, ins, [dest], [linalg.PARALLEL] * len(loops), body)
    arrays = [data.array() for read in reads if (data := constant_elements(read.value))]
    try:
        return evaluate(recipe, [*arrays, np.zeros(shape, dtype_of(value.type))])[0]
    except Error:
        return None  # The fault belongs to run time.
    finally:
        recipe.erase()


def _lookup(
    op: linalg.Generic, value: AnyValue, loops: Sequence[int], table: NDArray[Any]
) -> AnyValue:
    """The cheapest way to an entry: a constant, a multiple of a loop's index, or an input."""
    b, flat = Builder(op.body.entry, op.body.entry.first, op.location), table.reshape(-1)
    if value.type is I1 and (flat == flat[0]).all():
        return arith.constant(b, int(flat[0]), I1)
    if value.type is INDEX and len(loops) == 1 and len(flat) > 1:
        first, step = int(flat[0]), int(flat[1]) - int(flat[0])
        if flat.tolist() == [first + step * trip for trip in range(len(flat))]:
            return build.loop_expression(b, Dim(loops[0]) * step + first)
    data = DenseElements(RankedTensorType(table.shape, value.type), table)
    constant = Builder.before(op).add(arith.Constant.of(data)).result
    return operands.add_input(op, Access(constant, AffineMap.selecting(len(op.iterators), loops)))
