"""Rules for the ops that move vectors from and to tensors and buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import vector
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import (
    Shape,
    broadcast,
    cell,
    checked_indices,
    out_of_bounds,
    reshape,
    take,
    transpose,
    updated,
)
from terrace.ir import AnyValue, Operation
from terrace.ir.affine import Dim


def outer_mask(op: Operation) -> AnyValue | None:
    """The mask of the `vector.mask` that an op stands in."""
    return op.parent.mask if isinstance(op.parent, vector.Mask) else None


class _Transfer:
    """A transfer as a box of its base, with dimensions in the base's order, as its mask has."""

    def __init__(self, op: vector.TransferRead | vector.TransferWrite, shape: Shape) -> None:
        results = op.permutation_map.results
        walks = {e.position: axis for axis, e in enumerate(results) if isinstance(e, Dim)}
        self.rank, self.inner = op.base.type.rank, cell(op.base.type.element)[1]
        self.dims = sorted(walks)
        self.box = tuple(shape[walks[dim]] for dim in self.dims)
        self.in_bounds = [op.in_bounds[walks[dim]] for dim in self.dims]
        self.to_box = [*(walks[dim] for dim in self.dims), *range(len(results), len(shape))]
        """The vector's axes in the order of the box."""
        self.shape, self._is_plain = shape, self.to_box == list(range(len(shape)))

    def as_vector(self, box: Any) -> Any:
        """A box with its axes in the vector's order, and repeated along those that it lacks."""
        if self._is_plain:
            return box
        order = sorted(range(len(self.to_box)), key=self.to_box.__getitem__)
        unspread = tuple(size if axis in self.to_box else 1 for axis, size in enumerate(self.shape))
        return broadcast(reshape(transpose(box, order), unspread), self.shape)

    def locate(self, whole: Shape, indices: Sequence[Any], mask: Any) -> tuple[Any, Any]:
        """A key for the base, and which elements of the box it stands for; None means all."""
        key: list[Any] = list(map(int, indices))
        chosen = None if mask is None else np.asarray(mask).reshape(self.box)
        if chosen is not None and chosen.all():
            chosen = None
        unmasked = chosen
        for axis, (dim, size) in enumerate(zip(self.dims, self.box, strict=True)):
            if not self.in_bounds[axis] and key[dim] + size > whole[dim]:
                inside = np.arange(size) < whole[dim] - key[dim]
                inside = inside.reshape(-1, *[1] * (len(self.box) - axis - 1))
                chosen = np.broadcast_to(inside if chosen is None else chosen & inside, self.box)
        if chosen is not unmasked:
            self._check_padded(whole, key, unmasked)
        if chosen is None:
            checked_indices(key, whole)
            for dim, size in zip(self.dims, self.box, strict=True):
                if key[dim] + size > whole[dim]:
                    raise out_of_bounds(key[dim] + size - 1, dim, whole[dim])
                key[dim] = slice(key[dim], key[dim] + size)
            return tuple(key), None
        if not chosen.any():
            return None, chosen
        for dim, steps in zip(self.dims, np.nonzero(chosen), strict=True):
            key[dim] = key[dim] + steps
        return checked_indices(key, whole), chosen

    def _check_padded(self, whole: Shape, start: Sequence[int], mask: Any) -> None:
        """A lane that is padded may lie past the end only where `in_bounds` is false."""
        lanes = np.nonzero(np.ones(self.box, bool) if mask is None else mask)
        if not lanes[0].size:
            return
        for dim, first in enumerate(start):
            last, may_pass_end = first, False
            if dim in self.dims:
                axis = self.dims.index(dim)
                first, last = first + int(lanes[axis].min()), first + int(lanes[axis].max())
                may_pass_end = not self.in_bounds[axis]
            if first < 0 or (last >= whole[dim] and not may_pass_end):
                raise out_of_bounds(first if first < 0 else last, dim, whole[dim])


def mask_of_lanes(op: vector.TransferRead, mask: Any) -> Any:
    """A read's mask, which is in the base's order, with the shape of its result."""
    transfer = _Transfer(op, op.result.type.shape)
    box = reshape(mask, transfer.box + (1,) * len(transfer.inner))
    return transfer.as_vector(broadcast(box, transfer.box + transfer.inner))


@rule(vector.TransferRead)
def transfer_read(op: vector.TransferRead) -> Run:
    transfer, masked_by = _Transfer(op, op.result.type.shape), op.mask or outer_mask(op)

    def run(frame: Frame, base: Any, *operands: Any) -> Any:
        padding, mask = operands[transfer.rank], masked_by and frame.values[masked_by]
        key, chosen = transfer.locate(base.shape, operands[: transfer.rank], mask)
        if chosen is None:
            box = take(base, key)
        else:
            box = broadcast(padding, transfer.box + transfer.inner)
            if key is not None:
                box = updated(box, chosen, take(base, key))
        return transfer.as_vector(box)

    return run


@rule(vector.TransferWrite)
def transfer_write(op: vector.TransferWrite) -> Run:
    transfer, masked_by = _Transfer(op, op.value.type.shape), op.mask or outer_mask(op)
    is_plain = transfer.to_box == sorted(transfer.to_box)

    def run(frame: Frame, value: Any, base: Any, *operands: Any) -> Any:
        mask = masked_by and frame.values[masked_by]
        key, chosen = transfer.locate(base.shape, operands[: transfer.rank], mask)
        if key is None:
            return base
        box = value if is_plain else transpose(value, transfer.to_box)
        part = box if chosen is None else take(box, chosen)
        if not isinstance(base, Buffer):
            return updated(base, key, part)
        base[key] = part
        return None

    return run
