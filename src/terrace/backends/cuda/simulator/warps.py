"""Rules for control flow, and for what threads do together: shuffles and matrices."""

import numpy as np

from terrace.backends.cuda.simulator.accesses import gather, scatter, space_of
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
from terrace.backends.cuda.simulator.hazards import WARP, Array
from terrace.backends.cuda.simulator.lanes import Lanes
from terrace.backends.cuda.simulator.memory import WORDS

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


@rule("elect")
def elect(d: Decoder) -> Meeting:
    """It chooses the first of the members."""
    d.need("sync")
    targets, members = d.operands(2)
    target, _, flag = targets.partition("|")
    write, write_flag = d.writer(target, _WORD), d.writer(flag, _FLAG)

    def run(lanes: Lanes) -> None:
        first = lanes.running.reshape(-1, WARP).argmax(1).repeat(WARP)
        write(lanes, first.astype(_WORD))
        write_flag(lanes, lanes.all % WARP == first)

    return Meeting(run, members=d.reader(members, _WORD))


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


@rule("ldmatrix", "stmatrix")
def move_matrices(d: Decoder) -> Meeting:
    """Lanes 8i to 8i+7 point at the rows of matrix i. Each four lanes hold one row of each."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        d.need(modifier)
    count, transposes, space = int(d.need("x1", "x2", "x4")[1]), d.take("trans"), space_of(d)
    stores = d.name == "stmatrix"
    registers, rows = d.operands(2)[:: -1 if stores else 1]
    names, address = d.elements(registers, count), d.address(rows)
    reads = [d.reader(name, _WORD) for name in names if stores]
    writes = [d.writer(name, _WORD) for name in names if not stores]

    def turned(words: Array) -> Array:
        matrices = words.view(np.uint16).reshape(-1, count, 8, 8)
        return (matrices.swapaxes(2, 3).copy() if transposes else matrices).reshape(-1, count, 64)

    def run(lanes: Lanes) -> None:
        active = _whole_warps(lanes)
        pointing = active.reshape(-1, WARP)[:, : 8 * count].reshape(-1)
        access = lanes.access(address(lanes), 16, pointing)
        if stores:
            held = np.stack(
                [lanes.pick(read(lanes), active).reshape(-1, WARP) for read in reads], 1
            )
            scatter(lanes, space, access, turned(held).reshape(-1).view(WORDS[16]))
            return
        matrices = turned(gather(lanes, space, access)).view(_WORD)
        for index, write in enumerate(writes):
            write(lanes, lanes.spread(matrices[:, index].flatten(), active))

    return Meeting(run)


def widened(words: Array, element: str) -> Array:
    """The numbers in some registers, as the tensor cores take them."""
    if element == "tf32":
        return (words & np.uint32(0xFFFFE000)).view(_FLOAT)
    return words.view(FLOATS[element]).astype(_FLOAT)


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
        values = widened(np.stack([lanes.pick(read(lanes), active) for read in reads]), element)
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
