"""Shows that after a change to one kernel of a model, only that kernel is compiled again.

    python benchmarks/recompile.py examples/shapes.mlir

It compiles the model three times with a cache of its own: cold, unchanged, and with its last
exp, erf or tanh turned into a sine. Exit status 1 means that more was compiled than had to be.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import terrace
from terrace import api
from terrace.backends.binary import compile_kernels
from terrace.backends.cpu.binary import binary_of
from terrace.dialects import gpu
from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Step


class Kernels(Observer):
    """Counts the objects that the kernels' pass adds to the cache: those that it compiled."""

    def __init__(self, cache: Path) -> None:
        self.cache, self.compiled, self.distinct, self.seconds = cache, 0, 0, 0.0
        self._entries = 0

    def before(self, step: Step, module: Operation) -> None:
        self._entries = len(list(self.cache.rglob("*.entry")))

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        if step.pass_ is compile_kernels:
            self.compiled = len(list(self.cache.rglob("*.entry"))) - self._entries
            self.distinct = len({binary_of(op).name for op in module.find(gpu.Module)})
            self.seconds = seconds


def measure(title: str, text: str, cache: Path) -> Kernels:
    kernels, start = Kernels(cache), time.perf_counter()
    api.build(terrace.parse(text), api.Options(), [kernels])
    print(
        f"{title:<10} compiled {kernels.compiled:>3} of {kernels.distinct} kernels "
        f"in {kernels.seconds:.2f} s; {time.perf_counter() - start:.2f} s in all"
    )
    return kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("model", type=Path, help="an .mlir file, such as export.py's bert.mlir")
    model: Path = parser.parse_args().model
    if not model.is_file():
        parser.error(f"there is no file {model}")
    text = model.read_text(encoding="utf-8-sig")
    found = list(re.finditer(r"math\.(?:exp|erf|tanh)\b", text))
    if not found:
        parser.error(f"{model} has no math.exp, math.erf or math.tanh to change")
    edited = f"{text[: found[-1].start()]}math.sin{text[found[-1].end() :]}"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TERRACE_CACHE_DIR"] = folder
        versions = {"cold": text, "unchanged": text, "edited": edited}
        cold, unchanged, changed = (measure(*each, Path(folder)) for each in versions.items())
    return int((cold.compiled, unchanged.compiled, changed.compiled) != (cold.distinct, 0, 1))


if __name__ == "__main__":
    sys.exit(main())
