"""Dropping, merging and splitting a generic op's loops, by reshaping its operands.

Each primitive adds a new op before the old one, takes the old one's body, and returns the values
that replace the old results.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

from terrace.analysis.nests import Access, accesses, loop_sizes
from terrace.analysis.parts import is_part_of_tensor
from terrace.dialects import linalg, tensor
from terrace.dialects.mixed import Index, Reassociation, Slice
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Const, Dim, Expr
from terrace.ir.types import DYNAMIC, RankedTensorType
from terrace.transforms.structured import build


@lru_cache(1024)
def without_units(shape: tuple[int, ...]) -> Reassociation:
    """The grouping that folds each dimension of size 1 into a neighbour."""
    starts = [dim for dim, size in enumerate(shape) if size != 1]
    edges = [0, *starts[1:], len(shape)] if starts else []
    return tuple(tuple(range(a, z)) for a, z in pairwise(edges))


def _crop_windows(op: linalg.Generic, b: Builder, indices: Sequence[Expr]) -> bool:
    """Cut down each input whose window is about to become a plain loop, unless an output has one.

    `2 * d0 + d1` need not reach the end of its operand, but `d1` takes its trip count from it.
    """
    windows = [
        (position, dim, indices.index(plain))
        for position, read in enumerate(op.maps)
        if read.positions is None
        for dim, expr in enumerate(read.results)
        if not isinstance(expr, Dim) and isinstance(plain := expr.substitute(indices), Dim)
    ]
    if any(position >= len(op.inputs) for position, _, _ in windows):
        return False
    for position, dim, loop in windows:
        use = op.slots[position]
        sizes = build.declared_sizes(b, use.value)
        sizes[dim] = build.trip_counts(b, op)[loop]
        if sizes[dim] != accesses(op)[position].shape[dim]:
            part = Slice.dense([0] * len(sizes), sizes)
            use.set(b.add(tensor.ExtractSlice.of(use.value, part)).result)
    return True


def drop_unit_dims(op: linalg.Generic, b: Builder) -> list[AnyValue] | None:
    """Remove the loops of one trip and the dimensions of one element, if there are any."""
    operands = accesses(op)
    if not any(1 in access.shape for access in operands):
        return None
    wide = {e for a in operands for e, n in zip(a.map.results, a.shape, strict=True) if n != 1}
    kept = [loop for loop in range(len(op.iterators)) if Dim(loop) in wide]
    indices = [Dim(kept.index(i)) if i in kept else Const(0) for i in range(len(op.iterators))]
    if not _crop_windows(op, b, indices):
        return None
    operands = accesses(op)
    groupings = [without_units(access.shape) for access in operands]
    maps = [
        [e.substitute(indices) for e, n in zip(a.map.results, a.shape, strict=True) if n != 1]
        for a in operands
    ]
    return _collapsed(op, b, indices, [op.iterators[i] for i in kept], maps, groupings, _squeezed)


def _squeezed(b: Builder, value: AnyValue, groups: Reassociation) -> AnyValue:
    """`build.collapse`, without the commonest ops that would only be rewritten at once."""
    type, producer = value.typed(RankedTensorType).type, value.owner
    if type.is_static and len(groups) < type.rank and not type.encoding:
        if isinstance(producer, tensor.Empty):
            return build.empty(b, [size for size in type.shape if size != 1], type.element)
        undone = producer if isinstance(producer, tensor.ExpandShape) else None
        if undone and undone.reassociation == groups and undone.src.type.is_static:
            return undone.src
    return build.collapse(b, value, groups)


def can_merge(op: linalg.Generic, outer: int, inner: int) -> bool:
    """Whether two loops walk all operands as one loop would."""
    if op.iterators[outer] != op.iterators[inner]:
        return False
    if op.iterators[outer] == linalg.REDUCTION and inner != outer + 1:
        return False  # The order of the terms would change.
    if any(index.dim in (outer, inner) for index in op.find(linalg.LoopIndex)):
        return False
    sizes = loop_sizes(op)
    for access in accesses(op):
        exprs = access.map.results
        dims = [dim for dim, expr in enumerate(exprs) if expr.dims & {outer, inner}]
        if not dims:
            continue
        if [exprs[dim] for dim in dims] != [Dim(outer), Dim(inner)] or dims[1] != dims[0] + 1:
            return False
        typed_alike = [access.shape[dim] for dim in dims] == [sizes[outer], sizes[inner]]
        if is_part_of_tensor(access.value) or not typed_alike:
            return False
    return True


def merge_loops(op: linalg.Generic, b: Builder, runs: Sequence[Sequence[int]]) -> list[AnyValue]:
    """Make one loop of each run, in which `can_merge` holds for all neighbours."""
    gone = {loop for run in runs for loop in run[1:]}
    kept = [loop for loop in range(len(op.iterators)) if loop not in gone]
    indices = [Dim(kept.index(i)) if i in kept else Const(0) for i in range(len(op.iterators))]
    maps: list[list[Expr]] = []
    groupings: list[Reassociation] = []
    for each in op.maps:
        starts = [dim for dim, expr in enumerate(each.results) if not expr.dims & gone]
        edges = [*starts, len(each.results)]
        maps.append([each.results[dim].substitute(indices) for dim in starts])
        groupings.append(tuple(tuple(range(a, z)) for a, z in pairwise(edges)))
    return _collapsed(op, b, indices, [op.iterators[i] for i in kept], maps, groupings)


def mergeable_runs(op: linalg.Generic) -> list[list[int]]:
    """The longest runs of loops that could each be one loop."""
    neighbours = {
        x.position: y.position
        for each in op.maps
        for x, y in pairwise(each.results)
        if isinstance(x, Dim) and isinstance(y, Dim)
    }
    follows = {x: y for x, y in neighbours.items() if x != y and can_merge(op, x, y)}
    runs = [[loop] for loop in follows if loop not in follows.values()]
    for run in runs:
        while run[-1] in follows:
            run.append(follows[run[-1]])
    return runs


def _collapsed(
    op: linalg.Generic,
    b: Builder,
    indices: Sequence[Expr],
    iterators: Sequence[str],
    maps: Sequence[Sequence[Expr]],
    groupings: Sequence[Reassociation],
    collapse: Callable[[Builder, AnyValue, Reassociation], AnyValue] = build.collapse,
) -> list[AnyValue]:
    operands = [
        Access(
            collapse(b, access.value, groups) if access.shape else access.value,
            AffineMap.of(len(iterators), exprs),
        )
        for access, exprs, groups in zip(accesses(op), maps, groupings, strict=True)
    ]
    new = reindexed(op, b, indices, iterators, operands)
    return [
        build.expand(b, result, groups, build.declared_sizes(b, init))
        for result, init, groups in zip(
            new.results, op.outputs, groupings[len(op.inputs) :], strict=True
        )
    ]


def can_split(op: linalg.Generic, loop: int, sizes: Sequence[Index]) -> bool:
    """Whether a loop can become a nest with these trip counts, whose product is its own."""
    static = all(isinstance(size, int) for size in sizes)
    for access in accesses(op):
        for expr, size in zip(access.map.results, access.shape, strict=True):
            if loop in expr.dims and (expr is not Dim(loop) or static != (size != DYNAMIC)):
                return False
    indexed = any(index.dim == loop for index in op.find(linalg.LoopIndex))
    return not indexed or all(isinstance(size, int) for size in sizes[1:])


def split_loops(
    op: linalg.Generic, b: Builder, splits: dict[int, Sequence[Index]]
) -> tuple[linalg.Generic, list[AnyValue]]:
    """Make a nest of each loop in `splits`. Also returns the new op."""
    nests: list[range] = []
    indices: list[Expr] = []
    iterators: list[str] = []
    for loop, kind in enumerate(op.iterators):
        sizes = splits.get(loop, [0])
        nests.append(range(len(iterators), len(iterators) + len(sizes)))
        iterators += [kind] * len(sizes)
        index: Expr = Const(0)
        for new_loop, size in zip(nests[-1], sizes, strict=True):
            index = index * (size if isinstance(size, int) else 0) + Dim(new_loop)
        indices.append(index)
    operands: list[Access] = []
    groupings: list[Reassociation] = []
    for value, each in accesses(op):
        exprs, shape, groups = list[Expr](), list[Index](), list[tuple[int, ...]]()
        old_sizes = build.declared_sizes(b, value) if each.results else []
        for expr, size in zip(each.results, old_sizes, strict=True):
            start = len(exprs)
            if isinstance(expr, Dim) and expr.position in splits:
                exprs += map(Dim, nests[expr.position])
                shape += splits[expr.position]
            else:
                exprs.append(expr.substitute(indices))
                shape.append(size)
            groups.append(tuple(range(start, len(exprs))))
        groupings.append(tuple(groups))
        expanded = build.expand(b, value, groupings[-1], shape) if exprs else value
        operands.append(Access(expanded, AffineMap.of(len(iterators), exprs)))
    new = reindexed(op, b, indices, iterators, operands)
    pairs = zip(new.results, groupings[len(op.inputs) :], strict=True)
    return new, [build.collapse(b, result, groups) for result, groups in pairs]


def reindexed(
    op: linalg.Generic,
    b: Builder,
    indices: Sequence[Expr],
    iterators: Sequence[str],
    operands: Sequence[Access],
) -> linalg.Generic:
    """`op`'s body over other loops and operands. `indices` gives the old loops' indices."""
    build.replace_indices(op.body, indices)
    count = len(op.inputs)
    new = build.generic(b, operands[:count], operands[count:], iterators, op.body.take())
    new.attributes.update(op.attributes)
    return new
