"""A judge of bufferization and memory planning alone, which interprets each of their stages."""

from dataclasses import replace

from terrace.interpreter import Interpreter
from terrace.ir.pipeline import Pipeline, Step
from terrace.transforms.bufferize import WHOLE_PROGRAM, one_shot_bufferize
from terrace.transforms.canonicalize import canonicalize
from terrace.transforms.cse import cse
from terrace.transforms.memory import deallocate, plan_memory

_AS_UPSTREAM = replace(WHOLE_PROGRAM, whole_program=False, reuse_inputs=False)
_ALONE = (
    _AS_UPSTREAM,
    replace(_AS_UPSTREAM, function_boundary_type_conversion="identity-layout-map"),
    replace(_AS_UPSTREAM, function_boundary_type_conversion="fully-dynamic-layout-map"),
    replace(_AS_UPSTREAM, no_analysis_func_filter=("f",), reuse_inputs=True),
    replace(_AS_UPSTREAM, copy_before_write=True),
)


def _compare_after(case, module, context, *steps, check_leaks=False):
    Pipeline(*steps).run(module, context)
    interpreter = Interpreter(module, check_leaks=check_leaks)
    try:
        case.compare(lambda *arguments: interpreter.call("main", arguments))
    except AssertionError as fault:
        raise AssertionError(f"after {steps[-1].name}, {fault}") from None


def bufferized(case):
    """One case in four is bufferized as by `terrace-opt`, with no entry."""
    compilation, options = case.prepared(), WHOLE_PROGRAM
    if case.seed % 4 == 3:
        compilation.context.entry, options = None, _ALONE[case.seed // 4 % len(_ALONE)]
    step = Step(one_shot_bufferize, options)
    _compare_after(case, compilation.module, compilation.context, step)
    return compilation.module, compilation.context


def on_buffers(case):
    """Bufferized, then with frees, and then with the whole plan. A leak is a fault."""
    module, context = bufferized(case)
    _compare_after(case, module.clone(), context, Step(deallocate), check_leaks=True)
    planning = map(Step, (canonicalize, cse, plan_memory))
    _compare_after(case, module, context, *planning, check_leaks=True)
