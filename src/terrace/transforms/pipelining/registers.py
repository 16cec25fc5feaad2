"""Schedule a loop's loads ahead of their uses, with the loaded values carried from trip to trip."""

from terrace.dialects import cf, gpu, scf
from terrace.errors import Error, Note, Remark
from terrace.ir import Effects, Operation
from terrace.transforms.pipelining.expand import Expansion, expand
from terrace.transforms.pipelining.loads import (
    Hazards,
    Obstacle,
    changes_memory,
    contraction_loads,
    is_load,
)
from terrace.transforms.pipelining.plan import Plan, declined
from terrace.transforms.pipelining.schedule import Schedule, body_ops, describe


def candidates(loop: scf.For) -> list[Operation]:
    """The loads that feed contractions, or in a loop with none of those, all loads."""
    return contraction_loads(loop) or [op for op in body_ops(loop) if is_load(op)]


def pipeline_in_registers(loop: scf.For, stages: int, hazards: Hazards) -> Remark:
    if barriers := loop.find(gpu.Barrier):
        reason = "lets other threads change what the next loads read"
        return declined(loop, Obstacle(barriers[0], reason))
    checks = _checks(loop, hazards)
    if isinstance(checks, Obstacle):
        return declined(loop, checks)
    plan = Plan(loop, stages, dict.fromkeys(checks, stages - 1))
    for load in candidates(loop):
        if isinstance(needed := hazards.ahead([load]), Obstacle):
            plan.stopped[load] = needed
        else:
            plan.move(load, needed, stages - 1, "registers")
    if not plan.loads:
        load, (op, reason) = next(iter(plan.stopped.items()))
        note = Note(load.location, f"{describe(load)} would have to run ahead")
        return declined(loop, Obstacle(op, f"stops a load, as it {reason}"), (note,))
    late = [op for op in body_ops(loop) if op not in plan.ahead]
    if not late:
        return declined(loop, Obstacle(loop, "does nothing that its loads could overlap with"))
    early = [op for op in body_ops(loop) if op in plan.ahead]
    schedule = Schedule(loop, dict.fromkeys(early, 0) | dict.fromkeys(late, stages - 1))
    remark = plan.remark(schedule)
    try:
        expand(schedule, Expansion(peel=False))
    except Error as error:
        return declined(
            loop, Obstacle(loop, "cannot be expanded"), (Note(error.location, error.message),)
        )
    return remark


def _checks(loop: scf.For, hazards: Hazards) -> dict[Operation, None] | Obstacle:
    """Any assertion may be what makes a later load valid, so all must run ahead with the loads."""
    faults = [op for op in body_ops(loop) if Effects.FAULT in op.all_effects()]
    if not faults:
        return {}
    reason = "may stop the program before a load that is valid only if it does not"
    for op in loop.walk():
        # Stopping early would also leave out what the trips in between do.
        is_seen = changes_memory(op) or Effects.OUTPUT in op.own_effects()
        if is_seen or (Effects.FAULT in op.own_effects() and not isinstance(op, cf.Assert)):
            return Obstacle(faults[0], reason)
    needed = hazards.ahead(faults)
    return Obstacle(faults[0], reason) if isinstance(needed, Obstacle) else needed
