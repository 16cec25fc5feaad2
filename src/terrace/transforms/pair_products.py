"""Let a contraction of small integers take two terms of its sum in each lane.

x86 multiplies pairs of 16-bit integers and adds each pair in one instruction. So both inputs are
rewritten with two neighbouring terms in a 32-bit word, less their zero points. No result changes.

    c[m, n] += (a[m, k] - za) * (b[k, n] - zb)      =>      c[m, n] += dot(A[m, j], B[j, n])
"""

from collections.abc import Sequence
from typing import NamedTuple

from terrace.analysis import nests, pairs
from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg
from terrace.dialects.builtin import Module
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import rewrite
from terrace.ir.types import DYNAMIC, I8, I16, I32
from terrace.transforms.simplify import TIDY
from terrace.transforms.simplify.constants import constant_elements
from terrace.transforms.structured import build

_LEAST_REUSE = 8
"""An input that is read less often than this is not worth rewriting at run time."""


class _Factor(NamedTuple):
    """An input whose elements, once widened and less `zero`, fit in 16 bits."""

    read: Access
    widen: Operation
    zero: int


@define_pass("pair-products")
def pair_products(module: Module, options: NoOptions, context: Context) -> None:
    """Rewrite contractions of 8- and 16-bit integers for x86's dot-product instructions."""
    found = [(op, factors) for op in module.find(linalg.Generic) if (factors := _factors(op))]
    if not found or context.gpu or context.target.architecture != "x86_64":
        return
    for op, factors in found:
        loop = _loop_to_halve(op)
        if loop is None:
            message = "its terms are taken one at a time: no reduction has a known, even length"
        elif not all(_is_worth_pairing(op, factor) for factor in factors):
            message = "its terms are taken one at a time: an input is read too few times to pair"
        else:
            message = "its terms are taken two at a time, by a dot-product instruction"
            _pair(op, factors, loop)
        context.remarks.append(Remark("layout", op.location, message))
    rewrite(module, TIDY)


def _factors(op: linalg.Generic) -> list[_Factor] | None:
    if (len(op.inputs), len(op.results)) != (2, 1) or op.results[0].type.element is not I32:
        return None
    (combiner,) = nests.combiners(op) or [None]
    product = combiner and combiner.kind == "add" and combiner.term.producer
    if not isinstance(product, arith.MulI) or not nests.is_regular(op):
        return None
    found: dict[int, _Factor] = {}
    for value in product.operands:
        zero = 0
        if isinstance(less := value.producer, arith.SubI):
            value, zero = less.lhs, arith.constant_int(less.rhs)
        widen = value.producer
        if not isinstance(widen, arith.ExtSI | arith.ExtUI) or zero is None:
            return None
        element = widen.operand
        whole = element.type is I16 and widen.name == arith.ExtSI.name and zero == 0
        fits = whole or (element.type is I8 and abs(zero) < 1 << 14)
        if fits and element.owner is op.body.entry:
            found[element.index] = _Factor(nests.inputs(op)[element.index], widen, zero)
    pure = not op.all_effects()
    return [found[0], found[1]] if len(found) == 2 and pure else None


def _loop_to_halve(op: linalg.Generic) -> int | None:
    for loop in reversed(nests.loops(op, linalg.REDUCTION)):
        size = nests.loop_sizes(op)[loop]
        uses = [[expr for expr in read.results if loop in expr.dims] for read in op.maps[:2]]
        if size != DYNAMIC and size % 2 == 0 and uses == [[Dim(loop)]] * 2:
            return loop
    return None


def _is_worth_pairing(op: linalg.Generic, factor: _Factor) -> bool:
    trips, count = nests.nominal_count(nests.loop_sizes(op)), nests.nominal_count(factor.read.shape)
    return trips >= _LEAST_REUSE * count or constant_elements(factor.read.value) is not None


def _pair(op: linalg.Generic, factors: Sequence[_Factor], loop: int) -> None:
    def body(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        return b.add(arith.AddI(elements[2], pairs.dot(b, elements[0], elements[1]))).values

    b, half = Builder.before(op), nests.loop_sizes(op)[loop] // 2
    ins = [Access(_words(b, factor, loop, half), factor.read.map) for factor in factors]
    op.replace(build.generic(b, ins, nests.outputs(op), op.iterators, body).results)


def _words(b: Builder, factor: _Factor, loop: int, half: int) -> AnyValue:
    source, dim = factor.read.value, factor.read.map.results.index(Dim(loop))
    sizes = build.declared_sizes(b, source)
    sizes[dim] = half

    def every_second(first: int) -> Access:
        exprs = [Dim(i) * 2 + first if i == dim else Dim(i) for i in range(len(sizes))]
        return Access(source, AffineMap.of(len(sizes), exprs))

    def join(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        wide = (b.add(factor.widen.clone({factor.widen.operands[0]: x})) for x in elements[:2])
        zero = arith.constant(b, factor.zero, I32)
        low, high = (b.add(arith.SubI(each.values[0], zero)).result for each in wide)
        low = b.add(arith.AndI(low, arith.constant(b, 0xFFFF, I32))).result
        high = b.add(arith.ShLI(high, arith.constant(b, 16, I32))).result
        return b.add(arith.OrI(low, high)).values

    dest, iterators = build.whole(build.empty(b, sizes, I32)), [linalg.PARALLEL] * len(sizes)
    return build.generic(b, [every_second(0), every_second(1)], [dest], iterators, join).results[0]
