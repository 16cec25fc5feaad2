"""Rules for constants, for affine maps, and for ops that work element by element."""

import functools
import math as pymath
from collections.abc import Callable

from terrace.backends.cuda.emit import functions, index, integers, values
from terrace.backends.cuda.emit.code import Code, Reg
from terrace.backends.cuda.emit.emitter import RULES, Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.reals import Real, widened
from terrace.backends.cuda.emit.values import Buffer, Scalar
from terrace.backends.emitting.elementwise import (
    DOUBLE_DIGITS,
    SPARE_BITS,
    combining_op,
    least_normal,
    require_rounding_to_nearest,
    require_same_bits,
    result_element,
    short_name,
    source_element,
)
from terrace.dialects import affine, arith, builtin
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.affine import Operator
from terrace.ir.attributes import Elements, FloatAttr, IntegerAttr, scalar_array
from terrace.ir.types import BF16, F32, F64, I1, FloatType, IntegerType, Type, element_type

ElementRule = Callable[..., Scalar | list[Scalar]]
"""Takes the emitter, the op and one element of each operand, and gives one of each result."""


def by_elements(dialect: str, names: str) -> Callable[[ElementRule], ElementRule]:
    def register(compute: ElementRule) -> ElementRule:
        def emit(e: Emitter, op: Operation) -> None:
            values.size_of(op.operands[0].type)  # It refuses a cast of a memref.
            made = [
                compute(e, op, *each) for each in zip(*map(e.elements, op.operands), strict=True)
            ]
            for position, result in enumerate(op.values):
                e.bind(
                    result, [each[position] if isinstance(each, list) else each for each in made]
                )

        RULES.update({f"{dialect}.{name}": emit for name in names.split()})
        return compute

    return register


@rule(arith.Constant)
def constant(e: Emitter, op: arith.Constant) -> None:
    values.size_of(op.result.type)
    value = op.value
    if not isinstance(value, Elements | IntegerAttr | FloatAttr):
        fix = "write it as a number, or as dense<...>"
        raise UnsupportedError("this kind of constant cannot be compiled for a GPU", fix=fix)
    data = value.array() if isinstance(value, Elements) else scalar_array(value)
    e.bind(op.result, values.constants(e.code, op.result.type, data))


def _as_index(number: Index | int) -> Index:
    return Index(number) if isinstance(number, int) else number


def _compute(code: Code, operator: Operator, lhs: Index | int, rhs: Index | int) -> Index:
    x, y = _as_index(lhs), _as_index(rhs)
    match operator:
        case "+":
            return x + y
        case "*":
            return index.multiply(code, x, y)
        case "floordiv" | "mod":
            return index.divide(code, x, y)[operator == "mod"]
        case "ceildiv":
            return index.divide_up(code, x, y)


@rule(affine.Apply, affine.Min, affine.Max)
def mapping(e: Emitter, op: affine.Mapping) -> None:
    results = op.map.evaluate(e.indices(op.inputs), functools.partial(_compute, e.code))
    pick = functools.partial(index.extreme, e.code, "min" if isinstance(op, affine.Min) else "max")
    e.bind(op.result, functools.reduce(pick, map(_as_index, results)))


def binary(e: Emitter, name: str, type: Type, x: Scalar, y: Scalar) -> Scalar:
    """The `arith` op called `name`."""
    if not isinstance(type, FloatType):
        return integers.binary(e.code, name, type, x, y)
    a, b = (widened(e.code, values.register(e.code, each), type) for each in (x, y))
    match name:
        case "addf" | "subf" | "mulf":  # Without a rounding, ptxas may fuse them.
            result = a.op(name[:3] + ".rn" * (e.strict or type.width == 16), b)
        case "divf":
            result = a / b
        case "remf":
            result = functions.remainder(a, b)
        case "maximumf" | "minimumf":
            result = a.extreme(name[:3], b)
        case _:
            result = a.op(name[:3], b)
    return result.narrowed(type)


def combine(e: Emitter, kind: str, type: Type, x: Scalar, y: Scalar) -> Scalar:
    """One step of a reduction of this `vector.kind`."""
    return binary(e, combining_op(kind, type), type, x, y)


def _fit_for_double(code: Code, x: Reg, *, signed: bool) -> Reg:
    """An integer that an f64 holds exactly, and that rounds to a narrower type as `x` does.

    The last bit that a large one keeps is set if any after it was, so it lands on no false tie.
    """
    sticky = code.value(64, "add.s64", code.value(64, "and.b64", x, SPARE_BITS), SPARE_BITS)
    odd = code.value(64, "and.b64", code.value(64, "or.b64", x, sticky), ~SPARE_BITS)
    size = code.value(64, "abs.s64", x) if signed else x
    return code.select(code.value(1, "setp.lt.u64", size, 2**DOUBLE_DIGITS), x, odd)


