"""A program whose kernels run on a device.

The first call with some shapes runs the host code. If that only launched kernels, it is kept as a
`_Replay`, with its temporaries still allocated, and calls with the same shapes run it as one graph.
"""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from terrace.backends.cuda.binary import kernels_of
from terrace.backends.cuda.runtime.arguments import Arguments
from terrace.backends.cuda.runtime.device import Device, Graph, Launch, Simulated
from terrace.backends.cuda.runtime.dlpack import DeviceArray, stream_handle
from terrace.backends.cuda.runtime.host import Command, Host
from terrace.backends.cuda.runtime.mirrors import Mirror, bytes_of
from terrace.dialects import func
from terrace.errors import Error, ExecutionError
from terrace.externals import Externals
from terrace.interpreter.boundary import exported
from terrace.interpreter.machine import Frame, located
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import Trap
from terrace.ir import Operation
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import BufferType, TensorType, Type, row_major_strides
from terrace.outputs import Outputs
from terrace.parameter import Array
from terrace.program import Program
from terrace.signature import Signature
from terrace.target import GpuTarget

_NO_BYTES = np.empty(0, np.uint8)


class _Result(NamedTuple):
    """A result that fills a mirror, which is the call's own or a donated argument's."""

    mirror: Mirror
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Replay:
    def __init__(
        self, commands: list[Command], arguments: Arguments, results: list[_Result | Array]
    ) -> None:
        self.key: list[Hashable] = arguments.key
        self.commands, self.results = commands, results
        self.inputs = list(arguments.mirrors.values())
        self.outputs = [each.mirror for each in results if isinstance(each, _Result)]
        moving = {*self.inputs, *self.outputs}
        self.used = {extent.mirror: None for command in commands for extent in command.extents}
        self.launches: list[Launch] = [command.placed() for command in commands]
        self.moving = [
            index
            for index, command in enumerate(commands)
            if any(extent.mirror in moving for extent in command.extents)
        ]
        """The launches that take an argument or a result, whose address each call has its own."""
        self.graph: Graph | None = None

    def run(self, host: Host, arguments: Arguments) -> list[_Result | Array]:
        renamed = dict(zip(self.inputs, arguments.mirrors.values(), strict=True))
        for old, new in renamed.items():
            if old in self.used or old in self.outputs:
                new.to_device()
                old.address = new.address
        for mirror in self.outputs:
            if mirror not in renamed:
                mirror.to_device()
        for index in self.moving:
            self.launches[index] = self.commands[index].placed()
        self.graph = self.graph or host.device.graph(self.launches)
        host.is_busy = True
        self.graph(self.launches)
        host.finish()
        return [
            each._replace(mirror=renamed.get(each.mirror, each.mirror))
            if isinstance(each, _Result)
            else each.copy()
            for each in self.results
        ]


def _release(mirrors: Iterable[Mirror]) -> None:
    for mirror in mirrors:
        mirror.release()
        mirror.host = _NO_BYTES


def _close(device: Device, arena: list[Mirror], lasting: Mapping[Any, Mirror]) -> None:
    """Give back a program's memory at once, though results of it may live on."""
    _release([*arena, *lasting.values()])
    with contextlib.suppress(Error), device.using(None):
        pass


