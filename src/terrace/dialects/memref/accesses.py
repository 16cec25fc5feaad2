"""Loads and stores, atomic updates, prefetches and transfers by DMA."""

from collections.abc import Sequence
from typing import Any

from terrace.dialects import arith, checks
from terrace.dialects.memref.buffers import dialect
from terrace.ir import AnyValue, Effects, Op, Trait, codecs
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    Prop,
    Result,
    element_of,
    prop,
    same_type_as,
)
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    Type,
    element_type,
)


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Op):
    syntax = "{memref}[{indices}] {attrs} : {memref.type}"
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    result: Result[Type] = same_type_as("memref", element_type)
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        checks.indices(self, self.memref, self.indices)
        checks.alignment(self, self.alignment)


@dialect.op("store", effects=Effects.WRITE)
class Store(Op):
    syntax = "{value}, {memref}[{indices}] {attrs} : {memref.type}"
    value: Operand[Type] = element_of("memref")
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        checks.indices(self, self.memref, self.indices)
        checks.alignment(self, self.alignment)


@dialect.op("atomic_rmw", effects=Effects.READ | Effects.WRITE)
class AtomicRMW(Op):
    """Combines `value` into an element in one step, and gives what was there before."""

    syntax = "{kind} {value}, {memref}[{indices}] {attrs} : {functional(value, memref, result)}"
    kind: Prop[str] = prop(arith.ATOMIC_KIND)
    value: Operand[IntegerType | FloatType] = element_of("memref")
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    result: Result[Type] = same_type_as("value")

    def verify(self) -> None:
        checks.indices(self, self.memref, self.indices)
        arith.check_atomic(self, self.kind, self.value.type)


@dialect.op("generic_atomic_rmw", effects=Effects.READ | Effects.WRITE)
class GenericAtomicRMW(Op):
    """Replaces an element, in one step, by what `body` makes of it."""

    syntax = "{memref}[{indices}] : {memref.type} {body} {attrs}"
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    body: Body
    result: Result[Type] = same_type_as("memref", element_type)

    def verify(self) -> None:
        checks.indices(self, self.memref, self.indices)
        checks.body(self, self.body, [self.result.type], AtomicYield, [self.result.type])


@dialect.op("atomic_yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class AtomicYield(Op):
    syntax = "{value} {attrs} : {value.type}"
    parents = ("memref.generic_atomic_rmw",)
    value: Operand[Type]


@directive("either")
class Either(Element):
    """`either(field, no, yes)`: a truth value, as one of two words."""

    def parse(self, p: Parser, draft: Draft) -> None:
        field, no, yes = self.fields
        if p.token not in (no, yes):
            raise p.expected(f"'{no}' or '{yes}'")
        draft.properties[field.name] = p.advance() == yes

    def text(self, p: Printer, op: Op) -> str:
        return self.fields[1 + op.properties[self.fields[0].name]]


class Prefetching(Op):
    """A hint that an element will soon be used. It changes nothing."""

    effects = Effects.OUTPUT
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    isWrite: Prop[bool] = prop(codecs.BOOL)
    localityHint: Prop[int] = prop(codecs.INT32)
    isDataCache: Prop[bool] = prop(codecs.BOOL)

    def verify(self) -> None:
        if not 0 <= self.localityHint <= 3:
            raise self.error("needs a locality from 0 to 3")


PREFETCH = (
    ", {either(isWrite, read, write)}, locality<{localityHint}>, {either(isDataCache, instr, data)}"
    " {attrs} : {memref.type}"
)


@dialect.op("prefetch")
class Prefetch(Prefetching):
    syntax = "{memref}[{indices}]" + PREFETCH.replace(" {attrs}", "{no_attrs()}")

    def verify(self) -> None:
        super().verify()
        checks.indices(self, self.memref, self.indices)


def _rank_at(operands: Sequence[AnyValue], position: int) -> int:
    return getattr(operands[position].type, "rank", 0) if position < len(operands) else 0


@dialect.op("dma_start", effects=Effects.READ | Effects.WRITE)
class DmaStart(Op):
    """Starts a copy of `count` elements, which `memref.dma_wait` on the tag waits for."""

    syntax = (
        "{source}[{source_indices}], {target}[{target_indices}], {count}, {tag}[{tag_indices}]"
        "{?, {strides}?}{no_attrs()} : {source.type}, {target.type}, {tag.type}"
    )
    source: Operand[MemRefType]
    source_indices: Operands[IndexType]
    target: Operand[MemRefType]
    target_indices: Operands[IndexType]
    count: Operand[IndexType]
    tag: Operand[MemRefType]
    tag_indices: Operands[IndexType]
    strides: Operands[IndexType]

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        counts: list[int] = []
        for then in [], [1], []:
            counts += 1, _rank_at(operands, sum(counts)), *then
        return [*counts, len(operands) - sum(counts)]

    def verify(self) -> None:
        checks.indices(self, self.source, self.source_indices)
        checks.indices(self, self.target, self.target_indices)
        checks.indices(self, self.tag, self.tag_indices)
        if len(self.strides) not in (0, 2):
            raise self.error("needs both a stride and the elements for each stride, or neither")


@dialect.op("dma_wait", effects=Effects.READ | Effects.WRITE)
class DmaWait(Op):
    syntax = "{tag}[{tag_indices}], {count} {attrs} : {tag.type}"
    tag: Operand[MemRefType]
    tag_indices: Operands[IndexType]
    count: Operand[IndexType]

    def verify(self) -> None:
        checks.indices(self, self.tag, self.tag_indices)
