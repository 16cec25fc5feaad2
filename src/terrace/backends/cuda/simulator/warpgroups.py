"""Rules for what four warps do together: `wgmma`, and handing registers over.

A product is computed at once, but it counts as reading shared memory and as holding its registers
until a wait retires its group. One warp's wait stands for the whole warp group's product, as every
library's kernels assume.
"""

import functools
import math
import re
from collections import deque
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from terrace.backends.cuda.simulator.accesses import gather
from terrace.backends.cuda.simulator.clocks import swizzled
from terrace.backends.cuda.simulator.decoding import (
    FLOATS,
    TYPES,
    Action,
    Decoder,
    Meeting,
    Read,
    Run,
    Wait,
    rule,
)
from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import WARP, Agent, Array
from terrace.backends.cuda.simulator.lanes import WARP_GROUP, Lanes
from terrace.backends.cuda.simulator.warps import widened

_WORD, _FLOAT = TYPES["u32"], TYPES["f32"]
_SPANS = 16, 128, 64, 32
"""The swizzle that a descriptor's top two bits name, with 16 for none."""


class _Use(NamedTuple):
    """Of a register, by a product in a group. `columns` is 0 if it holds A."""

    group: int
    columns: int


class _Cores:
    """The products that one warp group has started."""

    def __init__(self, lanes: Lanes, first: int) -> None:
        self.clocks, self.first = lanes.clocks, first
        self.lanes = slice(first, first + WARP_GROUP)
        self.warps = range(first // WARP, (first + WARP_GROUP) // WARP)
        self.actor = self.clocks.actor(("wgmma", first), "a wgmma that nobody has waited for")
        self.committed, self.open = 0, self.clocks.nothing()
        self.groups = deque[Array]()
        """What becomes known with each group in flight."""
        self.busy: dict[int, _Use] = {}
        self.unfenced: set[int] | None = None
        """The registers that were touched since the last fence, if there has been one."""

    def fence(self) -> None:
        self.unfenced = set()

    def start(self, sums: Set[int], factors: Set[int], columns: int) -> Array:
        """Take hold of registers, and give what all four warps know."""
        if self.unfenced is None or not self.unfenced.isdisjoint(sums | factors):
            message = "uses registers that a thread has touched, with no wgmma.fence between"
            raise Fault("fence", message, self.first)
        for slots, use in (sums, columns), (factors, 0):
            if any(self.busy[slot].columns != use for slot in slots if slot in self.busy):
                message = "uses registers that another wgmma in flight holds in another shape"
                raise Fault("in flight", message, self.first)
            self.busy.update(dict.fromkeys(slots, _Use(self.committed + 1, use)))
        known = np.stack([self.clocks.release(warp) for warp in self.warps])
        np.maximum(self.open, known.max(0), out=self.open)
        return known.min(0)

    def commit(self) -> None:
        self.committed += 1
        self.open[0, self.actor] = self.committed
        self.groups.append(self.open.copy())

    def wait(self, pending: int) -> None:
        while len(self.groups) > pending:
            known = self.groups.popleft()
            for warp in self.warps:
                self.clocks.acquire(warp, known)
        retired = self.committed - len(self.groups)
        self.busy = {slot: use for slot, use in self.busy.items() if use.group > retired}

    def touch(self, read: Set[int], written: Set[int]) -> None:
        for slot in (read | written) & self.busy.keys():
            if slot in written or self.busy[slot].columns:
                message = "touches a register while a wgmma that holds it is still in flight"
                raise Fault("in flight", message, self.first)
        if self.unfenced is not None:
            self.unfenced |= read | written


class _WarpGroups:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.cores = [_Cores(lanes, first) for first in range(0, lanes.count, WARP_GROUP)]
        self.registers: dict[int, int] = {}
        """How many each warp group's threads have, if that has changed, by its first lane."""
        self._listed: tuple[Array | None, list[_Cores]] = None, []

    def running(self) -> list[_Cores]:
        if self._listed[0] is not (mask := self.lanes.running):
            self._listed = mask, [cores for cores in self.cores if mask[cores.lanes].any()]
        return self._listed[1]

    def whole(self) -> list[_Cores]:
        for cores in self.running():
            if not self.lanes.running[cores.lanes].all():
                message = "needs four whole warps, and some of their threads are missing"
                raise Fault("deadlock", message, cores.first)
        return self.running()


def watching_registers(d: Decoder, action: Action) -> Action:
    """Let an instruction report it if it touches the registers of a product."""
    read, written = d.read & d.names.sums, d.written & (d.names.sums | d.names.factors)
    run = action.run if isinstance(action, Meeting) else action
    if d.name == "wgmma" or not (read or written) or not callable(run):
        return action

    def watched(lanes: Lanes) -> None:
        for cores in lanes.state(_WarpGroups).running():
            cores.touch(read, written)
        run(lanes)

    return action._replace(run=watched) if isinstance(action, Meeting) else watched


@rule("wgmma")
def product(d: Decoder) -> Meeting:
    d.need("sync")
    d.need("aligned")
    action = d.need("mma_async", "fence", "commit_group", "wait_group")
    if action == "mma_async":
        return Meeting(_multiply(d), width=WARP_GROUP)
    numbers = [d.number(each) for each in d.operands(action == "wait_group")]
    step = {"fence": _Cores.fence, "commit_group": _Cores.commit, "wait_group": _Cores.wait}[action]

    def run(lanes: Lanes) -> None:
        for cores in lanes.state(_WarpGroups).whole():
            step(cores, *numbers)

    return Meeting(run, width=WARP_GROUP)


@functools.lru_cache(256)
def _pieces(descriptor: int, count: int, is_transposed: bool) -> Array:
    """Where the 16-byte pieces of a matrix of `count` rows lie, in the order that they are stored.

    A piece lies along k. If the matrix is transposed it lies across 8 rows, and k goes first.
    """
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    span = _SPANS[descriptor >> 62]
    lines, pieces = np.indices((16, count // 8) if is_transposed else (count, 2))
    if is_transposed and span == 16:
        leading, stride = stride, leading
    along = pieces * 16 % span + pieces * 16 // span * leading
    return swizzled(start + lines % 8 * span + lines // 8 * stride + along, span).reshape(-1)


class _Operand(NamedTuple):
    """A matrix in shared memory."""

    descriptor: Read
    rows: int
    element: str
    is_transposed: bool

    def fetch(self, lanes: Lanes, cores: _Cores, known: Array) -> Array:
        """As rows along k."""
        descriptors = lanes.pick(self.descriptor(lanes), lanes.all)[cores.lanes]
        if (descriptors != descriptors[0]).any():
            raise Fault("race", "is given different descriptors by its threads", cores.first)
        if (descriptor := int(descriptors[0])) >> 49 & 7:
            message = "has a base offset, and the simulator knows only swizzles that are aligned"
            raise Fault("swizzle", message, cores.first)
        agent = Agent(cores.actor, cores.committed + 1, known, _SPANS[descriptor >> 62])
        addresses = _pieces(descriptor, self.rows, self.is_transposed)
        words = gather(lanes, "shared", lanes.by_agent(addresses, 16, cores.first, agent))
        values = widened(words.view(_WORD), self.element)
        return (
            values.reshape(-1, self.rows).T if self.is_transposed else values.reshape(self.rows, -1)
        )


def _multiply(d: Decoder) -> Run:
    """A warp has 16 rows, in the fragments of `mma`, with an accumulator for each 8 columns."""
    shape = next(filter(None, (re.fullmatch(r"m64n(\d+)k(8|16)", m) for m in d.modifiers)), None)
    if not shape or (columns := int(shape[1])) not in range(8, 257, 8):
        raise d.unknown()
    d.need(shape[0])
    d.need("f32")
    element = d.need(d.need("tf32") if shape[2] == "8" else d.need("f16", "bf16"))
    has_registers = "".join(d.instruction.operands[1:2]).startswith("{")
    target, a, b, keeps, *flags = d.operands(6 + (element in FLOATS) * (2 - has_registers))
    sign, transposes = d.number(flags[0]) * d.number(flags[1]), [0, 0, *map(d.number, flags[2:])]
    sums = [d.slot(name, _FLOAT) for name in d.elements(target, columns // 2)]
    factors = [d.slot(name, _WORD) for name in d.elements(a, 4)] if has_registers else []
    held = frozenset(sums), frozenset(factors)
    d.names.sums.update(sums)
    d.names.factors.update(factors)
    right = _Operand(d.reader(b, TYPES["u64"]), columns, element, bool(transposes[-1]))
    left = (
        None if factors else _Operand(d.reader(a, TYPES["u64"]), 64, element, bool(transposes[-2]))
    )
    read_keeps = d.reader(keeps, TYPES["pred"])

    def run(lanes: Lanes) -> None:
        totals, given = _stacked(lanes, sums).view(_FLOAT), _stacked(lanes, factors)
        for cores in lanes.state(_WarpGroups).whole():
            known = cores.start(*held, columns)
            if left:
                rows = left.fetch(lanes, cores, known)
            else:
                fragments = widened(given[:, cores.lanes].copy(), element).reshape(2, 2, 4, 8, -1)
                rows = fragments.transpose(2, 1, 3, 0, 4).reshape(64, -1)
            product = sign * rows @ right.fetch(lanes, cores, known).T
            parts = product.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
            kept = lanes.pick(read_keeps(lanes), lanes.all)[cores.lanes]
            before = np.where(kept, totals[:, cores.lanes], 0)
            totals[:, cores.lanes] = before + parts.reshape(-1, WARP_GROUP)
        for slot, values in zip(sums, totals, strict=True):
            lanes.registers[slot] = values

    return run


def _stacked(lanes: Lanes, slots: list[int]) -> Array:
    words = np.empty((len(slots), lanes.count), _WORD)
    for row, slot in enumerate(slots):
        words[row] = lanes.registers[slot].view(_WORD)
    return words


@rule("setmaxnreg")
def set_registers(d: Decoder) -> Meeting:
    """A block keeps the registers that it starts with. Who wants more waits until some are free."""
    for modifier in ("sync", "aligned", "u32"):
        d.need(modifier)
    grows, count = d.need("inc", "dec") == "inc", d.number(d.operands(1)[0])
    if count not in range(24, 257, 8):
        raise d.invalid(f"{count} is no multiple of 8 from 24 to 256")
    initial = _initial_registers(d)

    def check(lanes: Lanes) -> None:
        groups = lanes.state(_WarpGroups)
        for cores in groups.whole():
            now = groups.registers.get(cores.first, initial)
            if count < now if grows else count > now:
                raise Fault("bounds", f"cannot go from {now} to {count} registers", cores.first)

    def passing(lanes: Lanes) -> Array:
        groups, passes = lanes.state(_WarpGroups), np.zeros(lanes.count, bool)
        for cores in groups.running():
            after = groups.registers | {cores.first: count}
            own = [n for at, n in after.items() if lanes.block[at] == lanes.block[cores.first]]
            if sum(own) <= initial * len(own):
                groups.registers, passes[cores.lanes] = after, True
        return passes

    def why(_: Lanes) -> str:
        return f"registers that nobody gives up: threads start with {initial}"

    return Meeting(check, width=WARP_GROUP, then=Wait(passing, why))


def _initial_registers(d: Decoder) -> int:
    directives = d.names.directives
    threads = math.prod(directives.get("reqntid") or directives.get("maxntid") or [0])
    limits = directives.get("maxnreg", [])
    if threads and (blocks := directives.get("minnctapersm")):
        limits = [*limits, (1 << 16) // (threads * blocks[0])]
    if not limits:
        raise d.invalid("the kernel needs .maxnreg, or .minnctapersm with the size of a block")
    return min(*limits, 255) // 8 * 8
