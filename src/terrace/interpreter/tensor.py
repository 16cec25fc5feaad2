"""Rules for tensors. A result is a view of its source wherever NumPy can make one."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import tensor
from terrace.interpreter import arith
from terrace.interpreter.integers import integers
from terrace.interpreter.lanes import tabulate
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.slices import Slicer, collapsed
from terrace.interpreter.values import (
    Trap,
    broadcast,
    cell,
    checked_indices,
    checked_shape,
    checked_sizes,
    concatenate,
    data_of,
    fill_in,
    listed,
    require_equal,
    reshape,
    stack,
    take,
    transpose,
    undefined,
    updated,
)
from terrace.ir import Operation
from terrace.ir.types import RankedTensorType, ShapedType, Type, element_type, refines


def _typed(value: Any, type: Type) -> Any:
    """A tensor, known to have the static sizes of a type."""
    if isinstance(type, RankedTensorType) and not refines(value.shape, type.shape + _inner(type)):
        raise Trap(f"has sizes that disagree: a tensor of {listed(value.shape)} is no {type}")
    return value


def _inner(type: Type) -> tuple[int, ...]:
    return cell(element_type(type))[1]


@rule(tensor.Empty)
def empty(op: tensor.Empty) -> Run:
    type = op.result.type

    def run(_: Frame, *sizes: Any) -> Any:
        return undefined(checked_shape(fill_in(type.shape, sizes)), type.element, op)

    return run


def _rank(source: Any, user: Operation) -> int:
    """An array that holds a tensor of vectors has their dimensions too."""
    if isinstance(type := user.operands[0].type, ShapedType):
        return type.rank
    return len(source.shape) - (0 if isinstance(source, Buffer) else len(_inner(type)))


@rule("tensor.dim", "memref.dim")
def dim(op: Operation) -> Run:
    def run(_: Frame, source: Any, index: Any) -> Any:
        rank = _rank(source, op)
        if not 0 <= int(index) < rank:
            raise Trap(f"asks for dimension {index}, but the rank is {rank}")
        return np.int64(source.shape[index])

    return run


@rule("tensor.rank", "memref.rank")
def rank(op: Operation) -> Run:
    def run(_: Frame, source: Any) -> Any:
        return np.int64(_rank(source, op))

    return run


@rule(tensor.Cast)
def cast(op: tensor.Cast) -> Run:
    def run(_: Frame, source: Any) -> Any:
        return _typed(source, op.result.type)

    return run


@rule("tensor.bitcast")
def bitcast(op: Operation) -> Run:
    reinterpret = arith.bitcast(op)

    def run(frame: Frame, source: Any) -> Any:
        return _typed(reinterpret(frame, source), op.values[0].type)

    return run


@rule(tensor.Extract)
def extract(op: tensor.Extract) -> Run:
    def run(_: Frame, source: Any, *indices: Any) -> Any:
        return take(source, checked_indices(indices, source.shape))

    return run


@rule(tensor.Insert)
def insert(op: tensor.Insert) -> Run:
    def run(_: Frame, x: Any, dest: Any, *indices: Any) -> Any:
        return updated(dest, checked_indices(indices, dest.shape), x)

    return run


@rule(tensor.ExtractSlice)
def extract_slice(op: tensor.ExtractSlice) -> Run:
    slicer, inner = Slicer(op, op.result.type.shape), _inner(op.result.type)

    def run(_: Frame, source: Any, *numbers: Any) -> Any:
        key, shape = slicer.key(source.shape, numbers)
        return broadcast(take(source, key), checked_shape(shape) + inner)

    return run


@rule(tensor.InsertSlice)
def insert_slice(op: tensor.InsertSlice) -> Run:
    slicer = Slicer(op, op.source.type.shape)

    def run(_: Frame, x: Any, dest: Any, *numbers: Any) -> Any:
        return updated(dest, slicer.key_for(x, dest, numbers), x)

    return run


@rule(tensor.CollapseShape)
def collapse_shape(op: tensor.CollapseShape) -> Run:
    groups, inner = op.reassociation, _inner(op.result.type)

    def run(_: Frame, source: Any) -> Any:
        shape = collapsed(source.shape, groups) + inner
        require_equal("the element counts", (data_of(source).size,), (math.prod(shape),))
        return _typed(reshape(source, shape), op.result.type)

    return run


@rule(tensor.ExpandShape)
def expand_shape(op: tensor.ExpandShape) -> Run:
    groups, inner = op.reassociation, _inner(op.result.type)

    def run(_: Frame, source: Any, *sizes: Any) -> Any:
        shape = checked_shape(fill_in(op.static_output_shape, sizes))
        require_equal("its source and its result", source.shape, collapsed(shape, groups) + inner)
        if not groups:
            require_equal("the element counts", (1,), (math.prod(shape),))
        return _typed(reshape(source, shape + inner), op.result.type)

    return run


@rule(tensor.Reshape)
def reshape_to(op: tensor.Reshape) -> Run:
    def run(_: Frame, source: Any, sizes: Any) -> Any:
        shape = checked_shape(np.array(sizes, np.int64)) + _inner(op.result.type)
        require_equal("the element counts", (data_of(source).size,), (math.prod(shape),))
        return _typed(reshape(source, shape), op.result.type)

    return run


@rule(tensor.Pad)
def pad(op: tensor.Pad) -> Run:
    type, body = op.result.type, op.region.entry
    is_uniform = not any(argument.uses for argument in body.arguments)
    before, after = op.crops
    written = tuple(map(operator.add, (*op.static_low, *op.static_high), before + after))

    def run(frame: Frame, source: Any, *numbers: Any) -> Any:
        amounts = checked_sizes(fill_in(written, numbers))
        if any(before + after):
            cuts = zip(source.shape, before, after, strict=False)
            kept = checked_sizes(size - start - end for size, start, end in cuts)
            source = take(source, tuple(map(slice, before, map(operator.add, before, kept))))
        spans = list(zip(amounts, source.shape, amounts[type.rank :], strict=False))
        shape = checked_shape(map(sum, spans))
        middle = tuple(slice(low, low + size) for low, size, _ in spans)
        if not any(amounts) or 0 in shape:
            border = undefined(shape, type.element, op)
        elif is_uniform:
            border = broadcast(frame.run(op.region)[0], shape + _inner(type))
        else:
            added = updated(np.broadcast_to(np.True_, shape), middle, np.False_)
            border = tabulate(frame, op, shape, type.element, added)
        return _typed(updated(border, middle, source), type)

    return run


@rule(tensor.Concat)
def concat(op: tensor.Concat) -> Run:
    def run(_: Frame, *inputs: Any) -> Any:
        others = [x.shape[: op.dim] + x.shape[op.dim + 1 :] for x in inputs]
        for shape in others:
            require_equal("the other dimensions of its inputs", others[0], shape)
        return _typed(concatenate(op.dim, *inputs), op.result.type)

    return run


@rule(tensor.Generate)
def generate(op: tensor.Generate) -> Run:
    type = op.result.type

    def run(frame: Frame, *sizes: Any) -> Any:
        return tabulate(frame, op, checked_shape(fill_in(type.shape, sizes)), type.element)

    return run


@rule("tensor.from_elements", "vector.from_elements")
def from_elements(op: tensor.FromElements) -> Run:
    type = op.result.type
    if not type.size:
        return giving(undefined(type.shape, type.element, op))
    shape = type.shape + _inner(type)

    def run(_: Frame, *elements: Any) -> Any:
        return reshape(stack(*elements), shape)

    return run


@rule(tensor.Splat)
def splat(op: tensor.Splat) -> Run:
    type = op.result.type

    def run(_: Frame, x: Any, *sizes: Any) -> Any:
        return broadcast(x, checked_shape(fill_in(type.shape, sizes)) + x.shape)

    return run


def _picked(
    indices: Any, type: Type, dims: Sequence[int], shape: Sequence[int]
) -> tuple[list[int], Any]:
    """An order of a tensor's dimensions that has `dims` first, and the key into those."""
    signed = integers(element_type(type)).signed(np.asarray(indices))
    columns = np.moveaxis(signed.astype(np.int64), -1, 0)
    order = [*dims, *(dim for dim in range(len(shape)) if dim not in dims)]
    return order, checked_indices(list(columns), tuple(shape[dim] for dim in dims))


@rule(tensor.Gather)
def gather(op: tensor.Gather) -> Run:
    dims = op.gather_dims
    keeps_units = op.result.type.rank == op.indices.type.rank - 1 + op.source.type.rank

    def run(_: Frame, source: Any, indices: Any) -> Any:
        order, key = _picked(indices, op.indices.type, dims, source.shape)
        slices = take(transpose(source, order), key)
        units = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
        return reshape(slices, indices.shape[:-1] + units) if keeps_units else slices

    return run


@rule(tensor.Scatter)
def scatter(op: tensor.Scatter) -> Run:
    def run(_: Frame, source: Any, dest: Any, indices: Any) -> Any:
        order, key = _picked(indices, op.indices.type, op.scatter_dims, dest.shape)
        rows = transpose(dest, order)
        shape = indices.shape[:-1] + rows.shape[len(key) :]
        require_equal("the element counts", (data_of(source).size,), (math.prod(shape),))
        result = updated(rows, key, reshape(source, shape))
        return transpose(result, [order.index(dim) for dim in range(len(order))])

    return run
