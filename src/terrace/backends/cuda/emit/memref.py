"""Rules for making and viewing buffers, and for reading and writing their elements."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.arith import binary
from terrace.backends.cuda.emit.code import Reg
from terrace.backends.cuda.emit.emitter import Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Buffer, Scalar
from terrace.backends.emitting.elementwise import updating_op
from terrace.backends.emitting.views import Regrouping, require_dense_global, view_layout
from terrace.dialects import memref, nvgpu, vector
from terrace.dialects.mixed import mix
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import Elements, IntegerAttr
from terrace.ir.types import DYNAMIC, F32, F64, I32, I64, MemRefType, Type, element_type
from terrace.transforms.gpu.marks import PANEL, SWIZZLE, WGMMA

_LARGEST_CONSTANT = 16 << 20
"""In bytes, each of which takes several characters of PTX."""
_ACCESSES = memref.Load, memref.Store, vector.TransferRead, vector.TransferWrite, nvgpu.AsyncCopy
_ATOMICS = {
    "addi": "add.u",
    "andi": "and.b",
    "ori": "or.b",
    "xori": "xor.b",
    "assign": "exch.b",
    "maxs": "max.s",
    "mins": "min.s",
    "maxu": "max.u",
    "minu": "min.u",
}


def allocate(e: Emitter, value: AnyValue, space: str) -> Buffer:
    type = value.typed(MemRefType).type
    layout = type.strided
    if DYNAMIC in (layout.offset, *type.shape, *layout.strides):
        raise UnsupportedError(
            f"a GPU kernel cannot allocate {type}, whose size is known only at run time",
            fix="give it a static size, or allocate it before the launch",
        )
    last = sum((n - 1) * stride for n, stride in zip(type.shape, layout.strides, strict=True))
    width = values.size_of(type.element)
    size, first = max(layout.offset + last + 1, 0) * width, Index(layout.offset * width)
    shape = Index(layout.offset), tuple(map(Index, type.shape)), tuple(map(Index, layout.strides))
    if space == ".shared" and _holds_tiles(value):
        if type.layout or type.rank < 2 or type.shape[-2] % 8 or type.shape[-1] * width % PANEL:
            fix = (
                f"give it no layout, a multiple of 8 rows, and rows of a multiple of {PANEL} bytes"
            )
            raise UnsupportedError(f"TMA and wgmma cannot use {type}", fix=fix)
        tile = type.shape[-2], type.shape[-1] * width
        return Buffer(type.element, space, first, *shape, PANEL, e.shared(size, 8 * PANEL), tile)
    if space == ".shared":
        return Buffer(type.element, space, first, *shape, _swizzle(value), e.shared(size))
    return Buffer(type.element, space, first + e.local(size), *shape)


def _holds_tiles(buffer: AnyValue) -> bool:
    """Whether TMA or `wgmma` touches it."""
    values = [buffer]
    for value in values:
        for op in value.users:
            if isinstance(op, nvgpu.TmaAsyncLoad | nvgpu.TmaAsyncStore) or WGMMA in op.attributes:
                return True
            if isinstance(op, memref.SubView | memref.ReinterpretCast | vector.TransferRead):
                values.append(op.result)
    return False


def _swizzle(buffer: AnyValue) -> int:
    """What a read asks for, if nothing could see where the buffer's elements really are."""
    views, wanted = [buffer], 0
    for view in views:
        for op in view.users:
            if isinstance(op, memref.SubView):
                views.append(op.result)
            elif not isinstance(op, _ACCESSES):
                return 0
            elif isinstance(mark := op.attributes.get(SWIZZLE), IntegerAttr):
                wanted = max(wanted, mark.value)
    return wanted if wanted >= 128 and wanted & wanted - 1 == 0 else 0


@rule(memref.Alloc, memref.Alloca)
def allocation(e: Emitter, op: memref.Allocation) -> None:
    """Each op has one place, however often it runs."""
    e.allocations += [op] if isinstance(op, memref.Alloc) else []
    shared = str(op.result.type.space) in ("3", "3 : i32", "#gpu.address_space<workgroup>")
    e.bind(op.result, allocate(e, op.result, ".shared" if shared else ".local"))


@rule(memref.Dealloc, memref.Prefetch)
def nothing(e: Emitter, op: Operation) -> None:
    pass


