"""Kernels as tasks of the thread pool, and their launches.

A task is a block. It runs its threads one after another, each to its end. The host hands it
words: the call, the kernel module's table, the sizes of the grid, a block, a cluster and dynamic
shared memory, then the registers of the arguments, each of which starts on a word.
"""

import hashlib
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager

from terrace.backends.cpu import runtime
from terrace.backends.cpu.emit import numbers
from terrace.backends.cpu.emit.allocation import footprint, placed
from terrace.backends.cpu.emit.code import INT, POINTER, WORD, Index, Kind, Reg, word
from terrace.backends.cpu.emit.emitter import (
    CALL,
    COORDINATES,
    DYNAMIC_SHARED,
    PLACE,
    PLACE_WORDS,
    TABLE,
    CallWord,
    Emitter,
    Module,
    rule,
)
from terrace.backends.cpu.emit.unit import Unit
from terrace.backends.cpu.emit.values import all_kinds
from terrace.backends.emitting.rules import refusing_at
from terrace.dialects import gpu
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.types import FunctionType, MemRefType
from terrace.system import ALIGNMENT
from terrace.target import CpuTarget
from terrace.transforms.schedule.tasks import STREAM

_UNNAMED = "terrace.task."
_HEADER = POINTER, POINTER, *[WORD] * 10
"""The words before a task's arguments."""


def kernel_text(op: gpu.Module, target: CpuTarget, strict: bool) -> tuple[str, str]:
    """An LLVM module, and a name made from its content. See `task_symbol`."""
    module = Module(Unit.of_kernels(op), target, strict)
    kernels = op.find(gpu.Func)
    functions = module.functions(is_host=False)
    text = module.text([*functions, *(_task(module, each) for each in kernels)])
    name = "kernel_" + hashlib.sha256(text.encode()).hexdigest()[:24]
    return text.replace(f"@{_UNNAMED}", f"@{name}_"), name


def task_symbol(name: str, unit: Unit, kernel: gpu.Func) -> str:
    return f"{name}_{unit.functions[kernel]}"


