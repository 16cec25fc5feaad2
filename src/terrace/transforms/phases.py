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
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import rewrite
from terrace.ir.types import DYNAMIC
from terrace.transforms.indices import apply, minimum
from terrace.transforms.simplify import TIDY
from terrace.transforms.simplify.constants import constant_elements
from terrace.transforms.simplify.generalize import write_into
from terrace.transforms.simplify.generics import uniform_value
from terrace.transforms.simplify.reshapes import Reshape
from terrace.transforms.structured import build

_MOST_PHASES = 16
_Steps = dict[int, tuple[int, int]]
"""For some loops or dimensions, the first index and the step."""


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
    if not isinstance(op, tensor.InsertSlice) or op.offsets or op.strides:
        return None
    if max(op.static_strides, default=1) == 1 or min(op.static_strides) < 1:
        return None
    background = uniform_value(op.dest, b)
    # A dimension of size 1 is dropped, so the source must not be empty there.
    pairs = zip(op.static_sizes, op.dest.type.shape, strict=True)
    whole = op.source.type.shape == op.static_sizes and all(n == 1 for n, m in pairs if m == 1)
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
    if not data or not spread or 1 in image.shape:
        return 0
    windows = _windows(op, image, spread) or []
    phases = list(itertools.product(*(range(window.stride) for window in windows)))
    if not 1 < len(phases) <= _MOST_PHASES or not np.isfinite(data.array()).all():
        return 0
    dense, result = _dense_image(spread, windows, b), out.value
    for phase in phases:
        firsts = {w.output: (r, w.stride) for w, r in zip(windows, phase, strict=True)}
        firsts |= {w.tap: ((w.offset - firsts[w.output][0]) % w.stride, w.stride) for w in windows}
        if any(DYNAMIC != sizes[loop] <= first for loop, (first, _) in firsts.items()):
            continue
        shifts = {w.dim: ((firsts[w.output][0] + firsts[w.tap][0]) // w.stride, 1) for w in windows}
        taps = _every(b, weights.value, _by_dimension(weights, firsts))
        written = _every(b, out.value, _by_dimension(out, firsts))
        parts = [
            _part(b, dense, _every(b, dense, shifts), image.map),
            _part(b, weights.value, taps, weights.map),
        ]
        dest = _part(b, result, written, out.map)
        new = build.generic(b, parts[:: 1 - 2 * position], [dest], op.iterators, op.body.clone({}))
        result = b.add(tensor.InsertSlice(new.results[0], result, *written.fields())).result
    op.replace([result])
    return len(phases)


def _part(b: Builder, whole: AnyValue, box: Slice, map: AffineMap) -> Access:
    return Access(b.add(tensor.ExtractSlice.of(whole, box)).result, map)


def _by_dimension(access: Access, by_loop: _Steps) -> _Steps:
    loops = {dim: e.position for dim, e in enumerate(access.map.results) if isinstance(e, Dim)}
    return {dim: by_loop[loop] for dim, loop in loops.items() if loop in by_loop}


def _count(b: Builder, first: Index, end: Index, step: int) -> Index:
    """The length of a range whose first element is less than a step past its end."""
    return apply(b, (Dim(1) - Dim(0) + (step - 1)) // step, [first, end])


def _every(b: Builder, whole: AnyValue, steps: _Steps) -> Slice:
    """The elements that are met with these steps. If there are none, it starts at the end."""
    sizes = build.declared_sizes(b, whole)
    offsets, strides = list[Index]([0] * len(sizes)), list[Index]([1] * len(sizes))
    for dim, (first, step) in steps.items():
        offsets[dim], strides[dim] = first and minimum(b, first, sizes[dim]), step
        sizes[dim] = _count(b, offsets[dim], sizes[dim], step)
    return Slice(tuple(offsets), tuple(sizes), tuple(strides))


def _dense_image(spread: tensor.InsertSlice, windows: Sequence[_Window], b: Builder) -> AnyValue:
    """The image without the zeros between its elements, but with those round them."""
    shape, offsets = build.declared_sizes(b, spread.dest), list[Index](spread.static_offsets)
    dims = [dim for dim, size in enumerate(spread.dest.type.shape) if size != 1]
    for w in windows:
        shape[dims[w.dim]] = _count(b, w.offset % w.stride, shape[dims[w.dim]], w.stride)
        offsets[dims[w.dim]] = w.offset // w.stride
    element = spread.dest.type.element
    zeros = build.fill(
        b, arith.constant(b, 0, element), build.empty(b, [shape[d] for d in dims], element)
    )
    return write_into(b, spread.source, zeros, offsets, dims)
