"""Rewrite affine loops, conditions and accesses into `scf`, `memref` and `vector`.

Their indices are computed by `affine.apply`, `min` and `max`. Unlike upstream's pass, this one
keeps those three: later passes reason about them, and the back ends emit them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from terrace.analysis.neutrals import of_no_terms
from terrace.dialects import affine, arith, checks, memref, scf, vector
from terrace.dialects.mixed import Index, mix
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.affine import AffineMap, Dim, Expr, Symbol
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import Rules, rewrite_once
from terrace.ir.types import I1, element_type
from terrace.transforms.indices import add, apply, folded, multiply

Values = Sequence[AnyValue]
_LOWERINGS = Rules()


@define_pass("lower-affine")
def lower_affine(module: Operation, options: NoOptions, context: Context) -> None:
    """Rewrite affine loops, conditions and accesses; keep affine.apply, min and max."""
    rewrite_once(module, _LOWERINGS)


def _compute(
    b: Builder, kind: type[affine.Mapping], dims: int, exprs: Sequence[Expr], inputs: Values
) -> AnyValue:
    """One expression, or the least or greatest of several."""
    match exprs:
        case [expr] if all(isinstance(atom, Dim | Symbol) for atom in expr.linear.terms):
            names = [Dim(position) for position in range(len(inputs))]
            return arith.as_value(b, apply(b, expr.substitute(names, names[dims:]), inputs))
        case _:
            map = AffineMap(dims, len(inputs) - dims, tuple(exprs))
            return b.add((affine.Apply if len(exprs) == 1 else kind)(map, inputs)).result


def _indices(b: Builder, map: AffineMap, inputs: Values) -> list[AnyValue]:
    return [_compute(b, affine.Apply, map.dims, [expr], inputs) for expr in map.results]


def _with_scf_yield(region: Region) -> Region:
    for block in region.blocks:
        Builder.before(old := block.terminator).add(scf.Yield(old.operands))
        old.erase()
    return region.take()


@_LOWERINGS.rule(affine.For)
def lower_for(op: affine.For, b: Builder) -> Values:
    low, high = op.lowerBoundMap, op.upperBoundMap
    lower = _compute(b, affine.Max, low.dims, low.results, op.lower_inputs)
    upper = _compute(b, affine.Min, high.dims, high.results, op.upper_inputs)
    step = arith.constant(b, op.step)
    return b.add(scf.For(lower, upper, step, op.inits, _with_scf_yield(op.body))).results


@_LOWERINGS.rule(affine.If)
def lower_if(op: affine.If, b: Builder) -> Values:
    zero, holds = arith.constant(b, 0), None
    for expr, is_equality in op.condition.constraints:
        value = _compute(b, affine.Apply, op.condition.dims, [expr], op.inputs)
        test = b.add(arith.CmpI("eq" if is_equality else "sge", value, zero)).result
        holds = b.add(arith.AndI(holds, test)).result if holds else test
    first, second = map(_with_scf_yield, op.regions)
    types = [result.type for result in op.results]
    return b.add(scf.If(holds or arith.constant(b, 1, I1), types, first, second)).results


_REDUCTIONS: dict[str, type[arith.Binary]] = {
    "addf": arith.AddF,
    "mulf": arith.MulF,
    "maximumf": arith.MaximumF,
    "minimumf": arith.MinimumF,
    "maxnumf": arith.MaxNumF,
    "minnumf": arith.MinNumF,
    "addi": arith.AddI,
    "muli": arith.MulI,
    "andi": arith.AndI,
    "ori": arith.OrI,
    "xori": arith.XOrI,
    "maxu": arith.MaxUI,
    "minu": arith.MinUI,
    "maxs": arith.MaxSI,
    "mins": arith.MinSI,
}


@_LOWERINGS.rule(affine.Parallel)
def lower_parallel(op: affine.Parallel, b: Builder) -> Values:
    if unknown := [kind for kind in op.reductions if kind not in _REDUCTIONS]:
        fix = "combine the values with a sum, a product or an extreme"
        raise op.error(f"cannot reduce by {unknown[0]}", fix=fix, kind=UnsupportedError)

    def bounds(
        kind: type[affine.Mapping], map: AffineMap, groups: Sequence[int], inputs: Values
    ) -> Values:
        edges = pairwise(accumulate(groups, initial=0))
        return [_compute(b, kind, map.dims, map.results[i:j], inputs) for i, j in edges]

    lower = bounds(affine.Max, op.lowerBoundsMap, op.lowerBoundsGroups, op.lower_inputs)
    upper = bounds(affine.Min, op.upperBoundsMap, op.upperBoundsGroups, op.upper_inputs)
    steps = [arith.constant(b, step) for step in op.steps]
    if not steps:  # An `scf.parallel` needs a loop.
        lower, upper, steps = ([arith.constant(b, number)] for number in (0, 1, 1))
        op.body.entry.add_argument(steps[0].type)
    inits: list[AnyValue] = []
    combiners: list[Region] = []
    for kind, result in zip(op.reductions, op.results, strict=True):
        inits.append(arith.constant(b, of_no_terms(kind, element_type(result.type)), result.type))
        inner = b.inside(block := Block([result.type] * 2))
        combined = inner.add(_REDUCTIONS[kind](block.arguments[0], block.arguments[1]))
        inner.add(scf.ReduceReturn(combined.result))
        combiners.append(Region(block))
    old = op.body.entry.terminator
    Builder.before(old).add(scf.Reduce(old.operands, combiners))
    old.erase()
    return b.add(scf.Parallel(lower, upper, steps, inits, op.body.take())).results


@_LOWERINGS.rule(affine.Load, affine.VectorLoad)
def lower_load(op: affine.Load | affine.VectorLoad, b: Builder) -> AnyValue:
    indices = _indices(b, op.map, op.inputs)
    if isinstance(op, affine.Load):
        return b.add(memref.Load(op.memref, indices)).result
    return b.add(vector.Load(op.memref, indices, op.result.type)).result


@_LOWERINGS.rule(affine.Store, affine.VectorStore)
def lower_store(op: affine.Store | affine.VectorStore, b: Builder) -> Values:
    kind = memref.Store if isinstance(op, affine.Store) else vector.Store
    return b.add(kind(op.value, op.memref, _indices(b, op.map, op.inputs))).values


@_LOWERINGS.rule(affine.Prefetch)
def lower_prefetch(op: affine.Prefetch, b: Builder) -> Values:
    indices = _indices(b, op.map, op.indices)
    return b.add(
        memref.Prefetch(op.memref, indices, op.isWrite, op.localityHint, op.isDataCache)
    ).values


@_LOWERINGS.rule(affine.DmaStart)
def lower_dma_start(op: affine.DmaStart, b: Builder) -> Values:
    source = _indices(b, op.src_map, op.source_inputs)
    target = _indices(b, op.dst_map, op.target_inputs)
    tag = _indices(b, op.tag_map, op.tag_inputs)
    for buffer, indices in (op.source, source), (op.target, target), (op.tag, tag):
        checks.indices(op, buffer, indices)  # Upstream's verifier does not count them.
    new = memref.DmaStart(op.source, source, op.target, target, op.count, op.tag, tag, op.strides)
    return b.add(new).values


@_LOWERINGS.rule(affine.DmaWait)
def lower_dma_wait(op: affine.DmaWait, b: Builder) -> Values:
    checks.indices(op, op.tag, op.tag_map.results)
    return b.add(memref.DmaWait(op.tag, _indices(b, op.tag_map, op.tag_inputs), op.count)).values


@_LOWERINGS.rule(affine.LinearizeIndex)
def lower_linearize(op: affine.LinearizeIndex, b: Builder) -> AnyValue:
    basis = mix(op.static_basis, op.dynamic_basis)
    total: Index = 0
    # The outermost size may be left out, and plays no part.
    for size, index in zip((0, *basis)[-len(op.multi_index) :], op.multi_index, strict=False):
        total = add(b, multiply(b, total, size), index)
    return arith.as_value(b, total)


@_LOWERINGS.rule(affine.DelinearizeIndex)
def lower_delinearize(op: affine.DelinearizeIndex, b: Builder) -> Values:
    basis = mix(op.static_basis, op.dynamic_basis)
    rest: Index = op.linear_index
    indices: list[Index] = []
    for size in map(folded, basis[::-1][: len(op.results) - 1]):
        if isinstance(size, int) and size > 0:
            quotient = apply(b, Dim(0) // size, [rest])
        else:
            quotient = b.add(
                arith.FloorDivSI(arith.as_value(b, rest), arith.as_value(b, size))
            ).result
        indices.append(add(b, rest, multiply(b, quotient, size, -1)))
        rest = quotient
    return [arith.as_value(b, index) for index in (rest, *reversed(indices))]
