"""Affine expressions and maps as functions of indices, which wrap round at 64 bits."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from terrace.interpreter.integers import divide_upward
from terrace.interpreter.values import Function, Trap
from terrace.ir.affine import AffineMap, Binary, Dim, Expr, Symbol

Evaluator = Callable[[Sequence[Any]], Any]
"""Takes the dimensions, then the symbols: numbers, or arrays of them."""
MapEvaluator = Callable[[Sequence[Any]], list[Any]]

_DIVISIONS: dict[str, Function] = {
    "mod": operator.mod,
    "floordiv": np.floor_divide,
    "ceildiv": divide_upward,
}


def _wrapped(number: int) -> np.int64:
    return np.uint64(number % 2**64).view(np.int64)


def _atom(expr: Expr, dims: int) -> Evaluator:
    if isinstance(expr, Dim | Symbol):
        return operator.itemgetter(expr.position + (dims if isinstance(expr, Symbol) else 0))
    assert isinstance(expr, Binary)
    lhs, rhs = as_function(expr.lhs, dims), as_function(expr.rhs, dims)
    if expr.operator == "*":
        return lambda operands: lhs(operands) * rhs(operands)
    divide = _DIVISIONS[expr.operator]
    is_safe = not expr.rhs.linear.terms and _wrapped(expr.rhs.linear.constant) > 0

    def run(operands: Sequence[Any]) -> Any:
        divisor = rhs(operands)
        if not is_safe and np.any(divisor <= 0):
            raise Trap("divides by a number that is not positive", "pass a divisor of at least 1")
        return divide(lhs(operands), divisor)

    return run


@functools.lru_cache(maxsize=4096)
def as_function(expr: Expr, dims: int) -> Evaluator:
    terms = [
        (_atom(atom, dims), None if factor == 1 else _wrapped(factor))
        for atom, factor in expr.linear.terms.items()
    ]
    constant = _wrapped(expr.linear.constant)

    def run(operands: Sequence[Any]) -> Any:
        total = constant
        for atom, factor in terms:
            total = total + (atom(operands) if factor is None else atom(operands) * factor)
        return total

    return run


def map_function(map: AffineMap) -> MapEvaluator:
    results = [as_function(result, map.dims) for result in map.results]
    return lambda operands: [result(operands) for result in results]
