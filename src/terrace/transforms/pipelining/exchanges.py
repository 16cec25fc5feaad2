"""Recognise where a block passes whole tiles through its shared memory.

    copy tiles; gpu.barrier; use them; gpu.barrier

Nothing else touches those tiles, and only loops enclose the exchange. So all threads go through
the same sequence of them, and each may have a buffer of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

from terrace.dialects import arith, gpu, scf, vector
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.types import MemRefType
from terrace.transforms.gpu import build
from terrace.transforms.gpu.boxes import is_in_boxes
from terrace.transforms.gpu.marks import TILE, WGMMA
from terrace.transforms.gpu.warpgroups import GROUP
from terrace.transforms.pipelining.loads import Obstacle
from terrace.transforms.pipelining.transfers import is_all_zeros


class Copy(NamedTuple):
    read: vector.TransferRead
    write: vector.TransferWrite

    @property
    def tile(self) -> AnyValue:
        return self.write.base


@dataclass(frozen=True)
class Exchange:
    launch: gpu.Launch
    threads: int
    loops: list[scf.For]
    """Those round it, outermost first."""
    copies: list[Copy]
    opening: gpu.Barrier
    closing: gpu.Barrier
    readers: list[Operation]

    @property
    def contractions(self) -> list[Operation]:
        """Those that take an operand from the tiles."""
        users = (user for read in self.readers for user in read.values[0].users)
        return [user for user in dict.fromkeys(users) if WGMMA in user.attributes]


def exchanges(launch: gpu.Launch) -> list[Exchange] | Obstacle:
    """One for each run of reads that are marked as tiles', and that no barrier parts.

    It is all or none, since a tile that is left may rely on the barriers of the others.
    """
    runs: dict[Operation, list[vector.TransferRead]] = {}
    for op in launch.find(vector.TransferRead):
        if TILE in op.attributes:
            runs.setdefault(_next_barrier(op) or op, []).append(op)
    found: list[Exchange] = []
    for opening, reads in runs.items():
        if isinstance(each := _recognise(launch, reads, opening), Obstacle):
            return each
        if each.closing in runs:
            return Obstacle(each.closing, "ends the use of some tiles, and starts that of others")
        found.append(each)
    return found


def _next_barrier(op: Operation) -> gpu.Barrier | None:
    following = op.next
    while following and not isinstance(following, gpu.Barrier):
        following = following.next
    return following


def _copy(launch: gpu.Launch, read: vector.TransferRead) -> Copy | None:
    """If `read` only fills all of a workgroup buffer, and pads with zeros."""
    match read.result.users:
        case [vector.TransferWrite() as write] if write.block is read.block:
            type = write.base.typed(MemRefType).type
            fills = type.shape == read.result.type.shape and not type.layout and not write.mask
            fills &= write.permutation_map.positions == (0, 1)
            fills &= all(arith.constant_int(index) == 0 for index in write.indices)
            zeros, own = is_all_zeros(read.padding), write.base in launch.workgroup_buffers
            plain = fills and zeros and own and is_in_boxes(read, read.result.type, launch)
            return Copy(read, write) if plain else None
        case _:
            return None


def _recognise(
    launch: gpu.Launch, reads: list[vector.TransferRead], opening: Operation
) -> Exchange | Obstacle:
    block, around = opening.block, [*opening.ancestors()]
    around = around[: around.index(launch)][::-1]
    loops, threads = [op for op in around if isinstance(op, scf.For)], build.threads_of(launch)
    if not isinstance(opening, gpu.Barrier) or not (closing := _next_barrier(opening)):
        return Obstacle(reads[0], "is not followed by two barriers")
    if len(loops) < len(around) or len(launch.body.blocks) > 1:
        return Obstacle(reads[0], "stands in a branch")
    if not threads or threads % GROUP:
        return Obstacle(reads[0], "is in a block that is not made of whole warp groups")
    if fault := next((op for op in launch.walk() if Effects.FAULT in op.own_effects()), None):
        return Obstacle(fault, "may end a thread that others would wait for")
    copies, readers = list[Copy](), list[Operation]()
    for read in reads:
        if not (copy := _copy(launch, read)) or not copy.write.is_before(opening):
            return Obstacle(read, "does not just fill a workgroup buffer with boxes")
        copies.append(copy)
        for user in (op for op in copy.tile.users if op is not copy.write):
            place = user.ancestor_in(block) if block else None
            between = place and opening.is_before(place) and place.is_before(closing)
            if not between or not isinstance(user, vector.TransferRead):
                return Obstacle(user, "uses a tile, other than by reading it between the barriers")
            readers.append(user)
    return Exchange(launch, threads, loops, copies, opening, closing, readers)
