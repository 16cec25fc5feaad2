"""Each outermost parallel loop on buffers becomes a launch with one thread a block.

Requires bufferized IR; a loop on tensors is left alone. Afterwards no `scf.forall` on buffers
remains: those that run inside a launch, also through calls, are `scf.for`. Block numbers, with x
running fastest, follow the loop's row-major order, so neighbouring tasks touch neighbouring data.

    scf.forall (%i, %j) in (4, %n) { %t = memref.alloc() : memref<8xf32> ... }

    gpu.launch blocks(%j, %i, %z) in (%n, 4, 1) threads(...) in (1, 1, 1)
        workgroup(%t : memref<8xf32>) { ... }
"""

from collections.abc import Callable, Sequence
from functools import partial

from terrace.analysis.provenance import Provenance
from terrace.analysis.reach import Reach
from terrace.dialects import arith, func, gpu, memref, scf
from terrace.dialects.mixed import Index
from terrace.errors import Note, Remark
from terrace.ir import AnyValue, Block, Builder, Effects, Operation, Region, Trait
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import INDEX
from terrace.transforms.indices import (
    Bounds,
    add,
    bounds_of,
    loop_nest,
    multiply,
    trip_count,
    unravel,
)
from terrace.transforms.scratch import promote_allocations
from terrace.transforms.split_copies import split_copy


@define_pass("map-to-launches")
def map_to_launches(module: Operation, options: NoOptions, context: Context) -> None:
    """Run each outermost parallel loop on buffers, and each big copy, as a `gpu.launch`."""
    for table in module.walk():
        if Trait.SYMBOL_TABLE in table.traits and table.regions[0].blocks:
            symbols, provenance = SymbolTable(table), Provenance(table, context.entry)
            map_loops(symbols, context, _obstacle, partial(_start, symbols, provenance))


Obstacle = Callable[[Operation, Reach], Note | None]


def map_loops(
    symbols: SymbolTable, context: Context, obstacle: Obstacle, start: Callable[[Operation], None]
) -> None:
    """Hand `start` the host's copies and outermost parallel loops, and make other loops serial."""
    reach = Reach(symbols)
    functions = [op for op in symbols.block if isinstance(op, func.FunctionLike)]
    if isinstance(symbols.owner, gpu.Module):
        _serialize_all(functions)
        return
    tasks = {each: _choose_tasks(each, reach, obstacle, context) for each in functions}
    serial = _separate_serial_functions(tasks, reach, context.entry)
    for function in functions:
        for task in () if function in serial else tasks[function]:
            if not isinstance(task, gpu.Launch):
                _serialize_all([task])
                start(task)
    _serialize_all([*functions, *serial])


def _start(symbols: SymbolTable, provenance: Provenance, task: Operation) -> None:
    if loop := split_copy(task, provenance) if isinstance(task, memref.Copy) else task:
        promote_allocations(_launch(loop), symbols)


def parallel_bounds(op: Operation) -> Sequence[Bounds] | None:
    """The bounds of a loop whose trips are independent and give no values."""
    return bounds_of(op) if isinstance(op, scf.Forall | scf.Parallel) and not op.values else None


def _choose_tasks(
    function: Operation, reach: Reach, find_obstacle: Obstacle, context: Context
) -> list[Operation]:
    """If the host runs `function`: the loops to launch, the launches, and the host's copies."""
    chosen: list[Operation] = []
    inside: set[Operation] = set()
    for op in function.walk():
        if op in inside:
            continue
        if parallel_bounds(op) is not None:
            if obstacle := find_obstacle(op, reach):
                message = f"this loop runs on one core, because {obstacle.message}"
                data = {"reason": obstacle.message}
                context.remarks.append(
                    Remark("serial", op.location, message, (obstacle,), data=data)
                )
                continue
        elif not isinstance(op, gpu.Launch | memref.Copy):
            continue
        chosen.append(op)
        inside.update(op.walk())
    return chosen


