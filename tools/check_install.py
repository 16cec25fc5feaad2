"""Install terrace as a user would, and run the main job with no C compiler on the path.

    python tools/check_install.py                                 # A wheel, on this Python.
    python tools/check_install.py --from wheel git --python python3.11 python3.13

Each installation gets a fresh environment outside the checkout. The wheel is built from the working
tree, and the `git+file://` URL gives the last commit.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMPILERS = "cc", "gcc", "clang", "c++", "as", "ld"
JOB = """
import pickle, shutil, sys
from importlib.resources import files
import terrace

assert "numpy" not in sys.modules and "torch" not in sys.modules
assert terrace.__file__.startswith(sys.prefix) and (files("terrace") / "py.typed").is_file()
assert not any(map(shutil.which, sys.argv[1:]))
import numpy as np

data = np.load("shapes.npz")
program = pickle.loads(pickle.dumps(terrace.load("shapes.terrace")))
np.testing.assert_allclose(program(data["arg0"]), data["result0"], rtol=1e-3, atol=1e-4)
"""


def run(*command, **keywords):
    subprocess.run([str(word) for word in command], check=True, **keywords)


def check(python: str, requirement: str, folder: Path) -> None:
    scripts = folder / "venv" / "bin"
    run(python, "-m", "venv", folder / "venv")
    run(scripts / "pip", "install", "-q", "--no-compile", requirement, cwd=folder)
    for name in "shapes.mlir", "shapes.npz":
        shutil.copy(ROOT / "examples" / name, folder)
    bare = {"cwd": folder, "env": {"PATH": str(scripts), "HOME": str(folder)}}
    data = "--inputs", "shapes.npz", "--expect", "shapes.npz"
    run("terrace", "run", "shapes.mlir", *data, **bare)
    run("terrace", "compile", "shapes.mlir", "-o", "shapes.terrace", **bare)
    run("terrace", "run", "shapes.terrace", *data, **bare)
    run("terrace-opt", "shapes.mlir", "--canonicalize", "-o", "again.mlir", **bare)
    run("python", "-c", JOB, *COMPILERS, **bare)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", nargs="+", default=[sys.executable])
    parser.add_argument(
        "--from", nargs="+", choices=["wheel", "git"], default=["wheel"], dest="ways"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            requirements = {"git": f"git+{ROOT.as_uri()}"}
            if "wheel" in args.ways:
                run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, ROOT)
                requirements["wheel"] = str(next(Path(scratch).glob("terrace-*.whl")))
            for python in args.python:
                for way in args.ways:
                    check(python, requirements[way], Path(tempfile.mkdtemp(dir=scratch)))
                    print(f"ok: from {way}, on {python}", flush=True)
        except (subprocess.CalledProcessError, FileNotFoundError) as failure:
            print(f"failed: {failure}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
