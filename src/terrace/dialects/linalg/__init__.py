"""Structured ops: a loop nest, an indexing map for each operand, and a scalar body."""

from terrace.dialects.linalg import syntax
from terrace.dialects.linalg.named import (
    BatchMatmul,
    BatchReduceMatmul,
    Contract,
    Copy,
    Elementwise,
    Fill,
    Matmul,
    Named,
)
from terrace.dialects.linalg.structured import (
    ITERATORS,
    MAPS,
    PARALLEL,
    REDUCTION,
    Broadcast,
    Generic,
    LoopIndex,
    Map,
    Reduce,
    Structured,
    Transpose,
    Yield,
    dialect,
)
from terrace.dialects.linalg.whole import Pack, Softmax, UnPack

__all__ = [
    "ITERATORS",
    "MAPS",
    "PARALLEL",
    "REDUCTION",
    "BatchMatmul",
    "BatchReduceMatmul",
    "Broadcast",
    "Contract",
    "Copy",
    "Elementwise",
    "Fill",
    "Generic",
    "LoopIndex",
    "Map",
    "Matmul",
    "Named",
    "Pack",
    "Reduce",
    "Softmax",
    "Structured",
    "Transpose",
    "UnPack",
    "Yield",
    "dialect",
    "syntax",
]
