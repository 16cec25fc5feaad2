"""Compile each `gpu.module` on its own, and leave a `gpu.binary` of its PTX in its place.

Requires outlined kernels on buffers. Each kernel is a PTX file of its own that holds no name,
message or source line, so equal kernels have equal text. What the host must know of it is an
entry of `terrace.kernels`.

    gpu.binary @k {terrace.format = 1, terrace.kernels = [{name = "k", shared_bytes = 0, ...}]}
        [#gpu.object<#nvvm.target<chip = "sm_80">, assembly = ".version 8.0 ...">]
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from terrace.dialects import gpu
from terrace.errors import InputError, Location, Remark
from terrace.ir import Builder, Operation
from terrace.ir.attributes import (
    ArrayAttr,
    Attribute,
    DictionaryAttr,
    IntegerAttr,
    OpaqueAttr,
    StringAttr,
)
from terrace.ir.pipeline import Context
from terrace.target import GpuTarget

KERNELS, VERSION, FORMAT = "terrace.kernels", "terrace.format", 1


class Site(NamedTuple):
    """An assertion. A kernel reports the first of its sites as 1."""

    message: str
    location: Location


class Kernel(NamedTuple):
    ptx: str
    entry: str
    shared_bytes: int
    """It is all dynamic shared memory, which the launch must ask for."""
    sites: tuple[Site, ...]


@dataclass(frozen=True, slots=True)
class _Message(StringAttr):
    """Prints as a string. Like an op's location, its own lasts only as long as the process."""

    location: Location = field(compare=False)


def compile_modules(module: Operation, device: GpuTarget, context: Context) -> None:
    from terrace.backends.cuda.emit import emit_kernel

    for op in module.find(gpu.Module):
        objects, entries = list[Attribute](), list[Attribute]()
        for function in op.find(gpu.Func):
            if "gpu.kernel" not in function.attributes:
                continue
            made = emit_kernel(function, device, context.strict)
            target = f'#nvvm.target<chip = "{device.arch}">'
            objects.append(OpaqueAttr(f"#gpu.object<{target}, assembly = {StringAttr(made.ptx)}>"))
            sites = ArrayAttr(tuple(_Message(site.msg, site.location) for site in made.sites))
            facts = {
                "entry": StringAttr(made.entry),
                "name": StringAttr(function.sym_name),
                "shared_bytes": IntegerAttr(made.shared_bytes),
                "sites": sites,
            }
            entries.append(DictionaryAttr(tuple(facts.items())))
            context.remarks.append(_remark(op, function, made.shared_bytes))
        if objects:
            binary = Builder.before(op).add(gpu.Binary(op.sym_name, ArrayAttr(tuple(objects))))
            binary.attributes = {VERSION: IntegerAttr(FORMAT), KERNELS: ArrayAttr(tuple(entries))}
        op.erase()


def _remark(op: gpu.Module, function: gpu.Func, shared_bytes: int) -> Remark:
    counts = (inner.attributes.get("terrace.num_stages") for inner in function.walk())
    stages = max((count.value for count in counts if isinstance(count, IntegerAttr)), default=1)
    x, y, z = function.known_block_size or (0, 0, 0)
    data = {
        "module": op.sym_name,
        "kernel": function.sym_name,
        "threads": x * y * z or None,
        "shared_bytes": shared_bytes,
        "stages": stages,
    }
    message = f"@{op.sym_name} takes {shared_bytes} bytes of shared memory"
    return Remark("resources", function.location, message, data=data)


def kernels_of(module: Operation) -> dict[tuple[str, str], Kernel]:
    """What `compile_modules` left, by the path that a launch names."""
    found: dict[tuple[str, str], Kernel] = {}
    for op in module.find(gpu.Binary):
        entries = op.attributes.get(KERNELS)
        if op.attributes.get(VERSION) != IntegerAttr(FORMAT) or not isinstance(entries, ArrayAttr):
            raise _foreign(op)
        for code, entry in zip(op.objects.items, entries.items, strict=False):
            match code, dict(entry.items) if isinstance(entry, DictionaryAttr) else {}:
                case OpaqueAttr(text=text), {
                    "entry": StringAttr(value=symbol),
                    "name": StringAttr(value=name),
                    "shared_bytes": IntegerAttr(value=shared),
                    "sites": ArrayAttr(items=messages),
                }:
                    sites = tuple(
                        Site(m.value, m.location if isinstance(m, _Message) else op.location)
                        for m in messages
                        if isinstance(m, StringAttr)
                    )
                    found[op.sym_name, name] = Kernel(_assembly(text), symbol, shared, sites)
                case _:
                    raise _foreign(op)
    return found


def _assembly(text: str) -> str:
    quoted = text.partition('assembly = "')[2].rpartition('"')[0]
    return re.sub(r"\\([0-9A-F]{2})", lambda escape: chr(int(escape[1], 16)), quoted)


def _foreign(op: gpu.Binary) -> Exception:
    return op.error(
        "was not made by this version of terrace",
        fix="compile the gpu.module that it came from",
        kind=InputError,
    )
