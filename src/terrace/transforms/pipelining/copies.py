"""Pipeline a `TileLoop` with asynchronous copies into buffers in rotation. With three stages:

    for i:                             copy(0 -> tile[0]); commit; copy(1 -> tile[1]); commit
      store(load(i), tile)             for i:
      barrier                   =>       wait(all but 1 group); barrier
      use(tile)                          use(tile[i mod 3])
      barrier                            copy(i + 2 -> tile[(i + 2) mod 3]); commit
                                       wait(all); barrier

One barrier does both jobs: every thread's copies for trip `i` have arrived, and every thread has
finished with trip `i - 1`, whose buffer is the one to be filled next. A copy for a trip that does
not exist reads no element. A load that cannot be a copy runs one trip ahead, into registers.
"""

from terrace.dialects import arith, gpu, nvgpu
from terrace.errors import Note, Remark
from terrace.ir import Builder, Effects, Operation
from terrace.transforms.pipelining.expand import Expansion, Mask, expand
from terrace.transforms.pipelining.loads import Hazards, Obstacle, changes_memory, feeding, is_load
from terrace.transforms.pipelining.plan import USUAL_STAGES, Plan, declined, limit_to_room
from terrace.transforms.pipelining.rotation import rotate
from terrace.transforms.pipelining.schedule import Schedule, body_ops
from terrace.transforms.pipelining.stand_ins import has_stand_in, is_wide_view
from terrace.transforms.pipelining.tiles import (
    Load,
    Store,
    TileLoop,
    buffer_of,
    overlapping,
    runs_once,
)
from terrace.transforms.pipelining.transfers import (
    bytes_of,
    can_copy,
    condition_of,
    is_maskable,
    lanes_of,
    mask_copy,
    mask_read,
)
from terrace.transforms.pipelining.trips import trip_count


def pipeline_with_copies(
    found: TileLoop, asked: int | None, budget: int, hazards: Hazards
) -> Remark:
    """Use the stages that were `asked` for, or as many of them as fit in `budget` bytes."""
    loop = found.loop
    plan = Plan(loop, asked or USUAL_STAGES)
    movable: dict[Operation, dict[Operation, None]] = {}
    sources = feeding(loop, found.stores)
    for load in (op for op in body_ops(loop) if op in sources and is_load(op)):
        if isinstance(needed := hazards.ahead([load]), Obstacle):
            plan.stopped[load] = needed
        elif odd := next((x for op in needed for x in op.values if not has_stand_in(x.type)), None):
            reason = f"gives a {odd.type}, for which nothing can stand in after the last trip"
            plan.stopped[load] = Obstacle(odd.producer or load, reason)
        else:
            movable[load] = needed
    if not movable:
        op, reason = next(iter(plan.stopped.values()), (loop, ""))
        reason = f"stops a load, as it {reason}" if reason else "loads nothing into its tiles"
        return declined(loop, Obstacle(op, reason))
    copies = {
        store: load
        for store in found.stores
        if isinstance(load := store.operands[0].producer, Load)
        and load in movable
        and can_copy(found, load, store)
    }
    for store in overlapping(found, copies):  # Copies land in no particular order.
        copies.pop(store, None)
    _limit_stages(plan, found, bool(copies), budget, explain=asked is not None)
    if plan.stages < 2:
        reason = "has no room in shared memory for a second stage"
        return declined(loop, Obstacle(loop, reason), tuple(plan.limits))
    for load, needed in movable.items():
        if load in copies.values():
            plan.move(load, needed, plan.stages - 1, "shared memory")
        else:
            plan.move(load, needed, 1, "registers")
    return _rewrite(found, plan, copies, hazards)


def _limit_stages(
    plan: Plan, found: TileLoop, has_copies: bool, budget: int, explain: bool
) -> None:
    loop = found.loop
    if not has_copies:
        reason = "no load can be an asynchronous copy, so 2 stages do"
        plan.limit(2, Note(loop.location, reason), explain)
    if trips := trip_count(loop):
        plan.limit(trips, Note(loop.location, f"the loop has only {trips} trips"), explain)
    limit_to_room(plan, found.launch, found.tiles, budget, explain)


