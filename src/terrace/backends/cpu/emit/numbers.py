"""Arithmetic on rows. No operand makes it trap, or leaves LLVM free to assume anything."""

from terrace.backends.cpu import vecmath
from terrace.backends.cpu.emit import lanes
from terrace.backends.cpu.emit.code import Code, Kind, Reg
from terrace.backends.cpu.emit.emitter import Emitter
from terrace.backends.cpu.emit.values import scalar_kind
from terrace.backends.emitting.elementwise import DOUBLE_DIGITS, SPARE_BITS, combining_op
from terrace.ir.types import BF16, F16, F32, F64, FloatType, IntegerType, Type

_PLAIN = {"addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor"}
_EXTREMES = {"maxsi": "smax", "minsi": "smin", "maxui": "umax", "minui": "umin"}
_SHIFTS = {"shli": "shl", "shrui": "lshr", "shrsi": "ashr"}
_FLOAT = {"addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv", "remf": "frem"}
_NAN = "0x7FF8000000000000"


def widen(code: Code, x: Reg, element: Type) -> Reg:
    """f16 and bf16 as f32, in which they are computed. Other floats stay as they are."""
    if element is F16:
        return code.cast("fpext", code.cast("bitcast", x, "half"), "float")
    if element is BF16:
        return code.cast("bitcast", code.op("shl", code.cast("zext", x, "i32"), 16), "float")
    return x


def narrow(code: Code, x: Reg, element: Type) -> Reg:
    """An f32 or an f64 as `element`, rounded once."""
    if element in (F32, F64):
        return code.cast("fpext" if element is F64 else "fptrunc", x, scalar_kind(element).element)
    if x.kind.element == "double":
        x = _round_to_odd(code, x)
    if element is F16:
        return code.cast("bitcast", code.cast("fptrunc", x, "half"), "i16")
    bits = code.cast("bitcast", x, "i32")
    high = code.op("lshr", bits, 16)
    biased = code.op("add", code.op("add", bits, 0x7FFF), code.op("and", high, 1))
    quiet = code.op("or", high, 0x40)
    rounded = code.select(code.compare("uno", x, x), quiet, code.op("lshr", biased, 16))
    return code.cast("trunc", rounded, "i16")


def _round_to_odd(code: Code, x: Reg) -> Reg:
    """An f32 that rounds to a narrower type as `x` does: the nearest may land on a false tie."""
    nearest = code.cast("fptrunc", x, "float")
    back = code.cast("fpext", nearest, "double")
    overshot = code.compare("ogt", code.intrinsic("fabs", back), code.intrinsic("fabs", x))
    bits = code.op("sub", code.cast("bitcast", nearest, "i32"), code.cast("zext", overshot, "i32"))
    inexact = code.cast("zext", code.compare("one", back, x), "i32")
    return code.cast("bitcast", code.op("or", bits, inexact), "float")


def extend(code: Code, x: Reg, source: Type, target: Type) -> Reg:
    """An operand of a product as the type of the sum."""
    if source is target:
        return x
    unsigned = isinstance(source, IntegerType) and source.signedness == "u"
    if isinstance(source, FloatType):
        return narrow(code, widen(code, x, source), target)
    if isinstance(target, FloatType):
        return integer_to_float(code, x, target, signed=not unsigned)
    return code.resize(x, scalar_kind(target).element, signed=not unsigned)


def integer_to_float(code: Code, x: Reg, element: Type, *, signed: bool) -> Reg:
    # Only bf16 has both the range and few enough digits for a detour through f32 to show.
    wide = "double" if element is F64 or (element is BF16 and x.kind.bits > 24) else "float"
    if element is BF16 and x.kind.bits > DOUBLE_DIGITS:
        x = _fit_for_double(code, x, signed=signed)
    return narrow(code, code.cast("sitofp" if signed else "uitofp", x, wide), element)


def _fit_for_double(code: Code, x: Reg, *, signed: bool) -> Reg:
    """An integer that an f64 holds exactly, and that rounds to a narrower type as `x` does.

    As in `_round_to_odd`, the last bit that a large one keeps is set if any after it was.
    """
    sticky = code.op("add", code.op("and", x, SPARE_BITS), SPARE_BITS)
    odd = code.op("and", code.op("or", x, sticky), ~SPARE_BITS)
    size = code.intrinsic("abs", x, "i1 false") if signed else x
    return code.select(code.compare("ult", size, 1 << DOUBLE_DIGITS), x, odd)


def binary(e: Emitter, name: str, element: Type, x: Reg, y: Reg) -> Reg:
    """The `arith` op called `name`."""
    code = e.code
    if isinstance(element, FloatType):
        x, y = widen(code, x, element), widen(code, y, element)
        if name in _FLOAT:
            fuses = not e.strict and element in (F32, F64) and name in ("addf", "subf", "mulf")
            result = code.op(_FLOAT[name] + " contract" * fuses, x, y)
        elif name in ("maximumf", "minimumf") and e.target.architecture == "x86_64":
            result = _extreme(code, x, y, largest=name == "maximumf")
        else:
            result = code.intrinsic(name.removesuffix("f"), x, y)
        return narrow(code, result, element)
    if name in _PLAIN:
        return code.op(_PLAIN[name], x, y)
    if name in _EXTREMES:
        return code.intrinsic(_EXTREMES[name], x, y)
    if name in _SHIFTS:
        return _shift(code, _SHIFTS[name], x, y)
    return divide(code, name, x, y)


