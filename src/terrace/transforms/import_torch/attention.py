"""Attention as two contractions with a softmax between them."""

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, math, tm_tensor
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap
from terrace.ir.rewrite import Rules
from terrace.ir.types import I1, I64, FloatType, RankedTensorType
from terrace.transforms.decompose.building import Values, binary, softmax
from terrace.transforms.indices import size_of, sizes_of
from terrace.transforms.structured import build

ATTENTION = Rules()


def _product(b: Builder, x: AnyValue, y: AnyValue, dest: AnyValue, transposed: bool) -> AnyValue:
    type = dest.typed(RankedTensorType).type
    *batch, m, n, k = range(type.rank + 1)
    dest = build.fill(b, arith.constant(b, 0, type.element), dest)
    pairs = (x, (m, k)), (y, (n, k) if transposed else (k, n)), (dest, (m, n))
    *ins, out = (Access(z, AffineMap.selecting(k + 1, (*batch, *dims))) for z, dims in pairs)

    def body(b: Builder, s: Values) -> Values:
        return [binary(b, arith.AddF, s[2], binary(b, arith.MulF, s[0], s[1]))]

    return build.generic(b, ins, [out], [*[linalg.PARALLEL] * k, linalg.REDUCTION], body).results[0]


@ATTENTION.rule(tm_tensor.Attention)
def lower_attention(op: tm_tensor.Attention, b: Builder) -> AnyValue:
    """A mask of floats is added to the scores; one of booleans hides those where it is false."""
    query, key, value, *masks = op.inputs
    element, rank = query.type.element, query.type.rank
    types = {x.type.element for x in (key, value, *op.outputs)}
    if (
        not isinstance(element, FloatType)
        or (types | {m.type.element for m in masks}) - {element, I1}
        or I1 in types
    ):
        fix = "convert them to one floating-point type first"
        raise op.error("has operands of different types", fix=fix, kind=UnsupportedError)
    *outer, depth = sizes_of(b, query)
    sizes = [*outer, size_of(b, key, rank - 2)]
    count = b.add(arith.IndexCast(arith.as_value(b, depth), I64)).result
    scale = b.add(math.Sqrt(b.add(arith.SIToFP(count, element)).result)).result

    def weigh(b: Builder, s: Values) -> Values:
        score = binary(b, arith.DivF, s[0], scale)
        if masks and s[1].type is I1:
            return [
                b.add(arith.Select(s[1], score, arith.constant(b, float("-inf"), element))).result
            ]
        return [binary(b, arith.AddF, score, s[1]) if masks else score]

    empty = build.empty(b, sizes, element)
    ins = [build.whole(x) for x in (_product(b, query, key, empty, transposed=True), *masks)]
    [scores] = build.generic(b, ins, [build.whole(empty)], [linalg.PARALLEL] * rank, weigh).results
    return _product(b, softmax(b, scores, rank - 1, empty), value, op.outputs[0], transposed=False)
