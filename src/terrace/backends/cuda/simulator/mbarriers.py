"""Rules for mbarriers.

A phase completes when all its arrivals have come and all the bytes that it expects have landed. A
wait names only a parity, so it means one phase only if the waiter knows of the one before, and the
one after cannot complete without it. Arrivals and copies likewise must know which phase they are
in. Anything else works or hangs by luck, and is reported.
"""

from collections.abc import Iterator

import numpy as np

from terrace.backends.cuda.simulator.accesses import finish_copies
from terrace.backends.cuda.simulator.clocks import MBARRIER, PLAIN, Clocks
from terrace.backends.cuda.simulator.decoding import TYPES, Decoder, Read, Run, Wait, rule
from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import WARP, Access, Agent, Array
from terrace.backends.cuda.simulator.lanes import WINDOWS, Lanes

_WORD, _LIMIT = TYPES["u32"], 1 << 20


class Mbarrier:
    """As an actor, its time is `start` plus the number of completed phases."""

    def __init__(self, clocks: Clocks, offset: int, address: int, count: int, start: int) -> None:
        self.name = f"the mbarrier at byte {address}"
        self.actor = clocks.actor(offset, f"a copy that signals {self.name}")
        self.clocks, self.count, self.start = clocks, count, start
        self.phase, self.pending, self.bytes = 0, count, 0
        self.gathered, self.completed = clocks.nothing(), clocks.nothing()
        """What this phase's arrivals knew, and the last one's."""
        self.waiters = clocks.nothing()[0]
        """When each warp last waited."""

    def _known(self, lane: int) -> int:
        """How many phases a thread knows to have completed."""
        return max(int(self.clocks.known[lane // WARP, 0, self.actor]) - self.start, 0)

    def agent(self, known: Array, kind: int) -> Agent:
        """A copy that is over when this phase is."""
        return Agent(self.actor, self.start + self.phase + 1, known, kind)

    def signal(self, lane: int, known: Array | None, arrivals: int = 0, bytes: int = 0) -> None:
        """`bytes` are expected, or if negative have landed. `known` is passed on to waiters."""
        if self._known(lane) < self.phase:
            message = (
                f"signals {self.name} in phase {self.phase}, but nothing orders it after phase"
                f" {self.phase - 1}: a wait is missing, or that phase expects too few"
                f" {'bytes' if bytes < 0 else 'arrivals'}"
            )
            raise Fault("bytes" if bytes < 0 else "phase", message, lane)
        self.pending, self.bytes = self.pending - arrivals, self.bytes + bytes
        if self.pending < 0:
            message = f"arrives at {self.name}, which {self.lacks(arrivals, bytes)}"
            raise Fault("phase", f"{message}: it gets more arrivals than that", lane)
        if abs(self.bytes) >= _LIMIT:
            raise Fault("bytes", f"makes {self.name} count more than {_LIMIT - 1} bytes", lane)
        if known is not None:
            np.maximum(self.gathered, known, out=self.gathered)
        if self.pending == 0 and self.bytes < 0:
            message = f"leaves {self.name} with {-self.bytes} more bytes than it expects"
            raise Fault("bytes", message, lane)
        if self.pending == self.bytes == 0:
            self._complete(lane)

    def _complete(self, lane: int) -> None:
        if (self.gathered[0] < self.waiters).any():
            message = (
                f"completes phase {self.phase} of {self.name}, but nothing orders that after a"
                " warp's wait for the phase before, which may then miss it"
            )
            raise Fault("phase", message, lane)
        self.phase, self.pending = self.phase + 1, self.count
        self.gathered[0, self.actor] = self.start + self.phase
        self.completed = self.gathered.copy()

    def lacks(self, arrivals: int = 0, bytes: int = 0) -> str:
        return (
            f"in phase {self.phase} lacks {self.pending + arrivals} of {self.count} arrivals"
            f" and {self.bytes - bytes} bytes"
        )

    def awaited(self, lane: int, parity: int) -> int:
        """The fewest completed phases at which a thread's wait can pass."""
        known = self._known(lane)
        return known + (known % 2 == parity)

    def observe(self, lane: int, parity: int) -> None:
        warp = lane // WARP
        if (awaited := self.awaited(lane, parity)) < self.phase:
            message = (
                f"waits for parity {parity} of {self.name}, which is in phase {self.phase}, but"
                f" the wait could as well have passed in phase {awaited}"
            )
            raise Fault("phase", message, lane)
        self.clocks.acquire(warp, self.completed)
        self.waiters[warp + 1] = self.clocks.known[warp, 0, warp + 1]


class Mbarriers:
    """Those of a cluster, by where they lie in its shared memory."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.all = lanes, dict[int, Mbarrier]()

    def access(self, space: str, lane: int, address: int) -> Access:
        access = self.lanes.access(np.array([address]), 8, np.array([lane]))
        return self.lanes.within(space, access)[1]

    def find(self, space: str, lane: int, address: int) -> Mbarrier:
        access = self.access(space, lane, address)
        self.lanes.timeline.read(access, MBARRIER)
        return self.all[int(access.offsets[0])]


def _address(d: Decoder, operand: str, *spaces: str) -> tuple[str, Read]:
    space, address = d.take("shared", "shared::cta", *spaces), d.address(operand)
    if space is None:
        return "shared", lambda lanes: address(lanes) - WINDOWS["shared"]
    return "cluster" if space == "shared::cluster" else "shared", address


@rule("mbarrier")
def mbarrier(d: Decoder) -> Run | Wait:
    d.need("b64")
    action = d.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    d.take("cta", "cluster")
    if action in ("init", "inval"):
        return _set_up(d, action == "init")
    return _wait(d) if action.endswith("wait") else _arrive(d, action == "arrive")


def _set_up(d: Decoder, makes: bool) -> Run:
    operands = d.operands(1 + makes)
    space, address = _address(d, operands[0])
    read_count = d.reader(operands[1] if makes else "1", _WORD)

    def run(lanes: Lanes) -> None:
        table = lanes.state(Mbarriers)
        for lane, _, (at, count) in lanes.distinct(address, read_count):
            access = table.access(space, lane, at)
            if not 0 < count < _LIMIT:
                raise Fault("phase", f"cannot count {count} arrivals", lane)
            lanes.timeline.write(access, np.ones(1, bool), MBARRIER)
            if makes:
                old = table.all.get(offset := int(access.offsets[0]))
                start = old.start + old.phase + 1 if old else 0
                table.all[offset] = Mbarrier(lanes.clocks, offset, at, count, start)
            else:
                lanes.timeline.settle(access, PLAIN)

    return run


def _arrive(d: Decoder, arrives: bool) -> Run:
    expects = not arrives or bool(d.take("expect_tx"))
    releases = d.take("release", "relaxed") != "relaxed"
    if arrives:
        operands = d.operands(3) if expects else d.operands(2, 3)
    else:
        operands = ["_", *d.operands(2)]  # `expect_tx` alone gives no state.
    space, address = _address(d, operands[1], "shared::cluster")
    if space == "cluster" and operands[0] != "_":
        raise d.invalid("an arrival in a cluster gives no state")
    write = d.writer(operands[0], TYPES["u64"])
    read_amount = d.reader(operands[2] if len(operands) > 2 else "1", _WORD)

    def run(lanes: Lanes) -> None:
        states = np.zeros(lanes.count, np.uint64)
        for lane, threads, (at, amount) in lanes.distinct(address, read_amount):
            barrier = lanes.state(Mbarriers).find(space, lane, at)
            states[threads] = barrier.phase
            known = lanes.clocks.release(lane // WARP) if arrives and releases else None
            total = amount * len(threads)
            arrivals, bytes = (arrives * len(threads), total) if expects else (total, 0)
            barrier.signal(lane, known, arrivals, bytes)
        write(lanes, states)

    return run


def _wait(d: Decoder) -> Wait:
    """A thread is suspended here, and gets `false` only when no other can go on."""
    d.take("acquire")
    target, operand, phase, *_ = d.operands(3, 4)
    space, address = _address(d, operand)
    write = d.writer(target, TYPES["pred"])
    read_phase = d.reader(phase, _WORD if d.take("parity") else TYPES["u64"])

    def waits(lanes: Lanes) -> Iterator[tuple[int, list[int], Mbarrier, int]]:
        for lane, threads, (at, phase) in lanes.distinct(address, read_phase):
            yield lane, threads, lanes.state(Mbarriers).find(space, lane, at), phase & 1

    def passing(lanes: Lanes) -> Array:
        passes = np.zeros(lanes.count, bool)
        for lane, threads, barrier, parity in waits(lanes):
            if barrier.awaited(lane, parity) <= barrier.phase:
                barrier.observe(lane, parity)
                passes[threads] = True
        write(lanes, passes)
        return passes

    def why(lanes: Lanes) -> str:
        _, _, barrier, parity = next(waits(lanes))
        return f"parity {parity} of {barrier.name}, which {barrier.lacks()}"

    return Wait(passing, why, may_give_up=True)


@rule("cp.async.mbarrier")
def arrive_after_copies(d: Decoder) -> Run:
    """The thread's `cp.async` so far are over when the phase is."""
    d.need("arrive")
    d.need("b64")
    counts, (space, address) = bool(d.take("noinc")), _address(d, d.operands(1)[0])

    def run(lanes: Lanes) -> None:
        for lane, threads, (at,) in lanes.distinct(address):
            barrier = lanes.state(Mbarriers).find(space, lane, at)
            limits, known = np.zeros(lanes.count, np.int64), lanes.clocks.release(lane // WARP)
            limits[threads] = lanes.committed[threads] + 1
            finish_copies(lanes, limits, barrier.agent(known, PLAIN))
            barrier.signal(lane, known, counts * len(threads))

    return run
