"""Index arithmetic, loops and accesses, written as affine maps."""

from terrace.dialects.affine import syntax
from terrace.dialects.affine.accesses import (
    DmaStart,
    DmaWait,
    Load,
    Prefetch,
    Store,
    VectorLoad,
    VectorStore,
)
from terrace.dialects.affine.control import For, If, Parallel, Yield
from terrace.dialects.affine.indexing import (
    Apply,
    DelinearizeIndex,
    LinearizeIndex,
    Mapping,
    Max,
    Min,
    dialect,
)

__all__ = [
    "Apply",
    "DelinearizeIndex",
    "DmaStart",
    "DmaWait",
    "For",
    "If",
    "LinearizeIndex",
    "Load",
    "Mapping",
    "Max",
    "Min",
    "Parallel",
    "Prefetch",
    "Store",
    "VectorLoad",
    "VectorStore",
    "Yield",
    "dialect",
    "syntax",
]
