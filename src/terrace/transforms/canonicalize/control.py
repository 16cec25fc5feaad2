"""Assertions, branches and loops whose course is known, and results that nobody needs."""

from collections.abc import Sequence

from terrace.dialects import arith, cf, scf
from terrace.dialects.mixed import dynamic_part, static_part
from terrace.ir import AnyValue, Block, Builder, Effects, Operation
from terrace.ir.rewrite import Outcome
from terrace.transforms.canonicalize.rules import CANONICAL
from terrace.transforms.indices import folded


def _dissolve(op: Operation, block: Block, arguments: Sequence[AnyValue]) -> list[AnyValue]:
    """Move the ops of one of `op`'s blocks in front of it, and return what the block yields."""
    for argument, value in zip(block.arguments, arguments, strict=True):
        argument.replace_uses(value)
    for inner in block:
        if inner is not block.last:
            inner.move_before(op)
    return block.terminator.operands


def _keep_yielded(block: Block, positions: Sequence[int]) -> None:
    operands = block.terminator.operands
    block.terminator.set_operands([operands[i] for i in positions], [len(positions)])


def _hand_over(old: Operation, new: Operation, positions: Sequence[int]) -> Outcome:
    """Replace an op by one that has only some of its results. The others have no users."""
    new.attributes = old.attributes
    for position, value in zip(positions, new.values, strict=True):
        old.values[position].replace_uses(value)
    old.erase()
    return True


@CANONICAL.rule(cf.Assert)
def drop_true_assertion(op: cf.Assert, b: Builder) -> Sequence[AnyValue] | None:
    return () if arith.constant_int(op.condition) else None


@CANONICAL.rule(scf.If)
def take_known_branch(op: scf.If, b: Builder) -> Sequence[AnyValue] | None:
    if (condition := arith.constant_int(op.condition)) is None:
        return None
    region = op.then_region if condition else op.else_region
    return _dissolve(op, region.entry, ()) if region.blocks else ()


@CANONICAL.rule(scf.IndexSwitch)
def take_known_case(op: scf.IndexSwitch, b: Builder) -> Sequence[AnyValue] | None:
    if (case := arith.constant_int(op.argument)) is None:
        return None
    region = dict(zip(op.cases, op.case_regions, strict=True)).get(case, op.default_region)
    return _dissolve(op, region.entry, ())


@CANONICAL.rule(scf.ExecuteRegion)
def dissolve_single_block(op: scf.ExecuteRegion, b: Builder) -> Sequence[AnyValue] | None:
    if len(op.region.blocks) != 1 or op.no_inline:
        return None
    block = op.region.entry
    return _dissolve(op, block, ()) if isinstance(block.last, scf.Yield) else None


@CANONICAL.rule(scf.If)
def drop_needless_branch_results(op: scf.If, b: Builder) -> Outcome:
    """A result goes if nobody uses it, or if both branches yield the same value."""
    if not op.results:
        return None
    blocks = [region.entry for region in op.regions]
    first, second = (block.terminator.operands for block in blocks)
    kept = [i for i, result in enumerate(op.results) if result.uses and first[i] is not second[i]]
    if len(kept) == len(op.results):
        return None
    for result, x, y in zip(op.results, first, second, strict=True):
        if x is y:
            result.replace_uses(x)
    for block in blocks:
        _keep_yielded(block, kept)
    types = [op.results[i].type for i in kept]
    new = scf.If(op.condition, types, op.then_region.take(), op.else_region.take())
    return _hand_over(op, b.add(new), kept)


@CANONICAL.rule(scf.For)
def dissolve_short_loop(op: scf.For, b: Builder) -> Sequence[AnyValue] | None:
    """A loop of no trip gives its first values, and a loop of one trip is its body."""
    lower, upper, step = map(arith.constant_int, (op.lower, op.upper, op.step))
    if step is None or step <= 0:
        return None
    if op.lower is op.upper:
        return op.inits
    if lower is None or upper is None or upper - lower > step:
        return None
    if op.unsignedCmp and min(lower, upper) < 0:
        return None
    return op.inits if upper <= lower else _dissolve(op, op.body.entry, [op.lower, *op.inits])


def _is_unseen(op: Operation) -> bool:
    return op.all_effects() in Effects.PARTIAL | Effects.READ | Effects.ALLOCATE


def _liveness(op: scf.For) -> tuple[list[int], list[Operation]]:
    """The carried values that a used result or an effect depends on, and the ops that none does."""
    body = op.body.entry
    yielded = body.terminator.operands
    needed = {i for i, result in enumerate(op.results) if result.uses}
    if len(needed) == len(yielded):
        return sorted(needed), []
    ops = [inner for inner in body if inner is not body.last]
    live = {inner for inner in ops if not _is_unseen(inner)}
    pending = [yielded[i] for i in needed]
    pending += (value for inner in live for value in (*inner.operands, *inner.captures()))
    while pending:
        value = pending.pop()
        if value.owner is body and value.index and value.index - 1 not in needed:
            needed.add(value.index - 1)
            pending.append(yielded[value.index - 1])
        elif (producer := value.producer) and producer.block is body and producer not in live:
            live.add(producer)
            pending += *producer.operands, *producer.captures()
    return sorted(needed), [inner for inner in reversed(ops) if inner not in live]


@CANONICAL.rule(scf.For)
def drop_needless_carried_values(op: scf.For, b: Builder) -> Outcome:
    """A loop need not carry a value that never changes, or that only feeds itself."""
    body = op.body.entry
    carried, yielded, inits = body.arguments[1:], body.terminator.operands, op.inits
    for argument, result, init, last in zip(carried, op.results, inits, yielded, strict=True):
        if last is argument or last is init:
            argument.replace_uses(init)
            result.replace_uses(init)
    kept, idle = _liveness(op)
    if len(kept) == len(inits):
        return None
    _keep_yielded(body, kept)
    for inner in idle:
        inner.erase()
    for position in reversed(range(len(inits))):
        if position not in kept:
            body.erase_argument(position + 1)
    new = scf.For(op.lower, op.upper, op.step, [inits[i] for i in kept], op.body.take())
    new.properties = op.properties
    return _hand_over(op, b.add(new), kept)


@CANONICAL.rule(scf.Forall)
def drop_unused_forall(op: scf.Forall, b: Builder) -> Outcome:
    """Its slices are written only into its own results, so it is dead if they are."""
    body = op.body.entry
    if any(result.uses for result in op.results):
        return None
    if not all(_is_unseen(inner) for inner in body if inner is not body.last):
        return None
    op.erase()
    return True


@CANONICAL.rule(scf.Forall)
def fold_forall_bounds(op: scf.Forall, b: Builder) -> Outcome:
    """Constant bounds are written into the op. A step that is not positive stays a value."""
    values = [*op.dynamic_lower, *op.dynamic_upper, *op.dynamic_steps]
    numbers = [n for n in map(arith.constant_int, values) if n is not None]
    if not numbers:
        return None
    lower, upper, steps = ([folded(x) for x in side] for side in zip(*op.bounds, strict=True))
    if min(numbers) < 0 or 0 in steps:
        return None
    op.dynamic_lower, op.staticLowerBound = dynamic_part(lower), static_part(lower)
    op.dynamic_upper, op.staticUpperBound = dynamic_part(upper), static_part(upper)
    op.dynamic_steps, op.staticStep = dynamic_part(steps), static_part(steps)
    return True
