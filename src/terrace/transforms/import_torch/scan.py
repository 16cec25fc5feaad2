"""Scans. Each row is combined in order, so no result depends on how rows are shared out.

Rows along the last dimension are a task each. Other rows lie side by side in memory, so a task
takes a block of them, and each of its steps is a generic op over the block.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from terrace.analysis import nests
from terrace.analysis.shapes import Extent
from terrace.dialects import linalg, scf, tensor, tm_tensor
from terrace.dialects.mixed import Index, Slice, static_part
from terrace.ir import AnyValue, Builder
from terrace.ir.pipeline import Context
from terrace.transforms.decompose.building import Values
from terrace.transforms.import_torch.building import (
    Cut,
    compare,
    either,
    in_tasks,
    load,
    require_equal,
    store,
)
from terrace.transforms.indices import add, minimum, sizes_of, typed_sizes
from terrace.transforms.structured import build, tiles
from terrace.transforms.structured.tiles import Span

_NARROWEST_BLOCK, _WIDEST_BLOCK = 64, 1024
"""In rows."""


def lower_scan(op: tm_tensor.Scan, b: Builder, context: Context) -> Values:
    source, (output, totals), dim = op.inputs[0], op.outputs, op.dimension
    sizes = sizes_of(b, source)
    others = [d for d in range(len(sizes)) if d != dim]
    for d in range(len(sizes)):
        require_equal(b, op, Extent(source, d), Extent(output, d))
    for position, d in enumerate(others):
        require_equal(b, op, Extent(source, d), Extent(totals, position))
    if 0 in sizes:
        return op.outputs

    widths = {} if context.gpu else _block(sizes, dim, context.target.cores)
    cuts = {d: Cut(sizes[d], widths.get(d, 1)) for d in others}
    empty = build.empty(b, typed_sizes(b, sizes, output.type.shape), output.type.element)
    [result] = in_tasks(b, [empty], cuts, partial(_scan_rows, op, sizes[dim]))

    def last(b: Builder) -> Values:
        offsets = [add(b, sizes[dim], -1) if d == dim else 0 for d in range(len(sizes))]
        part = Slice.dense(offsets, [*sizes[:dim], 1, *sizes[dim + 1 :]])
        row = b.add(tensor.ExtractSlice.of(result, part, static_part(sizes[d] for d in others)))
        return build.copy(b, build.whole(row.result), build.whole(totals)).results

    if not op.results[1].uses:
        return result, totals
    # As torch-mlir lowers it, the accumulator is written from the second element on.
    return result, *either(b, compare(b, sizes[dim], "sgt", 1), last, lambda _: [totals])


def _block(sizes: Sequence[Index], dim: int, cores: int) -> dict[int, int]:
    """How much of each dimension after `dim` a task takes."""
    nominal = [nests.nominal(size) for size in static_part(sizes)]
    share = math.prod(nominal) // nominal[dim] / cores
    room = min(math.ceil(share / _NARROWEST_BLOCK) * _NARROWEST_BLOCK, _WIDEST_BLOCK)
    widths: dict[int, int] = {}
    for inner in reversed(range(dim + 1, len(sizes))):
        widths[inner] = min(nominal[inner], room)
        room //= widths[inner]
    return widths


def _scan_rows(
    op: tm_tensor.Scan, length: Index, b: Builder, spans: Mapping[int, Span], parts: Values
) -> Values:
    """Each row starts from its first element, or if exclusive from the accumulator."""
    source, dim = op.inputs[0], op.dimension
    starts = [span.start for span in spans.values()]
    sizes = [span.size for span in spans.values()]
    widths = [size for size in sizes if size != 1]

    def along(others: Sequence[Index], index: Index) -> list[Index]:
        return [*others[:dim], index, *others[dim:]]

    def fetch(b: Builder, whole: AnyValue, part: Slice) -> AnyValue:
        if not widths:
            return load(b, [whole], *part.offsets)[0]
        return b.add(tensor.ExtractSlice.of(whole, part, static_part(widths))).result

    def advance(b: Builder, i: Index, terms: AnyValue, carried: Values, starting: bool) -> Values:
        """Take `terms` into the running totals, and write those at `i`."""
        (running, output), part = carried, Slice.dense(along([0] * len(sizes), i), along(sizes, 1))

        def total(b: Builder, scalars: Values) -> Values:
            new = scalars[:1] if starting else b.inline(op.region.entry, [scalars[1], scalars[0]])
            return [*new, *new]

        if not widths:
            new = total(b, [terms, running])[0]
            return [new, *store(b, [new], [output], *part.offsets)]
        outs = [build.whole(running), build.whole(fetch(b, output, part))]
        parallel = [linalg.PARALLEL] * len(widths)
        running, row = build.generic(b, [build.whole(terms)], outs, parallel, total).results
        return running, b.add(tensor.InsertSlice(row, output, *part.fields())).result

    def step(b: Builder, i: AnyValue, carried: Values) -> Values:
        position = i if op.inclusive else add(b, i, -1)
        terms = fetch(b, source, Slice.dense(along(starts, position), along(sizes, 1)))
        return advance(b, i, terms, carried, starting=False)

    def whole(b: Builder, _: AnyValue, parts: Values) -> Values:
        if op.inclusive:
            first = fetch(b, source, Slice.dense(along(starts, 0), along(sizes, 1)))
        else:
            first = fetch(b, op.outputs[1], Slice.dense(starts, sizes))
        running = tiles.scratch(b, widths, source.type.element) if widths else first
        carried = advance(b, 0, first, [running, *parts], starting=True)
        return scf.loop(b, 1, length, 1, carried, step)[1:]

    # One trip, or none if the rows are empty.
    return scf.loop(b, 0, minimum(b, length, 1), 1, parts, whole)
