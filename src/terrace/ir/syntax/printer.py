"""Writes ops, blocks and regions, with upstream's layout and its way of naming values."""

from collections.abc import Iterable, Iterator
from typing import Any

from terrace.errors import UnsupportedError
from terrace.ir import attributes as a
from terrace.ir.core import AnyValue, Block, Operation, Region, Trait
from terrace.ir.fields import Op
from terrace.ir.syntax.attribute_printer import AttributePrinter
from terrace.ir.syntax.draft import SEGMENTS
from terrace.ir.syntax.formats import format_of
from terrace.ir.syntax.literals import quote
from terrace.ir.syntax.resources import section_text
from terrace.ir.types import I32

_IMPLIED_DIALECTS = {"func.func": "func.", "builtin.module": "builtin."}


class _Names(dict[AnyValue, str]):
    def __missing__(self, value: AnyValue) -> str:
        """A value from outside the printed op."""
        self[value] = name = f"%{value.name}.outer" if value.name else f"%outer{len(self)}"
        return name


class _Namer:
    """Names a region's own values first, so that regions side by side share their numbers."""

    def __init__(self, generic: bool) -> None:
        self.generic = generic
        self.names = _Names()
        self.labels: dict[Block, str] = {}
        self.results: dict[Operation, str] = {}
        """What stands before the `=` of an op."""
        self.taken: set[str] = set()
        self.values, self.arguments = 0, 0
        self.conflicts: int = 0

    def region(self, region: Region) -> None:
        counts = self.values, self.arguments, self.conflicts
        taken: list[str] = []
        nested: list[Region] = []
        for number, block in enumerate(region.blocks):
            self.labels[block] = f"^bb{number}"
            self._arguments(block, number == 0, taken)
            for op in block:
                if op.values:
                    self.op(op, taken)
                nested += op.regions
        for inner in nested:
            self.region(inner)
        self.taken.difference_update(taken)
        self.values, self.arguments, self.conflicts = counts

    def _arguments(self, block: Block, is_entry: bool, taken: list[str]) -> None:
        owner = block.parent
        wanted = owner.argument_names if isinstance(owner, Op) and not self.generic else None
        for value in block.arguments:
            if owner and wanted:
                self.names[value] = self._unique(wanted[value.index >= owner.segments[0]], taken)
            elif is_entry:
                self.names[value] = f"%arg{self.arguments}"
                self.arguments += 1
            else:
                self.names[value] = f"%{self.values}"
                self.values += 1

    def op(self, op: Operation, taken: list[str]) -> None:
        wanted = op.suggested_names() if isinstance(op, Op) and not self.generic else ()
        if len(wanted) == len(op.values):
            names = [self._unique(name, taken) for name in wanted]
            self.names.update(zip(op.values, names, strict=True))
            self.results[op] = ", ".join(names)
            return
        name = f"%{self.values}"
        self.values += 1
        if len(op.values) == 1:
            self.names[op.values[0]] = self.results[op] = name
        else:
            self.names.update((value, f"{name}#{value.index}") for value in op.values)
            self.results[op] = f"{name}:{len(op.values)}"

    def _unique(self, wanted: str, taken: list[str]) -> str:
        name = wanted
        while name in self.taken:
            name = f"{wanted}_{self.conflicts}"
            self.conflicts += 1
        self.taken.add(name)
        taken.append(name)
        return f"%{name}"


