"""The border between tensors and buffers."""

from terrace.dialects import checks
from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.attributes import Attribute
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    Results,
    optional,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.types import (
    I1,
    BufferType,
    IndexType,
    IntegerType,
    RankedTensorType,
    TensorType,
    Type,
)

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

    def verify(self) -> None:
        if self.copy:
            checks.count(self, "dynamic sizes", len(self.dynamic_sizes), 0, "'?', unless it copies")
            checks.is_type(self, "its copy", self.copy.type, self.result.type)
        else:
            checks.dynamic_sizes(self, self.result.type, self.dynamic_sizes)


def _check_twins(op: Op, tensor: Type, buffer: Type) -> None:
    checks.same_elements(op, tensor, buffer)
    if getattr(tensor, "shape", None) != getattr(buffer, "shape", None):
        raise op.error(f"needs {tensor} and {buffer} to have the same shape", fix="cast one first")


@dialect.op("to_tensor", effects=Effects.READ)
class ToTensor(Op):
    syntax = "{buffer} {restrict} {writable} {attrs} : {buffer.type} to {result.type}"
    buffer: Operand[BufferType]
    result: Result[TensorType]
    restrict: Prop[bool] = prop(codecs.FLAG, default=False)
    writable: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        _check_twins(self, self.result.type, self.buffer.type)


@dialect.op("to_buffer", effects=Effects.PURE)
class ToBuffer(Op):
    syntax = "{tensor} {read_only} {attrs} : {tensor.type} to {result.type}"
    tensor: Operand[TensorType]
    result: Result[BufferType]
    read_only: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        _check_twins(self, self.tensor.type, self.result.type)


@dialect.op("materialize_in_destination", effects=Effects.WRITE)
class MaterializeInDestination(Op):
    syntax = "{source} in {restrict} {writable} {dest} {attrs} : {functional(source, dest, result)}"
    source: Operand[TensorType]
    dest: Operand[TensorType | BufferType]
    result: OptionalResult[TensorType]
    restrict: Prop[bool] = prop(codecs.FLAG, default=False)
    writable: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        into_buffer = isinstance(dest := self.dest.type, BufferType)
        checks.same_types(self, "its results", self.values, [] if into_buffer else [dest])
        checks.same_elements(self, self.source.type, dest)
        checks.compatible_shapes(self, self.source.type, dest)
        if self.writable != into_buffer or (self.restrict and not into_buffer):
            fix = "write 'writable' for a memref, and neither word for a tensor"
            raise self.error(f"has 'restrict' or 'writable' wrong for {dest}", fix=fix)


@dialect.op("clone", effects=Effects.ALLOCATE | Effects.READ)
class Clone(Op):
    syntax = "{input} {attrs} : {input.type} to {result.type}"
    input: Operand[BufferType]
    result: Result[BufferType]

    def verify(self) -> None:
        checks.same_elements(self, self.input.type, self.result.type)
        checks.compatible_shapes(self, self.input.type, self.result.type)


@dialect.op("dealloc_tensor", effects=Effects.FREE)
class DeallocTensor(Op):
    syntax = "{tensor} {attrs} : {tensor.type}"
    tensor: Operand[TensorType]


@dialect.op("dealloc", effects=Effects.FREE)
class Dealloc(Op):
    """Frees each buffer whose condition holds, unless it is retained; tells who owns those."""

    syntax = (
        "{?({memrefs} : {memrefs.type}) if ({conditions})?}"
        " {?retain ({retained} : {retained.type})?} {attrs}"
    )
    memrefs: Operands[BufferType]
    conditions: Operands[IntegerType] = typed_like("memrefs", lambda _: I1)
    retained: Operands[BufferType]
    results: Results[IntegerType] = same_type_as("retained", lambda _: I1)
