"""Rules for calls, loops, branches and assertions."""

from collections.abc import Callable, Sequence

from terrace.backends.cuda.emit import index, integers
from terrace.backends.cuda.emit.code import Code, Reg
from terrace.backends.cuda.emit.emitter import Emitter, Target, rule
from terrace.backends.cuda.emit.index import NARROW, WIDE, Index
from terrace.backends.cuda.emit.values import Held, Join
from terrace.dialects import cf, func, memref, scf
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Block, Operation, Region
from terrace.ir.types import INDEX


@rule(func.Call)
def call(e: Emitter, op: func.Call) -> None:
    callee = e.symbols.get(func.FunctionLike, op.callee)
    if callee.is_external or callee in e.calls:
        why = "has no body" if callee.is_external else "is recursive"
        raise UnsupportedError(
            f"a kernel cannot call @{op.callee}, which {why}", fix="call it from the host"
        )
    e.calls.append(callee)
    e.bind_all(callee.body.entry.arguments, e.all(op.arguments))
    e.bind_all(op.results, e.region(callee.body))
    e.calls.pop()


@rule(cf.Assert)
def assertion(e: Emitter, op: cf.Assert) -> None:
    """A thread that fails reports it and ends. No barrier or shuffle waits for one that has."""
    code, number = e.code, e.sites.setdefault(op, len(e.sites) + 1)
    with code.when(code.negate(e.one(op.condition))):
        status = code.value(64, "ld.param.u64", "[status]")
        site = code.value(32, "add.s32", code.value(32, "ld.param.u32", "[sites]"), number)
        code.do("atom.global.cas.b32", code.fresh(32), f"[{status}]", 0, site)
        code.do("exit")


def _jump(e: Emitter, block: Block, passed: Sequence[AnyValue], when: Reg | None = None) -> None:
    e.check_repeat(block, passed)
    if when:
        with e.code.when(when):
            e.jump(e.targets[block], e.all(passed))
    else:
        e.jump(e.targets[block], e.all(passed))


@rule(cf.Branch)
def branch(e: Emitter, op: cf.Branch) -> None:
    _jump(e, op.dest, op.dest_operands)


@rule(cf.CondBranch)
def conditional_branch(e: Emitter, op: cf.CondBranch) -> None:
    _jump(e, op.true_dest, op.true_operands, e.one(op.condition))
    _jump(e, op.false_dest, op.false_operands)


@rule(cf.Switch)
def switch(e: Emitter, op: cf.Switch) -> None:
    for number, block, passed in op.cases:
        wanted = Index(-abs(number) if getattr(op.flag.type, "width", 0) == 1 else number)
        _jump(e, block, passed, index.compare(e.code, "eq", e.index(op.flag), wanted))
    _jump(e, op.default_dest, op.default_operands)


def _choose(e: Emitter, op: Operation, cases: Sequence[tuple[Reg, Region]], other: Region) -> None:
    code = e.code
    done = Target(code.label(), Join(code))
    with code.scope():  # What moves out of a branch goes before them all.
        for condition, region in cases:
            with code.when(condition):
                yielded = e.passed(e.block(region.entry), op.values)
                if other.blocks:
                    e.jump(done, yielded)
        if other.blocks:
            with code.scope():
                done.arguments.assign(e.passed(e.block(other.entry), op.values))
            code.place(done.label)
    e.bind_all(op.values, done.arguments.read())


@rule(scf.If)
def if_(e: Emitter, op: scf.If) -> None:
    _choose(e, op, [(e.one(op.condition), op.then_region)], op.else_region)


@rule(scf.IndexSwitch)
def index_switch(e: Emitter, op: scf.IndexSwitch) -> None:
    tests = [index.compare(e.code, "eq", e.index(op.argument), Index(case)) for case in op.cases]
    _choose(e, op, list(zip(tests, op.case_regions, strict=True)), op.default_region)


@rule(scf.ExecuteRegion, memref.AllocaScope)
def execute_region(e: Emitter, op: Operation) -> None:
    e.bind_all(op.values, e.region(op.regions[0]))


