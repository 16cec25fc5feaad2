"""Calls of functions that a program declares but does not define.

A callable gets NumPy scalars and arrays: a tensor is read-only, and a memref is its own memory.
It returns nothing, its one result, or a tuple of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace import printing
from terrace.dialects import func
from terrace.errors import InputError, UnsupportedError
from terrace.interpreter.boundary import checked_array, ranked
from terrace.interpreter.machine import Machine
from terrace.interpreter.memory import Buffer, holding
from terrace.interpreter.values import Trap, observed
from terrace.ir.types import BufferType


def _lent(value: Any, *, is_read: bool) -> Any:
    if not isinstance(value, Buffer):
        array = np.array(value, order="C")
        array.flags.writeable = False
        return array[()]
    value.allocation.require_live("passes")
    if is_read:
        observed(value[...])
        seen = value.data.view(printing.OffsetArray)
        seen.offset = value.offset
        return seen
    if (flags := value.undefined) is not None:
        flags[...] = 0  # We cannot see what the callable writes.
    return value.data.view()


def call_external(machine: Machine, callee: func.FunctionLike, given: Sequence[Any]) -> list[Any]:
    name, types = callee.sym_name, callee.function_type.results
    function = machine.externals.get(name) or printing.support_function(name, machine.write)
    if function is None:
        raise UnsupportedError(
            f"calls @{name}, which has no body",
            fix=f"define it, or bind it with terrace.compile(..., externals={{{name!r}: ...}})",
        )
    is_ours = name not in machine.externals
    arguments = [_lent(value, is_read=is_ours and "Shape" not in name) for value in given]
    try:
        returned: Any = function(*arguments)
    except TypeError:
        if not is_ours:
            raise
        raise Trap(f"calls @{name} with arguments that it does not take") from None
    results: list[Any] = list(returned) if returned.__class__ is tuple else [returned]
    if not types:
        return []
    if returned is None or len(results) != len(types):
        raise InputError(
            f"@{name} did not return the {len(types)} results it declares", callee.location
        )
    values: list[Any] = []
    for result, type in zip(results, types, strict=True):
        array = checked_array(result, type, f"what @{name} returned").copy()
        is_buffer = isinstance(type, BufferType)
        values.append(
            holding(array, ranked(type, array), "heap", callee) if is_buffer else array[()]
        )
    return values
