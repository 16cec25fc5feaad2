"""Measure what terrace costs beside its kernels, with the target beside each figure.

    python benchmarks/overheads.py --exports DIR            # The folder that run.py keeps.
    python benchmarks/overheads.py --exports DIR call warm  # Only some.

Each compilation runs in a fresh process, and its time includes importing terrace. Models that
the folder lacks are exported, which needs requirements.txt. The exit status is 1 if a target
is missed.
"""

from __future__ import annotations

import argparse
import importlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import report

MODELS = "mlp", "resnet18", "bert", "gpt2"
LAYERS = 6
TRIVIAL = """func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %sum = arith.addf %a, %b : tensor<4xf32>
  return %sum : tensor<4xf32>
}"""


class Figure(NamedTuple):
    measure: str
    result: str
    target: str
    is_met: bool


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compile_seconds(mlir: Path, cache: str) -> float:
    os.environ["TERRACE_CACHE_DIR"] = cache
    start = time.perf_counter()
    import terrace

    terrace.compile(mlir)
    return time.perf_counter() - start


def cold_seconds(mlir: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return fresh(compile_seconds, mlir, cache)


def save(mlir: Path, saved: Path) -> None:
    import terrace

    terrace.compile(mlir).save(saved)


def load_seconds(saved: Path) -> float:
    """With an empty cache, and with all that `terrace.load` imports except NumPy."""
    importlib.import_module("numpy")
    with tempfile.TemporaryDirectory() as os.environ["TERRACE_CACHE_DIR"]:
        start = time.perf_counter()
        import terrace

        terrace.load(saved)
        return time.perf_counter() - start


def import_seconds() -> float:
    start = time.perf_counter()
    importlib.import_module("terrace")
    seconds = time.perf_counter() - start
    return math.inf if "torch" in sys.modules else seconds


def count_kernels(mlir: Path) -> int:
    from terrace import api
    from terrace.dialects import gpu

    compilation = api.prepare(mlir, api.Options())
    compilation.lower()
    return len(compilation.module.find(gpu.Module))


def export_model(folder: Path, name: str, layers: int | None) -> None:
    from catalog import WORKLOADS, gpt2
    from export import export
    from workload import Workload

    narrow = (128, layers, 4, 128, 1000)
    workload = Workload("model", gpt2, narrow, narrow) if layers else WORKLOADS[name]
    export(workload.case(), folder, name)


def exported(folder: Path, name: str, layers: int | None = None) -> Path:
    """A model of the catalog, or with `layers` a narrow GPT-2."""
    mlir = folder / f"{name}.mlir"
    if not (mlir.exists() and mlir.with_suffix(".npz").exists()):
        fresh(export_model, folder, name, layers)
    return mlir


def call(args: argparse.Namespace) -> Iterator[Figure]:
    import numpy as np

    import terrace

    ones = np.ones(4, np.float32)
    once = partial(terrace.compile(terrace.parse(TRIVIAL)), ones, ones)
    micros = statistics.median(timeit.repeat(once, number=1000, repeat=21)) * 1e3
    yield Figure("A call of a trivial program", f"{micros:.1f} µs", "at most 10 µs", micros <= 10)


def warm(args: argparse.Namespace) -> Iterator[Figure]:
    for name in args.models:
        mlir = exported(args.exports, name)
        with tempfile.TemporaryDirectory() as cache:
            _, *again = (fresh(compile_seconds, mlir, cache) for _ in range(4))
        start, buffer = time.perf_counter(), bytearray(1 << 20)
        with mlir.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        seconds, limit = statistics.median(again), 1 + time.perf_counter() - start
        measure, target = f"Warm compile of `{name}`", f"at most {limit:.2f} s (1 s + reading)"
        yield Figure(measure, f"{seconds:.2f} s", target, seconds <= limit)


def load(args: argparse.Namespace) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        fresh(save, exported(args.exports, "gpt2"), saved := Path(folder, "gpt2.terrace"))
        seconds = statistics.median(fresh(load_seconds, saved) for _ in range(7))
        measure = f"Loading a saved `gpt2` of {saved.stat().st_size / 1e6:.0f} MB"
    yield Figure(measure, f"{seconds:.2f} s", "at most 0.3 s", seconds <= 0.3)


def startup(args: argparse.Namespace) -> Iterator[Figure]:
    seconds = statistics.median(fresh(import_seconds) for _ in range(7))
    yield Figure("`import terrace`", f"{seconds:.3f} s", "at most 0.3 s, no torch", seconds <= 0.3)


def threads(args: argparse.Namespace) -> Iterator[Figure]:
    import numpy as np

    import terrace

    for name in args.models:
        mlir = exported(args.exports, name)
        programs = [terrace.compile(mlir, threads=count) for count in (1, 2)]
        with np.load(mlir.with_suffix(".npz")) as arrays:
            inputs = [arrays[f"arg{p.index}"] for p in programs[0].signature.parameters]
        times: list[list[float]] = [[], []]
        end = time.perf_counter() + args.seconds
        # In turns, so that a change in the machine's speed hits both. A turn's first call is
        # dropped, since it wakes the pool and fills the caches.
        while not times[0] or time.perf_counter() < end:
            for program, found in zip(programs, times, strict=True):
                found += timeit.repeat(partial(program, *inputs), number=1, repeat=4)[1:]
        gain = statistics.median(times[0]) / statistics.median(times[1])
        measure = f"Two threads against one on `{name}`"
        yield Figure(measure, f"{gain:.2f} times", "at least 1.8 times", gain >= 1.8)


def depth(args: argparse.Namespace) -> Iterator[Figure]:
    files = [exported(args.exports, f"gpt2_narrow_{n}", n) for n in (LAYERS, 10 * LAYERS)]
    title = f"A narrow GPT-2 of {10 * LAYERS} layers against {LAYERS}"
    few, many = (fresh(count_kernels, mlir) for mlir in files)
    yield Figure(f"{title}: kernels", f"{many} against {few}", "the same", few == many)
    short, long = map(cold_seconds, files)
    result = f"{long / short:.1f} times ({long:.1f} s, {short:.1f} s)"
    yield Figure(f"{title}: cold compile", result, "at most 4 times", long <= 4 * short)


MEASURES = {each.__name__: each for each in (call, startup, warm, load, threads, depth)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("measures", nargs="*", default=list(MEASURES), help=f"default: {' '.join(MEASURES)}")
    add("--exports", type=Path, help="keep exports here, and reuse them")
    add("--models", type=lambda text: text.split(","), default=MODELS, help="default: all four")
    add("--seconds", type=float, default=3, help="timing budget of one model's threads")
    args = parser.parse_intermixed_args()
    if unknown := sorted({*args.measures} - {*MEASURES} | {*args.models} - {*MODELS}):
        parser.error(f"unknown: {', '.join(unknown)}; known: {', '.join([*MEASURES, *MODELS])}")
    with tempfile.TemporaryDirectory() as scratch:
        args.exports = args.exports or Path(scratch)
        os.environ["TERRACE_CACHE_DIR"] = scratch
        figures = [figure for name in args.measures for figure in MEASURES[name](args)]
    lines = [[*figure[:3], "yes" if figure.is_met else "**no**"] for figure in figures]
    print(report.table(["Measure", "Result", "Target", "Met"], lines))
    return int(not all(figure.is_met for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
