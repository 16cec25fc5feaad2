"""Rules for the ops that rearrange vectors and compute with them.

Reductions go in the order of their elements, and each product and each sum is rounded.
"""

import functools
from typing import Any

import numpy as np

from terrace.dialects import vector
from terrace.interpreter.arith import conversion, scalar_function
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.values import (
    Function,
    broadcast,
    checked_indices,
    compute,
    concatenate,
    fill_in,
    move,
    partly,
    reshape,
    take,
    transpose,
    undefined,
    updated,
)
from terrace.ir import Operation
from terrace.ir.types import FloatType, Type, VectorType, dtype_of, element_type

_POISON = -1
"""As a position, it stands for an undefined element."""


def combiner(kind: str, type: Type, op: Operation) -> Function:
    """The function that a reduction's kind, such as `add` or `maxsi`, names."""
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if isinstance(type, FloatType) else "i"
    return scalar_function(kind, type, op)


@rule(vector.Broadcast)
def spread(op: vector.Broadcast) -> Run:
    shape = op.result.type.shape

    def run(_: Frame, source: Any) -> Any:
        return broadcast(source, shape)

    return run


@rule(vector.ShapeCast)
def shape_cast(op: vector.ShapeCast) -> Run:
    shape = op.result.type.shape

    def run(_: Frame, source: Any) -> Any:
        return reshape(source, shape)

    return run


@rule(vector.Transpose)
def permute(op: vector.Transpose) -> Run:
    order = op.permutation

    def run(_: Frame, source: Any) -> Any:
        return transpose(source, order)

    return run


@rule(vector.Shuffle)
def shuffle(op: vector.Shuffle) -> Run:
    rows, shape = np.array(op.mask), op.result.type.shape
    holes = (rows == _POISON).reshape(-1, *[1] * (len(shape) - 1))

    def pick(x: Any, y: Any) -> Any:
        return concatenate(0, *np.atleast_1d(x, y))[rows]

    def run(_: Frame, x: Any, y: Any) -> Any:
        return compute(lambda picked: partly(picked, holes, op), move(pick, x, y))

    return run


@rule(vector.Extract)
def extract(op: vector.Extract) -> Run:
    static, type = op.static_position, op.result.type
    if _POISON in static:

        def apply(*_: Any) -> Any:
            return undefined((), type, op)

        return apply

    def run(_: Frame, x: Any, *rest: Any) -> Any:
        return take(x, checked_indices(fill_in(static, rest), x.shape))

    return run


@rule(vector.Insert)
def insert(op: vector.Insert) -> Run:
    static = op.static_position
    if _POISON in static:

        def apply(*_: Any) -> Any:
            return undefined((), op.result.type, op)

        return apply

    def run(_: Frame, part: Any, x: Any, *rest: Any) -> Any:
        return updated(x, checked_indices(fill_in(static, rest), x.shape), part)

    return run


@rule(vector.Step)
def step(op: vector.Step) -> Run:
    steps = np.arange(op.result.type.size, dtype=dtype_of(op.result.type.element))

    def run(_: Frame) -> Any:
        return steps

    return run


def leading(sizes: Any, type: VectorType) -> Any:
    """A mask that is true in the first elements of each dimension."""
    mask = np.zeros(type.shape or (1,), np.bool_)
    mask[tuple(slice(max(int(size), 0)) for size in sizes)] = True
    return mask.reshape(type.shape)


@rule(vector.CreateMask)
def create_mask(op: vector.CreateMask) -> Run:
    type = op.result.type

    def run(_: Frame, *sizes: Any) -> Any:
        return leading(sizes, type)

    return run


@rule(vector.Reduction)
def reduction(op: vector.Reduction) -> Run:
    combine, size = combiner(op.kind, op.result.type, op), op.vector.type.size

    def run(_: Frame, source: Any, *acc: Any) -> Any:
        row = reshape(source, (size,))
        return functools.reduce(combine, [*acc, *(take(row, index) for index in range(size))])

    return run


@rule(vector.Contract)
def contract(op: vector.Contract) -> Run:
    element = element_type(op.acc.type)
    multiply, combine = combiner("mul", element, op), combiner(op.kind, element, op)
    *inputs, kept = (map.positions or () for map in op.indexing_maps)
    order = [*(dim for dim in range(len(op.iterator_types)) if dim not in kept), *kept]
    sizes: dict[int, int] = {}
    for dims, operand in zip(inputs, (op.lhs, op.rhs), strict=True):
        sizes.update(zip(dims, operand.type.shape, strict=True))
    whole = tuple(sizes[dim] for dim in order)
    trips = list(np.ndindex(*whole[: len(order) - len(kept)]))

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

    def run(_: Frame, lhs: Any, rhs: Any, acc: Any) -> Any:
        products = multiply(left(lhs), right(rhs))
        for trip in trips:
            acc = combine(acc, take(products, trip))
        return acc

    return run
