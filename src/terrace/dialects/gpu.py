"""Launches, and the kernels and modules that outlining makes of them."""

import re
from typing import Any

from terrace.dialects import checks, func, gpu_syntax, layouts
from terrace.dialects.vector import KINDS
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
    Results,
    always,
    by_keyword,
    element_of,
    of_type,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.symbols import SymbolTable
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    DYNAMIC,
    I1,
    I8,
    I32,
    INDEX,
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    OpaqueType,
    Type,
    UnrankedMemRefType,
)

dialect = Dialect("gpu")

DIMENSION = codecs.spelled("#gpu<dim {}>", "x y z")
_COUNT = codecs.discardable(codecs.INT64)
TOKEN = gpu_syntax.TOKEN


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


SPACES = {
    name: OpaqueAttr(f"#gpu.address_space<{name}>") for name in ("global", "workgroup", "private")
}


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

    def verify(self) -> None:
        clusters = self.cluster_x, self.cluster_y, self.cluster_z
        if any(clusters) and not all(clusters):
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
    def _buffers(self) -> list[AnyValue]:
        return self.body.entry.arguments[18 if self.cluster_x else 12 :]

    @property
    def workgroup_buffers(self) -> list[AnyValue]:
        return self._buffers[: self.workgroup_attributions]

    @property
    def private_buffers(self) -> list[AnyValue]:
        return self._buffers[self.workgroup_attributions :]

    def verify(self) -> None:
        super().verify()
        for size in self.grid_x, self.grid_y, self.grid_z, self.block_x, self.block_y, self.block_z:
            checks.is_type(self, "each size", size.type, INDEX)
        if not self.body.blocks:
            raise self.error("needs a body", fix="end it with gpu.terminator")
        wanted = [INDEX] * (18 if self.cluster_x else 12)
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


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    yielded: Operands[Type] = optional(default=())


class Collective(Op):
    """Threads run it together, so it must stay where it is."""

    effects = Effects.OUTPUT


_REDUCTION = codecs.spelled("#gpu<all_reduce_op {}>", KINDS)


@dialect.op("all_reduce")
class AllReduce(Collective):
    """Combines a value over a block's threads, by `op` or else by `body`."""

    syntax = "{?{op}?} {value} {uniform} {body} {attrs} : {functional(value, result)}"
    value: Operand[IntegerType | FloatType]
    body: Body
    result: Result[Type] = same_type_as("value")
    op: Prop[str | None] = prop(_REDUCTION, default=None)
    uniform: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        if bool(self.op) == bool(self.body.blocks):
            raise self.error("needs either a kind of reduction or a body")
        if self.body.blocks:
            checks.same_types(
                self, "its block's arguments", self.body.entry.arguments, [self.value.type] * 2
            )


@dialect.op("subgroup_reduce")
class SubgroupReduce(Collective):
    syntax = (
        "{op} {value} {uniform} {?cluster(size = {cluster_size}{?, stride = {cluster_stride}?})?}"
        " {attrs} : {functional(value, result)}"
    )
    op: Prop[str] = prop(_REDUCTION)
    value: Operand[Type]
    result: Result[Type] = same_type_as("value")
    uniform: Prop[bool] = prop(codecs.FLAG, default=False)
    cluster_size: Prop[int | None] = prop(codecs.INT32, default=None)
    cluster_stride: Prop[int] = prop(codecs.INT32, default=1)


@dialect.op("shuffle")
class Shuffle(Collective):
    """Another lane's value, and whether that lane exists."""

    syntax = "{mode} {value}, {offset}, {width} {attrs} : {value.type}"
    result_names = "shuffleResult", "valid"
    mode: Prop[str] = prop(codecs.spelled("#gpu<shuffle_mode {}>", "xor down up idx"))
    value: Operand[Type]
    offset: Operand[IntegerType] = of_type(I32)
    width: Operand[IntegerType] = of_type(I32)
    result: Result[Type] = same_type_as("value")
    valid: Result[IntegerType] = always(I1)


