"""From a file or a module to a `Program`.

`compile` is the whole way. Tools that watch it take it in steps:

    compilation = prepare(source, Options(...))   # Parsed, with its entry chosen.
    compilation.lower(observers)                  # The road. Remarks are in `.context.remarks`.
    program = compilation.link()
"""

import difflib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from terrace import target as targets
from terrace.backends import cache
from terrace.dialects import func
from terrace.dialects.builtin import Module
from terrace.errors import InputError
from terrace.externals import Externals, bind
from terrace.ir.attributes import FALSE, TRUE
from terrace.ir.pipeline import Context, Observer, collector_paused
from terrace.ir.types import TensorType
from terrace.program import Program
from terrace.signature import Array, Signature

if TYPE_CHECKING:
    from terrace.backends.cpu.image import Image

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
        target: `cpu`, `cuda`, `cuda-sim` for the PTX simulator, or `reference`, the interpreter.
        entry: The function to call: by default `main`, or the only public one.
        threads: How many threads a call may use: by default one for each core.
        donate: The positions of the tensor arguments that a call may overwrite.
        arch: The instructions to use: `native`, `x86-64`, `avx2`, `avx512` or `neon`; for a
            GPU, such as `sm_80`.
        strict: Keep the source's order and rounding of floating-point operations.
        tf32: Allow TensorFloat-32 products where the target has them. No CPU does.
        externals: Python callables or ctypes functions, for functions that have no body.
    """
    if not isinstance(donate, Iterable):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise InputError(f"donate={donate!r} is not a list", fix=f"write donate=[{donate!r}]")
    options = Options(target, entry, threads, tuple(donate), arch, strict, tf32, externals or {})
    with collector_paused():
        found = recall(source, options)
        return found if isinstance(found, Program) else found.finish()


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
            fix = f"choose one of {', '.join(TARGETS)}"
            raise InputError(f"there is no target {self.target!r}", fix=fix)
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
    keep: "Callable[[Image], None] | None" = None
    """Puts the linked program in the cache."""

    def finish(self, observers: Sequence[Observer] = ()) -> Program:
        self.lower(observers)
        return self.link()

    def lower(self, observers: Sequence[Observer] = (), verify_each: bool | None = None) -> None:
        """Take the target's road. The reference target has none."""
        if self.options.target != "reference":
            from terrace.road import CPU, CUDA

            road = CUDA if self.context.gpu else CPU
            road.run(self.module, self.context, observers, verify_each)

    def link(self) -> Program:
        """Make the lowered module callable."""
        name, externals = self.signature.name, self.externals
        if self.options.target == "cpu":
            from terrace.backends.cpu.link import link

            with collector_paused():
                run = link(self.module, self.context, self.options.threads, externals, self.keep)
            return Program(self.signature, "cpu", run)
        if gpu := self.context.gpu:
            from terrace.backends.cuda.runtime.program import link as link_for_gpu

            return link_for_gpu(self.module, self.signature, self.options.target, gpu, externals)

        from terrace.interpreter import Interpreter

        interpreter, turn = Interpreter(self.module, externals), threading.RLock()

        def interpret(arguments: list[Array]) -> list[Array]:
            with turn:
                return interpreter.call(name, arguments)

        return Program(self.signature, "reference", interpret)


def build(source: Source, options: Options, observers: Sequence[Observer] = ()) -> Program:
    """`compile`, with observers of its passes, and so past the cache of programs."""
    with collector_paused():
        return prepare(source, options).finish(observers)


def recall(source: Source, options: Options) -> Program | Compilation:
    """A file's program from the cache, or else `prepare`'s result, whose `link` puts it there."""
    is_plain = options.target == "cpu" and not options.externals
    if isinstance(source, Module) or not is_plain or not cache.keeps_programs():
        return prepare(source, options)

    from terrace.backends.cpu.executable import Executable
    from terrace.backends.cpu.recall import Entry
    from terrace.ir.syntax import parse_bytes, read_file

    target = targets.host() if options.arch is None else targets.named(options.arch)
    name = os.fspath(_path(source))
    data = read_file(name)
    entry = Entry(data, target, repr(replace(options, threads=None)))
    if found := entry.get(name, options.donate):
        return Program(found[0], "cpu", Executable(found[1], options.threads))
    compilation = _enter(parse_bytes(data, name), options)
    compilation.keep = entry.keeper(compilation.signature)
    return compilation


def prepare(source: Source, options: Options) -> Compilation:
    """Read the source, choose its entry, and mark which of its arguments may be overwritten."""
    return _enter(_load(source), options)


def _enter(module: Module, options: Options) -> Compilation:
    gpu = _gpu(options)
    chosen = None if gpu or options.arch is None else targets.named(options.arch)
    entry = choose_entry(module, options.entry)
    signature = Signature(entry, options.donate)
    for index, type in enumerate(entry.function_type.inputs):
        if isinstance(type, TensorType):
            writable = TRUE if index in options.donate else FALSE
            entry.set_argument_attribute(index, "bufferization.writable", writable)
    entry.sym_visibility = None  # Or it would be dropped as dead code.
    context = Context(chosen, options.strict, entry.sym_name, gpu=gpu, tf32=options.tf32)
    return Compilation(module, context, signature, options, bind(module, options.externals))


def _gpu(options: Options) -> targets.GpuTarget | None:
    """The GPU that was named, or else this machine's, or else the oldest that we compile for."""
    if not options.target.startswith("cuda"):
        return None
    if options.target == "cuda" and options.arch is None:
        from terrace.backends.cuda.runtime.bindings import local_gpu

        if found := local_gpu():
            return found
    return targets.gpu_named(options.arch or "sm_80")


def _load(source: object) -> Module:
    from terrace.ir.syntax import parse_file
    from terrace.ir.verifier import verify

    if isinstance(source, Module):
        verify(source)
        return source.clone()
    return parse_file(_path(source))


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
