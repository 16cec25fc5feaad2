"""Cutting a tile's transfer into the boxes that the copy engine (TMA) moves."""

from collections.abc import Sequence

from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, gpu, memref, nvgpu, vector
from terrace.dialects.mixed import Index, Slice
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim, as_expr
from terrace.ir.types import DYNAMIC, MemRefType, StridedLayout, UnrankedMemRefType, VectorType
from terrace.transforms.gpu.build import WORKGROUP
from terrace.transforms.gpu.marks import PANEL, TILE
from terrace.transforms.indices import add, apply

Transfer = vector.TransferRead | vector.TransferWrite
BARRIER_ROOM = 2048
"""Bytes of shared memory that are kept for barriers, which are not workgroup buffers."""
_LONGEST_BOX = 256


def panel_width(type: MemRefType | VectorType) -> int:
    return PANEL // (element_bytes(type.element) or 1)


def is_in_boxes(op: Transfer, type: VectorType, launch: gpu.Launch) -> bool:
    """Whether a transfer is marked as a tile's, and boxes of a buffer of the host's make it up."""
    dims = list(op.permutation_map.positions or ())
    return (
        TILE in op.attributes
        and isinstance(op.base.type, MemRefType)
        and not launch.defines(op.base)
        and not op.mask
        and type.rank == len(dims) == 2
        and dims[1] == len(op.indices) - 1
        and type.shape[0] in range(16, _LONGEST_BOX + 1, 16)
        and type.shape[1] % panel_width(type) == 0
    )


class Boxes:
    """Boxes of `rows` rows of one panel, along the dimensions of a transfer like `model`."""

    def __init__(self, b: Builder, model: Transfer, rows: int) -> None:
        type = model.base.typed(MemRefType).type
        self._dim, self.width = min(model.permutation_map.results[0].dims), panel_width(type)
        outer = (rows if dim == self._dim else 1 for dim in range(type.rank - 1))
        self._shape = *outer, self.width
        whole = b.add(memref.Cast(model.base, UnrankedMemRefType(type.element, type.space))).result
        described = nvgpu.descriptor_type(MemRefType(self._shape, type.element, None, WORKGROUP))
        sizes = [arith.constant(b, size) for size in self._shape]
        self.descriptor = b.add(nvgpu.TmaCreateDescriptor(whole, sizes, described)).result

    def coordinates(self, b: Builder, op: Transfer, row: Index, column: Index) -> list[AnyValue]:
        """Of the box that starts at this element of the transfer's vector, innermost first."""
        shifts = {self._dim: row, len(op.indices) - 1: column}
        moved = [add(b, index, shifts.get(dim, 0)) for dim, index in enumerate(op.indices)]
        return [arith.as_value(b, index) for index in reversed(moved)]

    def view(self, b: Builder, buffer: AnyValue, at: Sequence[Index]) -> AnyValue:
        """The box that starts at this element of a buffer in shared memory."""
        type = buffer.typed(MemRefType).type
        steps = type.strided.strides
        offset = apply(b, as_expr(sum(Dim(i) * step for i, step in enumerate(steps))), at)
        strides = *[steps[-2]] * (len(self._shape) - 1), 1
        part = Slice((arith.as_value(b, offset),), self._shape, strides)
        box = MemRefType(self._shape, type.element, StridedLayout(strides, DYNAMIC), type.space)
        return b.add(memref.ReinterpretCast(buffer, *part.fields(), box)).result
