"""Strings, numbers and lists of numbers, from text and to text.

A string holds any bytes: those that are not UTF-8 are kept as Python's surrogate escapes.
"""

import binascii
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.ir.attributes import DenseElements, FloatAttr, scalar_attr
from terrace.ir.types import (
    BF16,
    F16,
    F32,
    F64,
    I1,
    ComplexType,
    FloatType,
    IndexType,
    IntegerType,
    ShapedType,
    Type,
    dtype_of,
)

NATIVE_FLOATS = F16, BF16, F32, F64
_LONGEST_LIST = 100
_ESCAPE = re.compile(rb'\\([0-9A-Fa-f]{2}|[\\"nt])?')
_ESCAPED = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_QUOTED = [chr(c) if 32 <= c < 127 and c != 34 else f"\\{c:02X}" for c in range(256)]
_QUOTED[ord("\\")] = "\\\\"
_BARE = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_FLOAT = re.compile(r"-?\d+\.\d*(?:[eE][-+]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"-?(?:0x[0-9A-Fa-f]{1,2000}|\d{1,2000})", re.ASCII)


class LiteralError(Exception):
    """A literal does not fit its type. The parser adds the place."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.message, self.fix = message, fix


def unquote(token: str) -> str | None:
    """The value of a string token, or None if it has an unknown escape."""
    if "\\" not in token:
        return token[1:-1]
    parts: list[bytes | None] = _ESCAPE.split(token[1:-1].encode(errors="surrogateescape"))
    data = bytearray()
    for position, part in enumerate(parts):
        if part is None:
            return None
        data += (_ESCAPED.get(part) or binascii.a2b_hex(part)) if position % 2 else part
    return data.decode(errors="surrogateescape")


def quote(value: str) -> str:
    return '"' + value.encode(errors="surrogateescape").decode("latin-1").translate(_QUOTED) + '"'


def name_text(name: str) -> str:
    """A name as it is, or in quotes if it needs them."""
    return name if _BARE.fullmatch(name) else quote(name)


def integer_value(text: str, type: Type) -> int:
    """The value that `IntegerAttr` holds for a literal."""
    if type is I1 and text in ("true", "false"):
        return int(text == "true")
    if not _INTEGER.fullmatch(text):
        raise LiteralError(f"{text[:40]} is not a value of type {type}", "write an integer")
    value = int(text, 16 if "x" in text else 10)
    width, signedness = (
        (type.width, type.signedness) if isinstance(type, IntegerType) else (64, "s")
    )
    half = (1 << width) >> 1
    low, high = 0 if signedness == "u" else -half, half if signedness == "s" else 1 << width
    if not low <= value < high:
        raise LiteralError(f"{text[:40]} is out of range for {type}", "use a wider type")
    if type is I1:
        return value & 1
    return value - 2 * half if value >= half and not signedness else value


def check_float(text: str, type: FloatType) -> None:
    if _FLOAT.fullmatch(text):
        return
    if not text.startswith("0x") or not _INTEGER.fullmatch(text):
        fix = "write it with a decimal point, as in 1.0, or give its bits in hexadecimal"
        raise LiteralError(f"{text[:40]} is not a value of type {type}", fix)
    if int(text, 16) >> type.width:
        raise LiteralError(f"{text[:40]} has more bits than {type}")


@lru_cache(maxsize=4096)
def float_value(text: str, type: FloatType) -> FloatAttr:
    check_float(text, type)
    if "x" in text:
        return FloatAttr(int(text, 16), type)
    value = scalar_attr(float(text), type)
    assert isinstance(value, FloatAttr)
    return value


@lru_cache(maxsize=4096)
def float_text(number: FloatAttr) -> str:
    """Seven digits if they give the number back, else as many as it takes."""
    if not math.isfinite(value := number.value):
        return f"0x{number.bits:0{number.type.width // 4}X}"
    if float_value(short := f"{value:e}", number.type) == number:
        return short
    digits, _, exponent = f"{value:.{17 if number.type is F64 else 9}G}".partition("E")
    return digits + ("" if "." in digits else ".0") + (exponent and f"E{exponent}")


def is_native(element: Type) -> bool:
    """Whether NumPy can hold it. Constants of other types are kept as text."""
    if isinstance(element, ComplexType):
        return element.element in (F32, F64)
    if isinstance(element, IntegerType):
        return 0 < element.width <= 64
    return isinstance(element, IndexType) or element in NATIVE_FLOATS


def _numbers(items: Sequence[str], element: Type) -> NDArray[Any]:
    dtype = dtype_of(element)
    if not isinstance(element, FloatType):
        return np.array([integer_value(item, element) for item in items], dtype)
    if all(map(_FLOAT.fullmatch, items)):
        with np.errstate(all="ignore"):
            return np.array(list(map(float, items))).astype(dtype)
    bits = [float_value(item, element).bits for item in items]
    return np.array(bits, f"u{dtype.itemsize}").view(dtype)


def dense_from_list(body: str, type: ShapedType) -> DenseElements:
    """What stands between the brackets of `dense<...>`, unless it is a string."""
    body, element = re.sub(r"//[^\r\n]*", "", body), type.element
    items = re.findall(r"[^][(),\s]+", re.sub(r"-\s+", "-", body))
    leaf = "(,)" if isinstance(element, ComplexType) else ""
    found, per_leaf = re.sub(r"[^][(),]+", "", body), 2 if leaf else 1
    is_splat = found == leaf and len(items) == per_leaf
    if not is_splat:
        wanted = leaf
        for size in reversed(type.shape) if len(items) == per_leaf * type.size > 0 else ():
            wanted = f"[{','.join([wanted] * size)}]"
        if len(items) != per_leaf * type.size or (items and found != wanted):
            raise LiteralError(
                f"the {len(items) // per_leaf} listed elements do not have the shape of {type}",
                "nest one list for each dimension, or give one value for all elements",
            )
    scalar = element.element if isinstance(element, ComplexType) else element
    values = _numbers(items, scalar).view(dtype_of(element))
    return DenseElements(type, values.reshape(() if is_splat else type.shape))


def dense_from_hex(digits: str, type: ShapedType) -> DenseElements:
    """The digits of `dense<"0x...">`: all elements or one, little-endian; an `i1` takes a bit."""
    try:
        raw = np.frombuffer(binascii.a2b_hex(digits), np.uint8)
    except ValueError:
        raise LiteralError("the string is not pairs of hexadecimal digits") from None
    element, dtype = type.element, dtype_of(type.element)
    width = element.width if isinstance(element, IntegerType) else 8 * dtype.itemsize
    size = -(-width // 8)
    if element is I1 and raw.size == 1 and raw[0] in (0, 255):
        return DenseElements(type, raw.astype(dtype))
    needed = -(-type.size // 8) if element is I1 else type.size * size
    if raw.size != needed and (element is I1 or raw.size != size):
        raise LiteralError(f"the string holds {raw.size} bytes, but {type} takes {needed}")
    if element is I1:
        raw = np.unpackbits(raw, count=type.size, bitorder="little")
    elif spare := 8 * dtype.itemsize - width:
        padded = np.pad(raw.reshape(-1, size), ((0, 0), (0, dtype.itemsize - size)))
        raw = padded.view(dtype) << spare >> spare
    values = raw.view(dtype)
    return DenseElements(type, values.reshape(type.shape if values.size == type.size else ()))


def _number_texts(values: NDArray[Any], element: Type) -> list[str]:
    if isinstance(element, ComplexType):
        parts = _number_texts(values.view(dtype_of(element.element)), element.element)
        return [f"({x},{y})" for x, y in zip(parts[::2], parts[1::2], strict=True)]
    if isinstance(element, FloatType):
        bits: list[int] = values.view(f"u{values.itemsize}").tolist()
        return [float_text(FloatAttr(each, element)) for each in bits]
    return [str(each).lower() for each in values.tolist()]


def dense_text(dense: DenseElements) -> str:
    """What stands between the brackets of `dense<...>`."""
    data, element = dense.data, dense.type.element
    values = np.ascontiguousarray(data).reshape(-1)
    whole_bytes = not isinstance(element, IntegerType) or element.width == 8 * data.itemsize
    if data.size > _LONGEST_LIST and whole_bytes:
        return f'"0x{values.view(np.uint8).data.hex().upper()}"'
    texts = _number_texts(values, element)
    if len(set(texts)) <= 1:
        return "".join(texts[:1])
    for size in reversed(data.shape):
        texts = [f"[{', '.join(texts[i : i + size])}]" for i in range(0, len(texts), size)]
    return texts[0]