def _obstacle(loop: Operation, reach: Reach) -> Note | None:
    """Why a loop's trips must run on the host, in order."""
    for op in (op for root in (loop, *reach.functions([loop])) for op in root.walk()):
        if isinstance(op, gpu.Launching):
            return Note(op.location, "it starts a launch itself")
        if isinstance(op, func.Func):
            if op.is_external:
                return Note(op.location, f"it calls the external function @{op.sym_name}")
        elif not isinstance(op, func.Call) and Effects.OUTPUT in op.own_effects():
            return Note(op.location, f"the effects of '{op.name}' may be seen out of order")
    return None


def _separate_serial_functions(
    tasks: dict[func.FunctionLike, list[Operation]], reach: Reach, entry: str | None
) -> set[func.FunctionLike]:
    """Find the functions that run inside launches, and so must start none.

    One that the host calls too stays parallel for the host, and launches get a copy of it.
    """
    bodies = {f: [op for op in ops if op.regions] for f, ops in tasks.items()}
    called = reach.functions(op for ops in bodies.values() for op in ops)
    on_host = [f for f in tasks if f not in called or f.sym_name == entry or _is_public(f)]
    for function in on_host:
        launched = {op for body in bodies[function] for op in body.walk()}
        for call in function.find(func.Call):
            callee = reach.symbols.lookup(call.callee)
            if call not in launched and isinstance(callee, func.Func) and callee not in on_host:
                on_host.append(callee)

    serial: list[func.FunctionLike] = [f for f in called if f not in on_host]
    shared = [f for f in called if f in on_host]
    shared = [f for f in shared if any(tasks[g] for g in (f, *reach.functions([f])))]
    twins: dict[str, str] = {}
    for function in shared:
        twin = function.clone()
        twin.sym_name, twin.sym_visibility = f"{function.sym_name}_serial", "private"
        twins[function.sym_name] = reach.symbols.insert(twin, function.next).sym_name
        serial.append(twin)
    for root in (*serial, *(body for function in on_host for body in bodies[function])):
        for call in root.find(func.Call) if twins else ():
            call.callee = twins.get(call.callee, call.callee)
    return set(serial)


def _is_public(function: func.FunctionLike) -> bool:
    return isinstance(function, func.Func) and function.is_public


def _serialize_all(roots: Sequence[Operation]) -> None:
    for op in (op for root in roots for op in root.walk()[1:]):
        if (bounds := parallel_bounds(op)) is not None:
            move_body(op, *loop_nest(Builder.before(op), bounds))


def move_body(loop: Operation, b: Builder, indices: Sequence[AnyValue]) -> None:
    body = loop.regions[0].entry
    for argument, index in zip(body.arguments, indices, strict=True):
        argument.replace_uses(index)
    for op in body:
        if op is not body.last:
            b.add(op.detach())
    loop.erase()


def _launch(loop: Operation) -> gpu.Launch:
    """The last dimension goes to x, the one before it to y, and all others to z."""
    bounds = parallel_bounds(loop) or ()
    b = Builder.before(loop)
    counts = [trip_count(b, each) for each in bounds]
    *outer, y, x = [1, 1, *counts] if len(counts) < 2 else counts
    one = arith.constant(b, 1)
    grid = [arith.as_value(b, size) for size in (x, y, multiply(b, *outer))]
    block = Block([INDEX] * 12)
    launch = b.add(gpu.Launch((), grid[0], grid[1], grid[2], one, one, one, body=Region(block)))

    b = Builder.before(b.inside(block).add(gpu.Terminator()))
    block_x, block_y, block_z = block.arguments[:3]
    trips: list[Index] = [*unravel(b, block_z, outer), block_y, block_x]
    indices = [
        arith.as_value(b, add(b, multiply(b, trip, step), lower))
        for trip, (lower, _, step) in zip(trips[len(trips) - len(bounds) :], bounds, strict=True)
    ]
    move_body(loop, b, indices)
    return launch
