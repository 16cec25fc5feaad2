"""Models of the ops that make, view and update tensors."""

from collections.abc import Iterator, Sequence
from itertools import product

from terrace.dialects import arith, linalg, memref, scf, tensor
from terrace.dialects.layouts import expanded
from terrace.dialects.mixed import Index, Slice, dynamic_part, mix, static_part
from terrace.errors import InputError
from terrace.ir import AnyValue, Block, Builder, Use
from terrace.ir.types import DYNAMIC, BufferType, MemRefType, RankedTensorType
from terrace.transforms import indices
from terrace.transforms.bufferize import views
from terrace.transforms.bufferize.builder import BufferBuilder, elementwise, fill
from terrace.transforms.bufferize.layouts import Layouts
from terrace.transforms.bufferize.model import MODELS, NONE, READ, WRITE, Access, Model, Origin
from terrace.transforms.decompose.tensors import crop_before_padding

UNDEFINED = "terrace.undefined"
"""Marks a `tensor.extract_slice` that took the place of a `tensor.empty`."""


def _point(at: Sequence[AnyValue]) -> Slice:
    return Slice.dense(at, (1,) * len(at))


def _ranked(buffer: BufferType) -> MemRefType:
    assert isinstance(buffer, MemRefType)
    return buffer


def _empty(b: Builder, type: RankedTensorType, sizes: Sequence[Index]) -> AnyValue:
    dynamic = dynamic_part(indices.typed_sizes(b, sizes, type.shape))
    return b.add(tensor.Empty(dynamic, type)).result


@MODELS.register(tensor.Empty)
class EmptyModel(Model[tensor.Empty]):
    def origin(self, op: tensor.Empty, result: AnyValue) -> Origin:
        return Origin(undefined=True, sizes=op.sizes)

    def rewrite(self, op: tensor.Empty, b: BufferBuilder) -> None:
        b.bind(op.result, b.allocate(b.type(op.result), op.sizes))


@MODELS.register(tensor.Dim)
class DimModel(Model[tensor.Dim]):
    def accesses(self, op: tensor.Dim) -> Sequence[Access]:
        return ()

    def rewrite(self, op: tensor.Dim, b: BufferBuilder) -> None:
        buffer, axis = b.buffer(op.slots[0]), arith.constant_int(op.index)
        if (
            isinstance(buffer.type, MemRefType)
            and axis is not None
            and 0 <= axis < buffer.type.rank
        ):
            b.bind(op.result, arith.as_value(b, b.size(buffer, axis)))
        else:
            b.bind(op.result, b.add(memref.Dim(buffer, op.index)).result)


@MODELS.register(tensor.Rank)
class RankModel(Model[tensor.Rank]):
    def accesses(self, op: tensor.Rank) -> Sequence[Access]:
        return ()

    def rewrite(self, op: tensor.Rank, b: BufferBuilder) -> None:
        b.bind(op.result, b.add(memref.Rank(b.buffer(op.slots[0]))).result)


@MODELS.register(tensor.Cast)
class CastModel(Model[tensor.Cast]):
    def accesses(self, op: tensor.Cast) -> Iterator[Access]:
        yield Access(op.slots[0], NONE, same_buffer=op.result)

    def rewrite(self, op: tensor.Cast, b: BufferBuilder) -> None:
        b.bind(op.result, b.buffer(op.slots[0]))


@MODELS.register(tensor.Extract)
class ExtractModel(Model[tensor.Extract]):
    def accesses(self, op: tensor.Extract) -> Iterator[Access]:
        yield Access(op.slots[0], READ, part=_point(op.indices))

    def rewrite(self, op: tensor.Extract, b: BufferBuilder) -> None:
        b.bind(op.result, b.add(memref.Load(b.buffer(op.slots[0]), op.indices)).result)


@MODELS.register(tensor.Insert)
class InsertModel(Model[tensor.Insert]):
    def accesses(self, op: tensor.Insert) -> Iterator[Access]:
        yield Access(op.use(tensor.Insert.dest), WRITE, op.result, _point(op.indices))

    def rewrite(self, op: tensor.Insert, b: BufferBuilder) -> None:
        buffer = b.buffer(op.use(tensor.Insert.dest))
        b.add(memref.Store(op.scalar, buffer, op.indices))
        b.bind(op.result, buffer)


