"""Linked native code, and what Python does on each side of a call of it."""

import array
import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from terrace import system
from terrace.backends.cpu import memory, runtime
from terrace.backends.cpu.abi import ENTRY, MAX_RANK, TAKEN
from terrace.backends.cpu.arrays import Allocation, Reader
from terrace.backends.cpu.image import Image
from terrace.errors import ExecutionError, InputError
from terrace.ir.types import BufferType, MemRefType, ShapedType, Type, UnrankedMemRefType

if TYPE_CHECKING:
    from terrace.backends.cpu.callbacks import Dispatcher, Handler

Array = NDArray[Any]

_SMALL_BYTES = 1024
"""NumPy allocates and frees a result up to this size several times faster than we hand one over."""


class Executable:
    """Takes arrays that `Signature.bind` has checked. It holds no IR."""

    def __init__(
        self, image: Image, threads: int | None, handlers: "Sequence[Handler]" = ()
    ) -> None:
        self.threads = min(threads or system.usable_cores(), runtime.MAX_THREADS)
        self.globals, self._faults, self._location = image.globals, image.faults, image.location
        allocator = memory.allocator()
        library = runtime.load(image.objects, [ENTRY], allocator.symbols)
        table = np.array(image.table, np.uint64)
        for slot in image.addresses:
            table[slot] = image.globals[image.table[slot]].ctypes.data
        self._kept, self._recycle = (library, table), allocator.recycle
        self._enter = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.address(ENTRY))
        self._dispatcher = _dispatcher(handlers) if handlers else None
        callback = self._dispatcher.address if self._dispatcher else 0
        head = 0, 0, self.threads, callback, table.ctypes.data  # As `CallWord` numbers them.
        inputs, self._first = image.type.inputs, len(head)
        self._unranked = [i for i, t in enumerate(inputs) if isinstance(t, UnrankedMemRefType)]
        self._readers: list[tuple[Reader, int]] = []
        self._small: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []
        count = len(head) + len(inputs)
        for type in image.type.results:
            self._readers.append((reader := Reader(type), count))
            # An external function may count on the alignment of an allocation.
            if not handlers and (shape := _small_shape(type, reader.dtype)) is not None:
                self._small.append((count, shape, reader.dtype))
            count += 1 + reader.words
        self._blank = array.array("q", [*head, *[0] * (count - len(head))])

    def __call__(self, arguments: list[Array], offers: Sequence[Array | None] = ()) -> list[Array]:
        """`offers` has an array, or None, for each result. One that was used is returned.

        They are row-major and writable, and share no memory with each other or with an argument.
        """
        for index in self._unranked:
            if arguments[index].ndim > MAX_RANK:
                raise InputError(
                    f"argument {index} has rank {arguments[index].ndim}, but an unranked one may "
                    f"have at most {MAX_RANK}",
                    self._location,
                    "give the argument's type a rank",
                )
        words = self._blank[:]
        offered: dict[int, Array] = {}
        for position, argument in enumerate(arguments, self._first):
            words[position] = id(argument)
        for start, shape, dtype in self._small:
            offered[start] = np.empty(shape, dtype)
        if offers:
            pairs = zip(self._readers, offers, strict=True)
            offered |= {start: offer for (_, start), offer in pairs if offer is not None}
        for start, offer in offered.items():
            words[start], words[start + 1] = id(offer), offer.nbytes
        call = words.buffer_info()[0]
        if self._dispatcher is None:
            return self._results(self._enter(call), words, arguments, offered)
        with self._dispatcher.serving(call) as session:
            status = self._enter(call)
            if session.failure:
                raise session.failure
            return self._results(status, words, arguments, offered)

    def _results(
        self, status: int, words: Sequence[int], arguments: list[Array], offered: dict[int, Array]
    ) -> list[Array]:
        if status:
            raise ExecutionError(*self._faults[status - 1])
        results: list[Array] = []
        owners: dict[int, Allocation] = {}
        for reader, start in self._readers:
            if (header := words[start]) == TAKEN:
                results.append(reader.shaped(words, start + 1, offered[start]))
                continue
            if not header:
                results.append(_borrowed(reader, words, start + 1, [*arguments, *offered.values()]))
                continue
            if header not in owners:
                owners[header] = Allocation(header, self._recycle)
            results.append(reader.array(words, start + 1, owners[header]))
        return results


def _dispatcher(handlers: "Sequence[Handler]") -> "Dispatcher":
    from terrace.backends.cpu.callbacks import Dispatcher  # Loading a program needs no dialects.

    return Dispatcher(handlers)


def _small_shape(type: Type, dtype: np.dtype[Any]) -> tuple[int, ...] | None:
    if isinstance(type, MemRefType) and type.is_static:
        return type.shape if type.size * dtype.itemsize <= _SMALL_BYTES else None
    return None if isinstance(type, ShapedType | BufferType) else ()


def _borrowed(reader: Reader, words: Sequence[int], start: int, given: list[Array]) -> Array:
    """A result that the call did not allocate: a view if of an array that it got, or a copy."""
    for each in given:
        low, high = byte_bounds(each)
        if low <= words[start] < high:
            return reader.array(words, start, each)
    return reader.array(words, start).copy()
