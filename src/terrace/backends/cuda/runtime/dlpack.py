"""Tensors in a GPU's memory, which come and go through DLPack without a copy."""

import ctypes
import weakref
from typing import Any

import numpy as np

from terrace.backends.cuda.runtime.device import Device
from terrace.errors import InputError
from terrace.ir.types import BF16, dtype_of, row_major_strides
from terrace.parameter import Array, Parameter

_CUDA, _CUDA_MANAGED, _BFLOAT, _LEGACY_STREAM = 2, 13, 4, 1
_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 5: "complex{}", 6: "bool"}


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with which a capsule called `dltensor` begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _inside(capsule: object) -> _Tensor:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return _Tensor.from_address(pointer(capsule, b"dltensor"))


class DeviceArray:
    """A tensor on a GPU. Hand it to `torch.from_dlpack`, or copy it with `numpy.asarray`."""

    def __init__(
        self, device: Device, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.device, self.address, self.shape, self.dtype = device, address, shape, dtype
        self.strides = row_major_strides(shape)
        """In elements."""
        self.owner: object = None
        """What keeps the memory alive, unless this does."""

    def adopt(self) -> "DeviceArray":
        """Free the memory when this, and every tensor made from it, is gone."""
        weakref.finalize(self, self.device.free, self.address, True).atexit = False
        return self

    def __dlpack_device__(self) -> tuple[int, int | None]:
        return _CUDA, self.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """The call that made it has finished, so no stream has to wait."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor can only be shared where it lies")
        # NumPy makes the capsule, of an array that it never reads, so the deleter is native code.
        is_bfloat = self.dtype == dtype_of(BF16)
        capsule = np.asarray(
            _Unread(self, np.dtype("u2") if is_bfloat else self.dtype)
        ).__dlpack__()
        tensor = _inside(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if is_bfloat:
            tensor.code = _BFLOAT
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor on a GPU reaches NumPy only as a copy")
        with self.device.using(None):
            return np.asarray(self.download(), dtype)

    def download(self) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0)
        memory = np.empty(sum(map(abs, reaches)) + self.dtype.itemsize, np.uint8)
        self.device.download(memory, self.address + low)
        return np.ndarray(self.shape, self.dtype, memory, -low, strides)

    @property
    def is_row_major(self) -> bool:
        dims = zip(self.shape, self.strides, row_major_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    def __repr__(self) -> str:
        return f"<terrace tensor of {self.dtype}{list(self.shape)} on GPU {self.device.ordinal}>"


class _Unread:
    def __init__(self, array: DeviceArray, dtype: np.dtype[Any]) -> None:
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "shape": array.shape,
            "strides": tuple(stride * dtype.itemsize for stride in array.strides),
            "typestr": dtype.str,
        }


def borrowed(
    given: Any, parameter: Parameter, device: Device, stream: int | None
) -> DeviceArray | None:
    """An argument, if it lies on a GPU. Its producer makes `stream` wait until it is ready."""
    if device.ordinal is None or not hasattr(given, "__dlpack_device__"):
        return None
    try:
        kind, ordinal = given.__dlpack_device__()
        if kind not in (_CUDA, _CUDA_MANAGED):
            return None
        if ordinal != device.ordinal:
            raise parameter.error(
                f"it lies on GPU {ordinal}, and the program on GPU {device.ordinal}",
                "move it, or compile while its GPU is the current one",
            )
        capsule = given.__dlpack__(stream=stream or _LEGACY_STREAM)
        tensor = _inside(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        message = f"the {type(given).__name__} that it got cannot be shared: {cause}"
        raise parameter.error(message, "pass a plain tensor, such as x.detach()") from None
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    array = DeviceArray(device, address, shape, _dtype(tensor, parameter))
    if tensor.strides:
        array.strides = tuple(tensor.strides[: tensor.ndim])
    array.owner = capsule  # One that nobody has renamed lets go of the tensor when it dies.
    return array


def _dtype(tensor: _Tensor, parameter: Parameter) -> np.dtype[Any]:
    if (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        return dtype_of(BF16)
    name = _KINDS.get(tensor.code, "").format(tensor.bits)
    if tensor.lanes != 1 or name not in np.sctypeDict:
        raise parameter.error("got a tensor of another type", f"convert it to {parameter.dtype}")
    return np.dtype(name)


def stream_handle(stream: Any) -> int | None:
    """The `CUstream` of a number, or of a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if handle is not None and (type(handle) is not int or handle < 0):
        raise InputError(
            f"{stream!r} is not a CUDA stream", fix="pass a stream's handle, or torch.cuda.Stream"
        )
    return handle
