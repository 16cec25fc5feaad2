"""Judges that take a case down a whole road, and compare it with the interpreter."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np

from generated.guards import Guards
from terrace import target
from terrace.comparison import difference
from terrace.interpreter import Interpreter
from terrace.transforms.layout import streaming

_SMALL_L2 = 16 << 10
_MOST_INTERPRETED = 1_500
"""Elements of a case's arguments, above which its vector code is too slow to interpret."""
_FEWEST_SHARED = 2_000
"""Elements below which no number of cores makes several tasks."""


def _elements(case):
    return sum(array.size for array in (*case.calls[0], *case.expected[0]))


def machine(case):
    """Mostly this CPU, but often with other cores, or with caches that small tensors overflow."""
    rng = random.Random(f"machine {case.seed}")
    chosen = target.host()
    if rng.random() < 0.2:
        other = target.PRESETS[rng.choice(sorted(target.PRESETS))]
        chosen = other if other.runs_on(chosen) or _elements(case) < _MOST_INTERPRETED else chosen
    if rng.random() < 0.3:
        chosen = replace(chosen, l1_bytes=rng.choice([1, 4]) << 10, l2_bytes=_SMALL_L2)
    return replace(chosen, cores=rng.choice([1, 2, 3, 8, 64]))


def _lowered(case, machine):
    compilation = case.prepared(threads=1)
    compilation.context.chosen_target = machine
    cached = 256 if machine.l2_bytes == _SMALL_L2 else streaming._CACHED_BYTES
    with mock.patch.object(streaming, "_CACHED_BYTES", cached):
        compilation.lower()
    return compilation


def on_cpu(case):
    """Between guard pages, on 1, 2 and 5 threads. Code for a foreign CPU is interpreted."""
    chosen, guards = machine(case), Guards()
    compilation = _lowered(case, chosen)
    if not chosen.runs_on(target.host()):
        interpreter = Interpreter(compilation.module, check_leaks=True)
        case.compare(lambda *arguments: interpreter.call("main", arguments))
        return
    with guards.installed():
        program = compilation.link()
    for guards.at_end, guards.threads in (True, 1), (False, 2):
        case.provoke(program, guards.place)
        case.compare(program, guards.place)
    guards.at_end, shapes = True, iter(case.expected)

    def into_given_results(*arguments):
        out = tuple(guards.place(np.ones_like(want), True) for want in next(shapes))
        return program(*arguments, out=out if len(out) != 1 else out[0])

    case.compare(into_given_results, guards.place)
    if guards.most_tasks > 1 or _elements(case) >= _FEWEST_SHARED:
        _compare_thread_counts(case, program, guards, chosen)
    assert not guards.overrun, "the code wrote just outside a buffer"


def _compare_thread_counts(case, program, guards, chosen):
    """On inputs that round, neither the threads nor the cores compiled for may change a bit."""
    noise = np.random.default_rng(case.seed)
    arguments = [
        x if x.dtype.kind in "bi" else np.asarray(x * noise.uniform(0.5, 1, x.shape), x.dtype)
        for x in case.calls[0]
    ]
    runs = [(program, 1), (program, 2), (program, 5)]
    if case.seed % 4 == 0:
        with guards.installed():
            runs.append((_lowered(case, replace(chosen, cores=chosen.cores % 8 + 4)).link(), 3))
    first = None
    for each, guards.threads in runs:
        results = case.results(each, arguments, guards.place)
        first = first or results
        for i, problem in enumerate(
            difference(*pair, 0) for pair in zip(results, first, strict=True)
        ):
            assert not problem, f"on {guards.threads} threads, not 1, result {i} {problem}"


def on_simulator(case):
    """For sm_80, or for sm_90 with one of its kinds of kernel."""
    rng = random.Random(f"gpu {case.seed}")
    arch = rng.choice(["sm_80", "sm_90"])
    kernel = rng.choice(target.KERNELS) if arch == "sm_90" and rng.random() < 0.5 else None
    program = case.prepared("cuda-sim", arch=arch, kernel=kernel).finish()
    case.provoke(program)
    case.compare(program)
