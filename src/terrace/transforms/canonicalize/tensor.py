"""Sizes, casts, elements and slices of tensors.

A slice that is extracted, updated and inserted again is what bufferization does in place. No rule
here changes one half of such a pair without the other.
"""

from collections.abc import Sequence

from terrace.analysis.parts import before_cast
from terrace.analysis.shapes import measured, trace
from terrace.dialects import arith, memref, tensor
from terrace.dialects.arith import constant_splat
from terrace.dialects.mixed import Index, Slice, Sliced, dynamic_part, mix, static_part
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.attributes import DenseElements
from terrace.ir.rewrite import Outcome
from terrace.ir.types import (
    RankedTensorType,
    ShapedType,
    Type,
    may_equal,
    row_major_strides,
)
from terrace.transforms.canonicalize import slices
from terrace.transforms.canonicalize.constants import constant_of, is_computable
from terrace.transforms.canonicalize.rules import CANONICAL
from terrace.transforms.indices import folded, materialize


def cast(b: Builder, value: AnyValue, type: Type) -> AnyValue:
    return value if value.type is type else b.add(tensor.Cast(value, type)).result


def _uncast(value: AnyValue) -> AnyValue | None:
    """The source of a cast that only forgets sizes. Such a cast checks nothing."""
    return None if (source := before_cast(value)) is value else source


def _kept(op: Sliced, part: AnyValue) -> list[int]:
    kept = op.slice.kept_dims(part.typed(RankedTensorType).type.shape)
    assert kept is not None
    return kept


def _shape_of(part: Slice, kept: Sequence[int]) -> tuple[int, ...]:
    return static_part(part.sizes[dim] for dim in kept)


def _is_only_sliced(value: AnyValue) -> bool:
    return all(isinstance(use.op, tensor.ExtractSlice | tensor.Dim) for use in value.uses)


def _known_sizes(sizes: Sequence[Index]) -> list[Index] | None:
    """The sizes with constant values as numbers, if there are any, and none is negative."""
    known = [folded(size) for size in sizes]
    valid = not any(isinstance(size, int) and size < 0 for size in known)
    return known if valid and known != list(sizes) else None


@CANONICAL.rule(tensor.Dim, memref.Dim)
def resolve_size(op: tensor.Dim | memref.Dim, b: Builder) -> AnyValue | None:
    """A size is taken from where it was first known, so that it keeps no result alive."""
    if (extent := measured(op)) is None or (size := trace(extent)) == extent:
        return None
    return arith.as_value(b, materialize(b, size))


@CANONICAL.rule(tensor.Rank, memref.Rank)
def resolve_rank(op: Operation, b: Builder) -> AnyValue | None:
    [value] = op.operands
    is_unranked = not isinstance(value.type, ShapedType)
    if is_unranked and isinstance(value.owner, tensor.Cast | memref.Cast):
        value = value.owner.source
    return arith.constant(b, value.type.rank) if isinstance(value.type, ShapedType) else None


@CANONICAL.rule(tensor.Cast)
def drop_tensor_cast(op: tensor.Cast, b: Builder) -> AnyValue | None:
    """A cast to the same type is nothing, and a cast need not first forget sizes."""
    if op.source.type is op.result.type:
        return op.source
    source, wanted = _uncast(op.source), op.result.type
    if source is None or not isinstance(wanted, RankedTensorType):
        return None
    agree = may_equal(source.typed(RankedTensorType).type.shape, wanted.shape)
    return cast(b, source, wanted) if agree else None


@CANONICAL.rule(tensor.Empty)
def fold_empty_sizes(op: tensor.Empty, b: Builder) -> AnyValue | None:
    if (sizes := _known_sizes(op.sizes)) is None:
        return None
    new = tensor.Empty(dynamic_part(sizes), op.result.type.with_shape(static_part(sizes)))
    return cast(b, b.add(new).result, op.result.type)


@CANONICAL.rule(tensor.Extract)
def forward_element(op: tensor.Extract, b: Builder) -> AnyValue | None:
    """An element of a tensor that was made from scalars is one of them."""
    if source := _uncast(op.tensor):
        return b.add(tensor.Extract(source, op.indices)).result
    shape, indices = op.tensor.type.shape, [folded(index) for index in op.indices]
    known = [i for i, n in zip(indices, shape, strict=True) if isinstance(i, int) and 0 <= i < n]
    match maker := op.tensor.producer:
        case tensor.Insert() if slices.same_indices(maker.indices, indices):
            return maker.scalar
        case tensor.Splat():
            return maker.input
        case arith.Constant() if splat := constant_splat(op.tensor):
            return b.add(arith.Constant.of(splat)).result
        case arith.Constant(value=DenseElements() as elements) if len(known) == len(shape):
            if not is_computable(op.result.type) or op.result.type is not elements.type.element:
                return None
            return constant_of(b, elements.array()[(*known, ...)], op.result.type)
        case tensor.FromElements() if len(known) == len(shape):
            strides = row_major_strides(shape)
            return maker.elements[sum(i * n for i, n in zip(known, strides, strict=True))]
        case _:
            return None


