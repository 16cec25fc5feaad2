"""Other views of a buffer's elements. None of these ops copies."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from terrace.dialects import checks, layouts
from terrace.dialects.memref.buffers import dialect
from terrace.dialects.mixed import (
    Collapsing,
    Expanding,
    Slice,
    Slicing,
)
from terrace.ir import AnyValue, Effects, Op, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.fields import (
    Operand,
    Operands,
    Prop,
    Result,
    Results,
    prop,
    same_type_as,
)
from terrace.ir.syntax.affine import map_or_set_text, parse_map_or_set
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    I8,
    INDEX,
    BufferType,
    IndexType,
    MemRefType,
    refines,
)


@dialect.op("cast", effects=Effects.PURE)
class Cast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    result_names = ("cast",)
    source: Operand[BufferType]
    result: Result[BufferType]

    def verify(self) -> None:
        old, new = self.source.type, self.result.type
        layouts.check_same_buffer(self, old, new)
        checks.compatible_shapes(self, old, new)
        if isinstance(old, MemRefType) and isinstance(new, MemRefType):
            layouts.check_cast(self, old, new)
        elif type(old) is type(new):
            raise self.error("needs one side to have a rank")


@dialect.op("subview", effects=Effects.PURE)
class SubView(Slicing[MemRefType, MemRefType]):
    result_names = ("subview",)

    @classmethod
    def of(cls, source: AnyValue, part: Slice, kept: Iterable[int]) -> Self:
        """`kept` are the dimensions that the result has. It may leave out unit ones."""
        whole = source.typed(MemRefType).type
        return cls(source, *part.fields(), layouts.subview(whole, part, kept))

    @property
    def kept_dims(self) -> list[int] | None:
        return layouts.kept_dims(self.source.type, self.static_slice, self.result.type)

    def verify(self) -> None:
        layouts.check_same_buffer(self, self.source.type, self.result.type)
        self.check_slice(self.source.type, self.result.type)
        layouts.check_subview(self, self.source.type, self.result.type)


@dialect.op("reinterpret_cast", effects=Effects.PURE)
class ReinterpretCast(Slicing[BufferType, MemRefType]):
    """The allocation of `source`, seen with another offset, sizes and strides."""

    syntax = (
        "{source} to offset: {mixed(offsets, static_offsets)}, sizes: {mixed(sizes, static_sizes)},"
        " strides: {mixed(strides, static_strides)} {attrs} : {source.type} to {result.type}"
    )
    result_names = ("reinterpret_cast",)

    def verify(self) -> None:
        type = self.result.type
        self.check_lists(1, type.rank, type.rank)
        layouts.check_same_buffer(self, self.source.type, type)
        layout = layouts.strided(self, type)
        for what, declared, given in (
            ("offset", [layout.offset], self.static_offsets),
            ("sizes", type.shape, self.static_sizes),
            ("strides", layout.strides, self.static_strides),
        ):
            if not refines(given, declared):
                raise self.error(f"has the {what} {checks.shape_text(given)}, but gives {type}")


@dialect.op("view", effects=Effects.PURE)
class View(Op):
    """Bytes of a flat `i8` buffer, seen as a buffer of another type."""

    syntax = "{source}[{byte_shift}][{sizes}] {attrs} : {source.type} to {result.type}"
    result_names = ("view",)

    source: Operand[MemRefType]
    byte_shift: Operand[IndexType]
    sizes: Operands[IndexType]
    result: Result[MemRefType]

    def verify(self) -> None:
        source, type = self.source.type, self.result.type
        if source.rank != 1 or source.element is not I8:
            raise self.error(f"needs a memref of i8 with one dimension, not {source}")
        layouts.check_identity(self, source, type)
        layouts.check_same_buffer(self, source.with_element(type.element), type)
        checks.dynamic_sizes(self, type, self.sizes)


@dialect.op("collapse_shape")
class CollapseShape(Collapsing[MemRefType]):
    result_names = ("collapse_shape",)

    def verify(self) -> None:
        super().verify()
        layouts.check_same_buffer(self, self.src.type, self.result.type)
        layouts.check_collapse(self, self.src.type, self.reassociation, self.result.type)


@dialect.op("expand_shape")
class ExpandShape(Expanding[MemRefType]):
    result_names = ("expand_shape",)

    def verify(self) -> None:
        super().verify()
        layouts.check_same_buffer(self, self.src.type, self.result.type)
        layouts.check_expand(self, self.src.type, self.reassociation, self.result.type)


@dialect.op("extract_strided_metadata", effects=Effects.PURE)
class ExtractStridedMetadata(Op):
    """A view's allocation, as a memref of rank 0, and the view's place in it."""

    syntax = (
        "{source} : {source.type} -> {base_buffer.type}, {offset.type}{index_types(sizes, strides)}"
        " {attrs}"
    )
    source: Operand[MemRefType]
    base_buffer: Result[MemRefType]
    offset: Result[IndexType]
    sizes: Results[IndexType]
    strides: Results[IndexType]

    def suggested_names(self) -> tuple[str, ...]:
        return (
            "base_buffer",
            "offset",
            *("sizes",) * len(self.sizes),
            *("strides",) * len(self.sizes),
        )

    def verify(self) -> None:
        source = self.source.type
        layouts.strided(self, source)
        wanted = [
            MemRefType((), source.element, None, source.space),
            *[INDEX] * (1 + 2 * source.rank),
        ]
        checks.same_types(self, "its results", self.values, wanted)


@directive("index_types")
class IndexTypes(Element):
    """`, index` for each size and each stride."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        draft.set_types(self.fields[0], p.separated(p.type) if p.accept(",") else [], at)

    def text(self, p: Printer, op: Op) -> str:
        return ", index" * (len(op.values) - 2)


