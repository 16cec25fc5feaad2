"""A compiler bug as one file, on which `terrace-opt FILE --run-reproducer` fails in the same way.

It is MLIR text. The comment on its first line holds, as JSON, the passes to run and all that they
are told of the compilation. That includes the CPU, whose caches and cores decide the tiles.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import shlex
import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, cast

from terrace import system
from terrace.errors import InputError
from terrace.ir.core import Operation
from terrace.ir.pipeline import Context, Step
from terrace.ir.syntax import op_pieces
from terrace.ir.syntax.resources import Bytes
from terrace.target import CpuTarget, GpuTarget, Tuning
from terrace.version import VERSION

FORMAT = 1
KEPT = 10
"""Older reproducers are deleted, since each holds a model's weights."""

_MARK = "// terrace reproducer: "
_PARTS: dict[str, Any] = {"chosen_target": CpuTarget, "gpu": GpuTarget, "tuning": Tuning}


def save(module: Operation, steps: Sequence[Step], context: Context) -> Path | None:
    """Write one in the cache folder, or else in the temporary one. None if neither has room."""
    target = None if context.gpu else context.target
    told = dataclasses.asdict(dataclasses.replace(context, remarks=[], chosen_target=target))
    told["saves_bugs"] = False
    passes = f"builtin.module({', '.join(step.text for step in steps)})"
    facts = {"format": FORMAT, "terrace": VERSION, "passes": passes, "context": told}
    header = f"{_MARK}{json.dumps(facts)}\n"
    with contextlib.suppress(OSError):
        (folder := system.cache_folder() / "bugs").mkdir(0o700, parents=True, exist_ok=True)
        path = _write(folder, header, module)
        with contextlib.suppress(OSError):  # Another process may be tidying too.
            for old in sorted(folder.glob("terrace-bug-*"), key=os.path.getmtime)[:-KEPT]:
                old.unlink()
        return path
    with contextlib.suppress(OSError):
        return _write(Path(tempfile.mkdtemp(prefix="terrace-")), header, module)
    return None


def _write(folder: Path, header: str, module: Operation) -> Path:
    """It is named after its contents, so the same bug is saved once."""
    digest = hashlib.sha256()
    handle, draft = tempfile.mkstemp(prefix="terrace-bug-", dir=folder)
    try:
        with os.fdopen(handle, "wb") as file:
            for piece in chain([header], op_pieces(module), ["\n"]):
                file.write(data := piece.encode(errors="surrogateescape"))
                digest.update(data)
        return Path(draft).replace(folder / f"terrace-bug-{digest.hexdigest()[:12]}.mlir")
    finally:
        Path(draft).unlink(missing_ok=True)


def command(path: Path) -> str:
    return shlex.join(["terrace-opt", str(path), "--run-reproducer"])


def read(data: Bytes, name: str) -> tuple[str, Context]:
    """A reproducer's pipeline, as text, and its context."""
    try:
        facts = json.loads(data[: data.find(b"\n")].decode("utf-8-sig").removeprefix(_MARK))
        if facts["format"] != FORMAT:
            raise InputError(
                f"{name} is a reproducer in format {facts['format']}, and this is {FORMAT}",
                fix=f"use terrace {facts['terrace']}",
            )
        told = facts["context"]
        for key, kind in _PARTS.items():
            told[key] = told[key] and kind(**{k: _frozen(v) for k, v in told[key].items()})
        return str(facts["passes"]), Context(**told)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(
            f"{name} is not a reproducer: its first line does not name the passes",
            fix="give the file that a compiler bug's message names, or leave out --run-reproducer",
        ) from None


def _frozen(value: Any) -> Any:
    return tuple(cast("list[Any]", value)) if isinstance(value, list) else value
