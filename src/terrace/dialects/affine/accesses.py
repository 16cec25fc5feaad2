"""Loads, stores and transfers whose indices are affine."""

from collections.abc import Sequence
from typing import Any

from terrace.dialects import checks
from terrace.dialects import memref as memref_dialect
from terrace.dialects.affine.indexing import check_affine, dialect, input_count
from terrace.ir import AnyValue, Effects, Op, Value, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.fields import (
    Operand,
    Operands,
    Prop,
    Result,
    element_of,
    prop,
    same_type_as,
)
from terrace.ir.types import (
    IndexType,
    MemRefType,
    Type,
    VectorType,
    element_type,
)


def _check_access(
    op: Op, memref: Value[MemRefType], map: AffineMap, inputs: Sequence[AnyValue]
) -> None:
    checks.indices(op, memref, map.results)
    check_affine(op, map, inputs)


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Op):
    syntax = "{memref}{subscripts(map, inputs)} {attrs} : {memref.type}"
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[Type] = same_type_as("memref", element_type)

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)


@dialect.op("store", effects=Effects.WRITE)
class Store(Op):
    syntax = "{value}, {memref}{subscripts(map, inputs)} {attrs} : {memref.type}"
    value: Operand[Type] = element_of("memref")
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)


@dialect.op("vector_load", effects=Effects.READ | Effects.PARTIAL)
class VectorLoad(Op):
    syntax = "{memref}{subscripts(map, inputs)} {attrs} : {memref.type}, {result.type}"
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[VectorType]

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)
        checks.same_elements(self, self.memref.type, self.result.type)


@dialect.op("vector_store", effects=Effects.WRITE)
class VectorStore(Op):
    syntax = "{value}, {memref}{subscripts(map, inputs)} {attrs} : {memref.type}, {value.type}"
    value: Operand[VectorType]
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)
        checks.same_elements(self, self.memref.type, self.value.type)


@dialect.op("prefetch")
class Prefetch(memref_dialect.Prefetching):
    syntax = "{memref}{subscripts(map, indices)}" + memref_dialect.PREFETCH
    map: Prop[AffineMap] = prop(codecs.MAP)

    def verify(self) -> None:
        super().verify()
        _check_access(self, self.memref, self.map, self.indices)


_LOOSE_MAP = codecs.discardable(codecs.MAP)


@dialect.op("dma_start", effects=Effects.READ | Effects.WRITE)
class DmaStart(Op):
    """Starts a copy of `count` elements, which `affine.dma_wait` on the tag waits for."""

    syntax = (
        "{source}{subscripts(src_map, source_inputs)}, {target}{subscripts(dst_map, target_inputs)}"
        ", {tag}{subscripts(tag_map, tag_inputs)}, {count}{?, {strides}?}{no_attrs()}"
        " : {source.type}, {target.type}, {tag.type}"
    )
    source: Operand[MemRefType]
    src_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    source_inputs: Operands[IndexType]
    target: Operand[MemRefType]
    dst_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    target_inputs: Operands[IndexType]
    tag: Operand[MemRefType]
    tag_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    tag_inputs: Operands[IndexType]
    count: Operand[IndexType]
    strides: Operands[IndexType]

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        source, target, tag = (input_count(properties[f"{n}_map"]) for n in ("src", "dst", "tag"))
        return 1, source, 1, target, 1, tag, 1, len(operands) - source - target - tag - 4

    def verify(self) -> None:
        check_affine(self, self.src_map, self.source_inputs)
        check_affine(self, self.dst_map, self.target_inputs)
        check_affine(self, self.tag_map, self.tag_inputs)
        if len(self.strides) not in (0, 2):
            raise self.error("needs both a stride and the elements for each stride, or neither")


@dialect.op("dma_wait", effects=Effects.READ | Effects.WRITE)
class DmaWait(Op):
    syntax = "{tag}{subscripts(tag_map, tag_inputs)}, {count}{no_attrs()} : {tag.type}"
    tag: Operand[MemRefType]
    tag_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    tag_inputs: Operands[IndexType]
    count: Operand[IndexType]

    def verify(self) -> None:
        check_affine(self, self.tag_map, self.tag_inputs)
