"""From a file or a module to a `Program`.

`compile` is the whole way. Tools that watch it take it in steps:

    compilation = prepare(source, Options(...))   # Parsed, with its entry chosen.
    compilation.lower(observers)                  # The road. Remarks are in `.context.remarks`.
    program = compilation.link()
"""

import difflib
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from terrace import target as targets
from terrace.dialects import func
from terrace.dialects.builtin import Module
from terrace.errors import InputError, UnsupportedError
from terrace.externals import Externals, bind
from terrace.ir.attributes import FALSE, TRUE
from terrace.ir.pipeline import Context, Observer, collector_paused
from terrace.ir.types import TensorType
from terrace.program import Program
from terrace.signature import Array, Signature

Source = str | os.PathLike[str] | Module
TARGETS = ("cpu", "reference", "cuda", "cuda-sim")


def parse(text: str | bytes, name: str = "<string>") -> Module:
    """Read and verify MLIR text. Errors call it `name`. `str(module)` prints it again."""
    from terrace.ir.syntax import parse_text

    given: object = text
    if not isinstance(given, str | bytes):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise InputError(
            f"terrace.parse takes MLIR text, not a {type(given).__name__}",
            fix="give a file's path to terrace.compile, or its text to terrace.parse",
        )
    return parse_text(text if isinstance(text, str) else text.decode(errors="replace"), name)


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
) -> Program:
    """Compile a file, or a module from `parse`, which is left as it is.

    Args:
        target: `cpu`, or `reference` for the interpreter.
        entry: The function to call: by default `main`, or the only public one.
        threads: How many threads a call may use: by default one for each core.
        donate: The positions of the tensor arguments that a call may overwrite.
        arch: The instructions to use: `native`, `x86-64`, `avx2`, `avx512` or `neon`.
        strict: Keep the source's order and rounding of floating-point operations.
        tf32: Allow TensorFloat-32 products where the target has them. No CPU does.
        externals: Python callables or ctypes functions, for functions that have no body.
    """
    if not isinstance(donate, Iterable):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise InputError(f"donate={donate!r} is not a list", fix=f"write donate=[{donate!r}]")
    options = Options(target, entry, threads, tuple(donate), arch, strict, tf32, externals or {})
    return build(source, options)


@dataclass(frozen=True)
class Options:
    """The keywords of `compile`."""

    target: str = "cpu"
    entry: str | None = None
    threads: int | None = None
    donate: tuple[int, ...] = ()
    arch: str | None = None
    strict: bool = False
    tf32: bool = False
    externals: Externals = field(default_factory=dict[str, Any])

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise InputError(f"there is no target {self.target!r}", fix="choose cpu or reference")
        if self.target.startswith("cuda"):
            raise UnsupportedError(
                f"the target {self.target} is not available yet", fix="choose cpu or reference"
            )
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise InputError(
                f"{self.threads!r} is not a number of threads",
                fix="give a whole number from 1 up, or leave it out to use every core",
            )


@dataclass
class Compilation:
    """A module on its way to a program. It is the compilation's own, and `lower` changes it."""

    module: Module
    context: Context
    signature: Signature
    options: Options
    externals: Externals

    def lower(self, observers: Sequence[Observer] = ()) -> None:
        """Take the target's road. The reference target has none."""
        if self.options.target == "cpu":
            from terrace.road import CPU

            CPU.run(self.module, self.context, observers)

    def link(self) -> Program:
        """Make the lowered module callable."""
        name, externals = self.signature.name, self.externals
        if self.options.target == "cpu":
            from terrace.backends.cpu.link import link

            with collector_paused():
                run = link(self.module, self.context, self.options.threads, externals)
            return Program(self.signature, "cpu", run)

        from terrace.interpreter import Interpreter

        interpreter, turn = Interpreter(self.module, externals), threading.RLock()

        def interpret(arguments: list[Array]) -> list[Array]:
            with turn:
                return interpreter.call(name, arguments)

        return Program(self.signature, "reference", interpret)


def build(source: Source, options: Options, observers: Sequence[Observer] = ()) -> Program:
    """`compile`, with observers of its passes."""
    with collector_paused():
        compilation = prepare(source, options)
        compilation.lower(observers)
        return compilation.link()


def prepare(source: Source, options: Options) -> Compilation:
    """Read the source, choose its entry, and mark which of its arguments may be overwritten."""
    chosen = None if options.arch is None else targets.named(options.arch)
    module = _load(source)
    entry = choose_entry(module, options.entry)
    signature = Signature(entry, options.donate)
    for index, type in enumerate(entry.function_type.inputs):
        if isinstance(type, TensorType):
            writable = TRUE if index in options.donate else FALSE
            entry.set_argument_attribute(index, "bufferization.writable", writable)
    entry.sym_visibility = None  # Or it would be dropped as dead code.
    context = Context(chosen, options.strict, entry.sym_name)
    return Compilation(module, context, signature, options, bind(module, options.externals))


def _load(source: object) -> Module:
    from terrace.ir.syntax import parse_file
    from terrace.ir.verifier import verify

    if isinstance(source, Module):
        verify(source)
        return source.clone()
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
    return parse_file(Path(cast("str", source)))


def choose_entry(module: Module, name: str | None) -> func.Func:
    """The function called `name`; without one, `main` or else the only public function."""
    functions = {
        op.sym_name: op
        for op in module.body.entry
        if isinstance(op, func.Func) and not op.is_external
    }
    public = [each for each, op in functions.items() if op.is_public]
    if name is None and "main" not in functions and len(public) == 1:
        return functions[public[0]]
    wanted = "main" if name is None else str(name).removeprefix("@")
    if wanted in functions:
        return functions[wanted]
    if not functions:
        raise InputError(
            "the module has no function to run",
            module.location,
            "define one at its top level: func.func @main(...) { ... }",
        )
    nearest = difflib.get_close_matches(wanted, functions, 1) if name else []
    choices = ", ".join(f"@{each}" for each in (nearest or public or list(functions))[:8])
    raise InputError(
        f"the module has no function @{wanted} with a body",
        module.location,
        f"name the entry (--entry, or entry= in Python): {choices}",
    )
