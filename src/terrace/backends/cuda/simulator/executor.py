"""Decodes a kernel once, and runs its blocks many at a time, or a cluster at a time."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from terrace.backends.cuda.simulator.decoding import TYPES, Action, Decoder, Jump, Names, Read
from terrace.backends.cuda.simulator.faults import Fault, SimulationError
from terrace.backends.cuda.simulator.hazards import WARP, Access, Array, bank_conflicts
from terrace.backends.cuda.simulator.lanes import Lanes, Launch, Sizes, coordinates
from terrace.backends.cuda.simulator.memory import Memory, Reach, padded
from terrace.backends.cuda.simulator.schedule import Schedule
from terrace.backends.cuda.simulator.syntax import Instruction, Variable, parse
from terrace.backends.cuda.simulator.warpgroups import watching_registers
from terrace.errors import InputError
from terrace.printing import write_out

_MOST_LANES, _MOST_BYTES = 1 << 14, 1 << 23
"""Of the blocks that run together."""
_MOST_IN_CLUSTER, _MOST_THREADS = 8, 1024
_END = None, Jump(None)


class Conflicts(NamedTuple):
    """An instruction's use of shared memory: by how many warps, and with how many extra passes."""

    instruction: Instruction
    requests: int
    conflicts: int


def _decode(d: Decoder) -> tuple[Read | None, Action]:
    guard = d.instruction.guard
    return d.reader(guard, TYPES["pred"]) if guard else None, d.decode()


class Function:
    """A kernel of a PTX file, loaded into a device's memory."""

    def __init__(self, ptx: str, name: str, memory: Memory) -> None:
        entries, variables = parse(ptx, f"{name}.ptx")
        if name not in entries:
            raise InputError(f"the PTX has no kernel {name}", fix=f"choose among {list(entries)}")
        self.entry, self._memory = entries[name], memory
        self._sizes = {"param": 0, "shared": 0, "local": 0}
        self._globals: list[tuple[int, int]] = []
        variables += [each for each in self.entry.variables if each.space != "param"]
        variables.sort(key=lambda variable: not variable.size)  # Dynamic shared memory goes last.
        addresses = {each: self._place(each) for each in [*self.entry.parameters, *variables]}
        self._names = Names(self.entry, addresses)
        x, y, z, *_ = *self.entry.directives.get("reqnctapercluster", ()), 1, 1, 1
        self.cluster: Sizes = x, y, z
        decoders = [Decoder(each, self._names) for each in self.entry.instructions]
        self._code = [
            (guard, watching_registers(decoder, action))
            for decoder, (guard, action) in zip(decoders, list(map(_decode, decoders)), strict=True)
        ]
        self._code.append(_END)
        for position, (guard, action) in enumerate(self._code):
            # Lanes that end at once cost the others no masks.
            target = action.target if isinstance(action, Jump) else None
            if target is not None and self._code[target] == _END:
                self._code[position] = guard, Jump(None)

    def _place(self, variable: Variable) -> int:
        if variable.space in self._sizes:
            address = padded(self._sizes[variable.space], variable.alignment)
            self._sizes[variable.space] = address + variable.size
            return address
        address = self._memory.allocate(variable.size)
        contents = variable.contents.ljust(variable.size, b"\0")
        self._memory.view(address, variable.size)[:] = np.frombuffer(contents, np.uint8)
        self._globals.append((address, address + variable.size))
        return address

    def launch(
        self,
        grid: Sizes,
        block: Sizes,
        parameters: Sequence[bytes],
        shared_bytes: int = 0,
        spans: Iterable[tuple[int, int]] | None = None,
        write: Callable[[str], object] = write_out,
        count_conflicts: bool = False,
        seed: int | None = None,
    ) -> list[Conflicts]:
        """Run the kernel. If asked, give the bank conflicts of each instruction, in order.

        `shared_bytes` is the dynamic shared memory. `spans` are the starts and ends of the global
        memory that the kernel may touch, if that is not all that is allocated. With a `seed`,
        warps take turns at random.
        """
        self._check_sizes(grid, block)
        requests, conflicts = Counter[int](), Counter[int]()

        def count(position: int, access: Access) -> None:
            requests[position] += np.unique(access.lanes // WARP).size
            conflicts[position] += bank_conflicts(access)

        spans = self._memory.spans() if spans is None else [*spans, *self._globals]
        shared, local = self._sizes["shared"] + shared_bytes, self._sizes["local"]
        reach, on_shared = Reach(self._memory, spans), count if count_conflicts else None
        launch = Launch(
            grid,
            block,
            self.cluster,
            self._names.run_apart,
            self._pack(parameters),
            shared,
            shared_bytes,
            local,
            reach,
            write,
            on_shared,
        )
        chance = None if seed is None else random.Random(seed)
        with np.errstate(all="ignore"):
            for blocks in _batches(launch):
                self._run(Lanes(launch, blocks, list(self._names.initial)), chance)
        instructions = self.entry.instructions
        return [Conflicts(instructions[at], requests[at], conflicts[at]) for at in sorted(requests)]

    def _check_sizes(self, grid: Sizes, block: Sizes) -> None:
        if math.prod(self.cluster) > _MOST_IN_CLUSTER or np.remainder(grid, self.cluster).any():
            message = f"{self.entry.name} cannot run a grid of {grid} in clusters of {self.cluster}"
            raise InputError(message)
        required = self.entry.directives.get("reqntid", block)
        most = min(math.prod(self.entry.directives.get("maxntid", block)), _MOST_THREADS)
        if (*required, 1, 1)[:3] != block or not 0 < math.prod(block) <= most:
            raise InputError(f"{self.entry.name} cannot run with blocks of {block} threads")

    def _pack(self, parameters: Sequence[bytes]) -> bytes:
        wanted, given = [each.size for each in self.entry.parameters], list(map(len, parameters))
        if given != wanted:
            raise InputError(f"{self.entry.name} takes parameters of {wanted} bytes, not {given}")
        packed = b""
        for variable, value in zip(self.entry.parameters, parameters, strict=True):
            packed = packed.ljust(self._names.addresses[variable], b"\0") + value
        return packed

    def _run(self, lanes: Lanes, chance: random.Random | None) -> None:
        for (scope, name), slot in self._names.slots.items():
            if scope is None:
                lanes.registers[slot] = lanes.special(name)
        try:
            Schedule(self._code, lanes, chance).run()
            lanes.position = -1
            lanes.end()
        except Fault as fault:
            instruction = self.entry.instructions[lanes.position]
            message = f"{instruction.opcode} {fault.message}, in {lanes.describe(fault.lane)}"
            error = SimulationError(message, instruction.location)
            error.kind = fault.kind
            raise error from None


def _batches(launch: Launch) -> Iterator[Array]:
    """The numbers of the blocks that run together."""
    blocks = np.arange(math.prod(launch.grid))
    if launch.run_apart:
        places = zip(coordinates(blocks, launch.grid), launch.cluster, strict=True)
        by_cluster = np.lexsort([index // size for index, size in places])
        yield from by_cluster.reshape(-1, math.prod(launch.cluster))
        return
    threads = padded(math.prod(launch.block), WARP)
    size = launch.shared_size + launch.local_size * threads + 1
    step = max(1, min(_MOST_LANES // threads, _MOST_BYTES // size))
    yield from (blocks[first : first + step] for first in range(0, blocks.size, step))
