"""Check every workload on an NVIDIA GPU, time it beside others, and try tiles and stages.

    pip install '.[cuda]' torch torch-mlir transformers     # PyTorch's CUDA build brings Triton.
    python benchmarks/gpu.py [NAME...] [--exported DIR] [--minutes 9] [--json PATH]

Workloads are exported as they are needed, unless `--exported` has them from `export.py`. Inputs
and results stay on the GPU. Every time is the median of whole calls, each with a wait for the GPU
at its end, so Python's share is in all of them. PyTorch's matmuls are cuBLAS, with TF32 off.
Whatever is not reached in time is listed, and makes the exit status 1, as a wrong result does.
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import reference
import torch
from workload import select, to_numpy

import terrace
from terrace import api
from terrace.target import Tuning

TILES = [
    ((128, 128, 32), (2, 2)),
    ((128, 256, 32), (2, 4)),
    ((256, 128, 32), (4, 2)),
    ((128, 128, 64), (2, 2)),
    ((64, 64, 32), (2, 2)),
]
"""A block's rows, columns and terms, and its warps along the rows and the columns."""
STAGES = range(1, 6)
TUNED = ("matmul_f16", "matmul_bf16")


class Card:
    """PyTorch's view of the GPU."""

    has_triton, seconds, most_calls = True, 0.3, 200

    def __init__(self):
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU: this needs one, and PyTorch's CUDA build")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.name, self.device = torch.cuda.get_device_name(), "cuda"

    def wait(self):
        torch.cuda.synchronize()

    def fetch(self, result):
        return to_numpy(torch.as_tensor(self.tensor(result)).cpu())

    def tensor(self, result):
        return result if isinstance(result, np.ndarray) else torch.from_dlpack(result)

    def milliseconds(self, call):
        call(), call()
        self.wait()
        times = []
        while len(times) < self.most_calls and (len(times) < 3 or sum(times) < self.seconds):
            start = time.perf_counter()
            call()
            self.wait()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)


class Trial:
    """One workload, with PyTorch's results on the CPU to compare with."""

    def __init__(self, card, name, workload, options, scratch):
        self.card, self.donate, self.case = card, workload.donate, workload.case(options.tiny)
        self.path = (options.exported or scratch) / f"{name}.mlir"
        if not self.path.exists():
            from export import export

            export(self.case, scratch, name, data=False)
            self.path = scratch / f"{name}.mlir"
        self.inputs = [x.to(card.device) for x in self.case.inputs]
        self.want = [to_numpy(result) for result in self.case.run()]

    def measure(self, call, inputs):
        """The time of a call, or None if it is wrong. Our second call is a graph."""
        for _ in range(2):
            results = call(*(x.clone() for x in inputs))
            results = results if isinstance(results, tuple) else (results,)
            got = [self.card.fetch(result) for result in results]
            if not reference.matches(got, self.want):
                return None
        kept = [x.clone() for x in inputs]
        return self.card.milliseconds(lambda: call(*kept))

    def ours(self, tuning):
        """The time, and the most stages that any kernel got."""
        compilation = api.prepare(self.path, api.Options("cuda", donate=self.donate))
        compilation.context.tuning = tuning
        program = compilation.finish()
        stages = [r.data["stages"] for r in compilation.context.remarks if r.kind == "resources"]
        return self.measure(program, self.inputs), max(stages, default=1)

    @torch.no_grad()
    def pytorch(self):
        module = self.case.module.to(self.card.device)
        return self.card.milliseconds(lambda: module(*self.inputs))

    def triton(self):
        """The best of our tiles, at Triton's usual stage counts."""
        from triton.runtime.errors import OutOfResources
        from triton_matmul import multiply

        times = []
        for tile, warps in TILES[:4]:
            for stages in (3, 4):
                call = functools.partial(multiply, tile=tile, warps=warps, stages=stages)
                try:
                    times.append(self.measure(call, self.inputs))
                except OutOfResources:
                    continue
        return min(filter(None, times), default=None)


def compare(trial, name):
    row = {"terrace": trial.ours(Tuning())[0]}
    row["cuBLAS" if name.startswith("matmul") else "PyTorch"] = trial.pytorch()
    if name in TUNED and trial.card.has_triton:
        row["Triton"] = trial.triton()
    return row


def sweep(trial, tile, warps):
    row = {}
    for stages in STAGES:
        milliseconds, used = trial.ours(Tuning(tile, warps, stages))
        row[f"{stages} stages" + f" (got {used})" * (used != stages)] = milliseconds
    return row


def main(card_type=Card, arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument("--exported", type=Path, help="a folder of NAME.mlir files")
    parser.add_argument("--tiny", action="store_true", help="use the shrunken sizes")
    parser.add_argument("--minutes", type=float, default=9, help="start nothing after this")
    parser.add_argument("--json", type=Path, help="write all times here too")
    options = parser.parse_intermixed_args(arguments)
    card, workloads = card_type(), select(None, options.names)
    deadline = time.monotonic() + 60 * options.minutes
    rows, failures = {}, {}
    with tempfile.TemporaryDirectory() as scratch:

        @functools.lru_cache(maxsize=1)
        def trial(name):
            return Trial(card, name, workloads[name], options, Path(scratch))

        jobs = [(name, name, compare, (name,)) for name in workloads]
        for name in filter(workloads.__contains__, TUNED):
            jobs += [(f"{name} {'x'.join(map(str, t))}", name, sweep, (t, w)) for t, w in TILES]
        print(f"{card.name}: milliseconds")
        for title, name, job, given in jobs:
            if time.monotonic() > deadline:
                failures[title] = "not reached in time"
                continue
            try:
                rows[title] = row = job(trial(name), *given)
            except terrace.Error as error:
                failures[title] = str(error)
                continue
            if wrong := [who for who, taken in row.items() if taken is None]:
                failures[title] = f"wrong results: {', '.join(wrong)}"
            cells = (f"{who} {taken:.3f}" for who, taken in row.items() if taken is not None)
            print(f"{title:<24}", " | ".join(cells), flush=True)
    for title, problem in failures.items():
        print(f"FAILED {title}: {problem}")
    if options.json:
        report = {"version": 1, "card": card.name, "milliseconds": rows, "failures": failures}
        options.json.write_text(json.dumps(report, indent=1))
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
