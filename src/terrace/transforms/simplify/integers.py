"""Rules that compute sums of integers no wider than their only user needs them."""

from collections.abc import Sequence
from typing import Literal

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg
from terrace.ir import AnyValue, Builder
from terrace.ir.rewrite import Rules
from terrace.ir.types import I32, I64, IntegerType, element_type
from terrace.transforms.structured import build, operands

INTEGERS = Rules()


@INTEGERS.rule(linalg.Generic)
def narrow_products(op: linalg.Generic, b: Builder) -> Literal[True] | None:
    """The low bits of a sum of products depend on the factors' low bits alone.

    torch-mlir exports every integer matmul with a sum of 64 bits, which it then truncates.
    """
    wide = op.inputs[0] if len(op.inputs) == len(op.results) == 1 else None
    product = wide and len(wide.uses) == 1 and element_type(wide.type) is I64 and wide.owner
    if not isinstance(product, linalg.Generic) or not nests.is_contraction(product):
        return None
    element, casts = (
        op.body.entry.arguments[0],
        [x.users[0] for x in product.body.entry.arguments[:2]],
    )
    truncation, *others = element.users or [None]
    if others or not isinstance(truncation, arith.TruncI):
        return None
    kept = truncation.result.type
    if not isinstance(kept, IntegerType) or kept.width > 32:
        return None
    if not all(isinstance(cast, nests.WIDENINGS) for cast in casts):
        return None

    def body(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        x, y = (
            v if v.type is I32 else b.add(cast.create([v], (1,), [I32])).values[0]
            for cast, v in zip(casts, elements, strict=False)
        )
        return b.add(arith.AddI(elements[2], b.add(arith.MulI(x, y)).result)).values

    def cut(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        return b.add(arith.TruncI(elements[0], I32)).values

    (start, written), b = nests.outputs(product)[0], Builder.before(product)
    dest = build.whole(build.empty(b, build.declared_sizes(b, start), I32))
    low = build.generic(b, [build.whole(start)], [dest], [linalg.PARALLEL] * dest.map.dims, cut)
    out = Access(low.results[0], written)
    narrow = build.generic(b, nests.inputs(product), [out], product.iterators, body)
    operands.set_access(op, 0, Access(narrow.results[0], op.maps[0]))
    if kept is I32:
        truncation.replace([element])
    return True
