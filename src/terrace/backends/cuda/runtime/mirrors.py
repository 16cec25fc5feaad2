"""Keeps an allocation's bytes on the host and on the device in step, copying only on demand."""

from typing import NamedTuple

from terrace.backends.cuda.runtime.device import Device
from terrace.interpreter.memory import Buffer, span
from terrace.parameter import Array

ALIGNMENT = 16
"""Kernels take every buffer's base to be a multiple of this."""


class Mirror:
    """Until it has an address, the host has the truth. Then the device has, but for `_changed`."""

    def __init__(
        self,
        device: Device,
        host: Array,
        *,
        is_constant: bool = False,
        is_blank: bool = False,
        base: int = 0,
    ) -> None:
        """`base` is the byte that must be aligned."""
        self.device, self.host, self.size = device, host, host.size
        self.is_constant, self.is_blank, self._skew = is_constant, is_blank, -base % ALIGNMENT
        self.address = 0
        self.is_owned = False
        self._current: set[tuple[int, int]] = set()
        self._changed: dict[tuple[int, int], None] = {}

    def to_device(self) -> None:
        """Make ready for a kernel, which may write anything."""
        if not self.address:
            self.address = self.device.allocate(self._skew + max(self.size, 1)) + self._skew
            self.is_owned = True
            self._changed = {} if self.is_blank else {(0, self.size): None}
        self.flush()
        self._current.clear()

    def flush(self) -> None:
        for low, high in self._changed:
            if low < high:
                self.device.upload(self.address + low, self.host[low:high])
        self._changed.clear()

    def to_host(self, low: int, high: int, writes: bool) -> None:
        """Make some bytes ready for host code."""
        self.is_blank &= not writes
        if not self.address or self.is_constant or low == high:
            return
        if (low, high) not in self._current:
            self.flush()
            self.device.download(self.host[low:high], self.address + low)
            self._current.add((low, high))
        if writes:
            self._changed[low, high] = None

    def release(self) -> None:
        if self.is_owned:
            self.device.free(self.address - self._skew)
        self.address, self.is_owned = 0, False


class Extent(NamedTuple):
    """Some bytes of a mirror, wherever that lies."""

    mirror: Mirror
    low: int
    high: int


def bytes_of(buffer: Buffer) -> tuple[int, int]:
    """Where in its allocation a buffer's lowest byte lies, and one past its highest."""
    if 0 in buffer.shape:
        return 0, 0
    low, high = span(buffer.shape, buffer.strides)
    start, width, size = buffer.start, buffer.element_bytes, buffer.allocation.bytes.size
    return min(max(start + low * width, 0), size), min(max(start + high * width, 0), size)
