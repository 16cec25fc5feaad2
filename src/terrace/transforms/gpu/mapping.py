"""Turn work on buffers into launches of many threads, for a GPU.

Requires bufferized IR. Afterwards no structured op on buffers and no `scf.forall` remains:

- A user's parallel loop becomes a launch with one thread for each trip.
- A group of generic ops becomes as few launches as is safe. Each is a tiled contraction
  (`products`, or `group_products` on sm_90), rows shared by teams of threads (`teams`), or a
  thread for each point (`points`).
- Any other loop that only moves and computes numbers runs in one thread, beside its data.
- What is left runs on the host. Both kinds of loop leave a remark.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from terrace import target
from terrace.analysis.provenance import Provenance
from terrace.analysis.reach import Reach
from terrace.dialects import func, gpu, linalg, memref, scf, vector
from terrace.dialects.builtin import Module
from terrace.errors import InputError, Remark
from terrace.ir import Block, Builder, Effects, Operation, Region
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.attributes import DenseArrayAttr
from terrace.ir.pipeline import Context, define_pass
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import DYNAMIC, MemRefType
from terrace.transforms import launches
from terrace.transforms.gpu import build, device
from terrace.transforms.gpu.choices import GroupPlan, plan_groups
from terrace.transforms.gpu.group_products import build_group_product
from terrace.transforms.gpu.loops import launch_serial_loops, launch_trips
from terrace.transforms.gpu.marks import WIDEST_ACCESS
from terrace.transforms.gpu.members import (
    EVEN,
    Member,
    are_local,
    axes_agree,
    axis_sizes,
    is_mappable,
    places_of,
)
from terrace.transforms.gpu.points import PointPlan, build_points, plan_points
from terrace.transforms.gpu.products import build_product
from terrace.transforms.gpu.teams import TeamPlan, build_teams, plan_teams
from terrace.transforms.gpu.tiles import ProductPlan, plan_product
from terrace.transforms.indices import add, apply, size_of
from terrace.transforms.loops import lower_to_loops
from terrace.transforms.schedule.groups import AXES, GROUP

Plan = PointPlan | TeamPlan | ProductPlan | GroupPlan
_WIDEST_RUN = 8


@dataclass(frozen=True)
class Options:
    chip: str = ""
    """A GPU such as sm_90. Without one, the compilation's own target, or else sm_80."""


@define_pass("map-to-threads", Options, reassociates=True)
def map_to_threads(module: Module, options: Options, context: Context) -> None:
    """Run parallel loops and structured ops on buffers as launches for a GPU."""
    if options.chip or not context.gpu:
        context = replace(context, gpu=target.gpu_named(options.chip or "sm_80"))
    assert context.gpu
    if context.tuning.kernel in target.KERNELS[1:] and not context.gpu.has_warp_groups:
        message = f"{context.gpu.arch} cannot run kernels of the kind {context.tuning.kernel}"
        raise InputError(message, fix="choose the architecture sm_90, or the kind cp-async")
    symbols = SymbolTable(module)
    _copies_as_generics(module, Reach(symbols), context.entry)
    launches.map_loops(symbols, context, device.obstacle, launch_trips)
    for kernels in module.find(gpu.Module):
        launches.map_loops(SymbolTable(kernels), context, device.obstacle, launch_trips)
    widest = WIDEST_ACCESS if allocations_are_aligned(module) else 1
    for group in _groups(device.host_ops(module, Reach(symbols))):
        for plan in _plans(group, widest, context):
            _launch(plan, widest, context)
    lower_to_loops(module, context=context)
    _drop_unread_buffers(module)
    launch_serial_loops(module, Reach(symbols), context)
    _pass_globals(module)


def _copies_as_generics(module: Module, reach: Reach, entry: str | None) -> None:
    """A copy on the host whose buffers may overlap stays there."""
    provenance, on_host = Provenance(module, entry), set(device.host_ops(module, reach))
    for op in module.find(memref.Copy):
        source, dest = op.source.type, op.target.type
        if not (isinstance(source, MemRefType) and isinstance(dest, MemRefType)):
            continue
        if op not in on_host or provenance.independent(op.source, op.target):
            b, body = Builder.before(op), Block([source.element, dest.element])
            b.inside(body).add(linalg.Yield(body.arguments[:1]))
            maps, iterators = (AffineMap.identity(dest.rank),) * 2, (linalg.PARALLEL,) * dest.rank
            b.add(linalg.Generic([op.source], [op.target], Region(body), [], maps, iterators))
            op.erase()


def allocations_are_aligned(module: Module) -> bool:
    """Whether offset 0 of every buffer is on a 16-byte boundary, as the runtime's own are."""
    outer = (op for op in module.find(func.Func) if op.is_public or op.is_external)
    types = (t for op in outer for t in (*op.function_type.inputs, *op.function_type.results))
    shifted = any(isinstance(type, MemRefType) and type.layout for type in types)
    return not shifted and not module.find(memref.View)