@MODELS.register(tensor.ExtractSlice)
class ExtractSliceModel(Model[tensor.ExtractSlice]):
    def accesses(self, op: tensor.ExtractSlice) -> Iterator[Access]:
        yield Access(op.slots[0], NONE, part=op.slice, view=op.result)

    def origin(self, op: tensor.ExtractSlice, result: AnyValue) -> Origin:
        kept = op.slice.kept_dims(op.result.type.shape) or ()
        return Origin(undefined=UNDEFINED in op.attributes, sizes=[op.slice.sizes[d] for d in kept])

    def result_type(
        self, op: tensor.ExtractSlice, result: AnyValue, layouts: Layouts
    ) -> BufferType:
        source = _ranked(layouts.of(op.slots[0]))
        if layouts.is_settled(op.slots[0]):
            return views.recast(source, result.type)
        return views.subview(source, op.slice, op.result.type.shape)

    def rewrite(self, op: tensor.ExtractSlice, b: BufferBuilder) -> None:
        buffer = b.buffer(op.slots[0])
        whole = op.slots[0] in b.plan.settled
        b.bind(op.result, buffer if whole else b.subview(buffer, op.slice, op.result.type.shape))


def _move(op: tensor.Inserting, b: BufferBuilder) -> None:
    source, dest = op.slots[:2]
    if dest not in b.plan.settled:
        b.move(source, b.subview(b.buffer(dest), op.slice, op.source.type.shape))


@MODELS.register(tensor.InsertSlice)
class InsertSliceModel(Model[tensor.InsertSlice]):
    def accesses(self, op: tensor.InsertSlice) -> Iterator[Access]:
        source, dest = op.slots[:2]
        yield Access(source, READ)
        yield Access(dest, WRITE, op.result, op.slice, source=source)

    def rewrite(self, op: tensor.InsertSlice, b: BufferBuilder) -> None:
        _move(op, b)
        b.bind(op.result, b.buffer(op.slots[1]))


@MODELS.register(tensor.ParallelInsertSlice)
class ParallelInsertSliceModel(Model[tensor.ParallelInsertSlice]):
    def accesses(self, op: tensor.ParallelInsertSlice) -> Iterator[Access]:
        source, dest = op.slots[:2]
        assert isinstance(op.parent, scf.InParallel)
        every = tuple((each.slots[1], each.slice) for each in op.parent.find(type(op)))
        yield Access(source, READ)
        yield Access(dest, WRITE, part=op.slice, source=source, shared=every)

    def rewrite(self, op: tensor.ParallelInsertSlice, b: BufferBuilder) -> None:
        _move(op, b)


@MODELS.register(tensor.CollapseShape)
class CollapseShapeModel(Model[tensor.CollapseShape]):
    def accesses(self, op: tensor.CollapseShape) -> Iterator[Access]:
        yield Access(op.slots[0], NONE, op.result, reshapes=True)

    def _collapsed(self, op: tensor.CollapseShape, source: BufferType) -> MemRefType | None:
        groups = op.reassociation
        return views.collapsed(_ranked(views.simplest(source)), groups, op.result.type.shape)

    def required_type(self, op: tensor.CollapseShape, use: Use, given: BufferType) -> BufferType:
        if self._collapsed(op, given):
            return views.simplest(given)
        return views.identity(given, given.space)

    def result_type(
        self, op: tensor.CollapseShape, result: AnyValue, layouts: Layouts
    ) -> BufferType | None:
        return self._collapsed(op, layouts.of(op.slots[0]))

    def rewrite(self, op: tensor.CollapseShape, b: BufferBuilder) -> None:
        made = memref.CollapseShape(b.buffer(op.slots[0]), op.reassociation, b.type(op.result))
        b.bind(op.result, b.add(made).result)


@MODELS.register(tensor.ExpandShape)
class ExpandShapeModel(Model[tensor.ExpandShape]):
    def accesses(self, op: tensor.ExpandShape) -> Iterator[Access]:
        yield Access(op.slots[0], NONE, op.result, reshapes=True)

    def origin(self, op: tensor.ExpandShape, result: AnyValue) -> Origin:
        return Origin(sizes=op.sizes)

    def result_type(self, op: tensor.ExpandShape, result: AnyValue, layouts: Layouts) -> BufferType:
        source = _ranked(layouts.of(op.slots[0]))
        return expanded(source, op.reassociation, op.result.type.shape)

    def rewrite(self, op: tensor.ExpandShape, b: BufferBuilder) -> None:
        source, sizes = b.buffer(op.slots[0]), op.sizes
        made = memref.ExpandShape(
            source, dynamic_part(sizes), static_part(sizes), op.reassociation, b.type(op.result)
        )
        b.bind(op.result, b.add(made).result)


