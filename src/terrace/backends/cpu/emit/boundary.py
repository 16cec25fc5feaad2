"""Where native code meets Python: the entry point, and calls back.

A value comes from Python as the address of a NumPy array object, whose data, sizes and strides
are read here, at far less cost than Python could hand them over. A value goes to Python as a
description: the address of its first element, its rank, sizes, strides and offset.

    i32 @terrace_entry(ptr %call)

takes one array for each argument from `CallWord.ARGUMENTS` on. After them it leaves, for each
result, the allocation that it lies in (or null) and its description. Those allocations are then
the caller's. All others are released, also after a fault, whose site is returned.

A result's first two words may offer it an array: its address, and its size in bytes or else 0. A
result that is the whole of an allocation of that size is then computed there, and says `TAKEN`.
"""

from collections.abc import Mapping
from itertools import accumulate

from terrace.backends.cpu import abi
from terrace.backends.cpu.abi import ENTRY, description_words, dimensions
from terrace.backends.cpu.emit import values
from terrace.backends.cpu.emit.allocation import allocate
from terrace.backends.cpu.emit.code import INT, POINTER, WORD, Code, Index, Reg, word
from terrace.backends.cpu.emit.emitter import (
    CALL,
    COORDINATES,
    PLACE_WORDS,
    QUICK,
    TABLE,
    CallWord,
    Emitter,
    Kernel,
    Module,
    rule,
)
from terrace.backends.cpu.emit.unit import Unit
from terrace.backends.cpu.emit.values import Buffer
from terrace.dialects import arith, func, gpu, memref, vector
from terrace.ir import AnyValue, Operation
from terrace.ir.types import (
    BufferType,
    MemRefType,
    Type,
    UnrankedMemRefType,
)
from terrace.target import CpuTarget


def _receive(code: Code, type: Type, at: Reg) -> list[Reg]:
    """The value of the array whose address is stored at `at`."""
    array = code.load(POINTER, at)
    data = code.load(POINTER, code.offset(array, abi.ARRAY_DATA))
    if not isinstance(type, BufferType):
        return values.load(code, type, data)
    rank = None
    if isinstance(type, UnrankedMemRefType):
        rank = code.cast("sext", code.load(INT, code.offset(array, abi.ARRAY_RANK)), "i64")

    def numbers(field: int) -> list[Reg]:
        first, found = code.load(POINTER, code.offset(array, field)), list[Reg]()
        for dim in range(dimensions(type)):
            at = code.offset(first, dim)
            if rank:
                code.store(word(1), one := code.stack(8))
                at = code.select(code.compare("sgt", rank, dim), at, one)
            found.append(code.load(WORD, at))
        return found

    sizes: list[Index] = [*numbers(abi.ARRAY_SIZES)]
    strides = values.row_major(code, sizes)
    if isinstance(type, MemRefType) and type.layout is not None:
        strides = [
            code.op("sdiv", n, values.size_of(type.element)) for n in numbers(abi.ARRAY_STRIDES)
        ]
    return Buffer(type.element, data, 0, sizes, list(strides), rank).pack(type)


def _describe(code: Code, buffer: Buffer, at: Reg) -> None:
    numbers = map(word, [buffer.rank, *buffer.sizes, *buffer.strides, buffer.offset])
    for position, register in enumerate([buffer.data, *numbers]):
        code.store(register, code.offset(at, position))


def call_python(e: Emitter, op: Operation) -> None:
    """Call `i32 callback(ptr %call, i64 handler, ptr words)`, which returns 0 unless it failed.

    The words describe the op's operands. The callback puts an array after them for each result.
    """
    code, count = e.code, sum(description_words(value.type) for value in op.operands)
    at = words = code.stack(8 * (count + len(op.values) + 1))
    for value in op.operands:
        if isinstance(value.type, BufferType):
            buffer = e.buffer(value)
        else:
            buffer = values.spill(code, value.type, e.rows(value))
        _describe(code, buffer, at)
        at = code.offset(at, description_words(value.type))
    callback = code.load(POINTER, code.offset(CALL, CallWord.CALLBACK))
    failed = code.value(INT, f"call i32 {callback.name}({CALL}, {e.slot(op, WORD)}, {words})")
    e.require(code.compare("eq", failed, 0), e.site(op))
    for position, result in enumerate(op.values):
        e.bind(result, _receive(code, result.type, code.offset(at, position)))


