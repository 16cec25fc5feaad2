"""Rules for the vector ops that combine lanes.

They go in the order of their elements, and each product and each sum is rounded. Under a
`vector.mask`, lanes that are off are skipped.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import vector
from terrace.interpreter.arith import combiner, conversion, identity
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.transfers import outer_mask
from terrace.interpreter.values import (
    Function,
    Partial,
    compute,
    move,
    reshape,
    select,
    stack,
    take,
    transpose,
)
from terrace.ir import Operation
from terrace.ir.types import F32, F64, VectorType, element_type


def _folder(op: Operation, kind: str, order: Sequence[int], count: int) -> Function:
    """Combines `terms`, along its first `count` axes, into `total`.

    `order` gives, for each axis of the terms, the axis of the mask.
    """
    combine, masked_by = combiner(kind, element_type(op.values[0].type), op), outer_mask(op)

    is_sum = kind == "add" and op.values[0].type in (F32, F64)

    def fold(frame: Frame, total: Any, terms: Any) -> Any:
        mask = masked_by and np.asarray(frame.values[masked_by]).transpose(order)
        if is_sum and mask is None and count == 1 and Partial not in (type(total), type(terms)):
            # Unlike `sum`, this adds one term at a time.
            terms = terms if total is None else np.concatenate((total[None], terms))
            return np.add.accumulate(terms, dtype=terms.dtype)[-1]
        for trip in itertools.product(*map(range, terms.shape[:count])):
            term = take(terms, trip)
            if mask is None or mask[trip].all():
                total = term if total is None else combine(total, term)
            else:
                total = select(mask[trip], combine(total, term), total)
        return total

    return fold


@rule(vector.Reduction)
def reduction(op: vector.Reduction) -> Run:
    rank = op.vector.type.rank
    fold = _folder(op, op.kind, range(rank), rank)
    start = identity(op.kind, op.result.type) if outer_mask(op) else None  # As upstream lowers it.

    def run(frame: Frame, source: Any, *acc: Any) -> Any:
        return fold(frame, acc[0] if acc else start, source)

    return run


@rule(vector.MultiReduction)
def multi_reduction(op: vector.MultiReduction) -> Run:
    dims = sorted(op.reduction_dims)
    order = [*dims, *(dim for dim in range(op.source.type.rank) if dim not in dims)]
    fold = _folder(op, op.kind, order, len(dims))

    def run(frame: Frame, source: Any, acc: Any) -> Any:
        return fold(frame, acc, transpose(source, order))

    return run


@rule(vector.OuterProduct)
def outer_product(op: vector.OuterProduct) -> Run:
    multiply = combiner("mul", op.result.type.element, op)
    fold = _folder(op, op.kind, range(op.result.type.rank), 0)

    def run(frame: Frame, lhs: Any, rhs: Any, *acc: Any) -> Any:
        products = multiply(reshape(lhs, (-1, 1)) if rhs.shape else lhs, rhs)
        return fold(frame, acc[0], products) if acc else products

    return run


@rule(vector.Scan)
def scan(op: vector.Scan) -> Run:
    """As upstream lowers it: an inclusive scan ignores its initial value."""
    combine, dim = combiner(op.kind, op.source.type.element, op), op.reduction_dim
    size, rank = op.source.type.shape[dim], op.source.type.rank

    def run(_: Frame, source: Any, initial: Any) -> list[Any]:
        rows = [take(source, (*[slice(None)] * dim, index)) for index in range(size)]
        totals = list(
            itertools.accumulate(rows if op.inclusive else [initial, *rows[:-1]], combine)
        )
        return [
            transpose(stack(*totals), [*range(1, dim + 1), 0, *range(dim + 1, rank)]),
            totals[-1],
        ]

    return run


@rule(vector.Contract)
def contract(op: vector.Contract) -> Run:
    element = element_type(op.acc.type)
    multiply = combiner("mul", element, op)
    *inputs, kept = (map.positions or () for map in op.indexing_maps)
    order = [*(dim for dim in range(len(op.iterator_types)) if dim not in kept), *kept]
    sizes: dict[int, int] = {}
    for dims, operand in zip(inputs, (op.lhs, op.rhs), strict=True):
        sizes.update(zip(dims, operand.type.shape, strict=True))
    fold = _folder(op, op.kind, order, len(order) - len(kept))

    def aligner(dims: tuple[int, ...], type: VectorType) -> Function:
        """Give an operand an axis for each loop, those of the reduction first."""
        axes = [dims.index(dim) for dim in order if dim in dims]
        shape = [sizes[dim] if dim in dims else 1 for dim in order]
        extend = conversion(type.element, element, op)

        def align(x: Any) -> Any:
            wide = x if type.element is element else compute(extend, x)
            return move(lambda array: array.transpose(axes).reshape(shape), wide)

        return align

    left, right = aligner(inputs[0], op.lhs.type), aligner(inputs[1], op.rhs.type)

    def run(frame: Frame, lhs: Any, rhs: Any, acc: Any) -> Any:
        return fold(frame, acc, multiply(left(lhs), right(rhs)))

    return run
