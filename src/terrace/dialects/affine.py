"""Index arithmetic, loops and accesses, written as affine maps."""

from collections.abc import Sequence

from terrace.ir import AnyValue, Dialect, Effects, Op, codecs
from terrace.ir.affine import AffineMap, IntegerSet
from terrace.ir.fields import Operands, Prop, Result, always, prop
from terrace.ir.syntax.formats import Element, directive, values_of
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import INDEX, IndexType

dialect = Dialect("affine")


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
        subject, operands = self.fields
        at = p.start
        draft.set_property(subject, p.attribute(), at)
        draft.operands[operands.name] = parse_map_operands(p, draft, draft.properties[subject.name])

    def text(self, p: Printer, op: Op) -> str:
        field, operands = self.fields
        subject = op.properties[field.name]
        given = map_operands_text(p, values_of(operands, op), subject.dims)
        return p.attribute(field.codec.encode(subject)) + given


class Mapping(Op):
    """`inputs` are the map's dimensions, then its symbols."""

    syntax = "{applied(map, inputs)} {attrs}"

    effects = Effects.PURE
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("apply")
class Apply(Mapping):
    pass


@dialect.op("min")
class Min(Mapping):
    pass


@dialect.op("max")
class Max(Mapping):
    pass
