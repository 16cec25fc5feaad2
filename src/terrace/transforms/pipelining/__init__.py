"""Fetching ahead: `loops` pipelines loads, and `prefetch` asks a CPU's caches."""

from typing import TYPE_CHECKING

from terrace.lazy import attributes_from

if TYPE_CHECKING:
    from terrace.transforms.pipelining.loops import Options, pipeline_loops

__all__ = ["Options", "pipeline_loops"]
__getattr__ = attributes_from(__name__, dict.fromkeys(__all__, "loops"))
