"""Which transfers an asynchronous copy can replace, and how to mask either kind off."""

from terrace.analysis.provenance import element_bytes, origin
from terrace.dialects import arith, memref, nvgpu, vector
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.types import I1, FloatType, IntegerType, MemRefType, VectorType
from terrace.transforms.gpu.marks import ALIGNED
from terrace.transforms.pipelining.stand_ins import is_strided
from terrace.transforms.pipelining.tiles import Load, Store, TileLoop, buffer_of


def lanes_of(load: Load) -> int:
    type = load.values[0].type
    return type.size if isinstance(type, VectorType) else 1


def bytes_of(load: Load) -> int:
    element = buffer_of(load).typed(MemRefType).type.element
    is_whole = isinstance(element, IntegerType | FloatType) and element.width in (8, 16, 32, 64)
    is_fixed = not getattr(load.values[0].type, "scalable", False)
    return lanes_of(load) * (element_bytes(element) or 0) if is_whole and is_fixed else 0


def can_copy(found: TileLoop, load: Load, store: Store) -> bool:
    """Whether the pair moves 4, 8 or 16 aligned bytes, or as many zeros, out of global memory."""
    source = buffer_of(load)
    if not isinstance(source.type, MemRefType) or source.type.space is not None:
        return False
    root = origin(source).root
    if found.launch.defines(root) and not isinstance(root.producer, memref.GetGlobal):
        return False
    if found.loop.defines(source):  # After the last trip, its stand-in would not be global memory.
        return False
    if len(load.values[0].uses) > 1 or bytes_of(load) not in (4, 8, 16):
        return False
    if not (_is_one_run(load, load.values[0]) and _is_one_run(store, load.values[0])):
        return False
    if isinstance(store, vector.TransferWrite) and store.mask:
        return False
    if not isinstance(load, vector.TransferRead) or not load.mask:
        return True
    return is_all_zeros(load.padding) and condition_of(load) is not None


def _is_one_run(access: Load | Store, value: AnyValue) -> bool:
    """Whether `value` lies in one aligned piece of a row."""
    type, shape = buffer_of(access).typed(MemRefType).type, getattr(value.type, "shape", ())
    if not is_strided(type) or type.strided.strides[-1:] != (1,):
        return False
    if len(shape) > 1 or (shape not in ((), (1,)) and ALIGNED not in access.attributes):
        return False
    if isinstance(access, vector.TransferRead | vector.TransferWrite):
        return access.permutation_map.positions == (type.rank - 1,) and all(access.in_bounds)
    return True


def is_all_zeros(scalar: AnyValue) -> bool:
    """Whether it is a constant none of whose bits is set. Minus zero is not."""
    return arith.constant_int(scalar) == 0 or getattr(arith.constant_value(scalar), "bits", 1) == 0


def condition_of(load: Load) -> AnyValue | None:
    """The `i1` that all of a load's mask is."""
    maker = load.mask.producer if isinstance(load, vector.TransferRead) and load.mask else None
    spread = maker.operands[0] if isinstance(maker, vector.Broadcast) else None
    return spread if spread and spread.type is I1 else None


def mask_copy(b: Builder, op: Operation, exists: AnyValue) -> None:
    assert isinstance(op, nvgpu.AsyncCopy)
    wanted = op.source_elements or arith.constant(b, op.dstElements)
    _set_last_operand(op, b.add(arith.Select(exists, wanted, arith.constant(b, 0))).result)


def is_maskable(load: Operation) -> bool:
    if not isinstance(load, vector.TransferRead):
        return False
    type, dims = load.result.type, load.permutation_map.positions
    walks = type.rank == 1 and not type.scalable and bool(dims)
    return walks and (not load.mask or condition_of(load) is not None)


def mask_read(b: Builder, op: Operation, exists: AnyValue) -> None:
    """For a load that `is_maskable`."""
    assert isinstance(op, vector.TransferRead)
    if condition := condition_of(op):
        exists = b.add(arith.AndI(condition, exists)).result
    _set_last_operand(op, b.add(vector.Broadcast(exists, op.result.type.with_element(I1))).result)


def _set_last_operand(op: Operation, value: AnyValue) -> None:
    """It is optional, and so may be missing."""
    op.set_operands([*op.operands[: sum(op.segments[:-1])], value], [*op.segments[:-1], 1])
