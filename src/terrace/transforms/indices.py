"""Building index arithmetic that is already folded: what is known stays a Python number."""

from collections.abc import Sequence

from terrace.analysis.shapes import Combined, Extent, Size, trace
from terrace.dialects import affine, arith, memref, tensor
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Value
from terrace.ir.affine import AffineMap, Const, Dim, Expr, as_expr
from terrace.ir.types import RankedTensorType, ShapedType


def folded(index: Index) -> Index:
    number = arith.constant_int(index)
    return index if number is None else number


def apply(b: Builder, expr: Expr, operands: Sequence[Index]) -> Index:
    """The value of an expression over dimensions, each of which stands for one of `operands`."""
    operands = [folded(x) for x in operands]
    used = (operands[dim] for dim in sorted(expr.dims))
    values = list(dict.fromkeys(x for x in used if isinstance(x, Value)))
    dims = {value: Dim(position) for position, value in enumerate(values)}
    match expr.substitute([dims.get(x, 0) if isinstance(x, Value) else x for x in operands]):
        case Const(value=number):
            return number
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
