"""The functions of mlir-runner's support libraries, and the text that they and `vector.print` give.

Every target prints through this module, so all print the same. Addresses are shown as 0x0.
"""

import ctypes
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.errors import UnsupportedError
from terrace.ir.types import INDEX, IntegerType, Type

Array = NDArray[Any]

PUNCTUATION = {"no_punctuation": "", "newline": "\n", "comma": ", ", "open": "( ", "close": " )"}


def number_text(number: Any) -> str:
    """An integer in full, or a float as C's `%g` gives it."""
    if np.asarray(number).dtype.kind in "biu":
        return str(int(number))
    if np.asarray(number).dtype.kind == "c":
        return f"({number_text(number.real)},{number_text(number.imag)})"
    return "-nan" if np.isnan(number) and np.signbit(number) else f"{float(number):g}"


def vector_text(values: Array, element: Type, is_vector: bool = True) -> str:
    """What `vector.print` shows of a scalar or a vector, without the punctuation after it."""
    if element is INDEX or (isinstance(element, IntegerType) and element.signedness == "u"):
        values = values.astype(f"u{values.itemsize}")

    def nested(part: Any) -> str:
        return f"( {', '.join(map(nested, part))} )" if part.ndim else number_text(part)

    return nested(np.atleast_1d(values) if is_vector else values)


_CONVERSION = re.compile(
    r"%([-+ #0]*[0-9]{0,4}(?:\.[0-9]{0,4})?)(?:hh?|ll?|[jztL])?(.?)", re.DOTALL
)
"""Its flags, width and precision, which the C library gets as they are, and then its letter."""


def printf_text(format: str, arguments: Sequence[Any]) -> str:
    """What C's `printf` gives for numbers, as `gpu.printf` uses it."""
    pending = list(reversed(arguments))

    def converted(found: re.Match[str]) -> str:
        options, letter = found.groups()
        if letter == "%":
            return letter
        if not pending or not letter or letter not in "diuxXoceEfFgG":
            raise UnsupportedError(
                f"has the conversion {found[0]!r}, and no argument that fits it",
                fix="give one number for each %d, %u, %x, %c, %e, %f or %g",
            )
        number = np.asarray(pending.pop())
        if letter in "eEfFgG":
            return system.c_format(f"%{options}{letter}", ctypes.c_double(float(number)))
        whole = int(np.nan_to_num(number))
        if letter == "c":
            return system.c_format(f"%{options}c", ctypes.c_int(whole))
        whole = whole if letter in "di" else whole % 256 ** max(number.itemsize, 4)
        return system.c_format(f"%{options}ll{letter}", ctypes.c_longlong(whole))

    return _CONVERSION.sub(converted, format)


def memref_heading(shape: Sequence[int], strides: Sequence[int], offset: int) -> str:
    return (
        f"base@ = 0x0 rank = {len(shape)} offset = {offset}"
        f" sizes = {list(shape)} strides = {list(strides)}"
    )


def memref_data(values: Array, item: Callable[[Any], str] = number_text) -> str:
    def nested(part: Any, depth: int) -> str:
        if not part.ndim:
            return item(part)
        separator = (", \n" if part.ndim > 1 else ", ") + " " * (depth + 1)
        return f"[{separator.join(nested(row, depth + 1) for row in part)}]"

    return nested(np.atleast_1d(values), 0)


def _memref_printer(ranked: bool, shape_only: bool, element: str) -> Callable[[Array], str]:
    def character(byte: Any) -> str:
        return chr(int(byte) % 256)

    def text(values: Array) -> str:
        strides = [stride // values.itemsize for stride in values.strides]
        heading = memref_heading(values.shape, strides, getattr(values, "offset", 0))
        heading = f"{'' if ranked else 'Unranked '}Memref {heading}"
        if shape_only:
            return heading + "\n"
        values = np.asarray(values).view(np.uint64) if element == "Ind" else np.asarray(values)
        data = memref_data(values, character if element == "I8" else number_text)
        return f"{heading} data = \n{data}\n"

    return text


class OffsetArray(np.ndarray[Any, np.dtype[Any]]):
    """A memref's elements, with the offset that its descriptor holds."""

    offset = 0


def _unsigned_text(number: Any) -> str:
    return str(int(number) % 2**64)


def _print_flops(flops: Any) -> None:
    print(f"{float(flops) / 1e9:f} GFLOPS", file=sys.stderr)


_MEMREF = re.compile(r"printMemref(\dd)?(Shape)?(B?F16|[FC]32|[FC]64|I8|I16|I32|I64|Ind)")
_TEXTS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(("printF16", "printBF16", "printF32", "printF64", "printI64"), number_text),
    "printU64": _unsigned_text,
    "printOpen": lambda: PUNCTUATION["open"],
    "printClose": lambda: PUNCTUATION["close"],
    "printComma": lambda: PUNCTUATION["comma"],
    "printNewline": lambda: PUNCTUATION["newline"],
}


def write_out(text: str) -> None:
    sys.stdout.write(text)


def support_function(
    name: str, write: Callable[[str], object] = write_out
) -> Callable[..., Any] | None:
    """The function of this name, if there is one. It takes arrays, and prints through `write`."""
    if name == "rtclock":
        return time.time
    if name == "printFlops":
        return _print_flops
    found = _MEMREF.fullmatch(name)
    text = _memref_printer(bool(found[1]), bool(found[2]), found[3]) if found else _TEXTS.get(name)
    if text is None:
        return None

    def run(*arguments: Any) -> None:
        write(text(*arguments))

    return run
