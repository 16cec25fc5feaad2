"""Runs upstream's `mlir-opt` 22, to compare with."""

import shutil
import subprocess

import pytest

MLIR_OPT = shutil.which("mlir-opt", path="/usr/lib/llvm-22/bin") or shutil.which("mlir-opt-22")
needs_mlir_opt = pytest.mark.skipif(not MLIR_OPT, reason="mlir-opt 22 is not installed")


def mlir_opt(texts, *flags):
    """What upstream prints for each text; "" for one that it refuses."""
    command = [MLIR_OPT, "--split-input-file", "--allow-unregistered-dialect", *flags]
    done = subprocess.run(command, input="\n// -----\n".join(texts), text=True, capture_output=True)
    return [part.strip() for part in done.stdout.split("// -----")]
