"""Models of the `bufferization` dialect's own ops, which stand between tensors and buffers."""

from collections.abc import Iterator, Sequence

from terrace.dialects import bufferization, memref, vector
from terrace.dialects.mixed import mix
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation, Use
from terrace.ir.attributes import IntegerAttr
from terrace.ir.types import BufferType, MemRefType
from terrace.transforms.bufferize import views
from terrace.transforms.bufferize.builder import BufferBuilder
from terrace.transforms.bufferize.layouts import Layouts
from terrace.transforms.bufferize.model import MODELS, READ, WRITE, Access, Kind, Model, Origin


@MODELS.register(bufferization.AllocTensor)
class AllocTensorModel(Model[bufferization.AllocTensor]):
    def origin(self, op: bufferization.AllocTensor, result: AnyValue) -> Origin:
        kind = Kind.OWNED if op.memory_space is None else Kind.PART
        if op.copy:
            return Origin(kind)
        return Origin(kind, undefined=True, sizes=mix(op.result.type.shape, op.dynamic_sizes))

    def result_type(
        self, op: bufferization.AllocTensor, result: AnyValue, layouts: Layouts
    ) -> BufferType:
        space = op.memory_space
        if space is None:
            copied = op.uses(bufferization.AllocTensor.copy)
            space = layouts.of(copied[0]).space if copied else layouts.space(result.type)
        is_default = isinstance(space, IntegerAttr) and space.value == 0
        return views.identity(result.type, None if is_default else space)

    def rewrite(self, op: bufferization.AllocTensor, b: BufferBuilder) -> None:
        type = b.type(op.result)
        if op.copy is None:
            b.bind(op.result, b.allocate(type, mix(type.shape, op.dynamic_sizes)))
            return
        source = op.use(bufferization.AllocTensor.copy)
        buffer = b.allocate(type, b.sizes(b.buffer(source)))
        b.move(source, buffer, "use the tensor itself")
        b.bind(op.result, buffer)


def _takes_over(op: bufferization.ToTensor) -> bool:
    """Whether its buffer is a fresh allocation that is filled just before, and used no more."""
    made, block = op.buffer.producer, op.block
    if not isinstance(made, memref.Alloc) or not block or made.block is not block:
        return False
    others = [user for user in op.buffer.users if user is not op]
    return not made.result.type.layout and all(
        isinstance(user, vector.TransferWrite) and user.ancestor_in(block) is op.previous
        for user in others
    )


@MODELS.register(bufferization.ToTensor)
class ToTensorModel(Model[bufferization.ToTensor]):
    """Without `restrict` the buffer may change under the tensor, which therefore takes a copy."""

    def origin(self, op: bufferization.ToTensor, result: AnyValue) -> Origin:
        if not op.restrict or (op.writable and _takes_over(op)):
            return Origin()
        return Origin(Kind.FOREIGN if op.writable else Kind.FOREIGN | Kind.READ_ONLY)

    def result_type(
        self, op: bufferization.ToTensor, result: AnyValue, layouts: Layouts
    ) -> BufferType:
        given = op.buffer.type
        return given if op.restrict else views.identity(given, given.space)

    def rewrite(self, op: bufferization.ToTensor, b: BufferBuilder) -> None:
        if op.restrict:
            b.bind(op.result, op.buffer)
            return
        if not isinstance(op.buffer.type, MemRefType):
            fix = "add `restrict`, or cast the buffer to a ranked type first"
            raise op.error("must copy an unranked buffer", fix=fix, kind=UnsupportedError)
        buffer = b.allocate(b.type(op.result), b.sizes(op.buffer))
        b.move(op.slots[0], buffer, "add `restrict` if nothing else uses the buffer")
        b.bind(op.result, buffer)


@MODELS.register(bufferization.ToBuffer)
class ToBufferModel(Model[bufferization.ToBuffer]):
    def accesses(self, op: bufferization.ToBuffer) -> Iterator[Access]:
        yield Access(op.slots[0], READ if op.read_only else READ | WRITE, escapes=True)

    def required_type(self, op: bufferization.ToBuffer, use: Use, given: BufferType) -> BufferType:
        return op.result.type

    def rewrite(self, op: bufferization.ToBuffer, b: BufferBuilder) -> None:
        b.bind(op.result, b.buffer(op.slots[0]))


@MODELS.register(bufferization.MaterializeInDestination)
class MaterializeModel(Model[bufferization.MaterializeInDestination]):
    def accesses(self, op: bufferization.MaterializeInDestination) -> Iterator[Access]:
        source, dest = op.slots
        yield Access(source, READ)
        if op.result:
            yield Access(dest, WRITE, op.result, source=source, pinned=True)

    def rewrite(self, op: bufferization.MaterializeInDestination, b: BufferBuilder) -> None:
        source, dest = op.slots
        if dest not in b.plan.settled and b.buffer(source) is not b.buffer(dest):
            b.move(source, b.buffer(dest))
        if op.result:
            b.bind(op.result, b.buffer(dest))


@MODELS.register("bufferization.dealloc_tensor")
class DeallocTensorModel(Model[Operation]):
    """Other tensors may live on in the same buffer, so freeing it is left to the pass for frees."""

    def accesses(self, op: Operation) -> Sequence[Access]:
        return ()

    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        pass
