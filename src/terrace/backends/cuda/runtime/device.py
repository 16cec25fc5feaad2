"""What the runtime needs of a device, and the simulator as one."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from terrace.backends.cuda.binary import Kernel
from terrace.backends.cuda.tensor_maps import SIZE, TensorMap
from terrace.errors import ExecutionError, Location, Note
from terrace.parameter import Array

Sizes = tuple[int, int, int]
_SIMULATED_BLOCKS = 4
"""How many the simulator holds at once: so few that persistent blocks loop, even in small runs."""


class Launch(NamedTuple):
    kernel: Kernel
    grid: Sizes
    block: Sizes
    shared_bytes: int
    parameters: tuple[bytes, ...]
    spans: tuple[tuple[int, int], ...]
    """Where the memory that it was given starts and ends."""
    location: Location
    maps: tuple[TensorMap | None, ...] = ()
    """They follow the parameters. An empty array has none."""

    def encoded(self, encode: Callable[[TensorMap], bytes]) -> list[bytes]:
        """All that the kernel takes."""
        return [*self.parameters, *(encode(map) if map else bytes(SIZE) for map in self.maps)]

    def resident(self, clusters: int) -> Sizes:
        """A persistent kernel's grid on a device that holds so many of its clusters at once."""
        x, y, z = self.grid
        return min(x, max(clusters // (y * z), 1) * self.kernel.cluster), y, z


Graph = Callable[[Sequence[Launch]], None]
"""Runs the launches that it was made from. Only their addresses may have changed."""


class Device(Protocol):
    """Work happens in the order in which it is asked for. Host arrays are contiguous bytes."""

    ordinal: int | None
    """Which GPU's tensors it can take, if any."""

    def using(self, stream: int | None) -> AbstractContextManager[object]:
        """Stands around everything but `free`, and at its end waits for what was asked."""
        ...

    def allocate(self, size: int) -> int:
        """The address of new memory, which is a multiple of 256."""
        ...

    def free(self, address: int, shared: bool = False) -> None:
        """From any thread. Others may still have work queued on `shared` memory."""
        ...

    def upload(self, address: int, source: Array) -> None: ...

    def download(self, target: Array, address: int) -> None:
        """Wait for all earlier work, and copy."""
        ...

    def launch(self, launch: Launch) -> None: ...

    def graph(self, launches: Sequence[Launch]) -> Graph: ...


class Simulated:
    """A kernel may touch only the buffers that it was given, even inside one arena."""

    ordinal: int | None = None

    def __init__(self) -> None:
        from terrace.backends.cuda import simulator

        self.memory = simulator.Memory()
        self._functions: dict[str, simulator.Function] = {}

    def using(self, stream: int | None) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def allocate(self, size: int) -> int:
        return self.memory.allocate(size)

    def free(self, address: int, shared: bool = False) -> None:
        self.memory.free(address)

    def upload(self, address: int, source: Array) -> None:
        self.memory.view(address, source.size)[:] = source

    def download(self, target: Array, address: int) -> None:
        target[:] = self.memory.view(address, target.size)

    def launch(self, launch: Launch) -> None:
        from terrace.backends.cuda import simulator

        kernel = launch.kernel
        if kernel.ptx not in self._functions:
            self._functions[kernel.ptx] = simulator.Function(kernel.ptx, kernel.entry, self.memory)
        function, parameters = self._functions[kernel.ptx], launch.encoded(TensorMap.packed)
        clusters = _SIMULATED_BLOCKS // kernel.cluster
        grid = launch.resident(clusters) if kernel.persistent else launch.grid
        try:
            function.launch(grid, launch.block, parameters, launch.shared_bytes, launch.spans)
        except simulator.SimulationError as error:
            raise ExecutionError(
                error.message,
                launch.location,
                "if you wrote this kernel, check its barriers and what it reads;"
                " if not, please report this, with the program",
                [Note(error.location, "this is the instruction")],
            ) from error

    def graph(self, launches: Sequence[Launch]) -> Graph:
        def run(launches: Sequence[Launch]) -> None:
            for launch in launches:
                self.launch(launch)

        return run
