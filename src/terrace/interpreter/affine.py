"""Affine expressions as functions, and rules for the ops that hold them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from terrace.dialects import affine
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.values import Trap, compute
from terrace.ir.affine import AffineMap, Binary, Dim, Expr, Symbol

Function = Callable[[Sequence[Any]], Any]
_DIVISIONS: dict[str, Callable[[Any, Any], Any]] = {
    "mod": operator.mod,
    "floordiv": np.floor_divide,
    "ceildiv": lambda x, y: -(-x // y),
}


def _atom(expr: Expr, dims: int) -> Function:
    if isinstance(expr, Dim | Symbol):
        return operator.itemgetter(expr.position + (dims if isinstance(expr, Symbol) else 0))
    assert isinstance(expr, Binary)
    lhs, rhs = as_function(expr.lhs, dims), as_function(expr.rhs, dims)
    if expr.operator == "*":
        return lambda operands: lhs(operands) * rhs(operands)
    divide = _DIVISIONS[expr.operator]
    is_safe = not expr.rhs.linear.terms and expr.rhs.linear.constant != 0

    def run(operands: Sequence[Any]) -> Any:
        divisor = rhs(operands)
        if not is_safe and not np.all(divisor):
            raise Trap("divides an integer by zero")
        return divide(lhs(operands), divisor)

    return run


@functools.lru_cache(maxsize=4096)
def as_function(expr: Expr, dims: int) -> Function:
    """An expression as a function of its dimensions, then its symbols: numbers or arrays."""
    terms = [(_atom(atom, dims), np.int64(factor)) for atom, factor in expr.linear.terms.items()]
    constant = np.int64(expr.linear.constant)

    def run(operands: Sequence[Any]) -> Any:
        total = constant
        for atom, factor in terms:
            total = total + atom(operands) * factor
        return total

    return run


def map_function(map: AffineMap) -> Callable[[Sequence[Any]], list[Any]]:
    results = [as_function(result, map.dims) for result in map.results]
    return lambda operands: [result(operands) for result in results]


@rule(affine.Mapping)
def mapping(op: affine.Mapping) -> Run:
    apply = map_function(op.map)
    combine = np.maximum if isinstance(op, affine.Max) else np.minimum

    def value(*operands: Any) -> Any:
        return functools.reduce(combine, apply(operands))

    def run(_: Frame, *operands: Any) -> Any:
        return compute(value, *operands)

    return run
