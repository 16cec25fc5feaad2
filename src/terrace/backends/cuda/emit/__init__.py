"""The PTX emitter. Each module here registers the rules for one family of ops."""

from terrace.backends.cuda.emit import (
    arith,
    barriers,
    control,
    fragments,
    gpu,
    memref,
    shares,
    tiles,
    tma,
    transfers,
    vector,
    wgmma,
)
from terrace.backends.cuda.emit.kernel import Emitted, emit_kernel

RULE_MODULES = arith, control, fragments, gpu, memref, transfers, vector
SM_90_RULE_MODULES = barriers, shares, tiles, tma, wgmma

__all__ = ["Emitted", "emit_kernel"]
