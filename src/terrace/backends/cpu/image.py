"""A compiled program as plain data, which holds no IR and no address."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrace.errors import Location
from terrace.ir.types import FunctionType


class Fault(NamedTuple):
    message: str
    location: Location
    fix: str


class Image(NamedTuple):
    type: FunctionType
    """Of the entry, on buffers."""
    location: Location
    objects: list[bytes]
    globals: list[NDArray[np.uint8]]
    """Aligned memory, which a program that is loaded from this image takes as its own."""
    mutable: list[int]
    """The numbers of the globals that the program may write."""
    table: list[int]
    addresses: list[int]
    """The slots of the table that hold the number of a global, to be replaced by its address."""
    faults: list[Fault]
