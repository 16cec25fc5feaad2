"""Assembling PTX with NVIDIA's `ptxas`, through the disk cache."""

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from terrace.backends import cache
from terrace.errors import CompilerBugError, UnsupportedError

_SECONDS = 600


class Cubin(NamedTuple):
    """Machine code, and what each thread of it needs."""

    code: bytes
    registers: int
    stack_bytes: int
    spill_bytes: int
    warnings: tuple[str, ...]


@functools.cache
def find() -> Path | None:
    """The `ptxas` of the nvidia-cuda-nvcc package, or else the one on the PATH."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        if found := sorted(Path(folder).glob("*/bin/ptxas")):
            return found[0]
    return Path(path) if (path := shutil.which("ptxas")) else None


def assemble(ptx: str, arch: str) -> Cubin:
    if not (tool := find()):
        raise UnsupportedError(
            "there is no ptxas to turn PTX into machine code",
            fix="install it with: pip install nvidia-cuda-nvcc",
        )
    if f"\n.target {arch}a\n" in ptx:  # It uses instructions that only this one chip has.
        arch += "a"
    status, store = tool.stat(), cache.default()
    key = cache.key("cubin", f"{tool} {status.st_size} {status.st_mtime_ns}", arch, ptx)
    if (entry := store.get(key)) is None:
        entry = _run(tool, ptx, arch)
        store.put(key, entry)
    log, _, code = entry.partition(b"\0")
    report = log.decode(errors="replace")

    def most(what: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {what}", report)), default=0)

    notes = tuple(line for line in report.splitlines() if re.search(r"warning|\(C75", line))
    for note in (line for line in notes if "(C75" in line):  # Its only sign of serializing wgmma.
        warnings.warn(f"a kernel will run slowly: {note}", RuntimeWarning, stacklevel=1)
    return Cubin(code, most("registers"), most("bytes stack"), most("bytes spill"), notes)


def _run(tool: Path, ptx: str, arch: str) -> bytes:
    """The report, a zero byte, and the code."""
    with tempfile.TemporaryDirectory(prefix="terrace-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="ascii")
        command = [tool, "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnsupportedError(
                f"{tool} did not run to its end: {error}",
                fix="check that it works on this machine, or reinstall nvidia-cuda-nvcc",
            ) from None
        if done.returncode:
            raise CompilerBugError(
                f"ptxas refused a kernel: {done.stderr.decode(errors='replace')[:500].strip()}",
                fix="if ptxas is from CUDA 12 or later, please report this, with the program",
            )
        return done.stderr + b"\0" + Path(folder, "kernel.cubin").read_bytes()
