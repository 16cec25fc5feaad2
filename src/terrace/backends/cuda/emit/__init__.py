"""The PTX emitter. Each module here registers the rules for one family of ops."""

from terrace.backends.cuda.emit import arith, control, fragments, gpu, memref, transfers, vector
from terrace.backends.cuda.emit.kernel import Emitted, emit_kernel

RULE_MODULES = arith, control, fragments, gpu, memref, transfers, vector

__all__ = ["Emitted", "emit_kernel"]
