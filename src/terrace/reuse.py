"""Programs that were compiled before: saved ones, and those in the cache."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from terrace import target as targets
from terrace.backends import cache
from terrace.backends.saved.blocks import Reader
from terrace.backends.saved.contents import reading, unpack
from terrace.backends.saved.file import Bytes
from terrace.compilation import Compilation, Options, enter
from terrace.dialects.builtin import Module
from terrace.errors import InputError
from terrace.program import Program


def through_cache(
    data: Bytes, file: str, options: Options, read: Callable[[], Module]
) -> Program | Compilation:
    """The cache's program for `data`, or else a compilation of `read()` that puts it there."""
    if options.target != "cpu" or options.externals or not cache.keeps_programs():
        return enter(read(), options, keep_source=True)

    from terrace.backends.cpu.recall import Entry

    entry = Entry(data, _cpu(options), repr(replace(options, threads=None)))
    if payload := entry.get():
        return Saved(payload, "an entry of the cache", file).program(options)
    compilation = enter(read(), options, keep_source=True)
    compilation.keep = entry.keeper()
    return compilation


def _cpu(options: Options) -> targets.CpuTarget:
    return targets.named(options.arch or "native")


class Saved:
    """A payload whose checksum is right. Errors call it `name`, and its source `file`."""

    def __init__(self, payload: memoryview, name: str, file: str | None = None) -> None:
        self._payload, self._name = payload, name
        with reading(name):
            self._reader = Reader(payload)
            self._contents = unpack(self._reader, file)

    def options(self, given: Mapping[str, Any]) -> Options:
        """Those that it was saved with, except for the `given` ones that are not None."""
        chosen = {name: value for name, value in given.items() if value is not None}
        saved = Options(**self._contents.keywords)
        asked = replace(saved, target=chosen.get("target", saved.target), kernel=None)
        if asked.is_for_gpu != saved.is_for_gpu or not _can_run(asked):
            saved = replace(asked, arch=None)
        options = replace(saved, **chosen)
        if missing := [name for name in self._contents.externals if name not in options.externals]:
            raise InputError(
                f"{self._name} was compiled with the external function {missing[0]!r}, "
                "which no file can hold",
                fix=f"give it again: terrace.load(..., externals={{{missing[0]!r}: ...}})",
            )
        return replace(options, donate=tuple(options.donate))

    def recall(self, options: Options) -> Program | Compilation:
        """Its own code, if that is what `options` would make here. Otherwise, a fresh start."""
        options = self.completed(options)
        if self._suits(options):
            return self.program(options)
        return through_cache(self._payload, self._contents.source.file, options, self.module)

    def completed(self, options: Options) -> Options:
        return replace(options, entry=options.entry or self._contents.keywords["entry"])

    def module(self) -> Module:
        with reading(self._name):
            return self._contents.source.module()

    def program(self, options: Options) -> Program:
        """Requires code that suits this process."""
        from terrace.backends.cpu import stored
        from terrace.backends.cpu.executable import Executable

        with reading(self._name):
            native = stored.restore(self._reader, self._contents.source.file, options.donate)
            run = Executable(native.image, options.threads).run
        program = Program(native.signature, "cpu", run, run)
        program.origin = options.origin(self._contents._replace(native=native))
        return program

    def _suits(self, options: Options) -> bool:
        is_same = options.keywords(options.entry, options.donate) == self._contents.keywords
        if not is_same or options.target != "cpu" or options.externals or not _can_run(options):
            return False

        from terrace.backends.cpu import stored

        with reading(self._name):
            return stored.suits(self._reader.description["native"], _cpu(options), options.threads)


def _can_run(options: Options) -> bool:
    """Whether this machine has the architecture, which a later release may have named."""
    if options.arch is None:
        return True
    if not options.is_for_gpu:
        is_known = options.arch in ("native", *targets.PRESETS)
        return is_known and _cpu(options).runs_on(targets.host())
    if (gpu := targets.GPUS.get(options.arch)) is None or options.target != "cuda":
        return gpu is not None

    from terrace.backends.cuda.runtime.bindings import local_gpu

    local = local_gpu() or gpu
    return gpu.arch <= local.arch and gpu.shared_bytes <= local.shared_bytes
