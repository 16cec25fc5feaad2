"""Models of the ops that compute: constants, arithmetic, structured ops and vector transfers."""

from collections.abc import Iterator, Sequence

from terrace.dialects import arith, linalg, tensor, vector
from terrace.dialects.linalg.whole import Pack, Softmax, UnPack
from terrace.dialects.mixed import Slice
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder, Operation, Use, Value
from terrace.ir.affine import Const, Dim
from terrace.ir.attributes import Elements
from terrace.ir.types import ShapedType, VectorType, element_type
from terrace.transforms.bufferize.builder import BufferBuilder
from terrace.transforms.bufferize.model import (
    MODELS,
    NONE,
    READ,
    WRITE,
    Access,
    Flow,
    Kind,
    Model,
    Origin,
    is_tensor,
    tensor_uses,
)
from terrace.transforms.decompose.tensors import TENSOR_OPS


@MODELS.register(arith.Constant)
class ConstantModel(Model[arith.Constant]):
    def origin(self, op: arith.Constant, result: AnyValue) -> Origin:
        return Origin(Kind.READ_ONLY, filled=arith.constant_splat(result))

    def rewrite(self, op: arith.Constant, b: BufferBuilder) -> None:
        value: Elements = op.properties["value"]
        b.bind(op.result, b.constant(value, b.type(op.result)))


@MODELS.register(arith.Elementwise, tensor.Bitcast, tensor.Gather, tensor.Scatter, Pack, UnPack)
class SpelledOutModel(Model[Operation]):
    """An op that has no form on buffers, and is first spelled with generic ops and loops."""

    def decompose(self, op: Operation, b: Builder) -> Sequence[AnyValue] | None:
        for rule in TENSOR_OPS.matching(type(op)):
            if (made := rule(op, b)) is not None and made is not True:
                return [made] if isinstance(made, Value) else made
        return None

    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        fix = "give it only ranked tensors"
        raise op.error("cannot be bufferized on these operands", fix=fix, kind=UnsupportedError)


@MODELS.register(arith.Select)
class SelectModel(SpelledOutModel):
    """With one condition for all elements it chooses between buffers."""

    def flows(self, op: Operation) -> list[Flow]:
        chosen = () if is_tensor(op.slots[0].value) else op.slots[1:]
        return [Flow(use, op.values[0]) for use in chosen]

    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        return super().rewrite(op, b) if is_tensor(op.slots[0].value) else b.convert(op)


class DestinationModel(Model[Operation]):
    """An op that takes buffers too, and whose last tensors are its results' destinations."""

    def destinations(self, op: Operation) -> list[Use]:
        uses = tensor_uses(op)
        return uses[len(uses) - len(op.values) :]

    def accesses(self, op: Operation) -> Iterator[Access]:
        results = dict(zip(self.destinations(op), op.values, strict=True))
        for use in tensor_uses(op):
            yield Access(use, READ | WRITE, results[use]) if use in results else Access(use, READ)

    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        for use, result in zip(self.destinations(op), op.values, strict=True):
            b.bind(result, b.buffer(use))
        b.convert(op)


@MODELS.register(linalg.Structured)
class StructuredModel(DestinationModel):
    def accesses(self, op: Operation) -> Iterator[Access]:
        assert isinstance(op, linalg.Structured)
        maps, results = op.maps, dict(zip(self.destinations(op), op.values, strict=True))
        used = {u for u in op.slots if (element := op.block_argument(u.index)) and element.uses}
        inputs = [use for use in op.slots if is_tensor(use.value) and use not in results]
        for use in inputs:
            yield Access(use, READ if use in used else NONE)
        for use, result in results.items():
            mine = maps[use.index]
            once = _visits_each_once(op, use)
            in_step = tuple(each for each in inputs if once and maps[each.index] is mine)
            mode = WRITE if once and use not in used else READ | WRITE
            yield Access(use, mode, result, in_step=in_step)

    def origin(self, op: Operation, result: AnyValue) -> Origin:
        assert isinstance(op, linalg.Structured)
        body = op.body.entry
        if not _visits_each_once(op, self.destinations(op)[result.index]):
            return Origin()
        scalar = body.terminator.operands[result.index]
        if scalar.owner is body and scalar.index < len(op.inputs):
            scalar = op.inputs[scalar.index]
        if op.defines(scalar):
            is_number = not isinstance(scalar.type, ShapedType)
            return Origin(filled=arith.constant_splat(scalar) if is_number else None)
        return Origin(filled=scalar if scalar.type is element_type(result.type) else None)


def _visits_each_once(op: linalg.Structured, use: Use) -> bool:
    """Whether the loops and the elements of an operand are one to one."""
    map, shape = op.maps[use.index], use.value.typed(ShapedType).type.shape
    pairs = zip(map.results, shape, strict=True)
    moving = [expr for expr, size in pairs if not (expr is Const(0) and size == 1)]
    return all(isinstance(e, Dim) for e in moving) and len(moving) == len(set(moving)) == map.dims


def _fixed_mask(op: vector.TransferRead | vector.TransferWrite) -> Sequence[int] | None:
    """The lanes that count along each dimension, in memory's order, if they are known."""
    if not (op.mask and isinstance(made := op.mask.owner, vector.CreateMask)):
        return None
    counts = [n for n in map(arith.constant_int, made.sizes) if n is not None and n > 0]
    return counts if len(counts) == len(made.sizes) == len(op.permutation_map.used_dims) else None


def _transferred(op: vector.TransferRead | vector.TransferWrite, type: VectorType) -> Slice | None:
    """The box that a transfer stays in."""
    if type.scalable or isinstance(op.base.type.element, VectorType):
        return None
    sizes = [1] * len(op.indices)
    for expr, size in zip(op.permutation_map.results, type.shape, strict=True):
        if isinstance(expr, Dim):
            sizes[expr.position] = size
    for dim, count in zip(
        sorted(op.permutation_map.used_dims), _fixed_mask(op) or (), strict=False
    ):
        sizes[dim] = min(sizes[dim], count)
    return Slice.dense(op.indices, sizes)


@MODELS.register(vector.TransferRead)
class TransferReadModel(Model[vector.TransferRead]):
    def accesses(self, op: vector.TransferRead) -> Iterator[Access]:
        yield Access(op.slots[0], READ, part=_transferred(op, op.result.type))

    def rewrite(self, op: vector.TransferRead, b: BufferBuilder) -> None:
        b.convert(op)


@MODELS.register(vector.TransferWrite)
class TransferWriteModel(DestinationModel):
    def accesses(self, op: Operation) -> Iterator[Access]:
        assert isinstance(op, vector.TransferWrite)
        part = _transferred(op, op.value.type)
        masked = (op.mask and not _fixed_mask(op)) or (
            op.parent and op.parent.name == "vector.mask"
        )
        mode = READ | WRITE if masked or part is None else WRITE
        yield Access(op.use(vector.TransferWrite.base), mode, op.result, part)


@MODELS.register("vector.gather")
class ReaderModel(Model[Operation]):
    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        b.convert(op)


MODELS.register("vector.scatter", Softmax)(DestinationModel)
