"""Checks a call's arguments, and turns them into arrays that a compiled function can trust.

Each array comes out as a plain, aligned `numpy.ndarray` of the parameter's dtype and shape. It is
row-major, or has the strides that its memref type asks for. One that the function may write is
writable, and shares memory with no tensor argument.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from terrace.dialects import func
from terrace.errors import InputError, excerpts
from terrace.ir.types import (
    TensorType,
)
from terrace.parameter import Array, Parameter


class StandIn(NamedTuple):
    """A copy that the function got in place of a memref argument that it could not use."""

    parameter: Parameter
    original: Array
    copy: Array

    def write_back(self) -> None:
        if self.original.flags.writeable:
            self.original[...] = self.copy
        elif self.copy.tobytes() != self.parameter.copy(self.original).tobytes():
            raise self.parameter.error(
                "the function wrote to it, and the array is read-only", "pass a writable copy"
            )


class Signature:
    """What the entry function takes and returns."""

    def __init__(self, function: func.Func, donate: Sequence[int] = ()) -> None:
        self.name = function.sym_name
        self.location = excerpts([function.location])[function.location]  # Not the whole file.
        self.type = function.function_type
        tensors = [i for i, type in enumerate(self.type.inputs) if isinstance(type, TensorType)]
        for index in donate:
            if not hasattr(index, "__index__") or operator.index(index) not in tensors:
                raise InputError(
                    f"cannot donate {index!r}: @{self.name} has no tensor argument there",
                    self.location,
                    f"donate some of the positions {tensors}" if tensors else "donate nothing",
                )
        self.parameters = [
            Parameter(
                index, type, f"argument {index} of @{self.name}", self.location, index in donate
            )
            for index, type in enumerate(self.type.inputs)
        ]
        self.results = [
            Parameter(index, type, f"result {index} of @{self.name}", self.location)
            for index, type in enumerate(self.type.results)
        ]
        self._written = [p for p in self.parameters if p.is_donated or p.is_buffer]

    def __str__(self) -> str:
        return f"@{self.name}{self.type}"

    def bind(self, arguments: Sequence[Any]) -> tuple[list[Array], list[StandIn]]:
        """The arrays to call with, and those of them to write back afterwards."""
        if len(arguments) != (count := len(self.parameters)):
            raise InputError(
                f"@{self.name} takes {count} argument{'s' * (count != 1)}, "
                f"but got {len(arguments)}",
                self.location,
                f"pass {', '.join(map(str, self.type.inputs)) or 'none'}",
            )
        arrays: list[Array] = list(arguments)
        copies: list[StandIn] = []
        for p in self.parameters:
            array = given = arguments[p.index]
            is_typed = type(given) is np.ndarray and array.dtype is p.dtype
            if not (is_typed and (array.shape == p.shape or p.fits(array.shape))):
                arrays[p.index] = array = p.view(given)
            elif p.takes_any_rows and array.flags.carray and array.size:
                continue
            p.require_within_limit(array)
            if not p.accepts(array):
                arrays[p.index] = p.copy(array)
                if p.is_buffer:
                    copies.append(StandIn(p, array, arrays[p.index]))
        if self._written:
            self._separate(arrays, copies)
        return arrays, copies

    def _separate(self, arrays: list[Array], copies: list[StandIn]) -> None:
        """Copy each tensor that overlaps a written argument. Memrefs keep sharing their memory."""
        for written in self._written:
            for other in self.parameters:
                if other is written or (other.is_buffer and written.is_buffer):
                    continue
                if np.may_share_memory(arrays[written.index], arrays[other.index]):
                    tensor = other if written.is_buffer else written
                    arrays[tensor.index] = tensor.copy(arrays[tensor.index])
        originals = {p.index: arrays[p.index] for p in self._written if p.is_buffer and copies}
        originals |= {copy.parameter.index: copy.original for copy in copies}
        for parameter, original, _ in copies:
            for index, array in originals.items():
                writable = original.flags.writeable or array.flags.writeable
                if index != parameter.index and writable and np.shares_memory(original, array):
                    raise parameter.error(
                        f"its array has another layout and overlaps argument {index}, so a copy "
                        "would hide the writes of each from the other",
                        "pass separate arrays, or arrays with the layouts that the types name",
                    )
