"""Runs host code in the interpreter's machinery, with launches going to a device.

An op that reads or writes a buffer on the host first gets its current bytes, so any host code is
right, if slowly. While none does, what is launched depends only on shapes and scalars, and the
launches are recorded.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from terrace.backends.cuda import abi
from terrace.backends.cuda.binary import Site, kernels_of
from terrace.backends.cuda.runtime.device import Device, Launch, Sizes
from terrace.backends.cuda.runtime.mirrors import Extent, Mirror, bytes_of
from terrace.backends.cuda.tensor_maps import TensorMap
from terrace.dialects import cf, func, gpu, memref
from terrace.errors import ExecutionError
from terrace.externals import Externals
from terrace.interpreter.gpu import TOKEN
from terrace.interpreter.machine import Frame, Machine, Run
from terrace.interpreter.memory import Allocation, Buffer, allocate
from terrace.interpreter.values import Trap, checked_shape, fill_in, observed
from terrace.ir import Effects, Operation
from terrace.ir.types import DYNAMIC, MemRefType
from terrace.printing import write_out

_LARGEST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}
_MOST_THREADS = 1024
_MOST_RECORDED = 10_000
"""Launches in one replay."""
_MOST_KEPT = 64
"""Freed buffers that stay allocated for a replay."""
_NO_TMA = "choose the kind of kernel cp-async, which takes any array"
_LARGEST_MAPPED = 2**31 - 512
"""A box's coordinates have 32 bits, and may lie a tile past the end."""


class Command(NamedTuple):
    """A launch without its addresses. `pointers` are bytes of mirrors, by parameter."""

    launch: Launch
    pointers: list[tuple[int, Mirror, int]]
    extents: list[Extent]
    mapped: list[Mirror]
    """The mirror from whose start each tensor map's address counts."""

    def placed(self) -> Launch:
        parameters = list(self.launch.parameters)
        for position, mirror, offset in self.pointers:
            parameters[position] = _word(mirror.address + offset)
        spans = tuple([(m.address + low, m.address + high) for m, low, high in self.extents])
        maps = tuple(
            map and map._replace(address=mirror.address + map.address)
            for map, mirror in zip(self.launch.maps, self.mapped, strict=True)
        )
        return self.launch._replace(parameters=tuple(parameters), spans=spans, maps=maps)


