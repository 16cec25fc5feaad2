"""The reference interpreter, which defines what IR means at every stage of the road.

It is exact and deterministic: each op rounds to its type, and reductions keep source order. It
raises ExecutionError, with the op's location, where compiled code would misbehave in silence.
Each module imported below adds one dialect's rules to the table in `machine`.
"""

from terrace.interpreter import (
    affine,
    arith,
    bufferization,
    control,
    gpu,
    linalg,
    memref,
    tensor,
    tm_tensor,
    transfers,
    vector,
)
from terrace.interpreter.calls import Interpreter, evaluate, run

_RULES = (
    affine,
    arith,
    bufferization,
    control,
    gpu,
    linalg,
    memref,
    tensor,
    tm_tensor,
    transfers,
    vector,
)

__all__ = ["Interpreter", "evaluate", "run"]
