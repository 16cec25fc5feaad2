"""Launches, kernels and their modules, and a thread's place among the others."""

from terrace.dialects import checks, func
from terrace.dialects.gpu.syntax import check_tokens
from terrace.ir import AnyValue, Dialect, Effects, Op, Trait, codecs
from terrace.ir.attributes import ArrayAttr, Attribute, DictionaryAttr, OpaqueAttr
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
from terrace.ir.symbols import SymbolTable
from terrace.ir.syntax.draft import Draft
from terrace.ir.types import (
    DYNAMIC,
    I8,
    I32,
    I64,
    INDEX,
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    Type,
)

dialect = Dialect("gpu")

DIMENSION = codecs.spelled("#gpu<dim {}>", "x y z")
SPACES = {
    name: OpaqueAttr(f"#gpu.address_space<{name}>") for name in ("global", "workgroup", "private")
}
_COUNT = codecs.discardable(codecs.INT64)


def _check_buffers(op: "Launch | Func") -> None:
    for space, values in ("workgroup", op.workgroup_buffers), ("private", op.private_buffers):
        for value in values:
            if not isinstance(value.type, MemRefType):
                raise op.error(f"needs memrefs as its {space} buffers, not {value.type}")
            given = value.type.space
            if given in SPACES.values() and given != SPACES[space]:
                raise op.error(f"has a {space} buffer in another memory space: {value.type}")
    checks.count(
        op, "workgroup buffers", len(op.workgroup_buffers), op.workgroup_attributions, "attribution"
    )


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

    @property
    def grid_and_block(self) -> list[AnyValue]:
        """The three sizes of the grid, then those of a block."""
        return [self.grid_x, self.grid_y, self.grid_z, self.block_x, self.block_y, self.block_z]

    @property
    def cluster(self) -> list[AnyValue]:
        """The three sizes of a cluster, or none."""
        return [size for size in (self.cluster_x, self.cluster_y, self.cluster_z) if size]

    def verify(self) -> None:
        check_tokens(self)
        if len(self.cluster) not in (0, 3):
            raise self.error("needs all three sizes of a cluster, or none")
        if size := self.dynamic_shared_memory_size:
            checks.is_type(self, "its dynamic_shared_memory_size", size.type, I32)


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
    def index_count(self) -> int:
        """How many of the body's arguments are ids and sizes."""
        return 18 if self.cluster_x else 12

    @property
    def _buffers(self) -> list[AnyValue]:
        return self.body.entry.arguments[self.index_count :]

    @property
    def workgroup_buffers(self) -> list[AnyValue]:
        return self._buffers[: self.workgroup_attributions]

    @property
    def private_buffers(self) -> list[AnyValue]:
        return self._buffers[self.workgroup_attributions :]

    def verify(self) -> None:
        super().verify()
        for size in (*self.grid_and_block, *self.cluster):
            checks.is_type(self, "each size", size.type, INDEX)
        if not self.body.blocks:
            raise self.error("needs a body", fix="end it with gpu.terminator")
        wanted = [INDEX] * self.index_count
        checks.same_types(
            self, "its ids and sizes", self.body.entry.arguments[: len(wanted)], wanted
        )
        for end in (block.terminator for block in self.body.blocks):
            if not (end.successors or isinstance(end, Terminator)):
                raise end.error("cannot end a block of gpu.launch", fix="add gpu.terminator")
        _check_buffers(self)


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

    def verify(self) -> None:
        super().verify()
        for first, *others in filter(None, (self.grid_and_block, self.cluster)):
            if first.type not in (INDEX, I32, I64):
                raise self.error(f"has sizes of type {first.type}", fix="use index, i32 or i64")
            checks.same_types(self, "its other sizes", others, [first.type] * len(others))

    def verify_symbols(self, table: SymbolTable) -> None:
        if isinstance(table.owner, Module):  # The host's module resolves a launch from a kernel.
            return
        if "gpu.container_module" not in table.owner.attributes:
            fix = "write: module attributes {gpu.container_module} {"
            raise self.error("needs its module to have the attribute gpu.container_module", fix=fix)
        if isinstance(home := table.lookup(self.kernel[0]), Binary):
            return
        name, kernel = "@" + "::@".join(self.kernel), table.lookup(*self.kernel)
        if not isinstance(home, Module) or kernel is None or "gpu.kernel" not in kernel.attributes:
            fix = "name a gpu.module and then, after '::', a function in it that is marked 'kernel'"
            raise self.error(f"refers to {name}, which is not a kernel", fix=fix)
        if isinstance(kernel, Func):
            wanted = kernel.function_type.inputs
            checks.same_types(self, f"the arguments of {name}", self.kernel_operands, wanted)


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
    sym_name: Prop[str] = prop(codecs.discardable(codecs.STRING))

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

    def verify(self) -> None:
        super().verify()
        type = self.function_type
        if self.is_external:
            raise self.error("needs a body", fix="end it with gpu.return")
        for sizes in self.known_block_size, self.known_grid_size, self.known_cluster_size:
            checks.count(self, "known sizes", 3 if sizes is None else len(sizes), 3)
        if type.results and "gpu.kernel" in self.attributes:
            raise self.error(
                "is a kernel, and so cannot have results", fix="write them to a memref"
            )
        checks.same_types(
            self, "its arguments", self.body.entry.arguments[: len(type.inputs)], type.inputs
        )
        _check_buffers(self)