def convert(code: Code, x: Scalar, source: Type, target: Type, *, signed: bool = True) -> Scalar:
    """The same number in another type, as nearly as that allows."""
    if source is target:
        return x
    if not isinstance(source, FloatType):
        number = integers.as_index(code, x, source, signed=signed)
        if not isinstance(target, FloatType):
            return integers.from_index(code, number, target)
        # Only bf16 has both the range and few enough digits for a detour through f32 to show.
        largest = max(map(abs, number.bounds))
        bits = 64 if target is F64 or (target is BF16 and largest > 2**24) else 32
        whole = index.held(code, number, number.bits)
        if target is BF16 and largest > 2**DOUBLE_DIGITS:
            whole = _fit_for_double(code, whole, signed=signed)
        opcode = f"cvt.rn.f{bits}.{'s' if signed else 'u'}{number.bits}"
        return Real(code, code.value(bits, opcode, whole)).narrowed(target)
    real = widened(code, values.register(code, x), source)
    if isinstance(target, FloatType):
        return real.narrowed(target)
    bits = max(values.bits_of(target), 32)
    opcode = f"cvt.rzi.{'s' if signed else 'u'}{bits}.f{real.bits}"
    return values.from_bits(code, code.value(bits, opcode, real.register), target)


@by_elements("arith", "addi subi muli andi ori xori maxsi maxui minsi minui shli shrsi shrui")
@by_elements("arith", "divsi divui remsi remui ceildivsi ceildivui floordivsi")
@by_elements("arith", "addf subf mulf divf remf maxnumf minnumf maximumf minimumf")
def arithmetic(e: Emitter, op: Operation, x: Scalar, y: Scalar) -> Scalar:
    return binary(e, short_name(op), result_element(op), x, y)


@by_elements("arith", "negf")
def negate(e: Emitter, op: Operation, x: Reg) -> Reg:
    return e.code.value(16, "xor.b16", x, "0x8000") if x.bits == 16 else (-Real(e.code, x)).register


@by_elements("arith", "cmpi")
def compare_integers(e: Emitter, op: arith.CmpI, x: Scalar, y: Scalar) -> Reg:
    return integers.compare(e.code, op.predicate, source_element(op), x, y)


@by_elements("arith", "cmpf")
def compare_floats(e: Emitter, op: arith.CmpF, x: Reg, y: Reg) -> Reg:
    if (name := op.predicate) in ("true", "false"):
        return e.code.constant(1, name == "true")
    how = {"ord": "num", "uno": "nan"}.get(name, name[1:] + "u" * (name[0] == "u"))
    return widened(e.code, x, source_element(op)).test(how, widened(e.code, y, source_element(op)))


