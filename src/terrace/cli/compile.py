"""`terrace compile`: save a program, or write each kernel's code to a file."""

import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from terrace.cli import files, flags
from terrace.errors import InputError
from terrace.files import replacing, require_writable

if TYPE_CHECKING:
    from terrace.api import Compilation

_EXAMPLES = """terrace compile model.mlir -o model.terrace
terrace compile model.mlir -o kernels
terrace compile model.mlir --emit asm --arch neon -o kernels
terrace compile model.mlir --target cuda --arch sm_80 --emit cubin -o kernels"""
_SUFFIXES = {"llvm": ".ll", "asm": ".s", "ptx": ".ptx", "cubin": ".cubin"}
_LONGEST_NAME = 100


def register(commands: flags.Commands) -> None:
    summary = "save a compiled program, or write the code of its kernels"
    parser = flags.command(commands, "compile", summary, _EXAMPLES, execute)
    add = parser.add_argument
    add("--emit", choices=_SUFFIXES, help="llvm (the default) or asm; for cuda, ptx or cubin")
    where = "NAME.terrace for a saved program; any other is a folder, for one file a kernel"
    add("-o", "--output", type=Path, required=True, metavar="PATH", help=where)
    flags.keep_saved_options(parser)


def file_stems(names: list[str]) -> list[str]:
    """A harmless file name for each symbol, distinct even where case is ignored."""
    stems: dict[str, str] = {}
    for name in names:
        stem = wanted = re.sub(r"[^A-Za-z0-9_]", "_", name)[:_LONGEST_NAME] or "kernel"
        count = 0
        while stem.lower() in stems:
            stem = f"{wanted}-{(count := count + 1)}"
        stems[stem.lower()] = stem
    return list(stems.values())


def _for_cpu(compilation: "Compilation", emit: str) -> dict[str, bytes]:
    from terrace.backends.cpu import jit
    from terrace.backends.cpu.binary import kernel_sources

    module, context = compilation.module, compilation.context
    return {
        name: (jit.assembly(text, context.target) if emit == "asm" else text).encode()
        for name, text in kernel_sources(module, context).items()
    }


def _for_gpu(compilation: "Compilation", emit: str) -> dict[str, bytes]:
    from terrace.backends.cuda import binary, ptxas

    gpu = compilation.context.gpu
    assert gpu
    return {
        module if module == name else f"{module}.{name}": (
            ptxas.assemble(kernel.ptx, gpu.arch).code if emit == "cubin" else kernel.ptx.encode()
        )
        for (module, name), kernel in binary.kernels_of(compilation.module).items()
    }


def execute(options: argparse.Namespace) -> None:
    from terrace.backends.saved.file import SUFFIX

    if options.output.name.endswith(SUFFIX):
        _save(options)
    else:
        _write_kernels(options)


def _save(options: argparse.Namespace) -> None:
    from terrace.cli.progress import progress
    from terrace.program import Program

    if options.emit:
        raise InputError(
            f"--emit writes into a folder, and {options.output} names a saved program",
            fix="leave out --emit, or give -o another name",
        )
    require_writable(options.output)
    with progress("reading") as shown:
        found = files.recall(options)
        if not isinstance(found, Program):
            found.lower([shown])
        shown.say("saving")
        found.save(options.output)
    print(options.output)


def _chosen_code(target: str, emit: str | None) -> str:
    if target == "reference":
        raise InputError("the reference target interprets, and has no code", fix="use --target cpu")
    usual, other = ("llvm", "asm") if target == "cpu" else ("ptx", "cubin")
    if emit not in (None, usual, other):
        raise InputError(
            f"the target {target} has no {emit} code",
            fix=f"write --emit {usual} or --emit {other}, or choose another --target",
        )
    return emit or usual


def _write_kernels(options: argparse.Namespace) -> None:
    from terrace.cli.lowering import lower_to_kernels
    from terrace.cli.progress import progress

    with progress("reading") as shown:
        compilation = files.prepare(options)
        emit = _chosen_code(compilation.options.target, options.emit)
        lower_to_kernels(compilation, [shown])
        kernels = (_for_gpu if compilation.context.gpu else _for_cpu)(compilation, emit)
    folder: Path = options.output
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot make the folder {folder}: {error.strerror}"
        raise InputError(message, fix="choose another place") from None
    for stem, code in zip(file_stems(list(kernels)), kernels.values(), strict=True):
        path = folder / (stem + _SUFFIXES[emit])
        with replacing(path) as stream:
            stream.write(code)
        print(path)
    if not kernels:
        print("note: the program has no kernel; all of it is host code", file=sys.stderr)
