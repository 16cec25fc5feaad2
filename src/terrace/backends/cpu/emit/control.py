"""Rules for calls, loops, branches and assertions."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager

from terrace.backends.cpu.emit import boundary
from terrace.backends.cpu.emit.code import WORD, Code, Index, Label, Reg, known, word
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.dialects import cf, func, memref, scf
from terrace.errors import UnsupportedError
from terrace.ir import Block, Operation, Region
from terrace.ir.attributes import IntegerAttr
from terrace.transforms.vectorize.nest import UNROLL

_MOST_COPIES = 64
_FAR = 2**56
"""Only a loop whose step and upper bound are below this is unrolled, so that nothing overflows."""


@rule(func.Call)
def call(e: Emitter, op: func.Call) -> None:
    callee = e.module.unit.symbols.get(func.FunctionLike, op.callee)
    if callee.is_external:
        boundary.call_python(e, op)
    else:
        e.bind_all(op.results, e.call(callee, e.flat(op.arguments)))


@rule(func.Constant)
def function_value(e: Emitter, op: func.Constant) -> None:
    function = e.module.unit.symbols.get(func.FunctionLike, op.value)
    if function.is_external:
        raise UnsupportedError(
            f"@{op.value} has no body, so it cannot be a value",
            fix="wrap it in a function that calls it",
        )
    e.bind(op.result, e.module.address(function))


@rule(func.CallIndirect)
def call_indirect(e: Emitter, op: func.CallIndirect) -> None:
    types = op.callee.type.results
    e.bind_all(op.results, e.call_address(e.one(op.callee), types, e.flat(op.arguments)))


@rule(cf.Assert)
def assertion(e: Emitter, op: cf.Assert) -> None:
    e.require(e.one(op.condition), e.site(op))


@rule(cf.Branch)
def branch(e: Emitter, op: cf.Branch) -> None:
    e.code.jump(e.labels[op.dest], e.flat(op.dest_operands))


@rule(cf.CondBranch)
def conditional_branch(e: Emitter, op: cf.CondBranch) -> None:
    # Each edge gets a block of its own, since both may lead to one place with different values.
    yes, no = e.code.label(), e.code.label()
    e.code.branch(e.one(op.condition), (yes, ()), (no, ()))
    for edge, to, passed in (
        (yes, op.true_dest, op.true_operands),
        (no, op.false_dest, op.false_operands),
    ):
        e.code.enter(edge)
        e.code.jump(e.labels[to], e.flat(passed))


def _switch(e: Emitter, value: Reg, cases: Sequence[int]) -> list[Label]:
    """Branch on `value`. Returns the default's block, then one for each case."""
    default, *labels = edges = [e.code.label() for _ in range(len(cases) + 1)]
    first = dict(reversed(list(zip(cases, labels, strict=True))))
    table = " ".join(f"{value.kind} {case}, label %{label.name}" for case, label in first.items())
    e.code.do(f"switch {value}, label %{default.name} [{table}]")
    return edges


@rule(cf.Switch)
def switch_blocks(e: Emitter, op: cf.Switch) -> None:
    edges = _switch(e, e.one(op.flag), [number for number, _, _ in op.cases])
    targets = [(op.default_dest, op.default_operands), *(case[1:] for case in op.cases)]
    for edge, (block, passed) in zip(edges, targets, strict=True):
        e.code.enter(edge)
        e.code.jump(e.labels[block], e.flat(passed))


def _choice(e: Emitter, op: Operation, edges: Sequence[Label], regions: Sequence[Region]) -> None:
    """Emit each region behind its edge, and bind the op's results to what the taken one yields."""
    done = e.label(op.values)
    for edge, region in zip(edges, regions, strict=True):
        e.code.enter(edge)
        e.code.jump(done, e.block(region.entry) if region.blocks else ())
    e.bind_all(op.values, e.code.enter(done))


@rule(scf.If)
def if_(e: Emitter, op: scf.If) -> None:
    yes, no = e.code.label(), e.code.label()
    e.code.branch(e.one(op.condition), (yes, ()), (no, ()))
    _choice(e, op, (yes, no), op.regions)


@rule(scf.IndexSwitch)
def index_switch(e: Emitter, op: scf.IndexSwitch) -> None:
    _choice(e, op, _switch(e, e.one(op.argument), op.cases), op.regions)


@rule(scf.ExecuteRegion, memref.AllocaScope)
def execute_region(e: Emitter, op: Operation) -> None:
    e.bind_all(op.values, e.region(op.regions[0], [result.type for result in op.values]))