@rule(memref.GetGlobal)
def get_global(e: Emitter, op: memref.GetGlobal) -> None:
    symbol, type = e.symbols.get(memref.Global, op.name_), op.result.type
    require_dense_global(op)
    fix = "pass it to the kernel as an argument"
    if not symbol.constant or not isinstance(symbol.initial_value, Elements):
        message = f"@{op.name_} is not a dense constant, so it cannot live in a kernel's module"
        raise UnsupportedError(message, fix=fix)
    if type.size * values.size_of(type.element) > _LARGEST_CONSTANT:
        message = f"@{op.name_} has over {_LARGEST_CONSTANT} bytes, too many for a kernel's module"
        raise UnsupportedError(message, fix=fix)
    data = np.ascontiguousarray(symbol.initial_value.array()).tobytes()
    buffer = Buffer(type.element, ".global", constant_bytes(e, data), Index(), (), ())
    e.bind(op.result, buffer.dense(e.code, e.indices(type.shape)))


def constant_bytes(e: Emitter, data: bytes) -> Index:
    if data not in e.globals:
        e.globals[data] = name = f"constant{len(e.globals)}"
        numbers = ", ".join(map(str, data or b"\0"))
        e.definitions.append(f".global .align 16 .b8 {name}[{len(data) or 1}] = {{{numbers}}};")
    return Index.of(e.code.early(64, "mov.u64", e.globals[data]))


def _addresses(e: Emitter, op: memref.Load | memref.Store) -> list[Index]:
    """One for each scalar of the element."""
    buffer = e.buffer(op.memref)
    first, size = (
        buffer.at(e.code, e.indices(op.indices)),
        values.size_of(element_type(buffer.element)),
    )
    return [first + i * size for i in range(values.count_of(buffer.element))]


@rule(memref.Load)
def load(e: Emitter, op: memref.Load) -> None:
    buffer = e.buffer(op.memref)
    e.bind(op.result, [buffer.load(e.code, at, [None])[0] for at in _addresses(e, op)])


@rule(memref.Store)
def store(e: Emitter, op: memref.Store) -> None:
    for at, element in zip(_addresses(e, op), e.elements(op.value), strict=True):
        e.buffer(op.memref).store(e.code, at, [element])


@rule(memref.Dim)
def dim(e: Emitter, op: memref.Dim) -> None:
    sizes, which = e.buffer(op.source).sizes, e.index(op.index)
    found = Index()
    for position, size in enumerate(sizes):
        if which.terms:
            here = index.compare(e.code, "eq", which, Index(position))
            found = index.select(e.code, here, size, found)
        elif which.constant == position:
            found = size
    e.bind(op.result, found)


@rule(memref.Rank)
def rank(e: Emitter, op: memref.Rank) -> None:
    e.bind(op.result, Index(len(e.buffer(op.memref).sizes)))


@rule(memref.Cast, memref.MemorySpaceCast, memref.AssumeAlignment, memref.DistinctObjects)
def cast(e: Emitter, op: Operation) -> None:
    users = [user for value in op.values for user in value.users]
    if users and all(isinstance(user, nvgpu.TmaCreateDescriptor) for user in users):
        return  # They look through it.
    e.bind_all(op.values, e.all(op.operands))


def _viewed(
    source: Buffer, shift: Index, sizes: Sequence[Index], strides: Sequence[Index]
) -> Buffer:
    data, offset = source.moved(shift), source.offset + shift
    return replace(source, data=data, offset=offset, sizes=tuple(sizes), strides=tuple(strides))


class _Arithmetic:
    """See `views.Arithmetic`."""

    def __init__(self, e: Emitter) -> None:
        self._code, self.indices = e.code, e.indices

    def multiply(self, x: Index, y: Index) -> Index:
        return index.multiply(self._code, x, y)

    def product(self, factors: Iterable[Index]) -> Index:
        return index.product(self._code, factors)

    def row_major(self, sizes: Sequence[Index]) -> Sequence[Index]:
        return values.row_major(self._code, sizes)

    def if_one(self, size: Index, then: Index, otherwise: Index) -> Index:
        if not size.terms:
            return then if size.constant == 1 else otherwise
        is_one = index.compare(self._code, "eq", size, Index(1))
        return index.select(self._code, is_one, then, otherwise)


@rule(memref.Transpose, memref.CollapseShape, memref.ExpandShape)
def regroup(e: Emitter, op: Regrouping) -> None:
    source = e.buffer(op.operands[0])
    sizes, strides = view_layout(_Arithmetic(e), op, source.sizes, source.strides)
    e.bind(op.result, _viewed(source, Index(), sizes, strides))


@rule(memref.SubView)
def subview(e: Emitter, op: memref.SubView) -> None:
    source = e.buffer(op.source)
    sizes, strides = view_layout(_Arithmetic(e), op, source.sizes, source.strides)
    shift = index.dot(e.code, e.indices(op.slice.offsets), source.strides)
    e.bind(op.result, _viewed(source, shift, sizes, strides))


