"""Compare compiled random programs with the interpreter. From the `tests` folder:

python -m generated.hunt --seeds 0 500             # Report each seed that fails.
python -m generated.hunt --seeds 17 18 --save DIR  # Write 17.mlir and 17.npz, for terrace check.
"""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from generated.program import DTYPES, Program
from generated.steps import STEPS

import terrace
from terrace import api, interpreter

ARCHES = ["x86-64", "avx2", "avx512", "neon"]


@dataclass
class Case:
    text: str
    arguments: list
    tolerances: list
    """For each result, the largest absolute error allowed."""
    options: dict
    """For `terrace.compile`. Code for a named `arch` is run by the interpreter."""


def generate(seed, target="cpu"):
    rng = random.Random(seed)
    element = rng.choice(["f32"] * 12 + list(DTYPES))
    most_elements = rng.choice([40, 400, 400, 4_000, 4_000, 40_000, 200_000])
    p = Program(rng, most_elements, rng.choice([0, 0, 0, 0.3, 1]), element)
    wanted = rng.choice([1, 2, 3, 4, 6, 9])
    while len(p.made) <= wanted:
        rng.choices(list(STEPS), list(STEPS.values()))[0](p)
    text, results = p.finish()

    options = {"threads": rng.choice([1, 2, 3]), "strict": rng.random() < 0.25}
    if most_elements <= 400 and rng.random() < 0.2:
        options["arch"] = rng.choice(ARCHES)
    if target != "cpu":
        options = {"target": target, "strict": options["strict"]}
    if rng.random() < 0.2:
        options["donate"] = [i for i in range(len(p.arguments)) if rng.random() < 0.5]
    # Strict code must also round as the interpreter does, which whole numbers would not show.
    is_fractional = options["strict"] and not any(t.rounded for t in p.made)
    has_nan = not p.needs_finite and rng.random() < 0.1
    noise, arguments = np.random.default_rng(seed), []
    for tensor, data in p.arguments:
        if tensor.is_float and is_fractional:
            data = np.asarray(data * noise.uniform(0.5, 1, data.shape)).astype(data.dtype)
        if tensor.is_float and has_nan and data.size:
            data.flat[rng.randrange(data.size)] = np.nan
        arguments.append(data)
    tolerances = [
        64 * float(ml_dtypes.finfo(DTYPES[t.element]).eps) * max(t.bound, 1) if t.rounded else 0
        for t in results
    ]
    return Case(text, arguments, tolerances, options)


def _compiled_results(case):
    arguments = [argument.copy() for argument in case.arguments]
    module = terrace.parse(case.text)
    if "arch" in case.options:
        compilation = api.prepare(module, api.Options(**case.options))
        compilation.lower(())
        return interpreter.run(compilation.module, "main", arguments, check_leaks=True), arguments
    results = terrace.compile(module, **case.options)(*arguments)
    return results if isinstance(results, tuple) else [results], arguments


def compare(case):
    """Assert that the compiled program is right, and leaves alone what was not donated."""
    expected = interpreter.run(terrace.parse(case.text), "main", case.arguments)
    results, arguments = _compiled_results(case)
    for i, (got, want, tolerance) in enumerate(
        zip(results, expected, case.tolerances, strict=True)
    ):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"result {i}"
        if want.dtype.kind in "bi":
            np.testing.assert_array_equal(got, want, f"result {i}")
        else:
            wide = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol=0, atol=tolerance, err_msg=f"result {i}")
    for i, (after, before) in enumerate(zip(arguments, case.arguments, strict=True)):
        if i not in case.options.get("donate", ()):
            assert after.tobytes() == before.tobytes(), f"argument {i} was changed"


def save(case, stem):
    stem.with_suffix(".mlir").write_text(case.text)
    stored = [x.view(np.uint16) if x.dtype == DTYPES["bf16"] else x for x in case.arguments]
    np.savez(stem.with_suffix(".npz"), **{f"arg{i}": x for i, x in enumerate(stored)})


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with the interpreter.")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 200], metavar=("FIRST", "END"))
    parser.add_argument("--save", type=Path, metavar="DIR", help="write failing programs here")
    parser.add_argument("--target", choices=["cpu", "cuda-sim"], default="cpu")
    options = parser.parse_args()
    failures = 0
    for seed in range(*options.seeds):
        case = generate(seed, options.target)
        try:
            compare(case)
        except (AssertionError, terrace.Error) as error:
            failures += 1
            print(f"seed {seed} {case.options}: {' '.join(str(error).split())[:300]}", flush=True)
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
                save(case, options.save / str(seed))
    print(f"{failures} of {len(range(*options.seeds))} programs failed")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