@dialect.op("return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Return(Op):
    syntax = "{attrs} {?{returned} : {returned.type}?}"
    parents = ("gpu.func",)
    returned: Operands[Type] = optional(default=())

    def verify(self) -> None:
        func.check_return(self, self.parent)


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
ClusterId = dialect.row(Coordinate, "cluster_id")
ClusterDim = dialect.row(Coordinate, "cluster_dim")
ClusterBlockId = dialect.row(Coordinate, "cluster_block_id")
ClusterDimBlocks = dialect.row(Coordinate, "cluster_dim_blocks")
GlobalId = dialect.row(Coordinate, "global_id")


class SubgroupCoordinate(Op):
    syntax = "{?upper_bound {upper_bound}?} {attrs} : {result.type}"
    effects = Effects.PURE
    result: Result[IndexType] = always(INDEX)
    upper_bound: Prop[int | None] = prop(codecs.INDEX_INT, default=None)


LaneId = dialect.row(SubgroupCoordinate, "lane_id", syntax="{?upper_bound {upper_bound}?} {attrs}")
SubgroupId = dialect.row(SubgroupCoordinate, "subgroup_id")
SubgroupSize = dialect.row(SubgroupCoordinate, "subgroup_size")
NumSubgroups = dialect.row(SubgroupCoordinate, "num_subgroups")


@dialect.op("barrier", effects=Effects.OUTPUT | Effects.READ | Effects.WRITE)
class Barrier(Op):
    syntax = "{attrs}"


@dialect.op("binary")
class Binary(Op):
    """A compiled module: one `#gpu.object` for each target."""

    syntax = "{symbol(sym_name)} {?<{offloadingHandler}>?} {attrs} {objects}"
    sym_name: Prop[str] = prop(codecs.STRING)
    objects: Prop[ArrayAttr] = prop(codecs.ARRAY)
    offloadingHandler: Prop[Attribute | None] = prop(codecs.ANY, default=None)

    @classmethod
    def infer(cls, draft: Draft) -> None:
        draft.properties.setdefault("offloadingHandler", OpaqueAttr("#gpu.select_object"))


@dialect.op("printf", effects=Effects.OUTPUT)
class Printf(Op):
    syntax = "{format} {attrs}{?, {arguments} : {arguments.type}?}"
    format: Prop[str] = prop(codecs.STRING)
    arguments: Operands[IntegerType | IndexType | FloatType]


@dialect.op("dynamic_shared_memory", effects=Effects.PURE)
class DynamicSharedMemory(Op):
    """The bytes that the launch's `dynamic_shared_memory_size` asked for."""

    syntax = "{attrs} : {result.type}"
    result: Result[MemRefType] = always(MemRefType((DYNAMIC,), I8, None, SPACES["workgroup"]))
