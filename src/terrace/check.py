"""Find the first pass that changes what a program does.

The interpreter runs the program as it was written and after each step, and then the native code
runs. Each run must give the bits of the one before. Only a pass that declares that it reassociates
gets a tolerance, and its results are what later steps must keep.
"""

import contextlib
import dataclasses
import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from terrace.api import Compilation
from terrace.comparison import TOLERANCES, Array, difference
from terrace.dialects import gpu
from terrace.errors import CompilerBugError, ExecutionError, Note, UnsupportedError
from terrace.interpreter import Interpreter
from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Pipeline, Step
from terrace.ir.types import FloatType, element_type

_PLACES_FREES = "plan-memory"
_NUMBER = re.compile(r"-?(?:\b\d+\.?\d*(?:e[-+]\d+)?|\bnan|\binf)\b")
_LAYOUT = re.compile(r"offset = -?\d+|strides = \[.*?\]")
"""Where a printed tensor lies in memory is bufferization's choice."""


class Stage(NamedTuple):
    """One run that agreed with the one before."""

    name: str
    verdict: str


class _Outcome(NamedTuple):
    """All that can be seen of a run: results, memref arguments, and what it printed."""

    arrays: dict[str, Array]
    printed: str

    def difference(self, want: "_Outcome", tolerance: Callable[[Array], float]) -> str | None:
        if self.arrays.keys() != want.arrays.keys():
            return "the number of results changed"
        for name, array in want.arrays.items():
            if problem := difference(self.arrays[name], array, tolerance(array)):
                return f"{name} {problem}"
        texts = [_LAYOUT.sub("", outcome.printed) for outcome in (self, want)]
        if _NUMBER.split(texts[0]) == _NUMBER.split(texts[1]):
            got, wanted = (np.array(_NUMBER.findall(text), np.float64) for text in texts)
            share = tolerance(np.zeros((), np.float32))  # Printing keeps six digits.
            problem = difference(got, wanted, share)
            return problem and f"the list of printed numbers {problem}"
        return "the printed text changed"


def _exact(_: Array) -> float:
    return 0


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
        self.chosen_tolerance = tolerance
        self.coarsest = _coarsest_tolerance(compilation.module)
        self.structure = _structure(compilation.module)
        self.baseline = self.interpret(compilation.module)
        report(Stage("the input", "runs"))

    def tolerance(self, _: Array) -> float:
        return self.coarsest if self.chosen_tolerance is None else self.chosen_tolerance

    def observe(self, call: Callable[[list[Array]], Sequence[Array]]) -> _Outcome:
        arguments = [p.copy(self.arguments[p.index]) for p in self.signature.parameters]
        for p in self.signature.parameters:
            arguments[p.index].flags.writeable = p.is_buffer or p.is_donated
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            arrays = {f"result{index}": result for index, result in enumerate(call(arguments))}
        for p in self.signature.parameters:
            if not p.is_donated:
                arrays[f"arg{p.index}"] = arguments[p.index]
        return _Outcome(arrays, printed.getvalue())

    def interpret(self, module: Operation) -> _Outcome:
        interpreter = Interpreter(module, self.externals, check_leaks=self.check_leaks)
        return self.observe(lambda arguments: interpreter.call(self.signature.name, arguments))

    def judge(self, name: str, culprit: str, run: Callable[[], _Outcome], *, exact: bool) -> None:
        fix = "this is a fault in terrace: please report it, with the program and its inputs"
        try:
            outcome = run()
        except (ExecutionError, UnsupportedError) as fault:
            notes: Sequence[Note] = fault.notes
            message = f"{culprit} makes the program trap: {fault.message}"
            raise CompilerBugError(message, fault.location, fix, notes) from fault
        problem = outcome.difference(self.baseline, _exact)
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
        self.judge(step.name, f"the pass {step.name}", lambda: self.interpret(module), exact=exact)


def _structure(module: Operation) -> list[tuple[object, ...]]:
    """All that the interpreter reads of a module. If it is unchanged, so is every run."""
    found: list[tuple[object, ...]] = []
    for op in module.walk():
        blocks = [[(block, *block.arguments) for block in region.blocks] for region in op.regions]
        types = [value.type for value in (*op.operands, *op.values)]
        uses = op.operands, op.segments, list(op.successors)
        found.append((op, op.block, blocks, uses, op.values, types, dict(op.properties)))
    return found


def _coarsest_tolerance(module: Operation) -> float:
    """A result is no more accurate than the narrowest float that may have gone into it."""
    types = {element_type(value.type) for op in module.walk() for value in op.values}
    names = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
    used = [names[t.name] for t in types if isinstance(t, FloatType) and t.name in names]
    return max(TOLERANCES[name] for name in ("float64", *used))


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
    externals = {"rtclock": lambda: 0.0, **options.externals}  # So that runs can be compared.
    compilation.options = dataclasses.replace(options, externals=externals)
    checker = _Checker(compilation, arguments, tolerance, report)
    # Native code has its own, approximate, functions, and fuses multiply-adds unless strict.
    exact = options.strict and not any(
        op.name.startswith("math.") for op in compilation.module.walk()
    )
    if road:
        road.run(compilation.module, compilation.context, [checker], verify_each=True)
    elif options.target != "reference":
        compilation.lower([checker], verify_each=True)
        program = compilation.link()

        def call(arguments: list[Array]) -> Sequence[Array]:
            results: Array | tuple[Array, ...] = program(*arguments)
            return results if isinstance(results, tuple) else (results,)

        checker.judge("native code", "the native code", lambda: checker.observe(call), exact=exact)
