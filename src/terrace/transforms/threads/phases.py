"""A kernel with barriers becomes one with a single thread, which runs the others in loops.

Requires outlined kernels. Kernels without barriers are left alone: their threads can simply run
one after another. A phase is the code that a thread may run from the start, or from one barrier,
until it meets a barrier or returns. Each phase gets a loop over the threads:

    A; gpu.barrier; B          phase = 0
                               while phase != DONE:
                                 switch phase:
                                   0: for each thread: A; state[thread] = 1
                                   1: for each thread: B; state[thread] = DONE
                                 phase = the state of the threads that are not done

So no analysis has to prove that a loop or a branch round a barrier is uniform. Threads that have
returned are not waited for, and threads that wait at different barriers fail an assertion.
"""

from collections.abc import Sequence

from terrace.analysis.reach import Reach
from terrace.dialects import arith, cf, func, gpu, memref, scf
from terrace.dialects.mixed import Index
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import erase_dead
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import INDEX
from terrace.transforms.indices import add, loop_nest, maximum, multiply
from terrace.transforms.lower_affine import lower_affine
from terrace.transforms.threads.carry import Storage, carry_values
from terrace.transforms.threads.choices import number_buffers
from terrace.transforms.threads.flatten import expose_barriers, inline_calls

_DONE = -1
_REWRITTEN = "gpu.barrier", "gpu.thread_id", "gpu.block_dim", "gpu.global_id"
_SAME_FOR_ALL_THREADS = "gpu.func", "gpu.return", "gpu.printf", "gpu.dynamic_shared_memory"


@define_pass("gpu-threads-to-loops")
def threads_to_loops(module: Operation, options: NoOptions, context: Context) -> None:
    """Give each kernel with barriers one thread a block, with loops from barrier to barrier."""
    tables: dict[Operation, SymbolTable] = {}
    launches: dict[gpu.Func, list[gpu.LaunchFunc]] = {}
    for launch in module.find(gpu.LaunchFunc):
        owner = (launch.enclosing(func.FunctionLike) or launch).parent
        assert owner
        if owner not in tables:
            tables[owner] = SymbolTable(owner)
        if isinstance(kernel := tables[owner].lookup(*launch.kernel), gpu.Func):
            launches.setdefault(kernel, []).append(launch)
    for kernel, found in launches.items():
        reach = Reach(SymbolTable.around(kernel))
        called = reach.functions([kernel])
        # A lone thread passes its own barriers, but a function does not know the block's size.
        code = called if kernel.known_block_size == (1, 1, 1) else [kernel, *called]
        if any(function.find(gpu.Barrier) for function in code):
            _refuse_collectives([kernel, *called])
            inline_calls(kernel, reach, lambda op: op.name in _REWRITTEN)
            lower_affine(kernel)  # Inside loops over threads, no index is an affine symbol.
            _rewrite(kernel, _take_block_size(kernel, found), reach.symbols)
            _erase_unused(called, reach.symbols)


def _block_size(launch: gpu.LaunchFunc) -> tuple[AnyValue, ...]:
    return launch.block_x, launch.block_y, launch.block_z


def _refuse_collectives(code: Sequence[Operation]) -> None:
    for op in (op for root in code for op in root.walk()):
        known = isinstance(op, gpu.Coordinate) or op.name in _REWRITTEN + _SAME_FOR_ALL_THREADS
        if op.name.startswith(("gpu.", "nvgpu.")) and not known:
            raise op.error(
                "cannot run on a CPU in a kernel with barriers",
                fix="let threads exchange values through workgroup memory and gpu.barrier",
                kind=UnsupportedError,
            )


def _erase_unused(functions: Sequence[func.Func], symbols: SymbolTable) -> None:
    used = Reach(symbols).functions(op for op in symbols.block if op not in functions)
    for function in functions:
        if function not in used:
            symbols.erase(function)


def _take_block_size(kernel: gpu.Func, launches: Sequence[gpu.LaunchFunc]) -> list[Index]:
    """Launch one thread a block. Give the old size: constants, or new arguments of the kernel."""
    sizes: list[Index] = []
    for axis in range(3):
        given = [_block_size(launch)[axis] for launch in launches]
        known = {arith.constant_int(size) for size in given}
        if len(known) == 1 and (size := known.pop()) is not None:
            sizes.append(max(size, 0))
            continue
        sizes.append(kernel.add_parameter(INDEX))
        for launch, value in zip(launches, given, strict=True):
            b = Builder.before(launch)
            value = arith.as_value(b, maximum(b, arith.as_index(b, value), 0))
            launch.kernel_operands = [*launch.kernel_operands, value]
    for launch in launches:
        one = arith.constant(Builder.before(launch), 1, launch.block_x.type)
        launch.block_x = launch.block_y = launch.block_z = one
    kernel.known_block_size = 1, 1, 1
    return sizes


