"""What each compiled kernel takes of a multiprocessor, as remarks for `terrace explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from terrace.backends.cuda import binary, ptxas
from terrace.errors import Note, Remark
from terrace.ir import Operation
from terrace.target import GpuTarget

_WARP = 32
_PARTITIONS, _PARTITION_REGISTERS, _REGISTER_UNIT = 4, 16384, 256
_RESERVED_BYTES = 1024
"""The shared memory that the driver takes for each block."""


def resident_blocks(gpu: GpuTarget, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks fit on a multiprocessor. `registers` are those of one thread."""
    warps = -(-threads // _WARP)
    per_warp = -(-max(registers, 1) * _WARP // _REGISTER_UNIT) * _REGISTER_UNIT
    return min(
        gpu.resident_blocks,
        gpu.resident_threads // _WARP // warps,
        _PARTITIONS * (_PARTITION_REGISTERS // per_warp) // warps,
        (gpu.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES),
    )


def with_resources(
    remarks: Sequence[Remark], module: Operation, gpu: GpuTarget
) -> Iterator[Remark]:
    """`remarks`, with what only `ptxas` knows added to those about resources."""
    kernels = binary.kernels_of(module)
    for remark in remarks:
        if remark.kind != "resources":
            yield remark
            continue
        data = {**remark.data, "registers": None, "spill_bytes": None, "occupancy": None}
        parts = [remark.message, f"{data['stages']} stage{'s' * (data['stages'] != 1)}"]
        if not ptxas.find():
            fix = "pip install nvidia-cuda-nvcc to see registers and occupancy"
            yield replace(remark, message=", ".join(parts), fix=fix, data=data)
            continue
        kernel = kernels[remark.data["module"], remark.data["kernel"]]
        cubin = ptxas.assemble(kernel.ptx, gpu.arch)
        data.update(registers=cubin.registers, spill_bytes=cubin.spill_bytes)
        data["warnings"] = list(cubin.warnings)
        notes = tuple(Note(remark.location, warning) for warning in cubin.warnings)
        parts.append(f"{cubin.registers} registers a thread")
        if cubin.spill_bytes:
            parts.append(f"{cubin.spill_bytes} bytes of spills")
        if threads := remark.data["threads"]:
            blocks = resident_blocks(gpu, threads, cubin.registers, kernel.shared_bytes)
            data["occupancy"] = share = blocks * -(-threads // _WARP) * _WARP / gpu.resident_threads
            parts.append(f"occupancy {share:.0%} ({blocks} x {threads} threads)")
        yield replace(remark, message=", ".join(parts), notes=notes, data=data)
