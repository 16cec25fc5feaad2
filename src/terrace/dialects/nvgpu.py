"""NVIDIA's asynchronous copies, barriers in memory and tensor-core products."""

import re

from terrace.dialects import checks, gpu, layouts
from terrace.ir import AnyValue, Dialect, Effects, Op, codecs
from terrace.ir.attributes import IntegerAttr
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalOperand,
    Prop,
    Result,
    always,
    by_keyword,
    of_type,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.types import (
    I1,
    IndexType,
    IntegerType,
    MemRefType,
    OpaqueType,
    Type,
    UnrankedMemRefType,
    VectorType,
    width_of,
)

dialect = Dialect("nvgpu")

TOKEN = OpaqueType("!nvgpu.device.async.token")
BARRIER_TOKEN = OpaqueType("!nvgpu.mbarrier.token")
_SHARED_SPACE = 3
"""NVVM's number for shared memory."""
_ORDERED = Effects.OUTPUT | Effects.READ | Effects.WRITE
_PREDICATE = "{?, predicate = {predicate}?} {attrs}"


def barriers_type(count: int) -> OpaqueType:
    space = gpu.SPACES["workgroup"]
    return OpaqueType(f"!nvgpu.mbarrier.group<memorySpace = {space}, num_barriers = {count}>")


def barrier_count(type: OpaqueType) -> int:
    found = re.search(r"num_barriers = (\d+)", type.text)
    return int(found[1]) if found else 1


def descriptor_type(box: MemRefType) -> OpaqueType:
    """A tensor map for boxes with rows of 128 bytes, which reads zeros past the edges."""
    how = "swizzle = swizzle_128b, l2promo = l2promo_128b, oob = zero, interleave = none"
    return OpaqueType(f"!nvgpu.tensormap.descriptor<tensor = {box}, {how}>")


def _check_shared(op: Op, type: MemRefType) -> None:
    is_numbered = isinstance(type.space, IntegerAttr) and type.space.value == _SHARED_SPACE
    if type.space != gpu.SPACES["workgroup"] and not is_numbered:
        fix = "give it the memory space #gpu.address_space<workgroup>"
        raise op.error(f"needs {type} to be in shared memory", fix=fix)


def _check_kind(op: Op, value: AnyValue, kind: str) -> None:
    """`value` is one of the dialect's objects of this kind, whatever its parameters."""
    if str(value.type).partition("<")[0] != (wanted := f"!nvgpu.{kind}"):
        raise op.error(f"needs {value} to be a {wanted}, not {value.type}")


def _check_barriers(op: Op, barriers: AnyValue) -> None:
    _check_kind(op, barriers, "mbarrier.group")


def _check_descriptor(op: Op, descriptor: AnyValue) -> None:
    _check_kind(op, descriptor, "tensormap.descriptor")


def _check_predicate(op: Op, predicate: AnyValue | None) -> None:
    if predicate:
        checks.condition(op, predicate)


@dialect.op("device_async_copy", effects=Effects.READ | Effects.WRITE)
class AsyncCopy(Op):
    """Starts to copy `dstElements` to shared memory; those past `source_elements` become zero."""

    syntax = (
        "{source}[{source_indices}], {target}[{target_indices}], {dstElements}"
        "{?, {source_elements}?} {attrs} : {source.type} to {target.type}"
    )
    target: Operand[MemRefType]
    target_indices: Operands[IndexType]
    source: Operand[MemRefType]
    source_indices: Operands[IndexType]
    dstElements: Prop[int] = prop(codecs.INDEX_INT)
    source_elements: OptionalOperand[IndexType] = optional(default=None)
    bypassL1: Prop[bool] = prop(codecs.FLAG, default=False)
    token: Result[OpaqueType] = always(TOKEN)

    def verify(self) -> None:
        _check_shared(self, self.target.type)
        checks.same_elements(self, self.source.type, self.target.type)
        for buffer, indices in (
            (self.source, self.source_indices),
            (self.target, self.target_indices),
        ):
            checks.indices(self, buffer, indices)
            layouts.check_unit_stride(self, buffer.type)
        size = self.dstElements * width_of(self.target.type.element) // 8
        if size not in ((16,) if self.bypassL1 else (4, 8, 16)):
            raise self.error(f"copies {size} bytes", fix="copy 4, 8 or 16; with bypassL1, 16")


@dialect.op("device_async_create_group", effects=Effects.OUTPUT)
class AsyncCreateGroup(Op):
    """Makes the copies started since the last group into a group."""

    syntax = "{tokens} {attrs}"
    tokens: Operands[OpaqueType] = of_type(TOKEN)
    token: Result[OpaqueType] = always(TOKEN)


@dialect.op("device_async_wait", effects=_ORDERED)
class AsyncWait(Op):
    """Waits until at most `numGroups` groups are still under way."""

    syntax = "{token} {attrs}"
    token: Operand[OpaqueType] = of_type(TOKEN)
    numGroups: Prop[int | None] = prop(codecs.INT32, default=None)


