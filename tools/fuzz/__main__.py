"""Fuzz one of terrace's readers with atheris.

    python tools/fuzz mlir --seconds 600
    python tools/fuzz ptx --runs 2000 --seed 1

Any input may be refused with a `terrace.Error`. Every other exception is a fault, and so is a
`CompilerBugError`, a crash, or an input that takes over 10 CPU-seconds or 4 GB (1 GB for `saved`).
The first input to show each fault is saved, and the run goes on.
"""

import argparse
import importlib
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from pathlib import Path

CPU_SECONDS = 10
MEMORY = 4 << 30
SAVED_MEMORY = 1 << 30
"""A valid file may ask for a global of gigabytes, and the kernel can take 10 s to supply them."""


class Hang(BaseException):
    pass


def on_timer(*_):
    raise Hang(f"no answer after {CPU_SECONDS} CPU-seconds")


def guarded(check, faults):
    """`check`, which saves each input that shows a new fault."""
    from terrace import CompilerBugError, Error

    def attempt(data):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            check(data)
        except (Exception, Hang) as fault:
            signal.setitimer(signal.ITIMER_PROF, 0)
            if isinstance(fault, Error) and not isinstance(fault, CompilerBugError):
                return
            cause = fault.__cause__ or fault
            frames = [(f.filename, f.lineno) for f in traceback.extract_tb(cause.__traceback__)]
            kind = zlib.crc32(repr((frames[-2:], getattr(fault, "kind", ""))).encode())
            if not (path := faults / f"{type(cause).__name__}-{kind:08x}").exists():
                path.write_bytes(data)
                path.with_suffix(".txt").write_text("".join(traceback.format_exception(fault)))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    return attempt


def fuzz(options):
    """Never returns: libFuzzer ends the process."""
    import atheris

    reader = importlib.import_module(f"{options.reader}_reader")
    for number, seed in enumerate(reader.seeds(options.examples)):
        (options.corpus / f"seed-{number}").write_bytes(seed)
    for module in reader.modules():
        instrument(module, atheris)
    warnings.simplefilter("error")
    signal.signal(signal.SIGPROF, on_timer)
    memory = SAVED_MEMORY if options.reader == "saved" else MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    flags = [
        f"-runs={options.runs}" if options.runs else f"-max_total_time={options.seconds}",
        f"-seed={options.seed}",
        f"-artifact_prefix={options.faults}/",
        f"-max_len={reader.LONGEST}",
        f"-rss_limit_mb={memory >> 20}",
        "-timeout=300",
        "-report_slow_units=300",
        "-print_final_stats=1",
    ]
    attempt = guarded(reader.check, options.faults)
    atheris.Setup(["fuzz", str(options.corpus), *flags], attempt, custom_mutator=reader.mutate)
    atheris.Fuzz()


def instrument(module, atheris):
    """Trace the functions of one module. atheris itself does so only for packages, on import."""
    pending = list(vars(module).values())
    for item in pending:
        item = item.fget if isinstance(item, property) else getattr(item, "__func__", item)
        if getattr(item, "__module__", None) != module.__name__:
            continue
        if isinstance(item, type):
            pending += (each for each in vars(item).values() if not isinstance(each, type))
        elif getattr(getattr(item, "__code__", None), "co_filename", "") == module.__file__:
            atheris.instrument_func(item)


def supervise(options):
    """Fuzz in a child process, and sum up."""
    with tempfile.TemporaryDirectory(prefix="terrace-fuzz-") as scratch:
        corpus = options.corpus or Path(scratch, "corpus")
        faults = options.faults or Path(tempfile.mkdtemp(prefix="terrace-faults-"))
        for folder in corpus, faults:
            folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, *sys.argv, "--child", "--corpus", corpus, "--faults", faults]
        environment = {**os.environ, "TERRACE_CACHE_DIR": scratch, "OPENBLAS_NUM_THREADS": "1"}
        start = time.monotonic()
        done = subprocess.run(command, env=environment, capture_output=True)
    log, usage = done.stderr.decode(errors="replace"), resource.getrusage(resource.RUSAGE_CHILDREN)
    runs = re.findall(r"number_of_executed_units: (\d+)", log) or ["no"]
    edges = re.findall(r"cov: (\d+)", log) or ["no"]
    print(
        f"{options.reader}: {runs[-1]} inputs and {edges[-1]} edges in"
        f" {time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time"
    )
    if done.returncode:
        print(log[-3000:])
    for path in sorted(faults.glob("*.txt")):
        print(f"{path.with_suffix('')}:\n{path.read_text()[-1500:]}")
    if done.returncode or any(faults.iterdir()):
        return 1
    faults.rmdir()
    print("no traceback, crash or hang")
    return 0


def main():
    parser = argparse.ArgumentParser(
        "python tools/fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("reader", choices=["mlir", "ptx", "saved"])
    add("examples", nargs="*", type=Path, help="more files to start from")
    add("--seconds", type=int, default=600)
    add("--runs", type=int, help="stop after this many inputs, whatever the time")
    add("--seed", type=int, default=0, help="0 picks one at random")
    add("--corpus", type=Path, help="a folder that keeps the interesting inputs between runs")
    add("--faults", type=Path, help="a folder for the inputs that fail")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    return fuzz(options) if options.child else supervise(options)


sys.exit(main())
