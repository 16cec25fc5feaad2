"""Rules for arithmetic, logic and comparisons.

An instruction that may approximate gives the rounded exact value here. What the specification
leaves open, such as a division by zero, gives some value and no report.
"""

from collections.abc import Callable

import numpy as np

from terrace.backends.cuda.simulator.decoding import (
    FLOATS,
    INTEGERS,
    TYPES,
    Decoder,
    DType,
    Run,
    rule,
)
from terrace.backends.cuda.simulator.hazards import Array
from terrace.backends.cuda.simulator.memory import WORDS
from terrace.interpreter import floats

Function = Callable[..., Array]
Binary = Callable[[Array, Array], Array]
_WORD, _FLAG = TYPES["u32"], TYPES["pred"]


def flushed(value: Array) -> Array:
    """An f32 with zero in place of a subnormal number."""
    return np.where(abs(value) < np.finfo(np.float32).tiny, value * np.float32(0), value)


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _high(a: Array, b: Array) -> Array:
    if a.itemsize == 8:
        return (a.astype(object) * b.astype(object) >> 64).astype(a.dtype)
    return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)


def _reciprocal_root(x: Array) -> Array:
    return (1 / np.sqrt(x.astype(np.float64))).astype(x.dtype)


def _in_double(function: Function) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def _skipping_nan(function: Function) -> Binary:
    return lambda a, b: function(np.where(a != a, b, a), np.where(b != b, a, b))


def _toward_zero(a: Array, b: Array) -> Array:
    """A sum, rounded toward zero. Knuth's two-sum gives the error of the nearest one."""
    total = a + b
    share = total - a
    error = (a - (total - share)) + (b - share)
    overflows = np.isinf(total) & np.isfinite(a) & np.isfinite(b)
    beyond = overflows | (np.sign(error) * np.sign(total) < 0)
    return np.where(beyond, np.nextafter(total, total.dtype.type(0)), total)


def _copy_sign(sign: Array, magnitude: Array) -> Array:
    return np.copysign(magnitude, sign)


def _reversed_bits(x: Array) -> Array:
    return np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little").view(x.dtype)


_ON_INTEGERS: dict[str, tuple[int, Function]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "div": (2, _quotient),
    "rem": (2, np.fmod),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "and": (2, np.bitwise_and),
    "or": (2, np.bitwise_or),
    "xor": (2, np.bitwise_xor),
    "not": (1, np.invert),
    "brev": (1, _reversed_bits),
}
_ON_FLOATS: dict[str, tuple[int, Function]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "fma": (3, floats.fma),
    "mad": (3, floats.fma),
    "min": (2, _skipping_nan(floats.minimum)),
    "max": (2, _skipping_nan(floats.maximum)),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "copysign": (2, _copy_sign),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, _reciprocal_root),
    "ex2": (1, _in_double(np.exp2)),
    "lg2": (1, _in_double(np.log2)),
    "sin": (1, _in_double(np.sin)),
    "cos": (1, _in_double(np.cos)),
    "tanh": (1, _in_double(np.tanh)),
}


@rule(*_ON_INTEGERS, *_ON_FLOATS)
def arithmetic(d: Decoder) -> Run:
    if pair := d.take("f16x2", "bf16x2"):
        return _on_floats(d, FLOATS[pair.removesuffix("x2")], in_pairs=True)
    dtype = d.type()
    if dtype in FLOATS.values():
        return _on_floats(d, dtype)
    if d.name in ("mul", "mad"):
        return _multiply(d, dtype)
    if d.name not in _ON_INTEGERS:
        raise d.unknown()
    count, function = _ON_INTEGERS[d.name]
    return d.compute(function, dtype, [dtype] * count)


def _on_floats(d: Decoder, dtype: DType, in_pairs: bool = False) -> Run:
    if d.name not in _ON_FLOATS:
        raise d.unknown()
    count, function = _ON_FLOATS[d.name]
    d.take("rn", "approx", "full")
    if d.name == "add" and d.take("rz"):
        function = _toward_zero
    if d.name in ("min", "max") and d.take("NaN"):
        function = floats.minimum if d.name == "min" else floats.maximum

    def flushing(*values: Array) -> Array:
        return flushed(function(*map(flushed, values)))

    def on_both(*words: Array) -> Array:
        return function(*(each[:, None].view(dtype) for each in words)).view(_WORD)[:, 0]

    if in_pairs:
        return d.compute(on_both, _WORD, [_WORD] * count)
    flushes = dtype == np.float32 and d.take("ftz")
    return d.compute(flushing if flushes else function, dtype, [dtype] * count)


def _multiply(d: Decoder, dtype: DType) -> Run:
    part = d.need("lo", "hi", "wide")
    if dtype.kind == "b" or (part == "wide" and dtype.itemsize == 8):
        raise d.unknown()
    result = np.dtype(f"{dtype.kind}{dtype.itemsize * 2}") if part == "wide" else dtype

    def product(a: Array, b: Array) -> Array:
        return _high(a, b) if part == "hi" else np.multiply(a, b, dtype=result)

    def added(a: Array, b: Array, c: Array) -> Array:
        return product(a, b) + c

    if d.name == "mul":
        return d.compute(product, result, [dtype, dtype])
    return d.compute(added, result, [dtype, dtype, result])


@rule("shl", "shr")
def shift(d: Decoder) -> Run:
    """Amounts are clamped to the width, and NumPy's shifts do what that asks for."""
    dtype, function = d.type(INTEGERS), np.left_shift if d.name == "shl" else np.right_shift

    def shifted(value: Array, amount: Array) -> Array:
        return function(value, np.minimum(amount, 64).astype(dtype))

    return d.compute(shifted, dtype, [dtype, _WORD])


@rule("popc", "clz")
def count_bits(d: Decoder) -> Run:
    dtype = TYPES[d.need("b32", "b64")]

    def count(value: Array) -> Array:
        if d.name == "clz":
            for distance in (1, 2, 4, 8, 16, 32):
                value = value | value >> distance
            value = ~value
        return np.bitwise_count(value).astype(_WORD)

    return d.compute(count, _WORD, [dtype])


@rule("bfe")
def extract_field(d: Decoder) -> Run:
    dtype = d.type(INTEGERS)

    def extract(value: Array, start: Array, length: Array) -> Array:
        start, length = (np.minimum(each & 255, 64).astype(dtype) for each in (start, length))
        spare = 8 * dtype.itemsize - np.minimum(length, 8 * dtype.itemsize)
        return value >> start << spare >> spare

    return d.compute(extract, dtype, [dtype, _WORD, _WORD])


@rule("prmt")
def permute(d: Decoder) -> Run:
    d.need("b32")

    def chosen(low: Array, high: Array, selectors: Array) -> Array:
        both, result = high.astype(WORDS[8]) << 32 | low, np.zeros(1, _WORD)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(_WORD) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result

    return d.compute(chosen, _WORD, [_WORD] * 3)


@rule("selp")
def select(d: Decoder) -> Run:
    dtype = d.type()

    def chosen(a: Array, b: Array, flag: Array) -> Array:
        return np.where(flag, a, b)

    return d.compute(chosen, dtype, [dtype, dtype, _FLAG])


_COMPARISONS: dict[str, Binary] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@rule("setp")
def compare(d: Decoder) -> Run:
    function, dtype = _COMPARISONS[d.need(*_COMPARISONS)], d.type()
    return d.compute(function, _FLAG, [dtype, dtype])
