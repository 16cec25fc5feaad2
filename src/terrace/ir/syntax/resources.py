"""The `{-# dialect_resources: ... #-}` section, which holds a model's weights in hexadecimal.

It is nearly all of an exported file, so it never becomes a `str`: `cut_payloads` replaces each
hexadecimal string by a short stand-in, and `decode` later turns those bytes into an array.
"""

import binascii
import mmap
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from terrace import system
from terrace.ir.attributes import Blob
from terrace.ir.syntax.literals import LiteralError, name_text
from terrace.ir.syntax.scanner import COMMENT, STRING

Bytes = bytes | mmap.mmap

_ALIGNMENT = 64
_CHUNK = 1 << 18
"""Digits decoded at once: few enough that the result is copied while it is still in cache."""
_SHARE = 1 << 22
_WINDOW = 1 << 24
_CODE = re.compile(rf'(?:[^"/]++|{STRING}|/(?!/))*+'.encode())
_NOT_CODE = re.compile(rf'{STRING}|{COMMENT}|"[^\n]*+'.encode())


class Payload(NamedTuple):
    """Where the digits of a hexadecimal string lie."""

    data: Bytes
    start: int
    end: int


def _release(data: Bytes) -> None:
    """Unmap the pages read so far, which would otherwise count as this process's memory."""
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)


def _find_in_code(data: Bytes, wanted: bytes, start: int) -> int:
    """The first `wanted` that is in no string or comment, given that `start` is in none."""
    while (at := data.find(wanted, start)) >= 0:
        code = _CODE.match(data, max(start, data.rfind(b"\n", start, at)), at)
        assert code
        if code.end() == at or not (skipped := _NOT_CODE.match(data, code.end())):
            break
        start = skipped.end()
    return at


def _find_quote(data: Bytes, start: int) -> int:
    for window in range(start, len(data), _WINDOW):
        at = data.find(b'"', window, window + _WINDOW)
        _release(data)
        if at >= 0:
            return at
    return len(data)


def cut_payloads(data: Bytes) -> tuple[bytes, dict[str, Payload]]:
    """The text with stand-ins for the section's hexadecimal strings, and what each stands for."""
    pieces, payloads = list[bytes](), dict[str, Payload]()
    done, at = 0, _find_in_code(data, b"{-#", 0)
    while at >= 0 and (quote := _find_in_code(data, b'"0x', at)) >= 0:
        if (closed := _find_in_code(data[at:quote], b"#-}", 0)) >= 0:
            at = _find_in_code(data, b"{-#", at + closed)
            continue
        stand_in, end = f"0x...{len(payloads)}", _find_quote(data, quote + 3)
        payloads[stand_in] = Payload(data, quote + 3, end)
        pieces += data[done : quote + 1], stand_in.encode()
        done, at = end, end + 1
    return b"".join([*pieces, data[done:]]), payloads


def decode(payload: Payload, blob: Blob) -> None:
    """Fill in a blob. The digits are its alignment, in four bytes, and then its data."""
    data, start, end = payload
    if end - start < 8:
        raise LiteralError(f"the resource {blob.name} is too short to hold its alignment")
    size = (end - start - 8) // 2
    space = np.empty(size + _ALIGNMENT, np.uint8)
    values = space[-space.ctypes.data % _ALIGNMENT :][:size]

    def fill(window: int) -> None:
        for done in range(window, min(window + _SHARE, 2 * size + 1), _CHUNK):
            first = start + 8 + done
            with memoryview(data) as view:
                part = binascii.a2b_hex(view[first : min(first + _CHUNK, end)])
            # NumPy releases the GIL, so one thread decodes while another faults pages in.
            values[done // 2 : done // 2 + len(part)] = np.frombuffer(part, np.uint8)
        if window % _WINDOW == 0:
            _release(data)

    try:
        alignment = int.from_bytes(binascii.a2b_hex(data[start : start + 8]), "little")
        system.in_parallel(fill, range(0, end - start - 8, _SHARE))
    except binascii.Error:
        raise LiteralError(
            f"the resource {blob.name} is not pairs of hexadecimal digits",
            "the file is damaged: export it again",
        ) from None
    if alignment & (alignment - 1):
        raise LiteralError(f"the resource {blob.name} has alignment {alignment}, not a power of 2")
    blob.data, blob.alignment = values, alignment


def section_text(blobs: Mapping[str, Blob]) -> Iterator[str]:
    """The section, in pieces of bounded size; nothing if no blob has data."""
    separator = opening = "\n\n{-#\n  dialect_resources: {\n    builtin: {\n"
    for name, blob in blobs.items():
        if blob.data is not None:
            alignment = blob.alignment.to_bytes(4, "little").hex().upper()
            yield f'{separator}      {name_text(name)}: "0x{alignment}'
            for start in range(0, blob.data.size, _CHUNK):
                yield blob.data[start : start + _CHUNK].data.hex().upper()
            separator = '",\n'
    if separator is not opening:
        yield '"\n    }\n  }\n#-}'
