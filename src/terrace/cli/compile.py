"""`terrace compile`: write each kernel's code to a file."""

import argparse
import re
import sys
from pathlib import Path

from terrace.cli import flags
from terrace.errors import InputError

_EXAMPLES = """terrace compile model.mlir -o kernels
terrace compile model.mlir --emit asm --arch neon -o kernels"""
_SUFFIXES = {"llvm": ".ll", "asm": ".s"}
_LONGEST_NAME = 100


def register(commands: flags.Commands) -> None:
    summary = "write the code of a program's kernels, one file for each"
    parser = flags.command(commands, "compile", summary, _EXAMPLES, execute)
    add = parser.add_argument
    add("--emit", choices=_SUFFIXES, default="llvm", help="LLVM IR (the default), or assembly")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to")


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


def execute(options: argparse.Namespace) -> None:
    from terrace.backends.binary import compile_kernels
    from terrace.backends.cpu import jit
    from terrace.backends.cpu.binary import kernel_sources
    from terrace.cli.files import replacing
    from terrace.cli.progress import progress
    from terrace.ir.pipeline import Pipeline
    from terrace.road import CPU

    if options.target == "reference":
        raise InputError("the reference target interprets, and has no code", fix="use --target cpu")
    with progress("reading") as shown:
        compilation = flags.prepare(options)
        module, context = compilation.module, compilation.context
        steps = (step for step in CPU.steps if step.pass_ is not compile_kernels)
        Pipeline(*steps).run(module, context, [shown])
        shown.say("writing code")
        kernels = kernel_sources(module, context)
        texts = list(kernels.values())
        if options.emit == "asm":
            texts = [jit.assembly(text, context.target) for text in texts]
    folder: Path = options.output
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot make the folder {folder}: {error.strerror}"
        raise InputError(message, fix="choose another place") from None
    for stem, text in zip(file_stems(list(kernels)), texts, strict=True):
        path = folder / (stem + _SUFFIXES[options.emit])
        with replacing(path) as stream:
            stream.write(text.encode())
        print(path)
    if not kernels:
        print("note: the program has no kernel; all of it is host code", file=sys.stderr)
