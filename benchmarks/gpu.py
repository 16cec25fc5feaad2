"""Check every workload on an NVIDIA GPU, time it beside others, and try tiles and stages.

    pip install '.[cuda]' torch torch-mlir transformers     # PyTorch's CUDA build brings Triton.
    python benchmarks/gpu.py [NAME...] [--exported DIR] [--minutes 9] [--json PATH]

Workloads are exported as they are needed, unless `--exported` has them from `export.py`. Inputs
and results stay on the GPU. Every time is the median of whole calls, each with a wait for the GPU
at its end, so Python's share is in all of them. PyTorch's matmuls are cuBLAS, with TF32 off.

On an H100 the f16 and bf16 matmuls and attention also run as each kind of kernel, and the tiles are
those for TMA. `python benchmarks/gpu.py gpu` takes only these. Run that once with `--tiny` under
`compute-sanitizer`, too.

Whatever is not reached in time is listed, and makes the exit status 1, as a wrong result does.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import reference
import torch
from workload import Workload, kernel, select, to_numpy

import terrace
from terrace import api
from terrace.target import KERNELS, Tuning

TILES = [
    ((128, 128, 32), (2, 2)),
    ((128, 256, 32), (2, 4)),
    ((256, 128, 32), (4, 2)),
    ((128, 128, 64), (2, 2)),
    ((64, 64, 32), (2, 2)),
]
"""A block's rows, columns and terms, and its warps along the rows and the columns."""
TMA_TILES = [((128, 256, 64), (8, 1)), ((256, 128, 64), (8, 1)), ((128, 128, 64), (8, 1))]
"""For sm_90. Only Triton is told the warps."""
STAGES = range(1, 6)
TUNED = ("matmul_f16", "matmul_bf16")


def attention(batch, heads, length, size, dtype, is_causal):
    inputs = (torch.randn(batch, heads, length, size).to(dtype) for _ in range(3))
    attend = torch.nn.functional.scaled_dot_product_attention
    return kernel(lambda q, k, v: attend(q, k, v, is_causal=is_causal), *inputs)


ATTENTION = {
    f"{'causal_' * is_causal}attention_{name}": Workload(
        "gpu", attention, (2, 16, 4096, size, dtype, is_causal), (1, 2, 70, 16, dtype, is_causal)
    )
    for name, dtype, size in [("f16", torch.float16, 64), ("bf16", torch.bfloat16, 128)]
    for is_causal in (False, True)
}


class Card:
    """PyTorch's view of the GPU."""

    has_triton, seconds, most_calls = True, 0.3, 200

    def __init__(self):
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU: this needs one, and PyTorch's CUDA build")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.name, self.device = torch.cuda.get_device_name(), "cuda"
        self.is_hopper = torch.cuda.get_device_capability() == (9, 0)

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
        from triton_matmul import multiply, multiply_through_maps

        choices, times = [(multiply, *each) for each in TILES[:4]], []
        if self.card.is_hopper:
            is_aligned = all(x.shape[1] % 8 == 0 for x in self.inputs)
            functions = [multiply, multiply_through_maps][: 1 + is_aligned]
            choices += [(function, *each) for function in functions for each in TMA_TILES]
        for (function, tile, warps), stages in itertools.product(choices, (3, 4)):
            call = functools.partial(function, tile=tile, warps=warps, stages=stages)
            with contextlib.suppress(OutOfResources):
                times.append(self.measure(call, self.inputs))
        return min(filter(None, times), default=None)


def compare(trial, name):
    row = {"terrace": trial.ours(Tuning())[0]}
    row["cuBLAS" if name.startswith("matmul") else "PyTorch"] = trial.pytorch()
    if name in TUNED and trial.card.has_triton:
        row["Triton"] = trial.triton()
    return row


def kinds(trial):
    return {kind: trial.ours(Tuning(kernel=kind))[0] for kind in KERNELS}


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
    card, names = card_type(), options.names
    others = [name for name in names if name not in ATTENTION]
    workloads = select(None, others) if others or not names else {}
    workloads |= {n: w for n, w in ATTENTION.items() if not names or {n, w.group} & {*names}}
    deadline = time.monotonic() + 60 * options.minutes
    rows, failures = {}, {}
    with tempfile.TemporaryDirectory() as scratch:

        @functools.lru_cache(maxsize=1)
        def trial(name):
            return Trial(card, name, workloads[name], options, Path(scratch))

        jobs = [(name, name, compare, (name,)) for name in workloads]
        for name in workloads:
            if card.is_hopper and name in (*TUNED, *ATTENTION):
                jobs.append((f"{name} kinds", name, kinds, ()))
        tiles = [(tile, None) for tile, _ in TMA_TILES] if card.is_hopper else TILES
        for name in filter(workloads.__contains__, TUNED):
            jobs += [(f"{name} {'x'.join(map(str, t))}", name, sweep, (t, w)) for t, w in tiles]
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
            print(f"{title:<28}", " | ".join(cells), flush=True)
    for title, problem in failures.items():
        print(f"FAILED {title}: {problem}")
    if options.json:
        report = {"version": 1, "card": card.name, "milliseconds": rows, "failures": failures}
        options.json.write_text(json.dumps(report, indent=1))
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
