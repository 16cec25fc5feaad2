"""Scans and scatters, as loops over single elements."""

from terrace.dialects import arith, scf, tensor, tm_tensor
from terrace.ir import AnyValue, Builder
from terrace.ir.rewrite import Rules
from terrace.transforms.decompose.building import Values, as_index, binary, nest
from terrace.transforms.indices import sizes_of

LOOPS = Rules()


@LOOPS.rule(tm_tensor.Scan)
def lower_scan(op: tm_tensor.Scan, b: Builder) -> Values:
    """Each row starts from its first element, or if exclusive from the accumulator."""
    source, dim = op.inputs[0], op.dimension
    sizes = sizes_of(b, source)
    length = arith.as_value(b, sizes.pop(dim))
    zero, one = arith.constant(b, 0), arith.constant(b, 1)

    def scan_row(b: Builder, row: list[AnyValue], outputs: Values) -> Values:
        def at(i: AnyValue) -> list[AnyValue]:
            return [*row[:dim], i, *row[dim:]]

        def step(b: Builder, i: AnyValue, carried: Values) -> Values:
            running, output, totals = carried
            position = i if op.inclusive else b.add(arith.SubI(i, one)).result
            element = b.add(tensor.Extract(source, at(position))).result
            [running] = b.inline(op.region.entry, [running, element])
            output = b.add(tensor.Insert(running, output, at(i))).result
            return running, output, b.add(tensor.Insert(running, totals, row)).result

        def whole(b: Builder, _: AnyValue, outputs: Values) -> Values:
            output, totals = outputs
            read = tensor.Extract(source, at(zero)) if op.inclusive else tensor.Extract(totals, row)
            first = b.add(read).result
            output = b.add(tensor.Insert(first, output, at(zero))).result
            return scf.loop(b, 1, length, 1, [first, output, totals], step)[1:]

        # One trip, or none if the row is empty.
        return scf.loop(b, 0, b.add(arith.MinSI(length, one)).result, 1, outputs, whole)

    return nest(b, sizes, op.outputs, scan_row)


@LOOPS.rule(tm_tensor.Scatter)
def lower_scatter(op: tm_tensor.Scatter, b: Builder) -> Values:
    """Each update is a box over the output's last dimensions, moved by its row of indices."""
    updates, indices = op.inputs

    def update(b: Builder, at: list[AnyValue], outputs: Values) -> Values:
        [output], row, within = outputs, at[0], at[1:]
        where = [arith.constant(b, 0)] * (op.outputs[0].type.rank - len(within)) + within
        for position, dim in enumerate(op.dimension_map):
            start = b.add(tensor.Extract(indices, [row, arith.constant(b, position)])).result
            where[dim] = binary(b, arith.AddI, as_index(b, start), where[dim])
        new, old = b.add(tensor.Extract(updates, at)), b.add(tensor.Extract(output, where))
        [combined] = b.inline(op.region.entry, [new.result, old.result])
        return [b.add(tensor.Insert(combined, output, where)).result]

    return nest(b, sizes_of(b, updates), op.outputs, update)
