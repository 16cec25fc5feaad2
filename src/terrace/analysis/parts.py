"""What is known of the parts that tiling and slicing cut from a tensor."""

import math

from terrace.analysis.shapes import Size
from terrace.dialects import affine, tensor
from terrace.ir import AnyValue, Value
from terrace.ir.affine import Const
from terrace.ir.types import RankedTensorType, refines


def possible_sizes(size: Size) -> frozenset[int] | None:
    """The few values that a size can have, if known: as when a tile is whole or the last."""
    if isinstance(size, int):
        return frozenset([size])
    if not isinstance(size, Value) or not isinstance(op := size.owner, affine.Min):
        return None
    match sorted(op.map.results, key=lambda expr: not isinstance(expr, Const)):
        case [Const(tile), left] if tile > 0:
            terms, total = left.linear
            step = math.gcd(*terms.values())
            if step % tile == 0:
                return frozenset([tile, total % tile])
            if step > 1:
                return frozenset([tile, *range(total % step, tile, step)])
        case _:
            pass
    return None


def size_bound(size: Size) -> int | None:
    """A constant that a size never exceeds."""
    if isinstance(size, int):
        return size
    if not isinstance(size, Value) or not isinstance(op := size.owner, affine.Min):
        return None
    return min((expr.value for expr in op.map.results if isinstance(expr, Const)), default=None)


def before_cast(value: AnyValue) -> AnyValue:
    """`value`, or its source if it is a cast that only forgets sizes."""
    if isinstance(op := value.owner, tensor.Cast):
        known, vague = op.source.type, op.result.type
        if isinstance(known, RankedTensorType) and isinstance(vague, RankedTensorType):
            only_sizes = refines(known.shape, vague.shape) and known.encoding == vague.encoding
            return op.source if only_sizes else value
    return value


def _slice_behind(value: AnyValue) -> tensor.ExtractSlice | None:
    """The slice that `value` is, perhaps reshaped."""
    while isinstance(op := value.owner, tensor.ExpandShape | tensor.CollapseShape | tensor.Cast):
        value = op.operands[0]
    return op if isinstance(op, tensor.ExtractSlice) else None


def is_part_of_tensor(value: AnyValue) -> bool:
    """Whether `value` is a slice, perhaps reshaped, so that its buffer may have gaps."""
    return _slice_behind(value) is not None


def has_gaps_in_rows(value: AnyValue) -> bool:
    """Whether `value` is a slice whose last dimension skips elements, as a matrix's column does."""
    if (op := _slice_behind(value)) is None:
        return False
    dims = list(zip(op.static_sizes, op.static_strides, op.source.type.shape, strict=True))
    size, stride, _ = next((dim for dim in reversed(dims) if dim[2] != 1), (0, 1, 1))
    return size == 1 or stride != 1
