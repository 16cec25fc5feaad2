"""Arithmetic on integers of any width. No operand makes it trap."""

from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.code import Code, Reg
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Scalar
from terrace.ir.types import I1, INDEX, Type, width_of

_OPCODES = {
    "addi": "add.s",
    "subi": "sub.s",
    "muli": "mul.lo.s",
    "andi": "and.b",
    "ori": "or.b",
    "xori": "xor.b",
    "maxsi": "max.s",
    "minsi": "min.s",
    "maxui": "max.u",
    "minui": "min.u",
}
_SHIFTS = {"shli": "shl.b", "shrui": "shr.u", "shrsi": "shr.s"}


def extended(code: Code, x: Scalar, type: Type, *, signed: bool) -> Reg:
    """`x` in all 32 or 64 bits of a register."""
    x = values.register(code, x)
    if type is I1:
        return code.value(32, "selp.b32", -1 if signed else 1, 0, x)
    if signed or width_of(type) == x.bits:
        return x
    return code.value(x.bits, f"and.b{x.bits}", x, (1 << width_of(type)) - 1)


def as_index(code: Code, x: Scalar, type: Type, *, signed: bool) -> Index:
    if isinstance(x, Index):
        return x
    x, width = extended(code, x, type, signed=signed), width_of(type)
    if not signed and width == 32:
        x = code.value(64, "cvt.u64.u32", x)
    half = 1 << width - 1
    return Index.of(x, (-half, half - 1) if signed else (0, 2 * half - 1))


def from_index(code: Code, x: Index, type: Type) -> Scalar:
    if type is INDEX:
        return x
    return values.from_bits(code, index.held(code, x, max(values.bits_of(type), 32)), type)


def _on_indices(code: Code, name: str, x: Index, y: Index) -> Index | None:
    """The ops that keep a sum symbolic, or keep its bounds."""
    natural = x.bounds[0] >= 0 and y.bounds[0] >= 0
    match name:
        case "addi" | "subi":
            return x + y if name == "addi" else x - y
        case "muli":
            return index.multiply(code, x, y)
        case "minsi" | "maxsi":
            return index.extreme(code, name[:3], x, y)
        case "divsi" | "divui" | "floordivsi" | "remsi" | "remui" if natural:
            return index.divide(code, x, y)[name.startswith("rem")]
        case _:
            return None


def binary(code: Code, name: str, type: Type, x: Scalar, y: Scalar) -> Scalar:
    """The `arith` op called `name`."""
    if isinstance(x, Index) and isinstance(y, Index) and (found := _on_indices(code, name, x, y)):
        return found
    if type is I1 and name in ("andi", "ori", "xori"):
        return code.early(1, f"{name[:-1]}.pred", *(values.register(code, v) for v in (x, y)))
    signed = not name.endswith("ui")
    x, y = (extended(code, each, type, signed=signed) for each in (x, y))
    if name in _OPCODES:
        result = code.value(x.bits, f"{_OPCODES[name]}{x.bits}", x, y)
    elif name in _SHIFTS:
        result = code.value(x.bits, f"{_SHIFTS[name]}{x.bits}", x, index.resized(code, y, 32))
    else:
        result = _divide(code, name, x, y, "s" if signed else "u")
    return values.from_bits(code, result, type)


def _divide(code: Code, name: str, x: Reg, y: Reg, sign: str) -> Reg:
    bits = x.bits
    quotient = code.value(bits, f"div.{sign}{bits}", x, y)
    if sign == "s":  # MIN / -1 wraps round, which PTX does not promise.
        by_minus_one = code.value(1, f"setp.eq.s{bits}", y, -1)
        quotient = code.select(by_minus_one, code.value(bits, f"neg.s{bits}", x), quotient)
    if name.startswith("div"):
        return quotient
    rest = code.value(bits, f"sub.s{bits}", x, code.value(bits, f"mul.lo.s{bits}", quotient, y))
    if name.startswith("rem"):
        return rest
    inexact, up = code.value(1, f"setp.ne.s{bits}", rest, 0), name.startswith("ceil")
    if sign == "s":
        signs = code.value(bits, f"xor.b{bits}", x, y)
        side = code.value(1, f"setp.{'ge' if up else 'lt'}.s{bits}", signs, 0)
        inexact = code.value(1, "and.pred", inexact, side)
    return code.select(
        inexact, code.value(bits, f"add.s{bits}", quotient, 1 if up else -1), quotient
    )


def compare(code: Code, predicate: str, type: Type, x: Scalar, y: Scalar) -> Reg:
    """Sign extension keeps the unsigned order too."""
    x, y = (as_index(code, each, type, signed=True) for each in (x, y))
    return index.compare(code, predicate, x, y)


def count_bits(code: Code, name: str, type: Type, x: Scalar) -> Scalar:
    """`ctlz`, `cttz` or `ctpop`."""
    x, width = extended(code, x, type, signed=False), width_of(type)
    if name == "cttz":
        x = code.value(x.bits, f"brev.b{x.bits}", x)
    count = code.value(32, f"{'popc' if name == 'ctpop' else 'clz'}.b{x.bits}", x)
    if name == "ctlz":
        count = code.value(32, "sub.s32", count, x.bits - width)
    return from_index(code, Index.of(code.value(32, "min.s32", count, width)), type)


def high_product(code: Code, type: Type, x: Scalar, y: Scalar, *, signed: bool) -> Scalar:
    sign, width = "s" if signed else "u", width_of(type)
    x, y = (extended(code, each, type, signed=signed) for each in (x, y))
    bits = x.bits
    high = code.value(bits, f"mul.hi.{sign}{bits}", x, y)
    if width < bits:
        low = code.value(bits, f"shr.u{bits}", code.value(bits, f"mul.lo.s{bits}", x, y), width)
        high = code.value(bits, f"shl.b{bits}", high, bits - width)
        high = code.value(bits, f"or.b{bits}", high, low)
    return values.from_bits(code, high, type)


def power(code: Code, type: Type, x: Scalar, y: Scalar) -> Scalar:
    """By squaring. A negative power is 0, unless the base is 1 or -1."""
    x, y = (extended(code, each, type, signed=True) for each in (x, y))
    bits, head = x.bits, code.label()
    left = code.copy(code.value(bits, f"abs.s{bits}", y))
    base, total = code.copy(x), code.copy(code.constant(bits, 1))
    with code.scope(head):
        odd = code.value(1, f"setp.ne.b{bits}", code.value(bits, f"and.b{bits}", left, 1), 0)
        code.do(f"mul.lo.s{bits}", total, total, base, when=odd)
        code.do(f"mul.lo.s{bits}", base, base, base)
        code.do(f"shr.u{bits}", left, left, 1)
        code.do("bra", head, when=code.value(1, f"setp.ne.b{bits}", left, 0))
    is_unit = code.value(1, f"setp.eq.s{bits}", code.value(bits, f"abs.s{bits}", x), 1)
    kept = code.value(1, "or.pred", is_unit, code.value(1, f"setp.ge.s{bits}", y, 0))
    return values.from_bits(code, code.select(kept, total, code.constant(bits, 0)), type)
