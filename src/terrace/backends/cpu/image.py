"""A compiled program as plain data, which holds no IR and no address."""

from typing import Any, NamedTuple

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
    globals: list[NDArray[Any]]
    """Aligned memory, which a program that is loaded from this image takes as its own."""
    mutable: dict[int, NDArray[Any]]
    """Each global that the program may write, by number: the bytes that it starts with, or one
    element that fills it."""
    table: list[int]
    addresses: list[int]
    """The slots of the table that hold the number of a global, to be replaced by its address."""
    faults: list[Fault]
    alignments: dict[int, int]
    """Each global that asks for more than `system.ALIGNMENT`, by number. Loading moves it."""
