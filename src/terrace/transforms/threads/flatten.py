"""Brings every barrier of a kernel to the top level of its body.

Calls that lead to a barrier or ask about threads are inlined, and structured control flow round
a barrier becomes branches. Everything else keeps its structure.
"""

from collections.abc import Callable, Sequence

from terrace.analysis.reach import Reach
from terrace.dialects import arith, cf, func, gpu, scf
from terrace.errors import Note, UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Operation, Region


def inline_calls(kernel: gpu.Func, reach: Reach, wanted: Callable[[Operation], bool]) -> None:
    """Inline the functions in which, directly or not, a `wanted` op runs."""
    calls = kernel.find(func.Call)
    for call in calls:
        callee = reach.symbols.get(func.Func, call.callee)
        called = reach.functions([callee])
        if not any(wanted(op) for function in (callee, *called) for op in function.walk()):
            continue
        if callee in called:
            raise call.error(
                f"calls @{call.callee}, which is recursive and has a barrier or asks about "
                "threads, in a kernel with barriers; a CPU cannot run that",
                fix="write the recursion as a loop",
                kind=UnsupportedError,
            )
        body = callee.body.clone({})
        _bind(body.entry, call.arguments)
        for block in body.blocks:
            if isinstance(end := block.last, func.Return):
                Builder.before(end).add(scf.Yield(end.returned))
                end.erase()
        inlined = Builder.before(call).add(scf.ExecuteRegion([v.type for v in call.values], body))
        call.replace(inlined.results)
        calls += inlined.find(func.Call)


def expose_barriers(kernel: gpu.Func) -> list[Block]:
    """Make each barrier the end of a block. Give the blocks that follow the barriers."""
    resumed: list[Block] = []
    for barrier in kernel.find(gpu.Barrier):
        outer = [*barrier.ancestors()]
        for op in reversed(outer[: outer.index(kernel)]):
            _to_branches(op, barrier)
        resumed.append(_split_after(barrier))
        Builder.after(barrier).add(cf.Branch(resumed[-1], ()))
        barrier.erase()
    return resumed


def _bind(block: Block, values: Sequence[AnyValue]) -> None:
    for value in values:
        block.arguments[0].replace_uses(value)
        block.erase_argument(0)


def _split_after(op: Operation) -> Block:
    """Move what follows `op` to a new block, whose arguments stand for the op's results."""
    assert op.block and op.block.region
    rest = op.block.region.append(Block(value.type for value in op.values))
    while op.next:
        rest.insert(op.next.detach())
    for result, argument in zip(op.values, rest.arguments, strict=True):
        result.replace_uses(argument)
    return rest


def _to_branches(op: Operation, barrier: gpu.Barrier) -> None:
    if not isinstance(op, scf.For | scf.If | scf.While | scf.ExecuteRegion | scf.IndexSwitch):
        raise barrier.error(
            f"stands inside '{op.name}', where a CPU cannot make threads wait for each other",
            note=Note(op.location, f"this is the '{op.name}'"),
            fix="write that op with scf.for, scf.if or scf.while",
            kind=UnsupportedError,
        )
    assert op.block and op.block.region
    top, done, b = op.block.region, _split_after(op), Builder.after(op)

    def adopt(region: Region, target: Block) -> Block:
        """Move a region's blocks out, with each `scf.yield` a branch to `target`."""
        blocks = region.take().blocks
        for block in blocks:
            if isinstance(end := top.append(block).last, scf.Yield):
                Builder.before(end).add(cf.Branch(target, end.yielded))
                end.erase()
        return blocks[0] if blocks else target

    match op:
        case scf.ExecuteRegion():
            b.add(cf.Branch(adopt(op.region, done), ()))
        case scf.If():
            then, otherwise = adopt(op.then_region, done), adopt(op.else_region, done)
            b.add(cf.CondBranch(op.condition, then, (), otherwise, ()))
        case scf.IndexSwitch():
            for case, region in zip(op.cases, op.case_regions, strict=True):
                chosen = b.add(arith.CmpI("eq", op.argument, arith.constant(b, case))).result
                other = top.append(Block())
                b.add(cf.CondBranch(chosen, adopt(region, done), (), other, ()))
                b = b.inside(other)
            b.add(cf.Branch(adopt(op.default_region, done), ()))
        case scf.While():
            test = op.before.blocks[-1].terminator
            before = adopt(op.before, done)
            b.add(cf.Branch(before, op.inits))
            again, *passed = test.operands
            after = adopt(op.after, before)
            Builder.before(test).add(cf.CondBranch(again, after, passed, done, passed))
            test.erase()
        case scf.For():
            body = op.body.entry
            head = top.append(Block(argument.type for argument in body.arguments))
            index, *carried = head.arguments
            b.add(cf.Branch(head, [op.lower, *op.inits]))
            _bind(body, head.arguments)
            end = body.terminator
            following = _next_index(Builder.before(end), index, op)
            end.set_operands([following, *end.operands], [1 + len(carried)])
            b = b.inside(head)
            less = "ult" if "unsignedCmp" in op.properties else "slt"
            again = b.add(arith.CmpI(less, index, op.upper)).result
            b.add(cf.CondBranch(again, adopt(op.body, head), (), done, carried))
    op.erase()


def _next_index(b: Builder, index: AnyValue, loop: scf.For) -> AnyValue:
    """It stops at the upper bound, since a whole step might wrap round to below it."""
    step = loop.step
    if arith.constant_int(step) != 1:
        step = b.add(arith.MinUI(step, b.add(arith.SubI(loop.upper, index)).result)).result
    return b.add(arith.AddI(index, step)).result
