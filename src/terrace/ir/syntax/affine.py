"""The text of affine expressions, maps and sets.

Expressions stay as they were written, but for a map's result that comes to a dimension or to 0.
Ops give those a meaning of their own, and upstream simplifies before it looks for them.
"""

from collections.abc import Callable, Sequence

from terrace import limits
from terrace.ir.affine import (
    AffineMap,
    Binary,
    Const,
    Dim,
    Expr,
    IntegerSet,
    Operator,
    Symbol,
    collapsed,
)
from terrace.ir.syntax.scanner import Scanner

_PRODUCTS: tuple[Operator, ...] = "*", "mod", "floordiv", "ceildiv"


def _negated(expr: Expr) -> Expr:
    match expr:
        case Const(value=value):
            return Const(-value)
        case Binary(operator="*", lhs=lhs, rhs=Const(value=factor)):
            return lhs if factor == -1 else Binary("*", lhs, Const(-factor))
        case _:
            return Binary("*", expr, Const(-1))


def parse_expression(s: Scanner, leaf: Callable[[], Expr]) -> Expr:
    """`leaf` reads a dimension or a symbol."""
    operators = 0

    def count() -> None:
        nonlocal operators
        if (operators := operators + 1) > limits.AFFINE_OPERATORS:
            fix = "split it into several affine.apply ops"
            raise s.error(f"this expression has over {limits.AFFINE_OPERATORS} operators", fix=fix)

    def atom() -> Expr:
        if s.accept("-"):
            return _negated(atom())
        if s.accept("("):
            inner = total()
            s.expect(")")
            return inner
        return Const(s.integer()) if s.at_number else leaf()

    def product() -> Expr:
        lhs = atom()
        while (operator := s.token) in _PRODUCTS:
            count()
            at = s.start
            s.advance()
            rhs = atom()
            if rhs.dims and (operator != "*" or lhs.dims):
                raise s.error(
                    f"this '{operator}' is not affine: its right side depends on a dimension",
                    at,
                    "make that side a constant or a symbol",
                )
            lhs = Binary(operator, lhs, rhs)
        return lhs

    def total() -> Expr:
        lhs = product()
        while s.token in ("+", "-"):
            count()
            lhs = Binary("+", lhs, product() if s.advance() == "+" else _negated(product()))
        return lhs

    return total()


def parse_map_or_set(s: Scanner) -> AffineMap | IntegerSet:
    """`(d0)[s0] -> (d0 + s0)` or `(d0)[s0] : (d0 - s0 >= 0)`."""
    at = s.start
    dims = s.listed("(", lambda: s.keyword("a dimension's name"))
    symbols = s.listed("[", lambda: s.keyword("a symbol's name")) if s.token == "[" else []
    named: dict[str, Expr] = {name: Dim(i) for i, name in enumerate(dims)}
    named |= {name: Symbol(i) for i, name in enumerate(symbols)}
    if len(named) < len(dims) + len(symbols):
        raise s.error("two dimensions or symbols have the same name", at, "rename one")

    def leaf() -> Expr:
        if s.token not in named:
            raise s.expected(f"a number or one of the declared names ({', '.join(named)})")
        return named[s.advance()]

    def constraint() -> tuple[Expr, bool]:
        lhs = parse_expression(s, leaf)
        if s.token not in (">", "<", "="):
            raise s.expected("'>=', '<=' or '=='")
        relation = s.advance()
        s.expect("=")
        rhs = parse_expression(s, leaf)
        if relation == "<":
            lhs, rhs = rhs, lhs
        return lhs if rhs is Const(0) else Binary("+", lhs, _negated(rhs)), relation == "="

    if s.accept(":"):
        return IntegerSet(len(dims), len(symbols), tuple(s.listed("(", constraint)))
    s.expect("->")
    results = s.listed("(", lambda: parse_expression(s, leaf))
    return AffineMap(len(dims), len(symbols), tuple(map(collapsed, results)))


def expression_text(expr: Expr, dims: Sequence[str], symbols: Sequence[str]) -> str:
    def tight(part: Expr) -> str:
        return f"({text(part)})" if isinstance(part, Binary) else text(part)

    def term(part: Expr) -> str:
        return tight(part) if isinstance(part, Binary) and part.operator == "+" else text(part)

    def text(part: Expr) -> str:
        match part:
            case Binary(operator="+", lhs=lhs, rhs=rhs):
                factor = rhs.rhs if isinstance(rhs, Binary) and rhs.operator == "*" else rhs
                if isinstance(factor, Const) and factor.value < 0:
                    return f"{text(lhs)} - {term(_negated(rhs))}"
                return f"{text(lhs)} + {term(rhs)}"
            case Binary(operator="*", lhs=lhs, rhs=Const(value=-1)):
                return f"-{tight(lhs)}"
            case Binary(operator=operator, lhs=lhs, rhs=rhs):
                return f"{tight(lhs)} {operator} {tight(rhs)}"
            case _:
                return str(part.evaluate(dims, symbols))

    return text(expr)


def map_or_set_text(subject: AffineMap | IntegerSet) -> str:
    dims = [f"d{i}" for i in range(subject.dims)]
    symbols = [f"s{i}" for i in range(subject.symbols)]
    head = f"({', '.join(dims)})" + (f"[{', '.join(symbols)}]" if symbols else "")
    if isinstance(subject, AffineMap):
        results = (expression_text(result, dims, symbols) for result in subject.results)
        return f"{head} -> ({', '.join(results)})"
    constraints = (
        f"{expression_text(expr, dims, symbols)} {'==' if is_equality else '>='} 0"
        for expr, is_equality in subject.constraints
    )
    return f"{head} : ({', '.join(constraints)})"
