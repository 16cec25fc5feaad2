"""`terrace bench`: time a compilation and calls of its program."""

import argparse
import statistics
import time

from terrace.cli import flags

_EXAMPLES = """terrace bench model.mlir
terrace bench model.mlir --inputs in.npz --threads 1 --seconds 5"""
_FEWEST_CALLS = 3


def register(commands: flags.Commands) -> None:
    summary = "time a program's compilation and its calls"
    parser = flags.command(commands, "bench", summary, _EXAMPLES, execute)
    flags.add_calling(parser)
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

    start = time.perf_counter()
    with progress("reading"):
        compilation = flags.prepare(options)
    reading = time.perf_counter() - start
    with arrays.inputs(compilation.signature, options) as arguments:
        start = time.perf_counter()
        with progress("compiling") as shown:
            compilation.lower([shown])
            program = compilation.link()
        print(f"compile     {_duration(reading + time.perf_counter() - start)}", flush=True)
        written = [p for p in program.signature.parameters if p.is_donated or p.is_buffer]
        originals = [(arguments[p.index], arguments[p.index].copy()) for p in written]

        def timed_call() -> float:
            for argument, original in originals:  # So that every call does the same work.
                argument[...] = original
            start = time.perf_counter()
            program(*arguments)
            return time.perf_counter() - start

        print(f"first call  {_duration(timed_call())}", flush=True)
        times: list[float] = []
        end = time.perf_counter() + options.seconds
        while len(times) < _FEWEST_CALLS or time.perf_counter() < end:
            times.append(timed_call())
    print(f"median      {_duration(statistics.median(times))} (of {len(times)} calls)")
    print(f"fastest     {_duration(min(times))}")
