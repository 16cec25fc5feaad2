"""Judge a range of generated programs. From the `tests` folder:

    python -m generated.hunt --seeds 0 500              # Report each seed that fails.
    python -m generated.hunt --seeds 17 18 --save DIR   # Reduce it, into DIR/17.mlir and 17.npz.

The programs run in another process, so a crash or a hang is reported with its seed like any other
failure. The exit status is 1 if there was one.
"""

import argparse
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import terrace
from generated import aliasing, compiled, kernels, loops, models, pipelined, stages, upstream
from terrace import api, reduce
from terrace.cli import arrays
from terrace.reduce.isolation import isolated

_JOINED = 25


def joined_models(seed):
    seeds = range(seed * _JOINED, (seed + 1) * _JOINED)
    return upstream.joined(map(models.generate, seeds), seed)


GENERATORS = {
    "models": models.generate,
    "large-models": models.generate_large,
    "graphs": models.generate_graph,
    "joined-models": joined_models,
    "aliasing": aliasing.generate,
    "kernels": kernels.generate,
    "faulty-kernels": kernels.generate_faulty,
    "upstream-kernels": partial(kernels.generate, for_upstream=True),
    "loops": loops.generate,
}
JUDGES = {
    "cpu": compiled.on_cpu,
    "cuda-sim": compiled.on_simulator,
    "buffers": stages.on_buffers,
    "pipelined": pipelined.on_pipelined,
    "mlir-runner": upstream.on_mlir_runner,
}
_INVALID = "the program itself is wrong"
_SECONDS = 300
_MOST_FAILURES = 20
_SEEDS_A_PROCESS = 1_000


def verdict(judge, case):
    """What is wrong, in one line; or None."""
    try:
        _ = case.expected
    except terrace.Error as error:
        return f"{_INVALID}: {error.message}"
    try:
        judge(case)
    except terrace.Error as error:
        return f"{type(error).__name__}: {error.message}"
    except AssertionError as error:
        return " ".join(str(error).split()) or traceback.format_exc().splitlines()[-3]
    except Exception as error:
        return repr(error)
    return None


def hunt(generate, judge, seeds, report=lambda seed, problem: None):
    """The problem of each seed that has one. `report` hears of every seed, as it is judged."""
    problems, left = {}, list(seeds)

    def record(problem):
        report(seed := left.pop(0), problem)
        if problem:
            problems[seed] = problem

    def work():
        return (verdict(judge, generate(seed)) for seed in left[:_SEEDS_A_PROCESS])

    while left:
        if accident := isolated(work, _SECONDS, record).accident:
            record(f"the process {accident}")
    return problems


def reduced(judge, case):
    """A smaller case, with one call, that the judge still fails with the same first word."""

    def first_word(case):
        return hunt(lambda _: case, judge, [0]).get(0, "").removeprefix("the ").split()[:1]

    def as_case(small):
        tolerances = [loosest] * len(small.entry.function_type.results)
        calls, text = [small.arguments], str(small.module)
        return replace(case, text=text, calls=calls, tolerances=tolerances, donate=small.donate)

    loosest = max((each for each in case.tolerances or () if each is not None), default=None)
    wanted, entry = first_word(case), api.choose_entry(case.module, "main")
    starts = [reduce.Case.of(case.module, entry, call, case.donate) for call in case.calls]
    for start in starts:
        if first_word(as_case(start)) == wanted:
            return as_case(reduce.shrink(start, lambda small: first_word(as_case(small)) == wanted))
    return case


def save(case, stem):
    flags = ["--strict"] * case.strict + [f"--donate {index}" for index in case.donate]
    stem.with_suffix(".mlir").write_text(f"// terrace check {' '.join(flags)}\n{case.text}\n")
    arrays.write(stem.with_suffix(".npz"), {f"arg{i}": x for i, x in enumerate(case.calls[0])})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(".")[0])
    parser.add_argument("--programs", choices=GENERATORS, default="models")
    parser.add_argument("--on", choices=JUDGES, default="cpu")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 200], metavar=("FIRST", "END"))
    parser.add_argument("--save", type=Path, metavar="DIR", help="reduce failures, into here")
    options = parser.parse_args()
    generate, judge = GENERATORS[options.programs], JUDGES[options.on]
    seeds, failed = range(*options.seeds), []

    def report(seed, problem):
        if problem:
            print(f"seed {seed}: {problem[:300]}", flush=True)
            failed.append(seed)
            if len(failed) == _MOST_FAILURES:
                raise SystemExit(f"stopped after {len(failed)} failures")
        if (seed + 1) % 100 == 0:
            print(f"done up to seed {seed + 1}", flush=True)

    hunt(generate, judge, seeds, report)
    for seed in failed if options.save else ():
        options.save.mkdir(parents=True, exist_ok=True)
        save(reduced(judge, generate(seed)), options.save / str(seed))
    print(f"{len(failed)} of {len(seeds)} programs failed")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
