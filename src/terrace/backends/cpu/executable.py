"""Linked native code, and what Python does on each side of a call of it."""

import array
import ctypes
import math
import struct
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

_SMALL_BYTES = 4096
"""NumPy allocates and frees a result up to this size several times faster than we hand one over."""


class Executable:
    """Takes arrays that `Signature.bind` has checked. It holds no IR."""

    def __init__(
        self, image: Image, threads: int | None, handlers: "Sequence[Handler]" = ()
    ) -> None:
        self.threads = min(threads or system.usable_cores(), runtime.MAX_THREADS)
        self.globals, self._faults, self._location = [*image.globals], image.faults, image.location
        for number, alignment in image.alignments.items():
            self.globals[number] = _aligned(self.globals[number], alignment)
        allocator = memory.allocator()
        library = runtime.load(image.objects, [ENTRY], allocator.symbols)
        table = np.array(image.table, np.uint64)
        for slot in image.addresses:
            table[slot] = self.globals[image.table[slot]].ctypes.data
        self._kept, self._recycle = (library, table), allocator.recycle
        self._enter = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.address(ENTRY))
        self._dispatcher = _dispatcher(handlers) if handlers else None
        callback = self._dispatcher.address if self._dispatcher else 0
        head = 0, 0, self.threads, callback, table.ctypes.data  # As `CallWord` numbers them.
        inputs = image.type.inputs
        self._unranked = [i for i, t in enumerate(inputs) if isinstance(t, UnrankedMemRefType)]
        self._put_arguments = struct.Struct(f"{len(inputs)}q").pack_into
        self._first_byte = 8 * len(head)
        self._blank = array.array("q", [*head, *[0] * len(inputs)])
        self._readers: list[tuple[Reader, int]] = []
        self._small: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []
        for type in image.type.results:
            reader, start = Reader(type), len(self._blank)
            self._readers.append((reader, start))
            self._blank.extend([0] * (1 + reader.words))
            # An external function may count on the alignment of an allocation.
            if not handlers and (shape := _small_shape(type, reader.dtype)) is not None:
                self._small.append((start, shape, reader.dtype))
                self._blank[start + 1] = math.prod(shape) * reader.dtype.itemsize

    def run(self, arguments: list[Array], offers: Sequence[Array | None] = ()) -> list[Array]:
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
        self._put_arguments(words, self._first_byte, *map(id, arguments))
        offered: dict[int, Array] = {}
        for start, shape, dtype in self._small:
            offered[start] = offer = np.empty(shape, dtype)
            words[start] = id(offer)
        if offers:
            for (_, start), offer in zip(self._readers, offers, strict=True):
                if offer is not None:
                    offered[start], words[start], words[start + 1] = offer, id(offer), offer.nbytes
        call = words.buffer_info()[0]
        if self._dispatcher is None:
            status: int = self._enter(call)
        else:
            # `session` outlives this block, and with it the arrays in which a result may lie.
            with self._dispatcher.serving(call) as session:
                status = self._enter(call)
            if session.failure is not None:
                raise session.failure
        if status:
            raise ExecutionError(*self._faults[status - 1])
        results: list[Array] = []
        owners: dict[int, Allocation] = {}
        for reader, start in self._readers:
            if (header := words[start]) == TAKEN:
                offer = offered[start]
                results.append(reader.shaped(words, start + 1, offer) if offers else offer)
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


def _aligned(data: Array, alignment: int) -> Array:
    room = system.allocate(data.nbytes + alignment)
    copy = room[-room.ctypes.data % alignment :][: data.nbytes]
    copy[...] = data.reshape(-1).view(np.uint8)
    return copy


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
