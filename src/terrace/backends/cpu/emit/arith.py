"""Rules for constants and for ops that work element by element: one row at a time."""

import math as pymath
from collections.abc import Callable

import numpy as np

from terrace.analysis import pairs
from terrace.backends.cpu import vecmath
from terrace.backends.cpu.emit import lanes, numbers, values
from terrace.backends.cpu.emit.code import BIT, Reg, word
from terrace.backends.cpu.emit.emitter import RULES, Emitter, rule
from terrace.backends.emitting.elementwise import (
    least_normal,
    require_rounding_to_nearest,
    require_same_bits,
    result_element,
    short_name,
    source_element,
)
from terrace.backends.emitting.shuffles import shape_of
from terrace.dialects import arith, builtin, index, math, scf, vector
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import Elements, FloatAttr, IntegerAttr, scalar_array
from terrace.ir.types import F32, F64, I1, Type, element_type

RowRule = Callable[..., Reg | list[Reg]]
"""Takes the emitter, the op and one row of each operand, and gives one of each result."""


def by_rows(*names: str) -> Callable[[RowRule], RowRule]:
    def register(compute: RowRule) -> RowRule:
        def emit(e: Emitter, op: Operation) -> None:
            operands = list(zip(*map(e.rows, op.operands), strict=True))
            rows = {each: compute(e, op, *each) for each in dict.fromkeys(operands)}
            for position, result in enumerate(op.values):
                made = [rows[each] for each in operands]
                e.bind(result, [row if isinstance(row, Reg) else row[position] for row in made])

        RULES.update(dict.fromkeys(names, emit))
        return compute

    return register


def _named(dialect: str, names: str) -> list[str]:
    return [f"{dialect}.{name}" for name in names.split()]


@rule(arith.Constant)
def constant(e: Emitter, op: arith.Constant) -> None:
    if op in e.module.unit.slots:
        scalar = e.slot(op, values.scalar_kind(result_element(op)))
        e.bind(op.result, lanes.arrange(e.code, [scalar], np.zeros(shape_of(op.result), int)))
    elif isinstance(op.value, Elements):
        e.bind(op.result, values.constant(op.result.type, np.ascontiguousarray(op.value.array())))
    else:
        assert isinstance(op.value, IntegerAttr | FloatAttr)
        e.bind(op.result, values.constant(op.result.type, scalar_array(op.value)))


