"""Rules for allocating, releasing and copying buffers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from terrace.backends.cpu.abi import ARRAY_DATA, TAKEN
from terrace.backends.cpu.emit import values
from terrace.backends.cpu.emit.code import POINTER, WORD, Code, Index, Reg, word
from terrace.backends.cpu.emit.emitter import CALL, Emitter, rule
from terrace.backends.cpu.emit.values import Buffer
from terrace.dialects import bufferization, func, gpu, memref
from terrace.dialects.mixed import mix
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.types import DYNAMIC, MemRefType, StridedLayout, Type, refines, row_major_strides
from terrace.system import ALIGNMENT

_LARGEST_ON_STACK = 32 << 10
_MOST_ON_STACK = 512 << 10
"""In one function. Its other stack buffers are on the heap."""
_BEYOND_MEMORY = 2**56
"""The allocator refuses more bytes than this. Many such numbers add up without overflow."""


def footprint(type: MemRefType) -> int:
    """The bytes that a buffer of static shape and layout reaches."""
    if not type.is_static or DYNAMIC in (type.strided.offset, *type.strided.strides):
        raise UnsupportedError(f"{type} has no fixed size", fix="give it static sizes and strides")
    span = _span(Code({}), type.shape, type.strided)
    assert isinstance(span, int)
    return span * values.size_of(type.element)


def _span(code: Code, sizes: Sequence[Index], layout: StridedLayout) -> Index:
    if min((layout.offset, *layout.strides)) < 0:
        raise UnsupportedError(
            "a buffer with dynamic or negative strides cannot be allocated",
            fix="allocate one with the default layout, and cast it or take a view of it",
        )
    if 0 in sizes:
        return 0
    span: Index = min(layout.offset, _BEYOND_MEMORY) + 1
    for size, stride in zip(sizes, layout.strides, strict=True):
        # What no machine has must not wrap round to a little.
        stride = min(stride, _BEYOND_MEMORY)
        most = _BEYOND_MEMORY // max(stride, 1) + 2
        size = (
            code.intrinsic("smin", size, word(most)) if isinstance(size, Reg) else min(size, most)
        )
        span = code.add(span, code.mul(code.sub(size, 1), stride))
    for size in (size for size in sizes if isinstance(size, Reg)):
        span = code.select(code.compare("sgt", size, 0), word(span), size)  # Empty, or a fault.
    return span


def placed(code: Code, type: MemRefType, base: Reg, sizes: Sequence[Index]) -> Buffer:
    """A buffer of `type` in the memory at `base`."""
    buffer = Buffer.dense(code, type.element, base, sizes)
    if type.layout is not None:
        buffer.offset, buffer.strides = type.strided.offset, list(type.strided.strides)
        buffer.data = buffer.moved(code, buffer.offset)
    return buffer


def allocate(
    e: Emitter,
    site: Operation,
    element: Type,
    sizes: Sequence[Index],
    alignment: int = 1,
    offer: int | None = None,
) -> Reg:
    """Memory that lasts until it is released or the call ends. A negative size is a fault.

    `offer` is the word of the call that may name an array to use instead (see `boundary`).
    """
    code = e.code
    fixed = code.product([values.size_of(element), *(n for n in sizes if isinstance(n, int))])
    total = word(min(fixed, 2**64 - 1) if isinstance(fixed, int) else fixed)
    for size in (size for size in sizes if isinstance(size, Reg)):
        e.require(code.compare("sge", size, 0), e.site(site))
        wide = code.op("mul", code.cast("zext", total, "i128"), code.cast("zext", size, "i128"))
        total = code.cast("trunc", code.intrinsic("umin", wide, wide.kind.all(2**64 - 1)), "i64")
    code.definitions["declare noalias align 64 ptr @terrace_allocate(ptr, i64, i64)"] = None

    def fresh() -> Reg:
        aligned = word(max(alignment, ALIGNMENT))
        pointer = code.call(POINTER, "terrace_allocate", CALL, total, aligned)
        e.require(code.compare("ne", pointer, POINTER.zero), e.site(site))
        return pointer

    return fresh() if offer is None else _offered(code, offer, total, fresh)


def _offered(code: Code, offer: int, size: Reg, fresh: Callable[[], Reg]) -> Reg:
    """The data of the offered array, if there is one of just that size."""
    at = code.offset(CALL, offer)
    array, held = code.load(POINTER, at), code.load(WORD, code.offset(at, 1))
    fits = code.op("and", code.compare("eq", held, size), code.compare("ne", held, 0))
    take, decline, done = code.label(), code.label(), code.label([POINTER])
    code.branch(fits, (take, ()), (decline, ()))
    code.enter(take)
    code.store(word(TAKEN), at)
    code.jump(done, [code.load(POINTER, code.offset(array, ARRAY_DATA))])
    code.enter(decline)
    code.jump(done, [fresh()])
    return code.enter(done)[0]


def release(code: Code, pointer: Reg) -> None:
    code.definitions["declare void @terrace_release(ptr, ptr)"] = None
    code.do(f"call void @terrace_release({CALL}, {pointer})")


@rule(memref.Alloc, memref.Alloca, gpu.Alloc)
def allocation(e: Emitter, op: memref.Allocation | gpu.Alloc) -> None:
    code, type = e.code, op.values[0].typed(MemRefType).type
    alignment = max(op.properties.get("alignment", 1), ALIGNMENT)
    sizes = e.indices(mix(type.shape, op.dynamic_sizes))
    is_scoped = isinstance(op, memref.Alloca) and _ends_with_its_block(op)
    if is_scoped and type.is_static and _fits_on_stack(code, footprint(type), alignment):
        base = code.stack(max(footprint(type), 1), alignment)
    else:
        extent = sizes if type.layout is None else [_span(code, sizes, type.strided)]
        base = allocate(e, op, type.element, extent, alignment, e.module.offers.get(op))
        if is_scoped and op.block and not op.block.terminator.successors:
            e.cleanups.setdefault(op.block, []).append(lambda: release(code, base))
    e.bind(op.values[0], placed(code, type, base, sizes))


def _fits_on_stack(code: Code, size: int, alignment: int) -> bool:
    return max(size, alignment) <= _LARGEST_ON_STACK and code.stack_bytes < _MOST_ON_STACK


def _ends_with_its_block(op: Operation) -> bool:
    """Whether a stack buffer cannot outlive its block. Any other is kept until the call ends."""
    assert op.block and op.block.region
    if isinstance(op.parent, func.FunctionLike) and op.block is op.block.region.entry:
        return True
    handed_on = (value.type for value in op.block.terminator.operands)
    return len(op.block.region.blocks) == 1 and POINTER not in values.all_kinds(handed_on)


@rule(memref.Dealloc, gpu.Dealloc)
def dealloc(e: Emitter, op: memref.Dealloc | gpu.Dealloc) -> None:
    release(e.code, e.buffer(op.memref).base(e.code))


@rule(memref.Realloc)
def realloc(e: Emitter, op: memref.Realloc) -> None:
    code, old, type = e.code, e.buffer(op.source), op.result.type
    sizes = [e.index(op.size or type.shape[0])]
    data = allocate(e, op, type.element, sizes, op.alignment or 1)
    e.bind(op.result, Buffer.dense(code, type.element, data, sizes))
    old.sizes = [code.intrinsic("smin", word(old.sizes[0]), word(sizes[0]))]
    copy_elements(code, old, Buffer.dense(code, type.element, data, old.sizes))
    release(code, old.base(code))


@rule(bufferization.Clone)
def clone(e: Emitter, op: bufferization.Clone) -> None:
    source, type = e.buffer(op.input), op.result.type
    if isinstance(type, MemRefType) and not _admits_dense(type):
        raise UnsupportedError(f"{type} cannot be allocated", fix="clone to the default layout")
    data = allocate(e, op, source.element, source.sizes)
    copy = Buffer.dense(e.code, source.element, data, source.sizes)
    copy.dynamic_rank = source.dynamic_rank
    copy_elements(e.code, source, copy)
    e.bind(op.result, copy)


def _admits_dense(type: MemRefType) -> bool:
    layout, dense = type.strided, row_major_strides(type.shape)
    return refines((0, *dense), (layout.offset, *layout.strides))


@rule(gpu.Memset)
def fill(e: Emitter, op: gpu.Memset) -> None:
    code, target = e.code, e.buffer(op.target)
    with ExitStack() as nest:
        indices = [nest.enter_context(code.count(size)) for size in target.sizes]
        values.store(code, e.rows(op.value), target.element, target.at(code, indices))


@rule(memref.Copy, gpu.Memcpy)
def copy(e: Emitter, op: memref.Copy | gpu.Memcpy) -> None:
    types = op.source.type, op.target.type
    dense = all(isinstance(type, MemRefType) and type.layout is None for type in types)
    copy_elements(e.code, e.buffer(op.source), e.buffer(op.target), dense=dense)


def copy_elements(code: Code, source: Buffer, target: Buffer, *, dense: bool = False) -> None:
    """Dimensions that follow one another in both buffers are moved as one run of bytes."""
    dims = [
        (y if isinstance(y, int) else x, read, write)
        for x, y, read, write in zip(
            source.sizes, target.sizes, source.strides, target.strides, strict=False
        )
        if 1 not in (x, y)
    ]
    run: Index = 1
    while dims and (dense or dims[-1][1] == dims[-1][2] == run):
        run = code.mul(run, dims.pop()[0])
    width = values.size_of(source.element)

    def move(dims: Sequence[tuple[Index, Index, Index]], run: Index) -> None:
        with ExitStack() as nest:
            indices = [nest.enter_context(code.count(size)) for size, _, _ in dims]
            read = source.moved(code, code.dot(indices, [stride for _, stride, _ in dims]))
            write = target.moved(code, code.dot(indices, [stride for _, _, stride in dims]))
            size = word(code.mul(run, width))
            code.do(f"call void @llvm.memmove({write}, {read}, {size}, i1 false)")

    if not dims or all(isinstance(number, int) for number in (run, *dims[-1][1:])):
        move(dims, run)
        return
    size, *strides = dims[-1]
    joined = code.op("and", *(code.compare("eq", word(stride), word(run)) for stride in strides))
    with code.when(joined):
        move(dims[:-1], code.mul(run, size))
    with code.when(code.op("xor", joined, 1)):
        move(dims, run)