@rule(vector.Print, gpu.Printf)
def print_(e: Emitter, op: Operation) -> None:
    call_python(e, op)


def host_text(
    unit: Unit,
    entry: func.Func,
    kernels: Mapping[tuple[str, ...], Kernel],
    target: CpuTarget,
    strict: bool,
    timers: int | None = None,
) -> str:
    module = Module(unit, target, strict, kernels, timers, _offers(unit, entry))
    return module.text([*module.functions(is_host=True), _entry(module, entry)])


def _result_words(function: func.Func) -> list[int]:
    """The first of each result's words in the call."""
    type = function.function_type
    lengths = [1 + description_words(each) for each in type.results]
    return [*accumulate(lengths, initial=CallWord.ARGUMENTS + len(type.inputs))][:-1]


def _offers(unit: Unit, entry: func.Func) -> dict[Operation, int]:
    """The allocations that a call makes just once, and returns whole."""
    body, offers = entry.body, dict[Operation, int]()
    is_called = any(entry in called for called in unit.callees.values())
    if len(body.blocks) == 1 and not is_called and not _sees_alignment(entry):
        for value, position in zip(
            body.entry.terminator.operands, _result_words(entry), strict=True
        ):
            if (op := _whole_allocation(value)) and op.block is body.entry:
                offers.setdefault(op, position)
    return offers


def _whole_allocation(value: AnyValue) -> memref.Alloc | None:
    while isinstance(op := value.owner, memref.Cast | memref.CollapseShape | memref.ExpandShape):
        value = op.operands[0]
    return op if isinstance(op, memref.Alloc) and op.result.type.layout is None else None


def _sees_alignment(entry: func.Func) -> bool:
    """Whether the program could tell that an array is aligned only as its elements are."""
    assert entry.parent
    pointers = entry.parent.find(memref.ExtractAlignedPointerAsIndex)
    return any(not isinstance(user, arith.CmpI) for op in pointers for user in op.values[0].users)


def _entry(module: Module, function: func.Func) -> str:
    e = Emitter(module)
    code, type = e.code, function.function_type
    code.prologue += [
        f"  %table.at = getelementptr i64, {CALL}, i64 {CallWord.TABLE}",
        f"  {TABLE.name} = load ptr, ptr %table.at",
        f"  {COORDINATES.name} = alloca [{PLACE_WORDS} x i64]",
        f"  store [{PLACE_WORDS} x i64] zeroinitializer, {COORDINATES}",
    ]
    code.definitions["declare ptr @terrace_keep(ptr, ptr)"] = None
    code.definitions["declare void @terrace_finish(ptr)"] = None
    arguments = [
        register
        for position, each in enumerate(type.inputs, CallWord.ARGUMENTS)
        for register in _receive(code, each, code.offset(CALL, position))
    ]
    e.guard_stack(function)
    returned = iter(e.call(function, arguments))
    buffers: list[Buffer] = []
    positions = _result_words(function)
    for each, position in zip(type.results, positions, strict=True):
        registers = [next(returned) for _ in values.kinds(each)]
        if isinstance(each, BufferType):
            buffers.append(Buffer.unpack(code, each, registers))
        else:
            memory = allocate(e, function, each, (), offer=position)
            buffers.append(values.spill(code, each, registers, memory))
    for position, buffer in zip(positions, buffers, strict=True):
        at = code.offset(CALL, position)
        with code.when(code.compare("ne", code.load(WORD, at), abi.TAKEN)):
            code.store(code.call(POINTER, "terrace_keep", CALL, buffer.base(code)), at)
        _describe(code, buffer, code.offset(at, 1))

    def finish(status: Reg) -> Reg:
        code.do(f"call void @terrace_finish({CALL})")
        return status

    code.do(f"ret {finish(INT.all(0))}")
    e.finish(finish)
    return code.text(f"define i32 @{ENTRY}({CALL}) nounwind{'' if code.computes else QUICK}")
