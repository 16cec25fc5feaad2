"""Rules for reductions, scans and masks round them."""

import functools
from collections.abc import Sequence

import numpy as np

from terrace.analysis.neutrals import neutral, of_no_terms
from terrace.backends.cpu.emit import lanes, numbers, transfers, values
from terrace.backends.cpu.emit.code import Reg
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.backends.cpu.emit.vector import enclosing_mask
from terrace.backends.emitting.shuffles import numbered, positions
from terrace.dialects import vector
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import scalar_array, scalar_attr
from terrace.ir.types import FloatType, Type, element_type


def _scalar(number: float, type: Type) -> Reg:
    if not isinstance(type, FloatType):
        return values.scalar_kind(type).all(int(number))
    return values.constant(type, scalar_array(scalar_attr(number, type)))[0]


def _terms(e: Emitter, op: Operation, kind: str, source: AnyValue) -> list[Reg]:
    """The rows of `source`, with lanes that a `vector.mask` turns off made neutral."""
    if (masks := enclosing_mask(e, op)) is None:
        return e.rows(source)
    element = element_type(source.type)
    nothing = _scalar(neutral(kind, element), element)
    return [
        e.code.select(mask, row, lanes.splat(e.code, nothing, row.kind.lanes))
        for mask, row in zip(masks, e.rows(source), strict=True)
    ]


def _reduce(e: Emitter, kind: str, element: Type, rows: Sequence[Reg], start: Reg | None) -> Reg:
    """Reduce the pieces of one run to a scalar."""
    combine = functools.partial(numbers.combine, e, kind, element)
    if e.strict and isinstance(element, FloatType) and kind in ("add", "mul"):
        terms = [lanes.lane(e.code, *pick) for pick in lanes.every_lane(rows)]
    else:
        terms = [lanes.tree(e.code, rows, combine)]
    return functools.reduce(combine, [start, *terms] if start else terms)


@rule(vector.Reduction)
def reduction(e: Emitter, op: vector.Reduction) -> None:
    rows, start = _terms(e, op, op.kind, op.vector), e.one(op.acc) if op.acc else None
    if start is None and enclosing_mask(e, op):
        start = _scalar(of_no_terms(op.kind, op.result.type), op.result.type)
    e.bind(op.result, _reduce(e, op.kind, op.result.type, rows, start))


@rule(vector.MultiReduction)
def multi_reduction(e: Emitter, op: vector.MultiReduction) -> None:
    code, element, dims = e.code, op.source.type.element, sorted(op.reduction_dims)
    rows, totals = _terms(e, op, op.kind, op.source), e.rows(op.acc)
    steps = np.moveaxis(positions(op.source), dims, range(len(dims)))
    steps = steps.reshape(-1, *steps.shape[len(dims) :])
    if op.source.type.rank - 1 in dims:
        runs = steps.reshape(len(steps), -1).T
        scalars = [
            _reduce(e, op.kind, element, lanes.arrange(code, rows, run), lanes.lane(code, *start))
            for run, start in zip(runs, lanes.every_lane(totals), strict=True)
        ]
        totals = lanes.arrange(code, scalars, positions(op.result))
    else:
        combine = functools.partial(numbers.combine, e, op.kind, element)
        for step in steps:
            totals = list(map(combine, totals, lanes.arrange(code, rows, step)))
    e.bind(op.result, totals)


@rule(vector.Scan)
def scan(e: Emitter, op: vector.Scan) -> None:
    """As upstream has it, an inclusive scan ignores its initial value."""
    code, dim, places = e.code, op.reduction_dim, positions(op.source)
    combine = functools.partial(numbers.combine, e, op.kind, op.source.type.element)
    steps = np.moveaxis(places, dim, 0)
    terms = [lanes.arrange(code, e.rows(op.source), np.asarray(step)) for step in steps]
    totals, *terms = terms if op.inclusive else [e.rows(op.initial_value), *terms[:-1]]
    rows = list(totals)
    for term in terms:
        totals = list(map(combine, totals, term))
        rows += totals
    e.bind(op.dest, lanes.arrange(code, rows, np.moveaxis(numbered(steps.shape), 0, dim)))
    e.bind(op.accumulated_value, totals)


@rule(vector.Mask)
def mask(e: Emitter, op: vector.Mask) -> None:
    """The op inside looks for the mask itself, if it matters to it: see `enclosing_mask`."""
    rows = e.block(op.region.entry)
    if op.passthru:
        (read,) = op.find(vector.TransferRead)
        masks = lanes.arrange(e.code, e.rows(op.mask), transfers.mask_positions(read))
        rows = list(map(e.code.select, masks, rows, e.rows(op.passthru)))
    e.bind_all(op.results, rows)
