"""Rules for barriers that some of a block's warps take, for a cluster's, and for fences."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from terrace.backends.cuda.simulator.decoding import TYPES, Decoder, Meeting, Run, Wait, rule
from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import BARRIER, WARP, Array
from terrace.backends.cuda.simulator.lanes import RANK, WINDOWS, Lanes

_WORD = TYPES["u32"]
_CLUSTER = -1, 0
"""Stands in place of a block and its barrier's number."""


@dataclass
class _Round:
    """One use of a barrier. `threads` is 0 if it waits for all that have not ended."""

    threads: int
    known: Array
    warps: set[int] = field(default_factory=set[int])
    is_over: bool = False


class _Barriers:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.open = lanes, dict[tuple[int, int], _Round]()
        self.rounds = defaultdict[tuple[int, int], int](int)
        self.joined: dict[tuple[int, bool], _Round] = {}
        """The round that each warp is in, of its block's barriers or of the cluster's."""
        self.fenced: dict[int, Array] = {}
        """What each warp knew at its last fence, which a relaxed arrival passes on."""

    def _actor(self, key: tuple[int, int]) -> int:
        return self.lanes.clocks.actor(("barrier", key), "a barrier")

    def arrive(self, lane: int, key: tuple[int, int], threads: int, known: Array | None) -> None:
        clocks, warp = self.lanes.clocks, lane // WARP
        round = self.open.setdefault(key, _Round(threads, clocks.nothing()))
        if round.threads != threads:
            raise Fault("deadlock", "disagrees with another warp on how many threads meet", lane)
        if warp in round.warps or clocks.known[warp, 0, self._actor(key)] < self.rounds[key]:
            message = "arrives at a barrier, but nothing orders it after the barrier's last use"
            raise Fault("phase", message, lane)
        round.warps.add(warp)
        if known is not None:
            np.maximum(round.known, known, out=round.known)
        self.joined[warp, key == _CLUSTER] = round
        self._close(key)

    def _close(self, key: tuple[int, int]) -> None:
        round, lanes = self.open[key], self.lanes
        if round.threads:
            round.is_over = len(round.warps) * WARP == round.threads
        else:
            alive = lanes.alive if key == _CLUSTER else lanes.alive & (lanes.block == key[0])
            round.is_over = round.warps.issuperset((lanes.all[alive] // WARP).tolist())
        if round.is_over:
            self.rounds[key] += 1
            round.known[0, self._actor(key)] = self.rounds[key]
            del self.open[key]

    def passing(self, of_cluster: bool) -> Array:
        for key in list(self.open):  # Those that it waits for may have ended.
            self._close(key)
        passes = np.zeros(self.lanes.count, bool)
        for lane, threads, _ in self.lanes.distinct():
            if (round := self.joined.get((lane // WARP, of_cluster))) and round.is_over:
                self.lanes.clocks.acquire(lane // WARP, round.known)
                del self.joined[lane // WARP, of_cluster]
                passes[threads] = True
        return passes


def _wait(of_cluster: bool) -> Wait:
    def passing(lanes: Lanes) -> Array:
        return lanes.state(_Barriers).passing(of_cluster)

    def why(_: Lanes) -> str:
        return "threads that do not come to this barrier"

    return Wait(passing, why)


def _nothing(_: Lanes) -> None:
    pass


@rule("bar", "barrier")
def barrier(d: Decoder) -> Meeting:
    if d.take("warp"):
        d.need("sync")
        return Meeting(_nothing, members=d.reader(d.operands(1)[0], _WORD))
    d.take("cta")
    d.take("aligned")
    waits = d.need("sync", "arrive") == "sync"
    number, count, *_ = [*(d.operands(1, 2) if waits else d.operands(2)), "0"]
    if not d.names.run_apart:

        def next_interval(lanes: Lanes) -> None:
            lanes.stamps = lanes.stamps + BARRIER * lanes.running

        return Meeting(next_interval, d.number(number))
    reads = d.reader(number, _WORD), d.reader(count, _WORD)

    def arrive(lanes: Lanes) -> None:
        for lane, _, (number, threads) in lanes.distinct(*reads):
            if number > 15 or threads % WARP:
                message = f"names barrier {number} for {threads} threads: a block has 16, for warps"
                raise Fault("bounds", message, lane)
            key, known = (int(lanes.block[lane]), number), lanes.clocks.release(lane // WARP)
            lanes.state(_Barriers).arrive(lane, key, threads, known)

    return Meeting(arrive, then=_wait(of_cluster=False) if waits else None)


@rule("barrier.cluster")
def cluster_barrier(d: Decoder) -> Meeting:
    d.take("aligned")
    if d.take("wait"):
        d.take("acquire")
        return Meeting(_nothing, then=_wait(of_cluster=True))
    d.need("arrive")
    is_relaxed = d.take("release", "relaxed") == "relaxed"

    def arrive(lanes: Lanes) -> None:
        barriers = lanes.state(_Barriers)
        for lane, _, _ in lanes.distinct():
            warp = lane // WARP
            known = barriers.fenced.get(warp) if is_relaxed else lanes.clocks.release(warp)
            barriers.arrive(lane, _CLUSTER, 0, known)

    return Meeting(arrive)


@rule("fence.proxy")
def proxy_fence(d: Decoder) -> Run:
    d.need("async")
    d.take("global", "shared::cta", "shared::cluster")

    def run(lanes: Lanes) -> None:
        for lane, _, _ in lanes.distinct():
            lanes.clocks.fence(lane // WARP)

    return run


@rule("fence.mbarrier_init", "fence.acq_rel.cluster")
def fence(d: Decoder) -> Run:
    if d.name == "fence.mbarrier_init":
        d.need("release")
        d.need("cluster")

    def run(lanes: Lanes) -> None:
        for lane, _, _ in lanes.distinct():
            lanes.state(_Barriers).fenced[lane // WARP] = lanes.clocks.release(lane // WARP)

    return run


@rule("mapa")
def map_address(d: Decoder) -> Run:
    """The same address in another block of the cluster."""
    is_generic, dtype = not d.take("shared::cluster"), TYPES[d.need("u32", "u64")]
    target, source, rank = d.operands(3)
    write, read, read_rank = d.writer(target, dtype), d.reader(source, dtype), d.reader(rank, _WORD)
    window = WINDOWS["shared"] * is_generic

    def run(lanes: Lanes) -> None:
        ranks = read_rank(lanes)
        if (wrong := (ranks >= len(lanes.blocks)) & lanes.running).any():
            message = f"names a block outside its cluster of {len(lanes.blocks)}"
            raise Fault("bounds", message, int(wrong.argmax()))
        write(lanes, read(lanes) % RANK + (ranks.astype(dtype) + 1) * RANK + window)

    return run