def _tensor_map(array: Buffer, spec: abi.MapSpec) -> TensorMap | None:
    if 0 in array.shape:
        return None
    element, sizes = array.element_bytes, array.shape[::-1]
    if max(sizes) > _LARGEST_MAPPED:
        raise Trap(
            f"copies from an array of {array.shape}, whose sizes are too large for TMA", _NO_TMA
        )
    if sizes[0] > 1 and array.strides[-1] != 1:
        raise Trap("uses TMA on an array whose rows have gaps", _NO_TMA)
    strides, reach = list[int](), sizes[0] * element
    for size, stride in zip(sizes[1:], array.strides[-2::-1], strict=True):
        strides.append(stride * element if size > 1 else -(-reach // 16) * 16)
        reach = strides[-1] * size
    return TensorMap(array.start, element, sizes, tuple(strides), spec.box[::-1], spec.swizzle)


def _word(number: int) -> bytes:
    return (number % 2**64).to_bytes(8, "little")


class Host(Machine):
    def __init__(
        self, module: Operation, device: Device, externals: Externals, shared_limit: int
    ) -> None:
        super().__init__(externals, write_out)
        self.device, self._shared_limit = device, shared_limit
        self._kernels, self._sites = kernels_of(module), list[Site]()
        self._bases: dict[tuple[str, str], int] = {}
        for path, kernel in self._kernels.items():
            self._bases[path] = len(self._sites)
            self._sites += kernel.sites
        self._status = Mirror(device, np.zeros(4, np.uint8))
        self.lasting: dict[Allocation | None, Mirror] = {None: self._status}
        """The mirrors that outlive a call: globals, which are uploaded once."""
        self.mirrors: dict[Allocation, Mirror] = {}
        self.commands: list[Command] | None = None
        """The launches of this call, as long as they are all that it has done."""
        self.is_busy = False
        """Whether anything was launched since the last `finish`."""

    def finish(self) -> None:
        """Wait for the kernels, and raise the first assertion that failed in them."""
        if not self.is_busy:
            return
        self.is_busy, status = False, np.zeros(4, np.uint8)
        self.device.download(status, self._status.address)
        if number := int(status.view("<u4")[0]):
            self.device.upload(self._status.address, np.zeros(4, np.uint8))
            raise _failure(self._sites[number - 1]) from None

    def mirror(self, allocation: Allocation, is_blank: bool = False) -> Mirror:
        if allocation.undefined is not None:  # We cannot see what kernels write.
            allocation.undefined[:] = 0
        if found := self.mirrors.get(allocation) or self.lasting.get(allocation):
            return found
        data = allocation.bytes
        made = Mirror(self.device, data, is_constant=not data.flags.writeable, is_blank=is_blank)
        if allocation.kind == "global":
            self.lasting[allocation] = made
        else:
            self.mirrors[allocation] = made
        return made

    def prepare(self, op: Operation) -> Run:
        if isinstance(op, gpu.LaunchFunc):
            return self._launcher(op)
        if isinstance(op, memref.Allocation | gpu.Alloc):
            return self._allocator(op)
        if isinstance(op, cf.Assert):
            return _checker(Site(op.msg, op.location))
        run, effects = super().prepare(op), op.own_effects()
        if isinstance(op, func.Call):
            callee = self.lookup(op, op.callee)
            if isinstance(callee, func.FunctionLike) and not callee.is_external:
                return run
        if not effects & (Effects.READ | Effects.WRITE | Effects.OUTPUT):
            return run
        writes, shows = Effects.WRITE in effects, Effects.OUTPUT in effects
        may_leave_view = op.name.startswith("vector.")  # As far as its allocation.

        def on_host(frame: Frame, *operands: Any) -> Any:
            self.finish()
            if shows:
                self.commands = None
            for buffer in operands:
                if isinstance(buffer, Buffer) and not buffer.allocation.freed_by:
                    mirror = self.mirror(buffer.allocation)
                    if not (mirror.is_constant and buffer.allocation.kind == "global"):
                        self.commands = None
                    low, high = (0, mirror.size) if may_leave_view else bytes_of(buffer)
                    mirror.to_host(low, high, writes)
            return run(frame, *operands)

        return on_host

    def _allocator(self, op: memref.Allocation | gpu.Alloc) -> Run:
        """The host's bytes cost nothing until host code touches them."""
        type = op.values[0].typed(MemRefType).type
        first_size = len(op.async_dependencies) if isinstance(op, gpu.Alloc) else 0
        kind = "stack" if isinstance(op, memref.Alloca) else "heap"

        def run(frame: Frame, *operands: Any) -> list[Any]:
            shape = checked_shape(fill_in(type.shape, operands[first_size:]))
            buffer = frame.own(allocate(type, shape, kind, op, is_tracked=False))
            self._sweep()
            self.mirror(buffer.allocation, is_blank=True)
            return [buffer, TOKEN][: len(op.values)]

        return run

    def _sweep(self) -> None:
        """Free what the program has freed, unless it is so little that a replay can keep it."""
        freed = {each: mirror for each, mirror in self.mirrors.items() if each.freed_by}
        sizes = [mirror.size for mirror in freed.values() if mirror.address]
        largest = max((mirror.size for mirror in self.mirrors.values()), default=0)
        if len(sizes) > _MOST_KEPT or sum(sizes) > 2 * largest:
            self.commands = None
        for allocation, mirror in freed.items():
            if self.commands is None or not mirror.address:
                self.mirrors.pop(allocation).release()

    def _launcher(self, op: gpu.LaunchFunc) -> Run:
        path = cast("tuple[str, str]", op.kernel)
        kernel, base = self._kernels[path], self._bases[path].to_bytes(4, "little")
        dynamic = [
            [size == DYNAMIC for size in abi.fields(type)] if isinstance(type, MemRefType) else []
            for type in (value.type for value in op.kernel_operands)
        ]

        def run(frame: Frame, *_: Any) -> Any:
            values = frame.values
            grid = _sizes("grid", values[op.grid_x], values[op.grid_y], values[op.grid_z])
            block = _sizes("block", values[op.block_x], values[op.block_y], values[op.block_z])
            asked = op.dynamic_shared_memory_size
            shared = kernel.shared_bytes + checked_shape([values[asked] if asked else 0])[0]
            if shared > self._shared_limit:
                message = f"needs {shared} bytes of shared memory, of {self._shared_limit}"
                raise Trap(message, "use smaller workgroup buffers")
            if 0 in grid or 0 in block:
                return TOKEN
            if grid[0] % kernel.cluster:
                raise Trap(f"has a grid of {grid}, which clusters of {kernel.cluster} do not fill")
            parameters = [b"", base]  # Addresses stay empty until the command is placed.
            pointers, extents = [(0, self._status, 0)], [Extent(self._status, 0, 4)]
            for operand, passed in zip(op.kernel_operands, dynamic, strict=True):
                value = values[operand]
                if not isinstance(value, Buffer):
                    parameters += [each.tobytes() for each in np.ravel(observed(value))]
                    continue
                value.allocation.require_live("passes")
                mirror = self.mirror(value.allocation)
                pointers.append((len(parameters), mirror, value.start))
                extents.append(Extent(mirror, *bytes_of(value)))
                fields = zip((value.offset, *value.shape, *value.strides), passed, strict=True)
                parameters += [b"", *(_word(int(field)) for field, wanted in fields if wanted)]
            arrays = [values[op.kernel_operands[spec.argument]] for spec in kernel.maps]
            maps = tuple(map(_tensor_map, arrays, kernel.maps))
            launch = Launch(kernel, grid, block, shared, tuple(parameters), (), op.location, maps)
            mapped = [self.mirror(array.allocation) for array in arrays]
            self._submit(Command(launch, pointers, extents, mapped))
            return TOKEN

        return run

    def _submit(self, command: Command) -> None:
        for extent in command.extents:
            extent.mirror.to_device()
        launch = command.placed()
        for each in launch.maps:
            if problem := each and each.problem():
                raise Trap(f"needs a tensor map that the driver would refuse: {problem}", _NO_TMA)
        self.is_busy = True
        self.device.launch(launch)
        if self.commands is not None:
            self.commands.append(command)
            if len(self.commands) > _MOST_RECORDED:
                self.commands = None


def _failure(site: Site) -> ExecutionError:
    return ExecutionError(*site, "check the inputs that this line uses")


def _checker(site: Site) -> Run:
    """An assertion on the host fails in the same words as one in a kernel, or on a CPU."""

    def run(_: Frame, condition: Any) -> None:
        if not np.all(observed(condition)):  # Many trips of a loop may run at once.
            raise _failure(site)

    return run


def _sizes(what: str, *values: Any) -> Sizes:
    x, y, z = sizes = checked_shape(values)
    too_many = what == "block" and math.prod(sizes) > _MOST_THREADS
    if too_many or any(size > most for size, most in zip(sizes, _LARGEST[what], strict=True)):
        limit = f", and {_MOST_THREADS} threads in all" if what == "block" else ""
        raise Trap(
            f"has a {what} of {sizes}, and a GPU allows at most {_LARGEST[what]}{limit}",
            "let each thread loop over more of the work",
        )
    return x, y, z
