"""A module on its way to a program: its options, its entry, its road and its linking."""

import difflib
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terrace import target as targets
from terrace.backends.saved.contents import KEYWORDS, Contents
from terrace.backends.saved.source import KeptSource
from terrace.dialects import func
from terrace.dialects.builtin import Module
from terrace.errors import InputError
from terrace.externals import Externals, bind
from terrace.ir.attributes import FALSE, TRUE, Elements
from terrace.ir.collector import collector_paused
from terrace.ir.pipeline import Context, Observer, Step, blamed_on
from terrace.ir.types import TensorType
from terrace.parameter import Array
from terrace.program import Origin, Program
from terrace.signature import Signature

if TYPE_CHECKING:
    from terrace.backends.cpu.callbacks import Handler
    from terrace.backends.cpu.image import Image

TARGETS = ("cpu", "reference", "cuda", "cuda-sim")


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
    kernel: str | None = None

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            fix = f"choose one of {', '.join(TARGETS)}"
            raise InputError(f"there is no target {self.target!r}", fix=fix)
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise InputError(
                f"{self.threads!r} is not a number of threads",
                fix="give a whole number from 1 up, or leave it out to use every core",
            )
        if self.kernel is not None and not self.is_for_gpu:
            raise InputError(
                f"the target {self.target} has no kinds of kernel to choose from",
                fix="leave out the kernel, or choose the target cuda or cuda-sim",
            )

    @property
    def is_for_gpu(self) -> bool:
        return self.target.startswith("cuda")

    def keywords(self, entry: str | None, donate: Iterable[int]) -> dict[str, Any]:
        """Those that a saved program keeps, as JSON values that are spelled in just one way."""
        return {name: getattr(self, name) for name in KEYWORDS} | {
            "entry": entry,
            "donate": [*donate],
            "arch": None if self.arch == "native" else self.arch,
            "strict": bool(self.strict),
            "tf32": bool(self.tf32),
        }

    def origin(self, contents: Contents) -> Origin:
        return Origin(contents, {"threads": self.threads, "externals": dict(self.externals)})


