"""Rules for the vector loads and stores that have no padding, and for gathers and scatters.

Their lanes lie along the last dimension. They may run on into the next row of a dense base, as
they do in memory, but never past its ends.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import vector
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.transfers import outer_mask
from terrace.interpreter.values import Trap, cell, checked_indices, observed, take, updated
from terrace.ir import Operation
from terrace.ir.types import Type, VectorType, row_major_strides


def _lanes_key(base: Any, indices: Sequence[Any], offsets: Any) -> tuple[Any, ...]:
    """The elements that lie `offsets` places after `base[indices]`."""
    shape, offsets = base.shape[: len(indices)], offsets.astype(np.int64)
    key = [*map(observed, indices[:-1]), observed(indices[-1]) + offsets] if indices else []
    dense = row_major_strides(shape)
    if len(key) > 1 and (not isinstance(base, Buffer) or base.strides == dense):
        flat = sum(index * stride for index, stride in zip(key, dense, strict=True))
        if np.all((flat >= 0) & (flat < math.prod(shape))):
            checked_indices(indices[:-1], shape)
            return np.unravel_index(flat, shape)
    if not key and offsets.any():
        raise Trap("is out of bounds: its base has one element")
    return checked_indices(key, shape)


def block_key(base: Buffer, indices: Sequence[Any], type: Type) -> tuple[Any, ...]:
    """The elements of a scalar or a vector of this type that starts at `base[indices]`."""
    if base.inner or not isinstance(type, VectorType) or not type.shape:
        return checked_indices(indices, base.shape)
    if len(indices) < type.rank and type.size == 1:
        return (*checked_indices(indices, base.shape), *[None] * type.rank)
    if type.rank == 1 and 0 <= (first := int(indices[-1])) <= base.shape[-1] - type.shape[0]:
        return (*checked_indices(indices[:-1], base.shape), slice(first, first + type.shape[0]))
    *rows, lanes = np.ix_(*(np.arange(size) for size in type.shape))
    starts = list(map(observed, indices))
    for dim, steps in enumerate(rows, len(starts) - type.rank):
        starts[dim] = starts[dim] + steps
    return _lanes_key(base, starts, lanes)


@rule(vector.Load)
def load(op: vector.Load) -> Run:
    type = op.result.type

    def run(_: Frame, base: Any, *indices: Any) -> Any:
        return base[block_key(base, indices, type)]

    return run


@rule(vector.Store)
def store(op: vector.Store) -> Run:
    type = op.value.type

    def run(_: Frame, value: Any, base: Buffer, *indices: Any) -> None:
        base[block_key(base, indices, type)] = value

    return run


def _chosen(frame: Frame, op: Operation, base: Any, operands: Sequence[Any]) -> tuple[Any, Any]:
    """The lanes that a masked access touches, and the key of their elements, or None."""
    rank = op.segments[1]
    *picks, mask, _ = operands[rank:]
    mask = np.asarray(mask)
    if outer := outer_mask(op):
        mask = mask & observed(frame.values[outer])
    if not mask.any():
        return mask, None
    if picks:
        offsets = observed(take(picks[0], mask))
    elif op.name in ("vector.expandload", "vector.compressstore"):
        offsets = np.arange(np.count_nonzero(mask))
    else:
        *rows, offsets = np.nonzero(mask)
        starts = list(map(observed, operands[:rank]))
        for dim, steps in enumerate(rows, rank - mask.ndim):
            starts[dim] = starts[dim] + steps
        return mask, _lanes_key(base, starts, offsets)
    return mask, _lanes_key(base, operands[:rank], offsets)


@rule(vector.MaskedReading, vector.Gather)
def masked_read(op: Operation) -> Run:
    def run(frame: Frame, base: Any, *operands: Any) -> Any:
        mask, key = _chosen(frame, op, base, operands)
        return operands[-1] if key is None else updated(operands[-1], mask, take(base, key))

    return run


@rule(vector.MaskedWriting, vector.Scatter)
def masked_write(op: Operation) -> Run:
    def run(frame: Frame, base: Any, *operands: Any) -> Any:
        mask, key = _chosen(frame, op, base, operands)
        if key is None:
            return base
        if not isinstance(base, Buffer):
            return updated(base, key, take(operands[-1], mask))
        base[key] = take(operands[-1], mask)
        return None

    return run


@rule(vector.TypeCast)
def type_cast(op: vector.TypeCast) -> Run:
    element, shape = cell(op.result.type.element), op.result.type.shape

    def run(_: Frame, source: Any) -> Any:
        return Buffer(source.allocation, element, shape, base=source.start)

    return run
