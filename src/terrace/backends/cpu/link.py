"""Compile the host code, and join it to its kernels, weights and callbacks.

Requires a module at the end of the road. Kernel modules' fault sites and table slots follow the
host's, module by module.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.backends.cpu import callbacks, jit
from terrace.backends.cpu.binary import binary_of
from terrace.backends.cpu.emit import host_text
from terrace.backends.cpu.emit.emitter import Kernel
from terrace.backends.cpu.emit.gpu import scratch, task_symbol
from terrace.backends.cpu.emit.unit import Unit
from terrace.backends.cpu.image import Fault, Image
from terrace.dialects import arith, cf, func, gpu, memref
from terrace.errors import Location, UnsupportedError, excerpts
from terrace.ir import Operation
from terrace.ir.attributes import Elements, FloatAttr, scalar_array
from terrace.ir.pipeline import Context
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import VectorType, dtype_of


class Layout:
    """The host's unit and those of the kernel modules that it launches.

    If it is `timed`, the last global sums each launch's nanoseconds, and counts its runs.
    """

    def __init__(self, module: Operation, context: Context, *, timed: bool = False) -> None:
        assert context.entry is not None
        self._timed = timed
        self.context, self.entry = context, SymbolTable(module).get(func.Func, context.entry)
        self.host = Unit(module, [self.entry])
        self.units, self.objects = [self.host], list[bytes]()
        self.kernels: dict[tuple[str, ...], Kernel] = {}
        for launch in self.host.launches:
            if launch.kernel not in self.kernels:
                self._add(self.host.symbols.get(gpu.Module, launch.kernel[0]))

    def _add(self, op: gpu.Module) -> None:
        unit, binary = Unit.of_kernels(op), binary_of(op)
        sites = sum(len(each.sites) for each in self.units)
        slots = sum(len(each.slots) for each in self.units)
        for kernel in op.find(gpu.Func):
            symbol = task_symbol(binary.name, unit, kernel)
            path = op.sym_name, kernel.sym_name
            self.kernels[path] = Kernel(symbol, scratch(kernel)[1], sites, slots)
        self.units.append(unit)
        self.objects.append(binary.code)

    def host_text(self) -> str:
        target, strict = self.context.target, self.context.strict
        timers = sum(len(unit.slots) for unit in self.units) if self._timed else None
        return host_text(self.host, self.entry, self.kernels, target, strict, timers)

    def image(
        self, externals: Mapping[str, Callable[..., Any]]
    ) -> tuple[Image, list[callbacks.Handler]]:
        """The program, and the Python functions that its table numbers."""
        target = self.context.target
        objects = [*jit.compile_objects([self.host_text()], target), *self.objects]
        table, addresses = list[int](), list[int]()
        handlers, arrays = list[callbacks.Handler](), _Globals()
        for unit in self.units:
            for op in unit.slots:
                if isinstance(op, memref.Global):
                    addresses.append(len(table))
                    table.append(arrays.number(op))
                elif isinstance(op, arith.Constant):
                    number = arith.constant_splat(op.result)
                    assert isinstance(number, FloatAttr)
                    table.append(number.bits)
                else:
                    table.append(len(handlers))
                    handlers.append(callbacks.handler(op, unit.symbols, externals))
        if self._timed:
            addresses.append(len(table))
            table.append(len(arrays.contents))
            arrays.contents.append(np.zeros(2 * len(self.host.launches), np.int64).view(np.uint8))
        sites = [op for unit in self.units for op in unit.sites]
        places = excerpts(op.location for op in [self.entry, *sites])
        faults = [_fault(op, places[op.location]) for op in sites]
        type, location = self.entry.function_type, places[self.entry.location]
        image = Image(
            type,
            location,
            objects,
            arrays.contents,
            arrays.mutable,
            table,
            addresses,
            faults,
            arrays.alignments,
        )
        return image, handlers


class _Globals:
    """The memory of each global. Copies of one constant in several modules share theirs."""

    def __init__(self) -> None:
        self.contents: list[NDArray[Any]] = []
        self.mutable: dict[int, NDArray[Any]] = {}
        self.alignments: dict[int, int] = {}
        self._numbers: dict[object, int] = {}

    def number(self, op: memref.Global) -> int:
        _require_definition(op)
        key = op.initial_value if op.constant and isinstance(op.initial_value, Elements) else op
        if key not in self._numbers:
            self._numbers[key] = len(self.contents)
            if not op.constant:
                self.mutable[len(self.contents)] = _initial(op)
            self.contents.append(_contents(op))
        number = self._numbers[key]
        if op.alignment and op.alignment > self.alignments.get(number, system.ALIGNMENT):
            self.alignments[number] = op.alignment
        return number


def _require_definition(op: memref.Global) -> None:
    if op.initial_value is None and op.sym_visibility != "private":
        message = f"declares @{op.sym_name}, which nothing defines"
        fix = "give it an initial value: = dense<...> or = uninitialized"
    elif op.alignment and op.alignment > system.HUGE_PAGE:
        message, fix = "asks for too large an alignment", f"ask for at most {system.HUGE_PAGE}"
    else:
        return
    raise op.error(message, fix=fix, kind=UnsupportedError)


def _initial(op: memref.Global) -> NDArray[Any]:
    if not isinstance(given := op.initial_value, Elements):
        return np.zeros(1, np.uint8)
    return scalar_array(given.splat) if given.splat else np.array(given.array(), order="C")


def _contents(op: memref.Global) -> NDArray[Any]:
    element, shape = op.type.element, op.type.shape
    if isinstance(element, VectorType):
        element, shape = element.element, (*shape, *element.shape)
    given = op.initial_value
    data = given.array() if isinstance(given, Elements) else np.zeros((), dtype_of(element))
    data = np.broadcast_to(data, shape)
    if op.constant and data.flags.c_contiguous and data.ctypes.data % system.ALIGNMENT == 0:
        return data
    try:
        copy = system.allocate(data.nbytes).view(data.dtype).reshape(shape)
    except (MemoryError, ValueError):
        raise op.error(
            f"needs {data.nbytes} bytes, more than there is memory for",
            fix="make it smaller, or use a machine with more memory",
            kind=UnsupportedError,
        ) from None
    copy[...] = data
    return copy


def _fault(op: Operation, location: Location) -> Fault:
    if isinstance(op, cf.Assert):
        return Fault(op.msg, location, "check the inputs that this line uses")
    if isinstance(op, func.FunctionLike):
        return Fault(
            f"calls of @{op.sym_name} are nested too deeply for the stack, or memory has run out",
            location,
            "end any recursion sooner or write it as a loop; or call from a thread with more stack",
        )
    return Fault(
        f"'{op.name}' op needs more memory than there is, or a size is negative",
        location,
        "check the sizes, or use smaller inputs",
    )
