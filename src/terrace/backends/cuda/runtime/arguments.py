"""How a call's arguments become the host code's values, each buffer with its mirror."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from terrace.backends.cuda.runtime.device import Device
from terrace.backends.cuda.runtime.dlpack import DeviceArray, borrowed
from terrace.backends.cuda.runtime.mirrors import ALIGNMENT, Mirror
from terrace.interpreter.memory import Allocation, Buffer
from terrace.ir.types import DYNAMIC, BufferType, MemRefType, TensorType, row_major_strides
from terrace.parameter import Array, Parameter
from terrace.signature import Signature


class Arguments:
    """Tensors on the device are used where they lie, if kernels can. The rest are uploaded."""

    def __init__(
        self, signature: Signature, given: Sequence[Any], device: Device, stream: int | None
    ) -> None:
        self._device, self._parameters = device, signature.parameters
        pairs = zip(given, self._parameters, strict=False)
        found = {p.index: t for each, p in pairs if (t := borrowed(each, p, device, stream))}
        self.are_on_device = bool(found)
        self._direct = self._usable(found)
        arrays = list(given)
        for index, tensor in found.items():
            is_direct = index in self._direct
            arrays[index] = np.empty(tensor.shape, tensor.dtype) if is_direct else tensor.download()
        self._arrays, self._stand_ins = signature.bind(arrays)
        self.values: list[Any] = [array[()] for array in self._arrays]
        self.mirrors: dict[Allocation, Mirror] = {}
        self.owners: dict[Mirror, DeviceArray] = {}
        self.donated: list[Mirror] = []
        self._written: list[Mirror] = []
        self.key: list[Hashable] = [
            None if isinstance(p.type, TensorType | BufferType) else array.tobytes()
            for p, array in zip(self._parameters, self._arrays, strict=True)
        ]
        """All that host code can learn of them without reading a buffer."""
        for group in self._groups():
            self._place(group)

    def _usable(self, tensors: dict[int, DeviceArray]) -> dict[int, DeviceArray]:
        """Those of the device's tensors that need no copy."""
        usable = dict(tensors)
        for index, tensor in tensors.items():
            p = self._parameters[index]
            fits = tensor.is_row_major and tensor.address % ALIGNMENT == 0
            if not p.is_buffer:
                if not (fits and isinstance(p.type, TensorType)) or 0 in tensor.shape:
                    del usable[index]
            elif not fits or p.strides is not None:
                raise p.error(
                    "a memref on the GPU must have no layout, and its tensor must be row-major and"
                    f" start at a multiple of {ALIGNMENT} bytes",
                    "pass a contiguous copy, or a NumPy array",
                )
        for one, other in itertools.permutations(list(usable), 2):
            p, q = self._parameters[one], self._parameters[other]
            if (p.is_donated or q.is_buffer) and _overlap(tensors[one], tensors[other]):
                if p.is_buffer:
                    raise p.error(f"on the GPU it overlaps argument {other}", "pass a copy")
                usable.pop(one, None)
        return usable

    def _groups(self) -> list[list[Parameter]]:
        """The buffers, with memrefs that overlap together, since they must stay one memory."""
        groups = [[p] for p in self._parameters if isinstance(p.type, TensorType)]
        bounds = {p: byte_bounds(self._arrays[p.index]) for p in self._parameters if p.is_buffer}
        end = 0
        for p in sorted(bounds, key=bounds.__getitem__):
            if not self._arrays[p.index].size:
                groups.insert(0, [p])
                continue
            if bounds[p][0] >= end:
                groups.append([])
            groups[-1].append(p)
            end = max(end, bounds[p][1])
        return sorted(groups, key=lambda group: group[0].index)

    def _place(self, group: list[Parameter]) -> None:
        first, arrays = group[0], [self._arrays[p.index] for p in group]
        low = byte_bounds(arrays[0])[0]
        memory = _memory(arrays[0], max(byte_bounds(array)[1] for array in arrays) - low)
        allocation, bases = Allocation(memory, "argument", None), list[int]()
        for p, array in zip(group, arrays, strict=True):
            strides = _strides(p, array)
            offset = p.type.strided.offset if isinstance(p.type, MemRefType) else 0
            offset = 0 if offset == DYNAMIC else offset
            bases.append(base := array.ctypes.data - low - offset * array.itemsize)
            if (base - bases[0]) % ALIGNMENT:
                raise p.error(
                    f"it overlaps argument {first.index} at a distance that a GPU cannot align",
                    f"pass separate arrays, or ones a multiple of {ALIGNMENT} bytes apart",
                )
            element = array.dtype, ()
            self.values[p.index] = Buffer(allocation, element, array.shape, strides, offset, base)
            self.key[p.index] = first.index, array.shape, strides, base
        tensor = self._direct.get(first.index)
        is_constant = not (tensor or first.is_buffer or first.is_donated)
        mirror = Mirror(self._device, memory, is_constant=is_constant, base=bases[0])
        self.mirrors[allocation] = mirror
        if tensor:
            mirror.address, self.owners[mirror] = tensor.address, tensor
        if first.is_donated:
            self.donated.append(mirror)
        if first.is_buffer:
            self._written.append(mirror)

    def write_back(self) -> None:
        """Leave in each memref argument what the program wrote to it."""
        for mirror in self._written:
            if mirror in self.owners:
                mirror.flush()
            else:
                mirror.to_host(0, mirror.size, writes=False)
        for stand_in in self._stand_ins:
            stand_in.write_back()


def _overlap(a: DeviceArray, b: DeviceArray) -> bool:
    ends = [t.address + t.dtype.itemsize * row_major_strides((1, *t.shape))[0] for t in (a, b)]
    return max(a.address, b.address) < min(ends)


def _memory(array: Array, size: int) -> Array:
    """The bytes from an array's lowest one on."""
    if not array.size:
        return np.empty(0, np.uint8)
    corner = [slice(-1, None) if stride < 0 else slice(1) for stride in array.strides]
    return as_strided(array[(*corner, None)].view(np.uint8), (size,), (1,))


def _strides(parameter: Parameter, array: Array) -> tuple[int, ...]:
    if parameter.strides is None:
        return row_major_strides(array.shape)
    pairs = zip(parameter.strides, array.strides, strict=True)
    return tuple(step // array.itemsize if want == DYNAMIC else want for want, step in pairs)
