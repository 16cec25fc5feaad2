"""Kernels for a GPU. `mapping` is the pass that chooses among them."""

from typing import TYPE_CHECKING

from terrace.lazy import attributes_from

if TYPE_CHECKING:
    from terrace.transforms.gpu.mapping import Options, allocations_are_aligned, map_to_threads

__all__ = ["Options", "allocations_are_aligned", "map_to_threads"]
__getattr__ = attributes_from(__name__, dict.fromkeys(__all__, "mapping"))
