"""Compile each `gpu.module` on its own, and leave a `gpu.binary` of its PTX in its place.

Requires outlined kernels on buffers. Each kernel is a PTX file of its own that holds no name,
message or source line, so equal kernels have equal text. What the host must know of it is an
entry of `terrace.kernels`.

    gpu.binary @k {terrace.format = 2, terrace.kernels = [{name = "k", shared_bytes = 0, ...}]}
        [#gpu.object<#nvvm.target<chip = "sm_80">, assembly = ".version 8.0 ...">]
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from terrace.backends.cuda.abi import MapSpec
from terrace.dialects import arith, gpu, nvvm
from terrace.errors import InputError, Location, Remark, UnsupportedError
from terrace.ir import Builder, Operation
from terrace.ir.attributes import (
    ArrayAttr,
    Attribute,
    DenseArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    OpaqueAttr,
    StringAttr,
)
from terrace.ir.pipeline import Context
from terrace.ir.types import I64
from terrace.target import GpuTarget
from terrace.transforms.gpu.marks import STAGES

KERNELS, VERSION, FORMAT = "terrace.kernels", "terrace.format", 2
_READABLE = IntegerAttr(1), IntegerAttr(FORMAT)
_SINCE_FORMAT_2 = {"cluster": IntegerAttr(1), "maps": ArrayAttr(()), "persistent": IntegerAttr(0)}
_LARGEST_CLUSTER = 8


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
    maps: tuple[MapSpec, ...] = ()
    cluster: int = 1
    """How many blocks along x make a cluster."""
    persistent: bool = False
    """It does all its work with any number of clusters along x, so fewer may be launched."""


@dataclass(frozen=True, slots=True)
class _Message(StringAttr):
    """Prints as a string. Like an op's location, its own lasts only as long as the process."""

    location: Location = field(compare=False)


def compile_modules(module: Operation, device: GpuTarget, context: Context) -> None:
    from terrace.backends.cuda.emit import emit_kernel

    launches: dict[tuple[str, ...], list[gpu.LaunchFunc]] = {}
    for launch in module.find(gpu.LaunchFunc):
        launches.setdefault(launch.kernel, []).append(launch)
    for op in module.find(gpu.Module):
        objects, entries = list[Attribute](), list[Attribute]()
        for function in op.find(gpu.Func):
            if "gpu.kernel" not in function.attributes:
                continue
            cluster = _cluster(function, launches.get((op.sym_name, function.sym_name), []))
            made = emit_kernel(function, device, context.strict, cluster)
            target = f'#nvvm.target<chip = "{device.arch}">'
            objects.append(OpaqueAttr(f"#gpu.object<{target}, assembly = {StringAttr(made.ptx)}>"))
            sites = ArrayAttr(tuple(_Message(site.msg, site.location) for site in made.sites))
            maps = (DenseArrayAttr((m.argument, m.swizzle, *m.box), I64) for m in made.maps)
            facts = {
                "cluster": IntegerAttr(cluster),
                "entry": StringAttr(made.entry),
                "maps": ArrayAttr(tuple(maps)),
                "name": StringAttr(function.sym_name),
                "persistent": IntegerAttr(int(made.persistent)),
                "shared_bytes": IntegerAttr(made.shared_bytes),
                "sites": sites,
            }
            entries.append(DictionaryAttr(tuple(facts.items())))
            context.remarks.append(_remark(op, function, made.shared_bytes))
        if objects:
            binary = Builder.before(op).add(gpu.Binary(op.sym_name, ArrayAttr(tuple(objects))))
            binary.attributes = {VERSION: IntegerAttr(FORMAT), KERNELS: ArrayAttr(tuple(entries))}
        op.erase()


def _cluster(kernel: gpu.Func, launches: list[gpu.LaunchFunc]) -> int:
    """The blocks in each cluster. Without a barrier among them, a kernel has no use for one."""
    sizes = (
        tuple(arith.constant_int(size or 1) for size in (op.cluster_x, op.cluster_y, op.cluster_z))
        for op in launches
    )
    if not (barriers := kernel.find(nvvm.ClusterBarrier)):
        return 1
    match [*set(sizes)] or [(1, 1, 1)]:
        case [(int(blocks), 1, 1)] if 0 < blocks <= _LARGEST_CLUSTER:
            return blocks
        case _:
            fix = f"give each launch the same constant size along x, up to {_LARGEST_CLUSTER}"
            raise barriers[0].error("needs a known cluster", fix=fix, kind=UnsupportedError)


def _remark(op: gpu.Module, function: gpu.Func, shared_bytes: int) -> Remark:
    counts = (inner.attributes.get(STAGES) for inner in function.walk())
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
        if op.attributes.get(VERSION) not in _READABLE or not isinstance(entries, ArrayAttr):
            raise _foreign(op)
        for code, entry in zip(op.objects.items, entries.items, strict=False):
            facts = dict(entry.items) if isinstance(entry, DictionaryAttr) else {}
            match code, _SINCE_FORMAT_2 | facts:
                case OpaqueAttr(text=text), {
                    "cluster": IntegerAttr(value=cluster),
                    "entry": StringAttr(value=symbol),
                    "maps": ArrayAttr(items=rows),
                    "name": StringAttr(value=name),
                    "persistent": IntegerAttr(value=persistent),
                    "shared_bytes": IntegerAttr(value=shared),
                    "sites": ArrayAttr(items=messages),
                }:
                    sites = tuple(
                        Site(m.value, m.location if isinstance(m, _Message) else op.location)
                        for m in messages
                        if isinstance(m, StringAttr)
                    )
                    maps = tuple(_map_spec(row, op) for row in rows)
                    found[op.sym_name, name] = Kernel(
                        _assembly(text), symbol, shared, sites, maps, cluster, bool(persistent)
                    )
                case _:
                    raise _foreign(op)
    return found


def _map_spec(row: Attribute, op: gpu.Binary) -> MapSpec:
    match row:
        case DenseArrayAttr(values=(argument, swizzle, *box)):
            return MapSpec(argument, tuple(box), swizzle)
        case _:
            raise _foreign(op)


def _assembly(text: str) -> str:
    quoted = text.partition('assembly = "')[2].rpartition('"')[0]
    return re.sub(r"\\([0-9A-F]{2})", lambda escape: chr(int(escape[1], 16)), quoted)


def _foreign(op: gpu.Binary) -> Exception:
    return op.error(
        "was not made by this version of terrace",
        fix="compile the gpu.module that it came from",
        kind=InputError,
    )
