"""No integer is divided by zero, and no loop stands still."""

from terrace.dialects import affine, arith, math, scf, vector
from terrace.ir import AnyValue
from terrace.ir.affine import AffineMap, Binary, Const
from terrace.ir.attributes import Elements
from terrace.ir.types import I1, TensorType, VectorType
from terrace.transforms.checks.counts import countable_trips
from terrace.transforms.checks.guard import Guard, checks
from terrace.transforms.indices import bounds_of


def every_lane(condition: AnyValue, g: Guard) -> AnyValue:
    if not isinstance(type := condition.type, VectorType):
        return condition
    if type.rank != 1:
        condition = g.b.add(vector.ShapeCast(condition, VectorType((type.size,), I1))).result
    return g.b.add(vector.Reduction("and", condition, None)).result


def _is_never_zero(value: AnyValue, g: Guard) -> bool:
    if isinstance(attribute := arith.constant_value(value), Elements):
        return bool(attribute.array().all())
    if isinstance(value.type, VectorType) or value.type is I1:
        return False
    return g.ranges.proves(g.form(value) - 1) or g.ranges.proves(-g.form(value) - 1)


@checks(arith.Division, math.IPowI)
def division(op: arith.Binary, g: Guard) -> None:
    if isinstance(op.result.type, TensorType):  # Its elements are checked once it is a loop.
        return
    if isinstance(op, arith.Division):
        if not _is_never_zero(op.rhs, g):
            message = "divides an integer by zero; test the divisor first"
            g.insist(every_lane(g.compare(op.rhs, "ne", 0), g), message)
    elif isinstance(op.rhs.type, VectorType) or not g.ranges.proves(g.form(op.rhs)):
        is_defined = g.any(g.compare(op.lhs, "ne", 0), g.compare(op.rhs, "sge", 0))
        g.insist(every_lane(is_defined, g), "raises 0 to a negative power; test the base first")


@checks(affine.Mapping)
def affine_division(op: affine.Mapping, g: Guard) -> None:
    exprs = list(op.map.results)
    for expr in exprs:
        exprs += (expr.lhs, expr.rhs) if isinstance(expr, Binary) else ()
    for expr in reversed(exprs):  # Inner divisors first, as outer ones are computed from them.
        if not isinstance(expr, Binary) or expr.operator in ("+", "*"):
            continue
        message = "divides by a number that is not positive; pass a divisor of at least 1"
        if isinstance(expr.rhs, Const):
            g.at_least(expr.rhs.value, 1, message)
        else:
            map = AffineMap(op.map.dims, op.map.symbols, (expr.rhs,))
            g.ranges.learn(divisor := g.b.add(affine.Apply(map, op.inputs)))
            g.at_least(divisor.result, 1, message)


_STANDS_STILL = "has a step that is not positive; pass a step of at least 1"


@checks(scf.For)
def step(op: scf.For, g: Guard) -> None:
    if op.unsignedCmp:
        g.insist(g.compare(op.step, "ne", 0), _STANDS_STILL)
    else:
        g.at_least(op.step, 1, _STANDS_STILL)


@checks(scf.Forall, scf.Parallel)
def steps(op: scf.Forall | scf.Parallel, g: Guard) -> None:
    for _, _, step in bounds_of(op):
        g.at_least(step, 1, _STANDS_STILL)
    countable_trips(op, g)
