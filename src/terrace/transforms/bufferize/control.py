"""Models of loops, conditionals and branches. Nearly all that they need to say is their flows."""

from collections.abc import Iterator, Sequence

from terrace.dialects import arith, cf, scf, tensor
from terrace.dialects.mixed import Index
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation
from terrace.transforms.bufferize.builder import BufferBuilder
from terrace.transforms.bufferize.model import (
    MODELS,
    READ,
    WRITE,
    Access,
    Flow,
    Model,
    is_tensor,
    passing,
)
from terrace.transforms.bufferize.plan import FunctionPlan


class ControlModel(Model[Operation]):
    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        b.convert(op)


def _has_trips(lower: Index, upper: Index) -> bool:
    start, end = arith.constant_int(lower), arith.constant_int(upper)
    return start is not None and end is not None and 0 <= start < end


@MODELS.register(scf.For, "affine.for")
class ForModel(ControlModel):
    drops_carried = True

    def flows(self, op: Operation) -> list[Flow]:
        body, inits = op.regions[0].entry, op.slots[len(op.slots) - len(op.values) :]
        carried = body.arguments[1:]
        runs = isinstance(op, scf.For) and _has_trips(op.lower, op.upper)
        entering = passing(inits, carried) if runs else passing(inits, carried, op.values)
        return entering + passing(body.terminator.slots, carried, op.values)


@MODELS.register(scf.While)
class WhileModel(ControlModel):
    def flows(self, op: Operation) -> list[Flow]:
        before, after = (region.entry for region in op.regions)
        return [
            *passing(op.slots, before.arguments),
            *passing(before.terminator.slots[1:], after.arguments, op.values),
            *passing(after.terminator.slots, before.arguments),
        ]


@MODELS.register(scf.If, scf.IndexSwitch, scf.ExecuteRegion, "affine.if", "memref.alloca_scope")
class ChoiceModel(ControlModel):
    repeats = False

    def flows(self, op: Operation) -> list[Flow]:
        ends = [block.terminator for region in op.regions for block in region.blocks]
        return [
            flow for end in ends if not end.successors for flow in passing(end.slots, op.values)
        ]


@MODELS.register("vector.mask")
class MaskModel(ChoiceModel):
    sealed = True


def inserts_into(shared: AnyValue) -> list[tensor.ParallelInsertSlice]:
    users = shared.users
    return [op for op in users if isinstance(op, tensor.ParallelInsertSlice) and op.dest is shared]


@MODELS.register(scf.Forall)
class ForallModel(Model[scf.Forall]):
    def accesses(self, op: scf.Forall) -> Iterator[Access]:
        runs = all(_has_trips(lower, upper) for lower, upper, _ in op.bounds)
        shared = op.body.entry.arguments[op.rank :]
        for use, inside, result in zip(
            op.uses(scf.Forall.outputs), shared, op.results, strict=True
        ):
            # The inserts need whatever they leave of `inside`, but only if there are any.
            mode = WRITE if runs and inserts_into(inside) else READ | WRITE
            yield Access(use, mode, result, inside=inside)

    def rewrite(self, op: scf.Forall, b: BufferBuilder) -> None:
        outputs = op.uses(scf.Forall.outputs)
        for use, result in zip(outputs, op.results, strict=True):
            b.bind(result, b.buffer(use))
        b.convert(op, without=outputs)


@MODELS.register(scf.InParallel)
class InParallelModel(ControlModel):
    repeats, sealed = False, True


@MODELS.register(cf.Branch, cf.CondBranch, "cf.switch")
class BranchModel(ControlModel):
    def flows(self, op: Operation) -> list[Flow]:
        targets = [argument for block in op.successors for argument in block.arguments]
        return passing(op.slots[len(op.slots) - len(targets) :], targets)


def check_loops(plan: FunctionPlan) -> None:
    """Refuse, as upstream does by default, a loop that changes a carried tensor's buffer."""
    for op in plan.body.ops:
        if isinstance(op, scf.For) or op.name == "affine.for":
            body = op.regions[0].entry
            _check(plan, body.terminator, 0, body.arguments[1:], "Yield operand")
        elif isinstance(op, scf.While):
            before, after = op.before.entry, op.after.entry
            _check(plan, before.terminator, 1, before.arguments, "Condition arg")
            _check(plan, after.terminator, 0, after.arguments, "Yield operand")


def _check(
    plan: FunctionPlan, end: Operation, skipped: int, arguments: Sequence[AnyValue], what: str
) -> None:
    for index, use in enumerate(end.slots[skipped:]):
        if not is_tensor(use.value):
            continue
        paired = index < len(arguments) and is_tensor(arguments[index])
        if not (paired and plan.in_place(use) and plan.equivalent(use.value, arguments[index])):
            raise UnsupportedError(
                f"{what} #{index} is not equivalent to the corresponding iter bbArg",
                end.location,
                fix="pass allow-return-allocs-from-loops, or update the carried tensor in place",
            )
