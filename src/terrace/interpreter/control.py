"""Rules for branches, loops and calls."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from terrace import limits
from terrace.dialects import builtin, cf, func, scf, tensor
from terrace.errors import ExecutionError, UnsupportedError
from terrace.interpreter.arith import bitcast
from terrace.interpreter.coroutine import Coroutine
from terrace.interpreter.externals import call_external
from terrace.interpreter.integers import integers
from terrace.interpreter.lanes import branch_on_lanes
from terrace.interpreter.loops import Trips
from terrace.interpreter.machine import Frame, Jump, Run, located, rule
from terrace.interpreter.slices import Slicer
from terrace.interpreter.values import Grid, Trap, fill_in, observed

_CALLS_A_STACK = 20
"""Python limits the depth of each thread's stack, so deep calls move on to new ones."""


@rule(cf.Assert)
def check(op: cf.Assert) -> Run:
    def run(_: Frame, condition: Any) -> None:
        if not np.asarray(condition).all():
            raise ExecutionError(f"assertion failed: {op.msg}", op.location)

    return run


@rule(cf.Branch)
def branch(op: cf.Branch) -> Run:
    def run(_: Frame, *operands: Any) -> Any:
        return Jump(op.dest, operands)

    return run


@rule(cf.CondBranch)
def branch_if(op: cf.CondBranch) -> Run:
    count = len(op.true_operands)

    def run(_: Frame, condition: Any, *rest: Any) -> Any:
        return Jump(op.true_dest, rest[:count]) if condition else Jump(op.false_dest, rest[count:])

    return run


@rule(cf.Switch)
def switch(op: cf.Switch) -> Run:
    cases = {number: (block, passed) for number, block, passed in reversed(op.cases)}

    def run(frame: Frame, flag: Any, *_: Any) -> Jump:
        block, passed = cases.get(int(flag), (op.default_dest, op.default_operands))
        return Jump(block, [frame.values[value] for value in passed])

    return run


def call_function(frame: Frame, callee: func.FunctionLike, arguments: Sequence[Any]) -> list[Any]:
    if callee.is_external:
        return call_external(frame.machine, callee, arguments)
    inner = Frame(frame.machine, frame.thread, frame.depth + 1)
    if inner.depth > limits.INTERPRETED_CALLS:
        raise Trap(f"nests calls too deeply: more than {limits.INTERPRETED_CALLS}")
    if inner.depth % _CALLS_A_STACK:
        return list(inner.run_scope(callee.body, arguments))
    results: list[Any] = []
    Coroutine(lambda: results.extend(inner.run_scope(callee.body, arguments))).resume()
    return results


@rule(func.Call)
def call(op: func.Call) -> Run:
    def run(frame: Frame, *arguments: Any) -> list[Any]:
        callee = frame.machine.lookup(op, op.callee)
        assert isinstance(callee, func.FunctionLike)
        return call_function(frame, callee, arguments)

    return run


@rule(func.Constant)
def function_value(op: func.Constant) -> Run:
    def run(frame: Frame) -> Any:
        return frame.machine.lookup(op, op.value)

    return run


@rule(func.CallIndirect)
def call_indirect(op: func.CallIndirect) -> Run:
    def run(frame: Frame, callee: Any, *arguments: Any) -> Any:
        return call_function(frame, callee, arguments)

    return run


@rule(builtin.UnrealizedCast)
def unrealized_cast(op: builtin.UnrealizedCast) -> Run:
    if op.keeps_bits:
        return bitcast(op)
    if [value.type for value in op.inputs] != [value.type for value in op.outputs]:
        raise UnsupportedError(
            "has no meaning of its own", fix="finish the conversion that left it"
        )

    def run(_: Frame, *values: Any) -> Any:
        return list(values)

    return run


def trips(lower: Any, upper: Any, step: Any) -> range:
    if int(step) <= 0:
        raise Trap(f"has the step {step}, which is not positive")
    return range(int(lower), int(upper), int(step))


