"""Plant the faults of faults.toml in a copy of the source, one at a time, and see a test fail.

    python tools/plant_faults.py [NUMBER...]

The pass's own tests run first, then those of whole programs. A test counts only if it passes
without the fault. The exit status is 1 if a fault goes unnoticed, or no longer fits the source.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FAULTS = tomllib.loads((ROOT / "tools/faults.toml").read_text())["fault"]
WHOLE_PROGRAMS = ["-m", "", "tests/test_numerics.py", "tests/generated"]


def first_failure(copy, tests):
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"--basetemp={copy}/tmp", *tests]
    environment = {**os.environ, "PYTHONPATH": str(copy / "src"), "COLUMNS": "1000"}
    run = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if failed := re.search(r"^FAILED (.*?)( - .*)?$", run.stdout, re.MULTILINE):
        return failed[1]
    if run.returncode:
        raise SystemExit(f"pytest did not finish:\n{run.stdout}{run.stderr}")
    return None


def verdict(copy, fault, also):
    """Whether a test catches the fault, and which, or else why none does."""
    path = copy / "src/terrace/transforms" / fault["file"]
    source = path.read_text()
    if source.count(fault["right"]) != 1:
        return False, f"{fault['right']!r} is not in {fault['file']} exactly once"
    path.write_text(source.replace(fault["right"], fault["wrong"]))
    test = first_failure(copy, [f"tests/transforms/{fault['tests']}", *also])
    path.write_text(source)
    if test is None:
        return False, "no test fails"
    return (
        (False, f"{test} fails anyway") if first_failure(copy, ["-m", "", test]) else (True, test)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="from 1 up")
    parser.add_argument("--own-tests", action="store_true", help="run only the pass's own tests")
    options = parser.parse_args()
    chosen = {n: f for n, f in enumerate(FAULTS, 1) if n in options.numbers or not options.numbers}
    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in "src", "tests", "docs", "examples", "tools":
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for number, fault in chosen.items():
            is_caught, how = verdict(copy, fault, [] if options.own_tests else WHOLE_PROGRAMS)
            caught += is_caught
            word = "caught by" if is_caught else "MISSED:"
            print(f"{number:2} {fault['effect']}: {word} {how}", flush=True)
    print(f"{caught} of {len(chosen)} faults were caught")
    return caught < len(chosen)


if __name__ == "__main__":
    sys.exit(main())
