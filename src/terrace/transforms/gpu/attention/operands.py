"""What the host prepares for attention: counts, buffers, and where keys stop mattering."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from terrace.analysis.nests import Access
from terrace.dialects import arith, bufferization, linalg
from terrace.dialects import math as math_ops
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Dim, Expr
from terrace.ir.types import I64, MemRefType, RankedTensorType
from terrace.transforms.gpu.attention.formulas import DEPTH, KEY, WIDTH, Element
from terrace.transforms.gpu.attention.recognize import Attention, Operand
from terrace.transforms.indices import apply, sizes_of
from terrace.transforms.structured import build


class Placed(NamedTuple):
    """A buffer, and its indices in terms of the kernel's loops."""

    buffer: AnyValue
    indices: tuple[Expr, ...]


def counts_of(b: Builder, found: Attention) -> list[Index]:
    """The trip count of each of the kernel's loops."""
    counts, sizes = build.trip_counts(b, found.op), found.tracer.sizes
    batch = [
        size if size >= 0 else apply(b, Dim(0) // stride, [counts[loop]])
        for loop, size, stride in found.batch
    ]
    own = sizes[DEPTH.position], sizes[WIDTH.position]
    return [*(counts[loop] for loop in found.loops), *own, *batch]


def buffer_type(value: AnyValue) -> MemRefType:
    type = value.typed(RankedTensorType).type
    return MemRefType(type.shape, type.element)


def placed(b: Builder, element: Element) -> Placed:
    op = bufferization.ToBuffer(element.tensor, buffer_type(element.tensor), read_only=True)
    return Placed(b.add(op).result, element.indices or ())


def readable(b: Builder, operand: Operand, counts: Sequence[Index]) -> Element:
    """The operand's numbers of 16 bits, where TMA can read them."""
    source, scale = operand.element, operand.copy_scale
    if scale is None:
        return source
    used = sorted({loop for index in source.indices or () for loop in index.dims})
    loops = [*(n for n in used if n > WIDTH.position), *(n for n in used if n <= WIDTH.position)]
    renamed = [Dim(loops.index(n)) if n in loops else 0 for n in range(len(counts))]
    read = AffineMap.of(len(loops), [each.substitute(renamed) for each in source.indices or ()])

    def unscaled(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        """Two roundings in f32 are too small to change which number of 16 bits is nearest."""
        x = elements[0]
        if scale != 1:
            x = b.add(arith.DivF(x, arith.constant(b, scale, x.type))).result
        return [x if x.type is operand.type else b.add(arith.TruncF(x, operand.type)).result]

    dest = build.whole(build.empty(b, [counts[n] for n in loops], operand.type))
    copy = build.generic(
        b, [Access(source.tensor, read)], [dest], [linalg.PARALLEL] * len(loops), unscaled
    )
    return Element(copy.results[0], tuple(map(Dim, loops)))


def finite_from(b: Builder, rows: Element) -> Element:
    """For keys or values: the row from which on all numbers are finite.

    A weight of zero makes NaN of any other, so those before it cannot be skipped, even if hidden.
    """
    *outer, _ = rows.indices or ()
    dim, type = outer.index(KEY), rows.type

    def largest(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        return [b.add(arith.MaximumF(b.add(math_ops.AbsF(elements[0])).result, elements[1])).result]

    def latest(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        is_finite = b.add(arith.CmpF("olt", elements[0], arith.constant(b, math.inf, type))).result
        after = b.add(arith.IndexCast(build.loop_expression(b, Dim(dim) + 1), I64)).result
        end = b.add(arith.Select(is_finite, arith.constant(b, 0, I64), after)).result
        return [b.add(arith.MaxSI(end, elements[1])).result]

    value = rows.tensor
    for along, element, body in (len(outer), type, largest), (dim, I64, latest):
        sizes = sizes_of(b, value)
        kept = [n for n in range(len(sizes)) if n != along]
        empty = build.empty(b, [sizes[n] for n in kept], element)
        start = Access(
            build.fill(b, arith.constant(b, 0, element), empty),
            AffineMap.selecting(len(sizes), kept),
        )
        kinds = [linalg.PARALLEL if n in kept else linalg.REDUCTION for n in range(len(sizes))]
        value = build.generic(b, [build.whole(value)], [start], kinds, body).results[0]
    return Element(value, (*outer[:dim], *outer[dim + 1 :]))
