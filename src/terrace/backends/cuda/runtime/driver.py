"""A real GPU as a `Device`.

It works in the GPU's primary context, which PyTorch and others share, and leaves the thread's own
context as it was. Freed memory is used again in stream order, and goes back to the driver once a
whole call has passed without needing it.
"""

import contextlib
import ctypes
import math
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from terrace.backends.cuda import ptxas
from terrace.backends.cuda.binary import Kernel
from terrace.backends.cuda.runtime.bindings import Driver
from terrace.backends.cuda.runtime.device import Graph, Launch, Sizes
from terrace.errors import UNKNOWN, ExecutionError, Location, UnsupportedError
from terrace.parameter import Array
from terrace.target import GpuTarget

_SHARED_WITHOUT_ASKING = 48 << 10


class _Parameters:
    """A launch's `void **kernelParams`. The driver copies the values before its call returns."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values = [ctypes.create_string_buffer(value, len(value)) for value in values]
        self._pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


class Gpu:
    def __init__(self, target: GpuTarget, kernels: Iterable[Kernel]) -> None:
        self._driver = driver = Driver()
        self._call = driver.call
        if not driver.runs(target):
            raise UnsupportedError(
                f"this GPU is an sm_{driver.capability} with {driver.shared_bytes} bytes of shared"
                f" memory a block, and cannot run code for {target.arch}",
                fix="leave out the architecture; terrace needs sm_80 or later",
            )
        entries = {kernel.ptx: kernel.entry for kernel in kernels}
        if driver.capability != 90 and any("\n.target sm_90a\n" in ptx for ptx in entries):
            raise UnsupportedError(
                f"this GPU is an sm_{driver.capability}, and only an sm_90 has wgmma",
                fix="leave out the architecture",
            )
        self.ordinal: int | None = int(driver.device)
        self._context = self._call("cuDevicePrimaryCtxRetain", driver.device)
        self._turn, self._depth, self._stream = threading.RLock(), 0, 0
        self._sizes: dict[int, int] = {}
        self._spare: dict[int, bool] = {}
        """Freed memory, and whether it was freed since the current call began."""
        self._given_back: deque[tuple[int, bool]] = deque()
        """What `free` was given. It may run at any moment, so it does no more than queue."""
        self._functions: dict[str, Any] = {}
        self._shared_limits: dict[str, int] = {}
        self._resident: dict[tuple[str, Sizes, int], int] = {}
        self._laps: list[float] | None = None
        modules: list[Any] = []
        weakref.finalize(self, _close, driver, self._context, self._sizes, modules).atexit = False
        with self.using(None):
            for ptx, entry in entries.items():
                code = ptxas.assemble(ptx, f"sm_{driver.capability}").code
                modules.append(self._call("cuModuleLoadData", code, doing="loading a kernel"))
                self._functions[ptx] = self._call(
                    "cuModuleGetFunction", modules[-1], entry.encode()
                )

    @contextlib.contextmanager
    def using(self, stream: int | None) -> Generator[None]:
        with self._turn:
            self._call("cuCtxPushCurrent", self._context)
            self._depth += 1
            try:
                if self._depth == 1:
                    self._stream = stream or 0
                    self._collect()
                    self._spare = dict.fromkeys(self._spare, False)
                yield
            finally:
                self._depth -= 1
                try:
                    self._wait()
                    if not self._depth:
                        self._trim([address for address, new in self._spare.items() if not new])
                finally:
                    self._call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def stopwatch(self) -> Generator[list[float]]:
        """Gives the milliseconds that the GPU takes for each launch or graph meanwhile."""
        with self._turn:
            self._laps = []
            try:
                yield self._laps
            finally:
                self._laps = None

    def _start(self, name: str, *arguments: Any, doing: str, at: Location = UNKNOWN) -> None:
        """Call a function that starts kernels."""
        if self._laps is None:
            self._call(name, *arguments, doing=doing, at=at)
            return
        with contextlib.ExitStack() as cleanup:
            events = [self._call("cuEventCreate", 0) for _ in range(2)]
            for event in events:
                cleanup.callback(self._driver.api.cuEventDestroy, event)
            self._call("cuEventRecord", events[0], self._stream)
            self._call(name, *arguments, doing=doing, at=at)
            self._call("cuEventRecord", events[1], self._stream)
            self._wait()
            self._laps.append(self._call("cuEventElapsedTime", *events))

    def _wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream, doing="running the kernels")

    def _collect(self) -> None:
        taken = [self._given_back.popleft() for _ in range(len(self._given_back))]
        if any(shared for _, shared in taken):
            self._call("cuCtxSynchronize")
        self._spare |= {address: True for address, _ in taken}

    def _trim(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            del self._spare[address], self._sizes[address]
            self._call("cuMemFree", address)

    def allocate(self, size: int) -> int:
        self._collect()
        for address in self._spare:
            if self._sizes[address] == size:
                del self._spare[address]
                return address
        doing = f"allocating {size} bytes on the GPU"
        try:
            address = int(self._call("cuMemAlloc", size, doing=doing))
        except ExecutionError:
            self._wait()
            self._trim(list(self._spare))
            address = int(self._call("cuMemAlloc", size, doing=doing))
        self._sizes[address] = size
        return address

    def free(self, address: int, shared: bool = False) -> None:
        self._given_back.append((address, shared))

    def upload(self, address: int, source: Array) -> None:
        self._call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.size, self._stream)
        self._wait()  # From pinned memory the copy is still going on, and the source may change.

    def download(self, target: Array, address: int) -> None:
        pointer, doing = target.ctypes.data, "running the kernels"
        self._call("cuMemcpyDtoHAsync", pointer, address, target.size, self._stream, doing=doing)
        self._wait()

    def _function(self, launch: Launch) -> Any:
        ptx, size = launch.kernel.ptx, launch.shared_bytes
        if size > self._shared_limits.get(ptx, _SHARED_WITHOUT_ASKING):
            attributes = self._driver.api.CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", self._functions[ptx], limit, size, at=launch.location)
            self._shared_limits[ptx] = size
        return self._functions[ptx]

    def _grid(self, launch: Launch) -> Sizes:
        if not launch.kernel.persistent:
            return launch.grid
        if (key := (launch.kernel.ptx, launch.block, launch.shared_bytes)) not in self._resident:
            self._resident[key] = self._clusters_at_once(launch)
        return launch.resident(self._resident[key])

    def _clusters_at_once(self, launch: Launch) -> int:
        function, shared = self._function(launch), launch.shared_bytes
        if launch.kernel.cluster == 1:
            name, threads = "cuOccupancyMaxActiveBlocksPerMultiprocessor", math.prod(launch.block)
            each = self._call(name, function, threads, shared, at=launch.location)
            return each * self._driver.attribute("MULTIPROCESSOR_COUNT")
        # A cluster cannot span two groups of multiprocessors, so some may stay idle.
        config = self._driver.api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = shared
        return self._call("cuOccupancyMaxActiveClusters", function, config, at=launch.location)

    def launch(self, launch: Launch) -> None:
        """The size of a cluster is in the kernel's code, so the launch need not name it."""
        parameters = _Parameters(launch.encoded(self._driver.encode))
        sizes = *self._grid(launch), *launch.block, launch.shared_bytes
        arguments = self._function(launch), *sizes, self._stream, parameters.address, 0
        self._start("cuLaunchKernel", *arguments, doing="this launch", at=launch.location)

    def _with_node(self, name: str, launch: Launch, *arguments: Any) -> Any:
        """Call a function whose last argument describes a graph's kernel node."""
        node = self._driver.api.CUDA_KERNEL_NODE_PARAMS()
        parameters = _Parameters(launch.encoded(self._driver.encode))
        node.func, node.sharedMemBytes = self._function(launch), launch.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = self._grid(launch)
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
        node.kernelParams = parameters.address
        return self._call(name, *arguments, node, doing="this launch", at=launch.location)

    def graph(self, launches: Sequence[Launch]) -> Graph:
        current, nodes, api = list(launches), list[Any](), self._driver.api

        def run(launches: Sequence[Launch]) -> None:
            for index, launch in enumerate(launches):
                if launch != current[index]:
                    self._with_node("cuGraphExecKernelNodeSetParams", launch, ready, nodes[index])
                    current[index] = launch
            self._start("cuGraphLaunch", ready, self._stream, doing="launching the kernels")

        graph = self._call("cuGraphCreate", 0)  # Updates name its nodes, so it must stay.
        weakref.finalize(run, api.cuGraphDestroy, graph).atexit = False
        for launch in launches:
            after = nodes[-1:]
            nodes.append(self._with_node("cuGraphAddKernelNode", launch, graph, after, len(after)))
        ready = self._call("cuGraphInstantiate", graph, 0)
        weakref.finalize(run, api.cuGraphExecDestroy, ready).atexit = False
        return run


def _close(driver: Driver, context: Any, addresses: Iterable[int], modules: Iterable[Any]) -> None:
    """Nobody is left to hear of a failure here."""
    api = driver.api
    if api.cuCtxPushCurrent(context)[0]:
        return
    api.cuCtxSynchronize()
    for address in addresses:
        api.cuMemFree(address)
    for module in modules:
        api.cuModuleUnload(module)
    api.cuCtxPopCurrent()
    api.cuDevicePrimaryCtxRelease(driver.device)
