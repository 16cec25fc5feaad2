"""Directives for affine maps that are applied to values."""

from collections.abc import Iterable, Sequence
from typing import Any

from terrace.dialects import arith
from terrace.ir import AnyValue, Op
from terrace.ir.affine import AffineMap, Const, Dim, Expr, IntegerSet, Symbol
from terrace.ir.syntax.affine import expression_text, parse_expression
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive, values_of
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer


def parse_map_operands(p: Parser, draft: Draft, subject: AffineMap | IntegerSet) -> list[AnyValue]:
    at, dims = p.start, p.listed("(", p.operand)
    symbols = p.listed("[", p.operand) if p.token == "[" else []
    if (len(dims), len(symbols)) != (subject.dims, subject.symbols):
        raise draft.error(
            f"gives {len(dims)} dimensions and {len(symbols)} symbols to a map or set that takes "
            f"{subject.dims} and {subject.symbols}",
            "put dimensions in (...) and symbols in [...]",
            at,
        )
    return dims + symbols


def map_operands_text(p: Printer, values: Sequence[AnyValue], dims: int) -> str:
    return f"({p.values(values[:dims])})" + (
        f"[{p.values(values[dims:])}]" if values[dims:] else ""
    )


@directive("applied")
class Applied(Element):
    """`applied(map, operands)`: `#map(%dimension)[%symbol]`, or the same with a set."""

    def parse(self, p: Parser, draft: Draft) -> None:
        subject, operands = self.fields[:2]
        at = p.start
        draft.set_property(subject, p.attribute(), at)
        draft.operands[operands.name] = parse_map_operands(p, draft, draft.properties[subject.name])

    def text(self, p: Printer, op: Op) -> str:
        field, operands = self.fields[:2]
        subject = op.properties[field.name]
        given = map_operands_text(p, values_of(operands, op), subject.dims)
        return p.attribute(field.codec.encode(subject)) + given


class Identifiers:
    """Reads expressions over values, such as `%i + symbol(%n)`, and numbers those values."""

    def __init__(self, p: Parser) -> None:
        self.p, self.dims, self.symbols = p, dict[AnyValue, Expr](), dict[AnyValue, Expr]()

    def expression(self) -> Expr:
        return parse_expression(self.p, self._leaf)

    def _leaf(self) -> Expr:
        if not self.p.accept("symbol"):
            return self.dims.setdefault(self.p.operand(), Dim(len(self.dims)))
        self.p.expect("(")
        symbol = self.symbols.setdefault(self.p.operand(), Symbol(len(self.symbols)))
        self.p.expect(")")
        return symbol

    def applied(self, results: Iterable[Expr]) -> tuple[AffineMap, list[AnyValue]]:
        return AffineMap(len(self.dims), len(self.symbols), tuple(results)), [
            *self.dims,
            *self.symbols,
        ]


def results_text(p: Printer, map: AffineMap, inputs: Sequence[AnyValue]) -> list[str]:
    names = [p.names[value] for value in inputs]
    symbols = [f"symbol({name})" for name in names[map.dims :]]
    return [expression_text(result, names, symbols) for result in map.results]


@directive("subscripts")
class Subscripts(Element):
    """`subscripts(map, inputs)`: `[%i + 1, symbol(%n)]`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        map, inputs = self.fields
        identifiers = Identifiers(p)
        results = p.listed("[", identifiers.expression)
        draft.properties[map.name], draft.operands[inputs.name] = identifiers.applied(results)

    def text(self, p: Printer, op: Op) -> str:
        map, inputs = self.fields
        return f"[{', '.join(results_text(p, op.properties[map.name], values_of(inputs, op)))}]"


@directive("bound")
class Bound(Applied):
    """`bound(map, inputs, word)`: `4`, `%n`, `#map(%i)`, or `word #map(%i)` for several results."""

    def parse(self, p: Parser, draft: Draft) -> None:
        map, inputs, word = self.fields
        has_word = p.accept(word)
        if p.at_number:
            draft.properties[map.name] = AffineMap.of(0, [p.integer()])
        elif p.token[:1] == "%":
            draft.properties[map.name], draft.operands[inputs.name] = _SYMBOL, [p.operand()]
        else:
            super().parse(p, draft)
        if len(draft.properties[map.name].results) > 1 and not has_word:
            raise draft.error("has a bound with several results", f"write '{word}' before it")

    def text(self, p: Printer, op: Op) -> str:
        field, inputs, word = self.fields
        map: AffineMap = op.properties[field.name]
        if len(map.results) > 1:
            return f"{word} {super().text(p, op)}"
        if not map.dims + map.symbols and isinstance(bound := next(iter(map.results)), Const):
            return str(bound.value)
        return p.values(values_of(inputs, op)) if map is _SYMBOL else super().text(p, op)


_SYMBOL = AffineMap(0, 1, (Symbol(0),))


@directive("grouped_bounds")
class GroupedBounds(Element):
    """`grouped_bounds(map, groups, inputs, word)`: `(0, word(%a, %b))`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        map, sizes, inputs, word = self.fields
        identifiers = Identifiers(p)

        def group() -> list[Expr]:
            return (
                p.listed("(", identifiers.expression)
                if p.accept(word)
                else [identifiers.expression()]
            )

        groups = p.listed("(", group)
        draft.properties[sizes.name] = tuple(len(each) for each in groups)
        applied = identifiers.applied(result for each in groups for result in each)
        draft.properties[map.name], draft.operands[inputs.name] = applied

    def text(self, p: Printer, op: Op) -> str:
        map, sizes, inputs, word = self.fields
        texts = iter(results_text(p, op.properties[map.name], values_of(inputs, op)))
        groups = ([next(texts) for _ in range(size)] for size in op.properties[sizes.name])
        items = (each[0] if len(each) == 1 else f"{word}({', '.join(each)})" for each in groups)
        return f"({', '.join(items)})"


@directive("steps_and_kinds")
class StepsAndKinds(Element):
    """`step (2, 1) reduce ("addf")`, each unless it says nothing."""

    def parse(self, p: Parser, draft: Draft) -> None:
        ones = [1] * len(draft.arguments or ())
        draft.properties["steps"] = tuple(p.listed("(", p.integer) if p.accept("step") else ones)
        at, kinds = p.start, p.listed("(", p.string) if p.accept("reduce") else []
        if not set(kinds) <= set(arith.ATOMIC_KIND.keywords):
            raise draft.error(f"needs each reduction to be {arith.ATOMIC_KIND.expected}", at=at)
        draft.properties["reductions"] = tuple(kinds)

    def text(self, p: Printer, op: Any) -> str:
        steps = [f"step ({', '.join(map(str, op.steps))})"] if set(op.steps) - {1} else []
        kinds = ", ".join(f'"{kind}"' for kind in op.reductions)
        return " ".join([*steps, f"reduce ({kinds})"] if kinds else steps)


@directive("step_size")
class StepSize(Element):
    """`step 2`, unless it is 1."""

    def parse(self, p: Parser, draft: Draft) -> None:
        draft.properties["step"] = p.integer() if p.accept("step") else 1

    def text(self, p: Printer, op: Any) -> str:
        return "" if op.step == 1 else f"step {op.step}"