class CudaProgram(Program):
    """A call returns when the device has finished. Calls from several threads take turns."""

    def __init__(
        self,
        signature: Signature,
        target: str,
        module: Operation,
        device: Device,
        externals: Externals,
        shared_limit: int,
    ) -> None:
        self.signature, self.target, self.device = signature, target, device
        self._entry = SymbolTable(module).get(func.Func, signature.name)
        self._host = Host(module, device, externals, shared_limit)
        self._turn, self._is_running = threading.RLock(), False
        self._replay: _Replay | None = None
        self._arena: list[Mirror] = []
        """The replay's temporaries."""
        weakref.finalize(self, _close, device, self._arena, self._host.lasting).atexit = False

    def __call__(self, *arguments: Any, out: Any = None, stream: Any = None) -> Any:
        """If any argument lies on the GPU, so do the results that are not scalars.

        `stream` is the CUDA stream to work on: by default the legacy one. The arrays of `out`
        are the host's.
        """
        outputs = None if out is None else Outputs(self.signature, out)
        device, handle = self.device, stream_handle(stream)
        with self._turn, device.using(handle), np.errstate(all="ignore"):
            if self._is_running:
                raise ExecutionError(
                    "a program for a GPU was called from one of its own externals",
                    fix="compile a second program for the external to call",
                )
            try:
                self._is_running = True
                results = self._call(Arguments(self.signature, arguments, device, handle))
            finally:
                self._is_running = False
        if outputs:
            results = outputs.fill([np.asarray(each) for each in results])
        return results[0] if len(results) == 1 else tuple(results)

    def _call(self, arguments: Arguments) -> list[Array | DeviceArray]:
        host = self._host
        if self._replay and self._replay.key != arguments.key:
            self._forget()
        host.mirrors = dict(arguments.mirrors)
        try:
            results = self._replay.run(host, arguments) if self._replay else self._run(arguments)
            pairs = zip(results, self.signature.type.results, strict=True)
            return [_export(result, type, arguments, host.device) for result, type in pairs]
        except BaseException as error:
            self._forget()
            # What went wrong after a kernel's assertion failed is only a consequence.
            host.finish()
            if isinstance(error, MemoryError):
                raise located(self._entry, error) from None
            raise
        finally:
            try:
                arguments.write_back()
            finally:
                _release(mirror for mirror in host.mirrors.values() if mirror not in self._arena)
                _release(self._replay.outputs if self._replay else ())
                host.mirrors, host.commands = {}, None
                host.heap.clear()

    def _forget(self) -> None:
        _release([*self._arena, *(self._replay.outputs if self._replay else ())])
        self._arena.clear()
        self._replay = None

    def _run(self, arguments: Arguments) -> list[_Result | Array]:
        host, entry = self._host, self._entry
        host.commands = []
        try:
            values = Frame(host).run_scope(entry.body, arguments.values)
            host.finish()
            results = [self._result(value, values, arguments) for value in values]
        except Trap as fault:
            raise located(entry.find(func.Return)[-1], fault) from None
        except RecursionError:
            raise entry.error("nests its regions too deeply", kind=ExecutionError) from None
        if host.commands:
            self._replay = replay = _Replay(host.commands, arguments, results)
            moving = {*replay.inputs, *replay.outputs}
            self._arena += [mirror for mirror in host.mirrors.values() if mirror not in moving]
        return results

    def _result(self, value: Any, values: Sequence[Any], arguments: Arguments) -> _Result | Array:
        if not isinstance(value, Buffer):
            return exported(value)
        allocation, host = value.allocation, self._host
        allocation.require_live("returns")
        mirror, (low, high) = host.mirror(allocation), bytes_of(value)
        holders = [v for v in values if isinstance(v, Buffer) and v.allocation is allocation]
        is_dense = value.strides == row_major_strides(value.shape)
        is_whole = is_dense and (low, high) == (0, mirror.size)
        is_own = allocation.kind == "heap" or mirror in arguments.donated
        if mirror.address and is_whole and is_own and len(holders) == 1:
            mirror.flush()
            return _Result(mirror, value.shape, value.dtype)
        host.commands = None
        mirror.to_host(low, high, writes=False)
        return exported(value)


def _export(
    result: _Result | Array, type: Type, arguments: Arguments, device: Device
) -> Array | DeviceArray:
    stays = arguments.are_on_device and isinstance(type, TensorType | BufferType)
    if not isinstance(result, _Result):
        if not stays:
            return result
        mirror = Mirror(device, result.reshape(-1).view(np.uint8))
        mirror.to_device()
        result = _Result(mirror, result.shape, result.dtype)
    mirror = result.mirror
    array = DeviceArray(device, mirror.address, result.shape, result.dtype)
    if not stays:
        return array.download()
    if mirror in arguments.owners:
        array.owner = arguments.owners[mirror]
        return array
    mirror.address, mirror.is_owned = 0, False
    return array.adopt()


def link(
    module: Operation, signature: Signature, target: str, gpu: GpuTarget, externals: Externals
) -> Program:
    """Make a module at the end of the road callable, on a GPU or in the simulator."""
    if target == "cuda":
        from terrace.backends.cuda.runtime.driver import Gpu

        device: Device = Gpu(gpu, kernels_of(module).values())
    else:
        device = Simulated()
    return CudaProgram(signature, target, module, device, externals, gpu.shared_bytes)
