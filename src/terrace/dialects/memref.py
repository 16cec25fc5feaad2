"""Buffers: allocating them, viewing them, loading and storing."""

from terrace.dialects.mixed import REASSOCIATION, Index, Reassociation, Sliced, mix
from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.attributes import Attribute
from terrace.ir.fields import (
    Operand,
    Operands,
    Prop,
    Result,
    always,
    element_of,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.types import INDEX, BufferType, IndexType, MemRefType, Type, element_type

dialect = Dialect("memref")


class Allocation(Op):
    effects = Effects.ALLOCATE
    dynamic_sizes: Operands[IndexType]
    result: Result[MemRefType]
    symbol_operands: Operands[IndexType] = optional(default=())
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)


@dialect.op("alloc")
class Alloc(Allocation):
    pass


@dialect.op("alloca")
class Alloca(Allocation):
    pass


@dialect.op("dealloc", effects=Effects.FREE)
class Dealloc(Op):
    memref: Operand[BufferType]


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Op):
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    result: Result[Type] = same_type_as("memref", element_type)


@dialect.op("store", effects=Effects.WRITE)
class Store(Op):
    value: Operand[Type] = element_of("memref")
    memref: Operand[MemRefType]
    indices: Operands[IndexType]


@dialect.op("copy", effects=Effects.READ | Effects.WRITE)
class Copy(Op):
    source: Operand[BufferType]
    target: Operand[BufferType]


@dialect.op("dim", effects=Effects.PURE)
class Dim(Op):
    source: Operand[BufferType]
    index: Operand[IndexType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("cast", effects=Effects.PURE)
class Cast(Op):
    source: Operand[BufferType]
    result: Result[BufferType]


@dialect.op("subview", effects=Effects.PURE)
class SubView(Sliced):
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

    source: Operand[MemRefType]
    byte_shift: Operand[IndexType]
    sizes: Operands[IndexType]
    result: Result[MemRefType]


@dialect.op("collapse_shape", effects=Effects.PURE)
class CollapseShape(Op):
    src: Operand[MemRefType]
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[MemRefType]


@dialect.op("expand_shape", effects=Effects.PURE)
class ExpandShape(Op):
    src: Operand[MemRefType]
    output_shape: Operands[IndexType]
    static_output_shape: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[MemRefType]

    @property
    def sizes(self) -> tuple[Index, ...]:
        return mix(self.static_output_shape, self.output_shape)


@dialect.op("global")
class Global(Op):
    sym_name: Prop[str] = prop(codecs.STRING)
    type: Prop[MemRefType] = prop(codecs.TYPE)
    initial_value: Prop[Attribute | None] = prop(codecs.ANY, default=None)
    """Elements; a unit attribute if uninitialized; None if defined elsewhere."""
    constant: Prop[bool] = prop(codecs.FLAG, default=False)
    sym_visibility: Prop[str | None] = prop(codecs.STRING, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)


@dialect.op("get_global", effects=Effects.PURE)
class GetGlobal(Op):
    name_: Prop[str] = prop(codecs.SYMBOL)
    result: Result[MemRefType]
