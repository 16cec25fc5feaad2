"""Rules for viewing buffers, and for reading and writing their elements."""

from collections.abc import Callable, Sequence

from terrace.backends.cpu.emit import numbers, values
from terrace.backends.cpu.emit.code import BIT, POINTER, WORD, Index, Kind, Reg, word
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.backends.cpu.emit.values import Buffer
from terrace.backends.emitting.elementwise import updating_op
from terrace.backends.emitting.views import Regrouping, require_dense_global, view_layout
from terrace.dialects import memref
from terrace.dialects.mixed import mix
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.types import Type


@rule(memref.GetGlobal)
def get_global(e: Emitter, op: memref.GetGlobal) -> None:
    require_dense_global(op)
    base = e.slot(e.module.unit.symbols.get(memref.Global, op.name_), POINTER)
    e.bind(op.result, Buffer.dense(e.code, op.result.type.element, base, op.result.type.shape))


@rule(memref.Load)
def load(e: Emitter, op: memref.Load) -> None:
    pointer = e.buffer(op.memref).at(e.code, e.indices(op.indices))
    e.bind(op.result, values.load(e.code, op.result.type, pointer))


@rule(memref.Store)
def store(e: Emitter, op: memref.Store) -> None:
    pointer = e.buffer(op.memref).at(e.code, e.indices(op.indices))
    values.store(e.code, e.rows(op.value), op.value.type, pointer)


@rule(memref.Dim)
def dim(e: Emitter, op: memref.Dim) -> None:
    sizes = e.buffer(op.source).sizes or [0]
    e.bind(op.result, e.code.choose(e.index(op.index), [word(size) for size in sizes]))


@rule(memref.Rank)
def rank(e: Emitter, op: memref.Rank) -> None:
    e.bind(op.result, word(e.buffer(op.memref).rank))


@rule(memref.Cast, memref.MemorySpaceCast, memref.AssumeAlignment, memref.DistinctObjects)
def cast(e: Emitter, op: Operation) -> None:
    """What a user asserts of a buffer is not passed on: if it were false, the process could die."""
    for source, result in zip(op.operands, op.values, strict=True):
        e.bind(result, e.buffer(source))


class _Arithmetic:
    """See `views.Arithmetic`."""

    def __init__(self, e: Emitter) -> None:
        self._code, self.indices = e.code, e.indices
        self.multiply, self.product = e.code.mul, e.code.product

    def row_major(self, sizes: Sequence[Index]) -> Sequence[Index]:
        return values.row_major(self._code, sizes)

    def if_one(self, size: Index, then: Index, otherwise: Index) -> Index:
        if isinstance(size, int):
            return then if size == 1 else otherwise
        return self._code.select(self._code.compare("eq", size, 1), word(then), word(otherwise))


@rule(memref.Transpose, memref.CollapseShape, memref.ExpandShape)
def regroup(e: Emitter, op: Regrouping) -> None:
    source = e.buffer(op.operands[0])
    sizes, strides = view_layout(_Arithmetic(e), op, source.sizes, source.strides)
    e.bind(op.result, Buffer(source.element, source.data, source.offset, sizes, strides))


@rule(memref.Reshape)
def reshape(e: Emitter, op: memref.Reshape) -> None:
    code, source, shape = e.code, e.buffer(op.source), e.buffer(op.shape)
    (rank,) = shape.sizes
    if not isinstance(rank, int):
        raise UnsupportedError(
            "a reshape to a rank that is known only at run time cannot be compiled",
            fix="give the shape operand a static length",
        )
    sizes = [values.load(code, shape.element, shape.at(code, [dim]))[0] for dim in range(rank)]
    sizes = [code.resize(size, WORD.element) for size in sizes]
    e.bind(op.result, Buffer.dense(code, source.element, source.data, sizes))


