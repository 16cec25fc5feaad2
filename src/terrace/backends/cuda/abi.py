"""How the host passes values to a kernel.

First come the address of the status word (64 bits) and the number after which the kernel's fault
sites are counted (32 bits). A scalar, or each element of a vector, is then one parameter of the
size that NumPy gives it. A memref is the address of its first element, and then 64 bits for each
of its `fields` that is dynamic. Last come the tensor maps, of 128 bytes each.
"""

from typing import NamedTuple

from terrace.ir.types import MemRefType


class MapSpec(NamedTuple):
    """A tensor map of all of a memref argument. It is all zeros if the memref is empty."""

    argument: int
    box: tuple[int, ...]
    """Outermost first, as a shape is."""
    swizzle: int


def fields(type: MemRefType) -> tuple[int, ...]:
    """The offset, the sizes and the strides, in elements."""
    layout = type.strided
    return layout.offset, *type.shape, *layout.strides
