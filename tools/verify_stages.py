"""Have upstream's mlir-opt 22 verify the IR after every step of a target's road.

    python tools/verify_stages.py [--target cuda [--arch sm_90]] FILE_OR_FOLDER...

It exits with 0 only if every program takes every step, and mlir-opt accepts each outcome.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from terrace import Error, api
from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Step
from terrace.road import CPU, CUDA
from terrace.transforms.import_torch import import_torch


class Judge(Observer):
    """Hands each stage to mlir-opt, but not one with tm_tensor ops from before the import."""

    def __init__(self, mlir_opt: str) -> None:
        self.mlir_opt = mlir_opt
        self.accepted = self.unreadable = 0
        self._imported = False
        self.complaints: list[str] = []
        self._last_accepted: str | None = None

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        self._imported |= step.pass_ is import_torch
        if not self._imported and any(op.name.startswith("tm_tensor.") for op in module.walk()):
            self.unreadable += 1
            return
        text = str(module)
        if text != self._last_accepted:
            command = [self.mlir_opt, "-o", "/dev/null"]
            done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
            if done.returncode or "func.func" not in text:
                why = done.stderr[:1000].strip() or "there is no function in the IR"
                self.complaints.append(f"rejected after --{step.name}: {why}")
                return
        self._last_accepted = text
        self.accepted += 1


def find_mlir_opt() -> str:
    found = shutil.which("mlir-opt", path="/usr/lib/llvm-22/bin") or shutil.which("mlir-opt-22")
    return found or sys.exit("mlir-opt 22 is missing: apt-get install mlir-22-tools")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path, help=".mlir files, or folders of them")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--arch")
    options = parser.parse_args()
    paths, steps = options.paths, len((CPU if options.target == "cpu" else CUDA).steps)
    mlir_opt = find_mlir_opt()
    files = [
        f for path in paths for f in (sorted(path.rglob("*.mlir")) if path.is_dir() else [path])
    ]
    accepted = failed = 0
    for file in files:
        judge = Judge(mlir_opt)
        try:
            api.prepare(file, api.Options(options.target, arch=options.arch)).lower([judge])
        except Error as error:
            judge.complaints.append(str(error))
        accepted += judge.accepted
        if judge.complaints or judge.accepted + judge.unreadable != steps:
            failed += 1
            print(f"{file}: {judge.accepted} of {steps} stages verified")
            print(*judge.complaints[:1], sep="\n", flush=True)
    print(f"stages: {len(files) - failed} of {len(files)} programs ok, {accepted} stages verified")
    return int(failed > 0 or not files)


if __name__ == "__main__":
    sys.exit(main())