def _rewrite(kernel: gpu.Func, sizes: Sequence[Index], symbols: SymbolTable) -> None:
    resumed = expose_barriers(kernel)
    # The old body is a template for the phases. The entry block keeps its arguments only.
    entry, start = kernel.body.entry, Block()
    for op in entry:
        start.insert(op.detach())
    template = Region(start, *kernel.body.blocks[1:])
    del kernel.body.blocks[1:]
    [thread] = Block([INDEX]).arguments  # Stands for the number of a thread in the template.

    b = Builder(entry, None, kernel.location)
    storage = Storage(kernel, b, multiply(b, *sizes))
    first_private = len(kernel.function_type.inputs) + kernel.workgroup_attributions
    for buffer in entry.arguments[first_private:]:
        buffer.replace_uses(
            storage.private(Builder(start, start.first, b.location), buffer, thread)
        )
        entry.erase_argument(buffer.index)
    kernel.properties.pop("private_attrib_attrs", None)
    number_buffers(template.blocks)
    carry_values(template.blocks, resumed, thread, storage, symbols)

    states = storage.array(INDEX)
    inner, [each] = loop_nest(b, [(0, storage.threads, 1)])
    inner.add(memref.Store(arith.constant(inner, 0), states, [each]))

    test, turn = Block([INDEX]), Block([INDEX])
    b.add(scf.While([arith.constant(b, 0)], [INDEX], Region(test), Region(turn)))
    inner = b.inside(test)
    unfinished = inner.add(arith.CmpI("ne", test.arguments[0], arith.constant(inner, _DONE)))
    inner.add(scf.Condition(unfinished.result, test.arguments))

    phases = {block: number for number, block in enumerate((start, *resumed))}
    cases = [Block() for _ in phases]
    for first, case in zip(phases, cases, strict=True):
        _add_phase(b.inside(case), first, phases, thread, states, sizes)
        b.inside(case).add(scf.Yield())
    inner = b.inside(turn)
    numbers, regions = tuple(range(1, len(cases))), [Region(case) for case in cases]
    inner.add(scf.IndexSwitch(turn.arguments[0], numbers, (), regions[0], regions[1:]))
    inner.add(scf.Yield([_next_phase(inner, states, storage.threads)]))

    for buffer in storage.allocated:
        b.add(memref.Dealloc(buffer))
    b.add(gpu.Return())
    for op in (op for block in template.blocks for op in block):
        op.erase()
    erase_dead(kernel)


def _add_phase(
    b: Builder,
    first: Block,
    phases: dict[Block, int],
    thread: AnyValue,
    states: AnyValue,
    sizes: Sequence[Index],
) -> None:
    """Add a loop that runs each waiting thread from `first` on, and records where it stops."""
    b, indices = loop_nest(b, [(0, size, 1) for size in reversed(sizes)])
    number: Index = indices[0]
    for index, size in zip(indices[1:], (sizes[1], sizes[0]), strict=True):
        number = add(b, multiply(b, number, size), index)
    number = arith.as_value(b, number)
    state = b.add(memref.Load(states, [number])).result
    waiting = b.add(arith.CmpI("ne", state, arith.constant(b, _DONE))).result
    b.add(scf.If(waiting, (), Region(then := Block()), Region()))
    b = b.inside(then)
    code = b.add(scf.ExecuteRegion([INDEX], _copy_phase(first, phases, {thread: number})))
    b.add(memref.Store(code.results[0], states, [number]))
    b.add(scf.Yield())

    for op in code.find(gpu.Coordinate):
        if op.name not in _REWRITTEN:
            continue
        b, axis = Builder.before(op), "xyz".index(op.dimension)
        value: Index = sizes[axis] if op.name == "gpu.block_dim" else indices[2 - axis]
        if op.name == "gpu.global_id":
            block = b.add(gpu.BlockId(op.dimension)).result
            value = add(b, multiply(b, block, sizes[axis]), value)
        op.replace([arith.as_value(b, value)])


def _copy_phase(
    first: Block, phases: dict[Block, int], mapping: dict[AnyValue, AnyValue]
) -> Region:
    """Copy the blocks from `first` up to the barriers. The copy yields the next phase."""
    blocks = [first]  # In this order, each block follows those that dominate it.
    for block in blocks:
        for successor in block.terminator.successors:
            if successor not in phases and successor not in blocks:
                blocks.append(successor)
    copies = {block: Block(argument.type for argument in block.arguments) for block in blocks}
    for block, copy in copies.items():
        mapping.update(zip(block.arguments, copy.arguments, strict=True))
        end = block.terminator
        b = Builder(copy, None, end.location)
        b.copy((op for op in block if op is not end), mapping)
        if not end.successors or end.successors[0] in phases:
            following = phases[end.successors[0]] if end.successors else _DONE
            b.add(scf.Yield([arith.constant(b, following)]))
        else:
            b.add(end.clone(mapping)).successors = [copies[target] for target in end.successors]
    return Region(*copies.values())


def _next_phase(b: Builder, states: AnyValue, threads: Index) -> AnyValue:
    """The phase that all unfinished threads wait for, or `_DONE`."""

    def visit(b: Builder, thread: AnyValue, seen: Sequence[AnyValue]) -> list[AnyValue]:
        # `_DONE` is below every phase as a signed number, and above all as an unsigned one.
        state = b.add(memref.Load(states, [thread])).result
        return [
            b.add(arith.MinUI(seen[0], state)).result,
            b.add(arith.MaxSI(seen[1], state)).result,
        ]

    done = arith.constant(b, _DONE)
    lowest, highest = scf.loop(b, 0, threads, 1, [done, done], visit)
    agreed = b.add(arith.CmpI("eq", lowest, highest)).result
    b.add(cf.Assert(agreed, "the threads of a block wait at different barriers"))
    return highest
