"""Where buffers live, and when they are freed."""

from terrace.transforms.memory.plan import deallocate, plan_memory

__all__ = ["deallocate", "plan_memory"]
