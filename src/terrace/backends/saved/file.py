"""The header that guards a saved program: its magic, format, checksum and length.

This imports none of the compiler, so that a file can be checked while that is being imported.
"""

import mmap
import struct
from collections.abc import Sequence

from terrace import system
from terrace.backends.checksum import checksum
from terrace.errors import InputError
from terrace.files import read_mapped
from terrace.version import VERSION

FORMAT = 1
SUFFIX = ".terrace"

_MAGIC = b"\x89terrace"
_HEADER = struct.Struct("<8sIIQ40x")  # 64 bytes, so that a mapped payload is aligned.
_AGAIN = "copy the file again, or make it anew with `terrace compile`"

Bytes = bytes | mmap.mmap | memoryview


def header(pieces: Sequence[memoryview]) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT, checksum(pieces), sum(piece.nbytes for piece in pieces))


def is_saved(data: Bytes, name: str) -> bool:
    """Whether it claims to be a saved program, by its first bytes or by its name."""
    return data[: len(_MAGIC)] == _MAGIC or name.endswith(SUFFIX)


def read(name: str) -> Bytes:
    data = read_mapped(name, "give the path of a file that `terrace compile` or Program.save wrote")
    if isinstance(data, mmap.mmap):
        system.advise_huge_pages(data)
    return data


def payload(data: Bytes, name: str) -> memoryview:
    """What follows the header, once every byte of it is known to be as it was written."""
    start = bytes(data[: _HEADER.size])
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise InputError(
            f"{name} is not a saved program, or its first bytes are damaged",
            fix="make one with `terrace compile model.mlir -o model.terrace`",
        )
    if len(start) < _HEADER.size:
        raise InputError(f"{name} is truncated: it has only {len(start)} bytes", fix=_AGAIN)
    _, format, _, length = _HEADER.unpack(start)
    if format > FORMAT:
        raise InputError(
            f"{name} has the newer format {format}; terrace {VERSION} reads up to format {FORMAT}",
            fix="upgrade terrace, or compile the program again with this release",
        )
    found, wanted = len(data), _HEADER.size + length
    if found < wanted:
        raise InputError(f"{name} is truncated: it has {found} of {wanted} bytes", fix=_AGAIN)
    if found > wanted:
        raise damaged(name, f"it has {found} bytes, but its header says {wanted}")
    rest = memoryview(data)[_HEADER.size :]
    if header([rest]) != start:
        raise damaged(name, "its checksum does not match its contents")
    return rest


def damaged(name: str, reason: str) -> InputError:
    return InputError(f"{name} is damaged: {reason}", fix=_AGAIN)
