"""What the rewrites of this package build with: tasks, reads, writes and checks of shapes."""

from collections.abc import Callable
from typing import NamedTuple

from terrace.analysis.shapes import Extent, same_size
from terrace.dialects import arith, cf, scf, tensor
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.affine import Dim
from terrace.ir.types import INDEX
from terrace.transforms.decompose.building import Values
from terrace.transforms.indices import size_of
from terrace.transforms.structured import build, tiles
from terrace.transforms.structured.tiles import Span


class Cut(NamedTuple):
    """A task takes `tile` of the first `total` indices of a dimension."""

    total: Index
    tile: int


def in_tasks(
    b: Builder,
    outputs: Values,
    cuts: dict[int, Cut],
    body: Callable[[Builder, dict[int, Span], Values], Values],
) -> Values:
    """Cut the outputs along some dimensions. `body` gets a task's spans and parts, and updates."""
    counts = [tiles.count(b, total, tile) for total, tile in cuts.values()] or [1]
    block = Block([*[INDEX] * len(counts), *(output.type for output in outputs)])
    loop = b.add(scf.Forall.counting(counts, outputs, Region(block)))
    b, shared = b.inside(block), block.arguments[len(counts) :]
    spans = {
        dim: tiles.span(b, Dim(0) * tile, index, tile, total)
        for (dim, (total, tile)), index in zip(cuts.items(), block.arguments, strict=False)
    }
    slices = [tiles.footprint(b, build.whole(x), spans) for x in shared]
    parts = [
        b.add(tensor.ExtractSlice.of(*pair)).result for pair in zip(shared, slices, strict=True)
    ]
    updated, writes = body(b, spans, parts), Block()
    b.add(scf.InParallel(Region(writes)))
    for source, dest, part in zip(updated, shared, slices, strict=True):
        b.inside(writes).add(tensor.ParallelInsertSlice(source, dest, *part.fields()))
    return loop.results


def either(
    b: Builder,
    condition: AnyValue,
    then: Callable[[Builder], Values],
    otherwise: Callable[[Builder], Values],
) -> Values:
    """An `scf.if` with results."""
    blocks = Block(), Block()
    for block, branch in zip(blocks, (then, otherwise), strict=True):
        inner = b.inside(block)
        inner.add(scf.Yield(branch(inner)))
    types = [value.type for value in blocks[0].terminator.operands]
    return b.add(scf.If(condition, types, Region(blocks[0]), Region(blocks[1]))).results


def compare(b: Builder, x: Index, predicate: str, y: Index) -> AnyValue:
    return b.add(arith.CmpI(predicate, arith.as_value(b, x), arith.as_value(b, y))).result


def select(b: Builder, condition: AnyValue, xs: Values, ys: Values) -> list[AnyValue]:
    return [b.add(arith.Select(condition, x, y)).result for x, y in zip(xs, ys, strict=True)]


def load(b: Builder, tensors: Values, *at: Index) -> list[AnyValue]:
    where = [arith.as_value(b, i) for i in at]
    return [b.add(tensor.Extract(x, where)).result for x in tensors]


def store(b: Builder, scalars: Values, tensors: Values, *at: Index) -> list[AnyValue]:
    where = [arith.as_value(b, i) for i in at]
    pairs = zip(scalars, tensors, strict=True)
    return [b.add(tensor.Insert(*pair, where)).result for pair in pairs]


def require_equal(b: Builder, op: Operation, x: Extent, y: Extent) -> None:
    """Loops over one operand would not notice that another is larger."""
    if not same_size(x, y):
        message = (
            f"{op.name} has sizes that disagree: dimension {x.dim} of {x.value.type} and"
            f" dimension {y.dim} of {y.value.type}; give them the same size"
        )
        b.add(cf.Assert(compare(b, size_of(b, *x), "eq", size_of(b, *y)), message))
