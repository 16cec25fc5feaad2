"""Making, copying and freeing buffers, and asking for their sizes."""

from terrace.dialects import checks, layouts
from terrace.ir import Dialect, Effects, Op, Trait, codecs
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
    optional,
    prop,
)
from terrace.ir.symbols import SymbolTable
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    DYNAMIC,
    INDEX,
    BufferType,
    IndexType,
    MemRefType,
    RankedTensorType,
    StridedLayout,
    Type,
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
        checks.constant(self, self.initial_value)
        checks.visibility(self, self.sym_visibility)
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