@rule(memref.ReinterpretCast)
def reinterpret_cast(e: Emitter, op: memref.ReinterpretCast) -> None:
    source, ((offset,), sizes, strides) = e.buffer(op.source), map(e.indices, op.slice)
    e.bind(op.result, _viewed(source, offset - source.offset, sizes, strides))


@rule(memref.View)
def view(e: Emitter, op: memref.View) -> None:
    source, sizes = e.buffer(op.source), e.indices(mix(op.result.type.shape, op.sizes))
    e.bind(
        op.result, replace(source, data=source.data + e.index(op.byte_shift)).dense(e.code, sizes)
    )


@rule(memref.ExtractStridedMetadata)
def extract_strided_metadata(e: Emitter, op: memref.ExtractStridedMetadata) -> None:
    source = e.buffer(op.source)
    numbers: list[list[Scalar]] = [[n] for n in (source.offset, *source.sizes, *source.strides)]
    e.bind_all(op.values, [_viewed(source, source.offset * -1, (), ()), *numbers])


@rule(memref.ExtractAlignedPointerAsIndex)
def extract_pointer(e: Emitter, op: memref.ExtractAlignedPointerAsIndex) -> None:
    source = e.buffer(op.source)
    e.bind(op.values[0], _viewed(source, source.offset * -1, (), ()).generic(e.code))


def _atomically(
    e: Emitter, buffer: Buffer, at: Index, update: Callable[[Scalar], Scalar]
) -> Scalar:
    """Replace an element by `update` of it, again until no other thread came between."""
    code, type, size = e.code, buffer.element, values.size_of(buffer.element)
    if buffer.space == ".local":  # No other thread can reach it, and PTX has no atomics for it.
        (old,) = buffer.load(code, at, [None])
        buffer.store(code, at, [update(old)])
        return old
    bits, shift = max(8 * size, 32), 0
    if size < 4:  # It is swapped as part of its word.
        spare = code.value(32, "and.b32", index.held(code, at, 32), 3)
        at, shift = at - Index.of(spare, (0, 3)), code.value(32, "shl.b32", spare, 3)
    seen, place = code.fresh(bits), buffer.operand(code, at)
    code.do(f"ld{buffer.space}.b{bits}", seen, place)

    def element(word: Reg) -> Scalar:
        word = code.value(32, "shr.u32", word, shift) if size < 4 else word
        return values.from_bits(
            code, index.resized(code, word, 16 if values.bits_of(type) == 16 else bits), type
        )

    with code.scope(retry := code.label()):
        expected = code.copy(seen)
        new = index.resized(code, values.to_bits(code, update(element(expected)), type), bits)
        if size < 4:
            mask = code.value(32, "shl.b32", code.constant(32, 256**size - 1), shift)
            change = code.value(32, "xor.b32", code.value(32, "shl.b32", new, shift), expected)
            new = code.value(32, "xor.b32", expected, code.value(32, "and.b32", change, mask))
        code.do(f"atom{buffer.space}.cas.b{bits}", seen, place, expected, new)
        code.do("bra", retry, when=code.value(1, f"setp.ne.b{bits}", seen, expected))
    return element(seen)


def _atomic_opcode(kind: str, type: Type, strict: bool) -> str | None:
    if type in (I32, I64):
        return _ATOMICS.get(kind)
    # The instruction for f32 flushes denormals to zero.
    return "add.f" if kind == "addf" and (type is F64 or (type is F32 and not strict)) else None


@rule(memref.AtomicRMW)
def atomic(e: Emitter, op: memref.AtomicRMW) -> None:
    code, buffer, type, (term,) = e.code, e.buffer(op.memref), op.result.type, e.elements(op.value)
    at, opcode = buffer.at(code, e.indices(op.indices)), _atomic_opcode(op.kind, type, e.strict)
    if opcode and buffer.space in (".global", ".shared"):
        old = code.fresh(values.bits_of(type))
        code.do(
            f"atom{buffer.space}.{opcode}{old.bits}", old, buffer.operand(code, at), e.one(op.value)
        )
        e.bind(op.result, old)
        return
    name = updating_op(op.kind)

    def update(old: Scalar) -> Scalar:
        return term if name == "assign" else binary(e, name, type, old, term)

    e.bind(op.result, _atomically(e, buffer, at, update))


@rule(memref.GenericAtomicRMW)
def generic_atomic(e: Emitter, op: memref.GenericAtomicRMW) -> None:
    buffer, body = e.buffer(op.memref), op.body.entry

    def update(old: Scalar) -> Scalar:
        e.bind(body.arguments[0], old)
        e.block(body)
        return e.elements(body.terminator.operands[0])[0]

    e.bind(op.result, _atomically(e, buffer, buffer.at(e.code, e.indices(op.indices)), update))
