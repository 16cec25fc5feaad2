"""Launches, and the kernels and modules that outlining makes of them."""

from terrace.dialects import func, gpu_syntax
from terrace.ir import AnyValue, Dialect, Effects, Op, Trait, codecs
from terrace.ir.attributes import ArrayAttr, Attribute, DictionaryAttr
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    always,
    by_keyword,
    optional,
    prop,
)
from terrace.ir.types import INDEX, IndexType, Type

dialect = Dialect("gpu")

DIMENSION = codecs.spelled("#gpu<dim {}>", "x y z")
_COUNT = codecs.discardable(codecs.INT64)
TOKEN = gpu_syntax.TOKEN


class Launching(Op):
    """A grid of blocks of threads. On the CPU a block is a task."""

    async_dependencies: Operands[Type]
    grid_x: Operand[Type]
    grid_y: Operand[Type]
    grid_z: Operand[Type]
    block_x: Operand[Type]
    block_y: Operand[Type]
    block_z: Operand[Type]
    cluster_x: OptionalOperand[Type] = optional(default=None)
    cluster_y: OptionalOperand[Type] = optional(default=None)
    cluster_z: OptionalOperand[Type] = optional(default=None)
    dynamic_shared_memory_size: OptionalOperand[Type] = optional(default=None)
    async_token: OptionalResult[Type] = optional(default=None)


@dialect.op("launch", effects=Effects.OUTPUT)
class Launch(Launching):
    """The body takes block ids, thread ids, the grid's size and a block's size, three of each;
    then cluster ids and sizes, if there are clusters; then workgroup and private buffers.
    """

    syntax = (
        "{async(async_dependencies, async_token)} {launch_ranges()}"
        " {?dynamic_shared_memory_size {dynamic_shared_memory_size}?}"
        " {?module({module})?} {?function({function})?}"
        " {attributions(workgroup_attributions)} {body} {attrs}"
    )

    body: Body = by_keyword()
    workgroup_attributions: Prop[int] = prop(_COUNT, default=0)
    module: Prop[str | None] = prop(codecs.SYMBOL, default=None)
    function: Prop[str | None] = prop(codecs.SYMBOL, default=None)

    @property
    def _buffers(self) -> list[AnyValue]:
        return self.body.entry.arguments[18 if self.cluster_x else 12 :]

    @property
    def workgroup_buffers(self) -> list[AnyValue]:
        return self._buffers[: self.workgroup_attributions]

    @property
    def private_buffers(self) -> list[AnyValue]:
        return self._buffers[self.workgroup_attributions :]


@dialect.op("terminator", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Terminator(Op):
    syntax = "{attrs}"
    parents = ("gpu.launch",)


@dialect.op("launch_func")
class LaunchFunc(Launching):
    syntax = (
        "{async(async_dependencies, async_token)} {?<{async_object} : {async_object.type}>?}"
        " {kernel} {launch_sizes()} {?dynamic_shared_memory_size {dynamic_shared_memory_size}?}"
        " {?args{typed_list(kernel_operands)}?} {attrs}"
    )
    kernel: Prop[tuple[str, ...]] = prop(codecs.SYMBOL_PATH, kw_only=True)
    kernel_operands: Operands[Type] = optional(default=())
    async_object: OptionalOperand[Type] = optional(default=None)


@dialect.op("module", traits=Trait.ISOLATED | Trait.SYMBOL_TABLE | Trait.NO_TERMINATOR)
class Module(Op):
    syntax = (
        "{symbol(sym_name)} {?<{offloadingHandler}>?} {?{bracketed(targets)}?} {attributes} {body}"
    )
    sym_name: Prop[str] = prop(codecs.STRING)
    body: Body
    targets: Prop[ArrayAttr | None] = prop(codecs.ARRAY, default=None)
    offloadingHandler: Prop[Attribute | None] = prop(codecs.ANY, default=None)


@dialect.op("func", traits=Trait.ISOLATED)
class Func(func.FunctionLike):
    """The body takes the arguments, then workgroup and private buffers.

    A kernel has the unit attribute `gpu.kernel`.
    """

    syntax = (
        func.SIGNATURE
        + " {attributions(workgroup_attributions, workgroup_attrib_attrs, private_attrib_attrs)}"
        " {kernel()} {attributes} {body}"
    )
    parents = ("gpu.module",)

    workgroup_attributions: Prop[int] = prop(_COUNT, default=0)
    known_block_size: Prop[tuple[int, ...] | None] = prop(codecs.INT32S, default=None)
    known_grid_size: Prop[tuple[int, ...] | None] = prop(codecs.INT32S, default=None)
    known_cluster_size: Prop[tuple[int, ...] | None] = prop(codecs.INT32S, default=None)
    workgroup_attrib_attrs: Prop[tuple[DictionaryAttr, ...] | None] = prop(
        func.ATTRIBUTE_LISTS, default=None
    )
    private_attrib_attrs: Prop[tuple[DictionaryAttr, ...] | None] = prop(
        func.ATTRIBUTE_LISTS, default=None
    )

    @property
    def _buffers(self) -> list[AnyValue]:
        return self.body.entry.arguments[len(self.function_type.inputs) :]

    @property
    def workgroup_buffers(self) -> list[AnyValue]:
        return self._buffers[: self.workgroup_attributions]

    @property
    def private_buffers(self) -> list[AnyValue]:
        return self._buffers[self.workgroup_attributions :]


@dialect.op("return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Return(Op):
    syntax = "{attrs} {?{returned} : {returned.type}?}"
    parents = ("gpu.func",)
    returned: Operands[Type] = optional(default=())


class Coordinate(Op):
    syntax = "{dimension} {?upper_bound {upper_bound}?} {attrs}"
    effects = Effects.PURE
    dimension: Prop[str] = prop(DIMENSION)
    result: Result[IndexType] = always(INDEX)
    upper_bound: Prop[int | None] = prop(codecs.INDEX_INT, default=None)

    def suggested_names(self) -> tuple[str, ...]:
        return (f"{self.name.removeprefix('gpu.')}_{self.dimension}",)


BlockId = dialect.row(Coordinate, "block_id")
ThreadId = dialect.row(Coordinate, "thread_id")
GridDim = dialect.row(Coordinate, "grid_dim")
BlockDim = dialect.row(Coordinate, "block_dim")


@dialect.op("barrier", effects=Effects.OUTPUT | Effects.READ | Effects.WRITE)
class Barrier(Op):
    syntax = "{attrs}"
