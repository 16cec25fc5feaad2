"""Which transfers an asynchronous copy can replace, and how to mask either kind off."""

from terrace.analysis.provenance import element_bytes, origin
from terrace.dialects import arith, gpu, memref, nvgpu, vector
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.affine import Dim
from terrace.ir.types import I1, FloatType, IntegerType, MemRefType, VectorType
from terrace.transforms.gpu.marks import ALIGNED
from terrace.transforms.pipelining.tiles import Load, Store, buffer_of


def lanes_of(load: Load) -> int:
    type = load.values[0].type
    return type.size if isinstance(type, VectorType) else 1


def bytes_of(load: Load) -> int:
    element = buffer_of(load).typed(MemRefType).type.element
    is_whole = isinstance(element, IntegerType | FloatType) and element.width in (8, 16, 32, 64)
    return lanes_of(load) * (element_bytes(element) or 0) if is_whole else 0


def can_copy(launch: gpu.Launch, load: Load, store: Store) -> bool:
    """Whether the pair moves 4, 8 or 16 aligned bytes, or as many zeros, out of global memory."""
    source = buffer_of(load)
    if not isinstance(source.type, MemRefType) or source.type.space is not None:
        return False
    root = origin(source).root
    if launch.defines(root) and not isinstance(root.producer, memref.GetGlobal):
        return False
    if len(load.values[0].uses) > 1 or bytes_of(load) not in (4, 8, 16):
        return False
    for op in load, store:
        if buffer_of(op).typed(MemRefType).type.strided.strides[-1:] != (1,):
            return False
        if lanes_of(load) > 1 and ALIGNED not in op.attributes:
            return False
        if isinstance(op, vector.TransferRead | vector.TransferWrite):
            last = (Dim(len(op.indices) - 1),)
            if op.permutation_map.results != last or not all(op.in_bounds):
                return False
    if isinstance(store, vector.TransferWrite) and store.mask:
        return False
    if not isinstance(load, vector.TransferRead) or not load.mask:
        return True
    padding = arith.constant_value(load.padding)
    is_zero = arith.constant_int(load.padding) == 0 or getattr(padding, "bits", None) == 0
    return is_zero and condition_of(load) is not None


def condition_of(load: Load) -> AnyValue | None:
    """The `i1` that all of a load's mask is."""
    maker = load.mask.producer if isinstance(load, vector.TransferRead) and load.mask else None
    spread = maker.operands[0] if isinstance(maker, vector.Broadcast) else None
    return spread if spread and spread.type is I1 else None


def mask_copy(b: Builder, op: Operation, exists: AnyValue) -> None:
    assert isinstance(op, nvgpu.AsyncCopy)
    wanted = op.source_elements or arith.constant(b, op.dstElements)
    count = b.add(arith.Select(exists, wanted, arith.constant(b, 0))).result
    op.set_operands([*op.operands[: sum(op.segments[:-1])], count], [*op.segments[:-1], 1])


def is_maskable(load: Operation) -> bool:
    if not isinstance(load, vector.TransferRead) or load.result.type.rank != 1:
        return False
    walks = isinstance(load.permutation_map.results[0], Dim)
    return walks and (not load.mask or condition_of(load) is not None)


def mask_read(b: Builder, op: Operation, exists: AnyValue) -> None:
    assert isinstance(op, vector.TransferRead)
    type = VectorType(op.result.type.shape, I1)
    if condition := condition_of(op):
        mask = b.add(vector.Broadcast(b.add(arith.AndI(condition, exists)).result, type)).result
    else:
        mask = b.add(vector.Broadcast(exists, type)).result
        mask = b.add(arith.AndI(op.mask, mask)).result if op.mask else mask
    op.set_operands([*op.operands[: sum(op.segments[:-1])], mask], [*op.segments[:-1], 1])