def _trip(e: Emitter, body: Block, counter: Reg, carried: list[Reg]) -> None:
    """One trip of a loop's body, which replaces what is in `carried`."""
    e.bind_all(body.arguments, [counter, *carried])
    carried[:] = e.block(body)


@rule(scf.For)
def for_(e: Emitter, op: scf.For) -> None:
    lower, upper, step = e.one(op.lower), e.one(op.upper), e.one(op.step)
    carried, body = e.flat(op.inits), op.body.entry
    less = "ult" if op.unsignedCmp else "slt"
    request = op.attributes.get(UNROLL)
    copies = min(request.value, _MOST_COPIES) if isinstance(request, IntegerAttr) else 0
    stride = known(step)
    if (
        copies > 1
        and less == "slt"
        and step.kind == WORD
        and isinstance(stride, int)
        and 0 < stride < _FAR
    ):
        lower = _unrolled(e, body, lower, upper, stride, copies, carried)
    if lower != upper:
        with e.code.loop(lower, upper, step, carried, less=less, rolled=copies > 0) as counter:
            _trip(e, body, counter, carried)
    e.bind_all(op.results, carried)


def _whole_groups(code: Code, lower: Index, upper: Index, step: int, copies: int) -> Index:
    if isinstance(lower, int) and isinstance(upper, int):
        trips = max(0, -((lower - upper) // step))
        return trips // copies if upper < _FAR else 0
    # A span that overflows is negative, or less than a step.
    span = word(code.add(code.sub(upper, lower), step - 1))
    groups = code.op("udiv", code.intrinsic("smax", span, word(0)), step * copies)
    if lower == 0:
        return groups
    runs = code.compare("slt", word(lower), word(upper))
    is_near = code.compare("slt", word(upper), _FAR)
    return code.select(code.op("and", runs, is_near), groups, word(0))


def _unrolled(
    e: Emitter, body: Block, lower: Reg, upper: Reg, step: int, copies: int, carried: list[Reg]
) -> Reg:
    """Run whole groups of `copies` trips, and return where the other trips start."""
    code, leap = e.code, step * copies
    groups = _whole_groups(code, known(lower), known(upper), step, copies)
    with ExitStack() as nest:
        group = 0
        if groups != 1:
            group = nest.enter_context(
                code.loop(word(0), word(groups), word(1), carried, rolled=True)
            )
        first = code.add(known(lower), code.mul(group, leap))
        for copy in range(copies if groups != 0 else 0):
            e.is_repeating = copy > 0
            _trip(e, body, word(code.add(first, copy * step)), carried)
        e.is_repeating = False
    return word(code.add(known(lower), code.mul(groups, leap)))


@rule(scf.While)
def while_(e: Emitter, op: scf.While) -> None:
    code, before, after = e.code, op.before.entry, op.after.entry
    code.computes = True
    head, body, done = e.label(before.arguments), code.label(), code.label()
    code.jump(head, e.flat(op.inits))
    e.bind_all(before.arguments, code.enter(head))
    condition, *passed = e.block(before)
    code.branch(condition, (body, ()), (done, ()))
    code.enter(body)
    e.bind_all(after.arguments, passed)
    code.jump(head, e.block(after))
    code.enter(done)
    e.bind_all(op.results, passed)


@contextmanager
def _nested(
    e: Emitter, body: Block, bounds: Iterable[Iterable[Index]], carried: list[Reg]
) -> Generator[None]:
    """Parallel loops that did not become a launch run their trips in order."""
    with ExitStack() as nest:
        triples = [[word(bound) for bound in triple] for triple in bounds]
        counters = [nest.enter_context(e.code.loop(lo, hi, by, carried)) for lo, hi, by in triples]
        e.bind_all(body.arguments, counters)
        yield


@rule(scf.Forall)
def forall(e: Emitter, op: scf.Forall) -> None:
    with _nested(e, op.body.entry, map(e.indices, op.bounds), []):
        e.block(op.body.entry)


@rule(scf.Parallel)
def parallel(e: Emitter, op: scf.Parallel) -> None:
    body, carried = op.body.entry, e.flat(op.inits)
    with _nested(e, body, map(e.indices, zip(op.lower, op.upper, op.steps, strict=True)), carried):
        e.block(body)
        e.bind_all(op.results, carried)
        carried.clear()
        reduce = body.terminator
        for total, term, region in zip(op.results, reduce.operands, reduce.regions, strict=True):
            e.bind_all(region.entry.arguments, e.flat([total, term]))
            carried += e.block(region.entry)
    e.bind_all(op.results, carried)
