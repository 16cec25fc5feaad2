"""Rules for vector ops that stay in one thread's registers."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cuda.emit import fragments, index, values
from terrace.backends.cuda.emit.arith import combine, convert, is_signed, multiply_accumulate
from terrace.backends.cuda.emit.emitter import Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Scalar
from terrace.backends.emitting.shuffles import PICKING, Picking, picks, positions
from terrace.dialects import vector
from terrace.dialects.mixed import mix
from terrace.ir.types import VectorType, element_type


@rule(*PICKING)
def pick(e: Emitter, op: Picking) -> None:
    elements = [element for operand in op.operands for element in e.elements(operand)]
    for result, picked in zip(op.values, picks(op), strict=True):
        order: list[int] = picked.ravel().tolist()
        e.bind(result, [elements[i] for i in order])


@rule(vector.ToElements)
def to_elements(e: Emitter, op: vector.ToElements) -> None:
    e.bind_all(op.elements, ([element] for element in e.elements(op.source)))


def _locate(e: Emitter, op: vector.Extract | vector.Insert, whole: VectorType) -> tuple[Index, int]:
    """Which of the equal parts of `whole` a position names, and how many elements each has."""
    position = e.indices(mix(op.static_position, op.dynamic_position))
    strides = values.row_major(e.code, e.indices(whole.shape[: len(position)]))
    return index.dot(e.code, position, strides), math.prod(whole.shape[len(position) :])


def _if_equal(
    e: Emitter, number: Index, wanted: int, yes: Sequence[Scalar], no: Sequence[Scalar]
) -> list[Scalar]:
    if not number.terms:
        return list(yes if number.constant == wanted else no)
    equal = index.compare(e.code, "eq", number, Index(wanted))
    return [values.select(e.code, equal, x, y) for x, y in zip(yes, no, strict=True)]


@rule(vector.Extract)
def extract(e: Emitter, op: vector.Extract) -> None:
    elements, (number, size) = e.elements(op.source), _locate(e, op, op.source.type)
    found = elements[:size]
    for part in range(1, len(elements) // size):
        found = _if_equal(e, number, part, elements[part * size : (part + 1) * size], found)
    e.bind(op.result, found)


@rule(vector.Insert)
def insert(e: Emitter, op: vector.Insert) -> None:
    old, new, (number, size) = (
        e.elements(op.dest),
        e.elements(op.value),
        _locate(e, op, op.dest.type),
    )
    parts = (
        _if_equal(e, number, at // size, new, old[at : at + size])
        for at in range(0, len(old), size)
    )
    e.bind(op.result, [element for part in parts for element in part])


@rule(vector.Step)
def step(e: Emitter, op: vector.Step) -> None:
    e.bind(op.result, map(Index, range(op.result.type.size)))


@rule(vector.CreateMask, vector.ConstantMask)
def create_mask(e: Emitter, op: vector.CreateMask | vector.ConstantMask) -> None:
    code = e.code
    sizes = e.indices(op.sizes if isinstance(op, vector.CreateMask) else op.mask_dim_sizes)
    points = np.ndindex(*op.values[0].typed(VectorType).type.shape or (1,))
    tests = (
        [index.compare(code, "sgt", size, Index(i)) for i, size in zip(point, sizes, strict=True)]
        for point in points
    )
    both = functools.partial(code.early, 1, "and.pred")
    e.bind(op.values[0], [functools.reduce(both, each) for each in tests])


@rule(vector.Reduction)
def reduction(e: Emitter, op: vector.Reduction) -> None:
    terms = [*(e.elements(op.acc) if op.acc else ()), *e.elements(op.vector)]
    e.bind(
        op.result, functools.reduce(functools.partial(combine, e, op.kind, op.result.type), terms)
    )


@rule(vector.MultiReduction)
def multi_reduction(e: Emitter, op: vector.MultiReduction) -> None:
    elements, starts, dims = e.elements(op.source), e.elements(op.acc), sorted(op.reduction_dims)
    rows = np.moveaxis(positions(op.source), dims, range(-len(dims), 0)).reshape(len(starts), -1)
    step = functools.partial(combine, e, op.kind, op.source.type.element)
    runs: list[list[int]] = rows.tolist()
    pairs = zip(runs, starts, strict=True)
    e.bind(op.result, [functools.reduce(step, (elements[i] for i in row), x) for row, x in pairs])


@rule(vector.OuterProduct)
def outer_product(e: Emitter, op: vector.OuterProduct) -> None:
    type, pairs = op.lhs.type.element, itertools.product(e.elements(op.lhs), e.elements(op.rhs))
    if op.acc:
        triples = zip(pairs, e.elements(op.acc), strict=True)
        e.bind(
            op.result, [multiply_accumulate(e, op.kind, type, *p, total) for p, total in triples]
        )
    else:
        e.bind(op.result, [combine(e, "mul", type, *pair) for pair in pairs])


@rule(vector.Contract)
def contract(e: Emitter, op: vector.Contract) -> None:
    if op.result in e.fragments:
        e.bind(op.result, fragments.multiply(e, op))
        return
    type, sizes = element_type(op.result.type), [1] * len(op.iterator_types)
    places = [positions(operand) for operand in op.operands]
    for each, place in zip(op.indexing_maps, places, strict=True):
        for loop, size in zip(each.positions or (), place.shape, strict=True):
            sizes[loop] = size
    xs, ys = (
        [
            convert(e.code, x, v.type.element, type, signed=is_signed(v.type.element))
            for x in e.elements(v)
        ]
        for v in (op.lhs, op.rhs)
    )
    # With the sum's loops outermost, neighbouring instructions do not wait for each other.
    order = sorted(range(len(sizes)), key=lambda loop: op.iterator_types[loop] != "reduction")
    grid = np.indices([sizes[loop] for loop in order]).reshape(len(sizes), -1)[np.argsort(order)]
    chosen: list[NDArray[Any]] = [
        np.broadcast_to(place[tuple(grid[loop] for loop in each.positions or ())], grid.shape[1:])
        for each, place in zip(op.indexing_maps, places, strict=True)
    ]
    totals = list(e.elements(op.acc))
    triples: list[list[int]] = np.stack(chosen, axis=1).tolist()
    for x, y, total in triples:
        totals[total] = multiply_accumulate(e, op.kind, type, xs[x], ys[y], totals[total])
    e.bind(op.result, totals)