class Printer(AttributePrinter):
    def __init__(self, root: Operation, generic: bool, debuginfo: bool, aliases: bool) -> None:
        super().__init__(aliases and root.block is None and Trait.SYMBOL_TABLE in root.traits)
        self.root, self.generic, self.debuginfo = root, generic, debuginfo
        namer = _Namer(generic)
        if root.values:
            namer.op(root, [])
        for region in root.regions:
            namer.region(region)
        self.names, self._labels, self._results = namer.names, namer.labels, namer.results
        self.indent = ""
        self.memo: dict[object, str] = {}
        """For directives, whose text often repeats."""
        self._implied = "builtin."
        """What ops in the current region may leave out of their names."""

    def pieces(self) -> Iterator[str]:
        """The root's text; for a module, with the resources that it uses."""
        try:
            text = self.op(self.root)
        except RecursionError:
            raise self.root.error("is nested too deeply to print", kind=UnsupportedError) from None
        yield self.alias_definitions()
        yield text
        if Trait.SYMBOL_TABLE in self.root.traits:
            yield from section_text(self.blobs)

    def values(self, values: Iterable[AnyValue]) -> str:
        return ", ".join(map(self.names.__getitem__, values))

    def types_of(self, values: Iterable[AnyValue]) -> str:
        return ", ".join([self.type(value.type) for value in values])

    def typed_arguments(self, values: Iterable[AnyValue]) -> str:
        return ", ".join([f"{self.names[value]}: {self.type(value.type)}" for value in values])

    def label(self, block: Block) -> str:
        return self._labels.setdefault(block, f"^outer{len(self._labels)}")

    def op(self, op: Operation, with_results: bool = True) -> str:
        parts = [self._results[op], " = "] if op.values and with_results else []
        declared: Any = op
        syntax = None if self.generic or not declared.syntax else format_of(declared.__class__)
        if syntax and syntax.fits(declared):
            parts.append(op.name if op.name == "func.func" else op.name.removeprefix(self._implied))
            for element in syntax.elements:
                if text := element.text(self, op):
                    parts.append(element.space)
                    parts.append(text)
        else:
            parts += self._generic(op)
        if self.debuginfo:
            place = op.location
            known = place.source and f"{quote(place.source.name)}:{place.line}:{place.column}"
            parts.append(f" loc({place.written or known or 'unknown'})")
        return "".join(parts)

    def _generic(self, op: Operation) -> list[str]:
        operands, others = op.operands, dict(op.attributes)
        properties = dict(op.properties) if Trait.UNREGISTERED in op.traits else {}
        for field in op.schema.properties:
            assert field.codec
            if field.codec.discardable:
                if (value := op.properties.get(field.name, field.default)) is not None:
                    others[field.name] = field.codec.encode(value)
            elif field.name in op.properties:
                properties[field.name] = field.codec.encode(op.properties[field.name])
        if isinstance(op, Op) and op.split_operands(operands, op.properties) is None:
            properties[SEGMENTS] = a.DenseArrayAttr(op.segments, I32)
        parts = [f"{quote(op.name)}({self.values(operands)})"]
        if op.successors:
            parts.append(f"[{', '.join(map(self.label, op.successors))}]")
        if properties:
            parts += " <", self.dictionary(properties), ">"
        if op.regions:
            parts += " (", ", ".join([self.region(r, exact=True) for r in op.regions]), ")"
        if others:
            parts += " ", self.dictionary(others)
        results = self.result_types([value.type for value in op.values])
        return [*parts, f" : ({self.types_of(operands)}) -> {results}"]

    def region(
        self,
        region: Region,
        *,
        exact: bool = False,
        with_arguments: bool = True,
        left_out: Operation | None = None,
    ) -> str:
        """If `exact`, an empty entry block gets a label, which tells it from no block."""
        outer = self.indent, self._implied
        owner = region.parent.name if region.parent else ""
        self._implied = _IMPLIED_DIALECTS.get(owner, "")
        self.indent += "  "
        lines = ["{"]
        for block in region.blocks:
            if (
                block is not region.blocks[0]
                or (with_arguments and block.arguments)
                or (exact and not block.first)
            ):
                arguments = f"({self.typed_arguments(block.arguments)})" if block.arguments else ""
                lines.append(f"{outer[0]}{self._labels[block]}{arguments}:")
            for op in block:
                if op is not left_out:
                    lines.append(self.indent + self.op(op))
        self.indent, self._implied = outer
        lines.append(self.indent + "}")
        return "\n".join(lines)
