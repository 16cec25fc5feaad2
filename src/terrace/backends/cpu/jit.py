"""Compile LLVM IR text for a `CpuTarget`, and load object code into this process.

A module needs no `target triple`, `target datalayout`, target attributes or declarations of
`llvm.*` intrinsics. Without a "min-legal-vector-width" attribute, 512-bit vectors stay whole.
Invalid IR or a crash of LLVM is a compiler bug, and raises RuntimeError. Everything here may
be called from any thread. Importing this module imports LLVM.
"""

from __future__ import annotations

import contextlib
import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from terrace import system
from terrace.backends import cache
from terrace.backends.cpu import batch, codegen, server
from terrace.errors import UnsupportedError
from terrace.target import CpuTarget


def compile_objects(modules: Iterable[str], target: CpuTarget) -> list[bytes]:
    """Object code for each module, in order, from the disk cache where it is there.

    Equal texts compile once, and the rest in parallel where that pays, even while an iterator
    makes the later ones.
    """
    store, machine = cache.default(), _machine(target)
    keys, missing, objects = list[str](), list[str](), dict[str, bytes]()

    def uncached() -> Iterator[str]:
        for ir in modules:
            keys.append(key := cache.key("object", *identity(target), ir))
            if key not in objects:
                objects[key] = store.get(key) or b""
                if not objects[key]:
                    missing.append(key)
                    yield ir

    with contextlib.closing(batch.compile_all(uncached(), machine, system.usable_cores())) as made:
        for index, code in made:
            objects[missing[index]] = code
            store.put(missing[index], code)
    return [objects[key] for key in keys]


def compile_object(ir: str, target: CpuTarget) -> bytes:
    """Object code for one module, past the cache."""
    return server.answer(("object_code", ir, tuple(_machine(target))))


def assembly(ir: str, target: CpuTarget) -> str:
    """The instructions that `compile_object` would choose, as text."""
    return server.answer(("assembly", ir, tuple(_machine(target))))


def optimized_ir(ir: str, target: CpuTarget) -> str:
    """The IR from which those instructions are chosen."""
    return server.answer(("optimized_ir", ir, tuple(_machine(target))))


def identity(target: CpuTarget) -> tuple[str, ...]:
    """What object code depends on, beside its IR and terrace itself: a part of cache keys."""
    return (str(codegen.llvm.llvm_version_info), *_machine(target))


def _machine(target: CpuTarget) -> codegen.Machine:
    return codegen.Machine(target.triple, target.cpu, target.features)


class Library:
    """Objects linked into this process. Their code is freed with this instance, so keep it.

    An undefined symbol is looked for in the other objects, then in `imports` (addresses by
    name), then in the C library and libm; one that is nowhere raises `terrace.Error`. Equal
    objects are loaded once. Libraries do not see each other, so their names never clash.
    """

    def __init__(
        self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]
    ) -> None:
        distinct = list(dict.fromkeys(objects))
        symbols = [symbol for code in distinct for symbol in _global_symbols(code)]
        defined = {name for name, is_defined in symbols if is_defined}
        builder = codegen.llvm.JITLibraryBuilder()
        for code in distinct:
            builder.add_object_img(code)
        for name in sorted({name for name, _ in symbols} - defined - {"_GLOBAL_OFFSET_TABLE_"}):
            address = imports.get(name) or system.native_symbol(name)
            if address is None:
                raise UnsupportedError(
                    f"the compiled code calls {name!r}, which neither the program nor this "
                    "machine's C libraries define",
                    fix="give that function a body in the program",
                )
            builder.import_symbol(name, address)
        names = list(exports)
        for name in names:
            builder.export_symbol(name)
        with codegen.LOCK, contextlib.ExitStack() as stack:
            codegen.initialize()
            linker = codegen.llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            stack.enter_context(linker)
            linked = stack.enter_context(builder.link(linker, "terrace"))
            self._addresses: dict[str, int] = {name: linked[name] for name in names}
            resources = stack.pop_all()
        self._finalizer = weakref.finalize(self, _unload, resources)
        self._finalizer.atexit = False  # A daemon thread may still be running this code.

    def address(self, name: str) -> int:
        """Where an exported function or variable is. ctypes.CFUNCTYPE calls it without the GIL."""
        return self._addresses[name]


def _unload(resources: contextlib.ExitStack[Any]) -> None:
    with codegen.LOCK:
        resources.close()


def _global_symbols(code: bytes) -> Iterator[tuple[str, bool]]:
    """Each global symbol of a 64-bit ELF object, and whether the object defines it."""
    symbol_table = 2
    table_offset, section_count = struct.unpack_from("<40xQ12xH", code)
    headers = code[table_offset : table_offset + 64 * section_count]
    sections = list(struct.iter_unpack("<4xI16xQQII16x", headers))
    for kind, offset, size, strings, first_global in sections:
        if kind == symbol_table:
            entries = code[offset + 24 * first_global : offset + size]
            for name, section in struct.iter_unpack("<I2xH16x", entries):
                start = sections[strings][1] + name
                yield code[start : code.index(0, start)].decode(), section != 0
