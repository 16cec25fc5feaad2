"""Sorting and selecting the first few elements, with one task for each row."""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, math, scf, tensor, tm_tensor
from terrace.dialects.mixed import Index, Slice, static_part
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.rewrite import Rules
from terrace.ir.types import I64, INDEX, element_type
from terrace.transforms.decompose.building import Values, binary
from terrace.transforms.indices import size_of, sizes_of
from terrace.transforms.structured import build

SORTING = Rules()


def _each_row(
    b: Builder, outputs: Values, dim: int, body: Callable[[Builder, list[AnyValue], Values], Values]
) -> Values:
    """`body` gets the other dimensions' indices and one row of each output, and gives new rows."""
    sizes = sizes_of(b, outputs[0])
    length = sizes.pop(dim)
    counts = sizes or [1]
    block = Block([*[INDEX] * len(counts), *(output.type for output in outputs)])
    loop = b.add(scf.Forall.counting(counts, outputs, Region(block)))
    inner, row, shared = (
        b.inside(block),
        block.arguments[: len(sizes)],
        block.arguments[len(counts) :],
    )
    part = Slice.dense([*row[:dim], 0, *row[dim:]], [*[1] * dim, length, *[1] * (len(row) - dim)])
    old = [inner.add(tensor.ExtractSlice.of(x, part, static_part([length]))).result for x in shared]
    new, writes = body(inner, row, old), Block()
    inner.add(scf.InParallel(Region(writes)))
    for source, dest in zip(new, shared, strict=True):
        b.inside(writes).add(tensor.ParallelInsertSlice(source, dest, *part.fields()))
    return loop.results


def _read(b: Builder, tensors: Values, *at: Index) -> list[AnyValue]:
    return [b.add(tensor.Extract(x, [arith.as_value(b, i) for i in at])).result for x in tensors]


def _write(b: Builder, scalars: Values, tensors: Values, *at: Index) -> list[AnyValue]:
    where = [arith.as_value(b, i) for i in at]
    return [
        b.add(tensor.Insert(*pair, where)).result for pair in zip(scalars, tensors, strict=True)
    ]


def _select(b: Builder, condition: AnyValue, xs: Values, ys: Values) -> list[AnyValue]:
    return [b.add(arith.Select(condition, x, y)).result for x, y in zip(xs, ys, strict=True)]


def _less(b: Builder, x: AnyValue, y: AnyValue, predicate: str = "slt") -> AnyValue:
    return b.add(arith.CmpI(predicate, x, y)).result


@SORTING.rule(tm_tensor.Sort)
def lower_sort(op: tm_tensor.Sort, b: Builder) -> Values:
    """A stable merge sort, to and fro between the two halves of a scratch tensor."""
    length = size_of(b, op.outputs[0], op.dimension)
    n = arith.as_value(b, length)
    last = binary(b, arith.MaxSI, binary(b, arith.SubI, n, 1), 0)
    zeros = b.add(math.Ctlz(b.add(arith.IndexCast(last, I64)).result)).result
    rounds = binary(
        b, arith.SubI, arith.constant(b, 64), b.add(arith.IndexCast(zeros, INDEX)).result
    )

    def in_order(b: Builder, xs: Values, ys: Values) -> AnyValue:
        return b.inline(op.region.entry, [z for pair in zip(xs, ys, strict=True) for z in pair])[0]

    def merge_runs(b: Builder, round: AnyValue, scratch: Values) -> Values:
        width = binary(b, arith.ShLI, arith.constant(b, 1), round)
        old, new = (binary(b, arith.AndI, binary(b, arith.AddI, round, k), 1) for k in (0, 1))

        def merge_two(b: Builder, start: AnyValue, scratch: Values) -> Values:
            middle = binary(b, arith.MinSI, binary(b, arith.AddI, start, width), n)
            end = binary(b, arith.MinSI, binary(b, arith.AddI, middle, width), n)

            def take_one(b: Builder, k: AnyValue, carried: Values) -> Values:
                i, j, *scratch = carried
                xs, ys = (_read(b, scratch, old, binary(b, arith.MinUI, at, last)) for at in (i, j))
                overtakes = _less(b, in_order(b, xs, ys), in_order(b, ys, xs), "ult")
                overtakes = binary(b, arith.AndI, overtakes, _less(b, j, end))
                right = binary(b, arith.OrI, overtakes, _less(b, i, middle, "sge"))
                after_i, after_j = (binary(b, arith.AddI, at, 1) for at in (i, j))
                places = _select(b, right, [i, after_j], [after_i, j])
                return [*places, *_write(b, _select(b, right, ys, xs), scratch, new, k)]

            return scf.loop(b, start, end, 1, [start, middle, *scratch], take_one)[2:]

        return scf.loop(b, 0, n, binary(b, arith.AddI, width, width), scratch, merge_two)

    def sort_row(b: Builder, _: list[AnyValue], rows: Values) -> Values:
        scratch: Values = [build.empty(b, [2, length], element_type(row.type)) for row in rows]
        scratch = scf.loop(
            b, 0, n, 1, scratch, lambda b, i, s: _write(b, _read(b, rows, i), s, 0, i)
        )
        scratch = scf.loop(b, 0, rounds, 1, scratch, merge_runs)
        half = binary(b, arith.AndI, rounds, 1)
        return scf.loop(
            b, 0, n, 1, rows, lambda b, i, r: _write(b, _read(b, scratch, half, i), r, i)
        )

    return _each_row(b, op.outputs, op.dimension, sort_row)


@SORTING.rule(tm_tensor.TopK)
def lower_top_k(op: tm_tensor.TopK, b: Builder) -> Values:
    """Each element sinks through the outputs, which hold the best so far; ties go by index."""
    dim, index_type = op.dimension, op.outputs[1].type.element
    length, kept = (size_of(b, x, dim) for x in (op.inputs[0], op.outputs[0]))

    def sink(b: Builder, k: AnyValue, carried: Values) -> Values:
        value, index, *rows = carried
        held, held_index = _read(b, rows, k)
        [wins], [loses] = (b.inline(op.region.entry, x) for x in ([value, held], [held, value]))
        is_first = binary(b, arith.AndI, _less(b, wins, loses, "eq"), _less(b, index, held_index))
        values = _select(b, wins, [value, held], [held, value])
        index_wins = binary(b, arith.OrI, wins, is_first)
        indices = _select(b, index_wins, [index, held_index], [held_index, index])
        return [values[1], indices[1], *_write(b, [values[0], indices[0]], rows, k)]

    def select_row(b: Builder, row: Sequence[AnyValue], rows: Values) -> Values:
        def offer(b: Builder, i: AnyValue, rows: Values) -> Values:
            offered = _read(b, op.inputs, *row[:dim], i, *row[dim:])
            if len(offered) == 1:
                offered.append(
                    i if index_type is INDEX else b.add(arith.IndexCast(i, index_type)).result
                )
            return scf.loop(b, 0, kept, 1, [*offered, *rows], sink)[2:]

        return scf.loop(b, 0, length, 1, rows, offer)

    return _each_row(b, op.outputs, dim, select_row)
