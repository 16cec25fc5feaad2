"""Where the sizes of tensors and buffers come from.

`trace` follows a dimension up through the ops that define it, and changes no IR. It assumes a valid
program: sizes that an op requires to agree are taken to agree.
"""

from typing import Literal, NamedTuple

from terrace.dialects import bufferization, linalg, memref, scf, tensor, vector
from terrace.dialects.arith import constant_int
from terrace.dialects.mixed import Index, mix
from terrace.ir import AnyValue, Block, Value
from terrace.ir.affine import Dim
from terrace.ir.types import DYNAMIC, RankedTensorType, ShapedType


class Extent(NamedTuple):
    """The size of one dimension of a tensor or a buffer."""

    value: AnyValue
    dim: int


class Combined(NamedTuple):
    """A sum or a product of sizes, which have not been traced yet."""

    operator: Literal["+", "*"]
    parts: tuple[Index | Extent, ...]


Size = Index | Extent | Combined


def trace(size: Size) -> Size:
    """The earliest thing that `size` is known to equal. It is available wherever `size` is."""
    while True:
        if isinstance(size, Value):
            if (number := constant_int(size)) is not None:
                return number
            op = size.owner
            if not isinstance(op, tensor.Dim | memref.Dim) or (extent := measured(op)) is None:
                return size
            size = extent
        if not isinstance(size, Extent):
            return size
        if (static := size.value.typed(ShapedType).type.shape[size.dim]) != DYNAMIC:
            return static
        if (earlier := _step(*size)) is None:
            return size
        size = earlier


def measured(op: tensor.Dim | memref.Dim) -> Extent | None:
    """What a `dim` op asks for, if that is known before the program runs."""
    dim, type = constant_int(op.index), op.source.type
    if dim is not None and isinstance(type, ShapedType) and 0 <= dim < type.rank:
        return Extent(op.source, dim)
    return None


def same_size(x: Size, y: Size) -> bool:
    """Whether two sizes, or any two indices, are certainly equal."""
    return x == y or trace(x) == trace(y)


def loop_extents(op: linalg.Structured) -> list[list[Extent]]:
    """For each loop, the operand dimensions that must equal its trip count, static ones first."""
    extents: list[list[Extent]] = [[] for _ in op.iterators]
    for operand, map in zip(op.operands, op.maps, strict=True):
        for dim, result in enumerate(map.results):
            if isinstance(result, Dim):
                is_static = operand.typed(ShapedType).type.shape[dim] != DYNAMIC
                found = extents[result.position]
                found.insert(0 if is_static else len(found), Extent(operand, dim))
    return extents


def _step(value: AnyValue, dim: int) -> Size | None:
    if (like := _shaped_like(value)) is not None:
        return Extent(like, dim)
    shape = value.typed(ShapedType).type.shape
    match op := value.owner:
        case tensor.Empty() | tensor.Splat() | memref.Allocation() | bufferization.AllocTensor():
            return mix(shape, op.dynamic_sizes)[dim]
        case tensor.Generate():
            return mix(shape, op.dynamic_extents)[dim]
        case memref.View():
            return mix(shape, op.sizes)[dim]
        case tensor.ExtractSlice() | memref.SubView() | memref.ReinterpretCast():
            kept = op.slice.kept_dims(shape)
            return None if kept is None else op.slice.sizes[kept[dim]]
        case tensor.ExpandShape() | memref.ExpandShape():
            return op.sizes[dim]
        case tensor.CollapseShape() | memref.CollapseShape():
            parts = tuple(Extent(op.src, inner) for inner in op.reassociation[dim])
            return parts[0] if len(parts) == 1 else Combined("*", parts)
        case tensor.Pad():
            low, high = mix(op.static_low, op.low)[dim], mix(op.static_high, op.high)[dim]
            same = Extent(op.source, dim)
            return same if low == high == 0 else Combined("+", (low, same, high))
        case tensor.Concat():
            parts = tuple(Extent(part, dim) for part in op.inputs)
            return Combined("+", parts) if dim == op.dim else parts[0]
        case _:
            return _around_control_flow(value, dim)


def _shaped_like(value: AnyValue) -> AnyValue | None:
    """An operand of the op that defines `value`, which always has the same shape."""
    match op := value.owner:
        case linalg.Structured():
            return [x for x in op.outputs if isinstance(x.type, RankedTensorType)][value.index]
        case tensor.Insert() | tensor.InsertSlice() | bufferization.MaterializeInDestination():
            like = op.dest
        case vector.TransferWrite():
            like = op.base
        case bufferization.AllocTensor():
            like = op.copy
        case (
            tensor.Cast()
            | memref.Cast()
            | bufferization.ToTensor()
            | bufferization.ToBuffer()
            | bufferization.Clone()
            | memref.AssumeAlignment()
            | memref.MemorySpaceCast()
        ):
            like = op.operands[0]
        case scf.Forall():
            like = op.outputs[value.index]
        case Block(parent=scf.Forall() as loop):
            like = loop.outputs[value.index - loop.rank]
        case _:
            return None
    return like if like and isinstance(like.type, ShapedType) else None


def _around_control_flow(value: AnyValue, dim: int) -> Size | None:
    match op := value.owner:
        case scf.For():
            init = _unchanged_init(op, value.index)
        case Block(parent=scf.For() as loop):
            init = _unchanged_init(loop, value.index - 1)
        case scf.If():
            init = _common_origin(op, value.index)
        case _:
            return None
    return None if init is None else Extent(init, dim)


def _origin(value: AnyValue, block: Block) -> AnyValue:
    """Follow a value of unchanged shape back to an argument of `block`, or out of it."""
    while value.block is block and (op := value.producer) is not None:
        if isinstance(op, scf.For):
            earlier = _unchanged_init(op, value.index)
        elif isinstance(op, scf.If):
            earlier = _common_origin(op, value.index)
        else:
            earlier = _shaped_like(value)
        if earlier is None:
            break
        value = earlier
    return value


def _unchanged_init(loop: scf.For, position: int) -> AnyValue | None:
    """The first value of a carried tensor or buffer, if no trip changes its shape."""
    body = loop.body.entry
    if not isinstance(body.last, scf.Yield):  # Still being built.
        return None
    unchanged = _origin(body.last.yielded[position], body) is body.arguments[position + 1]
    return loop.inits[position] if unchanged else None


def _common_origin(op: scf.If, position: int) -> AnyValue | None:
    first, second = (_origin(r.entry.terminator.operands[position], r.entry) for r in op.regions)
    return first if first is second else None
