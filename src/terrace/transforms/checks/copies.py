"""Copies by DMA, and a warp's loads and stores of matrices, stay inside their buffers."""

from collections.abc import Sequence

from terrace.dialects import gpu, memref, nvgpu
from terrace.ir import AnyValue
from terrace.ir.types import VectorType
from terrace.transforms.checks.guard import Guard, checks
from terrace.transforms.checks.vectors import consecutive, names_a_row, place
from terrace.transforms.indices import add


def _element(base: AnyValue, indices: Sequence[AnyValue], g: Guard) -> None:
    for dim, index in enumerate(indices):
        g.inside(index, base, dim)


@checks(memref.DmaStart)
def transfer(op: memref.DmaStart, g: Guard) -> None:
    """Upstream leaves open which side the strides are for, so neither is held to them."""
    _element(op.tag, op.tag_indices, g)
    consecutive(op.source, op.source_indices, op.count, g)
    consecutive(op.target, op.target_indices, op.count, g)


@checks(memref.DmaWait)
def wait(op: memref.DmaWait, g: Guard) -> None:
    _element(op.tag, op.tag_indices, g)


@checks(nvgpu.AsyncCopy)
def asynchronous_copy(op: nvgpu.AsyncCopy, g: Guard) -> None:
    if op.source_elements:
        message = f"is to read more than the {op.dstElements} elements that it copies; read fewer"
        g.below(op.source_elements, op.dstElements + 1, message)
    consecutive(op.source, op.source_indices, op.source_elements or op.dstElements, g)
    consecutive(op.target, op.target_indices, op.dstElements, g)


@checks(gpu.LoadMatrix, gpu.StoreMatrix)
def matrix(op: gpu.LoadMatrix | gpu.StoreMatrix, g: Guard) -> None:
    """Its rows are `leadDimension` apart, whatever the buffer's own are."""
    rows, columns, *_ = op.matrix(op.result if isinstance(op, gpu.LoadMatrix) else op.value)
    rows, columns = (columns, rows) if op.transpose else (rows, columns)
    packed = cell.size if isinstance(cell := op.memref.type.element, VectorType) else 1
    first, holds = place(op.memref, op.indices, g), names_a_row(op.memref, op.indices, g)
    last = add(g.b, first, ((rows - 1) * op.leadDimension + columns - 1) // packed)
    message = f"is out of bounds of {op.memref.type}; keep the whole matrix inside it"
    inside = g.allocated(g.allocations.bounds(g.b, op.memref), first, last)
    g.insist(g.all(*holds, inside), message)
