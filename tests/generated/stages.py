"""A judge of bufferization and memory planning alone, which interprets each of their stages."""

from dataclasses import replace

from terrace.interpreter import Interpreter
from terrace.ir.pipeline import Pipeline, Step
from terrace.transforms.bufferize import WHOLE_PROGRAM, one_shot_bufferize
from terrace.transforms.canonicalize import canonicalize
from terrace.transforms.cse import cse
from terrace.transforms.memory import deallocate, plan_memory

_AS_UPSTREAM = replace(WHOLE_PROGRAM, whole_program=False, reuse_inputs=False)


def _compare_after(case, module, context, *steps, check_leaks=False):
    Pipeline(*steps).run(module, context)
    interpreter = Interpreter(module, check_leaks=check_leaks)
    try:
        case.compare(lambda *arguments: interpreter.call("main", arguments))
    except AssertionError as fault:
        raise AssertionError(f"after {steps[-1].name}, {fault}") from None


def bufferized(case):
    compilation = case.prepared()
    step = Step(one_shot_bufferize, _AS_UPSTREAM if case.seed % 4 == 3 else WHOLE_PROGRAM)
    _compare_after(case, compilation.module, compilation.context, step)
    return compilation.module, compilation.context


def on_buffers(case):
    """Bufferized, then with frees, and then with the whole plan. A leak is a fault."""
    module, context = bufferized(case)
    _compare_after(case, module.clone(), context, Step(deallocate), check_leaks=True)
    planning = map(Step, (canonicalize, cse, plan_memory))
    _compare_after(case, module, context, *planning, check_leaks=True)
