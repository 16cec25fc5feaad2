"""Keep a convolution from multiplying the zeros that were put between its image's elements.

A transposed convolution of stride 2 is exported as a plain one over such an image. Every second
output then meets every second weight, so it is one small convolution for each *phase*, over the
image as it was. The weights must be finite constants, since infinity times zero is no zero. Only
the sign of a zero sum can change, so a strict context leaves the op alone.

    y[o] += spread[o + k] * w[k]      =>      y[2q + r] += x[q + t + c] * w[2t + k0], for each r
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, tensor
from terrace.dialects.builtin import Module
from terrace.dialects.mixed import Index, Slice
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import rewrite
from terrace.ir.types import DYNAMIC, element_type
from terrace.transforms.simplify import TIDY
from terrace.transforms.simplify.constants import constant_elements
from terrace.transforms.simplify.generalize import write_into
from terrace.transforms.simplify.generics import uniform_value
from terrace.transforms.simplify.reshapes import Reshape
from terrace.transforms.structured import build

_MOST_PHASES = 16


class _Window(NamedTuple):
    """A dimension of the image that is read at `output + tap`, and has data at every `stride`."""

    dim: int
    output: int
    tap: int
    offset: int
    stride: int


@define_pass("split-phases", reassociates=True)
def split_phases(module: Module, options: NoOptions, context: Context) -> None:
    """Turn a convolution over an image with zeros between its elements into dense ones."""
    changed = False
    for op in () if context.strict else module.find(linalg.Generic):
        if nests.is_contraction(op) and (count := _split(op, 0) or _split(op, 1)):
            message = f"its image has zeros between its elements, so it runs in {count} phases"
            context.remarks.append(Remark("tiling", op.location, message))
            changed = True
    if changed:
        rewrite(module, TIDY)


def _wide(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _spread(value: AnyValue, b: Builder) -> tensor.InsertSlice | None:
    """The insertion into zeros that `value` is, but for dimensions of size 1."""
    while isinstance(op := value.owner, Reshape):
        if _wide(op.src.type.shape) != _wide(op.result.type.shape):
            return None
        value = op.src
    if not isinstance(op, tensor.InsertSlice) or len(op.operands) > 2:
        return None
    if max(op.static_strides, default=1) == 1 or min(op.static_strides) < 1:
        return None
    background = uniform_value(op.dest, b)
    whole = op.source.type.shape == op.static_sizes and op.dest.type.is_static
    return op if background and arith.constant_number(background) == 0 and whole else None


def _windows(op: linalg.Generic, image: Access, spread: tensor.InsertSlice) -> list[_Window] | None:
    dims = [dim for dim, size in enumerate(spread.dest.type.shape) if size != 1]
    others = [expr for each in op.maps if each is not image.map for expr in each.results]
    found: list[_Window] = []
    for dim, (expr, own) in enumerate(zip(image.map.results, dims, strict=True)):
        if (stride := spread.static_strides[own]) > 1:
            loops = sorted(expr.dims, key=lambda loop: op.iterators[loop] == linalg.REDUCTION)
            kinds = [op.iterators[loop] for loop in loops]
            if kinds != [linalg.PARALLEL, linalg.REDUCTION]:
                return None
            output, tap = map(Dim, loops)
            # Only the weights and the result are cut into phases, so only they may have the loops.
            in_image = [e for e in image.map.results if e.dims & expr.dims]
            elsewhere = [e for e in others if e.dims & expr.dims]
            if in_image != [output + tap] or elsewhere != [tap, output]:
                return None
            found.append(_Window(dim, loops[0], loops[1], spread.static_offsets[own], stride))
    return found


def _split(op: linalg.Generic, position: int) -> int:
    """Replace the op if this input is spread out, and say by how many."""
    b, sizes = Builder.before(op), nests.loop_sizes(op)
    ins, [out] = nests.inputs(op), nests.outputs(op)
    image, weights = ins[position], ins[1 - position]
    data, spread = constant_elements(weights.value), _spread(image.value, b)
    if not data or not spread or DYNAMIC in sizes or 1 in image.shape:
        return 0
    windows = _windows(op, image, spread) or []
    phases = list(itertools.product(*(range(window.stride) for window in windows)))
    if not 1 < len(phases) <= _MOST_PHASES or not np.isfinite(data.array()).all():
        return 0
    dense, result = _dense_image(image, spread, windows, b), out.value
    for phase in phases:
        firsts = {w.output: (r, w.stride) for w, r in zip(windows, phase, strict=True)}
        firsts |= {w.tap: ((w.offset - firsts[w.output][0]) % w.stride, w.stride) for w in windows}
        if any(first >= sizes[loop] for loop, (first, _) in firsts.items()):
            continue
        shifts, shape = [0] * len(image.shape), nests.Access(dense, image.map).shape
        for w in windows:
            shifts[w.dim] = (firsts[w.output][0] + firsts[w.tap][0]) // w.stride
        rest = [size - shift for size, shift in zip(shape, shifts, strict=True)]
        parts = [
            Access(
                b.add(tensor.ExtractSlice.of(dense, Slice.dense(shifts, rest))).result, image.map
            ),
            Access(
                b.add(tensor.ExtractSlice.of(weights.value, _every(weights, firsts))).result,
                weights.map,
            ),
        ]
        written = _every(out, firsts)
        dest = Access(b.add(tensor.ExtractSlice.of(result, written)).result, out.map)
        new = build.generic(b, parts[:: 1 - 2 * position], [dest], op.iterators, op.body.clone({}))
        result = b.add(tensor.InsertSlice(new.results[0], result, *written.fields())).result
    op.replace([result])
    return len(phases)


def _every(access: Access, firsts: dict[int, tuple[int, int]]) -> Slice:
    """The elements that the loops meet, if each in `firsts` has this first trip and this step."""
    pairs = [
        firsts.get(e.position, (0, 1)) if isinstance(e, Dim) else (0, 1) for e in access.map.results
    ]
    counts = [len(range(a, n, step)) for (a, step), n in zip(pairs, access.shape, strict=True)]
    return Slice(tuple(a for a, _ in pairs), tuple(counts), tuple(step for _, step in pairs))


def _dense_image(
    image: Access, spread: tensor.InsertSlice, windows: Sequence[_Window], b: Builder
) -> AnyValue:
    """The image without the zeros between its elements, but with those round them."""
    shape, offsets = list[Index](spread.dest.type.shape), list[Index](spread.static_offsets)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for w in windows:
        shape[dims[w.dim]] = len(range(w.offset % w.stride, image.shape[w.dim], w.stride))
        offsets[dims[w.dim]] = w.offset // w.stride
    element = element_type(image.value.type)
    zeros = build.fill(
        b, arith.constant(b, 0, element), build.empty(b, [shape[d] for d in dims], element)
    )
    return write_into(b, spread.source, zeros, offsets, dims)
