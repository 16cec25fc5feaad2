"""Rewrite torch-mlir's own `tm_tensor` ops into upstream ones, on tensors."""

from collections.abc import Callable
from typing import Any

from terrace.dialects import bufferization, memref, tm_tensor
from terrace.dialects.mixed import dynamic_part
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import MemRefType, RankedTensorType
from terrace.transforms.decompose.building import Values
from terrace.transforms.import_torch.attention import lower_attention
from terrace.transforms.import_torch.scan import lower_scan
from terrace.transforms.import_torch.scatter import lower_scatter
from terrace.transforms.import_torch.sorting import lower_sort, lower_top_k
from terrace.transforms.indices import sizes_of, typed_sizes

_LOWERINGS: dict[type[Operation], Callable[[Any, Builder, Context], Values]] = {
    tm_tensor.Attention: lower_attention,
    tm_tensor.Scan: lower_scan,
    tm_tensor.Scatter: lower_scatter,
    tm_tensor.Sort: lower_sort,
    tm_tensor.TopK: lower_top_k,
}


@define_pass("convert-tm-tensor")
def import_torch(module: Operation, options: NoOptions, context: Context) -> None:
    """Rewrite torch-mlir's tm_tensor ops into upstream ops."""
    for op in reversed(module.find(tm_tensor.Combining)):
        if any(isinstance(operand.type, MemRefType) for operand in op.operands):
            op = _on_tensors(op)
        op.replace(_LOWERINGS[type(op)](op, Builder.before(op), context))


def _on_tensors(op: tm_tensor.Combining) -> tm_tensor.Combining:
    """The same op on copies of its buffers, which may overlap. Its results are written back."""
    b = Builder.before(op)
    tensors = [_copied(b, value) for value in op.operands]
    types = [value.type for value in tensors[len(op.inputs) :]]
    regions = [region.take() for region in op.regions]
    new = b.add(type(op).create(tensors, op.segments, types, dict(op.properties), regions))
    results: list[AnyValue] = []
    for result, output in zip(new.values, op.outputs, strict=True):
        if isinstance(output.type, MemRefType):
            b.add(bufferization.MaterializeInDestination(result, output, None, writable=True))
        else:
            results.append(result)
    op.replace(results)
    return new


def _copied(b: Builder, value: AnyValue) -> AnyValue:
    if not isinstance(type := value.type, MemRefType):
        return value
    sizes = dynamic_part(typed_sizes(b, sizes_of(b, value), type.shape))
    copy = b.add(memref.Alloc(sizes, MemRefType(type.shape, type.element))).result
    b.add(memref.Copy(value, copy))
    as_tensor = RankedTensorType(type.shape, type.element)
    return b.add(bufferization.ToTensor(copy, as_tensor, restrict=True, writable=True)).result
