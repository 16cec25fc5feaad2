"""What is known of the parts that tiling and slicing cut from a tensor."""

from terrace.analysis.shapes import Size
from terrace.dialects import affine, tensor
from terrace.ir import AnyValue, Value
from terrace.ir.affine import Const


def possible_sizes(size: Size) -> frozenset[int] | None:
    """The few values that a size can have, if known: a tile is whole, or the ragged last one."""
    if isinstance(size, int):
        return frozenset([size])
    if not isinstance(size, Value) or not isinstance(op := size.owner, affine.Min):
        return None
    match sorted(op.map.results, key=lambda expr: not isinstance(expr, Const)):
        case [Const(tile), left] if tile > 0:
            terms, total = left.linear
            if all(factor % tile == 0 for factor in terms.values()):
                return frozenset([tile, total % tile])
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


def is_part_of_tensor(value: AnyValue) -> bool:
    """Whether `value` is a slice, perhaps reshaped, so that its buffer may have gaps."""
    while isinstance(value.owner, tensor.ExpandShape | tensor.CollapseShape):
        value = value.owner.src
    return isinstance(value.owner, tensor.ExtractSlice)
