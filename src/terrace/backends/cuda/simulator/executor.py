"""Decodes a kernel once, and runs its blocks many at a time.

Lanes that are at the same instruction run it together, and the earliest instruction goes first, so
lanes that a branch parted meet again. Lanes that wait for others step aside. If all of them wait,
that is a deadlock.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from terrace.backends.cuda.simulator.decoding import (
    TYPES,
    Action,
    Decoder,
    Jump,
    Meeting,
    Names,
    Read,
)
from terrace.backends.cuda.simulator.faults import Fault, SimulationError
from terrace.backends.cuda.simulator.hazards import Access, Array, bank_conflicts
from terrace.backends.cuda.simulator.lanes import WARP, Lanes, Launch, Sizes
from terrace.backends.cuda.simulator.memory import Memory, Reach, padded
from terrace.backends.cuda.simulator.syntax import Instruction, Variable, parse
from terrace.errors import InputError
from terrace.printing import write_out

_MOST_LANES, _MOST_BYTES = 1 << 14, 1 << 23
"""Of the blocks that run together."""
_PATIENCE = 1 << 10
"""How many trips a loop takes before other lanes get a turn, in case it is waiting for them."""
_END = None, Jump(None)


class Conflicts(NamedTuple):
    """An instruction's use of shared memory: by how many warps, and with how many extra passes."""

    instruction: Instruction
    requests: int
    conflicts: int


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
        self._names = Names({v: self._place(v) for v in [*self.entry.parameters, *variables]})
        self._code = [self._decode(each) for each in self.entry.instructions]
        self._code.append(_END)
        for position, (guard, action) in enumerate(self._code):
            # Lanes that end at once cost the others no masks.
            if isinstance(action, Jump) and self._code[action.target or position] == _END:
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

    def _decode(self, instruction: Instruction) -> tuple[Read | None, Action]:
        decoder, guard = Decoder(instruction, self._names), instruction.guard
        return decoder.reader(guard, TYPES["pred"]) if guard else None, decoder.decode()

    def launch(
        self,
        grid: Sizes,
        block: Sizes,
        parameters: Sequence[bytes],
        shared_bytes: int = 0,
        spans: Iterable[tuple[int, int]] | None = None,
        write: Callable[[str], object] = write_out,
        count_conflicts: bool = False,
    ) -> list[Conflicts]:
        """Run the kernel. If asked, give the bank conflicts of each instruction, in order.

        `shared_bytes` is the dynamic shared memory. `spans` are the starts and ends of the global
        memory that the kernel may touch, if that is not all that is allocated.
        """
        self._check_block(block)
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
            self._pack(parameters),
            shared,
            shared_bytes,
            local,
            reach,
            write,
            on_shared,
        )
        threads, blocks = padded(math.prod(block), WARP), range(math.prod(grid))
        step = max(1, min(_MOST_LANES // threads, _MOST_BYTES // (shared + local * threads + 1)))
        with np.errstate(all="ignore"):
            for first in blocks[::step]:
                self._run(Lanes(launch, blocks[first : first + step], list(self._names.initial)))
        instructions = self.entry.instructions
        return [Conflicts(instructions[at], requests[at], conflicts[at]) for at in sorted(requests)]

    def _check_block(self, block: Sizes) -> None:
        required = self.entry.directives.get("reqntid", block)
        most = min(math.prod(self.entry.directives.get("maxntid", block)), 1024)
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

    def _run(self, lanes: Lanes) -> None:
        for (scope, name), slot in self._names.slots.items():
            if scope is None:
                lanes.registers[slot] = lanes.special(name)
        try:
            _Schedule(self._code, lanes).run()
        except Fault as fault:
            instruction = self.entry.instructions[lanes.position]
            message = f"{instruction.opcode} {fault.message}, in {lanes.describe(fault.lane)}"
            error = SimulationError(message, instruction.location)
            error.kind = fault.kind
            raise error from None


def _join(groups: dict[int, Array], position: int, mask: Array) -> None:
    if mask.any():
        groups[position] = groups[position] | mask if position in groups else mask


class _Schedule:
    """Which lanes are at which instruction. Each lane that is alive is in exactly one group."""

    def __init__(self, code: Sequence[tuple[Read | None, Action]], lanes: Lanes) -> None:
        self.code, self.lanes, self.trips = code, lanes, 0
        self.ready: dict[int, Array] = {0: lanes.alive}
        self.waiting: dict[int, Array] = {}
        self.resting: dict[int, Array] = {}

    def run(self) -> None:
        while self.ready or self.waiting or self.resting:
            if self.ready:
                position = min(self.ready)
                self._advance(position, self.ready.pop(position))
                continue
            for position in sorted(self.waiting):  # Those that they wait for may have ended.
                self._meet(position)
            for position, mask in self.resting.items():
                _join(self.ready, position, mask)
            self.resting.clear()
            if not self.ready:
                self.lanes.position = position = min(self.waiting)
                message = "is in a deadlock: it waits for threads that wait elsewhere"
                raise Fault("deadlock", message, int(self.waiting[position].argmax()))

    def _advance(self, position: int, group: Array) -> None:
        """Run a group until it parts, ends, has to wait, or reaches another group."""
        lanes, code, ready = self.lanes, self.code, self.ready
        whole = None if not (ready or self.waiting or self.resting) else group
        while position not in ready:
            guard, action = code[position]
            mask = whole
            if guard is not None:
                holds = guard(lanes)
                if not holds.all():
                    mask = group & holds
                    if not (count := np.count_nonzero(mask)):
                        position += 1
                        continue
                    if count == np.count_nonzero(group):
                        mask = whole
            lanes.position, lanes.mask = position, mask
            if callable(action):
                action(lanes)
                position += 1
                continue
            if whole is None and mask is None:  # Nobody is anywhere else.
                if isinstance(action, Meeting):
                    action.run(lanes)
                    position += 1
                    continue
                if action.target is not None:
                    position = action.target
                    continue
            taking = group if mask is None else mask
            _join(ready, position + 1, group & ~taking)
            if isinstance(action, Meeting):
                _join(self.waiting, position, taking)
                self._meet(position)
            elif action.target is None:
                lanes.alive = lanes.alive & ~taking
            else:
                self.trips += action.target <= position
                tired = action.target <= position and self.trips % _PATIENCE == 0
                _join(self.resting if tired else ready, action.target, taking)
            return
        _join(ready, position, group)

    def _meet(self, position: int) -> None:
        """Let go those at an instruction for whom nobody is missing."""
        lanes, meeting = self.lanes, self.code[position][1]
        if (here := self.waiting.get(position)) is None:
            return
        assert isinstance(meeting, Meeting)
        places = [position]
        if meeting.barrier is None:
            missing = np.packbits(lanes.alive & ~here, bitorder="little").view("<u4").repeat(WARP)
            going = (missing & meeting.members(lanes) if meeting.members else missing) == 0
        else:
            # Warps may reach one barrier by different instructions, but the threads of one may not.
            places = [at for at in self.waiting if self._barrier(at) == meeting.barrier]
            alive = lanes.alive.reshape(-1, WARP)
            whole = [(self.waiting[at].reshape(-1, WARP) == alive).all(1) for at in places]
            arrived = np.any(whole, 0).reshape(len(lanes.blocks), -1).all(1)
            going = arrived.repeat(lanes.per_block)
        for at in places:
            mask = self.waiting.pop(at)
            _join(self.waiting, at, mask & ~going)
            if (mask := mask & going).any():
                lanes.position, lanes.mask = at, mask
                meeting.run(lanes)
                _join(self.ready, at + 1, mask)

    def _barrier(self, position: int) -> int | None:
        action = self.code[position][1]
        return action.barrier if isinstance(action, Meeting) else None