@by_rows(
    *_named("arith", "subi muli andi ori xori maxsi maxui minsi minui shli shrsi shrui"),
    *_named("arith", "divsi divui remsi remui ceildivsi ceildivui floordivsi"),
    *_named("arith", "addf subf mulf divf remf"),
)
def binary(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    return numbers.binary(e, short_name(op), result_element(op), x, y)


@rule(arith.AddI)
def add_integers(e: Emitter, op: Operation) -> None:
    words = pairs.factors(op.values[0]) if shape_of(op.values[0]) else None
    rows = zip(*map(e.rows, words or op.operands), strict=True)
    sums = (numbers.dot_pairs(e.code, x, y) if words else e.code.op("add", x, y) for x, y in rows)
    e.bind(op.values[0], list(sums))


@by_rows(*_named("arith", "maximumf minimumf"))
def extreme(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    """A constant bound, as in a ReLU, saves most of the work."""
    name, winning_sign = short_name(op), 1 if short_name(op) == "maximumf" else -1
    for operand, row, other in (op.operands[1], y, x), (op.operands[0], x, y):
        bound = vector.uniform(operand)
        if bound is None or pymath.isnan(bound) or e.target.architecture != "x86_64":
            continue
        if bound != 0 or pymath.copysign(1, bound) == winning_sign:
            return numbers.clamp(e.code, name, result_element(op), other, row)
    return numbers.binary(e, name, result_element(op), x, y)


@by_rows(*_named("arith", "maxnumf minnumf"))
def extreme_number(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    """x86 has an instruction for this where one operand is no NaN, as a running maximum is not."""
    for operand, row, other in (op.operands[1], y, x), (op.operands[0], x, y):
        if (
            e.target.architecture == "x86_64"
            and result_element(op) in (F32, F64)
            and _is_number(operand)
        ):
            beyond = e.code.compare("ogt" if short_name(op) == "maxnumf" else "olt", other, row)
            return e.code.select(beyond, other, row)
    return numbers.binary(e, short_name(op), result_element(op), x, y)


def _is_number(value: AnyValue) -> bool:
    """Whether `value` cannot be NaN: it starts as a constant, which only `maxnumf` replaces."""
    pending, seen = [value], {value}
    for each in pending:
        op = each.owner if isinstance(each.owner, Operation) else each.owner.parent
        if (constant := vector.uniform(each)) is not None and not pymath.isnan(constant):
            continue
        if isinstance(op, scf.For):
            position = each.index - (each.owner is not op)
            sources = [op.inits[position], op.body.entry.terminator.operands[position]]
        elif isinstance(op, arith.Select):
            sources = [op.true_value, op.false_value]
        elif isinstance(op, arith.MaxNumF | arith.MinNumF):
            sources = [next((x for x in op.operands if x in seen or not x.producer), op.rhs)]
        else:
            return False
        pending += (source for source in sources if source not in seen)
        seen.update(sources)
    return True


@by_rows("arith.negf")
def negate(e: Emitter, op: Operation, x: Reg) -> Reg:
    if x.kind.element == "i16":
        return e.code.op("xor", x, -0x8000)
    return e.code.value(x.kind, f"fneg {x}")


@by_rows("arith.cmpi")
def compare_integers(e: Emitter, op: arith.CmpI, x: Reg, y: Reg) -> Reg:
    return e.code.compare(op.predicate, x, y)


@by_rows("arith.cmpf")
def compare_floats(e: Emitter, op: arith.CmpF, *rows: Reg) -> Reg:
    return e.code.compare(
        op.predicate, *(numbers.widen(e.code, x, source_element(op)) for x in rows)
    )


@rule(arith.Select)
def select(e: Emitter, op: arith.Select) -> None:
    xs, ys, conditions = e.rows(op.true_value), e.rows(op.false_value), e.rows(op.condition)
    conditions = conditions * len(xs) if len(conditions) == 1 else conditions
    e.bind(op.result, map(e.code.select, conditions, xs, ys))


@by_rows(*_named("arith", "extf truncf"))
def convert_float(e: Emitter, op: Operation, x: Reg) -> Reg:
    require_rounding_to_nearest(op)
    return numbers.extend(e.code, x, source_element(op), result_element(op))


@by_rows(
    *_named("arith", "extsi extui trunci index_cast index_castui"), "index.casts", "index.castu"
)
def resize(e: Emitter, op: Operation, x: Reg) -> Reg:
    element = values.scalar_kind(result_element(op)).element
    return e.code.resize(x, element, signed=not op.name.endswith(("ui", "castu")))


@by_rows(*_named("arith", "sitofp uitofp"))
def to_float(e: Emitter, op: Operation, x: Reg) -> Reg:
    return numbers.integer_to_float(
        e.code, x, result_element(op), signed=short_name(op) == "sitofp"
    )


@by_rows(*_named("arith", "fptosi fptoui"))
def to_integer(e: Emitter, op: Operation, x: Reg) -> Reg:
    """A float out of range gives some integer, and the same one to the check of an index."""
    wide = numbers.widen(e.code, x, source_element(op))
    result = e.code.cast(short_name(op), wide, values.scalar_kind(result_element(op)).element)
    return e.code.value(result.kind, f"freeze {result}")


@rule(builtin.UnrealizedCast)
def change_sign(e: Emitter, op: builtin.UnrealizedCast) -> None:
    require_same_bits(op)
    e.bind(op.outputs[0], e.rows(op.inputs[0]))


@by_rows("arith.bitcast")
def bitcast(e: Emitter, op: Operation, x: Reg) -> Reg:
    return e.code.cast("bitcast", x, values.scalar_kind(result_element(op)).element)


@by_rows(*(f"math.{name}" for name in sorted(vecmath.NAMES - {"exp", "powf"})), "vector.fma")
def function(e: Emitter, op: Operation, *rows: Reg) -> Reg:
    return numbers.function(e, short_name(op), result_element(op), *rows)


@by_rows("math.powf")
def float_power(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    exponent = vector.uniform(op.operands[1])
    if exponent == 2 or (exponent in (3, 4) and not e.strict):
        return _to_the(e, result_element(op), x, int(exponent or 0))
    return numbers.function(e, "powf", result_element(op), x, y)


@by_rows("math.fpowi")
def integer_power(e: Emitter, op: math.FPowI, x: Reg, y: Reg) -> Reg:
    code, element = e.code, result_element(op)
    exponent = None if element_type(op.rhs.type) is I1 else vector.uniform(op.rhs)  # True is -1.
    if exponent in (-1, 0, 1, 2) or (exponent in range(9) and not e.strict):
        return _to_the(e, element, x, int(exponent or 0))
    wide = code.cast("fpext", numbers.widen(code, x, element), "double")
    size = code.intrinsic("fabs", wide)
    size = numbers.function(e, "powf", F64, size, code.cast("sitofp", y, "double"))
    # A huge odd exponent would be rounded to an even one, so the sign is found apart.
    result = code.select(code.resize(y, "i1"), code.intrinsic("copysign", size, wide), size)
    return numbers.narrow(code, result, element)


def _to_the(e: Emitter, element: Type, x: Reg, exponent: int) -> Reg:
    wide = numbers.widen(e.code, x, element)
    one = wide.kind.all("1.0")
    result = numbers.power(e.code, "fmul", wide, one, exponent)
    return numbers.narrow(
        e.code, e.code.op("fdiv", one, result) if exponent < 0 else result, element
    )


@by_rows("math.ipowi")
def power_of_integer(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    """A negative power is 0, unless the base is 1 or -1."""
    code = e.code
    result = numbers.power(code, "mul", x, x.kind.all(1), y)
    is_unit = code.compare("eq", code.intrinsic("abs", x, "i1 false"), 1)
    return code.select(code.op("or", is_unit, code.compare("sge", y, 0)), result, x.kind.zero)


@by_rows(*_named("math", "absi ctlz cttz ctpop"))
def count_bits(e: Emitter, op: Operation, x: Reg) -> Reg:
    flags = [] if short_name(op) == "ctpop" else ["i1 false"]
    return e.code.intrinsic("abs" if short_name(op) == "absi" else short_name(op), x, *flags)


@by_rows(*_named("arith", "addui_extended mulsi_extended mului_extended"))
def extended(e: Emitter, op: Operation, x: Reg, y: Reg) -> list[Reg]:
    code, kind = e.code, x.kind
    if short_name(op) == "addui_extended":
        total = code.op("add", x, y)
        return [total, code.compare("ult", total, x)]
    wide = (code.resize(row, f"i{2 * kind.bits}", signed="mulsi" in op.name) for row in (x, y))
    product = code.op("mul", *wide)
    return [
        code.resize(row, kind.element) for row in (product, code.op("lshr", product, kind.bits))
    ]


@by_rows("math.sincos")
def sincos(e: Emitter, op: Operation, x: Reg) -> list[Reg]:
    return [numbers.function(e, name, source_element(op), x) for name in ("sin", "cos")]


@by_rows("math.exp")
def exponential(e: Emitter, op: Operation, x: Reg) -> Reg:
    capped = op.operands[0].owner
    caps = map(vector.uniform, capped.operands) if isinstance(capped, arith.MinimumF) else ()
    small = any(cap is not None and cap <= vecmath.SMALL for cap in caps)
    return numbers.function(e, "exp", result_element(op), x, small=small)


@by_rows("math.clampf")
def clamp(e: Emitter, op: Operation, x: Reg, low: Reg, high: Reg) -> Reg:
    capped = numbers.binary(e, "minimumf", result_element(op), x, high)
    return numbers.binary(e, "maximumf", result_element(op), capped, low)


@by_rows(*_named("math", "isnan isinf isfinite isnormal"))
def classify(e: Emitter, op: Operation, x: Reg) -> Reg:
    code, name = e.code, short_name(op)
    size = code.intrinsic("fabs", numbers.widen(code, x, source_element(op)))
    test = {"isnan": "uno", "isinf": "oeq"}.get(name, "one")
    found = code.compare(test, size, size.kind.all("0x7FF0000000000000"))
    if name != "isnormal":
        return found
    least = size.kind.all(values.float_literal(np.float64(least_normal(source_element(op)))))
    return code.op("and", found, code.compare("oge", size, least))


@by_rows(
    *_named("index", "add sub mul and or xor maxs maxu mins minu shl shrs shru"),
    *_named("index", "divs divu rems remu ceildivs ceildivu floordivs"),
)
def index_binary(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    return numbers.binary(e, short_name(op) + "i", result_element(op), x, y)


@rule(index.Cmp)
def compare_indices(e: Emitter, op: index.Cmp) -> None:
    e.bind(op.result, e.code.compare(op.pred, e.one(op.lhs), e.one(op.rhs)))


@rule(index.Constant)
def index_constant(e: Emitter, op: index.Constant) -> None:
    e.bind(op.result, word(op.value))


@rule(index.BoolConstant)
def bool_constant(e: Emitter, op: index.BoolConstant) -> None:
    e.bind(op.result, BIT.all(-op.value))


@rule(index.SizeOf)
def size_of_index(e: Emitter, op: index.SizeOf) -> None:
    e.bind(op.result, word(64))
