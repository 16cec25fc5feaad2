"""What a user binds to the functions that a module declares but does not define.

A ctypes function becomes a Python callable, so every target sees only those. It gets scalars by
value and a memref as a pointer to its first element. If its declaration has the attribute
`llvm.emit_c_interface`, a memref is a pointer to a descriptor, as upstream's C interface has it.
"""

import ctypes
import difflib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from terrace.dialects import func
from terrace.dialects.builtin import Module
from terrace.errors import InputError, UnsupportedError
from terrace.ir.types import F32, F64, INDEX, IntegerType, MemRefType, Type, dtype_of

Externals = Mapping[str, Callable[..., Any]]
_C_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]
"""The class of all foreign functions, which `ctypes` gives no public name."""


def bind(module: Module, given: Externals) -> Externals:
    declared = {
        op.sym_name: op for op in module.body.entry if isinstance(op, func.Func) and op.is_external
    }
    bound: dict[str, Callable[..., Any]] = {}
    for name, function in given.items():
        if name not in declared:
            nearest = difflib.get_close_matches(str(name), declared, 1) or list(declared)[:8]
            raise InputError(
                f"cannot bind {name!r}: the module declares no such function without a body",
                fix=f"bind {', '.join(map(repr, nearest))}" if nearest else "leave it out",
            )
        if not callable(function):
            raise InputError(
                f"cannot bind {name!r} to a {type(function).__name__}",
                declared[name].location,
                "give a Python callable, or a function of a ctypes library",
            )
        is_native = isinstance(function, _C_FUNCTION)
        bound[name] = _from_c(declared[name], function) if is_native else function
    return bound


def _from_c(op: func.Func, symbol: Any) -> Callable[..., Any]:
    inputs, results = op.function_type.inputs, op.function_type.results
    described = "llvm.emit_c_interface" in op.attributes

    def refuse(what: object) -> UnsupportedError:
        return UnsupportedError(
            f"@{op.sym_name} cannot be a C function, since it has {what}",
            op.location,
            "take integers, f32, f64 and memrefs (of the default layout, unless it has "
            "llvm.emit_c_interface), and return one number at most; or bind a Python callable",
        )

    def scalar(type: Type) -> Any:
        if type not in (F32, F64, INDEX) and not isinstance(type, IntegerType):
            raise refuse(type)
        return np.ctypeslib.as_ctypes_type(dtype_of(type))

    def parameter(type: Type) -> Any:
        is_pointer = isinstance(type, MemRefType) and (described or type.layout is None)
        return ctypes.c_void_p if is_pointer else scalar(type)

    def argument(value: Any, type: Type) -> Any:
        if not isinstance(type, MemRefType):
            return value.item()
        if not described:
            return value.ctypes.data
        strides = [stride // value.itemsize for stride in value.strides]
        words = [value.ctypes.data, value.ctypes.data, 0, *value.shape, *strides]
        return (ctypes.c_int64 * len(words))(*words)

    if len(results) > 1:
        raise refuse("several results")
    prototype = ctypes.CFUNCTYPE(scalar(results[0]) if results else None, *map(parameter, inputs))
    function = ctypes.cast(symbol, prototype)

    def call(*values: Any) -> Any:
        return function(*map(argument, values, inputs))

    return call
