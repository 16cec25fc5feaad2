"""Buffers: allocating them, viewing them, loading and storing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from terrace.dialects import arith, checks, layouts
from terrace.dialects.mixed import (
    COLLAPSE,
    EXPAND,
    REASSOCIATION,
    SLICE,
    Index,
    Reassociation,
    Sliced,
    check_output_shape,
    check_reshape,
    mix,
)
from terrace.ir import AnyValue, Dialect, Effects, Op, Trait, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.attributes import UNIT, AffineMapAttr, Attribute
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    OptionalOperand,
    Prop,
    Result,
    Results,
    always,
    element_of,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.symbols import SymbolTable
from terrace.ir.syntax.affine import map_or_set_text, parse_map_or_set
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    DYNAMIC,
    I8,
    INDEX,
    BufferType,
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    RankedTensorType,
    StridedLayout,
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

    def verify(self) -> None:
        type = self.result.type
        checks.dynamic_sizes(self, type, self.dynamic_sizes)
        symbols = type.layout.value.symbols if isinstance(type.layout, AffineMapAttr) else 0
        if isinstance(type.layout, StridedLayout):
            symbols = (*type.layout.strides, type.layout.offset).count(DYNAMIC)
        checks.count(self, "symbols", len(self.symbol_operands), symbols, "unknown in its layout")
        if (self.alignment or 0) < 0:
            checks.alignment(self, self.alignment)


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


@dialect.op("copy", effects=Effects.READ | Effects.WRITE)
class Copy(Op):
    syntax = "{source}, {target} {attrs} : {source.type} to {target.type}"
    source: Operand[BufferType]
    target: Operand[BufferType]

    def verify(self) -> None:
        checks.same_elements(self, self.source.type, self.target.type)
        checks.compatible_shapes(self, self.source.type, self.target.type)


@dialect.op("dim", effects=Effects.PURE)
class Dim(Op):
    syntax = "{attrs} {source}, {index} : {source.type}"
    result_names = ("dim",)
    source: Operand[BufferType]
    index: Operand[IndexType]
    result: Result[IndexType] = always(INDEX)

    def verify(self) -> None:
        checks.has_dimensions(self, self.source.type)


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

    def verify(self) -> None:
        layouts.check_same_buffer(self, self.source.type, self.result.type)
        self.check_slice(self.source.type, self.result.type)
        layouts.check_subview(self, self.source.type, self.result.type)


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
            if any(x not in (DYNAMIC, y) for x, y in zip(declared, given, strict=True)):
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


@dialect.op("collapse_shape", effects=Effects.PURE)
class CollapseShape(Op):
    syntax = COLLAPSE
    result_names = ("collapse_shape",)
    src: Operand[MemRefType]
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[MemRefType]

    def verify(self) -> None:
        check_reshape(self, self.reassociation, self.src.type, self.result.type)
        layouts.check_same_buffer(self, self.src.type, self.result.type)
        layouts.check_collapse(self, self.src.type, self.reassociation, self.result.type)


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

    def verify(self) -> None:
        check_output_shape(self, self.static_output_shape, self.output_shape, self.result.type)
        check_reshape(self, self.reassociation, self.result.type, self.src.type)
        layouts.check_same_buffer(self, self.src.type, self.result.type)
        layouts.check_expand(self, self.src.type, self.reassociation, self.result.type)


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

    def verify(self) -> None:
        type = self.properties["type"]
        if not isinstance(type, MemRefType) or not type.is_static:
            raise self.error(f"needs a memref type with no '?', not {type}")
        if self.initial_value not in (None, UNIT):
            given = getattr(self.initial_value, "type", None)
            if given is not (wanted := RankedTensorType(type.shape, type.element)):
                raise self.error(f"needs an initial value of type {wanted}")
        checks.alignment(self, self.alignment)


@dialect.op("get_global", effects=Effects.PURE)
class GetGlobal(Op):
    syntax = "{name_} : {result.type} {attrs}"
    name_: Prop[str] = prop(codecs.SYMBOL)
    result: Result[MemRefType]

    def verify_symbols(self, table: SymbolTable) -> None:
        if not isinstance(found := table.lookup(self.name_), Global):
            fix = "declare it with memref.global"
            raise self.error(
                f"refers to @{self.name_}, which is not a global of this module", fix=fix
            )
        checks.is_type(self, "its result", self.result.type, found.type)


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


@dialect.op("extract_aligned_pointer_as_index", effects=Effects.PURE)
class ExtractAlignedPointerAsIndex(Op):
    syntax = "{source} : {source.type} -> {result.type} {attrs}"
    result_names = ("intptr",)
    source: Operand[BufferType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("rank", effects=Effects.PURE)
class Rank(Op):
    syntax = "{memref} {attrs} : {memref.type}"
    memref: Operand[BufferType]
    result: Result[IndexType] = always(INDEX)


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
        order = self.permutation.positions or ()
        checks.permutation(self, "permutation", order, self.source.type.rank)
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


@dialect.op("realloc", effects=Effects.ALLOCATE | Effects.FREE | Effects.READ)
class Realloc(Op):
    syntax = "{source}{?({size})?} {attrs} : {source.type} to {result.type}"
    source: Operand[MemRefType]
    size: OptionalOperand[IndexType]
    result: Result[MemRefType]
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        old, new = self.source.type, self.result.type
        if (old.rank, new.rank) != (1, 1):
            raise self.error("needs memrefs of one dimension")
        layouts.check_identity(self, old, new)
        layouts.check_same_buffer(self, old, new)
        checks.dynamic_sizes(self, new, self.operands[1:])


@dialect.op("alloca_scope.return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class AllocaScopeReturn(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = ("memref.alloca_scope",)
    yielded: Operands[Type] = optional(default=())


@dialect.op("alloca_scope", effects=Effects.PURE)
class AllocaScope(Op):
    """What `memref.alloca` makes in its body lasts until that ends."""

    syntax = "{arrow(results, round)} {body} {attrs}"
    implicit_terminator = AllocaScopeReturn
    results: Results[Type]
    body: Body

    def verify(self) -> None:
        checks.body(self, self.body, [], AllocaScopeReturn, checks.types_of(self.results))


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
    syntax = "{memref}[{indices}]" + PREFETCH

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
        "{?, {strides}?} {attrs} : {source.type}, {target.type}, {tag.type}"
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
