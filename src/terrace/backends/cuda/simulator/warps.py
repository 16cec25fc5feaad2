"""Rules for control flow, and for what threads do together: barriers, shuffles and matrices."""

import numpy as np

from terrace.backends.cuda.simulator.accesses import gather, space_of
from terrace.backends.cuda.simulator.decoding import (
    FLOATS,
    TYPES,
    Decoder,
    Jump,
    Meeting,
    Run,
    rule,
)
from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import BARRIER, Array
from terrace.backends.cuda.simulator.lanes import WARP, Lanes

_WORD, _FLAG, _FLOAT = TYPES["u32"], TYPES["pred"], TYPES["f32"]


@rule("bra")
def branch(d: Decoder) -> Jump:
    d.take("uni")
    return Jump(d.label(d.operands(1)[0]))


@rule("ret", "exit")
def end(d: Decoder) -> Jump:
    d.take("uni")
    return Jump(None)


@rule("trap")
def trap(d: Decoder) -> Run:
    def run(lanes: Lanes) -> None:
        raise Fault("trap", "stops the kernel", int(lanes.active[0]))

    return run


def _nothing(_: Lanes) -> None:
    pass


@rule("bar", "barrier")
def barrier(d: Decoder) -> Meeting:
    d.need("sync")
    if d.take("warp"):
        return Meeting(_nothing, members=d.reader(d.operands(1)[0], _WORD))
    d.take("cta")
    d.take("aligned")

    def run(lanes: Lanes) -> None:
        lanes.stamps = lanes.stamps + BARRIER * lanes.running

    return Meeting(run, d.number(d.operands(1)[0]))


@rule("shfl")
def shuffle(d: Decoder) -> Meeting:
    d.need("sync")
    d.need("b32")
    mode = d.need("up", "down", "bfly", "idx")
    targets, *sources = d.operands(5)
    target, _, flag = targets.partition("|")
    write, write_flag = d.writer(target, _WORD), d.writer(flag or "_", _FLAG)
    value, offset, control, members = (d.reader(each, _WORD) for each in sources)

    def run(lanes: Lanes) -> None:
        lane, b, c = lanes.all % WARP, offset(lanes) & 31, control(lanes).astype(np.int64)
        segment = c >> 8 & 31
        first = lane & segment
        limit = first | c & 31 & ~segment
        if mode == "idx":
            other = first | b & ~segment
        else:
            other = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
        valid = other >= limit if mode == "up" else other <= limit
        source = np.where(valid, lanes.all - lane + other, lanes.all)
        # What comes from a thread that takes no part is undefined.
        given = np.where(lanes.running, value(lanes), ~np.uint32(0))
        write(lanes, given[source])
        write_flag(lanes, valid)

    return Meeting(run, members=members)


def _whole_warps(lanes: Lanes) -> Array:
    """The active lanes, for an instruction that every thread of a warp must run."""
    warps = lanes.running.reshape(-1, WARP)
    if (broken := warps.any(1) & ~warps.all(1)).any():
        first = int(broken.argmax())
        lane = first * WARP + int(warps[first].argmax())
        raise Fault("deadlock", "needs a whole warp, and some of its threads have ended", lane)
    return lanes.active


@rule("ldmatrix")
def load_matrices(d: Decoder) -> Meeting:
    """Lanes 8i to 8i+7 point at the rows of matrix i. Each four lanes receive one row of each."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        d.need(modifier)
    count, transposes, space = int(d.need("x1", "x2", "x4")[1]), d.take("trans"), space_of(d)
    targets, source = d.operands(2)
    writes, address = [d.writer(n, _WORD) for n in d.elements(targets, count)], d.address(source)

    def run(lanes: Lanes) -> None:
        active = _whole_warps(lanes)
        pointing = active.reshape(-1, WARP)[:, : 8 * count].reshape(-1)
        rows = gather(lanes, space, lanes.access(address(lanes), 16, pointing))
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        for index, write in enumerate(writes):
            matrix = matrices[:, index].swapaxes(1, 2) if transposes else matrices[:, index]
            write(lanes, lanes.spread(matrix.copy().reshape(-1).view(_WORD), active))

    return Meeting(run)


_DEPTHS = {"f16": {"m16n8k8": 1, "m16n8k16": 2}, "tf32": {"m16n8k4": 1, "m16n8k8": 2}}
_DEPTHS["bf16"] = _DEPTHS["f16"]
"""How many registers a fragment has along k."""


@rule("mma")
def multiply_matrices(d: Decoder) -> Meeting:
    """Across a warp, a register is 8 rows of A or 8 columns of B, each held by four lanes.

    A's registers go down its rows first, and then along k. Each pair of accumulators is 8 rows.
    """
    for modifier in ("sync", "aligned", "row", "col", "f32", "f32"):
        d.need(modifier)
    element = d.need(d.need(*_DEPTHS))
    depth = _DEPTHS[element][d.need(*_DEPTHS[element])]
    targets, a, b, c = d.operands(4)
    writes = [d.writer(name, _FLOAT) for name in d.elements(targets, 4)]
    reads = [d.reader(name, _WORD) for name in d.elements(a, 2 * depth) + d.elements(b, depth)]
    accumulators = [d.reader(name, _FLOAT) for name in d.elements(c, 4)]

    def run(lanes: Lanes) -> None:
        active = _whole_warps(lanes)
        words = np.stack([lanes.pick(read(lanes), active) for read in reads])
        if element == "tf32":
            values = (words & np.uint32(0xFFFFE000)).view(_FLOAT)
        else:
            values = words.view(FLOATS[element]).astype(_FLOAT)
        warps = active.size // WARP
        left = values[: 2 * depth].reshape(depth, 2, warps, 8, -1)
        right = values[2 * depth :].reshape(depth, 1, warps, 8, -1)
        product = (left @ right.swapaxes(3, 4)).sum(0).reshape(2, -1, 2)
        sums = [
            lanes.spread(product[index // 2, :, index % 2], active) + read(lanes)
            for index, read in enumerate(accumulators)
        ]
        for write, value in zip(writes, sums, strict=True):
            write(lanes, value)

    return Meeting(run)
