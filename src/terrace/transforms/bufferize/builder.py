"""What a model rewrites with: a builder that knows the buffer of each tensor."""

from collections.abc import Collection, Sequence

from terrace.dialects import arith, bufferization, linalg, memref
from terrace.dialects.mixed import Index, Slice, dynamic_part, mix
from terrace.errors import Remark, UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Operation, Region, Use, Value
from terrace.ir.affine import AffineMap
from terrace.ir.attributes import Elements
from terrace.ir.core import OpT
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import DYNAMIC, BufferType, MemRefType, RankedTensorType, ShapedType
from terrace.transforms.bufferize import remarks, views
from terrace.transforms.bufferize.layouts import Layouts
from terrace.transforms.bufferize.memory import Memory
from terrace.transforms.bufferize.model import Scalar, is_tensor, tensor_uses
from terrace.transforms.bufferize.plan import FunctionPlan
from terrace.transforms.indices import typed_sizes

_PRODUCE_IN_PLACE = "compute it into a tensor.empty that nothing else uses, or into that very slice"


class BufferBuilder(Builder):
    def __init__(
        self,
        plan: FunctionPlan,
        layouts: Layouts,
        memory: Memory,
        symbols: SymbolTable,
        report: list[Remark],
    ) -> None:
        super().__init__(symbols.block)
        self.plan, self.layouts, self.added = plan, layouts, list[Operation]()
        self._memory, self._symbols, self._report = memory, symbols, report
        self._bound: dict[AnyValue, AnyValue] = {}
        self._operands: dict[Use, AnyValue] = {}
        self._kept: set[Operation] = set()

    def add(self, op: OpT) -> OpT:
        self.added.append(op)
        return super().add(op)

    def stand_at(self, block: Block, anchor: Operation | None) -> None:
        self.block, self.anchor = block, anchor

    # For models.

    def buffer(self, use: Use) -> AnyValue:
        """An operand's buffer. It is already a copy if the analysis found a conflict."""
        if not is_tensor(use.value):
            return use.value
        return self._operands.get(use) or self._bound[use.value]

    def type(self, result: AnyValue) -> MemRefType:
        """The type that the buffer of a ranked tensor is to have."""
        planned = self.layouts.types[result]
        assert isinstance(planned, MemRefType)
        return planned

    def bind(self, result: AnyValue, value: AnyValue) -> None:
        """Say which buffer a tensor result lives in, or which value replaces any other result."""
        if is_tensor(result):
            value = self.cast(value, self.layouts.types[result])
        else:
            result.replace_uses(value)
        self._bound[result] = value

    def convert(self, op: Operation, without: Collection[Use] = ()) -> None:
        """Keep an op, but on buffers. Results that are bound go; other tensors become memrefs."""
        self._kept.add(op)
        sizes, start = list[int](), 0
        for size in op.segments:
            sizes.append(sum(use not in without for use in op.slots[start : start + size]))
            start += size
        kept = [use for use in op.slots if use not in without]
        op.set_operands([self.buffer(use) for use in kept], sizes)
        op.values = tuple(self.retyped(op.values))

    def allocate(self, type: BufferType, sizes: Sequence[Index]) -> AnyValue:
        assert isinstance(type, MemRefType)
        dynamic = dynamic_part(typed_sizes(self, sizes, type.shape))
        return self._memory.allocate(self, type, dynamic)

    def constant(self, value: Elements, type: MemRefType) -> AnyValue:
        return self._memory.constant(self, value, type, self._symbols)

    def sizes(self, buffer: AnyValue) -> list[Index]:
        shape = buffer.typed(MemRefType).type.shape
        return [self.size(buffer, axis) for axis in range(len(shape))]

    def size(self, buffer: AnyValue, axis: int) -> Index:
        """Taken from the op that made the buffer where possible, so as not to keep that alive."""
        shape = buffer.typed(MemRefType).type.shape
        if shape[axis] != DYNAMIC:
            return shape[axis]
        match op := buffer.producer:
            case memref.Alloc():
                return mix(shape, op.dynamic_sizes)[axis]
            case memref.SubView():
                return op.slice.sizes[(op.slice.kept_dims(shape) or ())[axis]]
            case _:
                return self.add(memref.Dim(buffer, arith.constant(self, axis))).result

    def cast(self, buffer: AnyValue, type: BufferType) -> AnyValue:
        if buffer.type is type:
            return buffer
        if isinstance(op := buffer.producer, memref.Cast) and op.source.type is type:
            return op.source
        return self.add(memref.Cast(buffer, type)).result

    def subview(self, buffer: AnyValue, part: Slice, shape: Sequence[int]) -> AnyValue:
        type = views.subview(buffer.typed(MemRefType).type, part, shape)
        return self.add(memref.SubView(buffer, *part.fields(), type)).result

    def move(self, source: Use, target: AnyValue, fix: str = _PRODUCE_IN_PLACE) -> None:
        """Move an operand's elements, as the op asks. `fix` says what would save the copy."""
        if source.value not in self.plan.undefined:
            self._memory.copy(self, self.buffer(source), target)
            self._report.append(remarks.own_copy(source, fix))

    def keep_on_tensors(self, op: Operation) -> None:
        """Leave an op as it is, between conversions from and to buffers."""
        self._kept.add(op)
        for use in tensor_uses(op):
            source = (buffer := self.buffer(use)).producer
            if not (isinstance(source, bufferization.ToBuffer) and source.tensor is use.value):
                use.set(self.add(bufferization.ToTensor(buffer, use.value.type)).result)
        assert op.block
        self.stand_at(op.block, op.next)
        for result in op.values:
            if is_tensor(result):
                self.view_tensor(result)

    # For the driver.

    def view_tensor(self, value: AnyValue) -> None:
        type = self.layouts.types[value]
        self._bound[value] = self.add(bufferization.ToBuffer(value, type, read_only=True)).result

    def is_bound(self, value: AnyValue) -> bool:
        return value in self._bound

    def is_kept(self, op: Operation) -> bool:
        return op in self._kept

    def retyped(self, values: Sequence[AnyValue]) -> list[AnyValue]:
        """New results or block arguments: a memref for each tensor that is not yet bound."""
        made: list[AnyValue] = []
        for value in values:
            if not is_tensor(value):
                value.index = len(made)
                made.append(value)
            elif value not in self._bound:
                buffer = Value(self.layouts.types[value], value.owner, len(made))
                buffer.name, self._bound[value] = value.name, buffer
                made.append(buffer)
        return made

    def prepare(self, op: Operation) -> None:
        """Give each tensor operand the buffer that the plan has for it."""
        uses = tensor_uses(op)
        for use in uses:
            if use in self.plan.relocations:
                self._operands[use] = self._relocated(use)
        for use in uses:
            if use in self.plan.donors and use not in self.plan.relocations:
                self._operands[use] = self.buffer(self.plan.donors[use])
        for use in uses:
            if required := self.layouts.operand_type(use):
                self._operands[use] = self._fitted(use, required)

    def _fitted(self, use: Use, required: BufferType) -> AnyValue:
        buffer = self.buffer(use)
        assert isinstance(buffer.type, BufferType)
        if not views.casts_to(buffer.type, required):
            raise use.op.error(
                f"needs {use.value} as {required}, which no allocation can be cast to",
                fix="ask for the identity layout, or for dynamic strides and offset",
                kind=UnsupportedError,
            )
        return self.cast(buffer, required)

    def _relocated(self, use: Use) -> AnyValue:
        contents, conflict, scalar, writer = self.plan.relocations[use]
        old, planned = self.buffer(self.plan.donors.get(use, use)), self.layouts.of(use)
        while not isinstance(old.type, MemRefType) and isinstance(old.owner, memref.Cast):
            old = old.owner.source
        if not isinstance(old.type, MemRefType):
            raise use.op.error(
                "is not bufferizable under the given constraints: cannot avoid RaW conflict, "
                f"since {use.value} has no rank and so cannot be copied, and {conflict.rule.value}",
                fix="give the tensor a rank with tensor.cast",
                kind=UnsupportedError,
            )
        new = self.allocate(views.identity(old.type, planned.space), self.sizes(old))
        if contents == "copy":
            self._memory.copy(self, old, new)
            self._report.append(remarks.forced_copy(writer or use, conflict))
        elif scalar is not None:
            fill(self, self._scalar(scalar), new)
        return self.cast(new, planned)

    def _scalar(self, scalar: Scalar) -> AnyValue:
        if isinstance(scalar, Value):
            return self._bound.get(scalar, scalar)
        return self.add(arith.Constant.of(scalar)).result


def elementwise(b: Builder, inputs: Sequence[AnyValue], output: AnyValue, body: Block) -> Operation:
    """Add a `linalg.generic` that visits each element of `output`, and of inputs of its shape."""
    type = output.typed(ShapedType).type
    maps = (AffineMap.identity(type.rank),) * (len(inputs) + 1)
    results = [type] if isinstance(type, RankedTensorType) else []
    iterators = (linalg.PARALLEL,) * type.rank
    return b.add(linalg.Generic(inputs, [output], Region(body), results, maps, iterators))


def fill(b: Builder, scalar: AnyValue, output: AnyValue) -> Operation:
    body = Block([scalar.type])
    b.inside(body).add(linalg.Yield([scalar]))
    return elementwise(b, [], output, body)
