"""Rules for the ops of `linalg` that have no body: softmax, pack and unpack."""

import functools
from typing import Any

import numpy as np

from terrace.dialects.linalg import whole
from terrace.interpreter import floats
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import (
    Shape,
    Trap,
    broadcast,
    compute,
    fill_in,
    listed,
    require_equal,
    reshape,
    take,
    transpose,
    updated,
)


def deliver(value: Any, output: Any) -> list[Any]:
    """The results of an op that overwrites all of `output` with `value`."""
    require_equal("its result and its output", value.shape, output.shape)
    if not isinstance(output, Buffer):
        return [value]
    output[...] = value
    return []


def softmax(x: Any, dim: int) -> Any:
    """`exp(x - max) / sum`, with the maximum by `maxnumf` and the sum in order."""
    if 0 in x.shape:
        return x

    def reduced(name: str, values: Any) -> Any:
        rows = (take(values, (*[slice(None)] * dim, slice(i, i + 1))) for i in range(x.shape[dim]))
        return functools.reduce(functools.partial(compute, floats.FUNCTIONS[name]), rows)

    powers = compute(floats.FUNCTIONS["exp"], compute(np.subtract, x, reduced("maxnumf", x)))
    return compute(np.divide, powers, reduced("addf", powers))


@rule(whole.Softmax)
def normalize(op: whole.Softmax) -> Run:
    def run(_: Frame, source: Any, output: Any) -> Any:
        return deliver(softmax(take(source, ...), op.dimension), output)

    return run


class _Tiling:
    """A plain shape, padded to whole tiles; that with each tile split off; and the packed order."""

    def __init__(self, op: whole.Relayout, plain: Shape, packed: Shape, sizes: Any) -> None:
        tiles = dict(zip(op.inner_dims_pos, fill_in(op.static_inner_tiles, sizes), strict=True))
        if min(tiles.values(), default=1) <= 0:
            raise Trap(f"has the tile sizes {listed(tiles.values())}, which are not all positive")
        pairs = [(-(-size // tiles.get(d, 1)), tiles.get(d, 1)) for d, size in enumerate(plain)]
        self.padded = tuple(count * tile for count, tile in pairs)
        self.split = tuple(size for pair in pairs for size in pair)
        outer = [2 * dim for dim in op.outer_dims_perm or range(len(plain))]
        shown = [*outer, *(2 * dim + 1 for dim in tiles)]
        require_equal("its tiles and its packed side", tuple(self.split[a] for a in shown), packed)
        self.order = [*shown, *(axis for axis in range(len(self.split)) if axis not in shown)]
        self.corner = tuple(map(slice, plain))


@rule(whole.Pack)
def pack(op: whole.Pack) -> Run:
    first_size = 1 if op.padding_value else 0

    def run(_: Frame, source: Any, dest: Any, *rest: Any) -> Any:
        tiling = _Tiling(op, source.shape, dest.shape, rest[first_size:])
        if tiling.padded != source.shape:
            if not first_size:
                raise Trap("has tiles that do not divide its source", "give a padding_value")
            source = updated(broadcast(rest[0], tiling.padded), tiling.corner, source)
        return reshape(transpose(reshape(source, tiling.split), tiling.order), dest.shape)

    return run


@rule(whole.UnPack)
def unpack(op: whole.UnPack) -> Run:
    def run(_: Frame, source: Any, dest: Any, *sizes: Any) -> Any:
        tiling = _Tiling(op, dest.shape, source.shape, sizes)
        tiles = reshape(source, tuple(tiling.split[axis] for axis in tiling.order))
        split = transpose(tiles, [tiling.order.index(axis) for axis in range(len(tiling.order))])
        return take(reshape(split, tiling.padded), tiling.corner)

    return run
