"""Give the loads of a pipelined kernel a warp group of their own.

Requires the rings that `--pipeline-loops` makes for TMA; any other launch is left alone. The block
gains a warp group. One thread of it runs the loops with only the branches marked
`terrace.producer`, and the other groups run them with everything else:

    set up; barrier               set up; barrier
    for:                          if in the new group:  give up registers; for: fill(i + 2)
      use(i); fill(i + 2)    =>   else:                 take them;         for: use(i)

The ring's barriers already say all that the two must know of each other. The producer then runs as
far ahead as the ring allows, also into the next tile while the consumers finish this one.
"""

from collections.abc import Sequence

from terrace.dialects import arith, gpu, nvgpu, nvvm, scf
from terrace.errors import Remark
from terrace.ir import AnyValue, Block, Builder, Effects, Operation, Region
from terrace.ir.affine import Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import rewrite
from terrace.ir.types import I32
from terrace.transforms.canonicalize import CANONICAL
from terrace.transforms.gpu import build
from terrace.transforms.gpu.marks import INVARIANT, PRODUCER, TILE
from terrace.transforms.gpu.warpgroups import CONSUMERS_BARRIER, GROUP
from terrace.transforms.indices import apply
from terrace.transforms.pipelining.loads import Obstacle, contracts
from terrace.transforms.pipelining.schedule import inputs

_REGISTERS, _MOST_REGISTERS, _PRODUCER_REGISTERS = 65536, 255, 40
_MOST_CONSUMERS = 4


@define_pass("specialize-warps")
def specialize_warps(module: Operation, options: NoOptions, context: Context) -> None:
    """Split each kernel that TMA feeds into a producer warp group and its consumers."""
    fills = (op for op in module.find(scf.If) if PRODUCER in op.attributes)
    launches = dict.fromkeys(filter(None, (op.enclosing(gpu.Launch) for op in fills)))
    if not launches or not context.tuning.allows("specialized"):
        return
    for launch in launches:
        if isinstance(found := _specialize(launch), Obstacle):
            message = f"the warps are not specialized: {found.op.name} {found.reason}"
            context.remarks.append(Remark("tiling", found.op.location, message))
        else:
            context.remarks.append(Remark("tiling", launch.location, found))
    rewrite(module, CANONICAL)


def _specialize(launch: gpu.Launch) -> Obstacle | str:
    """Says what was done, or why not."""
    threads, ops = build.threads_of(launch), list(launch.body.entry)[:-1]
    sync = next((op for op in ops if isinstance(op, gpu.Barrier) or _is_cluster_wait(op)), None)
    if not threads or threads % GROUP or threads > _MOST_CONSUMERS * GROUP:
        return Obstacle(launch, f"does not have 1 to {_MOST_CONSUMERS} whole warp groups")
    if not sync or launch.find(nvvm.SetMaxRegister) or not _only_sets_up(ops[: ops.index(sync)]):
        return Obstacle(launch, "does not start by setting up its barriers")
    body = ops[ops.index(sync) + 1 :]
    ending = body[-2:] if body and _is_cluster_wait(body[-1]) else []
    body = body[: len(body) - len(ending)]
    if op := _out_of_reach(launch):
        return Obstacle(op, "decides what is loaded, and only the consumers can run it")
    for op in (inner for each in body for inner in each.walk()):
        gives = _has_effect(op) and any(value.uses for value in op.values)
        if isinstance(op, nvvm.ClusterBarrier) or gives:
            return Obstacle(op, "cannot be left out of the producer")
        if TILE in op.attributes and Effects.READ in op.own_effects():
            return Obstacle(op, "copies a tile, which takes all the threads of the block")
    return _split(launch, threads, sync, body, ending)


