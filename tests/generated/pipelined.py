"""A judge of software pipelining alone, which interprets each way of doing it."""

from terrace.interpreter import Interpreter
from terrace.ir.pipeline import Context, Pipeline, Step
from terrace.transforms.pipelining import Options, given, pipeline_loops


def _compare_after(case, step):
    module, context = case.module.clone(), Context(saves_bugs=False)
    Pipeline(step).run(module, context)
    interpreter = Interpreter(module)
    try:
        case.compare(lambda *arguments: interpreter.call("main", arguments))
    except AssertionError as fault:
        raise AssertionError(f"after {step.name}, {fault}") from None
    return context.remarks


def on_pipelined(case):
    """With the given schedules, and with found ones of 2 to 5 stages, whose remarks it gives."""
    options = given.Options(no_epilogue_peeling=case.seed % 3 == 0)
    _compare_after(case, Step(given.expand_given_schedules, options))
    return _compare_after(case, Step(pipeline_loops, Options(2 + case.seed % 4)))
