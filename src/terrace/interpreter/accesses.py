"""Rules for the vector loads and stores that have no padding, and for gathers and scatters.

The lanes of one row lie along the last dimension. As in memory, they may run on into the next row,
and out of a view, but never out of its allocation. Several rows are a box inside the view.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import vector
from terrace.errors import UnsupportedError
from terrace.interpreter.integers import integers
from terrace.interpreter.lanes import lane_indices
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.transfers import outer_mask
from terrace.interpreter.values import Trap, cell, checked_indices, observed, take, updated
from terrace.ir import Operation
from terrace.ir.types import Type, VectorType, element_type, row_major_strides


def _lanes(base: Any, indices: Sequence[Any], offsets: Any) -> tuple[Any, tuple[Any, ...]]:
    """What holds the elements that lie `offsets` places after `base[indices]`, and their key."""
    shape = base.shape[: len(indices)]
    if not indices:
        if offsets.any():
            raise Trap("is out of bounds: its base has one element")
        return base, ()
    key = [*checked_indices(indices[:-1], shape), observed(indices[-1]) + offsets]
    is_buffer = isinstance(base, Buffer)
    strides = base.strides if is_buffer else row_major_strides(shape)
    if strides[-1] == 1:
        flat = sum(index * stride for index, stride in zip(key, strides, strict=True))
        if is_buffer:
            count = (base.allocation.bytes.size - base.base) // base.element_bytes
            if np.all((flat >= -base.offset) & (flat < count - base.offset)):
                return base.view((count,), None, 0), (flat + base.offset,)
        elif np.all((flat >= 0) & (flat < math.prod(shape))):
            return base, np.unravel_index(flat, shape)
    return base, checked_indices(key, shape)


def _placed(
    base: Any, indices: Sequence[Any], places: Sequence[Any]
) -> tuple[Any, tuple[Any, ...]]:
    """As `_lanes`, for lanes that are given by their places along each dimension of a vector."""
    if len(places) == 1:
        return _lanes(base, indices, places[0])
    if len(places) > len(indices):
        fix = "give the vector no more dimensions than the memref"
        raise UnsupportedError("moves a vector of higher rank than its memref", fix=fix)
    key = list(map(observed, indices))
    for dim, steps in enumerate(places, len(key) - len(places)):
        key[dim] = key[dim] + steps
    return base, checked_indices(key, base.shape)


def block(base: Buffer, indices: Sequence[Any], type: Type) -> tuple[Buffer, tuple[Any, ...]]:
    """What holds the scalar or vector of this type that starts at `base[indices]`, and its key."""
    if base.inner or not isinstance(type, VectorType) or not type.shape:
        return base, checked_indices(indices, base.shape)
    if not indices and type.size == 1:
        return base, (None,) * type.rank
    if (
        type.rank == 1
        and indices
        and 0 <= (first := int(indices[-1])) <= base.shape[-1] - type.shape[0]
    ):
        row = checked_indices(indices[:-1], base.shape)
        return base, (*row, slice(first, first + type.shape[0]))
    return _placed(base, indices, lane_indices(type.shape))


@rule(vector.Load)
def load(op: vector.Load) -> Run:
    type = op.result.type

    def run(_: Frame, base: Any, *indices: Any) -> Any:
        return take(*block(base, indices, type))

    return run


@rule(vector.Store)
def store(op: vector.Store) -> Run:
    type = op.value.type

    def run(_: Frame, value: Any, base: Buffer, *indices: Any) -> None:
        holder, key = block(base, indices, type)
        holder[key] = value

    return run


def _chosen(
    frame: Frame, op: Operation, base: Any, operands: Sequence[Any]
) -> tuple[Any, Any, Any]:
    """The lanes that a masked access touches, what holds their elements, and a key or None."""
    rank = op.segments[1]
    *picks, mask, _ = operands[rank:]
    mask = np.asarray(mask)
    if outer := outer_mask(op):
        mask = mask & observed(frame.values[outer])
    if not mask.any():
        return mask, base, None
    if picks:
        signed = integers(element_type(op.operands[1 + rank].type)).signed
        offsets = signed(observed(take(picks[0], mask))).astype(np.int64)
    elif type(op) in (vector.ExpandLoad, vector.CompressStore):
        offsets = np.arange(np.count_nonzero(mask))
    else:
        return mask, *_placed(base, operands[:rank], np.nonzero(mask))
    return mask, *_lanes(base, operands[:rank], offsets)


@rule(vector.MaskedReading, vector.Gather)
def masked_read(op: Operation) -> Run:
    def run(frame: Frame, base: Any, *operands: Any) -> Any:
        mask, base, key = _chosen(frame, op, base, operands)
        return operands[-1] if key is None else updated(operands[-1], mask, take(base, key))

    return run


@rule(vector.MaskedWriting, vector.Scatter)
def masked_write(op: Operation) -> Run:
    def run(frame: Frame, base: Any, *operands: Any) -> Any:
        mask, base, key = _chosen(frame, op, base, operands)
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