@dialect.op("ldmatrix", effects=Effects.OUTPUT | Effects.READ)
class LdMatrix(Op):
    """A warp loads 8x8 tiles from shared memory, each thread 32 bits of each."""

    syntax = "{source}[{indices}] {attrs} : {source.type} -> {result.type}"
    source: Operand[MemRefType]
    indices: Operands[IndexType]
    transpose: Prop[bool] = prop(codecs.BOOL)
    numTiles: Prop[int] = prop(codecs.INT32)
    result: Result[VectorType]

    def verify(self) -> None:
        _check_shared(self, self.source.type)
        width = width_of(self.result.type.element) or 64
        checks.has_shape(self, "its result", self.result.type, [self.numTiles, 32 // width])


class Mma(gpu.Collective):
    """A warp's `a @ b + c` of the sizes `mmaShape`. The operands are each thread's fragments."""

    a: Operand[VectorType]
    b: Operand[VectorType]
    c: Operand[VectorType]
    mmaShape: Prop[tuple[int, ...]] = prop(codecs.array_of(codecs.INT64))
    result: Result[VectorType] = same_type_as("c")
    tf32Enabled: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        checks.same_elements(self, self.a.type, self.b.type)
        checks.count(self, "sizes in its mmaShape", len(self.mmaShape), 3)
        m, n, k = self.mmaShape
        sparsity = 2 if isinstance(self, MmaSparseSync) else 1
        for value, size in (self.a, m * k // sparsity), (self.b, k * n), (self.c, m * n):
            if value.type.rank != 2 or 32 * value.type.size != size:
                raise self.error(f"needs {value.type} to be a thread's share of {size} elements")


@dialect.op("mma.sync")
class MmaSync(Mma):
    syntax = "({a}, {b}, {c}) {attrs} : {functional(a, b, c, result)}"


@dialect.op("mma.sp.sync")
class MmaSparseSync(Mma):
    syntax = "({a}, {b}, {c}) metadata({metadata}) {attrs} : {functional(a, b, c, result)}"
    metadata: Operand[VectorType] = by_keyword()
    sparsitySelector: Prop[int] = prop(codecs.INT32, default=0)


class Creation(Op):
    """Makes a new object of the dialect's."""

    effects = Effects.OUTPUT
    result: Result[OpaqueType]

    def verify(self) -> None:
        is_barrier = type(self) is MBarrierCreate
        _check_kind(self, self.result, "mbarrier.group" if is_barrier else "warpgroup.accumulator")


MBarrierCreate = dialect.row(
    Creation, "mbarrier.create", syntax="{attrs} -> {short(result, !nvgpu.mbarrier.group)}"
)
WarpgroupInitAccumulator = dialect.row(
    Creation,
    "warpgroup.mma.init.accumulator",
    syntax="{attrs} -> {short(result, !nvgpu.warpgroup.accumulator)}",
)


class BarrierQuery(Op):
    """Gives something for one barrier of a group: its address, or the token of an arrival."""

    syntax = (
        "{barriers}[{index}] {attrs} : {short(barriers, !nvgpu.mbarrier.group)} -> {result.type}"
    )
    effects = _ORDERED
    barriers: Operand[OpaqueType]
    index: Operand[IndexType]
    result: Result[Type]

    def verify(self) -> None:
        _check_barriers(self, self.barriers)


MBarrierGet = dialect.row(BarrierQuery, "mbarrier.get")
MBarrierArrive = dialect.row(BarrierQuery, "mbarrier.arrive")


@dialect.op("mbarrier.arrive.nocomplete")
class MBarrierArriveNoComplete(BarrierQuery):
    syntax = (
        "{barriers}[{index}], {count} {attrs}"
        " : {short(barriers, !nvgpu.mbarrier.group)} -> {result.type}"
    )
    count: Operand[IndexType]


class BarrierCount(Op):
    """Tells a barrier how many threads, or how many bytes, to wait for."""

    syntax = (
        "{barriers}[{index}], {count}" + _PREDICATE + " : {short(barriers, !nvgpu.mbarrier.group)}"
    )
    effects = _ORDERED
    barriers: Operand[OpaqueType]
    count: Operand[IndexType]
    index: Operand[IndexType]
    predicate: OptionalOperand[IntegerType] = optional(default=None)

    def verify(self) -> None:
        _check_barriers(self, self.barriers)
        _check_predicate(self, self.predicate)


MBarrierInit = dialect.row(BarrierCount, "mbarrier.init")
MBarrierExpectTx = dialect.row(BarrierCount, "mbarrier.arrive.expect_tx")


@dialect.op("mbarrier.test.wait", effects=_ORDERED)
class MBarrierTestWait(Op):
    syntax = (
        "{barriers}[{index}], {token} {attrs}"
        " : {short(barriers, !nvgpu.mbarrier.group)}, {token.type}"
    )
    barriers: Operand[OpaqueType]
    token: Operand[OpaqueType]
    index: Operand[IndexType]
    result: Result[IntegerType] = always(I1)

    def verify(self) -> None:
        _check_barriers(self, self.barriers)


@dialect.op("mbarrier.try_wait.parity", effects=_ORDERED)
class MBarrierTryWaitParity(Op):
    syntax = (
        "{barriers}[{index}], {parity}, {ticks} {attrs} : {short(barriers, !nvgpu.mbarrier.group)}"
    )
    barriers: Operand[OpaqueType]
    parity: Operand[IntegerType]
    ticks: Operand[IndexType]
    index: Operand[IndexType]

    def verify(self) -> None:
        _check_barriers(self, self.barriers)


@dialect.op("tma.create.descriptor", effects=Effects.PURE)
class TmaCreateDescriptor(Op):
    """A tensor map: where a buffer lies, and the box that each copy moves."""

    syntax = (
        "{memref} box[{box}] {attrs} : {memref.type}"
        " -> {short(result, !nvgpu.tensormap.descriptor)}"
    )
    memref: Operand[UnrankedMemRefType]
    box: Operands[IndexType]
    result: Result[OpaqueType]

    def verify(self) -> None:
        _check_descriptor(self, self.result)


@dialect.op("tma.prefetch.descriptor", effects=Effects.OUTPUT)
class TmaPrefetchDescriptor(Op):
    syntax = "{descriptor}" + _PREDICATE + " : {short(descriptor, !nvgpu.tensormap.descriptor)}"
    descriptor: Operand[OpaqueType]
    predicate: OptionalOperand[IntegerType] = optional(default=None)


@dialect.op("tma.fence.descriptor", effects=_ORDERED)
class TmaFenceDescriptor(Op):
    syntax = "{descriptor} {attrs} : {short(descriptor, !nvgpu.tensormap.descriptor)}"
    descriptor: Operand[OpaqueType]


@dialect.op("tma.async.load", effects=_ORDERED)
class TmaAsyncLoad(Op):
    """Starts to copy a box to shared memory; a barrier counts its bytes as they arrive."""

    syntax = (
        "{descriptor}[{coordinates}], {barriers}[{index}] to {target}"
        " {?multicast_mask = {multicast_mask}?}"
        + _PREDICATE
        + " : {short(descriptor, !nvgpu.tensormap.descriptor)},"
        " {short(barriers, !nvgpu.mbarrier.group)} -> {target.type}"
    )
    target: Operand[MemRefType]
    barriers: Operand[OpaqueType]
    descriptor: Operand[OpaqueType]
    coordinates: Operands[IndexType]
    index: Operand[IndexType]
    multicast_mask: OptionalOperand[IntegerType] = optional(default=None)
    predicate: OptionalOperand[IntegerType] = optional(default=None)

    def verify(self) -> None:
        _check_barriers(self, self.barriers)
        _check_descriptor(self, self.descriptor)
        _check_predicate(self, self.predicate)
        _check_shared(self, self.target.type)
        checks.indices(self, self.target, self.coordinates)


@dialect.op("tma.async.store", effects=_ORDERED)
class TmaAsyncStore(Op):
    syntax = (
        "{source} to {descriptor}[{coordinates}]"
        + _PREDICATE
        + " : {source.type} -> {short(descriptor, !nvgpu.tensormap.descriptor)}"
    )
    source: Operand[MemRefType]
    descriptor: Operand[OpaqueType]
    coordinates: Operands[IndexType]
    predicate: OptionalOperand[IntegerType] = optional(default=None)

    def verify(self) -> None:
        _check_descriptor(self, self.descriptor)
        _check_predicate(self, self.predicate)
        _check_shared(self, self.source.type)
        checks.indices(self, self.source, self.coordinates)


@dialect.op("warpgroup.generate.descriptor", effects=Effects.OUTPUT)
class WarpgroupGenerateDescriptor(Op):
    syntax = (
        "{memref}, {tensor_map} {attrs} : {memref.type},"
        " {short(tensor_map, !nvgpu.tensormap.descriptor)}"
        " -> {short(result, !nvgpu.warpgroup.descriptor)}"
    )
    memref: Operand[MemRefType]
    tensor_map: Operand[OpaqueType]
    result: Result[OpaqueType]


@dialect.op("warpgroup.mma", effects=_ORDERED)
class WarpgroupMma(Op):
    """Four warps' `a @ b + c`, with `a` and `b` in shared memory."""

    syntax = (
        "{a}, {b}, {c} {attrs} : {short(a, !nvgpu.warpgroup.descriptor)},"
        " {short(b, !nvgpu.warpgroup.descriptor)}, {short(c, !nvgpu.warpgroup.accumulator)}"
        " -> {short(result, !nvgpu.warpgroup.accumulator)}"
    )
    a: Operand[OpaqueType]
    b: Operand[OpaqueType]
    c: Operand[OpaqueType]
    result: Result[OpaqueType]
    waitGroup: Prop[int | None] = prop(codecs.INT64, default=None)
    transposeA: Prop[bool] = prop(codecs.FLAG, default=False)
    transposeB: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("warpgroup.mma.store", effects=_ORDERED)
class WarpgroupMmaStore(Op):
    syntax = (
        "{accumulator}, {target} {attrs}"
        " : {short(accumulator, !nvgpu.warpgroup.accumulator)} to {target.type}"
    )
    accumulator: Operand[OpaqueType]
    target: Operand[MemRefType]
