"""Cheap host computations are cloned into the launches that use them, to save kernel arguments.

A value sinks if that is legal (computing it again, later and in every thread, gives the same
value and does nothing else) and pays (the launch captures nothing new). Uses outside the launch
keep the original.

    %m = arith.addi %n, %c1                  gpu.launch ... {
    gpu.launch ... { use(%n, %m) }     =>      %c1 = arith.constant 1
                                               %m = arith.addi %n, %c1
                                               use(%n, %m) }
"""

from collections.abc import Callable
from dataclasses import dataclass

from terrace.analysis.provenance import Provenance
from terrace.dialects import affine, arith, func, gpu, memref, tensor
from terrace.errors import Note, Remark
from terrace.ir import AnyValue, Builder, Effects, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import is_dead
from terrace.ir.symbols import symbol_name
from terrace.ir.types import INDEX, BufferType, TensorType

_REPEATABLE = Effects.PARTIAL | Effects.READ


@dataclass(frozen=True)
class Sinking:
    """What was done to one launch."""

    sunk: tuple[Operation, ...]
    """The host ops that were cloned, each after those that it uses."""
    kept: dict[AnyValue, str]
    """The values that the launch still captures, each with the reason."""


def is_cheap(op: Operation) -> bool:
    """Constants that fit in registers, sizes, comparisons, selects and index arithmetic."""
    if any(isinstance(value.type, TensorType) for value in op.values):
        return False
    if isinstance(op, arith.Constant | memref.Dim | tensor.Dim | arith.CmpI | arith.Select):
        return True
    if isinstance(op, arith.IntegerBinary | arith.Cast):
        return any(value.type is INDEX for value in (*op.operands, *op.values))
    return isinstance(op, affine.Mapping) or op.name.startswith("index.")


def sink_into_launch(
    launch: gpu.Launch, worthwhile: Callable[[Operation], bool] = is_cheap
) -> Sinking:
    """Clone into `launch` what it uses of the `worthwhile` ops. The host's ops stay as they are."""
    sinking = _plan(launch, worthwhile)
    entry = launch.body.entry
    clones: dict[AnyValue, AnyValue] = {}
    users = launch.walk()[1:]
    Builder(entry, entry.first, launch.location).copy(sinking.sunk, clones)
    for use in (use for op in users for use in op.slots):
        if use.value in clones:
            use.set(clones[use.value])
    return sinking


@define_pass("gpu-launch-sink-index-computations")
def sink(module: Operation, options: NoOptions, context: Context) -> None:
    """Clone constants and cheap index computations into the launches that use them."""
    counts: dict[Operation | None, int] = {}
    for launch in module.find(gpu.Launch):
        function = launch.enclosing(func.FunctionLike)
        number = counts[function] = counts.get(function, -1) + 1
        place = {"function": function and symbol_name(function), "launch": number}
        sinking = sink_into_launch(launch)
        for value, reason in sinking.kept.items():
            data = {**place, "value": describe(value), "reason": reason}
            message = f"{describe(value)} stays an argument of this launch: {reason}"
            notes = (Note(value.location, "it is defined here"),)
            context.remarks.append(Remark("capture", launch.location, message, notes, data=data))
        for op in reversed(sinking.sunk):
            if is_dead(op):
                op.erase()


def describe(value: AnyValue) -> str:
    """What to call a value in a remark, also if a pass made it and it has no name."""
    if value.name:
        return f"%{value.name}"
    return f"the result of {value.producer.name}" if value.producer else f"argument {value.index}"


def _inputs(op: Operation) -> list[AnyValue]:
    return [*op.operands, *op.captures()] if op.regions else op.operands


def _plan(launch: gpu.Launch, worthwhile: Callable[[Operation], bool]) -> Sinking:
    captured = dict.fromkeys(launch.captures())
    objections: dict[Operation, str | None] = {}  # In the order in which ops are finished.
    open_ops: set[Operation] = set()  # The path from a captured value to the op in hand.

    def is_available(value: AnyValue) -> bool:
        return value in captured or (value.producer is not None and not objections[value.producer])

    pending = [(op, False) for value in reversed(captured) if (op := value.producer)]
    while pending:
        op, inputs_done = pending.pop()
        if inputs_done:
            open_ops.remove(op)
            missing = next((value for value in _inputs(op) if not is_available(value)), None)
            objections[op] = missing and f"the launch would capture {describe(missing)} instead"
        elif op in open_ops:
            raise op.error(
                "depends on its own result, so it cannot be sunk into a launch",
                note=Note(launch.location, "this launch uses it"),
                fix="define each value before its uses",
            )
        elif op not in objections:
            if objection := _objection(op, launch, worthwhile):
                objections[op] = objection
                continue
            open_ops.add(op)
            pending.append((op, True))
            pending += ((v.producer, False) for v in reversed(_inputs(op)) if v.producer)

    # An op that could sink, but only serves one that cannot, stays out.
    needed = {value.producer for value in captured}
    sunk: list[Operation] = []
    for op, objection in reversed(objections.items()):
        if op in needed and not objection:
            sunk.append(op)
            needed.update(value.producer for value in _inputs(op))
    kept = {
        value: reason
        for value in captured
        if (reason := objections[value.producer] if value.producer else _given_by(value))
    }
    return Sinking(tuple(reversed(sunk)), kept)


def _given_by(argument: AnyValue) -> str:
    owner = argument.block.parent if argument.block else None
    if isinstance(owner, func.FunctionLike) and argument.block is owner.body.entry:
        return f"it is an argument of @{owner.sym_name}"
    return "it comes from the host's control flow"


def _objection(
    op: Operation, launch: gpu.Launch, worthwhile: Callable[[Operation], bool]
) -> str | None:
    """Why an op must stay on the host, whatever becomes of its operands."""
    effects = op.all_effects()
    if effects not in _REPEATABLE:
        if effects is Effects.ALLOCATE:
            return "it is allocated by the host"
        return f"'{op.name}' may have effects, which must happen only once"
    if Effects.READ in effects and (writer := _overwriter(op, launch)):
        return f"'{writer.name}' may change the memory that it is read from"
    if worthwhile(op):
        return None
    if any(isinstance(value.type, BufferType | TensorType) for value in op.values):
        return "weights and views are passed in, so that equal kernels stay equal"
    return f"'{op.name}' is not worth repeating in every thread"


def _overwriter(read: Operation, launch: gpu.Launch) -> Operation | None:
    """An op that may change what `read` sees between now and the end of the launch.

    A loop round the launch counts whole: a store after the launch precedes its next trip.
    """
    assert read.block
    last = launch.ancestor_in(read.block)
    if last is None or not read.is_before(last):
        return launch  # Any block may lie on the way.
    if launch.async_token or launch.async_dependencies:
        return launch  # The host goes on meanwhile.
    provenance = Provenance(launch)
    sources = [value for value in _inputs(read) if isinstance(value.type, BufferType)]
    between: Operation | None = read
    while between is not last and (between := between and between.next):
        for op in between.walk():
            if not op.own_effects() & (Effects.WRITE | Effects.FREE):
                continue
            targets = [value for value in op.operands if isinstance(value.type, BufferType)]
            opaque = op.own_effects() == Effects.ANY or not sources or not targets
            if opaque or not all(provenance.independent(s, t) for s in sources for t in targets):
                return op
    return None
