"""The border between tensors and buffers."""

from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.attributes import Attribute
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    optional,
    prop,
)
from terrace.ir.types import BufferType, IndexType, RankedTensorType, TensorType

dialect = Dialect("bufferization")


@dialect.op("alloc_tensor", effects=Effects.ALLOCATE)
class AllocTensor(Op):
    """A tensor with a buffer of its own: undefined, or equal to `copy`."""

    dynamic_sizes: Operands[IndexType]
    result: Result[RankedTensorType]
    copy: OptionalOperand[RankedTensorType] = optional(default=None)
    size_hint: OptionalOperand[IndexType] = optional(default=None)
    memory_space: Prop[Attribute | None] = prop(codecs.ANY, default=None)


@dialect.op("to_tensor", effects=Effects.READ)
class ToTensor(Op):
    buffer: Operand[BufferType]
    result: Result[TensorType]
    restrict: Prop[bool] = prop(codecs.FLAG, default=False)
    writable: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("to_buffer", effects=Effects.PURE)
class ToBuffer(Op):
    tensor: Operand[TensorType]
    result: Result[BufferType]
    read_only: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("materialize_in_destination", effects=Effects.WRITE)
class MaterializeInDestination(Op):
    source: Operand[TensorType]
    dest: Operand[TensorType | BufferType]
    result: OptionalResult[TensorType]
    restrict: Prop[bool] = prop(codecs.FLAG, default=False)
    writable: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("clone", effects=Effects.ALLOCATE | Effects.READ)
class Clone(Op):
    input: Operand[BufferType]
    result: Result[BufferType]
