"""Composing `affine.apply`, `min` and `max` with the constants and maps that feed them."""

from collections.abc import Sequence
from itertools import islice

from terrace.dialects import affine, arith
from terrace.ir import AnyValue, Block, Builder
from terrace.ir.affine import AffineMap, Binary, Const, Dim, Expr, Symbol
from terrace.ir.rewrite import Outcome
from terrace.transforms.canonicalize.rules import CANONICAL

_MOST_LEAVES = 24
"""A larger map stays an op of its own: a chain of divisions would otherwise double at each link."""


def _divides_safely(exprs: Sequence[Expr], dims: Sequence[Expr], symbols: Sequence[Expr]) -> bool:
    """Whether no divisor becomes a constant that is not positive, which is a fault to keep."""
    pending, divisors = list(exprs), list[Expr]()
    for expr in pending:
        if isinstance(expr, Binary):
            pending += expr.lhs, expr.rhs
            if expr.operator not in ("+", "*"):
                divisors.append(expr.rhs)
    values = (divisor.substitute(dims, symbols) for divisor in reversed(divisors))
    return not any(isinstance(value, Const) and value.value <= 0 for value in values)


def _applied(map: AffineMap, operands: Sequence[Expr]) -> list[Expr] | None:
    dims, symbols = operands[: map.dims], operands[map.dims :]
    if not _divides_safely(map.results, dims, symbols):
        return None
    return [result.substitute(dims, symbols) for result in map.results]


def _absorbed(value: AnyValue, as_symbol: bool) -> affine.Apply | None:
    """The op that defines `value`, if its map is to be composed into a user's."""
    op = value.owner
    if not isinstance(op, affine.Apply):
        return None
    if any(islice(op.map.results[0].leaves(), _MOST_LEAVES, None)):
        return None
    loops = (x.owner.parent for x in op.inputs if isinstance(x.owner, Block))
    if as_symbol and any(loop and loop.name.startswith("affine.") for loop in loops):
        return None  # The index of an affine loop may never be a symbol.
    return op


def compose(map: AffineMap, inputs: Sequence[AnyValue]) -> tuple[AffineMap, list[AnyValue]] | None:
    """An equal map whose operands are all used, distinct, and neither constants nor small maps."""
    inner = [_absorbed(x, i >= map.dims) for i, x in enumerate(inputs)]
    is_symbol: dict[AnyValue, bool] = {}
    for i, (value, op) in enumerate(zip(inputs, inner, strict=True)):
        for j, leaf in enumerate(op.inputs if op else [value]):
            symbolic = i >= map.dims or (op is not None and j >= op.map.dims)
            is_symbol[leaf] = is_symbol.get(leaf, False) or symbolic
    names = _named([x for x in is_symbol if arith.constant_int(x) is None], is_symbol)

    def spelled(value: AnyValue) -> Expr:
        return names.get(value) or Const(arith.constant_int(value) or 0)

    operands: list[Expr] = []
    for value, op in zip(inputs, inner, strict=True):
        exprs = _applied(op.map, [spelled(x) for x in op.inputs]) if op else [spelled(value)]
        if exprs is None:
            return None
        operands += exprs
    results = _applied(map, operands)
    return None if results is None else _without_unused(results, names, is_symbol)


def _without_unused(
    results: Sequence[Expr], names: dict[AnyValue, Expr], is_symbol: dict[AnyValue, bool]
) -> tuple[AffineMap, list[AnyValue]] | None:
    """A map with these results, and the named values that it uses. None if a number overflows."""
    leaves = {leaf for result in results for leaf in result.leaves()}
    if any(isinstance(leaf, Const) and abs(leaf.value) >= 2**63 for leaf in leaves):
        return None
    kept = _named([x for x, name in names.items() if name in leaves], is_symbol)
    renamed = [kept.get(x) or Const(0) for x in names]
    dims = sum(isinstance(name, Dim) for name in names.values())
    results = [result.substitute(renamed[:dims], renamed[dims:]) for result in results]
    dims = sum(isinstance(name, Dim) for name in kept.values())
    return AffineMap(dims, len(kept) - dims, tuple(results)), list(kept)


def _named(values: Sequence[AnyValue], is_symbol: dict[AnyValue, bool]) -> dict[AnyValue, Expr]:
    """Number the dimensions, then the symbols."""
    dims, symbols = ([x for x in values if is_symbol[x] == kind] for kind in (False, True))
    return {x: Dim(i) for i, x in enumerate(dims)} | {x: Symbol(i) for i, x in enumerate(symbols)}


@CANONICAL.rule(affine.Mapping)
def compose_maps(op: affine.Mapping, b: Builder) -> Outcome:
    """apply(f, apply(g, x), c) is apply(f . g, x), with the constant written into the map."""
    composed = compose(op.map, op.inputs)
    if composed is None or tuple(composed[1]) == op.inputs:
        return None
    op.map, op.inputs = composed
    return True


@CANONICAL.rule(affine.Min, affine.Max)
def drop_outdone_results(op: affine.Mapping, b: Builder) -> Outcome:
    """min(e + 1, e + 4) is e + 1."""
    if not op.map.results:
        return None
    best: dict[frozenset[tuple[Expr, int]], Expr] = {}
    choose = min if isinstance(op, affine.Min) else max
    for result in op.map.results:
        terms = frozenset(result.linear.terms.items())
        best[terms] = choose(best.get(terms, result), result, key=lambda e: e.linear.constant)
    fewer = AffineMap(op.map.dims, op.map.symbols, tuple(best.values()))
    if len(best) == 1:
        return b.add(affine.Apply(fewer, op.inputs)).result
    if fewer is op.map:
        return None
    op.map = fewer
    return True


@CANONICAL.rule(affine.Apply)
def drop_trivial_map(op: affine.Apply, b: Builder) -> AnyValue | None:
    """A map that gives a constant, or one of its operands, is that."""
    if not op.inputs and (composed := compose(op.map, ())):
        result = composed[0].results[0]
    else:
        result = op.map.results[0]
    match result:
        case Const(value=number):
            return arith.constant(b, number)
        case Dim(position=position):
            return op.inputs[position]
        case Symbol(position=position):
            return op.inputs[op.map.dims + position]
        case _:
            return None
