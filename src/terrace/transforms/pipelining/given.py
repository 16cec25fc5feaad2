"""`--test-scf-pipelining`: expand loops whose schedule is written on their ops, as upstream's."""

from dataclasses import dataclass

from terrace import limits
from terrace.dialects import scf
from terrace.ir import Operation
from terrace.ir.attributes import IntegerAttr, StringAttr
from terrace.ir.pipeline import Context, define_pass
from terrace.ir.types import I32
from terrace.transforms.pipelining.expand import Expansion, expand
from terrace.transforms.pipelining.loads import Obstacle
from terrace.transforms.pipelining.plan import declined
from terrace.transforms.pipelining.schedule import Schedule, body_ops, check

_LOOP = "__test_pipelining_loop__"
_STAGE = "__test_pipelining_stage__"
_ORDER = "__test_pipelining_op_order__"


@dataclass(frozen=True)
class Options:
    annotate: bool = False
    """Mark each copy of an op with its part of the expansion."""
    no_epilogue_peeling: bool = False


@define_pass("test-scf-pipelining", Options)
def expand_given_schedules(module: Operation, options: Options, context: Context) -> None:
    """Pipeline the loops that carry a schedule in attributes."""

    def observe(op: Operation, part: str, number: int) -> None:
        if options.annotate:
            op.attributes["__test_pipelining_part"] = StringAttr(part)
            op.attributes["__test_pipelining_iteration"] = IntegerAttr(number, I32)

    expansion = Expansion(not options.no_epilogue_peeling, observe=observe)
    # An inner loop is one op of the schedule round it, so it waits until it has been copied.
    while marked := [loop for loop in module.find(scf.For) if _LOOP in loop.attributes]:
        for loop in [x for x in marked if not any(_LOOP in a.attributes for a in x.ancestors())]:
            added, schedule = _added_ops(loop), _take_schedule(loop)
            if added <= limits.PIPELINED_OPS:
                expand(schedule, expansion)
            else:
                check(schedule)
                reason = f"would grow by more than {limits.PIPELINED_OPS} ops, with the loops in it"
                context.remarks.append(declined(loop, Obstacle(loop, reason)))


def _added_ops(nest: scf.For) -> int:
    """Each stage costs a copy of the body, so the stages of loops inside each other multiply."""
    copies: dict[Operation | None, int] = {nest.parent: 1}
    for op in nest.walk():
        is_marked = isinstance(op, scf.For) and _LOOP in op.attributes
        stages = [_stage(x) or 0 for x in op.regions[0].entry] if is_marked else [0]
        copies[op] = copies[op.parent] * (max(stages) + 1)
    return sum(copies[op.parent] - 1 for op in nest.walk())


def _stage(op: Operation) -> int | None:
    """MLIR 22 reads it as 32 bits."""
    found = op.attributes.get(_STAGE)
    return found.value % 2**32 if isinstance(found, IntegerAttr) else None


def _take_schedule(loop: scf.For) -> Schedule:
    del loop.attributes[_LOOP]
    places: dict[int, tuple[Operation, int]] = {}
    for op in body_ops(loop):
        stage, order = _stage(op), op.attributes.pop(_ORDER, None)
        op.attributes.pop(_STAGE, None)
        if stage is not None and isinstance(order, IntegerAttr):
            if order.value in places:
                raise op.error(f"has the order {order.value} of another op", fix="renumber them")
            places[order.value] = op, stage
    return Schedule(loop, dict(places[order] for order in sorted(places)))
