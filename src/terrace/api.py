"""From a file or a module to a `Program`.

`compile` is the whole way. Tools that watch it take it in steps:

    compilation = prepare(source, Options(...))   # Parsed, with its entry chosen.
    compilation.lower(observers)                  # The road. Remarks are in `.context.remarks`.
    program = compilation.link()
"""

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from terrace.backends.saved import file
from terrace.compilation import TARGETS, Compilation, Options, choose_entry, enter
from terrace.dialects.builtin import Module
from terrace.errors import InputError
from terrace.externals import Externals
from terrace.ir import syntax
from terrace.ir.collector import collector_paused
from terrace.ir.pipeline import Observer
from terrace.ir.verifier import verify
from terrace.program import Program
from terrace.reuse import Saved, through_cache

__all__ = [
    "TARGETS",
    "Compilation",
    "Options",
    "Source",
    "build",
    "choose_entry",
    "compile",
    "parse",
    "prepare",
    "recall",
]


class ExportedProgram(Protocol):
    """What `torch.export.export` returns."""

    @property
    def graph_signature(self) -> Any: ...


Source = str | os.PathLike[str] | Module | ExportedProgram


def parse(text: str | bytes, name: str = "<string>") -> Module:
    """Read and verify MLIR text. Errors call it `name`. `str(module)` prints it again."""
    given: object = text
    if not isinstance(given, str | bytes):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise InputError(
            f"terrace.parse takes MLIR text, not a {type(given).__name__}",
            fix="give a file's path to terrace.compile, or its text to terrace.parse",
        )
    if isinstance(text, bytes) and file.is_saved(text, ""):
        raise InputError(
            f"{name} is a saved program, not MLIR text",
            fix="give its path to the command, or to terrace.load",
        )
    return (
        syntax.parse_text(text, name) if isinstance(text, str) else syntax.parse_bytes(text, name)
    )


def compile(
    source: Source,
    *,
    target: str = "cpu",
    entry: str | None = None,
    threads: int | None = None,
    donate: Iterable[int] = (),
    arch: str | None = None,
    strict: bool = False,
    tf32: bool = False,
    externals: Externals | None = None,
    kernel: str | None = None,
) -> Program:
    """Compile a file, a module from `parse` or what `torch.export` returned, leaving it as it is.

    Args:
        target: `cpu`, `cuda`, `cuda-sim` for the PTX simulator, or `reference`, the interpreter.
        entry: The function to call: by default `main`, or the only public one.
        threads: How many threads a call may use: by default one for each core.
        donate: The positions of the tensor arguments that a call may overwrite.
        arch: The instructions to use: `native`, `x86-64`, `avx2`, `avx512` or `neon`; for a
            GPU, such as `sm_80`.
        strict: Keep the source's order and rounding of floating-point operations.
        tf32: Allow TensorFloat-32 products where the target has them. No CPU does.
        externals: Python callables or ctypes functions, for functions that have no body.
        kernel: On sm_90, the kind of matmul kernel, as a way round a fault.
    """
    if not isinstance(donate, Iterable):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise InputError(f"donate={donate!r} is not a list", fix=f"write donate=[{donate!r}]")
    donated, bound = tuple(donate), externals or {}
    options = Options(target, entry, threads, donated, arch, strict, tf32, bound, kernel)
    with collector_paused():
        found = recall(source, options)
        return found if isinstance(found, Program) else found.finish()


def build(source: Source, options: Options, observers: Sequence[Observer] = ()) -> Program:
    """`compile`, with observers of its passes, and so past the cache of programs."""
    with collector_paused():
        return prepare(source, options).finish(observers)


def recall(source: Source, options: Options) -> Program | Compilation:
    """A file's program from the cache, or else a compilation whose `link` puts it there."""
    if module := _in_memory(source):
        return enter(module, options, keep_source=True)
    data = syntax.read_file(name := os.fspath(_path(source)))
    if file.is_saved(data, name):
        return Saved(file.payload(data, name), name).recall(options)
    return through_cache(data, name, options, lambda: syntax.parse_bytes(data, name))


def prepare(source: Source, options: Options) -> Compilation:
    """Read the source, choose its entry, and mark which of its arguments may be overwritten."""
    if module := _in_memory(source):
        return enter(module, options)
    data = syntax.read_file(name := os.fspath(_path(source)))
    if file.is_saved(data, name):
        saved = Saved(file.payload(data, name), name)
        return enter(saved.module(), saved.completed(options))
    return enter(syntax.parse_bytes(data, name), options)


def _in_memory(source: object) -> Module | None:
    """A module of the compilation's own, unless the source is a file."""
    if isinstance(source, Module):
        verify(source)
        return source.clone()
    if (export := sys.modules.get("torch.export")) and isinstance(source, export.ExportedProgram):
        return importlib.import_module("terrace.torch.exported").import_program(source)
    return None


def _path(source: object) -> Path:
    if isinstance(source, str) and "func.func" in source and "{" in source:
        raise InputError(
            "terrace.compile takes a path or a module, and this string is MLIR text",
            fix="write terrace.compile(terrace.parse(text))",
        )
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"terrace.compile takes a path or a module, not a {type(source).__name__}",
            fix="give the path of an .mlir file, or what terrace.parse returned",
        )
    return Path(cast("str", source))
