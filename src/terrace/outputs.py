"""The arrays that a caller gives as `out=`, and how each result gets into its own."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from terrace.errors import InputError
from terrace.parameter import Array, Parameter
from terrace.signature import Signature


class Outputs:
    """Checks them before the program runs. None stands for a result that the call allocates."""

    def __init__(self, signature: Signature, out: object) -> None:
        self._results = signature.results
        self._given = [*cast("Sequence[Any]", out)] if isinstance(out, tuple | list) else [out]
        if len(self._given) != (count := len(self._results)):
            raise InputError(
                f"@{signature.name} has {count} result{'s' * (count != 1)}, "
                f"but out= names {len(self._given)}",
                signature.location,
                "give a tuple with an array, or None, for each result",
            )
        pairs = zip(self._results, self._given, strict=True)
        self._arrays = {p.index: _writable(p, given) for p, given in pairs if given is not None}
        for one, other in itertools.combinations(self._arrays, 2):
            if np.shares_memory(self._arrays[one], self._arrays[other]):
                raise self._results[other].error(
                    f"its array overlaps that of result {one}", "pass separate arrays"
                )

    def offers(self, arguments: Sequence[Array]) -> list[Array | None]:
        """Those that the program may use as its own memory while it still reads `arguments`."""
        offers: list[Array | None] = [None] * len(self._results)
        for index, array in self._arrays.items():
            fits = array.flags.carray and array.dtype.isnative
            if fits and not any(np.may_share_memory(array, each) for each in arguments):
                offers[index] = array
        return offers

    def fill(self, results: Sequence[Array]) -> list[Any]:
        """Copy the results that are not yet in place, and return what the call returns."""
        for index, array in self._arrays.items():
            if array.shape != (shape := results[index].shape):
                raise self._results[index].error(
                    f"this call's result has shape {shape}, and the array {array.shape}",
                    f"pass an array of shape {shape}",
                )
        # A result may lie in another's array, which this call or a later one overwrites.
        arrays = self._arrays.items()
        safe = [
            result.copy()
            if any(i != index and np.may_share_memory(a, result) for i, a in arrays)
            else result
            for index, result in enumerate(results)
        ]
        for index, array in arrays:
            if not _is_same(array, safe[index]):
                array[...] = safe[index]
        return [each if out is None else out for each, out in zip(safe, self._given, strict=True)]


def _writable(result: Parameter, given: object) -> Array:
    if isinstance(given, np.generic | bool | int | float | complex):
        raise result.error(
            "got a number, which cannot be written to",
            f"pass an array of rank 0, such as numpy.empty((), {result.dtype.name!r})",
        )
    array = result.view(given)
    if not array.flags.writeable:
        raise result.error("got a read-only array", "pass a writable one")
    if array is not given and array.size and array.base is not None and _is_copy(array, given):
        raise result.error("got bf16 bits in the wrong byte order", "pass native uint16")
    if not array.flags.forc and _overlaps_itself(array):
        raise result.error("got an array whose elements share memory", "pass a copy of it")
    return array


def _is_copy(array: Array, given: object) -> bool:
    return isinstance(given, np.ndarray) and not np.may_share_memory(array, cast("Array", given))


def _overlaps_itself(array: Array) -> bool:
    """True unless each dimension steps over all that the smaller ones reach, as slicing has it."""
    reach = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += step * (size - 1)
    return False


def _is_same(a: Array, b: Array) -> bool:
    return a is b or (a.ctypes.data, a.strides, a.dtype) == (b.ctypes.data, b.strides, b.dtype)
