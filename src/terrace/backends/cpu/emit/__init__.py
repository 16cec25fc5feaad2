"""From IR on buffers to the text of LLVM modules: one for the host, one for each `gpu.module`.

Every index is trusted. Each module imported below adds its rules to the table in `emitter`.
"""

from terrace.backends.cpu.emit import (
    affine,
    allocation,
    arith,
    boundary,
    contract,
    control,
    gpu,
    memref,
    reductions,
    transfers,
    vector,
)
from terrace.backends.cpu.emit.boundary import ENTRY, host_text
from terrace.backends.cpu.emit.gpu import kernel_text

_RULES = (
    affine,
    allocation,
    arith,
    boundary,
    contract,
    control,
    gpu,
    memref,
    reductions,
    transfers,
    vector,
)

__all__ = ["ENTRY", "host_text", "kernel_text"]
