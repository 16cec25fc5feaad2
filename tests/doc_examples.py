"""Runs the examples of a page of the manual. docs/contributing.md says how to write them.

`python tests/doc_examples.py PAGE...` rewrites the output in each `console` block that is stale.
"""

import contextlib
import difflib
import importlib.util
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_FENCE = re.compile(
    r"^(?: *<!-- (file|needs|skip): (.+) -->\n+)? *```(\w*)\n((?:.*\n)*?) *```$", re.MULTILINE
)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
_SECONDS = 600


class Example(NamedTuple):
    line: int
    language: str
    code: str
    directive: str | None
    argument: str | None


class Outcome(NamedTuple):
    skipped: str | None = None
    failure: str | None = None
    refreshed: str | None = None
    """A `console` block, with the output that its commands now give."""


def examples(page):
    """The blocks that are to be run, or saved for later ones."""
    text = page.read_text()
    return [
        Example(
            text.count("\n", 0, m.start(4)),
            m[3],
            textwrap.dedent(m[4]),
            directive=m[1],
            argument=m[2],
        )
        for m in _FENCE.finditer(text)
        if m[1] == "file" or m[3] in ("python", "sh", "bash", "console")
    ]


def outcomes(page, folder):
    """Each example's outcome by its line. They get a process, as they may register dialects."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_page, page, folder).result()


def _run_page(page, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    for suffix in ".mlir", ".npz":
        shutil.copy(ROOT / "examples" / f"shapes{suffix}", folder / f"model{suffix}")
    (folder / "docs").mkdir()
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["LC_ALL"] = "C.UTF-8"
    namespace = {"__name__": "__main__"}
    return {example.line: _run(example, page, namespace) for example in examples(page)}


def _run(example, page, namespace):
    line, language, code, directive, argument = example
    if directive == "skip":
        return Outcome(skipped=argument)
    if directive == "needs" and (absent := [n for n in argument.split(", ") if not _is_here(n)]):
        return Outcome(skipped=f"needs {' and '.join(absent)}")
    if directive == "file":
        Path(argument).write_text(code)
    elif language == "console":
        return _converse(code)
    elif language == "python":
        try:
            exec(compile("\n" * line + code, str(page), "exec"), namespace)
        except Exception:
            return Outcome(failure=traceback.format_exc())
    elif (done := _shell(code, "-eo", "pipefail")).returncode:
        return Outcome(failure=f"{code}ended with status {done.returncode}:\n{done.stdout}")
    return Outcome()


def _is_here(need):
    if need == "network":
        return os.environ.get("TERRACE_TEST_NETWORK") == "1"
    if need == "gpu":
        from terrace.backends.cuda.runtime.bindings import local_gpu

        return local_gpu() is not None
    with contextlib.suppress(ModuleNotFoundError):
        return bool(shutil.which(need) or importlib.util.find_spec(need))
    return False


def _shell(code, *flags):
    return subprocess.run(
        ["bash", *flags, "-c", code],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_SECONDS,
    )


def _converse(code):
    if not code.startswith("$ "):
        return Outcome(failure="a console block starts with '$ ' and a command")
    faults, refreshed = [], ""
    for command, quoted in _COMMAND.findall(code):
        done = _shell(command)
        printed = re.sub(r" +\n", "\n", done.stdout.rstrip() + "\n").lstrip("\n")
        lines = quoted.splitlines(keepends=True)
        pattern = "".join(r"(?:.*\n)*" if x.strip() == "..." else re.escape(x) for x in lines)
        if re.fullmatch(pattern, printed):
            printed = quoted
            faults += [f"$ {command}failed\n"] if done.returncode and not quoted else []
        else:
            now = printed.splitlines(keepends=True)
            faults += [f"$ {command}", *difflib.unified_diff(lines, now, "quoted", "printed")]
        refreshed += f"$ {command}{printed}"
    return Outcome(failure="".join(faults) or None, refreshed=refreshed)


def refresh(page, folder):
    found, text = outcomes(page, folder), page.read_text()
    for line, _, code, _, _ in examples(page):
        text = text.replace(
            f"```console\n{code}```", f"```console\n{found[line].refreshed or code}```"
        )
    page.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            refresh(Path(name).resolve(), Path(scratch))
