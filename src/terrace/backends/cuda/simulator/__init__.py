"""Runs PTX in NumPy, and reports what a GPU would refuse or get wrong in silence.

    memory = Memory()
    address = memory.allocate(4096)
    Function(ptx, "kernel", memory).launch((8, 1, 1), (128, 1, 1), [address.to_bytes(8, "little")])

It follows the PTX specification, and knows nothing of our emitter. Each module of `_RULES` adds its
instructions to the table in `decoding`.
"""

import importlib

from terrace.backends.cuda.simulator.executor import Conflicts, Function
from terrace.backends.cuda.simulator.faults import SimulationError
from terrace.backends.cuda.simulator.memory import Memory

__all__ = ["Conflicts", "Function", "Memory", "SimulationError"]

_RULES = ("accesses", "arithmetic", "barriers", "bulk", "mbarriers", "moves", "printf", "warps")
for _name in _RULES:
    importlib.import_module(f"{__name__}.{_name}")