def _extreme(code: Code, x: Reg, y: Reg, *, largest: bool) -> Reg:
    """x86's max and min give their second operand for a NaN or a tie, so we ask both ways round."""
    test, integer = "ogt" if largest else "olt", f"i{x.kind.bits}"
    one, other = (
        code.cast("bitcast", code.select(code.compare(test, a, b), a, b), integer)
        for a, b in ((x, y), (y, x))
    )
    # The sign of two zeros is the AND of theirs for a maximum. An OR also keeps a NaN a NaN.
    merged = code.cast("bitcast", code.op("and" if largest else "or", one, other), x.kind.element)
    return code.select(code.compare("uno", x, y), x.kind.all(_NAN), merged) if largest else merged


def clamp(code: Code, name: str, element: Type, x: Reg, bound: Reg) -> Reg:
    """`maximumf` or `minimumf` with a bound that is no NaN, and that wins a tie of zeros."""
    x, bound = widen(code, x, element), widen(code, bound, element)
    beyond = code.compare("ugt" if name == "maximumf" else "ult", x, bound)
    return narrow(code, code.select(beyond, x, bound), element)


def _shift(code: Code, opcode: str, x: Reg, amount: Reg) -> Reg:
    """A shift by the whole width or more moves every bit out."""
    most = x.kind.all(x.kind.bits - 1)
    shifted = code.op(opcode, x, code.intrinsic("umin", amount, most))
    if opcode == "ashr":
        return shifted
    return code.select(code.compare("ule", amount, most), shifted, x.kind.zero)


def divide(code: Code, name: str, x: Reg, y: Reg) -> Reg:
    """An integer division. Where the CPU would trap it divides by 1, so MIN / -1 wraps round."""
    kind, signed = x.kind, name.endswith("si")
    if signed and kind.bits == 1:  # It cannot hold 1.
        wide = divide(code, name, code.resize(x, "i8"), code.resize(y, "i8"))
        return code.resize(wide, "i1")
    traps = code.compare("eq", y, 0)
    if signed:
        lowest = code.compare("eq", x, -(1 << kind.bits - 1))
        traps = code.op("or", traps, code.op("and", lowest, code.compare("eq", y, -1)))
    y = code.select(traps, kind.all(1), y)
    sign = "s" if signed else "u"
    if name.startswith("rem"):
        return code.op(f"{sign}rem", x, y)
    quotient = code.op(f"{sign}div", x, y)
    if name.startswith("div"):
        return quotient
    inexact, up = code.compare("ne", code.op("mul", quotient, y), x), name.startswith("ceil")
    if signed:
        inexact = code.op(
            "and", inexact, code.compare("sge" if up else "slt", code.op("xor", x, y), 0)
        )
    return code.op("add" if up else "sub", quotient, code.cast("zext", inexact, kind.element))


def combine(e: Emitter, kind: str, element: Type, x: Reg, y: Reg) -> Reg:
    """One step of a reduction of this `vector.kind`."""
    return binary(e, combining_op(kind, element), element, x, y)


def multiply_add(e: Emitter, kind: str, element: Type, x: Reg, y: Reg, total: Reg) -> Reg:
    if kind == "add" and element in (F32, F64) and not e.strict:
        return e.code.intrinsic("fmuladd", x, y, total)
    return combine(e, kind, element, total, combine(e, "mul", element, x, y))


def dot_pairs(code: Code, x: Reg, y: Reg) -> Reg:
    """See `analysis.pairs`. This is the spelling that LLVM makes one instruction of."""
    kind = Kind("i16", 2 * x.kind.lanes)
    wide = [code.resize(code.value(kind, f"bitcast {row} to {kind}"), "i32") for row in (x, y)]
    picks = lanes.every_lane([code.op("mul", *wide)])
    return code.op("add", lanes.gather(code, picks[::2]), lanes.gather(code, picks[1::2]))


def function(e: Emitter, name: str, element: Type, *operands: Reg, small: bool = False) -> Reg:
    """The `math` op called `name`, on floats. For `small`, see `vecmath.define`."""
    code = e.code
    rows = [widen(code, operand, element) for operand in operands]
    if name == "fma" and element in (F16, BF16):  # In f32 it would be rounded twice.
        rows = [code.cast("fpext", row, "double") for row in rows]
    kind = rows[0].kind
    made = vecmath.define(name, f"f{kind.bits}", kind.lanes, libm=e.strict, small=small)
    code.definitions.update(dict.fromkeys(made.definitions))
    return narrow(code, code.call(kind, made.symbol, *rows), element)


def power(code: Code, multiply: str, base: Reg, one: Reg, exponent: Reg | int) -> Reg:
    """`base` to the magnitude of a signed `exponent`, by squaring."""
    if isinstance(exponent, int):
        result = None
        for bit in reversed(f"{abs(exponent):b}"):
            if bit == "1":
                result = code.op(multiply, result, base) if result else base
            base = code.op(multiply, base, base)
        return result or one
    code.computes = True
    body, after = code.label([one.kind, one.kind, exponent.kind]), code.label()
    code.jump(body, [one, base, code.intrinsic("abs", exponent, "i1 false")])
    result, base, left = code.enter(body)
    result = code.select(code.cast("trunc", left, "i1"), code.op(multiply, result, base), result)
    left = _shift(code, "lshr", left, left.kind.all(1))
    more = lanes.tree(code, [code.compare("ne", left, 0)], lambda a, b: code.op("or", a, b))
    code.branch(more, (body, [result, code.op(multiply, base, base), left]), (after, ()))
    code.enter(after)
    return result