@rule(arith.Select)
def select(e: Emitter, op: arith.Select) -> None:
    code, conditions, (xs, ys) = e.code, e.registers(op.condition), e.all(op.operands[1:])
    if isinstance(xs, Buffer) or isinstance(ys, Buffer):
        join = values.Join(code)
        join.assign([ys])
        with code.when(conditions[0]):
            join.assign([xs])
        e.bind_all(op.values, join.read())
    else:
        triples = zip(conditions * (len(xs) // len(conditions)), xs, ys, strict=True)
        e.bind(op.result, [values.select(code, *each) for each in triples])


@by_elements("arith", "extf truncf extsi extui trunci index_cast index_castui")
@by_elements("arith", "sitofp uitofp fptosi fptoui")
def conversion(e: Emitter, op: Operation, x: Scalar) -> Scalar:
    require_rounding_to_nearest(op)
    values.bits_of(result_element(op))
    return convert(e.code, x, source_element(op), result_element(op), signed="ui" not in op.name)


@by_elements("arith", "bitcast")
def bitcast(e: Emitter, op: Operation, x: Reg) -> Reg:
    type = result_element(op)
    return x if type is I1 else index.resized(e.code, x, values.bits_of(type))


@rule(builtin.UnrealizedCast)
def change_sign(e: Emitter, op: builtin.UnrealizedCast) -> None:
    require_same_bits(op)
    e.bind(op.outputs[0], e.elements(op.inputs[0]))


@by_elements("arith", "addui_extended mulsi_extended mului_extended")
def extended(e: Emitter, op: Operation, x: Scalar, y: Scalar) -> list[Scalar]:
    code, type = e.code, source_element(op)
    low = integers.binary(code, short_name(op)[:3] + "i", type, x, y)
    if short_name(op) == "addui_extended":
        return [low, integers.compare(code, "ult", type, low, x)]
    return [low, integers.high_product(code, type, x, y, signed="mulsi" in op.name)]


def _function(e: Emitter, name: str, type: Type, *operands: Reg) -> Reg:
    reals = [widened(e.code, each, type) for each in operands]
    if name in functions.SINGLE and type is not F64 and not e.strict:
        return functions.SINGLE[name](*reals).narrowed(type)
    if name in functions.EXACT:
        return functions.EXACT[name](*reals).narrowed(type)
    return functions.DOUBLE[name](*(each.double() for each in reals)).narrowed(type)


@by_elements("math", " ".join({*functions.DOUBLE, *functions.EXACT} - {"powf"}))
def function(e: Emitter, op: Operation, *operands: Reg) -> Reg:
    approximate = {"afn", "fast"} & {*op.properties.get("fastmath", "").split(",")}
    if approximate and op.name == "math.exp2" and result_element(op) is F32 and not e.strict:
        return Real(e.code, operands[0]).op("ex2.approx.ftz").register
    return _function(e, short_name(op), result_element(op), *operands)


@by_elements("math", "sincos")
def sincos(e: Emitter, op: Operation, x: Reg) -> list[Scalar]:
    return [_function(e, name, source_element(op), x) for name in ("sin", "cos")]


@by_elements("math", "powf fpowi")
def power(e: Emitter, op: Operation, x: Reg, y: Scalar) -> Reg:
    code, type, exponent = e.code, result_element(op), arith.constant_number(op.operands[1])
    base, counted = widened(code, x, type), element_type(op.operands[1].type)
    if exponent and (exponent == 2 or (exponent in (3, 4) and not e.strict)):
        return functools.reduce(Real.__mul__, [base] * int(exponent)).narrowed(type)
    if isinstance(counted, FloatType):
        return _function(e, "powf", type, x, values.register(code, y))
    times = Real(code, values.register(code, convert(code, y, counted, F64)))
    size = functions.magnitude_power(base.double(), times)
    # A huge odd exponent is rounded to an even one, so the sign is found apart.
    odd = values.register(code, convert(code, y, counted, I1))
    return size.where(odd, size.signed_as(base.double())).narrowed(type)


@by_elements("math", "fma")
@by_elements("vector", "fma")
def multiply_add(e: Emitter, op: Operation, *operands: Reg) -> Reg:
    x, y, z = (widened(e.code, each, result_element(op)) for each in operands)
    if result_element(op) not in (F32, F64):  # In f32 it would be rounded twice.
        x, y, z = x.double(), y.double(), z.double()
    return x.fma(y, z).narrowed(result_element(op))


@by_elements("math", "copysign")
def copy_sign(e: Emitter, op: Operation, x: Reg, y: Reg) -> Reg:
    if x.bits > 16:
        return Real(e.code, x).signed_as(Real(e.code, y)).register
    size, sign = e.code.value(16, "and.b16", x, "0x7FFF"), e.code.value(16, "and.b16", y, "0x8000")
    return e.code.value(16, "or.b16", size, sign)


@by_elements("math", "clampf")
def clamp(e: Emitter, op: Operation, x: Reg, low: Reg, high: Reg) -> Scalar:
    type = result_element(op)
    return binary(e, "maximumf", type, binary(e, "minimumf", type, x, high), low)


@by_elements("math", "isnan isinf isfinite isnormal")
def classify(e: Emitter, op: Operation, x: Reg) -> Reg:
    size, name = abs(widened(e.code, x, source_element(op))), short_name(op)
    found = size.test({"isnan": "nan", "isinf": "eq"}.get(name, "lt"), pymath.inf)
    if name != "isnormal":
        return found
    least = least_normal(source_element(op))
    return e.code.value(1, "and.pred", found, size.test("ge", least))


@by_elements("math", "absi")
def magnitude(e: Emitter, op: Operation, x: Scalar) -> Scalar:
    x = integers.extended(e.code, x, source_element(op), signed=True)
    return values.from_bits(e.code, e.code.value(x.bits, f"abs.s{x.bits}", x), source_element(op))


@by_elements("math", "ctlz cttz ctpop")
def count_bits(e: Emitter, op: Operation, x: Scalar) -> Scalar:
    return integers.count_bits(e.code, short_name(op), source_element(op), x)


@by_elements("math", "ipowi")
def integer_power(e: Emitter, op: Operation, x: Scalar, y: Scalar) -> Scalar:
    return integers.power(e.code, source_element(op), x, y)


def multiply_accumulate(
    e: Emitter, kind: str, type: Type, x: Scalar, y: Scalar, total: Scalar
) -> Scalar:
    if kind == "add" and type in (F32, F64) and not e.strict:
        a, b, c = (Real(e.code, values.register(e.code, each)) for each in (x, y, total))
        return a.fma(b, c).register
    return combine(e, kind, type, total, combine(e, "mul", type, x, y))


def is_signed(type: Type) -> bool:
    return not (isinstance(type, IntegerType) and type.signedness == "u")
