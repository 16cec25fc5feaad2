"""Rules for barriers among some of a block's threads, or all of a cluster's."""

from typing import Any

import numpy as np

from terrace.dialects import nvgpu, nvvm
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.threads import WARP, Condition, Thread, thread_of
from terrace.interpreter.values import Trap, observed
from terrace.ir import Operation

_BARRIERS = 16
"""How many a block has."""


@rule(nvvm.FenceProxy, nvvm.FenceBarrierInit, nvvm.SetMaxRegister)
@rule(nvgpu.TmaPrefetchDescriptor, nvgpu.TmaFenceDescriptor)
def nothing(op: Operation) -> Run:
    """Here all see a store at once, nothing is cached, and registers never run out."""
    return giving(None)


@rule("nvvm.elect.sync")
def elect(op: Operation) -> Run:
    def run(frame: Frame) -> Any:
        return np.bool_(thread_of(frame).number % WARP == 0)

    return run


@rule(nvvm.Barrier)
def barrier(op: nvvm.Barrier) -> Run:
    def run(frame: Frame, number: Any = 0, count: Any = 0) -> None:
        me, number, count = thread_of(frame), int(observed(number)), int(observed(count))
        if not 0 <= number < _BARRIERS or count % WARP:
            fix = f"name one of a block's {_BARRIERS} barriers, and count whole warps"
            raise Trap(f"names barrier {number} for {count} threads", fix)
        me.meet(number, lambda: count or me.block.alive)

    return run


@rule(nvvm.WgmmaWait)
def wait_for_products(op: nvvm.WgmmaWait) -> Run:
    """Each thread has computed its products on the spot, so it only waits for its warp."""

    def run(frame: Frame) -> None:
        me = thread_of(frame)
        me.meet(me.warp[0], lambda: len(me.warp))

    return run


def _arrivals(_: Thread) -> list[Condition]:
    return []


@rule(nvvm.ClusterBarrier)
def cluster_barrier(op: nvvm.ClusterBarrier) -> Run:
    arrives = op.name.endswith("arrive")

    def run(frame: Frame) -> None:
        me = thread_of(frame)
        arrivals, blocks = me.state(_arrivals), me.block.cluster
        if arrives == bool(arrivals):
            raise Trap("is out of turn", "let each thread arrive once, and then wait once")
        if arrives:
            meeting = blocks[0].meetings["cluster"]
            arrivals.append(meeting.arrive(lambda: sum(block.alive for block in blocks)))
        else:
            me.wait(arrivals.pop())

    return run
