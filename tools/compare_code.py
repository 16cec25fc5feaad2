"""Show how the kernels' LLVM IR and PTX differ between a commit and the working tree.

    python tools/compare_code.py [--base COMMIT] [--arch avx2 sm_90] FILE_OR_FOLDER...

A refactor shows no difference. It exits with 0 only if there is none, and every program compiles.
"""

import argparse
import contextlib
import difflib
import io
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHOWN_LINES = 30


def emit(source: Path, programs: list[Path], archs: list[str]) -> dict[str, str]:
    """Each kernel's code by its program, architecture and name. It needs a process of its own."""
    sys.path.insert(0, str(source))
    from terrace.cli.main import main as terrace

    assert Path(terrace.__code__.co_filename).is_relative_to(source)
    code: dict[str, str] = {}
    for program in programs:
        for arch in archs:
            target = "cuda" if arch.startswith("sm_") else "cpu"
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                flags = ["--target", target, "--arch", arch, "-o", folder]
                if terrace(["compile", str(program), *flags]):
                    raise SystemExit(f"{source} cannot compile {program} for {arch}")
                for kernel in Path(folder).iterdir():
                    code[f"{program} {arch} {kernel.name}"] = kernel.read_text()
    return code


def emit_apart(source: Path, programs: list[Path], archs: list[str]) -> dict[str, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(emit, source, programs, archs).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path, help=".mlir files, or folders of them")
    parser.add_argument("--base", default="HEAD", metavar="COMMIT")
    parser.add_argument("--arch", nargs="+", default=["avx2", "sm_80", "sm_90"])
    options = parser.parse_args()
    programs = [
        file
        for path in options.paths
        for file in (sorted(path.rglob("*.mlir")) if path.is_dir() else [path])
    ]
    archive = subprocess.check_output(["git", "archive", options.base, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        before = emit_apart(Path(folder, "src"), programs, options.arch)
    after = emit_apart(ROOT / "src", programs, options.arch)
    kernels = sorted({*before, *after})
    changed = [name for name in kernels if before.get(name) != after.get(name)]
    for name in changed:
        old, new = (side.get(name, "").splitlines() for side in (before, after))
        lines = difflib.unified_diff(old, new, options.base, name, n=1, lineterm="")
        print(*list(lines)[:SHOWN_LINES], sep="\n")
    print(f"code: {len(changed)} of {len(kernels)} kernels differ")
    return int(bool(changed) or not kernels)


if __name__ == "__main__":
    sys.exit(main())
