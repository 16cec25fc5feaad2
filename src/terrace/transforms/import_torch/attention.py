"""Attention as two contractions with a softmax between them.

Grouped heads and causal masks arrive as broadcasts and comparisons, which fusion takes from here.
"""

from math import inf

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, math, tm_tensor
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap
from terrace.ir.pipeline import Context
from terrace.ir.types import F32, F64, I1, I64, FloatType, RankedTensorType, Type
from terrace.transforms.decompose.building import Values, binary, softmax
from terrace.transforms.import_torch.building import select
from terrace.transforms.indices import size_of, sizes_of
from terrace.transforms.structured import build


def lower_attention(op: tm_tensor.Attention, b: Builder, context: Context) -> Values:
    """A mask of floats is added to the scores; one of booleans hides those where it is false."""
    (query, key, value, *masks), [output] = op.inputs, op.outputs
    numbers = [query, key, value, output, *(m for m in masks if m.type.element is not I1)]
    if not all(isinstance(x.type.element, FloatType) for x in numbers):
        fix = "convert them to a floating-point type first; only the mask may be i1"
        raise op.error("has operands that are not floats", fix=fix, kind=UnsupportedError)
    element, rank = F64 if query.type.element is F64 else F32, query.type.rank
    *outer, depth = sizes_of(b, query)
    count = b.add(arith.IndexCast(arith.as_value(b, depth), I64)).result
    scale = b.add(math.Sqrt(b.add(arith.SIToFP(count, element)).result)).result
    parallel = [linalg.PARALLEL] * rank

    def weigh(b: Builder, s: Values) -> Values:
        score = binary(b, arith.DivF, s[0], scale)
        return [binary(b, arith.AddF, score, _bias(b, s[1], element)) if masks else score]

    empty = build.empty(b, [*outer, size_of(b, key, rank - 2)], element)
    ins = [build.whole(x) for x in (_product(b, query, key, empty, transposed=True), *masks)]
    [scores] = build.generic(b, ins, [build.whole(empty)], parallel, weigh).results
    weights = softmax(b, scores, rank - 1, empty)
    if output.type.element is element and not masks:
        return [_product(b, weights, value, output, transposed=False)]

    def finish(b: Builder, s: Values) -> Values:
        mean = select(b, s[1], s[:1], [arith.constant(b, 0, element)]) if masks else s
        return [_resized(b, mean[0], output.type.element)]

    wide = build.empty(b, build.declared_sizes(b, output), element)
    ins = [build.whole(_product(b, weights, value, wide, transposed=False))]
    ins += (_shows_any(b, mask) for mask in masks)
    return build.generic(b, ins, [build.whole(output)], parallel, finish).results


def _shows_any(b: Builder, mask: AnyValue) -> Access:
    """Whether each query sees a key. It is asked of the mask, because layers share that."""
    *sizes, _ = sizes_of(b, mask)
    rows = AffineMap.selecting(len(sizes) + 1, range(len(sizes)))
    none = build.fill(b, arith.constant(b, 0, I1), build.empty(b, sizes, I1))

    def body(b: Builder, s: Values) -> Values:
        shown = s[0]
        if shown.type is not I1:
            shown = b.add(arith.CmpF("une", shown, arith.constant(b, -inf, shown.type))).result
        return [binary(b, arith.OrI, s[1], shown)]

    iterators = [*[linalg.PARALLEL] * len(sizes), linalg.REDUCTION]
    op = build.generic(b, [build.whole(mask)], [Access(none, rows)], iterators, body)
    return Access(op.results[0], rows)


def _bias(b: Builder, mask: AnyValue, type: Type) -> AnyValue:
    if mask.type is not I1:
        return _resized(b, mask, type)
    shown, hidden = (arith.constant(b, number, type) for number in (0, -inf))
    return b.add(arith.Select(mask, shown, hidden)).result


def _resized(b: Builder, x: AnyValue, type: Type) -> AnyValue:
    """One of the two types is f32 or f64, so if they differ, they differ in width."""
    if x.type is type:
        return x
    grows = isinstance(type, FloatType) and x.typed(FloatType).type.width < type.width
    return b.add((arith.ExtF if grows else arith.TruncF)(x, type)).result


def _product(b: Builder, x: AnyValue, y: AnyValue, dest: AnyValue, transposed: bool) -> AnyValue:
    type = dest.typed(RankedTensorType).type
    *batch, m, n, k = range(type.rank + 1)
    dest = build.fill(b, arith.constant(b, 0, type.element), dest)
    pairs = (x, (m, k)), (y, (n, k) if transposed else (k, n)), (dest, (m, n))
    *ins, out = (Access(z, AffineMap.selecting(k + 1, (*batch, *dims))) for z, dims in pairs)

    def body(b: Builder, s: Values) -> Values:
        factors = (_resized(b, factor, type.element) for factor in s[:2])
        return [binary(b, arith.AddF, s[2], binary(b, arith.MulF, *factors))]

    return build.generic(b, ins, [out], [*[linalg.PARALLEL] * k, linalg.REDUCTION], body).results[0]