def scratch(kernel: gpu.Func) -> tuple[list[tuple[MemRefType, int]], int]:
    """Each workgroup and private buffer with its place in a worker's scratch, and their bytes."""
    buffers, total = list[tuple[MemRefType, int]](), 0
    for value in kernel.body.entry.arguments[len(kernel.function_type.inputs) :]:
        type = value.typed(MemRefType).type
        buffers.append((type, total))
        with refusing_at(kernel):
            total += -(-footprint(type) // ALIGNMENT) * ALIGNMENT
    return buffers, total


def _offsets(kinds: Sequence[Kind]) -> list[int]:
    """The word at which each register starts, and then the number of words."""
    offsets = [0]
    for kind in kinds:
        offsets.append(offsets[-1] + kind.lanes)
    return offsets


def _task(module: Module, kernel: gpu.Func) -> str:
    if any(isinstance(type, FunctionType) for type in kernel.function_type.inputs):
        # The host's functions would look for the host's table and fault sites, and get ours.
        raise UnsupportedError(
            "a kernel cannot take a function as a value",
            kernel.location,
            "call the function by name, or choose it inside the launch",
        )
    e = Emitter(module)
    code, packed = e.code, Reg(POINTER, "%arguments")
    code.prologue += [
        f"  {CALL.name} = load ptr, {packed}",
        f"  %table.at = getelementptr i64, {packed}, i64 1",
        f"  {TABLE.name} = load ptr, ptr %table.at",
        f"  {COORDINATES.name} = alloca [{PLACE_WORDS} x i64]",
    ]
    kinds = [*_HEADER, *all_kinds(kernel.function_type.inputs)]
    words = [
        code.load(k, code.offset(packed, at)) for k, at in zip(kinds, _offsets(kinds), strict=False)
    ]
    grid, block, cluster, (shared, *arguments) = words[2:5], words[5:8], words[8:11], words[11:]
    buffers, fixed = scratch(kernel)
    for type, offset in buffers:
        base = code.offset(Reg(POINTER, "%scratch"), offset, 1)
        arguments += placed(code, type, base, type.shape).pack(type)
    threads: list[Index] = [*(kernel.known_block_size or block)]
    e.guard_stack(kernel)

    with code.loop(Reg(WORD, "%begin"), Reg(WORD, "%end"), word(1), [], rolled=True) as task:
        x, plane = code.op("urem", task, grid[0]), code.op("udiv", task, grid[0])
        ids = x, code.op("urem", plane, grid[1]), code.op("udiv", plane, grid[1])
        with ExitStack() as nest:
            thread = [nest.enter_context(code.count(size)) for size in reversed(threads)][::-1]
            dynamic = shared, code.offset(Reg(POINTER, "%scratch"), fixed, 1)
            for position, number in enumerate([*grid, *threads, *cluster, *ids, *thread, *dynamic]):
                code.store(word(number), code.offset(COORDINATES, position))
            e.call(kernel, arguments)
    if any(STREAM in op.attributes for op in kernel.walk()):
        code.do("fence seq_cst")  # Stores past the caches are ordered by nothing weaker.
    code.do("ret i32 0")
    e.finish(str)
    parameters = f"{packed}, i64 %begin, i64 %end, ptr align {ALIGNMENT} %scratch"
    return code.text(
        f"define i32 @{_UNNAMED}{module.unit.functions[kernel]}({parameters}) nounwind"
    )


@rule(gpu.GridDim, gpu.BlockDim, gpu.ClusterDimBlocks, gpu.BlockId, gpu.ThreadId)
def coordinate(e: Emitter, op: gpu.Coordinate) -> None:
    e.bind(op.result, _place(e, op.name.removeprefix("gpu."), op.dimension))


@rule(gpu.GlobalId)
def global_id(e: Emitter, op: gpu.Coordinate) -> None:
    block, size, thread = (
        _place(e, n, op.dimension) for n in ("block_id", "block_dim", "thread_id")
    )
    e.bind(op.result, word(e.code.add(e.code.mul(block, size), thread)))


@rule(gpu.ClusterId, gpu.ClusterDim, gpu.ClusterBlockId)
def cluster_coordinate(e: Emitter, op: gpu.Coordinate) -> None:
    blocks = _place(e, "grid_dim" if op.name == gpu.ClusterDim.name else "block_id", op.dimension)
    division = "remui" if op.name == gpu.ClusterBlockId.name else "divui"
    size = _place(e, "cluster_dim_blocks", op.dimension)
    e.bind(op.result, numbers.divide(e.code, division, blocks, size))


@rule(gpu.DynamicSharedMemory)
def dynamic_shared_memory(e: Emitter, op: gpu.DynamicSharedMemory) -> None:
    size = e.code.load(WORD, e.code.offset(COORDINATES, DYNAMIC_SHARED))
    e.bind(op.result, [e.code.load(POINTER, e.code.offset(COORDINATES, DYNAMIC_SHARED + 1)), size])


@rule(gpu.Wait, gpu.HostRegister, gpu.HostUnregister, gpu.SetDefaultDevice)
def nothing(e: Emitter, op: Operation) -> None:
    """There is one memory, and each op has finished before the next begins."""


def _place(e: Emitter, name: str, dimension: str) -> Reg:
    at = e.code.offset(COORDINATES, 3 * PLACE.index(name) + "xyz".index(dimension))
    number = e.code.load(WORD, at)
    return e.code.op("and", number, 2**48 - 1)  # Tells LLVM that it is not negative.


@rule(gpu.Barrier)
def barrier(e: Emitter, op: gpu.Barrier) -> None:
    """A block of one thread waits for nobody."""
    kernel = op.enclosing(gpu.Func)
    if not kernel or kernel.known_block_size != (1, 1, 1):
        raise op.error(
            "makes several threads wait for each other, which the CPU cannot do here",
            fix="put the barrier in the body of a gpu.launch, where all its threads reach it",
            kind=UnsupportedError,
        )


@contextmanager
def _timed(e: Emitter, op: gpu.LaunchFunc) -> Generator[None]:
    if e.module.timers is None:
        yield
        return
    code = e.code
    code.definitions[f"declare i64 @{runtime.CLOCK}()"] = None
    start = code.call(WORD, runtime.CLOCK)
    yield
    elapsed = code.op("sub", code.call(WORD, runtime.CLOCK), start)
    timers = code.load(POINTER, code.offset(TABLE, e.module.timers))
    for position, amount in enumerate([elapsed, word(1)], 2 * e.module.unit.launches.index(op)):
        at = code.offset(timers, position)
        code.store(code.op("add", code.load(WORD, at), amount), at)


@rule(gpu.LaunchFunc)
def launch(e: Emitter, op: gpu.LaunchFunc) -> None:
    code, kernel = e.code, e.module.kernels[op.kernel]
    sizes = e.indices([op.grid_x, op.grid_y, op.grid_z, op.block_x, op.block_y, op.block_z])
    sizes += e.indices(size or 1 for size in (op.cluster_x, op.cluster_y, op.cluster_z))
    sizes.append(e.index(op.dynamic_shared_memory_size or 0))
    for size in sizes:
        if not isinstance(size, int) or size < 0:
            e.require(code.compare("sge", word(size), 0), e.site(op))
    table = code.offset(TABLE, kernel.slots_before)
    registers = [CALL, table, *map(word, sizes), *e.flat(op.kernel_operands)]
    offsets = _offsets([register.kind for register in registers])
    packed = code.stack(8 * offsets[-1])
    for register, offset in zip(registers, offsets, strict=False):
        code.store(register, code.offset(packed, offset))
    tasks = code.product(sizes[:3])
    code.definitions[runtime.LAUNCH_DECLARATION] = None
    code.definitions[f"declare i32 @{kernel.symbol}(ptr, i64, i64, ptr)"] = None
    threads = code.load(INT, code.offset(CALL, CallWord.THREADS))
    task, room = f"ptr @{kernel.symbol}", word(code.add(kernel.scratch_bytes, sizes[-1]))
    with _timed(e, op):
        status = code.call(INT, runtime.LAUNCH, task, packed, word(tasks), room, threads)
    inside = code.op("add", status, kernel.sites_before)
    site = code.select(code.compare("eq", status, runtime.OUT_OF_MEMORY), e.site(op), inside)
    e.require(code.compare("eq", status, 0), site)
