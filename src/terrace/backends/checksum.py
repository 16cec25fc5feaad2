"""The checksum of cache entries and saved programs, whose format fixes its definition."""

import functools
import struct
import zlib
from collections.abc import Sequence

from terrace import system

_STRETCH = 1 << 24


def checksum(chunks: Sequence[memoryview]) -> int:
    """The CRC-32 of the CRC-32 of each stretch of the joined chunks, which threads can share."""
    stretches: list[list[memoryview]] = [[]]
    length = 0
    for rest in (chunk.cast("B") for chunk in chunks if chunk.nbytes):
        while rest:
            room = len(stretches) * _STRETCH - length
            if not room:
                stretches.append([])
                continue
            stretches[-1].append(rest[:room])
            length, rest = length + len(rest[:room]), rest[room:]
    sums = system.in_parallel(_crc, stretches)
    return zlib.crc32(struct.pack(f"<{len(sums)}I", *sums))


def _crc(pieces: list[memoryview]) -> int:
    return functools.reduce(lambda total, piece: zlib.crc32(piece, total), pieces, 0)
