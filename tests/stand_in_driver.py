"""A stand-in for `cuda.bindings.driver` that runs launches in the simulator.

It has the real bindings' types, and holds its caller to the driver API's documented rules. Work on
a stream happens only when somebody waits for it, so a missing wait gives a wrong result.
"""

import ctypes
import itertools
import math
import re
from collections import Counter, defaultdict

import numpy as np
from cuda.bindings import driver as real

from terrace.backends.cuda import ptxas
from terrace.backends.cuda.runtime import bindings
from terrace.backends.cuda.simulator import Function, Memory, SimulationError
from terrace.backends.cuda.tensor_maps import TensorMap

CONTEXT = 0xC0
MULTIPROCESSORS = 3
_NEED_CONTEXT = tuple(
    f"cu{stem}"
    for stem in ["Mem", "Module", "Launch", "Stream", "GraphLaunch", "Tensor", "Occupancy", "Event"]
)
_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
_LISTS = [ctypes.POINTER(ctypes.c_uint64)] * 2 + [ctypes.POINTER(ctypes.c_uint32)] * 2
_ENCODE_TILED = ctypes.CFUNCTYPE(_INT, _POINTER, _INT, _INT, _POINTER, *_LISTS, *[_INT] * 4)


class Refusal(Exception):
    pass


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refusal(status)


def host(pointer, size):
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