def _groups(ops: Sequence[Operation]) -> list[list[Member]]:
    """The ops that can be mapped, with those together that fusion grouped and nothing parts."""
    groups: list[list[Member]] = []
    for op in ops:
        if isinstance(op, linalg.Structured) and not op.values:
            op = _generalized(op)
        if not isinstance(op, linalg.Generic) or not is_mappable(op):
            continue
        if any(isinstance(each, linalg.Structured) for each in op.ancestors()):
            continue
        member, axes = Member.alone(op), op.attributes.get(AXES)
        if isinstance(axes, DenseArrayAttr):
            distinct_and_parallel = {*axes.values} & {*member.axes}
            if len(distinct_and_parallel) == len(axes.values):
                member = Member(op, axes.values)
        if groups and _follows(member, groups[-1][-1]):
            groups[-1].append(member)
        else:
            groups.append([member])
    return [part for each in groups for part in ([each] if axes_agree(each) else _singly(each))]


def _singly(group: Sequence[Member]) -> list[list[Member]]:
    return [[member] for member in group]


def _generalized(op: linalg.Structured) -> Operation:
    if isinstance(op, linalg.Generic) or len(op.body.entry.arguments) != len(op.operands):
        return op
    maps, iterators = tuple(op.maps), tuple(op.iterators)
    new = Builder.before(op).add(
        linalg.Generic(op.inputs, op.outputs, op.body.take(), [], maps, iterators)
    )
    op.erase()
    return new


def _follows(member: Member, last: Member) -> bool:
    number, between = member.op.attributes.get(GROUP), member.op.previous
    while between and between.all_effects() in Effects.PARTIAL | Effects.ALLOCATE:
        between = between.previous
    alike = number == last.op.attributes.get(GROUP) and len(member.axes) == len(last.axes)
    pairs = zip(member.sizes, last.sizes[: len(last.axes)], strict=False)
    fitting = all(DYNAMIC in pair or pair[0] == pair[1] for pair in pairs)
    return number is not None and alike and fitting and between is last.op


def _plans(group: list[Member], widest: int, context: Context) -> Iterator[Plan]:
    """Each kernel takes as many of the members that are left as it can."""
    while group:
        candidates = (group[:end] for end in range(len(group), 1, -1))
        plan = next(filter(None, (_plan(each, widest, context) for each in candidates)), None)
        plan = plan or _plan([Member.alone(group[0].op)], widest, context)
        assert plan
        yield plan
        group = group[len(plan.members) :]


def _plan(members: Sequence[Member], widest: int, context: Context) -> Plan | None:
    if not are_local(members):
        return None
    most = min(widest, _WIDEST_RUN)
    plan = None
    if all(each.holds_numbers for each in members):
        plan = _plan_product(members, widest, context) or plan_teams(members, most, context.strict)
    return plan or (None if any(each.spreads for each in members) else plan_points(members, most))


def _plan_product(members: Sequence[Member], widest: int, context: Context) -> Plan | None:
    plan = plan_product(members, widest, context)
    if not (plan and plan.tensor_cores and context.gpu and context.gpu.has_warp_groups):
        return plan
    better = plan_groups(plan, context)
    return replace(plan, no_tma=better) if isinstance(better, str) else better


def _launch(plan: Plan, widest: int, context: Context) -> None:
    """Where row lengths are dynamic, the host chooses between two kernels."""
    members, b = plan.members, Builder.before(plan.members[-1].op)
    b.location = max(members, key=lambda each: (each.reduces, len(each.loops))).op.location
    rows = dict.fromkeys(place.value for place in places_of(members) if place.is_open)
    evened = [replace(member, even=True) for member in members]
    if rows and widest > 1 and (even := _plan(evened, widest, context)):
        lengths = dict.fromkeys(size_of(b, v, v.typed(MemRefType).type.rank - 1) for v in rows)
        spare = add(b, *(apply(b, Dim(0) % EVEN, [length]) for length in lengths))
        branches = Block(), Block()
        b.add(scf.If(build.is_zero(b, spare), (), *map(Region, branches)))
        for each, block in zip((even, plan), branches, strict=True):
            _build(each, Builder.before(b.inside(block).add(scf.Yield())), context)
    else:
        _build(plan, b, context)
    for member in members:
        member.op.erase()


def _build(plan: Plan, b: Builder, context: Context) -> None:
    if 0 in axis_sizes(plan.members):
        return
    when = f", if the rows' lengths are multiples of {EVEN}" * plan.members[0].even
    context.remarks.append(Remark("tiling", b.location, f"{plan}{when}"))
    match plan:
        case ProductPlan():
            build_product(b, plan)
        case GroupPlan():
            build_group_product(b, plan)
        case TeamPlan():
            build_teams(b, plan)
        case PointPlan():
            build_points(b, plan)


def _pass_globals(module: Module) -> None:
    """As an argument, a global may change, and its numbers stay out of the kernel's text."""
    for op in module.find(memref.GetGlobal):
        if op.result.type.space is None and (launch := op.enclosing(gpu.Launch)):
            op.move_before(launch)


def _drop_unread_buffers(module: Module) -> None:
    """What passed from member to member in registers need not be stored."""
    for op in module.find(memref.Alloc):
        users = op.result.users
        if all(isinstance(user, memref.Store | vector.TransferWrite) for user in users) and not any(
            user.operands[0] is op.result for user in users
        ):
            for dead in *users, op:
                dead.erase()
