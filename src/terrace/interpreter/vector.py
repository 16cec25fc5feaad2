"""Rules for the ops that make, rearrange and print vectors. A scalable size counts once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import vector
from terrace.interpreter.integers import integers
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.transfers import mask_of_lanes
from terrace.interpreter.values import (
    Partial,
    Shape,
    broadcast,
    cell,
    checked_indices,
    compute,
    concatenate,
    data_of,
    fill_in,
    move,
    origin_of,
    partly,
    reshape,
    select,
    stack,
    take,
    transpose,
    undefined,
    undefined_of,
    updated,
)
from terrace.ir.types import (
    FloatType,
    VectorType,
    dtype_of,
    element_type,
    width_of,
)
from terrace.printing import PUNCTUATION, vector_text


@rule(vector.Broadcast)
def spread(op: vector.Broadcast) -> Run:
    shape = op.result.type.shape

    def run(_: Frame, source: Any) -> Any:
        if source.shape or type(source) is Partial:
            return broadcast(source, shape)
        return np.ndarray(shape, source.dtype, source.tobytes(), 0, (0,) * len(shape))  # Quicker.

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
    holes = (rows == vector.POISON).reshape(-1, *[1] * (len(shape) - 1))

    def pick(x: Any, y: Any) -> Any:
        return concatenate(0, *np.atleast_1d(x, y))[rows]

    def run(_: Frame, x: Any, y: Any) -> Any:
        return compute(lambda picked: partly(picked, holes, op), move(pick, x, y))

    return run


@rule(vector.Extract)
def extract(op: vector.Extract) -> Run:
    static, type = op.static_position, op.result.type
    if vector.POISON in static:
        return giving(undefined((), type, op))
    shape = cell(type)[1]  # One element may be wanted as a vector of one.

    def run(_: Frame, x: Any, *rest: Any) -> Any:
        return broadcast(take(x, checked_indices(fill_in(static, rest), x.shape)), shape)

    return run


@rule(vector.Insert)
def insert(op: vector.Insert) -> Run:
    static = op.static_position
    if vector.POISON in static:
        return giving(undefined((), op.result.type, op))

    def run(_: Frame, part: Any, x: Any, *rest: Any) -> Any:
        return updated(x, checked_indices(fill_in(static, rest), x.shape), part)

    return run


@rule(vector.Step)
def step(op: vector.Step) -> Run:
    return giving(np.arange(op.result.type.size, dtype=np.int64))


def _leading(sizes: Any, type: VectorType) -> Any:
    """A mask that is true in the first elements of each dimension."""
    mask = np.zeros(type.shape or (1,), np.bool_)
    mask[tuple(slice(max(int(size), 0)) for size in sizes)] = True
    return mask.reshape(type.shape)


@rule(vector.CreateMask)
def create_mask(op: vector.CreateMask) -> Run:
    type = op.result.type

    def run(_: Frame, *sizes: Any) -> Any:
        return _leading(sizes, type)

    return run


@rule(vector.ConstantMask)
def constant_mask(op: vector.ConstantMask) -> Run:
    return giving(_leading(op.mask_dim_sizes, op.result.type))


@rule(vector.Mask)
def masking(op: vector.Mask) -> Run:
    """An op that reads memory or combines lanes finds the mask by itself."""

    def run(frame: Frame, mask: Any, *passthru: Any) -> list[Any]:
        results = list(frame.run(op.region))
        if not passthru:
            return results
        if isinstance(op.masked, vector.TransferRead):
            mask = mask_of_lanes(op.masked, mask)
        return [select(mask, results[0], passthru[0])]

    return run


@rule(vector.VScale)
def vscale(op: vector.VScale) -> Run:
    return giving(np.int64(1))


def _bits(x: Any, width: int) -> Any:
    """The bits of each row, least significant first."""
    bytes = np.ascontiguousarray(x).reshape(*x.shape[:-1], -1, 1).view(np.uint8)
    return np.unpackbits(bytes, -1, width, "little").reshape(*x.shape[:-1], -1)


@rule(vector.BitCast)
def bitcast(op: vector.BitCast) -> Run:
    shape, element = op.result.type.shape, op.result.type.element
    old, new, dtype = width_of(op.source.type.element), width_of(element), dtype_of(element)

    def run(_: Frame, source: Any) -> Any:
        bits = _bits(data_of(source), old).reshape(*shape, new)
        padded = np.pad(bits, [*[(0, 0)] * len(shape), (0, 8 * dtype.itemsize - new)])
        words = np.packbits(padded, -1, "little").view(f"u{dtype.itemsize}").reshape(shape)
        data = (
            words.view(dtype) if isinstance(element, FloatType) else integers(element).wrap(words)
        )
        holes = np.repeat(undefined_of(source), old).reshape(*shape, new).any(-1)
        return partly(data, holes, origin_of([source]))

    return run


def _require_inside(key: Sequence[slice], shape: Shape) -> None:
    """The verifier cannot know this of a scalable vector."""
    checked_indices([span.start for span in key], shape)
    checked_indices([span.stop - 1 for span in key], shape)


@rule(vector.ExtractStridedSlice, vector.ScalableExtract)
def extract_part(op: vector.ExtractStridedSlice | vector.ScalableExtract) -> Run:
    offsets = (op.pos,) if isinstance(op, vector.ScalableExtract) else op.offsets
    key = tuple(slice(o, o + size) for o, size in zip(offsets, op.result.type.shape, strict=False))

    def run(_: Frame, source: Any) -> Any:
        _require_inside(key, source.shape)
        return take(source, key)

    return run


@rule(vector.InsertStridedSlice, vector.ScalableInsert)
def insert_part(op: vector.InsertStridedSlice | vector.ScalableInsert) -> Run:
    offsets = (op.pos,) if isinstance(op, vector.ScalableInsert) else op.offsets
    sizes = (1,) * (len(offsets) - op.value.type.rank) + op.value.type.shape
    key = tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))

    def run(_: Frame, part: Any, dest: Any) -> Any:
        _require_inside(key, dest.shape)
        return updated(dest, key, part)

    return run


@rule(vector.Interleave)
def interleave(op: vector.Interleave) -> Run:
    shape, order = op.result.type.shape, [*range(1, op.lhs.type.rank + 1), 0]

    def run(_: Frame, x: Any, y: Any) -> Any:
        return reshape(transpose(stack(x, y), order), shape)

    return run


@rule(vector.Deinterleave)
def deinterleave(op: vector.Deinterleave) -> Run:
    def run(_: Frame, source: Any) -> Any:
        return [take(source, (..., slice(first, None, 2))) for first in (0, 1)]

    return run


@rule(vector.ToElements)
def to_elements(op: vector.ToElements) -> Run:
    def run(_: Frame, source: Any) -> Any:
        return [take(source, index) for index in np.ndindex(*source.shape)]

    return run


@rule(vector.Print)
def show(op: vector.Print) -> Run:
    def run(frame: Frame, *source: Any) -> None:
        if op.stringLiteral is not None:
            frame.machine.write(op.stringLiteral)
            return
        if op.source:
            type, values = op.source.type, np.asarray(source[0])
            frame.machine.write(
                vector_text(values, element_type(type), isinstance(type, VectorType))
            )
        frame.machine.write(PUNCTUATION[op.punctuation])

    return run