@dataclass
class Compilation:
    """A module on its way to a program. It is the compilation's own, and `lower` changes it."""

    module: Module
    context: Context
    signature: Signature
    options: Options
    externals: Externals
    keep: Callable[[Contents], None] | None = None
    """Puts the linked program in the cache."""
    source: KeptSource | None = None
    """The module as it was at first. Without it, the program cannot be saved."""

    def finish(self, observers: Sequence[Observer] = ()) -> Program:
        self.lower(observers)
        return self.link()

    def lower(self, observers: Sequence[Observer] = (), verify_each: bool | None = None) -> None:
        """Take the target's road. The reference target has none."""
        if self.options.target == "reference":
            return
        with self._preparing():
            from terrace import road

            pipeline = road.CUDA if self.context.gpu else road.CPU
            pipeline.run(self.module, self.context, observers, verify_each)

    def _preparing(self) -> AbstractContextManager[None]:
        if self.context.gpu:
            return nullcontext()

        from terrace.backends.cpu.ahead import preparing_for

        return preparing_for(self.module)

    def link(self) -> Program:
        """Make the lowered module callable."""
        with collector_paused():
            if self.options.target == "cpu":
                program, contents = self._link_for_cpu()
            else:
                program = self._link_for_gpu() if self.context.gpu else self._interpreted()
                contents = self._contents(None)
        program.origin = contents and self.options.origin(contents)
        return program

    def save(self, path: Path) -> None:
        """Write the lowered module's program without loading it, so for any machine."""
        image, handlers = self._image() if self.options.target == "cpu" else (None, [])
        contents = self._contents(image, calls_python=bool(handlers))
        assert contents, "`prepare` keeps no source"
        if self.keep and contents.native and self.context.target.runs_on(targets.host()):
            self.keep(contents)
        contents.save(path)

    def _link_for_cpu(self) -> tuple[Program, Contents | None]:
        from terrace.backends.cpu.executable import Executable

        if not (target := self.context.target).runs_on(targets.host()):
            raise InputError(
                f"this machine lacks instructions that code for {target.cpu} uses",
                fix="leave out the architecture, to compile for this machine",
            )
        image, handlers = self._image()
        contents = self._contents(image, calls_python=bool(handlers))
        if self.keep and contents and contents.native:
            self.keep(contents)
        run = Executable(image, self.options.threads, handlers).run
        return Program(self.signature, "cpu", run, run), contents

    def _image(self) -> "tuple[Image, list[Handler]]":
        from terrace.backends.cpu.link import Layout

        with self._blamed_on_linking():
            return Layout(self.module, self.context).image(self.externals)

    def _blamed_on_linking(self) -> AbstractContextManager[None]:
        from terrace.backends.binary import link_host_code

        return blamed_on(Step(link_host_code), self.module, self.context)

    def _link_for_gpu(self) -> Program:
        from terrace.backends.cuda.runtime.program import link

        assert self.context.gpu
        with self._blamed_on_linking():
            target = self.options.target
            return link(self.module, self.signature, target, self.context.gpu, self.externals)

    def _interpreted(self) -> Program:
        from terrace.interpreter import Interpreter

        interpreter, turn = Interpreter(self.module, self.externals), threading.RLock()
        name = self.signature.name

        def interpret(arguments: list[Array]) -> list[Array]:
            with turn:
                return interpreter.call(name, arguments)

        return Program(self.signature, "reference", interpret)

    def _contents(self, image: "Image | None", *, calls_python: bool = False) -> Contents | None:
        """Native code that calls Python is not kept, since what it calls is made from its IR."""
        if (source := self.source) is None:
            return None
        native = None
        if image:
            from terrace.backends.cpu.stored import Native

            source = source.sharing([image.mutable.get(*each) for each in enumerate(image.globals)])
            native = None if calls_python else Native(self.context.target, self.signature, image)
        elif self.context.gpu:
            values = (op.properties.get("initial_value") for op in self.module.body.entry)
            source = source.sharing([v.array() for v in values if isinstance(v, Elements)])
        donated = [p.index for p in self.signature.parameters if p.is_donated]
        keywords = self.options.keywords(self.signature.name, donated)
        return Contents(keywords, [*self.options.externals], source, native)


def enter(module: Module, options: Options, *, keep_source: bool = False) -> Compilation:
    """Choose the entry, and mark which of its arguments may be overwritten."""
    from terrace.analysis.support import require_supported  # It imports the large dialects.

    gpu = _gpu(options)
    chosen = None if gpu or options.arch is None else targets.named(options.arch)
    entry = choose_entry(module, options.entry)
    require_supported(module, entry)
    signature = Signature(entry, options.donate)
    source = KeptSource.of(module) if keep_source else None
    for index, type in enumerate(entry.function_type.inputs):
        if isinstance(type, TensorType):
            writable = TRUE if index in options.donate else FALSE
            entry.set_argument_attribute(index, "bufferization.writable", writable)
    entry.sym_visibility = None  # Or it would be dropped as dead code.
    context = Context(chosen, options.strict, entry.sym_name, gpu=gpu, tf32=options.tf32)
    if options.kernel is not None:
        context.tuning = targets.Tuning(kernel=options.kernel)
    elif options.target == "cuda":
        from terrace.backends.cuda import records

        records.recall(module, context)
    externals = bind(module, options.externals)
    return Compilation(module, context, signature, options, externals, source=source)


def _gpu(options: Options) -> targets.GpuTarget | None:
    """The GPU that was named, or else this machine's, or else the oldest that we compile for."""
    if not options.is_for_gpu:
        return None
    if options.target == "cuda" and options.arch is None:
        from terrace.backends.cuda.runtime.bindings import local_gpu

        if found := local_gpu():
            return found
    return targets.gpu_named(options.arch or "sm_80")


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
