"""The source's weights, held so that they cost next to no memory beside the compiled program's.

Most of a program's constants are a source weight, as it is or transposed, cut into panels and
perhaps narrowed. `Finder` recognises that by the bytes alone, so it needs no word from the passes
and cannot be wrong. A weight that it cannot find, such as one that was scaled, goes to a file.
"""

import contextlib
import itertools
import math
import mmap
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.backends import cache
from terrace.backends.saved.blocks import Block, as_block
from terrace.ir.types import BF16, F16, dtype_of

_SMALLEST = 256
"""Bytes below which a weight is not worth looking for."""
_MOST_DIMENSIONS = 6
_MOST_GUESSES, _MOST_COMPARISONS = 512, 4
"""For one weight, or a pruned model, whose weights all look alike, would take very long."""
_PROBES = 128
_MOST_IN_MEMORY = 1 << 20
_NARROW = {"bf16": BF16, "f16": F16}


class Layout(NamedTuple):
    """A block holds items of `width` bytes in `shape`. With its dimensions put in `order`, it is
    rows of `pitch` items, of which the first `run` are the weight's and the rest is padding.
    """

    width: int
    shape: Sequence[int]
    order: Sequence[int]
    run: int
    pitch: int
    narrow: str | None = None
    """The type of the items, if the weight has the same numbers as f32."""

    def ordered(self, block: Block) -> NDArray[Any]:
        return block.view(f"<u{self.width:d}").reshape(self.shape).transpose(self.order)

    def widened(self, items: NDArray[Any]) -> Block:
        items = np.ascontiguousarray(items)
        if self.narrow:
            items = items.view(dtype_of(_NARROW[self.narrow])).astype(np.float32)
        return as_block(items)


class Weight(NamedTuple):
    block: Block
    layout: Layout | None = None

    def restored(self) -> Block:
        """The bytes that the source had."""
        if self.layout is None:
            return self.block
        rows = self.layout.ordered(self.block).reshape(-1, self.layout.pitch)
        return self.layout.widened(rows[:, : self.layout.run])


def shared(weights: Mapping[str, Weight], constants: Sequence[NDArray[Any]]) -> dict[str, Weight]:
    """The same weights, in the memory of `constants` or else in none that they had before."""
    finder, blocks = Finder(constants), {name: each.restored() for name, each in weights.items()}
    found = dict(zip(blocks, system.in_parallel(finder.find, [*blocks.values()]), strict=True))
    rest = [name for name in blocks if found[name] is None]
    copies = dict(zip(rest, _put_aside([blocks[name] for name in rest]), strict=True))
    return {name: found[name] or Weight(copies[name]) for name in blocks}


class Finder:
    def __init__(self, constants: Sequence[NDArray[Any]]) -> None:
        usable = [
            each.squeeze()
            for each in constants
            if each.flags.c_contiguous and each.nbytes >= _SMALLEST and each.itemsize <= 8
        ]
        self._in_place = {(each.ctypes.data, each.nbytes) for each in usable}
        self._by_start: dict[bytes, list[tuple[NDArray[Any], str | None]]] = {}
        """By the bytes of the weight's first item, which no reordering moves."""
        for each in sorted(usable, key=lambda each: each.nbytes):
            first = each.reshape(-1)[:1]
            self._by_start.setdefault(first.tobytes(), []).append((each, None))
            for name, type in _NARROW.items() if each.itemsize == 2 else ():
                if each.dtype == dtype_of(type):
                    start = first.astype(np.float32).tobytes()
                    self._by_start.setdefault(start, []).append((each, name))

    def find(self, block: Block) -> Weight | None:
        if (block.ctypes.data, block.size) in self._in_place:
            return Weight(block)
        guesses = itertools.islice(self._guesses(block), _MOST_GUESSES)
        likely = (weight for weight in guesses if _looks_like(weight, block))
        for weight in itertools.islice(likely, _MOST_COMPARISONS):
            if np.array_equal(weight.restored(), block):
                return weight
        return None

    def _guesses(self, block: Block) -> Iterator[Weight]:
        for width in (8, 4, 2, 1) if block.size >= _SMALLEST else ():
            count, rest = divmod(block.size, width)
            for constant, narrow in () if rest else self._by_start.get(block[:width].tobytes(), ()):
                for layout in _layouts(constant, count) if constant.size >= count else ():
                    yield Weight(as_block(constant), layout._replace(narrow=narrow))


def _layouts(constant: NDArray[Any], count: int) -> Iterator[Layout]:
    """Each way in which `constant` may hold `count` items. Only its last dimension is padded."""
    shape, last = constant.shape, constant.ndim - 1
    for order in itertools.permutations(range(len(shape))) if last < _MOST_DIMENSIONS else ():
        panels = max(order.index(last) - 1, 0)
        for cut in dict.fromkeys([panels, order.index(last)] if count < constant.size else [0]):
            rows = math.prod(shape[dim] for dim in order[:cut])
            if count % rows == 0:
                yield Layout(constant.itemsize, shape, order, count // rows, constant.size // rows)


def _looks_like(weight: Weight, block: Block) -> bool:
    """A few scattered items rule out nearly every wrong guess."""
    packed, layout = weight
    assert layout
    items = block.view(f"<u{4 if layout.narrow else layout.width}")
    probes = np.arange(1, _PROBES) * 2654435761 % items.size
    row, column = np.divmod(probes, layout.run)
    sample = layout.widened(layout.ordered(packed).flat[row * layout.pitch + column])
    return sample.tobytes() == items[probes].tobytes()


def _put_aside(blocks: Sequence[Block]) -> list[Block]:
    """Copies. Large ones lie in a file that has no name, and take no memory until read."""
    ends = list(itertools.accumulate(block.size for block in blocks))
    store = cache.default()
    if ends and _MOST_IN_MEMORY < ends[-1] <= store.limit:
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=store.folder) as file:
            file.writelines(block.data for block in blocks)
            file.flush()
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.split(np.frombuffer(pages, np.uint8), ends[:-1])
    return [block.copy() for block in blocks]
