"""What the host prepares for attention: counts, buffers, and where keys stop mattering."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from terrace.analysis.nests import Access
from terrace.dialects import arith, bufferization, linalg, memref, tensor
from terrace.dialects import math as math_ops
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Const, Dim, Expr, Symbol
from terrace.ir.types import I64, MemRefType, RankedTensorType
from terrace.transforms.gpu.attention.formulas import DEPTH, KEY, WIDTH, Element
from terrace.transforms.gpu.attention.recognize import Attention, Operand
from terrace.transforms.gpu.attention.tracing import Tracer
from terrace.transforms.indices import apply, sizes_of
from terrace.transforms.structured import build


class Placed(NamedTuple):
    """A buffer, and its indices in terms of the kernel's loops."""

    buffer: AnyValue
    indices: tuple[Expr, ...]


class Point:
    """Values for the kernel's loops."""

    def __init__(self, tracer: Tracer, loops: Sequence[Index]) -> None:
        self._tracer, self._loops = tracer, list(loops)

    def moved(self, loop: Dim, index: Index) -> "Point":
        loops = [index if n == loop.position else each for n, each in enumerate(self._loops)]
        return Point(self._tracer, loops)

    def index(self, b: Builder, expr: Expr) -> Index:
        count, symbols = len(self._loops), self._tracer.symbols
        dims = [Dim(n) for n in range(count + len(symbols))]
        expr = self._tracer.exact(expr).substitute(dims[:count], dims[count:])
        return apply(b, expr, [*self._loops, *symbols])

    def indices(self, b: Builder, place: Placed) -> list[Index]:
        return [self.index(b, each) for each in place.indices]

    def load(self, b: Builder, place: Placed) -> memref.Load:
        at = [arith.as_value(b, each) for each in self.indices(b, place)]
        return b.add(memref.Load(place.buffer, at))


def counts_of(b: Builder, found: Attention) -> list[Index]:
    """The trip count of each of the kernel's loops."""
    counts = build.trip_counts(b, found.op)
    batch = [
        size if size >= 0 else apply(b, Dim(0) // stride, [counts[loop]])
        for loop, size, stride in found.batch
    ]
    own = found.tracer.size(DEPTH), found.tracer.size(WIDTH)
    return [*(counts[loop] for loop in found.loops), *own, *batch]


def buffer_type(value: AnyValue) -> MemRefType:
    type = value.typed(RankedTensorType).type
    return MemRefType(type.shape, type.element)


def placed(b: Builder, element: Element) -> Placed:
    op = bufferization.ToBuffer(element.tensor, buffer_type(element.tensor), read_only=True)
    return Placed(b.add(op).result, element.indices or ())


def readable(b: Builder, tracer: Tracer, operand: Operand, counts: Sequence[Index]) -> Element:
    """The operand's numbers of 16 bits, where TMA can read them."""
    if operand.copy is None:
        return operand.element
    source, at, (loops, scale) = operand.element.tensor, operand.element.indices or (), operand.copy
    is_sliced = any(tracer.is_cut(x) or Symbol in map(type, x.leaves()) for x in at)
    renamed = [Dim(loops.index(n)) if n in loops else Const(0) for n in range(len(counts))]

    def extracted(b: Builder) -> AnyValue:
        point = Point(tracer, [build.loop_expression(b, x) for x in renamed])
        indices = [arith.as_value(b, point.index(b, each)) for each in at]
        return b.add(tensor.Extract(source, indices)).result

    def unscaled(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        """Two roundings in f32 are too small to change which number of 16 bits is nearest."""
        x = extracted(b) if is_sliced else elements[0]
        if scale != 1:
            x = b.add(arith.DivF(x, arith.constant(b, scale, x.type))).result
        return [x if x.type is operand.type else b.add(arith.TruncF(x, operand.type)).result]

    maps = [] if is_sliced else [AffineMap.of(len(loops), [x.substitute(renamed) for x in at])]
    dest = build.whole(build.empty(b, [counts[n] for n in loops], operand.type))
    kinds = [linalg.PARALLEL] * len(loops)
    copy = build.generic(b, [Access(source, each) for each in maps], [dest], kinds, unscaled)
    return Element(copy.results[0], tuple(map(Dim, loops)))


def finite_from(b: Builder, rows: Element) -> Element:
    """For keys or values: the row from which on all numbers are finite.

    A weight of zero makes NaN of any other, so those before it cannot be skipped, even if hidden.
    """
    outer = (rows.indices or ())[:-1]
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