@dialect.op("rotate")
class Rotate(Collective):
    syntax = "{value}, {offset}, {width} {attrs} : {value.type}"
    value: Operand[Type]
    offset: Prop[int] = prop(codecs.INT32)
    width: Prop[int] = prop(codecs.INT32)
    result: Result[Type] = same_type_as("value")
    valid: Result[IntegerType] = always(I1)


@dialect.op("subgroup_broadcast")
class SubgroupBroadcast(Collective):
    syntax = "{value}, {broadcast_type} {lane} {attrs} : {value.type}"
    value: Operand[Type]
    lane: OptionalOperand[IntegerType] = of_type(I32)
    broadcast_type: Prop[str] = prop(
        codecs.spelled("#gpu<broadcast {}>", "first_active_lane specific_lane")
    )
    result: Result[Type] = same_type_as("value")

    def verify(self) -> None:
        if bool(self.lane) != (self.broadcast_type == "specific_lane"):
            raise self.error("needs a lane with specific_lane, and only then")


@dialect.op("warp_execute_on_lane_0")
class WarpExecuteOnLane0(Collective):
    """Runs `body` on one lane, with vectors that are spread over the warp outside it."""

    syntax = (
        "({lane})[{warp_size}] {?args({arguments} : {arguments.type})?} {arrow(results, round)}"
        " {body} {attrs}"
    )
    implicit_terminator = Yield
    lane: Operand[IndexType]
    warp_size: Prop[int] = prop(codecs.INT64)
    arguments: Operands[Type]
    results: Results[Type]
    body: Body

    def verify(self) -> None:
        arguments = self.body.entry.arguments if self.body.blocks else []
        end = checks.body(self, self.body, checks.types_of(arguments), Yield)
        checks.count(self, "block arguments", len(arguments), len(self.arguments), "argument")
        checks.count(self, "yielded values", len(end.slots), len(self.results), "result")
        for whole, share in zip(
            (*arguments, *end.operands), (*self.arguments, *self.results), strict=True
        ):
            checks.same_elements(self, whole.type, share.type)
            sizes = [getattr(value.type, "size", 1) for value in (whole, share)]
            if whole.type is not share.type and sizes[0] != sizes[1] * self.warp_size:
                raise self.error(f"cannot spread {whole.type} over the warp as {share.type}")


class Fragments(Collective):
    """Works on `!gpu.mma_matrix` values: matrices whose elements are spread over a subgroup."""

    def matrix(self, value: AnyValue) -> tuple[int, int, str, str]:
        """The rows, columns, element type and role of a fragment."""
        if (match := _MATRIX.fullmatch(str(value.type))) is None:
            raise self.error(f"needs a !gpu.mma_matrix, not {value.type}")
        return int(match[1]), int(match[2]), match[3], match[4]

    def verify(self) -> None:
        for value in (*self.operands, *self.values):
            if isinstance(value.type, OpaqueType):
                self.matrix(value)
            elif isinstance(value.type, MemRefType):
                layouts.check_unit_stride(self, value.type)


_MATRIX = re.compile(
    r'!gpu\.mma_matrix<(\d{1,9}) ?x ?(\d{1,9}) ?x ?(f16|f32|f64|[su]i8|i32) ?, ?"([ABC])Op">'
)


@dialect.op("subgroup_mma_load_matrix", effects=Effects.OUTPUT | Effects.READ)
class LoadMatrix(Fragments):
    syntax = "{memref}[{indices}] {attrs} : {memref.type} -> {result.type}"
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    leadDimension: Prop[int] = prop(codecs.INDEX_INT)
    result: Result[OpaqueType]
    transpose: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("subgroup_mma_store_matrix", effects=Effects.OUTPUT | Effects.WRITE)
class StoreMatrix(Fragments):
    syntax = "{value}, {memref}[{indices}] {attrs} : {value.type}, {memref.type}"
    value: Operand[OpaqueType]
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    leadDimension: Prop[int] = prop(codecs.INDEX_INT)
    transpose: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("subgroup_mma_compute")
