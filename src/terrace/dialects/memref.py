"""Buffers: allocating them, viewing them, loading and storing."""

from terrace.dialects.mixed import (
    COLLAPSE,
    EXPAND,
    REASSOCIATION,
    SLICE,
    Index,
    Reassociation,
    Sliced,
    mix,
)
from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.attributes import UNIT, Attribute
from terrace.ir.fields import (
    Operand,
    Operands,
    Prop,
    Result,
    Results,
    always,
    element_of,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    INDEX,
    BufferType,
    IndexType,
    MemRefType,
    RankedTensorType,
    Type,
    element_type,
)

dialect = Dialect("memref")


class Allocation(Op):
    syntax = "({dynamic_sizes}){?[{symbol_operands}]?} {attrs} : {result.type}"
    effects = Effects.ALLOCATE
    dynamic_sizes: Operands[IndexType]
    result: Result[MemRefType]
    symbol_operands: Operands[IndexType] = optional(default=())
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)


@dialect.op("alloc")
class Alloc(Allocation):
    result_names = ("alloc",)


@dialect.op("alloca")
class Alloca(Allocation):
    result_names = ("alloca",)


@dialect.op("dealloc", effects=Effects.FREE)
class Dealloc(Op):
    syntax = "{memref} {attrs} : {memref.type}"
    memref: Operand[BufferType]


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Op):
    syntax = "{memref}[{indices}] {attrs} : {memref.type}"
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    result: Result[Type] = same_type_as("memref", element_type)
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)


@dialect.op("store", effects=Effects.WRITE)
class Store(Op):
    syntax = "{value}, {memref}[{indices}] {attrs} : {memref.type}"
    value: Operand[Type] = element_of("memref")
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)


@dialect.op("copy", effects=Effects.READ | Effects.WRITE)
class Copy(Op):
    syntax = "{source}, {target} {attrs} : {source.type} to {target.type}"
    source: Operand[BufferType]
    target: Operand[BufferType]


@dialect.op("dim", effects=Effects.PURE)
class Dim(Op):
    syntax = "{attrs} {source}, {index} : {source.type}"
    result_names = ("dim",)
    source: Operand[BufferType]
    index: Operand[IndexType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("cast", effects=Effects.PURE)
class Cast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    result_names = ("cast",)
    source: Operand[BufferType]
    result: Result[BufferType]


@dialect.op("subview", effects=Effects.PURE)
class SubView(Sliced):
    syntax = "{source}" + SLICE + " {attrs} : {source.type} to {result.type}"
    result_names = ("subview",)
    source: Operand[MemRefType]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[MemRefType]


@dialect.op("reinterpret_cast", effects=Effects.PURE)
class ReinterpretCast(Sliced):
    syntax = (
        "{source} to offset: {mixed(offsets, static_offsets)}, sizes: {mixed(sizes, static_sizes)},"
        " strides: {mixed(strides, static_strides)} {attrs} : {source.type} to {result.type}"
    )
    result_names = ("reinterpret_cast",)
    source: Operand[BufferType]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[MemRefType]


@dialect.op("view", effects=Effects.PURE)
class View(Op):
    """Bytes of a flat `i8` buffer, seen as a buffer of another type."""

    syntax = "{source}[{byte_shift}][{sizes}] {attrs} : {source.type} to {result.type}"
    result_names = ("view",)

    source: Operand[MemRefType]
    byte_shift: Operand[IndexType]
    sizes: Operands[IndexType]
    result: Result[MemRefType]


@dialect.op("collapse_shape", effects=Effects.PURE)
class CollapseShape(Op):
    syntax = COLLAPSE
    result_names = ("collapse_shape",)
    src: Operand[MemRefType]
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[MemRefType]


@dialect.op("expand_shape", effects=Effects.PURE)
class ExpandShape(Op):
    syntax = EXPAND
    result_names = ("expand_shape",)
    src: Operand[MemRefType]
    output_shape: Operands[IndexType]
    static_output_shape: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[MemRefType]

    @property
    def sizes(self) -> tuple[Index, ...]:
        return mix(self.static_output_shape, self.output_shape)


@directive("initializer")
class Initializer(Element):
    """`initializer(type, value)`: `memref<2xf32> = dense<1.0>`, or `= uninitialized`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at, type = p.start, p.type()
        if not isinstance(type, MemRefType) or not type.is_static:
            raise draft.error(f"needs a memref type with no '?', not {type}", at=at)
        draft.properties["type"] = type
        if p.accept("="):
            tensor = RankedTensorType(type.shape, type.element)
            value = UNIT if p.accept("uninitialized") else p.attribute(tensor)
            draft.properties["initial_value"] = value

    def text(self, p: Printer, op: "Global") -> str:
        if (value := op.initial_value) is None:
            return p.type(op.type)
        return f"{p.type(op.type)} = {'uninitialized' if value == UNIT else p.untyped(value)}"


@dialect.op("global")
class Global(Op):
    syntax = (
        "{?{sym_visibility}?} {constant} {symbol(sym_name)}"
        " : {initializer(type, initial_value)} {attrs}"
    )
    sym_name: Prop[str] = prop(codecs.STRING)
    type: Prop[MemRefType] = prop(codecs.TYPE)
    initial_value: Prop[Attribute | None] = prop(codecs.ANY, default=None)
    """Elements; a unit attribute if uninitialized; None if defined elsewhere."""
    constant: Prop[bool] = prop(codecs.FLAG, default=False)
    sym_visibility: Prop[str | None] = prop(codecs.STRING, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)


@dialect.op("get_global", effects=Effects.PURE)
class GetGlobal(Op):
    syntax = "{name_} : {result.type} {attrs}"
    name_: Prop[str] = prop(codecs.SYMBOL)
    result: Result[MemRefType]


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


@directive("index_types")
class IndexTypes(Element):
    """`, index` for each size and each stride."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        draft.set_types(self.fields[0], p.separated(p.type) if p.accept(",") else [], at)

    def text(self, p: Printer, op: Op) -> str:
        return ", index" * (len(op.values) - 2)


@dialect.op("extract_aligned_pointer_as_index", effects=Effects.PURE)
class ExtractAlignedPointerAsIndex(Op):
    syntax = "{source} : {source.type} -> {result.type} {attrs}"
    result_names = ("intptr",)
    source: Operand[BufferType]
    result: Result[IndexType] = always(INDEX)
