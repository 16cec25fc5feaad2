"""A program's native code in a payload, and whether this process may run it.

Only the very compiler that wrote this part reads it, so its form may change with any commit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.backends import cache
from terrace.backends.cpu import abi, jit, memory, runtime, support
from terrace.backends.cpu.image import Fault, Image
from terrace.backends.saved.blocks import Reader, Writer, location_at, place_of
from terrace.dialects import func
from terrace.ir.syntax import parse_text
from terrace.signature import Signature
from terrace.target import CpuTarget


class Native(NamedTuple):
    target: CpuTarget
    signature: Signature
    image: Image

    def describe(self, writer: Writer, file: str) -> dict[str, Any]:
        """Mutable globals are stored as they were before the first call."""
        image = self.image
        runtime.load([], [], memory.allocator().symbols)  # So that their code is known.
        return {
            "compiler": _compiler(self.target),
            "target": dataclasses.asdict(self.target),
            "name": self.signature.name,
            "types": [str(self.signature.type), str(image.type)],
            "location": place_of(image.location, file),
            "objects": [writer.place(code) for code in dict.fromkeys(image.objects)],
            "globals": [
                (writer.place(image.mutable.get(n, data)), data.nbytes, n in image.mutable)
                for n, data in enumerate(image.globals)
            ],
            "support": {key: writer.place(code) for key, code in sorted(support.KNOWN.items())},
            "table": image.table,
            "addresses": image.addresses,
            "alignments": [*image.alignments.items()],
            "faults": [(f.message, place_of(f.location, file), f.fix) for f in image.faults],
        }


def _compiler(target: CpuTarget) -> str:
    """Names terrace's own code, LLVM, the instructions, and where an array object has its data."""
    return cache.key("native", *jit.identity(target), str(abi.ARRAY_DATA))


def suits(description: dict[str, Any] | None, target: CpuTarget, threads: int | None) -> bool:
    """Whether the code is this compiler's, for `target`, with tasks for enough threads."""
    if description is None or description["compiler"] != _compiler(target):
        return False
    return description["target"]["cores"] >= min(target.cores, threads or target.cores)


def restore(reader: Reader, file: str, donate: Sequence[int]) -> Native:
    """What was described, with its places in `file`. Mutable globals get fresh memory."""
    description = reader.description["native"]
    for key, place in description["support"].items():
        support.KNOWN.setdefault(key, reader.block(place).tobytes())
    globals, mutable = list[NDArray[Any]](), dict[int, NDArray[Any]]()
    for number, (place, size, is_mutable) in enumerate(description["globals"]):
        globals.append(block := reader.block(place))
        if is_mutable:
            globals[number], mutable[number] = system.allocate(size), block
            if block.any():
                _repeat(block, globals[number])
            else:
                globals[number].fill(0)
    types = enumerate(description["types"])
    declared = parse_text("\n".join(f"func.func private @f{i}{type}" for i, type in types))
    entry, lowered = declared.find(func.Func)
    entry.sym_name = description["name"]
    entry.location = location_at(description["location"], file)
    image = Image(
        lowered.function_type,
        entry.location,
        [reader.block(place).tobytes() for place in description["objects"]],
        globals,
        mutable,
        np.array(description["table"], np.uint64).tolist(),
        description["addresses"],
        [Fault(text, location_at(at, file), fix) for text, at, fix in description["faults"]],
        dict(description["alignments"]),
    )
    return Native(CpuTarget(**description["target"]), Signature(entry, donate), image)


def _repeat(block: NDArray[Any], memory: NDArray[Any]) -> None:
    """Fill `memory` by doubling, since NumPy would broadcast a short block a row at a time."""
    rows, done = memory.reshape(-1, block.size), 1
    rows[:1] = block
    while count := max(min(done, len(rows) - done), 0):
        rows[done : done + count] = rows[:count]
        done += count
