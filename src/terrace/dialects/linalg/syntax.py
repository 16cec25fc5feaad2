"""Directives for linalg's ops."""

from typing import Any, cast

from terrace.ir import Block, Op, Region
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive, parse_region
from terrace.ir.syntax.names import dialect_ops, find_op, unknown_op
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import element_type

_PAYLOAD = "\0payload"


@directive("standard_body")
class StandardBody(Element):
    """No text: the custom form is for an op whose body is the one that its name implies."""

    hides = ("linalg.memoized_indexing_maps",)  # A cache of upstream's, which it fills again.

    def parse(self, p: Parser, draft: Draft) -> None:
        pass

    def text(self, p: Printer, op: Op) -> str:
        return ""

    def fits(self, op: Any) -> bool:
        return op.has_standard_body()


@directive("given_maps")
class GivenMaps(Element):
    """`indexing_maps = [...]`, unless they are the usual ones."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.accept("indexing_maps"):
            p.expect("=")
            at = p.start
            draft.set_property(self.fields[0], p.attribute(), at)

    def text(self, p: Printer, op: Any) -> str:
        if op.maps == op.usual_maps(op.outputs[0].type.rank, len(op.inputs)):
            return ""
        return f"indexing_maps = {p.attribute(self.fields[0].codec.encode(op.maps))}"


@directive("full")
class Full(Element):
    """An enumeration written as its whole attribute."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        draft.set_property(self.fields[0], p.attribute(), at)

    def text(self, p: Printer, op: Op) -> str:
        return p.attribute(self.fields[0].codec.encode(op.properties[self.fields[0].name]))


@directive("payload")
class Payload(Element):
    """`{ arith.addf }`, which stands for a body of that one op. The long form is written."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.accept("{"):
            at, name = p.start, p.keyword("an op's name")
            if (kind := find_op(name)) is None:
                message, fix = unknown_op(name, is_generic=False)
                raise p.error(message, at, fix)
            inner = draft.properties[_PAYLOAD] = Draft(p, kind, at)
            if p.token == "{":
                inner.add_attributes(p.dictionary(), at)
            p.expect("}")

    def text(self, p: Printer, op: Op) -> str:
        return ""


@directive("payload_body")
class PayloadBody(Element):
    """`(%in: f32, %init: f32) {...}`, unless `payload` has given the body."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if (inner := draft.properties.pop(_PAYLOAD, None)) is None:
            draft.arguments = p.listed("(", p.typed_argument) if p.token == "(" else None
            draft.regions["body"] = [parse_region(p, draft)]
            return
        operands = draft.operands["inputs"] + draft.operands["outputs"]
        block, owner = Block(element_type(value.type) for value in operands), cast(Any, draft.kind)
        used, properties = owner.payload_operands(block.arguments), inner.complete_properties()
        segments = inner.kind.split_operands(used, properties) or ()
        types = [value.type for value in block.arguments[-1:]]
        op = block.insert(inner.kind.create(used, segments, types, properties))
        end = block.insert(dialect_ops("linalg")["linalg.yield"].create(op.values, [len(types)]))
        op.attributes, op.location, end.location = inner.attributes, inner.location, inner.location
        draft.regions["body"] = [Region(block)]

    def text(self, p: Printer, op: Op) -> str:
        body = op.regions[0]
        return f"({p.typed_arguments(body.entry.arguments)}) {p.region(body, with_arguments=False)}"
