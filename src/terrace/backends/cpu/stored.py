"""A compiled program as bytes, which are read back without running any of them.

    the length of the description (8 bytes), the description (JSON), then objects and globals

Each object and global starts at a multiple of 64 bytes, so constants are used where they lie.
Whoever keeps these bytes guards them with a checksum, and knows which machine they are for.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.backends.cpu.image import Fault, Image
from terrace.dialects import func
from terrace.errors import Location, Source
from terrace.ir.syntax import parse_text
from terrace.signature import Signature

FORMAT = 1
_LENGTH = 8


def pack(signature: Signature, image: Image) -> list[memoryview]:
    """The bytes, in pieces that copy no weights. The image must not have run yet."""
    pieces, end = list[memoryview](), 0

    def place(data: memoryview) -> tuple[int, int]:
        nonlocal end
        start, padding = end, -data.nbytes % system.ALIGNMENT
        pieces.extend([data, memoryview(bytes(padding))])
        end += data.nbytes + padding
        return start, data.nbytes

    mutable = set(image.mutable)
    description = {
        "format": FORMAT,
        "name": signature.name,
        "types": [str(signature.type), str(image.type)],
        "location": _place(image.location),
        "objects": [place(memoryview(code)) for code in dict.fromkeys(image.objects)],
        "globals": [
            (None, data.size) if number in mutable and not data.any() else place(data.data)
            for number, data in enumerate(image.globals)
        ],
        "mutable": image.mutable,
        "table": image.table,
        "addresses": image.addresses,
        "faults": [(f.message, _place(f.location), f.fix) for f in image.faults],
    }
    text = json.dumps(description).encode()
    text += b" " * (-(_LENGTH + len(text)) % system.ALIGNMENT)
    return [memoryview(len(text).to_bytes(_LENGTH, "little") + text), *pieces]


def unpack(data: memoryview, file: str, donate: Sequence[int]) -> tuple[Signature, Image]:
    """What `pack` was given, with its places in `file`. Mutable globals are fresh copies."""
    start = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
    description = json.loads(bytes(data[_LENGTH:start]))
    assert description["format"] == FORMAT
    memory, mutable = np.frombuffer(data, np.uint8)[start:], set(description["mutable"])

    def contents(number: int, at: int | None, size: int) -> NDArray[np.uint8]:
        if at is not None and number not in mutable:
            return memory[at : at + size]
        copy = system.allocate(size)
        copy[...] = 0 if at is None else memory[at : at + size]
        return copy

    types = enumerate(description["types"])
    declared = parse_text("\n".join(f"func.func private @f{i}{type}" for i, type in types))
    entry, lowered = declared.find(func.Func)
    entry.sym_name, entry.location = description["name"], _location(description["location"], file)
    image = Image(
        lowered.function_type,
        entry.location,
        [memory[at : at + size].tobytes() for at, size in description["objects"]],
        [contents(number, *each) for number, each in enumerate(description["globals"])],
        description["mutable"],
        description["table"],
        description["addresses"],
        [Fault(text, _location(at, file), fix) for text, at, fix in description["faults"]],
    )
    return Signature(entry, donate), image


def _place(excerpt: Location) -> list[Any] | None:
    if (source := excerpt.source) is None:
        return None
    return [source.text, source.first_line, source.first_column, excerpt.offset, excerpt.written]


def _location(place: list[Any] | None, file: str) -> Location:
    return Location() if place is None else Location(Source(file, *place[:3]), *place[3:])
