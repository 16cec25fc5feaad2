"""Gives buffers with known lifetimes offsets in one block of memory.

The best packing is NP-hard, so a few greedy orders are tried and the smallest result kept. Buffers
then move, where that costs no space, to memory that was used last and so is still in cache.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

_MOST_NEIGHBOURS = 48
"""With more than this many buffers alive on average, comparing them in pairs takes too long."""
_RECENT = 4
"""How many of the buffers that died last are tried as a warm place."""


class Lifetime(NamedTuple):
    """`size` bytes are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def _arrivals(buffers: Sequence[Lifetime]) -> Iterator[tuple[int, list[int]]]:
    """Each buffer in order of birth, with those that have died since the one before, in order."""
    alive: list[tuple[int, int]] = []
    for index in sorted(range(len(buffers)), key=lambda i: buffers[i].first):
        died: list[int] = []
        while alive and alive[0][0] < buffers[index].first:
            died.append(heapq.heappop(alive)[1])
        heapq.heappush(alive, (buffers[index].last, index))
        yield index, died


def peak(buffers: Sequence[Lifetime]) -> tuple[int, int]:
    """The largest sum of sizes alive at once, and the first step that has it."""
    total = 0
    best = (0, min((buffer.first for buffer in buffers), default=0))
    for index, died in _arrivals(buffers):
        total += buffers[index].size - sum(buffers[dead].size for dead in died)
        if total > best[0]:
            best = total, buffers[index].first
    return best


def extent(buffers: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    return max((o + buffer.size for o, buffer in zip(offsets, buffers, strict=True)), default=0)


def place(buffers: Sequence[Lifetime]) -> list[int]:
    """Offsets, each a sum of sizes, at which buffers that are alive together do not overlap."""
    best = _place_in_time(buffers)
    if (neighbours := _neighbours(buffers)) is None:
        return best
    least = peak(buffers)[0]
    crowd = [b.size + sum(buffers[n].size for n in neighbours[i]) for i, b in enumerate(buffers)]
    priorities: list[Callable[[int], tuple[int, int]]] = [
        lambda i: (-buffers[i].size, buffers[i].first),
        lambda i: (-buffers[i].size, -buffers[i].last),
        lambda i: (-crowd[i], -buffers[i].size),
        lambda i: (buffers[i].first - buffers[i].last, -buffers[i].size),
        lambda i: (-buffers[i].last, -buffers[i].size),
    ]
    for priority in priorities:
        if extent(buffers, best) > least:
            tried = _place_in_order(buffers, neighbours, sorted(range(len(buffers)), key=priority))
            best = min(best, tried, key=lambda offsets: extent(buffers, offsets))
    _keep_warm(buffers, neighbours, best)
    return best


def _neighbours(buffers: Sequence[Lifetime]) -> list[list[int]] | None:
    """For each buffer, those that are alive at some time when it is."""
    neighbours: list[list[int]] = [[] for _ in buffers]
    alive: dict[int, None] = {}
    budget = _MOST_NEIGHBOURS * max(len(buffers), 1000)
    for index, died in _arrivals(buffers):
        for dead in died:
            del alive[dead]
        if (budget := budget - len(alive)) < 0:
            return None
        neighbours[index] += alive
        for other in alive:
            neighbours[other].append(index)
        alive[index] = None
    return neighbours


def _place_in_order(
    buffers: Sequence[Lifetime], neighbours: Sequence[Sequence[int]], order: Sequence[int]
) -> list[int]:
    """Put each buffer in the lowest gap that its neighbours leave."""
    offsets = [-1] * len(buffers)
    for index in order:
        offset = 0
        for start, size in sorted((offsets[n], buffers[n].size) for n in neighbours[index]):
            if start >= offset + buffers[index].size:
                break
            if start >= 0:
                offset = max(offset, start + size)
        offsets[index] = offset
    return offsets


def _place_in_time(buffers: Sequence[Lifetime]) -> list[int]:
    """Act as an allocator would at run time: take the smallest hole that fits."""
    offsets, top = [0] * len(buffers), 0
    holes: list[tuple[int, int]] = []  # Sorted sizes, with their starts.
    end_of: dict[int, int] = {}
    start_of: dict[int, int] = {}

    def add(start: int, end: int) -> None:
        insort(holes, (end - start, start))
        end_of[start], start_of[end] = end, start

    def remove(start: int) -> tuple[int, int]:
        del start_of[end := end_of.pop(start)]
        del holes[bisect_left(holes, (end - start, start))]
        return start, end

    for index, died in _arrivals(buffers):
        for dead in (dead for dead in died if buffers[dead].size):
            start, end = offsets[dead], offsets[dead] + buffers[dead].size
            start = remove(start_of[start])[0] if start in start_of else start
            add(start, remove(end)[1] if end in end_of else end)
        if size := buffers[index].size:
            if (found := bisect_left(holes, (size, 0))) < len(holes):
                start, end = remove(holes[found][1])
            else:
                start = remove(start_of[top])[0] if top in start_of else top
                end = top = start + size
            offsets[index] = start
            if start + size < end:
                add(start + size, end)
    return offsets


def _keep_warm(
    buffers: Sequence[Lifetime], neighbours: Sequence[Sequence[int]], offsets: list[int]
) -> None:
    """Move each buffer onto the one that died last, if it fits there as things stand."""
    limit = extent(buffers, offsets)
    dead: list[int] = []
    for index, died in _arrivals(buffers):
        dead += died
        size = buffers[index].size
        for offset in (offsets[recent] for recent in islice(reversed(dead), _RECENT)):
            if offset + size <= limit and all(
                offset + size <= offsets[n] or offsets[n] + buffers[n].size <= offset
                for n in neighbours[index]
            ):
                offsets[index] = offset
                break
