"""Rules for the ops of the affine dialect."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from terrace.dialects import affine
from terrace.errors import UnsupportedError
from terrace.interpreter.accesses import block
from terrace.interpreter.arith import combiner, identity
from terrace.interpreter.control import points, trips
from terrace.interpreter.loops import Trips
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.maps import MapEvaluator, as_function, map_function
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import Partial, Trap, compute, fill_in, observed
from terrace.ir.affine import AffineMap


@rule(affine.Mapping)
def mapping(op: affine.Mapping) -> Run:
    first, *others = (as_function(result, op.map.dims) for result in op.map.results)
    combine = np.maximum if isinstance(op, affine.Max) else np.minimum

    def value(*operands: Any) -> Any:
        best = first(operands)
        for other in others:
            best = combine(best, other(operands))
        return best

    def run(_: Frame, *operands: Any) -> Any:
        return compute(value, *operands) if Partial in map(type, operands) else value(*operands)

    return run


def _observing(map: AffineMap) -> MapEvaluator:
    """A map whose results are used, so that its operands must be defined."""
    apply = map_function(map)
    return lambda operands: apply([observed(operand) for operand in operands])


@rule(affine.For)
def loop(op: affine.For) -> Run:
    lower, upper = _observing(op.lowerBoundMap), _observing(op.upperBoundMap)
    split, first_init = len(op.lower_inputs), len(op.slots) - len(op.inits)
    independent = Trips(op)

    def run(frame: Frame, *operands: Any) -> list[Any]:
        carried = operands[first_init:]
        indices = trips(
            max(lower(operands[:split])), min(upper(operands[split:first_init])), op.step
        )
        if independent.run_together(frame, indices):
            return []
        for index in indices:
            carried = frame.run_scope(op.body, (np.int64(index), *carried))
        return list(carried)

    return run


@rule(affine.If)
def conditional(op: affine.If) -> Run:
    dims, constraints = op.condition.dims, op.condition.constraints
    apply = _observing(AffineMap(dims, op.condition.symbols, tuple(e for e, _ in constraints)))

    def run(frame: Frame, *operands: Any) -> list[Any]:
        pairs = zip(apply(operands), constraints, strict=True)
        holds = all(x == 0 if is_equality else x >= 0 for x, (_, is_equality) in pairs)
        region = op.then_region if holds else op.else_region
        return list(frame.run(region)) if region.blocks else []

    return run


@rule(affine.Parallel)
def parallel(op: affine.Parallel) -> Run:
    lower, upper = _observing(op.lowerBoundsMap), _observing(op.upperBoundsMap)
    if "assign" in op.reductions:
        raise UnsupportedError("reduces by assignment, whose result depends on the order of trips")
    kinds = list(zip(op.reductions, (value.type for value in op.results), strict=True))
    combiners = [combiner(kind, type, op) for kind, type in kinds]
    split = len(op.lower_inputs)

    def run(frame: Frame, *operands: Any) -> list[Any]:
        lows, highs = iter(lower(operands[:split])), iter(upper(operands[split:]))
        ranges = [
            trips(max(islice(lows, low)), min(islice(highs, high)), step)
            for low, high, step in zip(
                op.lowerBoundsGroups, op.upperBoundsGroups, op.steps, strict=True
            )
        ]
        totals = [identity(kind, type) for kind, type in kinds]
        for point in points(ranges):
            parts = zip(combiners, totals, frame.run_scope(op.body, point), strict=True)
            totals = [combine(total, part) for combine, total, part in parts]
        return totals

    return run


@rule(affine.Load, affine.VectorLoad)
def load(op: affine.Load | affine.VectorLoad) -> Run:
    apply, type = _observing(op.map), op.result.type

    def run(_: Frame, buffer: Buffer, *operands: Any) -> Any:
        holder, key = block(buffer, apply(operands), type)
        return holder[key]

    return run


@rule(affine.Store, affine.VectorStore)
def store(op: affine.Store | affine.VectorStore) -> Run:
    apply, type = _observing(op.map), op.value.type

    def run(_: Frame, value: Any, buffer: Buffer, *operands: Any) -> None:
        holder, key = block(buffer, apply(operands), type)
        holder[key] = value

    return run


def _inner_basis(static: Sequence[int], dynamic: Sequence[Any], count: int) -> list[int]:
    """The sizes of all of `count` dimensions but the outermost, whose size changes nothing."""
    basis = fill_in(static, dynamic)
    return basis[len(basis) - count + 1 :]


@rule(affine.DelinearizeIndex)
def delinearize(op: affine.DelinearizeIndex) -> Run:
    def run(_: Frame, index: Any, *sizes: Any) -> list[Any]:
        digits: list[Any] = []
        for size in reversed(_inner_basis(op.static_basis, sizes, len(op.values))):
            if not size:
                raise Trap("divides by zero: its basis has a size of 0")
            digits.append(compute(np.mod, index, size))
            index = compute(np.floor_divide, index, size)
        return [index, *reversed(digits)]

    return run


@rule(affine.LinearizeIndex)
def linearize(op: affine.LinearizeIndex) -> Run:
    if not (count := len(op.multi_index)):
        return giving(np.int64(0))

    def run(_: Frame, *operands: Any) -> Any:
        total, basis = operands[0], _inner_basis(op.static_basis, operands[count:], count)
        for digit, size in zip(operands[1:count], basis, strict=True):
            total = compute(np.add, compute(np.multiply, total, size), digit)
        return total

    return run
