"""`terrace bench`: time a compilation and calls of its program."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from terrace.cli import files, flags
from terrace.cli.process import interruptible

if TYPE_CHECKING:
    from terrace.api import Compilation
    from terrace.comparison import Array
    from terrace.profile.work import Work
    from terrace.program import Program

_EXAMPLES = """terrace bench model.mlir
terrace bench model.mlir --inputs in.npz --threads 1 --seconds 5"""
_FEWEST_CALLS = 3


def register(commands: flags.Commands) -> None:
    summary = "time a program's compilation, its calls and each kernel"
    parser = flags.command(commands, "bench", summary, _EXAMPLES, execute)
    flags.add_calling(parser)
    flags.keep_saved_options(parser)
    parser.add_argument(
        "--seconds",
        type=flags.at_least(0, float),
        default=1.0,
        metavar="S",
        help="for how long to keep calling (default: 1)",
    )


def _duration(seconds: float) -> str:
    for unit, scale in ("s", 1.0), ("ms", 1e-3):
        if seconds >= scale:
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds * 1e6:.4g} us"


def execute(options: argparse.Namespace) -> None:
    from terrace.cli import arrays
    from terrace.cli.progress import progress
    from terrace.profile.work import WorkCounter
    from terrace.program import Program

    start, counter = time.perf_counter(), WorkCounter()
    with progress("reading"):  # Text goes through the passes, even if its program is cached.
        found = files.recall(options) if files.is_saved(options) else files.prepare(options)
    reading = time.perf_counter() - start
    with arrays.inputs(found.signature, options) as arguments:
        start = time.perf_counter()
        with progress("compiling") as shown:
            program = found if isinstance(found, Program) else found.finish([shown, counter])
        title = "load" if program is found else "compile"
        print(f"{title:12}{_duration(reading + time.perf_counter() - start)}", flush=True)
        timed_call = _timer(program, arguments)
        with interruptible():
            print(f"first call  {_duration(timed_call(program))}", flush=True)
            times = [timed_call(program) for _ in _turns(options.seconds)]
        print(f"median      {_duration(statistics.median(times))} (of {len(times)} calls)")
        print(f"fastest     {_duration(min(times))}", flush=True)
        if program.target == "cpu":
            if isinstance(found, Program):  # A profile takes a build of its own.
                with progress("compiling") as shown:
                    found = files.prepare(options)
                    found.lower([shown, counter])
            _profile(found, counter.work, timed_call, options.seconds / 2)


def _timer(program: "Program", arguments: "Sequence[Array]") -> "Callable[[Program], float]":
    """Times one call of any build of `program`. Each starts from the arguments as they are now."""
    written = [p.index for p in program.signature.parameters if p.is_donated or p.is_buffer]
    originals = {index: arguments[index].copy() for index in written}

    def timed_call(build: "Program") -> float:
        for index, original in originals.items():
            arguments[index][...] = original
        start = time.perf_counter()
        build(*arguments)
        return time.perf_counter() - start

    return timed_call


def _turns(seconds: float) -> Iterator[None]:
    end, count = time.perf_counter() + seconds, 0
    while count < _FEWEST_CALLS or time.perf_counter() < end:
        count += 1
        yield


def _profile(
    compilation: "Compilation",
    work: "Mapping[str, Work]",
    call: "Callable[[Program], float]",
    seconds: float,
) -> None:
    from terrace.profile.kernels import Profiler, table
    from terrace.profile.peaks import Peaks

    profiler = Profiler(compilation, work)
    with interruptible():
        for _ in _turns(seconds):
            call(profiler.program)
            profiler.record()
    if rows := profiler.rows():
        peaks = Peaks(compilation.context.target, profiler.threads)
        threads = f"{profiler.threads} thread{'s' * (profiler.threads != 1)}"
        print(f"in kernels  {_duration(sum(row.seconds for row in rows))}")
        print(f"FMA peak    {peaks.operations / 1e9:.1f} GFLOP/s of f32 on {threads}", end="\n\n")
        print(*table(rows, peaks), sep="\n")
