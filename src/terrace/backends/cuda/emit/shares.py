"""Rules for vectors that the 128 threads of a warp group share out, as `wgmma` does its sums.

In the IR each thread holds all of such a vector. Here it holds, of every 64 rows and 8 columns, two
neighbours in each of two rows. So a vector of one column has two elements a thread for 64 rows,
and one of one row has two for 8 columns, and broadcasting either moves no data.
"""

import functools
from collections.abc import Sequence
from typing import Any

from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.arith import combine
from terrace.backends.cuda.emit.code import Reg, braced
from terrace.backends.cuda.emit.emitter import RULES, SHARED_RULES, Emitter
from terrace.backends.cuda.emit.gpu import exchange, lane_digit
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Scalar
from terrace.dialects import arith, scf, vector
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import Elements, scalar_array
from terrace.ir.types import F32, VectorType

Point = tuple[int, int]
ROWS, COLUMNS = 64, 8

shared_rule = SHARED_RULES.rule


def refusal(what: str) -> UnsupportedError:
    fix = "use only the ops that docs/cuda.md lists, or remove terrace.wgmma from the kernel"
    return UnsupportedError(f"a warp group cannot share out {what}", fix=fix)


@functools.cache
def points(shape: tuple[int, ...]) -> list[Point]:
    """The first thread's elements, in the order of its registers."""
    rows, columns = (*shape, 1)[:2]
    if (rows > 1 and rows % ROWS) or (columns > 1 and columns % COLUMNS):
        raise refusal(f"{rows}x{columns} elements")
    return [
        (top + down, left + along)
        for top in range(0, rows, ROWS)
        for left in range(0, columns, COLUMNS)
        for down in (0, 8)[:rows]
        for along in (0, 1)[:columns]
    ]


def warp_row(e: Emitter) -> Index:
    """The first of the warp's 16 rows."""
    assert e.warp
    return index.divide(e.code, e.warp, Index(4))[1] * 16


def corner(e: Emitter, shape: Sequence[int]) -> tuple[Index, Index]:
    """What this thread adds to `points`."""
    row = warp_row(e) + lane_digit(e, 4, 8) if shape[0] > 1 else Index()
    return row, lane_digit(e, 1, 4) * 2 if shape[1] > 1 else Index()


def held_at(e: Emitter, value: AnyValue) -> dict[Point, Scalar]:
    return dict(zip(points(value.typed(VectorType).type.shape), e.elements(value), strict=True))


def pairs(e: Emitter, value: AnyValue) -> list[Reg]:
    """Elements of 16 bits, with two neighbours in each register."""
    maker, element = value.producer, value.typed(VectorType).type.element
    narrows = maker is not None and maker.name == arith.TruncF.name
    if maker and narrows and maker.operands[0].typed(VectorType).type.element is F32:
        wide, opcode = e.registers(maker.operands[0]), f"cvt.rn.{element}x2.f32"
        return [e.code.value(32, opcode, wide[i + 1], wide[i]) for i in range(0, len(wide), 2)]
    own = e.registers(value)
    return [e.code.value(32, "mov.b32", braced(own[i : i + 2])) for i in range(0, len(own), 2)]


def _as_ever(e: Emitter, op: Operation) -> None:
    """An op that treats all elements alike does not care which of them it has."""
    if any(value in e.by_rows for value in op.operands):
        raise refusal("the result of a reduction, other than by a shape cast to one column")
    RULES[op.name](e, op)


_ALIKE: list[Any] = [name for name in RULES if name.startswith(("arith.", "math."))]
SHARED_RULES.update(dict.fromkeys([*_ALIKE, "vector.fma", scf.For.name, scf.If.name], _as_ever))


@shared_rule(arith.Constant)
def constant(e: Emitter, op: arith.Constant) -> None:
    type = op.result.typed(VectorType).type
    if not isinstance(op.value, Elements) or not op.value.splat:
        raise refusal("a constant whose elements differ")
    one = values.constants(e.code, type, scalar_array(op.value.splat))
    e.bind(op.result, one * len(points(type.shape)))


