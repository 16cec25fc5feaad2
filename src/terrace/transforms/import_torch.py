"""Rewrite torch-mlir's own `tm_tensor` ops into upstream ones, on tensors."""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, scf, tensor, tm_tensor
from terrace.dialects.mixed import Index
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import Rules
from terrace.ir.types import MemRefType
from terrace.transforms.indices import sizes_of

Values = Sequence[AnyValue]
_LOWERINGS = Rules()


@define_pass("convert-tm-tensor")
def import_torch(module: Operation, options: NoOptions, context: Context) -> None:
    """Rewrite torch-mlir's tm_tensor ops into upstream ops."""
    for op in module.walk():
        if not op.name.startswith("tm_tensor."):
            continue
        for lower in _LOWERINGS.matching(type(op)):
            if any(isinstance(operand.type, MemRefType) for operand in op.operands):
                fix = "export the model as linalg-on-tensors, before any bufferization"
                raise op.error("is supported on tensors only", fix=fix, kind=UnsupportedError)
            results = lower(op, Builder.before(op))
            assert isinstance(results, Sequence)
            op.replace(results)


def _nest(
    b: Builder,
    sizes: Sequence[Index],
    inits: Values,
    body: Callable[[Builder, list[AnyValue], Values], Values],
    outer: Values = (),
) -> Values:
    """Loops from 0 to each size round `body`, which gets the indices and the carried values."""
    if not sizes:
        return body(b, list(outer), inits)
    return scf.loop(
        b, 0, sizes[0], 1, inits, lambda b, i, xs: _nest(b, sizes[1:], xs, body, [*outer, i])
    )


@_LOWERINGS.rule(tm_tensor.Scan)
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

    return _nest(b, sizes, op.outputs, scan_row)
