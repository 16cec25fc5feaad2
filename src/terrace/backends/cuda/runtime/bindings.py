"""Calls of the CUDA driver through cuda-bindings, with failures as errors that say what to do."""

import ctypes
import functools
import importlib
from typing import Any

from terrace.backends.cuda import tensor_maps
from terrace.errors import UNKNOWN, ExecutionError, Location, UnsupportedError
from terrace.target import GPUS, GpuTarget

_NO_GPU = "use a machine with an NVIDIA GPU and its driver, or the target cuda-sim or cpu"
_OLD_DRIVER = "update the driver, or install an nvidia-cuda-nvcc of the driver's major version"
_FIXES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "use smaller inputs, or free some of the GPU's memory",
    "CUDA_ERROR_NOT_INITIALIZED": "a forked process cannot use its parent's GPU: spawn it instead",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "launch fewer threads in each block",
    "CUDA_ERROR_INVALID_IMAGE": _OLD_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _OLD_DRIVER,
    "CUDA_ERROR_INVALID_HANDLE": "pass a stream that is alive, and of the program's GPU",
}
_OTHERWISE = "run it with the target cuda-sim, which names the instruction and thread at fault"
_CUDA_12_0 = 12_000
_ENCODE_TILED = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p),  # Map, type, rank, array.
    *[ctypes.POINTER(ctypes.c_uint64)] * 2,  # Sizes and strides.
    *[ctypes.POINTER(ctypes.c_uint32)] * 2,  # The box and its steps.
    *[ctypes.c_int] * 4,  # Interleave, swizzle, L2 promotion and fill.
)


def load() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise UnsupportedError(
            "the target cuda needs the package cuda-bindings",
            fix="install it with: pip install cuda-bindings",
        ) from None


def _require_success(name: str, status: Any, doing: str, at: Location = UNKNOWN) -> None:
    if status:
        message = f"{doing or 'a call of the CUDA driver'} failed: {name} gave {status.name}"
        raise ExecutionError(message, at, _FIXES.get(status.name, _OTHERWISE))


class Driver:
    """The driver, and the GPU that is current in this thread, or else the first."""

    def __init__(self) -> None:
        self.api: Any = load()
        try:
            (status,) = self.api.cuInit(0)
        except RuntimeError:  # The bindings look for the driver's library at their first call.
            raise UnsupportedError("there is no CUDA driver on this machine", fix=_NO_GPU) from None
        if status:
            raise UnsupportedError(f"the CUDA driver does not start: {status.name}", fix=_NO_GPU)
        has_context = int(self.call("cuCtxGetCurrent"))
        self.device = self.call("cuCtxGetDevice") if has_context else self.call("cuDeviceGet", 0)
        major = self.attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability: int = 10 * major + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.shared_bytes: int = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    @property
    def name(self) -> str:
        return self.call("cuDeviceGetName", 256, self.device).partition(b"\0")[0].decode()

    def attribute(self, name: str) -> int:
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.call("cuDeviceGetAttribute", which, self.device)

    def call(self, name: str, *arguments: Any, doing: str = "", at: Location = UNKNOWN) -> Any:
        """The function's result, if it has one."""
        try:
            status, *results = getattr(self.api, name)(*arguments)
        except RuntimeError as cause:  # The bindings look for each function at its first call.
            raise UnsupportedError(
                f"the CUDA driver has no {name} that suits cuda-bindings: {cause}",
                at,
                "update the driver, or install a cuda-bindings of the driver's version",
            ) from None
        _require_success(name, status, doing, at)
        return results[0] if results else None

    @functools.cached_property
    def _encode_tiled(self) -> Any:
        address = self.call("cuGetProcAddress", b"cuTensorMapEncodeTiled", _CUDA_12_0, 0)
        return _ENCODE_TILED(int(address))

    def encode(self, map: tensor_maps.TensorMap) -> bytes:
        """Elements travel as unsigned integers, so that no bit of them changes.

        This goes round the bindings, whose `CUtensorMap` lacks the alignment that the driver asks.
        """
        api, rank = self.api, len(map.sizes)
        room = ctypes.create_string_buffer(2 * tensor_maps.SIZE)
        start = ctypes.addressof(room) + -ctypes.addressof(room) % tensor_maps.SIZE
        status = self._encode_tiled(
            start,
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * map.element}"),
            rank,
            map.address,
            (ctypes.c_uint64 * rank)(*map.sizes),
            (ctypes.c_uint64 * rank)(*map.strides),
            (ctypes.c_uint32 * rank)(*map.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            tensor_maps.SWIZZLES.index(map.swizzle),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        _require_success("cuTensorMapEncodeTiled", api.CUresult(status), "encoding a tensor map")
        return ctypes.string_at(start, tensor_maps.SIZE)

    def runs(self, target: GpuTarget) -> bool:
        is_new_enough = int(target.arch.removeprefix("sm_")) <= self.capability
        return is_new_enough and target.shared_bytes <= self.shared_bytes


def local_gpu() -> GpuTarget | None:
    """The architecture that suits this machine's GPU best, if it has one."""
    try:
        driver = Driver()
    except UnsupportedError:
        return None
    # Later chips have dropped the instructions of warp groups.
    usable = [each for each in GPUS.values() if driver.capability == 90 or not each.has_warp_groups]
    usable.sort(key=lambda target: target.shared_bytes)
    return next(filter(driver.runs, reversed(usable)), None)
