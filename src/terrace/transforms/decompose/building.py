"""Loop nests and small generic ops, for writing one op in terms of others."""

from collections.abc import Callable, Sequence

from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg, math, scf
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap
from terrace.ir.types import element_type
from terrace.transforms.indices import sizes_of
from terrace.transforms.structured import build

Values = Sequence[AnyValue]


def nest(
    b: Builder,
    sizes: Sequence[Index],
    inits: Values,
    body: Callable[[Builder, list[AnyValue], Values], Values],
    outer: Values = (),
) -> Values:
    """Loops from 0 to each size round `body`, which gets the indices and the carried values."""
    if not sizes:
        return body(b, list(outer), inits)
    return scf.loop(
        b, 0, sizes[0], 1, inits, lambda b, i, xs: nest(b, sizes[1:], xs, body, [*outer, i])
    )


def binary(b: Builder, kind: type[arith.Binary], x: AnyValue, y: Index) -> AnyValue:
    return b.add(kind(x, arith.as_value(b, y))).result


def softmax(b: Builder, x: AnyValue, dim: int, dest: AnyValue) -> AnyValue:
    """exp(x - max(x)), divided by its sum, along one dimension."""
    sizes, element = sizes_of(b, x), element_type(x.type)
    loops = range(len(sizes))
    rows = AffineMap.selecting(len(sizes), (d for d in loops if d != dim))

    def reduced(value: AnyValue, kind: type[arith.Binary], start: float) -> Access:
        empty = build.empty(b, sizes[:dim] + sizes[dim + 1 :], element)
        out = Access(build.fill(b, arith.constant(b, start, element), empty), rows)
        kinds = [linalg.REDUCTION if d == dim else linalg.PARALLEL for d in loops]
        op = build.generic(
            b, [build.whole(value)], [out], kinds, lambda b, s: [binary(b, kind, *s)]
        )
        return Access(op.results[0], rows)

    def exponential(b: Builder, s: Values) -> Values:
        return [b.add(math.Exp(binary(b, arith.SubF, s[0], s[1]))).result]

    def quotient(b: Builder, s: Values) -> Values:
        return [binary(b, arith.DivF, s[0], s[1])]

    parallel = [linalg.PARALLEL] * len(sizes)
    ins = [build.whole(x), reduced(x, arith.MaximumF, float("-inf"))]
    [x] = build.generic(
        b, ins, [build.whole(build.empty_like(b, x))], parallel, exponential
    ).results
    ins = [build.whole(x), reduced(x, arith.AddF, 0)]
    return build.generic(b, ins, [build.whole(dest)], parallel, quotient).results[0]