class StandIn:
    """`calls` counts calls by name. `failures` gives the status that a function must return.

    Its clock advances by `duration(function, grid)` milliseconds with each kernel that it runs.
    """

    def __init__(self, capability=(8, 0), shared=163 << 10, capacity=1 << 30):
        self.capability, self.shared, self.capacity = capability, shared, capacity
        self.memory, self.calls, self.failures = Memory(), Counter(), {}
        self.contexts, self.retained, self.uploaded = [], 0, 0
        self.objects, self.sources, self.limits = {}, {}, {}
        self.queues, self.streams = defaultdict(list), set()
        self.grids, self.clock, self.duration = [], 0.0, lambda function, grid: 1.0
        self._handles = itertools.count(0x1000, 0x10)

    def install(self, patch):
        """`patch` is like pytest's `monkeypatch.setattr`. The real ptxas still runs."""
        assemble = ptxas.assemble

        def remembering(ptx, arch):
            cubin = assemble(ptx, arch)
            self.sources[cubin.code] = ptx
            return cubin

        patch(ptxas, "assemble", remembering)
        patch(bindings, "load", lambda: self)
        return self

    def __getattr__(self, name):
        if not re.match("cu[A-Z]", name):
            return getattr(real, name)
        assert hasattr(real, name)
        method = getattr(type(self), f"_{name}")

        def call(*arguments):
            self.calls[name] += 1
            try:
                require(name not in self.failures, self.failures.get(name))
                if name.startswith(_NEED_CONTEXT):
                    require(self.contexts, "INVALID_CONTEXT")
                result = method(self, *arguments)
            except Refusal as refusal:
                return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"),)
            return (real.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call

    def _new(self, kind, value):
        self.objects[handle := next(self._handles)] = value
        return kind(handle)

    def _cuInit(self, flags):
        require(flags == 0)

    def _cuCtxGetCurrent(self):
        return real.CUcontext(self.contexts[-1] if self.contexts else 0)

    def _cuCtxGetDevice(self):
        return real.CUdevice(0)

    def _cuDeviceGet(self, ordinal):
        require(ordinal == 0, "INVALID_DEVICE")
        return real.CUdevice(0)

    def _cuDeviceGetAttribute(self, which, device):
        major, minor = self.capability
        return {16: MULTIPROCESSORS, 75: major, 76: minor, 97: self.shared}[which.value]

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in".ljust(length, b"\0")

    def _cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return real.CUcontext(CONTEXT)

    def _cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def _cuCtxPushCurrent(self, context):
        require(self.retained and int(context) == CONTEXT, "INVALID_CONTEXT")
        self.contexts.append(CONTEXT)

    def _cuCtxPopCurrent(self):
        return real.CUcontext(self.contexts.pop())

    def _cuStreamSynchronize(self, stream):
        for work in self.queues.pop(stream, []):
            try:
                work()
            except SimulationError as error:
                raise Refusal("ILLEGAL_ADDRESS") from error

    def _cuCtxSynchronize(self):
        for stream in list(self.queues):
            self._cuStreamSynchronize(stream)

    def _queue(self, stream, work):
        self.streams.add(stream)
        self.queues[stream].append(work)

    @property
    def allocated(self):
        return sum(end - start for start, end in self.memory.spans())

    def _cuMemAlloc(self, size):
        require(size > 0)
        require(self.allocated + size <= self.capacity, "OUT_OF_MEMORY")
        return real.CUdeviceptr(self.memory.allocate(size))

    def _cuMemFree(self, address):
        self.memory.free(address)

    def _cuMemcpyHtoDAsync(self, address, pointer, size, stream):
        self.uploaded += size
        self._queue(stream, lambda: np.copyto(self.memory.view(address, size), host(pointer, size)))

    def _cuMemcpyDtoHAsync(self, pointer, address, size, stream):
        self._queue(stream, lambda: np.copyto(host(pointer, size), self.memory.view(address, size)))

    def _cuModuleLoadData(self, image):
        require(image.startswith(b"\x7fELF"), "INVALID_IMAGE")
        return self._new(real.CUmodule, self.sources[image])

    def _cuModuleUnload(self, module):
        del self.objects[int(module)]

    def _cuModuleGetFunction(self, module, name):
        function = Function(self.objects[int(module)], name.decode(), self.memory)
        return self._new(real.CUfunction, function)

    def _cuFuncSetAttribute(self, function, which, value):
        require(which.value == 8 and value <= self.shared)
        self.limits[int(function)] = value

    def _cuGetProcAddress(self, name, version, flags):
        assert (name, flags) == (b"cuTensorMapEncodeTiled", 0) and version >= 12000
        encode = self.cuTensorMapEncodeTiled
        self._encode_tiled = _ENCODE_TILED(lambda *arguments: int(encode(*arguments)[0]))
        return ctypes.cast(self._encode_tiled, ctypes.c_void_p).value

    def _cuTensorMapEncodeTiled(self, encoded, type, rank, address, *arguments):
        *lists, interleave, swizzle, _, fill = arguments
        sizes, strides, box, steps = (tuple(each[:rank]) for each in lists)
        strides = strides[:-1]
        element = int(real.CUtensorMapDataType(type).name.rpartition("UINT")[2]) // 8
        span = real.CUtensorMapSwizzle(swizzle).name.rpartition("_")[2]
        span = 0 if span == "NONE" else int(span.removesuffix("B"))
        require(encoded % 64 == 0)
        require(self.capability >= (9, 0), "NOT_SUPPORTED")
        require(1 <= rank <= 5)
        require(address % 16 == 0 and all(0 < size <= 2**32 for size in sizes))
        require(all(stride % 16 == 0 and stride < 2**40 for stride in strides))
        require(all(0 < size <= 256 for size in box) and box[0] * element % 16 == 0)
        require(not span or box[0] * element <= span)
        assert steps == (1,) * rank and interleave == fill == 0, "not simulated"
        ctypes.memmove(
            encoded, TensorMap(address, element, sizes, strides, box, span).packed(), 128
        )

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return int(shared <= self.limits.get(int(function), 48 << 10))

    def _cuOccupancyMaxActiveClusters(self, function, config):
        size, shared = math.prod(self.objects[int(function)].cluster), config.sharedMemBytes
        require(size > 1 and config.gridDimX % size == 0, "INVALID_CLUSTER_SIZE")
        fits = self._cuOccupancyMaxActiveBlocksPerMultiprocessor(function, config.blockDimX, shared)
        return fits * MULTIPROCESSORS // size

    def _cuEventCreate(self, flags):
        require(flags == 0)
        return self._new(real.CUevent, None)

    def _cuEventRecord(self, event, stream):
        self.objects[int(event)] = None
        self._queue(stream, lambda: self.objects.update({int(event): self.clock}))

    def _cuEventElapsedTime(self, start, end):
        start, end = self.objects[int(start)], self.objects[int(end)]
        require(None not in (start, end), "NOT_READY")
        return end - start

    def _cuEventDestroy(self, event):
        del self.objects[int(event)]

    def _kernel(self, handle, grid, block, shared, parameters):
        """Parameters are copied now, each with the size that the kernel declares."""
        function = self.objects[int(handle)]
        require(min(*grid, *block) > 0 and math.prod(block) <= 1024 and max(grid[1:]) < 1 << 16)
        require(shared <= self.limits.get(int(handle), 48 << 10))
        require(grid[0] % function.cluster[0] == 0, "INVALID_CLUSTER_SIZE")
        sizes = [parameter.size for parameter in function.entry.parameters]
        pointers = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        values = [ctypes.string_at(*pair) for pair in zip(pointers, sizes, strict=True)]

        def run():
            self.grids.append(grid)
            self.clock += self.duration(function, grid)
            function.launch(grid, block, values, shared)

        return run

    def _cuLaunchKernel(self, function, *arguments):
        *sizes, shared, stream, parameters, extra = arguments
        require(extra == 0)
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        self._queue(stream, self._kernel(function, grid, block, shared, parameters))

    def _node(self, p):
        grid, block = (p.gridDimX, p.gridDimY, p.gridDimZ), (p.blockDimX, p.blockDimY, p.blockDimZ)
        return self._kernel(p.func, grid, block, p.sharedMemBytes, int(p.kernelParams))

    def _cuGraphCreate(self, flags):
        return self._new(real.CUgraph, {})

    def _cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        nodes = self.objects[int(graph)]
        assert [int(node) for node in dependencies[:count]] == list(nodes)[-1:], "nodes would race"
        nodes[handle := next(self._handles)] = self._node(parameters)
        return real.CUgraphNode(handle)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(real.CUgraphExec, (int(graph), dict(self.objects[int(graph)])))

    def _cuGraphExecKernelNodeSetParams(self, ready, node, parameters):
        graph, nodes = self.objects[int(ready)]
        require(int(node) in self.objects.get(graph, ()))
        nodes[int(node)] = self._node(parameters)

    def _cuGraphLaunch(self, ready, stream):
        for work in self.objects[int(ready)][1].values():
            self._queue(stream, work)

    def _cuGraphDestroy(self, graph):
        del self.objects[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy
