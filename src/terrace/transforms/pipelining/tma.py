"""Pipeline a launch's exchanges of whole tiles: choose their stages, and run the loads ahead."""

from collections.abc import Callable, Iterator

from terrace.dialects import gpu, scf
from terrace.errors import Note, Remark
from terrace.ir import Effects, Operation
from terrace.ir.attributes import IntegerAttr
from terrace.transforms.gpu.boxes import BARRIER_ROOM
from terrace.transforms.gpu.marks import PERSISTENT, STAGES
from terrace.transforms.pipelining.exchanges import Exchange, exchanges
from terrace.transforms.pipelining.expand import Expansion, expand
from terrace.transforms.pipelining.loads import Obstacle, feeding
from terrace.transforms.pipelining.plan import USUAL_STAGES, Plan, limit_to_room, one_stage
from terrace.transforms.pipelining.rings import Ring, Setup
from terrace.transforms.pipelining.schedule import Schedule, body_ops
from terrace.transforms.pipelining.trips import trip_count


def pipeline_with_tma(
    launch: gpu.Launch, asked: Callable[[scf.For], int | None], budget: int
) -> Iterator[Remark]:
    """Loops get the stages that are `asked` for, or as many of them as fit in `budget` bytes."""
    found, setup = exchanges(launch), None
    if isinstance(found, Obstacle):
        op, reason = found
        yield one_stage(op, f"the threads copy the tiles themselves: {op.name} {reason}")
        return
    # Expanding a loop copies its body, so it waits until all the rings stand.
    planned: list[tuple[Plan, Ring]] = []
    for each in found:
        setup, plan = setup or Setup(launch), _plan(each, found, asked, budget - BARRIER_ROOM)
        ring = Ring(each, setup, plan.stages if plan else 1)
        if plan and plan.stages > 1:
            planned.append((plan, ring))
            continue
        notes = tuple(plan.limits if plan else ())
        yield one_stage(each.opening, "TMA loads these tiles into one buffer each", notes)
        if plan:
            plan.loop.attributes[STAGES] = IntegerAttr(1)
    for plan, ring in planned:
        yield _run_ahead(plan, ring)


def _plan(
    found: Exchange, everyone: list[Exchange], asked: Callable[[scf.For], int | None], budget: int
) -> Plan | None:
    """None unless the exchange is the only one in its loop."""
    loop = found.loops[-1] if found.loops else None
    if not loop or any(other is not found and loop in other.loops for other in everyone):
        return None
    plan = Plan(loop, asked(loop) or USUAL_STAGES)
    tiles, explain = [copy.tile for copy in found.copies], asked(loop) is not None
    sources = (x.producer for copy in found.copies for x in copy.read.operands)
    needed = feeding(loop, (op for op in sources if op and op.block is loop.body.entry))
    if impure := next((op for op in needed if op.all_effects() not in Effects.PARTIAL), None):
        plan.limit(1, Note(impure.location, f"a tile's place depends on this {impure.name}"), True)
    # In a persistent block, stages beyond a loop's trips go to the tiles that follow.
    persists = any(PERSISTENT in each.attributes for each in found.loops)
    if (trips := trip_count(loop)) is not None and not persists:
        plan.limit(max(trips, 1), Note(loop.location, f"the loop has only {trips} trips"), explain)
    limit_to_room(plan, found.launch, tiles, budget, explain)
    plan.stages = max(plan.stages, 1)
    return plan


def _run_ahead(plan: Plan, ring: Ring) -> Remark:
    loop, last = plan.loop, plan.stages - 1
    plan.move(ring.filling, feeding(loop, [ring.filling]), last, "shared memory, by TMA")
    early = [op for op in body_ops(loop) if op in plan.ahead]
    late = [op for op in body_ops(loop) if op not in plan.ahead]
    # The buffer to fill is the previous trip's. If contractions overlap, this trip releases it.
    order: list[Operation] = late + early if ring.overlaps else early + late
    schedule = Schedule(loop, {op: 0 if op in plan.ahead else last for op in order})
    remark = plan.remark(schedule)
    expand(schedule, Expansion(peel=False)).attributes[STAGES] = IntegerAttr(plan.stages)
    return remark