def _split(
    launch: gpu.Launch,
    threads: int,
    sync: Operation,
    body: Sequence[Operation],
    ending: Sequence[Operation],
) -> str:
    """After `sync`, each role runs its part of `body`, and then all of `ending`."""
    build.block_size(launch).replace_uses(launch.block_x)
    launch.block_x = arith.constant(Builder.before(launch), threads + GROUP)
    groups, thread, b = threads // GROUP, build.thread_id(launch), Builder.after(sync)
    roles = Block(), Block()
    produces = build.is_zero(b, apply(b, Dim(0) // GROUP - groups, [thread]))
    b.add(scf.If(produces, (), *map(Region, roles)))
    counts = _registers(groups)
    for block, action, count in zip(roles, ("decrease", "increase"), counts, strict=False):
        b.inside(block).add(nvvm.SetMaxRegister(action, count))
    first = b.inside(roles[0])
    warp = apply(first, (Dim(0) - threads) // build.WARP, [thread])
    first = build.branch(first, build.is_zero(first, warp))
    # In a thread that is elected, and not compared, ptxas keeps a copy's operands uniform.
    producer = build.branch(first, first.add(nvvm.Elect()).result)
    producer.copy(body, {})
    _keep_producer(producer.block)
    for op in body:
        roles[1].insert(op.detach())
    for block in roles:
        b.inside(block).copy(ending, {})
        b.inside(block).add(scf.Yield())
    for op in ending:
        op.erase()
    _keep_consumers(roles[1], threads)
    text = f"one more warp group loads the tiles for the {groups} that compute{'s' * (groups == 1)}"
    return text + (", with {} and {} registers a thread".format(*counts) if counts else "")


def _is_cluster_wait(op: Operation) -> bool:
    return op.name == nvvm.ClusterWait.name


def _only_sets_up(ops: Sequence[Operation]) -> bool:
    """Whether more threads could run these to no harm."""
    inner = [each for op in ops for each in op.walk()]
    allowed = "nvgpu.mbarrier.", "nvgpu.tma.prefetch", "nvvm."
    harmless = all(x.own_effects() is Effects.PURE or x.name.startswith(allowed) for x in inner)
    return harmless and any(op.name == nvgpu.MBarrierInit.name for op in inner)


def _registers(groups: int) -> tuple[int, ...]:
    """Of a thread of the producer and of a consumer. None is moved if each may have the most."""
    at_start = _REGISTERS // GROUP // (groups + 1) // 8 * 8
    share = (at_start * (groups + 1) - _PRODUCER_REGISTERS) // groups // 8 * 8
    return () if at_start > _MOST_REGISTERS else (_PRODUCER_REGISTERS, share)


def _out_of_reach(launch: gpu.Launch) -> Operation | None:
    """An op that the fills depend on, and that one thread cannot just run again."""
    fills = [op for op in launch.find(scf.If) if PRODUCER in op.attributes]
    pending = [value for op in fills for value in op.captures()]
    for outer in (x for op in fills for x in op.ancestors() if x.enclosing(gpu.Launch)):
        if not isinstance(outer, scf.For | scf.If):
            return outer
        pending += outer.operands[:3]
    seen = set[AnyValue]()
    while pending:
        value = pending.pop()
        owner = value.producer or (value.block and value.block.parent)
        if value in seen or not owner or owner is launch or not launch.defines(value):
            continue
        seen.add(value)
        if isinstance(owner, scf.For):
            pending += owner.operands[:3]
            if (position := value.index - (value.producer is None)) >= 0:
                pending += owner.inits[position], owner.body.entry.terminator.operands[position]
        elif not isinstance(owner, nvgpu.Creation):
            allowed = Effects.PARTIAL | (
                Effects.READ if INVARIANT in owner.attributes else Effects.PURE
            )
            if owner.all_effects() not in allowed or contracts(owner):
                return owner
            pending += inputs(owner)
    return None


def _keep_producer(block: Block) -> None:
    """Without their effects, the consumers' ops are dead."""
    ops = [inner for each in block for inner in each.walk()]
    fills = [op for op in ops if PRODUCER in op.attributes]
    kept = {op for fill in fills for op in fill.walk()}
    for op in reversed(ops):
        if op not in kept and _has_effect(op):
            op.erase()
    for fill in fills:
        for op in list(fill.regions[0].entry)[:-1]:
            op.move_before(fill)
        fill.erase()


def _has_effect(op: Operation) -> bool:
    return bool(op.own_effects() & (Effects.WRITE | Effects.OUTPUT | Effects.FAULT))


def _keep_consumers(block: Block, threads: int) -> None:
    for op in [inner for each in block for inner in each.walk()]:
        if PRODUCER in op.attributes:
            op.erase()
        elif isinstance(op, gpu.Barrier):
            b = Builder.before(op)
            number, count = (arith.constant(b, n, I32) for n in (CONSUMERS_BARRIER, threads))
            b.add(nvvm.Barrier(number, count, ()))
            op.erase()
