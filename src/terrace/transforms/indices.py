"""Building index arithmetic, sizes and loop nests. What is known stays a Python number."""

from collections.abc import Callable, Sequence

from terrace.analysis.shapes import Combined, Extent, Size, trace
from terrace.dialects import affine, arith, memref, scf, tensor
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Region, Value
from terrace.ir.affine import AffineMap, Const, Dim, Expr, as_expr
from terrace.ir.types import DYNAMIC, INDEX, MemRefType, RankedTensorType, ShapedType

Bounds = tuple[Index, Index, Index]
"""A loop's lower bound, upper bound and step."""


def folded(index: Index) -> Index:
    """A constant as a number. Not the least of all, which in a list of numbers means `?`."""
    number = arith.constant_int(index)
    return index if number is None or number == DYNAMIC else number


def _wrapped(b: Builder, number: int) -> Index:
    """What 64 bits keep of a number, in the form that `folded` would give."""
    number = (number + 2**63) % 2**64 - 2**63
    return arith.constant(b, number) if number == DYNAMIC else number


def apply(b: Builder, expr: Expr, operands: Sequence[Index]) -> Index:
    """The value of an expression over dimensions, each of which stands for one of `operands`."""
    operands = [folded(x) for x in operands]
    used = (operands[dim] for dim in sorted(expr.dims))
    values = list(dict.fromkeys(x for x in used if isinstance(x, Value)))
    dims = {value: Dim(position) for position, value in enumerate(values)}
    match expr.substitute([dims.get(x, 0) if isinstance(x, Value) else x for x in operands]):
        case Const(value=number):
            return _wrapped(b, number)
        case Dim(position=position):
            return values[position]
        case rest:
            return b.add(affine.Apply(AffineMap.of(len(values), [rest]), values)).result


def add(b: Builder, *terms: Index) -> Index:
    return apply(b, as_expr(sum(map(Dim, range(len(terms))))), terms)


def multiply(b: Builder, *factors: Index) -> Index:
    product: Index = 1
    for factor in map(folded, factors):
        if not isinstance(factor, Value):
            product = apply(b, Dim(0) * factor, [product])
        elif not isinstance(product, Value):
            product = apply(b, Dim(0) * product, [factor])
        else:
            product = b.add(arith.MulI(product, factor)).result
    return product


def _binary(
    kind: type[arith.Binary], fold: Callable[[int, int], int], neutral: int | None = None
) -> Callable[[Builder, Index, Index], Index]:
    """`neutral` is the right operand that changes nothing."""

    def build(b: Builder, x: Index, y: Index) -> Index:
        left, right = arith.constant_int(x), arith.constant_int(y)
        if left is not None and right is not None and (right or not divides):
            return _wrapped(b, fold(left, right))
        if neutral is not None and right == neutral:
            return x
        return b.add(kind(arith.as_value(b, x), arith.as_value(b, y))).result

    divides = issubclass(kind, arith.Division)
    return build


subtract = _binary(arith.SubI, lambda x, y: x - y, 0)
maximum = _binary(arith.MaxSI, max)
minimum = _binary(arith.MinSI, min)
ceil_divide = _binary(arith.CeilDivSI, lambda x, y: -(-x // y), 1)
_quotient = _binary(arith.DivUI, lambda x, y: x // y, 1)
_ceil_quotient = _binary(arith.CeilDivUI, lambda x, y: -(-(x % 2**64) // y), 1)
_remainder = _binary(arith.RemUI, lambda x, y: x % y)


def unravel(b: Builder, number: Index, sizes: Sequence[Index]) -> list[Index]:
    """The indices of the element that comes `number`-th in row-major order."""
    inner: list[Index] = []
    for size in reversed(sizes[1:]):
        inner.append(_remainder(b, number, size))
        number = _quotient(b, number, size)
    return [number, *reversed(inner)] if sizes else []


def materialize(b: Builder, size: Size) -> Index:
    """Add what computes a size, without tracing it further."""
    if isinstance(size, Combined):
        parts = [materialize(b, part) for part in size.parts]
        return add(b, *parts) if size.operator == "+" else multiply(b, *parts)
    if not isinstance(size, Extent):
        return size
    if isinstance(static := trace(size), int):
        return static
    kind = tensor.Dim if isinstance(size.value.type, RankedTensorType) else memref.Dim
    return b.add(kind(size.value, arith.constant(b, size.dim))).result


def size_of(b: Builder, value: AnyValue, dim: int) -> Index:
    """One size of a tensor or a buffer, taken from where it was first known."""
    return materialize(b, trace(Extent(value, dim)))


def sizes_of(b: Builder, value: AnyValue) -> list[Index]:
    return [size_of(b, value, dim) for dim in range(value.typed(ShapedType).type.rank)]


def typed_sizes(b: Builder, sizes: Sequence[Index], shape: Sequence[int]) -> list[Index]:
    """`sizes`, as constants just where `shape` has them, so that they rebuild that shape."""
    pairs = zip(sizes, shape, strict=True)
    return [arith.as_value(b, size) if n == DYNAMIC else n for size, n in pairs]


def metadata(b: Builder, buffer: AnyValue) -> memref.ExtractStridedMetadata:
    """Add the op that gives a buffer's allocation, offset, sizes and strides."""
    type = buffer.typed(MemRefType).type
    types = [MemRefType((), type.element, None, type.space), *[INDEX] * (1 + 2 * type.rank)]
    return b.add(memref.ExtractStridedMetadata.create([buffer], [1], types))


def ends(
    b: Builder, offset: Index, sizes: Sequence[Index], strides: Sequence[Index]
) -> tuple[Index, Index]:
    """The positions of the lowest and the highest element of a view that has some."""
    reaches = [multiply(b, add(b, n, -1), s) for n, s in zip(sizes, strides, strict=True)]
    low = add(b, offset, *(minimum(b, reach, 0) for reach in reaches))
    high = add(b, offset, *(maximum(b, reach, 0) for reach in reaches))
    return low, high


def bounds_of(loop: scf.Forall | scf.Parallel) -> Sequence[Bounds]:
    if isinstance(loop, scf.Forall):
        return loop.bounds
    return list(zip(loop.lower, loop.upper, loop.steps, strict=True))


def trip_count(b: Builder, bounds: Bounds) -> Index:
    """Never negative: two empty ranges must not multiply to a positive number of trips."""
    lower, upper, step = bounds
    if folded(lower) == 0:
        return maximum(b, ceil_divide(b, upper, step), 0)
    distance = subtract(b, maximum(b, upper, lower), lower)  # It may need all 64 bits.
    return _ceil_quotient(b, distance, step)


def loop_nest(b: Builder, bounds: Sequence[Bounds]) -> tuple[Builder, list[AnyValue]]:
    """Add empty `scf.for` loops. Give a builder for the innermost body, and the indices."""
    values = {bound: arith.as_value(b, bound) for loop in bounds for bound in loop}
    indices: list[AnyValue] = []
    for lower, upper, step in bounds:
        block = Block([INDEX])
        b.add(scf.For(values[lower], values[upper], values[step], (), Region(block)))
        b = Builder.before(b.inside(block).add(scf.Yield()))
        indices += block.arguments
    return b, indices
