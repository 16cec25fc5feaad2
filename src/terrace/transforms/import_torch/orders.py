"""Three stable ways to put one row in order, in a task's scratch.

An *item* is a few scalars that move together. Each way reads its items from runs, and returns what
reads the sorted ones.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from terrace.dialects import arith, math, scf
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import I64, INDEX, IntegerType, Type
from terrace.transforms.decompose.building import Values, binary
from terrace.transforms.import_torch.building import compare, either, load, select, store
from terrace.transforms.indices import add
from terrace.transforms.structured import build

Reader = Callable[[Builder, AnyValue], Values]
Precedes = Callable[[Builder, Values, Values], AnyValue]
"""Whether one item must come before another. Of equal items neither does."""

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


class Run(NamedTuple):
    length: Index
    read: Reader


def by_insertion(
    b: Builder, first: Run, rest: Run, types: Sequence[Type], precedes: Precedes
) -> Reader:
    """Keep only as many as `first` has. Most others then cost one comparison, with the last."""
    last = add(b, first.length, -1)

    def take(b: Builder, i: AnyValue, kept: Values) -> Values:
        return _sink(b, first.read(b, i), i, kept, precedes)

    def offer(b: Builder, i: AnyValue, kept: Values) -> Values:
        item = rest.read(b, i)
        enters = precedes(b, item, load(b, kept, last))
        return either(b, enters, lambda b: _sink(b, item, last, kept, precedes), lambda _: kept)

    kept: Values = [build.empty(b, [first.length], type) for type in types]
    kept = scf.loop(b, 0, first.length, 1, kept, take)
    if 0 not in (first.length, rest.length):
        offered, zero = arith.as_value(b, rest.length), arith.constant(b, 0)
        [offered] = select(b, compare(b, first.length, "eq", 0), [zero], [offered])
        kept = scf.loop(b, 0, offered, 1, kept, offer)
    return lambda b, i: load(b, kept, i)


def _sink(b: Builder, item: Values, start: Index, kept: Values, precedes: Precedes) -> Values:
    """Put an item at `start`, and move it ahead of all that it precedes."""
    inits = [arith.as_value(b, start), *store(b, item, kept, start)]
    types = [value.type for value in inits]
    test, move = Block(types), Block(types)
    loop = b.add(scf.While(inits, types, Region(test), Region(move)))

    inner, (at, *kept) = b.inside(test), test.arguments
    ahead = binary(inner, arith.MaxSI, binary(inner, arith.SubI, at, 1), 0)
    overtakes = precedes(inner, item, load(inner, kept, ahead))
    goes_on = binary(inner, arith.AndI, overtakes, compare(inner, at, "sgt", 0))
    inner.add(scf.Condition(goes_on, test.arguments))

    inner, (at, *kept) = b.inside(move), move.arguments
    ahead = binary(inner, arith.SubI, at, 1)
    inner.add(scf.Yield([ahead, *store(inner, load(inner, kept, ahead), kept, at)]))
    return store(b, item, loop.results[1:], loop.results[0])


def _gathered(b: Builder, runs: Sequence[Run], types: Sequence[Type]) -> tuple[AnyValue, Values]:
    """The number of items, and scratch of two halves, of which the first holds them."""
    total = add(b, *(run.length for run in runs))
    halves: Values = [build.empty(b, [2, total], type) for type in types]
    start: Index = 0
    for count, read in runs:

        def put(b: Builder, i: AnyValue, halves: Values, at: Index = start, read: Reader = read):
            return store(b, read(b, i), halves, 0, add(b, at, i))

        halves, start = scf.loop(b, 0, count, 1, halves, put), add(b, start, count)
    return arith.as_value(b, total), halves


def by_merging(
    b: Builder, runs: Sequence[Run], types: Sequence[Type], precedes: Precedes
) -> Reader:
    """Merge ever longer stretches, to and fro between the halves."""
    n, halves = _gathered(b, runs, types)
    last = binary(b, arith.MaxSI, binary(b, arith.SubI, n, 1), 0)
    zeros = b.add(math.Ctlz(b.add(arith.IndexCast(last, I64)).result)).result
    zeros = b.add(arith.IndexCast(zeros, INDEX)).result
    rounds = binary(b, arith.SubI, arith.constant(b, 64), zeros)

    def merge_all(b: Builder, round: AnyValue, halves: Values) -> Values:
        width = binary(b, arith.ShLI, arith.constant(b, 1), round)
        old, new = (binary(b, arith.AndI, binary(b, arith.AddI, round, k), 1) for k in (0, 1))

        def merge_two(b: Builder, start: AnyValue, halves: Values) -> Values:
            middle = binary(b, arith.MinSI, binary(b, arith.AddI, start, width), n)
            end = binary(b, arith.MinSI, binary(b, arith.AddI, middle, width), n)

            def take_one(b: Builder, k: AnyValue, carried: Values) -> Values:
                i, j, *halves = carried
                xs, ys = (load(b, halves, old, binary(b, arith.MinUI, at, last)) for at in (i, j))
                overtakes = binary(b, arith.AndI, precedes(b, ys, xs), compare(b, j, "slt", end))
                right = binary(b, arith.OrI, overtakes, compare(b, i, "sge", middle))
                after_i, after_j = (binary(b, arith.AddI, at, 1) for at in (i, j))
                places = select(b, right, [i, after_j], [after_i, j])
                return [*places, *store(b, select(b, right, ys, xs), halves, new, k)]

            return scf.loop(b, start, end, 1, [start, middle, *halves], take_one)[2:]

        return scf.loop(b, 0, n, binary(b, arith.AddI, width, width), halves, merge_two)

    halves = scf.loop(b, 0, rounds, 1, halves, merge_all)
    half = binary(b, arith.AndI, rounds, 1)
    return lambda b, i: load(b, halves, half, i)


def by_digits(b: Builder, run: Run, types: Sequence[Type]) -> Reader:
    """A radix sort of at least one item, by the first scalar as an unsigned integer."""
    key_type = types[0]
    assert isinstance(key_type, IntegerType)
    passes = key_type.width // _DIGIT_BITS
    n, halves = _gathered(b, [run], types)

    def digit(b: Builder, key: AnyValue, position: Index) -> AnyValue:
        shift = binary(b, arith.MulI, arith.as_value(b, position), _DIGIT_BITS)
        number = binary(b, arith.ShRUI, b.add(arith.IndexCastUI(key, INDEX)).result, shift)
        return binary(b, arith.AndI, number, _DIGITS - 1)

    def bump(b: Builder, counts: Values, by: Index, *at: Index) -> tuple[AnyValue, Values]:
        [count] = load(b, counts, *at)
        return count, store(b, [binary(b, arith.AddI, count, by)], counts, *at)

    def tally(b: Builder, i: AnyValue, counts: Values) -> Values:
        [key] = load(b, halves[:1], 0, i)
        for position in range(passes):
            _, counts = bump(b, counts, 1, position, digit(b, key, position))
        return counts

    def one_pass(b: Builder, position: AnyValue, carried: Values) -> Values:
        old, counts, *halves = carried
        new = binary(b, arith.XOrI, old, 1)

        def accumulate(b: Builder, value: AnyValue, carried: Values) -> Values:
            start, counts = carried
            end = binary(b, arith.AddI, start, *load(b, [counts], position, value))
            return [end, *store(b, [start], [counts], position, value)]

        def deal(b: Builder, i: AnyValue, carried: Values) -> Values:
            counts, *halves = carried
            item = load(b, halves, old, i)
            at, counts = bump(b, [counts], 1, position, digit(b, item[0], position))
            return [*counts, *store(b, item, halves, new, at)]

        def distribute(b: Builder) -> Values:
            _, starts = scf.loop(b, 0, _DIGITS, 1, [arith.constant(b, 0), counts], accumulate)
            return [new, *scf.loop(b, 0, n, 1, [starts, *halves], deal)]

        # A digit that all keys share, as small integers do, would move nothing.
        [alike] = load(b, [counts], position, digit(b, load(b, halves, old, 0)[0], position))
        return either(b, compare(b, alike, "ne", n), distribute, lambda _: carried)

    zero = arith.constant(b, 0)
    [counts] = scf.loop(
        b, 0, n, 1, [build.fill(b, zero, build.empty(b, [passes, _DIGITS], INDEX))], tally
    )
    half, _, *ordered = scf.loop(b, 0, passes, 1, [zero, counts, *halves], one_pass)
    return lambda b, i: load(b, ordered, half, i)