class MultiplyMatrices(Fragments):
    syntax = "{a}, {b}, {c} {attrs} : {a.type}, {b.type} -> {c.type}"
    a: Operand[OpaqueType]
    b: Operand[OpaqueType]
    c: Operand[OpaqueType]
    result: Result[OpaqueType] = same_type_as("c")
    a_transpose: Prop[bool] = prop(codecs.FLAG, default=False)
    b_transpose: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        a, b, c = map(self.matrix, self.operands)
        if (a[3], b[3], c[3]) != ("A", "B", "C") or (a[1], a[0], b[1]) != (b[0], c[0], c[1]):
            raise self.error("needs an AOp, a BOp and a COp whose sizes make a matrix product")


@dialect.op("subgroup_mma_constant_matrix")
class ConstantMatrix(Fragments):
    syntax = "{value} {attrs} : {result.type}"
    value: Operand[IntegerType | FloatType]
    result: Result[OpaqueType]

    def verify(self) -> None:
        if (element := self.matrix(self.result)[2]) != str(self.value.type):
            raise self.error(f"needs its value to be {element}, not {self.value.type}")


@dialect.op("subgroup_mma_elementwise")
class MapMatrices(Fragments):
    syntax = "{opType} {arguments} {attrs} : {functional(arguments, result)}"
    opType: Prop[str] = prop(
        codecs.spelled(
            "#gpu<mma_element_wise {}>",
            "addf mulf subf maxf minf divf addi muli subi divs divu negatef negates extf truncf",
        )
    )
    arguments: Operands[OpaqueType]
    result: Result[OpaqueType]


_ASYNC = "{async(async_dependencies, async_token)} "


class Asynchronous(Op):
    """Waits for its dependencies. If it gives a token, the host does not wait for it."""

    async_dependencies: Operands[OpaqueType]


@dialect.op("wait")
class Wait(Asynchronous):
    syntax = _ASYNC + "{attrs}"
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("alloc", effects=Effects.ALLOCATE | Effects.OUTPUT)
class Alloc(Asynchronous):
    syntax = (
        _ASYNC + "{keyword(hostShared, host_shared)} ({dynamic_sizes}){?[{symbol_operands}]?}"
        " {attrs} : {memref.type}"
    )
    result_names = "memref", "asyncToken"
    dynamic_sizes: Operands[IndexType]
    symbol_operands: Operands[IndexType]
    memref: Result[MemRefType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)
    hostShared: Prop[bool] = prop(codecs.FLAG, default=False)

    def suggested_names(self) -> tuple[str, ...]:
        return self.result_names[: len(self.values)]

    def verify(self) -> None:
        checks.dynamic_sizes(self, self.memref.type, self.dynamic_sizes)


