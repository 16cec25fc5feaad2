"""Moves of vector elements that cancel or merge, and masks that hide nothing."""

import numpy as np

from terrace.dialects import arith, vector
from terrace.dialects.arith import constant_number, constant_splat
from terrace.dialects.mixed import dynamic_part, mix, static_part
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.attributes import DenseElements, FloatAttr, IntegerAttr, scalar_array
from terrace.ir.rewrite import Outcome
from terrace.ir.types import Type, VectorType, row_major_strides
from terrace.transforms.canonicalize.constants import constant_of, is_computable
from terrace.transforms.canonicalize.rules import CANONICAL
from terrace.transforms.indices import folded


def _is_fixed(*types: Type) -> bool:
    return not any(isinstance(type, VectorType) and type.scalable for type in types)


def _spread(b: Builder, scalar: AnyValue, type: Type) -> AnyValue:
    return scalar if scalar.type is type else b.add(vector.Broadcast(scalar, type)).result


def _splat(b: Builder, number: IntegerAttr | FloatAttr, type: Type) -> AnyValue:
    value = DenseElements(type, scalar_array(number)) if isinstance(type, VectorType) else number
    return b.add(arith.Constant.of(value)).result


def _position(op: vector.Extract | vector.Insert, shape: tuple[int, ...]) -> list[int] | None:
    """Where the op reads or writes, if that is constant and inside the vector."""
    indices = [folded(index) for index in mix(op.static_position, op.dynamic_position)]
    known = [i for i, n in zip(indices, shape, strict=False) if isinstance(i, int) and 0 <= i < n]
    return known if len(known) == len(indices) else None


@CANONICAL.rule(vector.Broadcast, vector.ShapeCast, vector.Transpose, vector.Extract)
def move_equal_elements(op: Operation, b: Builder) -> AnyValue | None:
    """However the elements of a splat are rearranged, it is a splat."""
    source, type = op.operands[0], op.values[0].type
    if is_computable(type) and (number := constant_splat(source)):
        return _splat(b, number, type)
    inner = source.producer
    if isinstance(inner, vector.Broadcast) and not isinstance(inner.source.type, VectorType):
        return _spread(b, inner.source, type)
    return None


@CANONICAL.rule(vector.Broadcast, vector.ShapeCast)
def merge_reshapings(op: vector.Broadcast | vector.ShapeCast, b: Builder) -> AnyValue | None:
    """Two broadcasts are one, as are two shape casts; to the same type they are nothing."""
    if op.source.type is op.result.type:
        return op.source
    if isinstance(inner := op.source.producer, kind := type(op)):
        return b.add(kind(inner.source, op.result.type)).result
    return None


@CANONICAL.rule(vector.Transpose)
def merge_transposes(op: vector.Transpose, b: Builder) -> AnyValue | None:
    if op.permutation == tuple(range(len(op.permutation))):
        return op.vector
    if isinstance(inner := op.vector.producer, vector.Transpose):
        permutation = tuple(inner.permutation[dim] for dim in op.permutation)
        return b.add(vector.Transpose(inner.vector, permutation, op.result.type)).result
    return None


@CANONICAL.rule(vector.Extract, vector.Insert)
def fold_position(op: vector.Extract | vector.Insert, b: Builder) -> Outcome:
    whole = op.source if isinstance(op, vector.Extract) else op.dest
    if not op.dynamic_position or (position := _position(op, whole.type.shape)) is None:
        return None
    op.dynamic_position, op.static_position = dynamic_part(position), static_part(position)
    return True


@CANONICAL.rule(vector.Extract)
def forward_vector_element(op: vector.Extract, b: Builder) -> AnyValue | None:
    """What is extracted is taken from where it was put in."""
    shape, type = op.source.type.shape, op.result.type
    if type is op.source.type:
        return op.source
    if (position := _position(op, shape)) is None or not _is_fixed(op.source.type):
        return None
    source = op.source
    while isinstance(inner := source.producer, vector.Insert):
        if (written := _position(inner, shape)) == position and inner.value.type is type:
            return inner.value
        if written is None or all(i == j for i, j in zip(written, position, strict=False)):
            break
        source = inner.dest
    if source is not op.source:
        return b.add(vector.Extract(source, (), tuple(position), type)).result
    match inner:
        case vector.FromElements() if not isinstance(type, VectorType):
            return inner.elements[int(np.dot(position, row_major_strides(shape)))]
        case vector.Broadcast() if inner.source.type is type:
            return inner.source
        case arith.Constant(value=DenseElements() as elements) if is_computable(type):
            return constant_of(b, elements.array()[(*position, ...)], type)
        case _:
            return None


@CANONICAL.rule(vector.CreateMask)
def fold_uniform_mask(op: vector.CreateMask, b: Builder) -> AnyValue | None:
    """A mask that covers everything, or nothing, is a constant."""
    type, sizes = op.result.type, [folded(size) for size in op.sizes]
    if any(isinstance(size, int) and size <= 0 for size in sizes):
        return arith.constant(b, 0, type)
    pairs = zip(sizes, type.shape or (1,), strict=True)
    if _is_fixed(type) and all(isinstance(size, int) and size >= n for size, n in pairs):
        return arith.constant(b, 1, type)
    return None


@CANONICAL.rule(vector.TransferRead, vector.TransferWrite)
def drop_full_mask(op: vector.TransferRead | vector.TransferWrite, b: Builder) -> Outcome:
    if op.mask is None or not constant_number(op.mask):
        return None
    op.mask = None
    return True
