"""What the simulator reports."""

from typing import Literal

from terrace.errors import ExecutionError

Kind = Literal[
    "bounds",
    "alignment",
    "unwritten",
    "in flight",
    "race",
    "deadlock",
    "trap",
    "phase",
    "bytes",
    "fence",
    "swizzle",
]


class SimulationError(ExecutionError):
    """Something that a GPU would refuse, or get wrong in silence. It points into the PTX."""

    kind: Kind


class Fault(Exception):
    """A report that has no place yet. `lane` is the thread at fault, among those that run."""

    def __init__(self, kind: Kind, message: str, lane: int) -> None:
        super().__init__(message)
        self.kind: Kind = kind
        self.message, self.lane = message, lane
