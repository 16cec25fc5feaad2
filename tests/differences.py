"""Compare what generated tensor programs mean with what they do on buffers.

    python tests/differences.py --count 5000

A program that differs is reduced and printed. The exit status is 1 if any does.
"""

import argparse
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from generated_programs import tensor_program

import terrace
from terrace import api
from terrace.dialects import func
from terrace.interpreter import Interpreter
from terrace.ir.dominance import Dominance
from terrace.ir.pipeline import Pipeline, Step
from terrace.ir.rewrite import is_dead
from terrace.ir.verifier import verify
from terrace.transforms.bufferize import WHOLE_PROGRAM, one_shot_bufferize
from terrace.transforms.canonicalize import canonicalize
from terrace.transforms.cse import cse
from terrace.transforms.memory import deallocate, plan_memory
from terrace.transforms.symbol_dce import symbol_dce

INPUTS = range(3)
_SHAPED = "scf.", "func.", "tensor.", "linalg.", "vector.", "bufferization.", "arith.select"
AS_UPSTREAM = replace(WHOLE_PROGRAM, whole_program=False, reuse_inputs=False)


def _compare(program, expected, call):
    """Arguments that are not donated are read-only arrays, so a write to one is a fault."""
    for k, wanted in zip(INPUTS, expected, strict=True):
        arguments = program.arguments(k)
        results = call(arguments)
        kept = [p for p in range(3, len(arguments)) if p not in program.donated]
        for position, (found, right) in enumerate(zip(results, wanted, strict=True)):
            assert np.array_equal(found, right), f"result {position} differs for k = {k}"
            others = [*results[:position], *(arguments[p] for p in kept)]
            assert not any(np.shares_memory(found, other) for other in others), "shared result"
        assert all(np.array_equal(arguments[p], program.arguments(k)[p]) for p in kept), "written"


def _stages(program, module, options, native):
    """Each stage's name, and a function that makes something to call."""
    compilation = api.prepare(module, api.Options(donate=tuple(program.donated)))

    def after(source, *steps, check_leaks=False):
        Pipeline(*steps).run(source, compilation.context, verify_each=False)
        verify(source)
        return partial(Interpreter(source, check_leaks=check_leaks).call, "main")

    buffers = compilation.module
    yield "bufferized", lambda: after(buffers, Step(one_shot_bufferize, options))
    yield "freed", lambda: after(buffers.clone(), Step(deallocate), check_leaks=True)
    planning = map(Step, (canonicalize, cse, plan_memory))
    yield "planned", lambda: after(buffers, *planning, check_leaks=True)

    def compiled():
        made = terrace.compile(module, donate=program.donated)
        return lambda given: made(*given)

    if native:
        yield "cpu", compiled


def difference(program, options=WHOLE_PROGRAM, native=False, last=None):
    """The first stage that fails or changes a result, and how; or None."""
    module = terrace.parse(program.text)
    on_tensors = Interpreter(module)
    expected = [on_tensors.call("main", program.arguments(k)) for k in INPUTS]
    for stage, make in _stages(program, module, options, native):
        try:
            _compare(program, expected, make())
        except (terrace.Error, AssertionError) as fault:
            return stage, str(fault)
        if stage == last:
            break
    return None


def _bypassed(module, position, choice):
    """A copy in which the users of an op take earlier values of the same types, if any."""
    module = module.clone()
    op, dominance = module.walk()[position], Dominance()
    function = op.enclosing(func.Func)
    earlier = [v for each in function.walk() for v in each.values if dominance.dominates(v, op)]
    for result in op.values:
        pool = [*op.operands, *function.body.entry.arguments, *earlier]
        for value in [value for value in pool if value.type == result.type][choice:][:1]:
            result.replace_uses(value)
    if not any(result.uses for result in op.values):
        op.erase()
    for scalar in reversed(module.walk()):  # A dead op on tensors may be what goes wrong.
        if scalar.name.startswith(("arith.", "affine.")) and is_dead(scalar):
            scalar.erase()
    symbol_dce(module)
    return module


def reduced(program, options, native):
    """A shorter program that still fails by the same stage."""
    (stage, _), module = difference(program, options, native), terrace.parse(program.text)
    for choice, kinds in (0, ("scf.", "func.")), (0, _SHAPED), (1, _SHAPED), (0, _SHAPED):
        position = len(ops := module.walk())
        while position := min(position, len(ops)) - 1:
            if ops[position].values and ops[position].name.startswith(kinds):
                simpler = _bypassed(module, position, choice)
                if len(simpler.walk()) < len(ops):
                    candidate = program._replace(text=str(simpler))
                    with suppress(terrace.Error):  # It is no longer a valid program.
                        if difference(candidate, options, native, last=stage):
                            module, program, ops = simpler, candidate, simpler.walk()
    return program


def options_for(seed):
    return AS_UPSTREAM if seed % 4 == 3 else WHOLE_PROGRAM


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cpu-every", type=int, default=25, help="compile every Nth natively")
    parser.add_argument("--reduce", type=int, default=1, help="how many failures to reduce")
    given, failures = parser.parse_args(), 0
    for seed in range(given.first, given.first + given.count):
        native = given.cpu_every > 0 and seed % given.cpu_every == 0
        program, options = tensor_program(seed), options_for(seed)
        if found := difference(program, options, native):
            print(f"seed {seed}, {found[0]}: {found[1].splitlines()[0]}", flush=True)
            if (failures := failures + 1) <= given.reduce:
                program = reduced(program, options, native)
                fault = difference(program, options, native)[1]
                print(f"// donated: {program.donated}\n{program.text}\n{fault}", flush=True)
        if (done := seed - given.first + 1) % 250 == 0 and done < given.count:
            print(f"{failures} of {done} so far", file=sys.stderr)
    print(f"{failures} of {given.count} programs differ")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
