"""The reference interpreter, which defines what IR means at every stage of the road.

It is exact and deterministic: each op rounds to its type, and reductions keep source order. It
raises ExecutionError, with the op's location, where compiled code would misbehave in silence.
Each module of `_RULES` adds its ops to the table in `machine`.
"""

import importlib

from terrace.interpreter.calls import Interpreter, evaluate, run

__all__ = ["Interpreter", "evaluate", "run"]

_RULES = (
    "accesses affine arith bufferization control gpu linalg memref nvgpu nvvm reductions tensor"
    " tm_tensor tma transfers vector views whole"
)
for _name in _RULES.split():
    importlib.import_module(f"{__name__}.{_name}")
