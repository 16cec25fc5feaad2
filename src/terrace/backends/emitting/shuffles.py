"""The vector ops that only pick elements, in a way that is known when they are compiled."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from terrace.dialects import vector
from terrace.ir import AnyValue
from terrace.ir.types import VectorType

Picking = (
    vector.Broadcast
    | vector.ShapeCast
    | vector.FromElements
    | vector.Transpose
    | vector.Shuffle
    | vector.Interleave
    | vector.Deinterleave
    | vector.ExtractStridedSlice
    | vector.InsertStridedSlice
)
PICKING: tuple[type[Picking], ...] = get_args(Picking)


def shape_of(value: AnyValue) -> tuple[int, ...]:
    return value.type.shape if isinstance(value.type, VectorType) else ()


def numbered(shape: Sequence[int], start: int = 0) -> NDArray[Any]:
    """Each element's position in a vector of this shape."""
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def positions(value: AnyValue, start: int = 0) -> NDArray[Any]:
    return numbered(shape_of(value), start)


def picks(op: Picking) -> list[NDArray[Any]]:
    """An array shaped like each result, which counts through the elements of all the operands."""
    first = positions(op.operands[0])
    match op:
        case vector.Broadcast():
            return [np.broadcast_to(first, op.result.type.shape)]
        case vector.ShapeCast() | vector.FromElements():
            return [positions(op.result)]
        case vector.Transpose():
            return [first.transpose(op.permutation)]
        case vector.Shuffle():
            both = np.atleast_1d(first), np.atleast_1d(positions(op.v2, first.size))
            return [np.concatenate(both)[list(op.mask)]]
        case vector.Interleave():
            return [np.stack([first, first + first.size], axis=-1).reshape(op.result.type.shape)]
        case vector.Deinterleave():
            return [first[..., 0::2], first[..., 1::2]]
        case vector.ExtractStridedSlice():
            return [first[_box(op.offsets, op.sizes)]]
        case vector.InsertStridedSlice():
            whole = positions(op.dest, first.size)
            whole[_box(op.offsets, (1,) * (whole.ndim - first.ndim) + first.shape)] = first
            return [whole]


def _box(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
