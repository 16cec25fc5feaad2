"""Running all the threads of a block, barriers and all, as one task."""

from terrace.transforms.threads.phases import threads_to_loops

__all__ = ["threads_to_loops"]
