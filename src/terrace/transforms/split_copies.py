"""A big copy becomes a parallel loop of smaller ones, since one core cannot fill the memory bus."""

from terrace.analysis.provenance import Provenance, element_bytes
from terrace.dialects import arith, memref, scf
from terrace.dialects.mixed import Index, Slice, dynamic_part, static_part
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import INDEX, MemRefType, StridedLayout
from terrace.transforms.indices import ceil_divide, maximum, minimum, multiply, sizes_of, subtract

PIECE_BYTES = 256 * 1024
"""Enough that handing a piece to a worker costs little beside copying it."""


def split_copy(copy: memref.Copy, provenance: Provenance) -> scf.Forall | None:
    """Replace a copy that may be big by a loop over its pieces, if its buffers cannot overlap."""
    buffers = [copy.source, copy.target]
    types = [buffer.type for buffer in buffers if isinstance(buffer.type, MemRefType)]
    if len(types) < 2 or not all(isinstance(t.layout, StridedLayout | None) for t in types):
        return None
    width = element_bytes(types[0].element)
    if not width or any(t.is_static and t.size * width < 2 * PIECE_BYTES for t in types):
        return None
    if not provenance.independent(copy.source, copy.target):
        return None

    b = Builder.before(copy)
    if types[0].rank > 1 and all(type.layout is None for type in types):
        buffers = [_flattened(b, buffer) for buffer in buffers]
    model = max(buffers, key=lambda buffer: buffer.typed(MemRefType).type.is_static)
    sizes = sizes_of(b, model)
    rank = len(sizes)
    # A step is 1 in the outer dimensions, whose slices fill a piece, and covers the inner ones.
    slices = [maximum(b, multiply(b, *sizes[axis + 1 :]), 1) for axis in range(rank)]
    steps = [ceil_divide(b, PIECE_BYTES // width, elements) for elements in slices]

    block = Block([INDEX] * rank)
    dynamic, zeros = (dynamic_part(sizes), dynamic_part(steps)), (0,) * rank
    static = static_part(sizes), static_part(steps)
    loop = b.add(scf.Forall((), *dynamic, zeros, *static, (), Region(block)))
    b = b.inside(block)
    spans = [_span(b, *axis) for axis in zip(block.arguments, sizes, steps, strict=True)]
    piece = Slice.dense([offset for offset, _ in spans], [size for _, size in spans])
    source, target = (b.add(memref.SubView.of(each, piece, range(rank))) for each in buffers)
    b.add(memref.Copy(source.result, target.result))
    b.add(scf.InParallel(Region(Block())))
    copy.erase()
    return loop


def _flattened(b: Builder, buffer: AnyValue) -> AnyValue:
    type = buffer.typed(MemRefType).type
    groups = (tuple(range(type.rank)),)
    return b.add(memref.CollapseShape(buffer, groups, type.with_shape([type.size]))).result


def _span(b: Builder, start: AnyValue, size: Index, step: Index) -> tuple[Index, Index]:
    """The offset and the size of a piece in one dimension."""
    known_size, known_step = arith.constant_int(size), arith.constant_int(step)
    if known_size is not None and known_step is not None and known_step >= known_size:
        return 0, known_size
    if known_step == 1 or (known_step and known_size and known_size % known_step == 0):
        return start, known_step
    return start, minimum(b, subtract(b, size, start), step)
