"""Passes, and pipelines as tables whose order is checked."""

import os
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, Generic, TypeVar, cast

from terrace.errors import CompilerBugError, Error, Remark, crash_text
from terrace.ir.collector import collector_paused
from terrace.ir.core import Operation
from terrace.ir.cycles import rule_out_cycles
from terrace.target import CpuTarget, GpuTarget, Tuning, host

OptionsT = TypeVar("OptionsT")

_REPORT = "this is a fault in terrace: please report it"


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass
class Context:
    """What one compilation tells every pass, and what the passes report back."""

    chosen_target: CpuTarget | None = None
    strict: bool = False
    """Keep the source's order and rounding of floating-point operations."""
    entry: str | None = None
    """The function that will be called, if a whole program is being compiled."""
    remarks: list[Remark] = field(default_factory=list[Remark])
    gpu: GpuTarget | None = None
    """Set if kernels are for a GPU, and then `target` does not apply."""
    tf32: bool = False
    """Let the tensor cores multiply f32 with 10 bits of fraction."""
    tuning: Tuning = field(default_factory=Tuning)
    saves_bugs: bool = True
    """After a compiler bug, find its pass and save a reproducer, which takes a second run."""

    @property
    def target(self) -> CpuTarget:
        return self.chosen_target or host()


@dataclass(frozen=True, eq=False)
class Pass(Generic[OptionsT]):
    """A transformation of a module. `options` is a frozen dataclass whose fields have defaults."""

    name: str
    run: Callable[[Any, OptionsT, Context], None]
    options: type[OptionsT]
    reassociates: bool
    """It may change floating-point results, within the contract, unless the context is strict."""

    def __call__(
        self, module: Operation, options: OptionsT | None = None, context: Context | None = None
    ) -> None:
        rule_out_cycles(module)
        self.run(module, options or self.options(), context or Context())


PASSES: dict[str, Pass[Any]] = {}
"""Every pass defined so far, by its flag."""


def define_pass(
    name: str, options: type[OptionsT] = NoOptions, *, reassociates: bool = False
) -> Callable[[Callable[[Any, OptionsT, Context], None]], Pass[OptionsT]]:
    """Turn `function(module, options, context)` into the pass that `--name` runs."""

    def register(run: Callable[[Any, OptionsT, Context], None]) -> Pass[OptionsT]:
        PASSES[name] = made = Pass(name, run, options, reassociates)
        return made

    return register


@dataclass(frozen=True)
class Step:
    """A row of a pipeline. Dropping an optional one may cost speed, never correctness."""

    pass_: Pass[Any]
    options: Any = None
    optional: bool = False
    after: Mapping[Pass[Any], str] = field(default_factory=dict[Pass[Any], str])
    """The passes that must come earlier if they are there at all, each with its reason."""
    checkpoint: bool = False
    """The IR is always verified after it, since later steps would hide what is wrong with it."""

    @property
    def name(self) -> str:
        return self.pass_.name

    @property
    def text(self) -> str:
        """As `--pass-pipeline` spells it."""
        defaults = self.pass_.options()
        changed = [
            f"{each.name.replace('_', '-')}={_option_text(value)}"
            for each in (fields(self.options) if self.options else ())
            if (value := getattr(self.options, each.name)) != getattr(defaults, each.name)
        ]
        return f"{self.name}{{{' '.join(changed)}}}" if changed else self.name


def _option_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_option_text, cast("tuple[object, ...]", value)))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value.value if isinstance(value, Enum) else value)


class Observer:
    """Is told of each step. Subclasses print the IR, run it, time it or show progress."""

    def before(self, step: Step, module: Operation) -> None:
        pass

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        pass