@MODELS.register(tensor.Reshape)
class ReshapeModel(Model[tensor.Reshape]):
    def accesses(self, op: tensor.Reshape) -> Iterator[Access]:
        yield Access(op.slots[0], NONE, op.result, reshapes=True)
        yield Access(op.slots[1], READ)

    def required_type(self, op: tensor.Reshape, use: Use, given: BufferType) -> BufferType:
        whole = use.index == 0 or not isinstance(op.result.type, RankedTensorType)
        return views.identity(given, given.space) if whole else given

    def result_type(self, op: tensor.Reshape, result: AnyValue, layouts: Layouts) -> BufferType:
        return views.identity(result.type, layouts.of(op.slots[0]).space)

    def rewrite(self, op: tensor.Reshape, b: BufferBuilder) -> None:
        source, shape = map(b.buffer, op.slots)
        type = b.layouts.types[op.result]
        if not isinstance(type, MemRefType):
            b.bind(op.result, b.add(memref.Reshape(source, shape, type)).result)
            return
        sizes: list[Index] = list(type.shape)
        for axis in (axis for axis, size in enumerate(type.shape) if size == DYNAMIC):
            size = b.add(memref.Load(shape, [arith.constant(b, axis)])).result
            sizes[axis] = arith.as_index(b, size)
        strides: list[Index] = [1] * type.rank
        for axis in reversed(range(type.rank - 1)):
            strides[axis] = indices.multiply(b, strides[axis + 1], sizes[axis + 1])
        strides = indices.typed_sizes(b, strides, type.strided.strides)
        part = Slice((0,), tuple(sizes), tuple(strides))
        b.bind(op.result, b.add(memref.ReinterpretCast(source, *part.fields(), type)).result)


@MODELS.register(tensor.FromElements)
class FromElementsModel(Model[tensor.FromElements]):
    def rewrite(self, op: tensor.FromElements, b: BufferBuilder) -> None:
        shape = op.result.type.shape
        buffer = b.allocate(b.type(op.result), shape)
        numbers = [arith.constant(b, number) for number in range(max(shape, default=0))]
        for element, at in zip(op.elements, product(*map(range, shape)), strict=True):
            b.add(memref.Store(element, buffer, [numbers[number] for number in at]))
        b.bind(op.result, buffer)


@MODELS.register(tensor.Splat)
class SplatModel(Model[tensor.Splat]):
    def decompose(self, op: tensor.Splat, b: Builder) -> Sequence[AnyValue]:
        return fill(
            b, op.input, b.add(tensor.Empty(op.dynamic_sizes, op.result.type)).result
        ).values


def _generated(b: Builder, block: Block, dest: AnyValue) -> AnyValue:
    """Each element of `dest` is replaced by what `block` yields for its indices."""
    type = dest.typed(RankedTensorType).type
    body = Block([type.element])
    inner = b.inside(body)
    at = [
        inner.add(linalg.LoopIndex(argument.index)).result if argument.uses else argument
        for argument in block.arguments
    ]
    inner.add(linalg.Yield(inner.inline(block, at)))
    return elementwise(b, [], dest, body).values[0]


@MODELS.register(tensor.Generate)
class GenerateModel(Model[tensor.Generate]):
    def decompose(self, op: tensor.Generate, b: Builder) -> Sequence[AnyValue]:
        dest = b.add(tensor.Empty(op.dynamic_extents, op.result.type)).result
        return [_generated(b, op.body.entry, dest)]


def _insert(b: Builder, source: AnyValue, dest: AnyValue, offsets: Sequence[Index]) -> AnyValue:
    shape = source.typed(RankedTensorType).type.shape
    sizes = indices.typed_sizes(b, indices.sizes_of(b, source), shape)
    return b.add(tensor.InsertSlice(source, dest, *Slice.dense(offsets, sizes).fields())).result


@MODELS.register(tensor.Pad)
class PadModel(Model[tensor.Pad]):
    def decompose(self, op: tensor.Pad, b: Builder) -> Sequence[AnyValue]:
        if cropped := crop_before_padding(op, b):
            return [cropped]
        if any(map(any, op.crops)):
            fix = "crop at most the size of each dimension"
            raise op.error("crops more elements than its source has", fix=fix, kind=InputError)
        low, high = mix(op.static_low, op.low), mix(op.static_high, op.high)
        inner = indices.sizes_of(b, op.source)
        sizes = [
            indices.add(b, indices.add(b, size, before), after)
            for size, before, after in zip(inner, low, high, strict=True)
        ]
        padding = _generated(b, op.region.entry, _empty(b, op.result.type, sizes))
        return [_insert(b, op.source, padding, low)]


@MODELS.register(tensor.Concat)
class ConcatModel(Model[tensor.Concat]):
    def decompose(self, op: tensor.Concat, b: Builder) -> Sequence[AnyValue]:
        starts: list[Index] = [0]
        for piece in op.inputs:
            starts.append(indices.add(b, starts[-1], indices.size_of(b, piece, op.dim)))
        sizes = list(indices.sizes_of(b, op.inputs[0]))
        sizes[op.dim] = starts.pop()
        joined = _empty(b, op.result.type, sizes)
        for piece, start in zip(op.inputs, starts, strict=True):
            offsets = [start if axis == op.dim else 0 for axis in range(len(sizes))]
            joined = _insert(b, piece, joined, offsets)
        return [joined]
