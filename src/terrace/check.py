"""Find the first pass that changes what a program does.

The interpreter runs the program as it was written and after each step, and then the native code
runs. Each run must give the bits of the one before. Only a pass that declares that it reassociates
gets a tolerance, and its results are what later steps must keep.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from terrace.api import Compilation
from terrace.dialects import gpu
from terrace.errors import CompilerBugError, ExecutionError, UnsupportedError
from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Pipeline, Step
from terrace.outcome import (
    Call,
    compiles_exactly,
    interpreted,
    observe,
    stopped_clocks,
    usual_tolerance,
)

_PLACES_FREES = "plan-memory"


class Stage(NamedTuple):
    """One run that agreed with the one before."""

    name: str
    verdict: str


class _Checker(Observer):
    def __init__(
        self,
        compilation: Compilation,
        arguments: Sequence[Any],
        tolerance: float | None,
        report: Callable[[Stage], None],
    ) -> None:
        self.signature, self.is_strict = compilation.signature, compilation.context.strict
        self.arguments, self.report = self.signature.bind(arguments)[0], report
        self.externals = compilation.options.externals
        self.check_leaks = False
        usual = usual_tolerance(compilation.module, compilation.options)
        self.tolerance = usual if tolerance is None else tolerance
        self.structure = _structure(compilation.module)
        as_written = self.interpreted(compilation.module)
        self.baseline = observe(self.signature, self.arguments, as_written)
        report(Stage("the input", "runs"))

    def interpreted(self, module: Operation) -> Call:
        return interpreted(module, self.signature, self.externals, check_leaks=self.check_leaks)

    def judge(self, name: str, culprit: str, call: Call, *, exact: bool) -> None:
        fix = "this is a fault in terrace: please report it, with the program and its inputs"
        try:
            outcome = observe(self.signature, self.arguments, call)
        except (ExecutionError, UnsupportedError) as fault:
            message = f"{culprit} makes the program trap: {fault.message}"
            raise CompilerBugError(message, fault.location, fix, fault.notes) from fault
        problem = outcome.difference(self.baseline)
        verdict = "the same" if problem is None else "the same, within rounding"
        if problem and not exact:
            problem = outcome.difference(self.baseline, self.tolerance)
            fix = f"if the program magnifies rounding, raise --tolerance; if not, {fix}"
        if problem:
            raise CompilerBugError(f"{culprit} changes the results: {problem}", fix=fix)
        self.baseline = outcome
        self.report(Stage(name, verdict))

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        if module.find(gpu.Binary):  # Only the device runs these, and it comes next.
            return
        before, self.structure = self.structure, _structure(module)
        if step.name == _PLACES_FREES:
            self.check_leaks = True
        elif self.structure == before:
            self.report(Stage(step.name, "the same"))
            return
        exact = self.is_strict or not step.pass_.reassociates
        self.judge(step.name, f"the pass {step.name}", self.interpreted(module), exact=exact)


def _structure(module: Operation) -> list[tuple[object, ...]]:
    """All that the interpreter reads of a module. If it is unchanged, so is every run."""
    found: list[tuple[object, ...]] = []
    for op in module.walk():
        blocks = [[(block, *block.arguments) for block in region.blocks] for region in op.regions]
        types = [value.type for value in (*op.operands, *op.values)]
        uses = op.operands, op.segments, list(op.successors)
        found.append((op, op.block, blocks, uses, op.values, types, dict(op.properties)))
    return found


def check(
    compilation: Compilation,
    arguments: Sequence[Any],
    report: Callable[[Stage], None] = lambda _: None,
    tolerance: float | None = None,
    road: Pipeline | None = None,
) -> None:
    """Lower a compilation, and raise CompilerBugError at the first stage that is wrong.

    A fault of the program as it was written raises ExecutionError. Given a `road` in place of the
    target's, there is no native run.
    """
    options = compilation.options
    externals = {**stopped_clocks(compilation.module), **options.externals}
    compilation.options = dataclasses.replace(options, externals=externals)
    checker = _Checker(compilation, arguments, tolerance, report)
    exact = compiles_exactly(compilation.module, strict=options.strict)
    if road:
        road.run(compilation.module, compilation.context, [checker], verify_each=True)
    elif options.target != "reference":
        compilation.lower([checker], verify_each=True)
        checker.judge("native code", "the native code", compilation.link(), exact=exact)
