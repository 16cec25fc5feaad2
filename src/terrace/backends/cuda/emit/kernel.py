"""One kernel as a PTX file: its parameters, its memories and its body."""

import hashlib
import math
from typing import NamedTuple

from terrace import limits
from terrace.backends.cuda import abi
from terrace.backends.cuda.emit import values
from terrace.backends.cuda.emit.code import Reg
from terrace.backends.cuda.emit.emitter import Emitter
from terrace.backends.cuda.emit.fragments import find_fragments
from terrace.backends.cuda.emit.gpu import MOST_THREADS, uniform_warp
from terrace.backends.cuda.emit.index import WIDE, Index
from terrace.backends.cuda.emit.memref import allocate
from terrace.backends.cuda.emit.values import Buffer, Held
from terrace.backends.emitting.rules import refusing_at
from terrace.dialects import cf, gpu, nvvm, scf
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation
from terrace.ir.types import DYNAMIC, I1, MemRefType, Type, VectorType
from terrace.target import GpuTarget
from terrace.transforms.gpu.marks import PERSISTENT, WGMMA

_PARAMETER_BYTES = 4096
_LOCAL_BYTES = 512 << 10


class Emitted(NamedTuple):
    ptx: str
    entry: str
    shared_bytes: int
    sites: list[cf.Assert]
    maps: list[abi.MapSpec]
    persistent: bool


def emit_kernel(kernel: gpu.Func, target: GpuTarget, strict: bool, cluster: int = 1) -> Emitted:
    e, parameters = Emitter(kernel, strict, cluster), _Parameters()
    threads, ops = math.prod(kernel.known_block_size or ()), kernel.walk()
    e.fragments, e.persistent = find_fragments(kernel), any(map(_is_persistent, ops))
    special = next(filter(_needs_warp_groups, ops), None)
    if special and not target.has_warp_groups:
        fix = "compile for sm_90"
        raise special.error(f"cannot run on {target.arch}", fix=fix, kind=UnsupportedError)
    if product := next((op for op in ops if WGMMA in op.attributes), None):
        if kernel.known_block_size != (threads, 1, 1) or threads % 128:
            fix = "launch a constant multiple of 128 threads, along x"
            raise product.error("needs whole warp groups", fix=fix, kind=UnsupportedError)
        e.warp = uniform_warp(e.code, threads)
    with refusing_at(kernel):
        for argument in kernel.body.entry.arguments[: len(kernel.function_type.inputs)]:
            e.bind(argument, parameters.take(e, argument))
        for buffer in kernel.workgroup_buffers:
            e.bind(buffer, allocate(e, buffer, ".shared"))
        for buffer in kernel.private_buffers:
            e.bind(buffer, allocate(e, buffer, ".local"))
    e.region(kernel.body)
    e.code.do("ret")

    for name in e.maps.values():
        parameters.add_map(name)
    shared_bytes = -(-e.shared_bytes // 128) * 128
    for what, needed, limit, fix in (
        ("threads a block", threads, MOST_THREADS, "launch more blocks of fewer threads"),
        ("bytes of shared memory", shared_bytes, target.shared_bytes, "use smaller buffers"),
        ("bytes of a thread's own memory", e.local_bytes, _LOCAL_BYTES, "use smaller buffers"),
        ("bytes of arguments", parameters.bytes, _PARAMETER_BYTES, "pass them in a memref"),
    ):
        if needed > limit:
            message = f"this kernel needs {needed} {what}, and {target.arch} allows {limit}"
            raise UnsupportedError(message, kernel.location, fix)

    arch, alignment = (f"{target.arch}a", 1024) if special else (target.arch, 128)
    head = [".version 8.0", f".target {arch}", ".address_size 64", ""]
    head += [f".extern .shared .align {alignment} .b8 shared[];", f"// {shared_bytes} bytes", ""]
    head += e.definitions
    body = ["(", ",\n".join(f"  {each}" for each in parameters.declarations), ")"]
    if kernel.known_block_size and threads > 0:
        body.append(".maxntid {}, {}, {}".format(*kernel.known_block_size))
    if kernel.find(nvvm.SetMaxRegister):  # Without a limit to start from, ptxas ignores it.
        body.append(".minnctapersm 1")
    if cluster > 1:
        body += ".explicitcluster", f".reqnctapercluster {cluster}, 1, 1"
    body += ["{", *e.code.lines(), "}", ""]
    text = "\n".join(body).replace("$SHARED_BYTES", str(shared_bytes))
    entry = "kernel_" + hashlib.sha256("\n".join([*head, text]).encode()).hexdigest()[:16]
    ptx = "\n".join([*head, f".visible .entry {entry}{text}"])
    return Emitted(ptx, entry, shared_bytes, [*e.sites], [*e.maps], e.persistent)


def _is_persistent(op: Operation) -> bool:
    return (
        isinstance(op, scf.For)
        and PERSISTENT in op.attributes
        and op.step.producer is not None
        and op.step.producer.name == gpu.GridDim.name
    )


def _needs_warp_groups(op: Operation) -> bool:
    new = op.name.startswith(("nvvm.", "nvgpu.mbarrier.", "nvgpu.tma."))
    return new or WGMMA in op.attributes


class _Parameters:
    """Declares and loads parameters in the order of `abi`."""

    def __init__(self) -> None:
        self.declarations = [".param .u64 status", ".param .u32 sites"]
        self.bytes = 12

    def take(self, e: Emitter, value: AnyValue) -> Held:
        if not isinstance(type := value.type, MemRefType):
            element = type.element if isinstance(type, VectorType) else type
            loaded = (self._number(e, element) for _ in range(values.count_of(type)))
            return [values.from_bits(e.code, each, element) for each in loaded]
        data, rank = Index.of(self._load(e, 8, 64)), type.rank
        offset, *rest = (
            Index.of(self._load(e, 8, 64), (0, limits.ELEMENTS) if 0 < at <= rank else WIDE)
            if number == DYNAMIC
            else Index(number)
            for at, number in enumerate(abi.fields(type))
        )
        return Buffer(type.element, ".global", data, offset, tuple(rest[:rank]), tuple(rest[rank:]))

    def add_map(self, name: str) -> None:
        self.declarations.append(f".param .align 64 .b8 {name}[128]")
        self.bytes = -(-self.bytes // 64) * 64 + 128

    def _number(self, e: Emitter, type: Type) -> Reg:
        return self._load(e, values.size_of(type), 32 if type is I1 else values.bits_of(type))

    def _load(self, e: Emitter, size: int, bits: int) -> Reg:
        name = f"p{len(self.declarations) - 2}"
        self.declarations.append(f".param .b{8 * size} {name}")
        self.bytes = -(-self.bytes // size) * size + size
        return e.code.early(bits, f"ld.param.b{8 * size}", f"[{name}]")
