"""Element types, and the numbers that a program's inputs and weights hold."""

from enum import Enum, auto

import ml_dtypes
import numpy as np

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "i1": np.bool_,
    "i4": np.int8,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
}
EXACT_UP_TO = {"f16": 2**11, "bf16": 2**8, "f32": 2**24, "f64": 2**53}
FLOATS = tuple(EXACT_UP_TO)
WIDER = {"f16": "f32", "bf16": "f32", "i8": "i32", "i16": "i32"}


class Numbers(Enum):
    """What a program's floats hold. None is larger than 2, apart from infinities."""

    WHOLE = auto()
    WITH_NAN = auto()
    WITH_INFINITIES = auto()
    """And NaN and -0. Nothing may round, since infinity times nearly zero could be anything."""
    FRACTIONS = auto()
    """For strict code, which must round as the interpreter does. Some are denormal."""

    @property
    def may_round(self):
        return self in (Numbers.WHOLE, Numbers.WITH_NAN)

    @property
    def are_finite(self):
        return self in (Numbers.WHOLE, Numbers.FRACTIONS)

    def draw(self, rng, shape, element):
        """Integers are small, or else span their type, so that they wrap round."""
        noise, dtype = np.random.default_rng(rng.getrandbits(32)), DTYPES[element]
        if element not in FLOATS:
            limit = 2 ** (width(element) - 1)
            low, high = (-2, 2) if rng.random() < 0.6 else (-limit, limit - 1)
            values = noise.integers(low, high, shape, endpoint=True)
            return np.asarray(values < 0 if element == "i1" else values).astype(dtype)
        values = np.array(noise.integers(-2, 3, shape), np.float64)
        if self is Numbers.FRACTIONS:
            values *= noise.uniform(0.5, 1, shape)
            values *= float(ml_dtypes.finfo(dtype).smallest_normal) if rng.random() < 0.1 else 1
        elif self is not Numbers.WHOLE and values.size:
            odd = [np.nan] if self is Numbers.WITH_NAN else [np.nan, np.inf, -np.inf, -0.0]
            for _ in range(rng.randint(0, 2)):
                values.flat[rng.randrange(values.size)] = rng.choice(odd)
        return values.astype(dtype)


def width(element):
    return 64 if element == "index" else int(element.lstrip("bfi"))


def rounding(element, terms=1):
    """The error allowed after an op or a sum that rounds, as a share of the result's bound."""
    units = 4 if width(element) == 16 else 64
    return max(units, terms / 4) * float(ml_dtypes.finfo(DTYPES[element]).eps)


def literal(number, element):
    if element not in FLOATS:
        return int(bool(number)) if element == "i1" else number
    if np.isfinite(number):
        return f"{float(number):.1f}" if number == int(number) else f"{number:.20e}"
    return hex(np.array(number, DTYPES[element]).view(f"u{width(element) // 8}"))
