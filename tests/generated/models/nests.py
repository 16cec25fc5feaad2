"""One loop nest whose operands all have maps of their own, as other compilers' fusion leaves."""

import math

from generated.models.numbers import EXACT_UP_TO
from generated.models.program import Size, dims
from generated.models.steps import step

_BLOCKS = 2, 3, 4, 6, 8, 12, 16, 24


def _in_blocks(p, loop, size):
    block = p.rng.choice(_BLOCKS)
    blocks = p.computed(-(-size.count // block), f"d0 ceildiv {block}", size)
    return [(f"d{loop} floordiv {block}", blocks), (f"d{loop} mod {block}", Size(block))]


def _read(p, loops, sizes):
    """The results of a map over these loops, each with the size that it needs."""
    found = []
    for loop in loops:
        d, size, other = f"d{loop}", sizes[loop], p.rng.randrange(len(sizes))
        n, m = size.count, sizes[other].count
        outer, inner = _in_blocks(p, loop, size)
        odd = [[outer], [inner], [outer, inner], [(f"{d} + 2", p.size(n + 2))]]
        odd += [[(f"{d} * 2", p.size(2 * n - 1))], [(f"{n - 1} - {d}", p.size(n))]]
        odd += [[(f"{d} + d{other}", p.size(n + m - 1))], [(f"({d} + 1) mod {n}", p.size(n))]]
        found += p.rng.choice(odd) if p.chance(0.4) else [(d, size)]
    return found


def _operand(p, indexed, element):
    return p.fresh([size for _, size in indexed], element, 0.3), [index for index, _ in indexed]


@step(1, ranks=None, is_pattern=True)
def any_nest(p, _):
    e, sizes = p.rng.choice(["f32", "f32", "f32", "f64", "i32"]), []
    for _ in range(p.rng.choice([2, 2, 3, 3, 3, 4])):
        sizes.append(p.size(p.rng.randint(1, 70 if math.prod(n.count for n in sizes) < 700 else 3)))
    loops, kind = range(len(sizes)), "f" if e in EXACT_UP_TO else "i"
    kept = p.shuffled(p.rng.sample(loops, p.rng.choice([len(sizes) - 1] * 3 + [1, len(sizes)])))
    terms = math.prod(sizes[loop].count for loop in loops if loop not in kept)
    if terms > 500:
        kept, terms = list(loops), 1
    absent = p.rng.sample(kept, 2) if len(kept) > 1 else [None, *kept]
    reads = [_read(p, p.shuffled([i for i in loops if i != a], 0.5), sizes) for a in absent]
    written = [(f"d{loop}", sizes[loop]) for loop in kept]
    inputs = [_operand(p, each, e) for each in reads]
    for loop in loops:  # A loop takes its trip count from an operand that it indexes plainly.
        if (f"d{loop}", sizes[loop]) not in (*written, *reads[0], *reads[1]):
            inputs.append((p.empty([sizes[loop]], e), dims([loop])))
    counted = p.rng.choice(loops) if p.chance(0.2) else None

    def body(a, b, *others):
        term = p.scalar(f"mul{kind}", e, a, b)
        if counted is not None:
            index = p.converted(p.emit(f"linalg.index {counted} : index"), "index", e)
            term = p.scalar(f"add{kind}", e, term, index)
        return [p.scalar(f"add{kind}", e, others[-1], term)]

    shape = [size for _, size in written]
    out = p.filled(shape, e, 0) if p.chance(0.7) else p.fresh(shape, e)
    return p.generic(len(sizes), inputs, [(out, dims(kept))], body, 74 * terms + 2)
