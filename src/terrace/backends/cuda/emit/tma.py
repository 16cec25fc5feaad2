"""Rules for tensor maps, and for the copy engine's loads and stores of boxes.

The host encodes each tensor map, and passes it as a parameter. In the IR a box is a view of some
rows of one panel of a tile. In memory those follow each other, as the engine expects.
"""

from collections.abc import Sequence

from terrace.backends.cuda.abi import MapSpec
from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.barriers import barrier_at, predicate_of
from terrace.backends.cuda.emit.code import Operand, braced
from terrace.backends.cuda.emit.emitter import Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.dialects import memref, nvgpu
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue
from terrace.ir.types import MemRefType
from terrace.transforms.gpu.marks import PANEL


@rule(nvgpu.TmaCreateDescriptor)
def create(e: Emitter, op: nvgpu.TmaCreateDescriptor) -> None:
    cast, box = op.memref.producer, tuple(each.known or 0 for each in e.indices(op.box))
    arguments = e.kernel.body.entry.arguments[: len(e.kernel.function_type.inputs)]
    if not isinstance(cast, memref.Cast) or cast.source not in arguments or min(box, default=0) < 1:
        fix = "cast an argument of the kernel inside it, and give the box constant sizes"
        raise UnsupportedError("the host cannot encode this tensor map", fix=fix)
    if any(each not in op.result.type.text for each in ("swizzle_128b", "oob = zero")):
        fix = "use swizzle = swizzle_128b and oob = zero"
        raise UnsupportedError("this kind of tensor map cannot be compiled", fix=fix)
    name = e.maps.setdefault(MapSpec(cast.source.index, box, PANEL), f"map{len(e.maps)}")
    e.bind(op.result, e.code.early(64, "cvta.param.u64", e.code.early(64, "mov.u64", name)))


@rule(nvgpu.TmaPrefetchDescriptor)
def prefetch(e: Emitter, op: nvgpu.TmaPrefetchDescriptor) -> None:
    at = f"[{e.one(op.descriptor)}]"
    e.code.do("prefetch.tensormap", at, when=predicate_of(e, op.predicate))


def _box(e: Emitter, view: AnyValue) -> str:
    buffer, type = e.buffer(view), view.typed(MemRefType).type
    size, start = values.size_of(type.element), buffer.in_panels(e.code, buffer.data)
    long = [stride for n, stride in zip(type.shape, type.strided.strides, strict=True) if n > 1]
    if (
        not buffer.tile
        or [stride * size for stride in long] != [buffer.tile[1], size]
        or type.shape[-1] * size != PANEL
        or start.split(8 * PANEL)[1].known != 0
    ):
        fix = f"view rows of {PANEL} bytes of a workgroup buffer, from a multiple of 8 rows on"
        raise UnsupportedError(f"the copy engine cannot move {type}", fix=fix)
    return f"[{index.held(e.code, buffer.origin + start, 32)}]"


def _place(e: Emitter, descriptor: AnyValue, coordinates: Sequence[AnyValue]) -> str:
    at: list[Index] = e.indices(coordinates)
    return f"[{e.one(descriptor)}, {braced(index.held(e.code, each, 32) for each in at)}]"


@rule(nvgpu.TmaAsyncLoad)
def load(e: Emitter, op: nvgpu.TmaAsyncLoad) -> None:
    opcode = f"cp.async.bulk.tensor.{len(op.coordinates)}d.shared::cluster.global"
    opcode += ".mbarrier::complete_tx::bytes"
    operands: list[Operand] = [_box(e, op.target), _place(e, op.descriptor, op.coordinates)]
    operands.append(barrier_at(e, op.barriers, op.index))
    if op.multicast_mask:
        opcode += ".multicast::cluster"
        operands.append(index.resized(e.code, e.one(op.multicast_mask), 16))
    e.code.do(opcode, *operands, when=predicate_of(e, op.predicate))


@rule(nvgpu.TmaAsyncStore)
def store(e: Emitter, op: nvgpu.TmaAsyncStore) -> None:
    opcode = f"cp.async.bulk.tensor.{len(op.coordinates)}d.global.shared::cta.bulk_group"
    operands = _place(e, op.descriptor, op.coordinates), _box(e, op.source)
    e.code.do(opcode, *operands, when=predicate_of(e, op.predicate))
