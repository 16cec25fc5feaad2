"""Linked native code, and what Python does on each side of a call of it."""

import array
import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from terrace import system
from terrace.backends.cpu import memory, runtime
from terrace.backends.cpu.arrays import Allocation, Reader
from terrace.backends.cpu.callbacks import Dispatcher, Handler
from terrace.backends.cpu.emit import ENTRY
from terrace.backends.cpu.emit.values import MAX_RANK
from terrace.backends.cpu.image import Image
from terrace.errors import ExecutionError, InputError
from terrace.ir.types import UnrankedMemRefType

Array = NDArray[Any]


class Executable:
    """Takes arrays that `Signature.bind` has checked. It holds no IR."""

    def __init__(self, image: Image, threads: int | None, handlers: Sequence[Handler] = ()) -> None:
        self.threads = min(threads or system.usable_cores(), runtime.MAX_THREADS)
        self.globals, self._faults, self._location = image.globals, image.faults, image.location
        allocator = memory.allocator()
        library = runtime.load(image.objects, [ENTRY], allocator.symbols)
        table = np.array(image.table, np.uint64)
        for slot in image.addresses:
            table[slot] = image.globals[image.table[slot]].ctypes.data
        self._kept, self._recycle = (library, table), allocator.recycle
        self._enter = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.address(ENTRY))
        self._dispatcher = Dispatcher(handlers) if handlers else None
        callback = self._dispatcher.address if self._dispatcher else 0
        self._head = 0, 0, self.threads, callback, table.ctypes.data  # As `CallWord` numbers them.
        inputs = image.type.inputs
        self._unranked = [i for i, t in enumerate(inputs) if isinstance(t, UnrankedMemRefType)]
        self._readers: list[tuple[Reader, int]] = []
        count = len(self._head) + len(inputs)
        for type in image.type.results:
            self._readers.append((reader := Reader(type), count))
            count += 1 + reader.words
        self._room = (0,) * (count - len(self._head) - len(inputs))

    def __call__(self, arguments: list[Array]) -> list[Array]:
        for index in self._unranked:
            if arguments[index].ndim > MAX_RANK:
                raise InputError(
                    f"argument {index} has rank {arguments[index].ndim}, but an unranked one may "
                    f"have at most {MAX_RANK}",
                    self._location,
                    "give the argument's type a rank",
                )
        words = array.array("q", [*self._head, *map(id, arguments), *self._room])
        call = words.buffer_info()[0]
        if self._dispatcher is None:
            return self._results(self._enter(call), words.tolist(), arguments)
        with self._dispatcher.serving(call) as session:
            status = self._enter(call)
            if session.failure:
                raise session.failure
            return self._results(status, words.tolist(), arguments)

    def _results(self, status: int, words: list[int], arguments: list[Array]) -> list[Array]:
        if status:
            raise ExecutionError(*self._faults[status - 1])
        results: list[Array] = []
        owners: dict[int, Allocation] = {}
        for reader, start in self._readers:
            if not (header := words[start]):
                results.append(_borrowed(reader, words, start + 1, arguments))
                continue
            if header not in owners:
                owners[header] = Allocation(header, self._recycle)
            results.append(reader.array(words, start + 1, owners[header]))
        return results


def _borrowed(reader: Reader, words: list[int], start: int, arguments: list[Array]) -> Array:
    """A result that the call did not allocate: a view if of an argument, or else a copy."""
    for argument in arguments:
        low, high = byte_bounds(argument)
        if low <= words[start] < high:
            return reader.array(words, start, argument)
    return reader.array(words, start).copy()