@CANONICAL.rule(tensor.ExtractSlice)
def fold_extracted_slice(op: tensor.ExtractSlice, b: Builder) -> AnyValue | None:
    """Constant offsets, sizes and strides are written into the op; a cast is looked through."""
    source = (_uncast(op.source) or op.source).typed(RankedTensorType)
    part = slices.with_constants(op.slice, source.type.shape)
    if part is None and (source is op.source or not slices.may_fit(op.slice, source.type.shape)):
        return None
    part = part or op.slice
    new = tensor.ExtractSlice.of(source, part, _shape_of(part, _kept(op, op.result)))
    return cast(b, b.add(new).result, op.result.type)


@CANONICAL.rule(tensor.Inserting)
def fold_inserted_slice(op: tensor.Inserting, b: Builder) -> Outcome:
    """Constant offsets, sizes and strides are written into the op."""
    if (part := slices.with_constants(op.slice, op.dest.type.shape)) is None:
        return None
    type = op.source.type.with_shape(_shape_of(part, _kept(op, op.source)))
    if isinstance(op, tensor.ParallelInsertSlice):
        assert op.parent
        b = Builder.before(op.parent)
    source = _uncast(op.source)
    op.source = source if source and source.type is type else cast(b, op.source, type)
    op.offsets, op.sizes, op.strides = map(dynamic_part, part)
    op.static_offsets, op.static_sizes, op.static_strides = map(static_part, part)
    return True


@CANONICAL.rule(tensor.ExtractSlice)
def forward_slice(op: tensor.ExtractSlice, b: Builder) -> AnyValue | None:
    """The whole of t is t, and extract_slice(insert_slice(x, t, s), s) is x."""
    if op.source.type is op.result.type and slices.is_whole(op.slice, op.source):
        return op.source
    inner = op.source.producer
    if isinstance(inner, tensor.InsertSlice) and inner.source.type is op.result.type:
        return inner.source if slices.same_slice(inner.slice, op.slice) else None
    return None


@CANONICAL.rule(tensor.ExtractSlice)
def merge_slices(op: tensor.ExtractSlice, b: Builder) -> AnyValue | None:
    """A slice of a slice is one slice, unless something is written back into the outer one."""
    outer = op.source.producer
    if not isinstance(outer, tensor.ExtractSlice) or not _is_only_sliced(op.source):
        return None
    part = slices.nested(b, outer.slice, _kept(outer, op.source), op.slice)
    if not slices.may_fit(part, outer.source.type.shape):
        return None
    return b.add(tensor.ExtractSlice.of(outer.source, part, op.result.type.shape)).result


@CANONICAL.rule(tensor.ExtractSlice)
def shrink_empty(op: tensor.ExtractSlice, b: Builder) -> AnyValue | None:
    """A slice of an empty tensor is a smaller one, unless that would lose a fixed size."""
    empty = op.source.producer
    if not isinstance(empty, tensor.Empty) or empty.block is not op.block:
        return None
    if (empty.result.type.is_static and op.sizes) or not _is_only_sliced(op.source):
        return None
    return b.add(tensor.Empty(op.sizes, op.result.type)).result


@CANONICAL.rule(tensor.InsertSlice)
def drop_insertion(op: tensor.InsertSlice, b: Builder) -> Outcome:
    """Inserting over all of t, or what t already holds, or over an earlier insertion."""
    if op.source.type is op.result.type and slices.is_whole(op.slice, op.dest):
        return op.source
    taken, earlier = op.source.producer, op.dest.producer
    if isinstance(taken, tensor.ExtractSlice) and slices.same_slice(op.slice, taken.slice):
        return op.dest if taken.source is op.dest else None
    if not isinstance(earlier, tensor.InsertSlice) or earlier.block is not op.block:
        return None
    if len(op.dest.uses) > 1 or not slices.same_slice(earlier.slice, op.slice):
        return None
    op.dest = earlier.dest
    return True


@CANONICAL.rule(tensor.Pad)
def drop_empty_padding(op: tensor.Pad, b: Builder) -> AnyValue | None:
    amounts = *mix(op.static_low, op.low), *mix(op.static_high, op.high)
    if op.nofold or any(folded(amount) != 0 for amount in amounts):
        return None
    return cast(b, op.source, op.result.type)


@CANONICAL.rule(tensor.Concat)
def drop_single_concatenation(op: tensor.Concat, b: Builder) -> AnyValue | None:
    return cast(b, op.inputs[0], op.result.type) if len(op.inputs) == 1 else None


@CANONICAL.rule(tensor.CollapseShape, tensor.ExpandShape, memref.CollapseShape, memref.ExpandShape)
def drop_same_shape(op: Operation, b: Builder) -> AnyValue | None:
    """A reshape to the same type regroups nothing."""
    return op.operands[0] if op.operands[0].type is op.values[0].type else None