@rule(memref.SubView)
def subview(e: Emitter, op: memref.SubView) -> None:
    code, source = e.code, e.buffer(op.source)
    shift = code.dot(e.indices(op.slice.offsets), source.strides)
    sizes, strides = view_layout(_Arithmetic(e), op, source.sizes, source.strides)
    data, offset = source.moved(code, shift), code.add(source.offset, shift)
    e.bind(op.result, Buffer(source.element, data, offset, sizes, strides))


@rule(memref.ReinterpretCast)
def reinterpret_cast(e: Emitter, op: memref.ReinterpretCast) -> None:
    code, source = e.code, e.buffer(op.source)
    (offset,), sizes, strides = (e.indices(each) for each in op.slice)
    data = source.moved(code, code.sub(offset, source.offset))
    e.bind(op.result, Buffer(source.element, data, offset, sizes, strides))


@rule(memref.View)
def view(e: Emitter, op: memref.View) -> None:
    data, type = e.buffer(op.source).moved(e.code, e.index(op.byte_shift)), op.result.type
    e.bind(
        op.result, Buffer.dense(e.code, type.element, data, e.indices(mix(type.shape, op.sizes)))
    )


@rule(memref.ExtractStridedMetadata)
def extract_strided_metadata(e: Emitter, op: memref.ExtractStridedMetadata) -> None:
    source = e.buffer(op.source)
    layout = [source.offset, *source.sizes, *source.strides]
    e.bind_all(op.values, [source.base(e.code), *map(word, layout)])


@rule(memref.ExtractAlignedPointerAsIndex)
def extract_pointer(e: Emitter, op: memref.ExtractAlignedPointerAsIndex) -> None:
    e.bind(op.values[0], e.code.cast("ptrtoint", e.buffer(op.source).base(e.code), WORD.element))


@rule(memref.Prefetch)
def prefetch(e: Emitter, op: memref.Prefetch) -> None:
    if op.isDataCache and not e.is_repeating:
        pointer = e.buffer(op.memref).at(e.code, e.indices(op.indices))
        hints = f"i32 {op.isWrite:d}, i32 {op.localityHint & 3}, i32 1"
        e.code.do(f"call void @llvm.prefetch({pointer}, {hints})")


def _atomically(e: Emitter, element: Type, pointer: Reg, update: Callable[[Reg], Reg]) -> Reg:
    """Replace a number by `update` of it, again until no other thread came between. Returns it."""
    code, size, stored = e.code, values.size_of(element), values.stored_kind(element)
    code.computes, bits = True, Kind(f"i{8 * size}")
    retry, done = code.label([bits]), code.label()
    code.jump(retry, [code.value(bits, f"load atomic {bits}, {pointer} monotonic, align {size}")])
    (seen,) = code.enter(retry)
    old = values.from_stored(code, code.cast("bitcast", seen, stored.element), element)
    new = code.cast("bitcast", values.to_stored(code, update(old), element), bits.element)
    pair = code.value(
        Kind(f"{{{bits}, i1}}"), f"cmpxchg {pointer}, {seen}, {new} acq_rel monotonic"
    )
    found = code.value(bits, f"extractvalue {pair}, 0")
    code.branch(code.value(BIT, f"extractvalue {pair}, 1"), (done, ()), (retry, [found]))
    code.enter(done)
    return old


@rule(memref.AtomicRMW)
def atomic(e: Emitter, op: memref.AtomicRMW) -> None:
    pointer, element = e.buffer(op.memref).at(e.code, e.indices(op.indices)), op.result.type

    def update(old: Reg) -> Reg:
        if op.kind == "assign":
            return e.one(op.value)
        return numbers.binary(e, updating_op(op.kind), element, old, e.one(op.value))

    e.bind(op.result, _atomically(e, element, pointer, update))


@rule(memref.GenericAtomicRMW)
def generic_atomic(e: Emitter, op: memref.GenericAtomicRMW) -> None:
    pointer = e.buffer(op.memref).at(e.code, e.indices(op.indices))

    def update(old: Reg) -> Reg:
        e.bind(op.body.entry.arguments[0], old)
        return e.block(op.body.entry)[0]

    e.bind(op.result, _atomically(e, op.result.type, pointer, update))
