"""Rules for affine maps, and for the loops and accesses that are written with them."""

import functools
from collections.abc import Sequence

from terrace.backends.cpu.emit import control, lanes, memref, numbers, transfers, values
from terrace.backends.cpu.emit.code import BIT, Code, Index, Reg, word
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.backends.cpu.emit.reductions import neutral
from terrace.dialects import affine
from terrace.dialects.mixed import mix
from terrace.ir import AnyValue
from terrace.ir.affine import AffineMap, Operator
from terrace.ir.types import element_type


def _compute(code: Code, operator: Operator, x: Index, y: Index) -> Index:
    match operator:
        case "+":
            return code.add(x, y)
        case "*":
            return code.mul(x, y)
        case "floordiv":
            return floor_divide(code, x, y)
        case "mod":
            return code.sub(x, code.mul(floor_divide(code, x, y), y))
        case "ceildiv":
            return floor_divide(code, code.add(x, code.sub(y, 1)), y)


def floor_divide(code: Code, x: Index, y: Index) -> Index:
    if not isinstance(y, int) or y <= 0:
        return numbers.divide(code, "floordivsi", word(x), word(y))
    if isinstance(x, int):
        return x // y
    if y & y - 1 == 0:
        return code.op("ashr", x, y.bit_length() - 1)
    # For a negative x this is ~(~x / y). It folds away wherever LLVM knows the sign.
    sign = code.op("ashr", x, 63)
    return code.op("xor", code.op("udiv", code.op("xor", x, sign), y), sign)


def apply_map(code: Code, map: AffineMap, inputs: Sequence[Index]) -> list[Index]:
    return map.evaluate(inputs, functools.partial(_compute, code))


def extreme(code: Code, intrinsic: str, indices: Sequence[Index]) -> Index:
    """The least (`smin`) or the greatest (`smax`)."""
    return functools.reduce(functools.partial(code.intrinsic, intrinsic), map(word, indices))


@rule(affine.Apply, affine.Min, affine.Max)
def mapping(e: Emitter, op: affine.Mapping) -> None:
    results = apply_map(e.code, op.map, e.indices(op.inputs))
    e.bind(
        op.result, word(extreme(e.code, "smin" if isinstance(op, affine.Min) else "smax", results))
    )


def _address(e: Emitter, base: AnyValue, map: AffineMap, inputs: Sequence[AnyValue]) -> Reg:
    return e.buffer(base).at(e.code, apply_map(e.code, map, e.indices(inputs)))


@rule(affine.Load)
def load(e: Emitter, op: affine.Load) -> None:
    e.bind(
        op.result, values.load(e.code, op.result.type, _address(e, op.memref, op.map, op.inputs))
    )


@rule(affine.Store)
def store(e: Emitter, op: affine.Store) -> None:
    pointer = _address(e, op.memref, op.map, op.inputs)
    values.store(e.code, e.rows(op.value), op.value.type, pointer)


@rule(affine.VectorLoad)
def vector_load(e: Emitter, op: affine.VectorLoad) -> None:
    start = apply_map(e.code, op.map, e.indices(op.inputs))
    e.bind(op.result, transfers.read(e, op.memref, start, op.result.type))


@rule(affine.VectorStore)
def vector_store(e: Emitter, op: affine.VectorStore) -> None:
    transfers.write(e, op.value, op.memref, apply_map(e.code, op.map, e.indices(op.inputs)), None)


@rule(affine.Prefetch)
def prefetch(e: Emitter, op: affine.Prefetch) -> None:
    memref.prefetch(e.code, op, _address(e, op.memref, op.map, op.indices))


def _bounds(
    e: Emitter, intrinsic: str, map: AffineMap, inputs: Sequence[AnyValue], groups: Sequence[int]
) -> list[Reg]:
    """The extreme of each group of the map's results."""
    results = iter(apply_map(e.code, map, e.indices(inputs)))
    return [word(extreme(e.code, intrinsic, [next(results) for _ in range(n)])) for n in groups]


@rule(affine.For)
def for_(e: Emitter, op: affine.For) -> None:
    low, high, carried = op.lowerBoundMap, op.upperBoundMap, e.flat(op.inits)
    (lower,) = _bounds(e, "smax", low, op.lower_inputs, [len(low.results)])
    (upper,) = _bounds(e, "smin", high, op.upper_inputs, [len(high.results)])
    with e.code.loop(lower, upper, word(op.step), carried) as counter:
        control.trip(e, op.body.entry, counter, carried)
    e.bind_all(op.results, carried)


@rule(affine.Parallel)
def parallel(e: Emitter, op: affine.Parallel) -> None:
    lower = _bounds(e, "smax", op.lowerBoundsMap, op.lower_inputs, op.lowerBoundsGroups)
    upper = _bounds(e, "smin", op.upperBoundsMap, op.upper_inputs, op.upperBoundsGroups)
    registers = [
        (kind, element_type(result.type), register.lanes)
        for kind, result in zip(op.reductions, op.results, strict=True)
        for register in values.kinds(result.type)
    ]
    carried = [lanes.splat(e.code, neutral(kind, type), n) for kind, type, n in registers]
    with control.nested(e, op.body.entry, zip(lower, upper, op.steps, strict=True), carried):
        steps = zip(registers, carried, e.block(op.body.entry), strict=True)
        carried[:] = [numbers.accumulate(e, kind, type, x, y) for (kind, type, _), x, y in steps]
    e.bind_all(op.results, carried)


@rule(affine.If)
def if_(e: Emitter, op: affine.If) -> None:
    code, inputs, dims, inside = e.code, e.indices(op.inputs), op.condition.dims, BIT.all(-1)
    for expr, is_equality in op.condition.constraints:
        value = word(expr.evaluate(inputs[:dims], inputs[dims:], functools.partial(_compute, code)))
        inside = code.op("and", inside, code.compare("eq" if is_equality else "sge", value, 0))
    control.either(e, op, inside)


def _strides(
    e: Emitter, op: affine.LinearizeIndex | affine.DelinearizeIndex, count: int
) -> list[Index]:
    """Of `count` indices. The basis may leave out the outermost size."""
    basis = e.indices(mix(op.static_basis, op.dynamic_basis))
    return values.row_major(e.code, [1, *basis][-count:] if count else [])


@rule(affine.LinearizeIndex)
def linearize(e: Emitter, op: affine.LinearizeIndex) -> None:
    indices = e.indices(op.multi_index)
    e.bind(op.result, word(e.code.dot(indices, _strides(e, op, len(indices)))))


@rule(affine.DelinearizeIndex)
def delinearize(e: Emitter, op: affine.DelinearizeIndex) -> None:
    code, rest = e.code, e.index(op.linear_index)
    for result, stride in zip(op.results, _strides(e, op, len(op.results)), strict=True):
        e.bind(result, word(index := floor_divide(code, rest, stride)))
        rest = code.sub(rest, code.mul(index, stride))