@dialect.op("dealloc", effects=Effects.FREE)
class Dealloc(Asynchronous):
    syntax = _ASYNC + "{memref} {attrs} : {memref.type}"
    memref: Operand[MemRefType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("memcpy", effects=Effects.READ | Effects.WRITE)
class Memcpy(Asynchronous):
    syntax = _ASYNC + "{target}, {source} : {target.type}, {source.type} {attrs}"
    target: Operand[MemRefType]
    source: Operand[MemRefType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)

    def verify(self) -> None:
        checks.same_elements(self, self.source.type, self.target.type)
        checks.compatible_shapes(self, self.source.type, self.target.type)


@dialect.op("memset", effects=Effects.WRITE)
class Memset(Asynchronous):
    syntax = _ASYNC + "{target}, {value} : {target.type}, {value.type} {attrs}"
    target: Operand[MemRefType]
    value: Operand[Type] = element_of("target")
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class Registration(Op):
    """Lets the device reach a buffer of the host's, or no longer."""

    syntax = "{memref} {attrs} : {memref.type}"
    effects = Effects.OUTPUT
    memref: Operand[UnrankedMemRefType]


HostRegister = dialect.row(Registration, "host_register")
HostUnregister = dialect.row(Registration, "host_unregister")


@dialect.op("set_default_device", effects=Effects.OUTPUT)
class SetDefaultDevice(Op):
    syntax = "{attrs} {device}"
    device: Operand[IntegerType] = of_type(I32)


_SPARSE = OpaqueType("!gpu.sparse.spmat_handle")
_DENSE = OpaqueType("!gpu.sparse.dntensor_handle")
_MODE = codecs.spelled("#gpu<mat_transpose_mode {}>", "NON_TRANSPOSE TRANSPOSE CONJUGATE_TRANSPOSE")


@directive("mode")
class Mode(Element):
    """`{TRANSPOSE}` after a matrix."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.token == "{" and p.peek() in _MODE.keywords:
            p.advance()
            draft.properties[self.fields[0].name] = p.advance()
            p.expect("}")

    def text(self, p: Printer, op: Op) -> str:
        return f"{{{mode}}}" if (mode := op.properties.get(self.fields[0].name)) else ""


class SparseMatrix(Asynchronous):
    """A handle for the sparse library, to a matrix given by two index buffers and its values."""

    syntax = (
        _ASYNC + "{rows}, {columns}, {entries}, {first}, {second}, {elements} {attrs}"
        " : {first.type}, {second.type}, {elements.type}"
    )
    rows: Operand[IndexType]
    columns: Operand[IndexType]
    entries: Operand[IndexType]
    first: Operand[MemRefType]
    second: Operand[MemRefType]
    elements: Operand[MemRefType]
    handle: Result[OpaqueType] = always(_SPARSE)
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("create_dn_tensor")
class DenseTensor(Asynchronous):
    """A handle for the sparse library, to a dense tensor."""

    syntax = _ASYNC + "{memref}, {sizes} {attrs} : {sizes.type} into {memref.type}"
    memref: Operand[MemRefType]
    sizes: Operands[IndexType]
    handle: Result[OpaqueType] = always(_DENSE)
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class Destruction(Asynchronous):
    """Releases a handle of the sparse library."""

    syntax = _ASYNC + "{handle} {attrs}"
    handle: Operand[OpaqueType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class SparseOperands(Asynchronous):
    a: Operand[OpaqueType]
    b: Operand[OpaqueType]
    c: Operand[OpaqueType]
    computeType: Prop[Type] = prop(codecs.TYPE)
    modeA: Prop[str] = prop(_MODE, default="NON_TRANSPOSE")
    modeB: Prop[str] = prop(_MODE, default="NON_TRANSPOSE")


_FACTORS = _ASYNC + "{a}{mode(modeA)}, {b}{mode(modeB)}, {c}"


class SparseProduct(SparseOperands):
    """A product that the sparse library computes, with scratch space."""

    syntax = _FACTORS + ", {scratch} {attrs} : {scratch.type} into {computeType}"
    scratch: Operand[MemRefType] = by_keyword()
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class ScratchSize(SparseOperands):
    """How many bytes of scratch space a sparse product needs."""

    syntax = _FACTORS + " {attrs} into {computeType}"
    size: Result[IndexType] = always(INDEX)
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("spmm")
class SparseMatmul(SparseOperands):
    syntax = SparseProduct.syntax
    scratch: Operands[MemRefType] = by_keyword()
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("spmm_buffer_size")
class MatmulScratchSize(ScratchSize):
    syntax = _FACTORS + " {attrs} : {size.type} into {computeType}"
    resultSegmentSizes: Prop[tuple[int, ...]] = prop(codecs.INT32S, kw_only=True)

    @classmethod
    def infer(cls, draft: Draft) -> None:
        draft.properties["resultSegmentSizes"] = 1, len(draft.results.get("async_token", ()))

    def inferred_properties(self) -> dict[str, Any]:
        return {"resultSegmentSizes": (1, len(self.values) - 1)}


def _define_rows() -> None:
    for layout in "coo", "csr", "csc":
        dialect.row(SparseMatrix, f"create_{layout}")
    for name in "destroy_dn_tensor", "destroy_sp_mat":
        dialect.row(Destruction, name)
    for name in "spmv", "sddmm":
        dialect.row(SparseProduct, name)
        dialect.row(ScratchSize, f"{name}_buffer_size")


_define_rows()