class Pipeline:
    def __init__(self, *steps: Step) -> None:
        self.steps = steps
        passes = [step.pass_ for step in steps]
        for position, step in enumerate(steps):
            for earlier, reason in step.after.items():
                if earlier in passes and earlier not in passes[:position]:
                    raise ValueError(f"{step.name} must come after {earlier.name}: {reason}")

    def run(
        self,
        module: Operation,
        context: Context,
        observers: Sequence[Observer] = (),
        verify_each: bool | None = None,
    ) -> None:
        """Transform `module` in place, and verify it after each step, or after none.

        By default it is verified at the checkpoints and the end, as every step would take a fifth
        of a compilation's time. `TERRACE_VERIFY=1` makes every step a checkpoint.
        """
        if verify_each is None and os.environ.get("TERRACE_VERIFY") == "1":
            verify_each = True
        begun: list[Step] = []
        unverified: list[str] = []
        with collector_paused():
            if self.steps:
                rule_out_cycles(module)
            # Passes work in place. Copying the IR once, and running them again after a bug, is
            # far cheaper than copying it before each.
            original = module.clone() if context.saves_bugs and self.steps else None
            try:
                for step in self.steps:
                    for observer in observers:
                        observer.before(step, module)
                    start = time.perf_counter()
                    begun.append(step)
                    _run_step(step, module, context)
                    unverified.append(step.name)
                    is_checkpoint = step.checkpoint or step is self.steps[-1]
                    if is_checkpoint if verify_each is None else verify_each:
                        _verify(module, unverified)
                        unverified.clear()
                    for observer in observers:
                        observer.after(step, module, time.perf_counter() - start)
            except CompilerBugError as bug:
                if original and begun:
                    _trace_back(bug, original, begun, replace(context, remarks=[]))
                raise


def _trace_back(
    bug: CompilerBugError, module: Operation, steps: Sequence[Step], context: Context
) -> None:
    """Run the steps again, and save the IR in front of the first that fails, or else the last."""
    before = module
    for step in steps:
        before = module.clone()
        try:
            _run_step(step, module, context)
            _verify(module, [step.name])
        except CompilerBugError as first:
            _save(first, before, step, context)
            raise first from first.__cause__
    _save(bug, before, steps[-1], context)


def _save(bug: CompilerBugError, module: Operation, step: Step, context: Context) -> None:
    from terrace.ir import reproducer

    with suppress(Exception):  # No second fault may hide the first.
        if path := reproducer.save(module, [step], context):
            bug.reproducer = path
            bug.fix = (
                f"{bug.fix or _REPORT}\nThe IR before {step.name} is saved, weights included."
                f" To run that pass on it again:\n  {reproducer.command(path)}"
            )


@contextmanager
def blamed_on(step: Step, module: Operation, context: Context) -> Generator[None]:
    """Report a crash as one of `step`, which does the same work on `module` and changes nothing."""
    try:
        with _crashes_named(step):
            yield
    except CompilerBugError as bug:
        if context.saves_bugs:
            _save(bug, module, step, context)
        raise


@contextmanager
def _crashes_named(step: Step) -> Generator[None]:
    try:
        yield
    except CompilerBugError as bug:
        message = f"the pass {step.name} failed: {bug.message}"
        raise CompilerBugError(message, bug.location, bug.fix or _REPORT, bug.notes) from bug
    except (Error, MemoryError):
        raise
    except Exception as cause:
        message = f"the pass {step.name} failed: {crash_text(cause)}"
        raise CompilerBugError(message, fix=_REPORT) from cause


def _run_step(step: Step, module: Operation, context: Context) -> None:
    with _crashes_named(step):
        step.pass_.run(module, step.options or step.pass_.options(), context)


def _verify(module: Operation, suspects: Sequence[str]) -> None:
    from terrace.ir.verifier import verify

    try:
        verify(module)
    except MemoryError:
        raise
    except Exception as cause:
        error = cause if isinstance(cause, Error) else Error(crash_text(cause))
        culprit = f"the pass {suspects[0]}"
        if len(suspects) > 1:
            culprit = f"a pass from {suspects[0]} to {suspects[-1]}"
        message = f"{culprit} made invalid IR: {error.message}"
        raise CompilerBugError(message, error.location, _REPORT, error.notes) from cause