def count(
    e: Emitter,
    bounds: Sequence[Index],
    inits: Sequence[Held],
    trip: Callable[[Index, list[Held]], list[Held]],
    less: str = "slt",
) -> list[Held]:
    """A loop from a lower bound to an upper one by a step, with its test at the bottom."""
    code, (lower, upper, step) = e.code, bounds
    low, high = lower.bounds[0], upper.bounds[1] - 1
    if less != "slt" and min(low, upper.bounds[0]) < 0:
        low, high = WIDE
    bits = 32 if max(lower.bits, step.bits) == 32 and high + step.bounds[1] <= NARROW[1] else 64
    is_vast = less != "slt" and step.bounds[0] < 0
    may_wrap = step.known != 1 and (is_vast or high + step.bounds[1] > WIDE[1])
    bits = 64 if may_wrap else max(bits, upper.bits)
    test = f"setp.lt.{less[0]}{bits}"
    carried, head, done = Join(code), code.label(), code.label()
    carried.assign(inits)
    counter = code.copy(index.held(code, lower, bits))
    with code.scope():
        if less != "slt" or lower.bounds[1] >= upper.bounds[0]:
            code.do(f"@!{index.compare(code, less, lower, upper)} bra", done)
        code.place(head)
        counter = code.inside(counter)
        carried.assign(trip(Index.of(counter, (low, max(low, high))), carried.read()))
        more = code.fresh(1)
        if may_wrap:
            code.do(test, more, counter, _step_short_of(code, upper, step, less))
        code.do(f"add.s{bits}", counter, counter, index.held(code, step, bits))
        if not may_wrap:
            code.do(test, more, counter, index.held(code, upper, bits))
        code.do("bra", head, when=more)
    code.place(done)
    return carried.read()


def _step_short_of(code: Code, upper: Index, step: Index, less: str) -> Reg:
    """`upper - step`, or the least number if that would wrap."""
    floor = index.held(code, step + (WIDE[0] if less == "slt" else 0), 64)
    raised = code.early(64, f"max.{less[0]}64", index.held(code, upper, 64), floor)
    return code.early(64, "sub.s64", raised, index.held(code, step, 64))


@rule(scf.For)
def for_(e: Emitter, op: scf.For) -> None:
    code, type, (counter, *arguments) = e.code, op.lower.type, op.body.entry.arguments
    bounds = e.indices([op.lower, op.upper, op.step])
    if op.unsignedCmp and type is not INDEX:
        bounds = [integers.as_index(code, e.one(v), type, signed=False) for v in op.operands[:3]]

    def trip(number: Index, carried: list[Held]) -> list[Held]:
        e.bind(counter, integers.from_index(code, number, type))
        e.bind_all(arguments, carried)
        return e.passed(e.block(op.body.entry), arguments)

    inits = e.passed(e.all(op.inits), arguments)
    e.bind_all(op.results, count(e, bounds, inits, trip, "ult" if op.unsignedCmp else "slt"))
    e.check_repeat(op.body.entry, op.body.entry.terminator.operands)


@rule(scf.While)
def while_(e: Emitter, op: scf.While) -> None:
    code, before, after = e.code, op.before.entry, op.after.entry
    head, done = Target(code.label(), Join(code)), Target(code.label(), Join(code))
    head.arguments.assign(e.all(op.inits))
    with code.scope(head.label):
        e.bind_all(before.arguments, head.arguments.read())
        passed = e.block(before)[1:]
        with code.when(code.negate(e.one(before.terminator.operands[0]))):
            e.jump(done, passed)
        e.bind_all(after.arguments, passed)
        e.jump(head, e.block(after))
    e.check_repeat(before, [*before.terminator.operands, *after.terminator.operands])
    code.place(done.label)
    e.bind_all(op.results, done.arguments.read())


@rule(scf.Parallel)
def parallel(e: Emitter, op: scf.Parallel) -> None:
    """One that gives values has not become a launch or plain loops. Its trips run in order."""
    body, bounds = op.body.entry, list(zip(op.lower, op.upper, op.steps, strict=True))

    def nest(dim: int, totals: list[Held]) -> list[Held]:
        def trip(number: Index, carried: list[Held]) -> list[Held]:
            e.bind(body.arguments[dim], number)
            return nest(dim + 1, carried)

        if dim < op.rank:
            return count(e, e.indices(bounds[dim]), totals, trip)
        combined: list[Held] = []
        for total, term, region in zip(totals, e.block(body), body.terminator.regions, strict=True):
            e.bind_all(region.entry.arguments, [total, term])
            combined += e.block(region.entry)
        return combined

    e.bind_all(op.results, nest(0, e.all(op.inits)))
