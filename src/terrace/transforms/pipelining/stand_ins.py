"""Values for what an op would have given on a trip that does not exist. No real trip uses one."""

from terrace.dialects import arith, memref, tensor
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder
from terrace.ir.types import (
    DYNAMIC,
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    RankedTensorType,
    Type,
    VectorType,
)


def has_stand_in(type: Type) -> bool:
    if isinstance(type, MemRefType):
        try:
            return bool(type.strided) and type.space is None
        except UnsupportedError:
            return False
    return isinstance(type, IntegerType | IndexType | FloatType | VectorType | RankedTensorType)


def make_stand_in(b: Builder, type: Type) -> AnyValue:
    if isinstance(type, RankedTensorType):
        sizes = [arith.constant(b, 0) for size in type.shape if size == DYNAMIC]
        return b.add(tensor.Empty(sizes, type)).result
    if not isinstance(type, MemRefType):
        return arith.constant(b, 0, type)
    lists = (type.strided.offset,), type.shape, type.strided.strides
    offsets, sizes, strides = [
        [arith.constant(b, 0) for x in each if x == DYNAMIC] for each in lists
    ]
    nothing = b.add(memref.Alloca((), MemRefType((0,), type.element))).values[0]
    return b.add(memref.ReinterpretCast(nothing, offsets, sizes, strides, *lists, type)).values[0]
