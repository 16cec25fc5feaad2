"""Rules that spell every way to compute a tensor as `linalg.generic`."""

from collections.abc import Sequence

from terrace.analysis.nests import Access, accesses, is_number, is_on_tensors
from terrace.analysis.parts import before_cast
from terrace.dialects import arith, linalg, tensor
from terrace.dialects.linalg.structured import shape_of
from terrace.dialects.mixed import Index, Slice, mix, static_part
from terrace.ir import AnyValue, Builder, Effects, Operation, Region
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.rewrite import Rules
from terrace.ir.types import DYNAMIC, RankedTensorType
from terrace.transforms.indices import apply, size_of, sizes_of, typed_sizes
from terrace.transforms.structured import build
from terrace.transforms.structured.loops import without_units

GENERALIZE = Rules()


@GENERALIZE.rule(linalg.Structured)
def generalize(op: linalg.Structured, b: Builder) -> Sequence[AnyValue] | None:
    """A named op is the generic op with its maps and body."""
    if isinstance(op, linalg.Generic) or not is_on_tensors(op):
        return None
    operands, iterators, count = accesses(op), op.iterators, len(op.inputs)
    block = op.body.entry
    for output in op.outputs[len(block.arguments) - count :]:
        block.add_argument(output.type.element)  # Some named bodies leave their outputs out.
    return build.generic(b, operands[:count], operands[count:], iterators, op.body.take()).results


def _is_plain(op: Operation, type: RankedTensorType) -> bool:
    pure = op.all_effects() in Effects.PARTIAL | Effects.FAULT
    return pure and type.encoding is None and is_number(type.element)


def _generated(b: Builder, body: Region, dest: AnyValue, dims: Sequence[int | None]) -> AnyValue:
    """Run `body` at each element; `dims` gives the loop, if any, for each of its indices."""

    def element(b: Builder, _: Sequence[AnyValue]) -> Sequence[AnyValue]:
        indices = [
            arith.constant(b, 0) if d is None else b.add(linalg.LoopIndex(d)).result for d in dims
        ]
        return b.inline(body.entry, indices)

    out = build.whole(dest)
    return build.generic(b, [], [out], [linalg.PARALLEL] * out.map.dims, element).results[0]


@GENERALIZE.rule(tensor.Generate)
def generalize_generate(op: tensor.Generate, b: Builder) -> AnyValue | None:
    type = op.result.type
    if not _is_plain(op, type) or op.find(linalg.Structured):
        return None
    dest = build.empty(b, mix(type.shape, op.dynamic_extents), type.element)
    return _generated(b, op.body, dest, range(type.rank))


@GENERALIZE.rule(tensor.Splat)
def generalize_splat(op: tensor.Splat, b: Builder) -> AnyValue | None:
    type = op.result.type
    if not _is_plain(op, type):
        return None
    return build.fill(b, op.input, build.empty(b, mix(type.shape, op.dynamic_sizes), type.element))


@GENERALIZE.rule(tensor.Pad)
def generalize_pad(op: tensor.Pad, b: Builder) -> AnyValue | None:
    """pad(x) is the padding everywhere, with x written over the middle."""
    type = op.result.type
    low, high = mix(op.static_low, op.low), mix(op.static_high, op.high)
    crops = any(isinstance(width, int) and width < 0 for width in (*low, *high))
    # The body will also run where x goes, so it must be harmless there.
    if crops or op.all_effects() or not _is_plain(op, type) or op.find(linalg.Structured):
        return None
    inner = sizes_of(b, op.source)
    total = Dim(0) + Dim(1) + Dim(2)
    sizes = [apply(b, total, each) for each in zip(low, inner, high, strict=True)]
    pairs = zip(type.shape, shape_of(before_cast(op.source).type), strict=True)
    dest, kept, sizes = _destination(b, type, sizes, keep_units=(1, DYNAMIC) in pairs)
    dims = [kept.index(dim) if dim in kept else None for dim in range(type.rank)]
    padded = write_into(b, op.source, _generated(b, op.region, dest, dims), low, kept)
    return build.expand(b, padded, without_units(type.shape), sizes)


@GENERALIZE.rule(tensor.Concat)
def generalize_concat(op: tensor.Concat, b: Builder) -> AnyValue | None:
    """concat(x, y) is x and y written side by side."""
    type = op.result.type
    if not _is_plain(op, type):
        return None
    edges: list[Index] = [0]
    for part in op.inputs:
        edges.append(apply(b, Dim(0) + Dim(1), [edges[-1], size_of(b, part, op.dim)]))
    sizes = sizes_of(b, op.inputs[0])
    sizes[op.dim] = edges[-1]
    keep_units = type.shape[op.dim] == 1 and not all(part.type.is_static for part in op.inputs)
    dest, kept, sizes = _destination(b, type, sizes, keep_units)
    for part, edge in zip(op.inputs, edges, strict=False):
        if 0 not in part.type.shape:
            offsets = [edge if dim == op.dim else 0 for dim in range(type.rank)]
            dest = write_into(b, part, dest, offsets, kept)
    return build.expand(b, dest, without_units(type.shape), sizes)


def _destination(
    b: Builder, type: RankedTensorType, sizes: Sequence[Index], keep_units: bool
) -> tuple[AnyValue, list[int], list[Index]]:
    """An empty `type` without its unit dimensions, the dimensions kept, and all the sizes.

    Unit dimensions must stay where a part that is written there may have size 0.
    """
    typed = typed_sizes(b, sizes, type.shape)
    kept = [dim for dim, size in enumerate(type.shape) if size != 1 or keep_units]
    return build.empty(b, [typed[dim] for dim in kept], type.element), kept, typed


def _overhangs(part: Slice, shape: Sequence[int]) -> bool:
    """Whether a dense slice passes the end of a tensor, whatever the dynamic numbers are."""
    boxes = zip(static_part(part.offsets), static_part(part.sizes), shape, strict=True)
    return any(n != DYNAMIC and max(start, 0) + max(size, 0) > n for start, size, n in boxes)


def write_into(
    b: Builder, source: AnyValue, dest: AnyValue, offsets: Sequence[Index], kept: Sequence[int]
) -> AnyValue:
    """Copy `source` into a slice by a generic op, with which its producer can later fuse."""
    source = before_cast(source)
    sizes = build.declared_sizes(b, source)
    shape = static_part(sizes)
    if 0 in shape:
        return dest
    part = Slice.dense([offsets[dim] for dim in kept], [sizes[dim] for dim in kept])
    if _overhangs(part, shape_of(dest.type)):
        return dest  # Its sizes fail their check at run time, and must not make invalid IR now.
    wide = [dim for dim in kept if shape[dim] != 1]
    window = b.add(tensor.ExtractSlice.of(dest, part, [shape[dim] for dim in wide])).result
    indices = [Dim(wide.index(dim)) if dim in wide else 0 for dim in range(len(shape))]
    read = Access(source, AffineMap.of(len(wide), indices))
    copied = build.copy(b, read, build.whole(window)).results[0]
    return b.add(tensor.InsertSlice(copied, dest, *part.fields())).result