def points(ranges: Sequence[range]) -> Iterable[tuple[Any, ...]]:
    """Every combination of indices, the last varying fastest."""
    if not all(ranges):  # The product would first list the other ranges, however long.
        return ()
    return itertools.product(*(map(np.int64, each) for each in ranges))


@rule(scf.For)
def loop(op: scf.For) -> Run:
    body, kind = op.body, integers(op.lower.type)
    unsigned, independent = op.unsignedCmp, Trips(op)

    def run(frame: Frame, lower: Any, upper: Any, step: Any, *carried: Any) -> list[Any]:
        read = kind.unsigned if unsigned else kind.signed
        indices = trips(*(read(observed(bound)) for bound in (lower, upper, step)))
        if not unsigned and independent.run_together(frame, indices):
            return []
        for index in indices:
            number = kind.wrap(np.uint64(index)) if unsigned else kind.dtype.type(index)
            carried = frame.run(body, (number, *carried))
        return list(carried)

    return run


@rule(scf.If)
def conditional(op: scf.If) -> Run:
    def run(frame: Frame, condition: Any) -> list[Any]:
        if condition.shape:
            return branch_on_lanes(frame, op, condition)
        region = op.regions[0 if condition else 1]
        return list(frame.run(region)) if region.blocks else []

    return run


@rule(scf.While)
def repeat(op: scf.While) -> Run:
    def run(frame: Frame, *carried: Any) -> list[Any]:
        while True:
            condition, *passed = frame.run(op.before, carried)
            if not condition:
                return passed
            carried = frame.run(op.after, passed)

    return run


@rule(scf.ExecuteRegion)
def execute_region(op: scf.ExecuteRegion) -> Run:
    def run(frame: Frame) -> Any:
        return list(frame.run(op.region))

    return run


@rule(scf.IndexSwitch)
def index_switch(op: scf.IndexSwitch) -> Run:
    cases = dict(zip(op.cases, op.case_regions, strict=True))

    def run(frame: Frame, index: Any) -> Any:
        return list(frame.run(cases.get(int(index), op.default_region)))

    return run


@rule(scf.Forall)
def forall(op: scf.Forall) -> Run:
    """Every trip sees the outputs as they were before the loop."""
    static = (*op.staticLowerBound, *op.staticUpperBound, *op.staticStep)
    first_output, rank = len(op.slots) - len(op.outputs), op.rank

    def run(frame: Frame, *operands: Any) -> list[Any]:
        bounds, outputs = fill_in(static, operands), operands[first_output:]
        results = frame.values[op] = [Grid(output) for output in outputs]
        for point in points([trips(*bounds[dim::rank]) for dim in range(rank)]):
            frame.run_scope(op.body, (*point, *outputs))
        del frame.values[op]
        return [result.value() for result in results]

    return run


@rule(scf.InParallel)
def in_parallel(op: scf.InParallel) -> Run:
    loop = op.parent
    assert isinstance(loop, scf.Forall)
    inserts = [
        (insert, Slicer(insert, insert.source.type.shape), insert.dest.index - loop.rank)
        for insert in op.find(tensor.ParallelInsertSlice)
    ]

    def run(frame: Frame) -> None:
        for insert, slicer, position in inserts:
            source, dest, *numbers = (frame.values[value] for value in insert.operands)
            try:
                frame.values[loop][position][slicer.key_for(source, dest, numbers)] = source
            except Trap as fault:
                raise located(insert, fault) from None

    return run


@rule(scf.Parallel)
def parallel(op: scf.Parallel) -> Run:
    rank, combiners = len(op.steps), op.body.entry.terminator.regions

    def run(frame: Frame, *operands: Any) -> list[Any]:
        bounds, totals = operands[: 3 * rank], list(operands[3 * rank :])
        for point in points([trips(*bounds[dim::rank]) for dim in range(rank)]):
            parts = zip(combiners, totals, frame.run_scope(op.body, point), strict=True)
            totals = [frame.run(region, (total, part))[0] for region, total, part in parts]
        return totals

    return run