def _rewrite(found: TileLoop, plan: Plan, copies: dict[Store, Load], hazards: Hazards) -> Remark:
    loop, barrier, last = found.loop, found.barrier, plan.stages - 1
    other_changes = [op for op in loop.walk() if changes_memory(op) and op not in found.stores]
    if not other_changes:  # Then the other barriers order nothing but the tiles.
        for op in body_ops(loop):
            if isinstance(op, gpu.Barrier) and op is not barrier:
                op.erase()
    if _may_follow_a_store(found, plan, hazards):
        Builder.before(loop).add(gpu.Barrier())
    after = Builder.after(loop)
    rotate(found, plan.stages, copies)
    masks: dict[Operation, Mask] = {
        load: mask_read
        for load in plan.loads
        if is_maskable(load)
        and load not in copies.values()
        and not is_wide_view(loop, load.operands[0])
    }
    early: list[Operation] = []
    if copies:
        started = [_start_copy(load, store, plan, early) for store, load in copies.items()]
        group = Builder.before(barrier).add(nvgpu.AsyncCreateGroup([op.token for op in started]))
        Builder.before(barrier).add(nvgpu.AsyncWait(group.token, numGroups=last - 1))
        masks |= dict.fromkeys(started, mask_copy)
        masks[group] = lambda b, op, exists: None  # Even an empty group counts for the waits.
        early.append(group)
    schedule = _schedule(found, plan, early)
    remark = plan.remark(schedule)
    expand(schedule, Expansion(peel=False, masks=masks))
    if copies:  # The last copies, of zeros, must land before the memory is used again.
        after.add(nvgpu.AsyncWait(after.add(nvgpu.AsyncCreateGroup([])).token))
    after.add(gpu.Barrier())
    return remark


def _may_follow_a_store(found: TileLoop, plan: Plan, hazards: Hazards) -> bool:
    """Whether a barrier of the first trip may be what orders some store before the loop's loads.

    That matters to the loads that will come before the first barrier that is left.
    """
    ops, loop = found.launch.walk(), found.loop
    earlier = ops[: ops.index(loop)] if runs_once(found.launch, loop) else ops
    first = (op for op in body_ops(loop) if op in plan.ahead or op.is_before(found.barrier))
    reads = [x for op in first for x in op.walk() if Effects.READ in x.own_effects()]
    changes = [op for op in earlier[1:] if changes_memory(op)]
    return any(hazards.overwrites(change, read) for change in changes for read in reads)


def _start_copy(load: Load, store: Store, plan: Plan, early: list[Operation]) -> nvgpu.AsyncCopy:
    """Put a copy in the place of a load and its store, also in the plan."""
    b, count, present = Builder.before(store), lanes_of(load), None
    b.location = load.location
    if condition := condition_of(load):
        outside = Builder.before(plan.loop)
        whole, none = arith.constant(outside, count), arith.constant(outside, 0)
        present = b.add(arith.Select(condition, whole, none)).result
    target, source = (buffer_of(store), store.indices), (buffer_of(load), load.indices)
    copy = b.add(nvgpu.AsyncCopy(*target, *source, count, present, bypassL1=bytes_of(load) == 16))
    early.append(copy)
    plan.loads[copy] = plan.loads.pop(load)
    del plan.ahead[load]
    store.erase()
    load.erase()
    return copy


def _schedule(found: TileLoop, plan: Plan, early: list[Operation]) -> Schedule:
    loop, last = found.loop, plan.stages - 1
    plan.ahead.update(dict.fromkeys(feeding(loop, early), last))
    ops = body_ops(loop)
    split = ops.index(found.barrier) + 1
    before, after = (
        [op for op in part if op not in plan.ahead] for part in (ops[:split], ops[split:])
    )
    copying, loading = (
        [op for op in ops if op in plan.ahead and (plan.ahead[op] == last) == is_first]
        for is_first in (True, False)
    )
    # What the next trip needs must overlap with this one. Anything further ahead goes last, so
    # that the products start as soon as the barrier opens.
    order = [*before, *loading, *after, *copying] if last > 1 else [*before, *copying, *after]
    return Schedule(loop, {op: last - plan.ahead.get(op, 0) for op in order})