@dialect.op("reshape", effects=Effects.READ)
class Reshape(Op):
    """A contiguous buffer, seen with the sizes that `shape` holds."""

    syntax = "{source}({shape}) {attrs} : {functional(source, shape, result)}"
    result_names = ("reshape",)
    source: Operand[BufferType]
    shape: Operand[MemRefType]
    result: Result[BufferType]

    def verify(self) -> None:
        checks.reshape_by_operand(self, self.source.type, self.shape.type, self.result.type)
        layouts.check_identity(self, self.source.type, self.result.type)


@directive("bare_map")
class BareMap(Element):
    """`(d0, d1) -> (d1, d0)`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        if not isinstance(map := parse_map_or_set(p), AffineMap):
            raise p.error("expected a map, found a set", at)
        draft.properties[self.fields[0].name] = map

    def text(self, p: Printer, op: Op) -> str:
        return map_or_set_text(op.properties[self.fields[0].name])


@dialect.op("transpose", effects=Effects.PURE)
class Transpose(Op):
    """A view whose dimensions are those of `source` that `permutation` picks."""

    syntax = "{source} {bare_map(permutation)} {attrs} : {source.type} to {result.type}"
    result_names = ("transpose",)
    source: Operand[MemRefType]
    permutation: Prop[AffineMap] = prop(codecs.MAP)
    result: Result[MemRefType]

    def verify(self) -> None:
        order, rank = self.permutation.positions or (), self.source.type.rank
        checks.permutation(self, "permutation", order, rank)
        checks.count(self, "dimensions in its map", self.permutation.dims, rank)
        layouts.check_same_buffer(self, self.source.type, self.result.type)
        layouts.check_transpose(self, self.source.type, order, self.result.type)


@dialect.op("memory_space_cast", effects=Effects.PURE)
class MemorySpaceCast(Op):
    syntax = Cast.syntax
    result_names = ("memspacecast",)
    source: Operand[BufferType]
    result: Result[BufferType]

    def verify(self) -> None:
        wanted = replace(self.source.type, space=self.result.type.space)
        checks.is_type(self, "its result", self.result.type, wanted)


@dialect.op("assume_alignment", effects=Effects.PARTIAL)
class AssumeAlignment(Op):
    syntax = "{memref}, {alignment} {attrs} : {memref.type}"
    result_names = ("assume_align",)
    memref: Operand[MemRefType]
    alignment: Prop[int] = prop(codecs.INT32)
    result: Result[MemRefType] = same_type_as("memref")

    def verify(self) -> None:
        checks.alignment(self, self.alignment)


@dialect.op("distinct_objects", effects=Effects.PARTIAL)
class DistinctObjects(Op):
    """Its operands again, with the promise that no two overlap."""

    syntax = "{memrefs} {attrs} : {memrefs.type}"
    memrefs: Operands[MemRefType]
    results: Results[MemRefType] = same_type_as("memrefs")
