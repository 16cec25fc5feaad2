"""Store a warp group's results through the copy engine, so that the group can go on meanwhile.

Requires nothing: it changes only writes that are marked `terrace.tile`. They go through shared
memory, one box at a time, and each group has two boxes there that it fills in turn:

    write(v, C)    =>    for each box of v:
                           one thread waits until the engine has read this buffer; barrier
                           write(box, buffer); fence; barrier
                           one thread starts the store
"""

from terrace.dialects import gpu, nvgpu, nvvm, vector
from terrace.errors import Remark
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.affine import Dim
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import MemRefType
from terrace.target import GPUS
from terrace.transforms.gpu import build, lanes
from terrace.transforms.gpu.boxes import BARRIER_ROOM, Boxes, is_in_boxes
from terrace.transforms.gpu.marks import PANEL, TILE
from terrace.transforms.gpu.warpgroups import GROUP, group_barrier
from terrace.transforms.indices import apply

_ROWS, _BUFFERS = 64, 2


@define_pass("store-through-tma")
def store_through_tma(module: Operation, options: NoOptions, context: Context) -> None:
    """Hand the tiles that warp groups write to the copy engine of sm_90."""
    room = (context.gpu or GPUS["sm_90"]).shared_bytes - BARRIER_ROOM
    for launch in module.find(gpu.Launch):
        writes = [op for op in launch.find(vector.TransferWrite) if TILE in op.attributes]
        if not writes or not (threads := build.threads_of(launch)) or threads % GROUP:
            continue
        fits = build.shared_bytes(launch) + threads // GROUP * _BUFFERS * _ROWS * PANEL <= room
        taken, reasons = list[vector.TransferWrite](), dict[str, Operation]()
        for op in writes:
            type = op.value.type
            if not is_in_boxes(op, type, launch) or type.shape[0] % _ROWS:
                reasons.setdefault(f"its rows of {type.element} do not fill a box", op)
            elif not fits:
                reasons.setdefault("there is no room in shared memory", op)
            elif taken and type.element is not taken[0].value.type.element:
                reasons.setdefault("the buffers for TMA hold another type", op)
            else:
                taken.append(op)
        for reason, op in reasons.items():
            message = f"a result is stored from registers, because {reason}"
            context.remarks.append(Remark("tiling", op.location, message))
        if taken:
            context.remarks.append(Remark("tiling", taken[0].location, "results leave through TMA"))
            _Stores(launch, threads // GROUP, taken[0]).rewrite(taken)


class _Stores:
    def __init__(self, launch: gpu.Launch, groups: int, model: vector.TransferWrite) -> None:
        self._launch, self._thread = launch, build.thread_id(launch)
        self._start = b = build.start_of(launch)
        element = model.value.type.element
        self._group = apply(b, Dim(0) // GROUP, [self._thread])
        self._leads = build.is_zero(b, apply(b, Dim(0) % GROUP, [self._thread]))
        self._maps: dict[tuple[AnyValue, object], Boxes] = {}
        shape = groups, _BUFFERS, _ROWS, self._boxes(model).width
        self._buffers = build.add_shared(launch, MemRefType(shape, element, None, build.WORKGROUP))

    def _boxes(self, op: vector.TransferWrite) -> Boxes:
        if (key := (op.base, op.permutation_map)) not in self._maps:
            self._maps[key] = Boxes(self._start, op, _ROWS)
        return self._maps[key]

    def rewrite(self, writes: list[vector.TransferWrite]) -> None:
        count, block = 0, writes[0].block
        for op in writes:
            count, block = count if block is op.block else 0, op.block
            rows, columns = op.value.type.shape
            for top in range(0, rows, _ROWS):
                for left in range(0, columns, self._boxes(op).width):
                    self._store(op, top, left, count)
                    count += 1
            op.erase()
        self._wait(Builder.before(self._launch.body.entry.terminator), nvvm.BulkWait(0))

    def _wait(self, b: Builder, wait: nvvm.BulkWait) -> None:
        build.branch(b, self._leads).add(wait)

    def _store(self, op: vector.TransferWrite, top: int, left: int, count: int) -> None:
        """`count` boxes came just before this one. Of any earlier ones nothing is known."""
        b, boxes, at = Builder.before(op), self._boxes(op), [self._group, count % _BUFFERS, 0, 0]
        if count not in range(1, _BUFFERS):
            self._wait(b, nvvm.BulkWait(_BUFFERS - 1 if count else 0, read=True))
            group_barrier(b, self._thread)
        part = build.slice_of(b, op.value, (top, left), (_ROWS, boxes.width))
        lanes.write(b, part, self._buffers, at)
        b.add(nvvm.FenceProxy("async.shared", "cta"))
        group_barrier(b, self._thread)
        b = build.branch(b, self._leads)
        source, coordinates = boxes.view(b, self._buffers, at), boxes.coordinates(b, op, top, left)
        b.add(nvgpu.TmaAsyncStore(source, boxes.descriptor, coordinates))
        b.add(nvvm.BulkCommit())
