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

    syntax = (
        "({dynamic_sizes}) {?copy({copy})?} {?size_hint = {size_hint}?} {attrs} : {result.type}"
    )

    dynamic_sizes: Operands[IndexType]
    result: Result[RankedTensorType]
    copy: OptionalOperand[RankedTensorType] = optional(default=None)
    size_hint: OptionalOperand[IndexType] = optional(default=None)
    memory_space: Prop[Attribute | None] = prop(codecs.ANY, default=None)


@dialect.op("to_tensor", effects=Effects.READ)
class ToTensor(Op):
    syntax = "{buffer} {restrict} {writable} {attrs} : {buffer.type} to {result.type}"
    buffer: Operand[BufferType]
    result: Result[TensorType]
    restrict: Prop[bool] = prop(codecs.FLAG, default=False)
    writable: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("to_buffer", effects=Effects.PURE)
class ToBuffer(Op):
    syntax = "{tensor} {read_only} {attrs} : {tensor.type} to {result.type}"
    tensor: Operand[TensorType]
    result: Result[BufferType]
    read_only: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("materialize_in_destination", effects=Effects.WRITE)
class MaterializeInDestination(Op):
    syntax = "{source} in {restrict} {writable} {dest} {attrs} : {functional(source, dest, result)}"
    source: Operand[TensorType]
    dest: Operand[TensorType | BufferType]
    result: OptionalResult[TensorType]
    restrict: Prop[bool] = prop(codecs.FLAG, default=False)
    writable: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("clone", effects=Effects.ALLOCATE | Effects.READ)
class Clone(Op):
    syntax = "{input} {attrs} : {input.type} to {result.type}"
    input: Operand[BufferType]
    result: Result[BufferType]