def _spread(e: Emitter, whole: Sequence[Scalar], shape: tuple[int, ...], axis: int) -> list[Scalar]:
    """The share of a vector in which `whole` runs along `axis`: equal elements, or a ramp."""
    first, last = whole[0], whole[-1]
    if all(each == first for each in whole):
        return [first] * len(points(shape))
    if isinstance(first, Index) and isinstance(last, Index):
        step = (last - first).constant // (len(whole) - 1)
        if all(each == first + i * step for i, each in enumerate(whole)):
            start = first + corner(e, shape)[axis] * step
            return [start + point[axis] * step for point in points(shape)]
    raise refusal("a vector that each thread holds whole")


@shared_rule(vector.Broadcast)
def broadcast(e: Emitter, op: vector.Broadcast) -> None:
    shape = op.result.type.shape
    if len(shape) != 2 or op.source in e.by_rows:
        raise refusal(f"a broadcast of {op.source.type} to {op.result.type}")
    if not e.is_shared_out(op.source):
        e.bind(op.result, _spread(e, e.elements(op.source), shape, 1))
        return
    (rows, columns), held = op.source.typed(VectorType).type.shape, held_at(e, op.source)
    e.bind(op.result, [held[row % rows, column % columns] for row, column in points(shape)])


@shared_rule(vector.ShapeCast)
def shape_cast(e: Emitter, op: vector.ShapeCast) -> None:
    old, new, size = op.source.type.shape, op.result.type.shape, op.result.type.size
    if not e.is_shared_out(op.source) and new in ((size, 1), (1, size)):
        e.bind(op.result, _spread(e, e.elements(op.source), new, new.index(size)))
    elif e.is_shared_out(op.source) and {old, new} <= {(size, 1), (size,)}:
        if len(new) == 1:
            e.by_rows.add(op.result)
        e.bind(op.result, e.elements(op.source))
    else:
        raise refusal(f"a cast of {op.source.type} to {op.result.type}")


@shared_rule(vector.ExtractStridedSlice)
def extract_slice(e: Emitter, op: vector.ExtractStridedSlice) -> None:
    (top, left), old, new = (*op.offsets, 0)[:2], op.source.type.shape, op.result.type.shape
    if len(old) != 2 or top % ROWS or left % COLUMNS or old.count(1) != new.count(1):
        raise refusal(f"a slice that is not made of pieces of {ROWS}x{COLUMNS}")
    held = held_at(e, op.source)
    e.bind(op.result, [held[top + row, left + column] for row, column in points(new)])


@shared_rule(vector.MultiReduction)
def reduce_rows(e: Emitter, op: vector.MultiReduction) -> None:
    """Four neighbouring threads hold a row. Each ends up with the same result."""
    code, shape, type = e.code, op.source.type.shape, op.source.type.element
    if len(shape) != 2 or op.reduction_dims != (1,) or 1 in shape:
        raise refusal("a reduction other than along each row")
    starts, step = e.elements(op.acc), functools.partial(combine, e, op.kind, type)
    starts = starts if op.acc in e.by_rows else _spread(e, starts, (shape[0], 1), 0)
    held, found = held_at(e, op.source), list[Scalar]()
    for (row, _), start in zip(points(shape[:1]), starts, strict=True):
        terms = [x for point, x in held.items() if point[0] == row]
        while len(terms) > 1:  # As a tree, so that the steps do not wait for each other.
            terms = [functools.reduce(step, terms[i : i + 2]) for i in range(0, len(terms), 2)]
        total = terms[0]
        for distance in 1, 2:
            how = (code.constant(32, number) for number in (distance, 31, -1))
            total = step(total, exchange(code, "bfly", total, type, *how)[0])
        found.append(step(start, total))
    e.by_rows.add(op.result)
    e.bind(op.result, found)
