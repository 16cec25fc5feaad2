"""Moving numbers between the lanes of vectors.

A vector of any rank is a list of LLVM vectors that hold its elements in order. Each run along its
last dimension is cut into pieces whose lengths are powers of two: 24 is 16 and 8. LLVM would carry
any other length from block to block as scalars.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cpu.emit.code import INT, Code, Kind, Reg
from terrace.backends.emitting.shuffles import numbered

Pick = tuple[Reg, int] | None
"""A lane of a row. None is a lane whose value does not matter."""


@lru_cache(256)
def pieces(length: int) -> Sequence[slice]:
    """How a run of this length is cut."""
    widths = [1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1]
    return [slice(length & -2 * width, length & -width) for width in widths]


def every_lane(rows: Sequence[Reg]) -> list[tuple[Reg, int]]:
    return [(row, i) for row in rows for i in range(row.kind.lanes)]


def lane(code: Code, row: Reg, position: int) -> Reg:
    if row.kind.lanes == 1:
        return row
    if row in code.built:
        return code.built[row][position]
    return code.value(Kind(row.kind.element), f"extractelement {row}, i64 {position}")


def splat(code: Code, scalar: Reg, lanes: int) -> Reg:
    kind = Kind(scalar.kind.element, lanes)
    if lanes == 1:
        return scalar
    if not scalar.name.startswith("%"):
        return kind.all(scalar.name)
    first = code.value(kind, f"insertelement {kind.poison}, {scalar}, i64 0")
    row = code.value(kind, f"shufflevector {first}, {kind.poison}, {Kind('i32', lanes).all(0)}")
    code.built[row] = [scalar] * lanes
    return row


def build(code: Code, scalars: Sequence[Reg]) -> Reg:
    """A row of these scalars."""
    if len(set(scalars)) == 1:
        return splat(code, scalars[0], len(scalars))
    row = Kind(scalars[0].kind.element, len(scalars)).poison
    for position, scalar in enumerate(scalars):
        row = code.value(row.kind, f"insertelement {row}, {scalar}, i64 {position}")
    code.built[row] = scalars
    return row


def shuffle(code: Code, x: Reg, y: Reg, positions: Sequence[int | None]) -> Reg:
    mask = Kind(INT.element, len(positions)).each("poison" if p is None else p for p in positions)
    return code.value(mask.kind.of(x.kind.element), f"shufflevector {x}, {y}, {mask}")


def gather(code: Code, picks: Sequence[Pick]) -> Reg:
    """A row of lanes from any rows of one element type."""
    if (only := picks[0]) and only[0].kind.lanes == 1 and picks.count(only) == len(picks):
        return splat(code, only[0], len(picks))
    wanted = [pick for pick in picks if pick]
    rows = list(dict.fromkeys(row for row, _ in wanted))
    first, last = rows[0], rows[-1]
    if len(picks) == first.kind.lanes and all(p in (None, (first, i)) for i, p in enumerate(picks)):
        return first
    if len(set(wanted)) == 1:
        return splat(code, lane(code, *wanted[0]), len(picks))
    if all(row.kind.lanes == 1 or row in code.built for row in rows):
        unused = Kind(first.kind.element).poison
        return build(code, [lane(code, *pick) if pick else unused for pick in picks])
    if len(rows) <= 2 and first.kind == last.kind:
        mask = [pick and pick[1] + (pick[0] != first) * first.kind.lanes for pick in picks]
        return shuffle(code, first, last, mask)
    left = set(rows[: len(rows) // 2])
    x = gather(code, [pick if pick and pick[0] in left else None for pick in picks])
    y = gather(code, [pick if pick and pick[0] not in left else None for pick in picks])
    mask = [pick and i + (pick[0] not in left) * len(picks) for i, pick in enumerate(picks)]
    return shuffle(code, x, y, mask)


def cut(positions: NDArray[Any]) -> list[tuple[int, ...]]:
    """The entries of an array, as the registers of a vector of its shape would hold them."""
    length = (1, *positions.shape)[-1]
    table: list[list[int]] = positions.reshape(-1, length).tolist()
    return [tuple(run[piece]) for run in table for piece in pieces(length)]


def arrange(code: Code, rows: Sequence[Reg], positions: NDArray[Any]) -> list[Reg]:
    """The vector shaped like `positions`, which count through the lanes of `rows` in order."""
    return _collect(code, every_lane(rows), positions)


def _collect(code: Code, picks: Sequence[Pick], positions: NDArray[Any]) -> list[Reg]:
    wanted = cut(positions)
    made = {row: gather(code, [picks[p] for p in row]) for row in dict.fromkeys(wanted)}
    return [made[row] for row in wanted]


def transpose(
    code: Code, rows: Sequence[Reg], shape: Sequence[int], order: Sequence[int], vector_bytes: int
) -> list[Reg]:
    """Dimension `i` of the result is dimension `order[i]` of the source.

    If the last dimension moves, squares of it and of the new last one are transposed first. Those
    at the edges repeat the last row and column.
    """
    picks, positions, last = every_lane(rows), numbered(shape), len(shape) - 1
    shortest = min(shape[last], shape[order[last]]) if shape and order[last] != last else 0
    if shortest >= 3 and not all(row in code.built for row in rows):
        widest = min(max(4, 8 * vector_bytes // rows[0].kind.bits), 16)
        side = min(1 << (shortest - 1).bit_length(), widest)
        height, width = shape[order[last]], shape[last]
        for matrix in np.moveaxis(positions, order[last], -2).reshape(-1, height, width):
            for top, left in itertools.product(range(0, height, side), range(0, width, side)):
                part = matrix[top : top + side, left : left + side]
                square = np.pad(part, [(0, side - size) for size in part.shape], "edge")
                turned = _turn_square(code, _collect(code, picks, square))
                for (i, j), position in np.ndenumerate(part):
                    picks[position] = turned[j], i
    return _collect(code, picks, positions.transpose(order))


def _turn_square(code: Code, rows: list[Reg]) -> list[Reg]:
    """Transpose each 4x4 block, then swap ever larger ones. Every shuffle is one instruction."""
    n = len(rows)

    def in_fours(x: Reg, y: Reg, pattern: Sequence[int]) -> Reg:
        return shuffle(code, x, y, [group + p for group in range(0, n, 4) for p in pattern])

    zips, pairs = ((0, n, 1, n + 1), (2, n + 2, 3, n + 3)), ((0, 1, n, n + 1), (2, 3, n + 2, n + 3))
    for top in range(0, n, 4):
        a, b, c, d = rows[top : top + 4]
        halves = [(in_fours(a, b, pattern), in_fours(c, d, pattern)) for pattern in zips]
        rows[top : top + 4] = [in_fours(x, y, pattern) for x, y in halves for pattern in pairs]
    for block in (size for size in (4, 8) if size < n):
        low = [n + j - block if j & block else j for j in range(n)]
        for i in (i for i in range(n) if not i & block):
            x, y = rows[i], rows[i + block]
            rows[i] = shuffle(code, x, y, low)
            rows[i + block] = shuffle(code, x, y, [j + block for j in low])
    return rows


def tree(code: Code, rows: Sequence[Reg], combine: Callable[[Reg, Reg], Reg]) -> Reg:
    """Reduce the pieces of one run to a scalar, in an order that depends on its length alone."""
    total, *rest = rows
    while total.kind.lanes > 1:
        half = total.kind.lanes // 2
        low, high = (gather(code, [(total, at + i) for i in range(half)]) for at in (0, half))
        total = combine(low, high)
        if rest and rest[0].kind.lanes == half:
            total = combine(total, rest.pop(0))
    return total
