"""Rewrite torch-mlir's own `tm_tensor` ops into upstream ones, on tensors."""

from terrace.dialects import tm_tensor
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import Rules, rewrite_once
from terrace.ir.types import MemRefType
from terrace.transforms.import_torch.attention import ATTENTION
from terrace.transforms.import_torch.loops import LOOPS
from terrace.transforms.import_torch.sorting import SORTING


@define_pass("convert-tm-tensor")
def import_torch(module: Operation, options: NoOptions, context: Context) -> None:
    """Rewrite torch-mlir's tm_tensor ops into upstream ops."""
    found = module.find(tm_tensor.Combining)
    for op in found:
        if any(isinstance(operand.type, MemRefType) for operand in op.operands):
            fix = "export the model as linalg-on-tensors, before any bufferization"
            raise op.error("is supported on tensors only", fix=fix, kind=UnsupportedError)
    if found:
        rewrite_once(module, Rules(ATTENTION, LOOPS, SORTING))
