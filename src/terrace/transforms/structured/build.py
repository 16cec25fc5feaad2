"""Building reshapes and generic ops."""

from collections.abc import Callable, Sequence

from terrace.analysis.nests import Access, accesses
from terrace.analysis.parts import possible_sizes
from terrace.analysis.shapes import Extent, Size, trace
from terrace.dialects import arith, linalg, tensor
from terrace.dialects.mixed import Index, Reassociation, dynamic_part, static_part
from terrace.ir import AnyValue, Block, Builder, Region, Value
from terrace.ir.affine import AffineMap, Dim, Expr
from terrace.ir.types import RankedTensorType, Type, dynamic_product, element_type
from terrace.transforms.indices import apply, materialize, sizes_of, typed_sizes


def trip_counts(b: Builder, op: linalg.Generic) -> list[Index]:
    """Each loop's trip count, from the operand that says most about it."""
    found: list[list[Size]] = [[] for _ in op.iterators]
    for value, each in accesses(op):
        for dim, expr in enumerate(each.results):
            if isinstance(expr, Dim):
                found[expr.position].append(trace(Extent(value, dim)))

    def vagueness(size: Size) -> tuple[bool, ...]:
        return not isinstance(size, int), possible_sizes(size) is None, not isinstance(size, Value)

    return [materialize(b, min(sizes, key=vagueness)) for sizes in found]


def empty(b: Builder, sizes: Sequence[Index], element: Type) -> AnyValue:
    return b.add(tensor.Empty.of(sizes, element)).result


def empty_like(b: Builder, value: AnyValue) -> AnyValue:
    return empty(b, declared_sizes(b, value), element_type(value.type))


def collapse(b: Builder, value: AnyValue, groups: Reassociation) -> AnyValue:
    type = value.typed(RankedTensorType).type
    if len(groups) == type.rank:
        return value
    shape = [1] * len(groups)
    for position, group in enumerate(groups):
        for dim in group:
            shape[position] = dynamic_product(shape[position], type.shape[dim])
    return b.add(tensor.CollapseShape(value, groups, type.with_shape(shape))).result


def expand(b: Builder, value: AnyValue, groups: Reassociation, sizes: Sequence[Index]) -> AnyValue:
    type = value.typed(RankedTensorType).type
    if len(sizes) == type.rank:
        return value
    shape = static_part(sizes)
    op = tensor.ExpandShape(value, dynamic_part(sizes), shape, groups, type.with_shape(shape))
    return b.add(op).result


def declared_sizes(b: Builder, value: AnyValue) -> list[Index]:
    return typed_sizes(b, sizes_of(b, value), value.typed(RankedTensorType).type.shape)


def generic(
    b: Builder,
    ins: Sequence[Access],
    outs: Sequence[Access],
    iterators: Sequence[str],
    body: Region | Callable[[Builder, Sequence[AnyValue]], Sequence[AnyValue]],
) -> linalg.Generic:
    """Add a generic op. `body` is a region, or builds one from the operands' elements."""
    if not isinstance(body, Region):
        block = Block(element_type(access.value.type) for access in (*ins, *outs))
        inner = b.inside(block)
        inner.add(linalg.Yield(body(inner, block.arguments)))
        body = Region(block)
    op = linalg.Generic(
        [access.value for access in ins],
        [access.value for access in outs],
        body,
        [access.value.type for access in outs],
        tuple(access.map for access in (*ins, *outs)),
        tuple(iterators),
    )
    return b.add(op)


def copy(b: Builder, source: Access, dest: Access) -> linalg.Generic:
    iterators = [linalg.PARALLEL] * dest.map.dims
    return generic(b, [source], [dest], iterators, lambda _, elements: elements[:1])


def fill(b: Builder, scalar: AnyValue, dest: AnyValue) -> AnyValue:
    out = whole(dest)
    op = generic(b, [], [out], [linalg.PARALLEL] * out.map.dims, lambda _, __: [scalar])
    return op.results[0]


def whole(value: AnyValue) -> Access:
    return Access(value, AffineMap.identity(value.typed(RankedTensorType).type.rank))


def replace_indices(body: Region, exprs: Sequence[Expr], outer: Sequence[Index] = ()) -> None:
    """Turn each `linalg.index i` into `exprs[i]`, over `outer` and then the new loops."""
    for index in [found for op in body.entry for found in op.find(linalg.LoopIndex)]:
        index.replace([loop_expression(Builder.before(index), exprs[index.dim], outer)])


def loop_expression(b: Builder, expr: Expr, outer: Sequence[Index] = ()) -> AnyValue:
    """Inside a body, compute `expr`, whose dimensions are `outer` and then the loops."""
    indices = list(outer)
    for dim in range(len(outer), max(expr.dims, default=0) + 1):
        indices.append(b.add(linalg.LoopIndex(dim - len(outer))).result if dim in expr.dims else 0)
    return arith.as_value(b, apply(b, expr, indices))
