"""Sums of products. A `spec` such as "mk,kn,mn" names the loops of the operands and the result."""

import math

from generated.models.numbers import EXACT_UP_TO, WIDER, rounding
from generated.models.program import Size, affine_map, dims
from generated.models.steps import FOR_NAMED_OPS, step
from generated.text import listed

NAMED = {
    "k,k,": "dot",
    "k,kn,n": "vecmat",
    "mk,k,m": "matvec",
    "mk,kn,mn": "matmul",
    "bk,bkn,bn": "batch_vecmat",
    "bmk,bk,bm": "batch_matvec",
    "bmk,bkn,bmn": "batch_matmul",
    "bmk,bkn,mn": "batch_reduce_matmul",
    "mkac,nkbc,mnab": "mmt4d",
}
MOST_PRODUCTS = 2**23


def summand(p, x, terms, widens=False):
    """`x` made fit to be summed, and the element type in which that sum is exact."""
    element = WIDER.get(x.element, x.element) if widens or p.chance(0.5) else x.element
    if x.is_float and (x.error or 8 * terms + 2 > EXACT_UP_TO[element]):
        element = WIDER.get(x.element, x.element)
    return p.shrunk(x, (EXACT_UP_TO.get(element, 0) - 2) / max(2 * terms, 1)), element


def start(p, sizes, element):
    """What a sum starts from: zeros, a whole tensor, or a bias spread over the other dimensions."""
    match p.rng.randrange(5):
        case 0:
            return p.fresh(sizes, element)
        case 1 if sizes:
            dim, each = p.rng.randrange(len(sizes)), dims(range(len(sizes)))
            bias, out = (p.fresh([sizes[dim]], element), [each[dim]]), p.empty(sizes, element)
            return p.generic(len(sizes), [bias], [(out, each)], lambda x, _: [x], 2)
        case _:
            return p.filled(sizes, element, 0)


def _second_operand(p, x, sizes):
    fitting = [t for t in p.made if (t.sizes, t.element) == (sizes, x.element) and t.bound <= 2]
    return p.rng.choice(fitting) if fitting and p.chance(0.7) else p.fresh(sizes, x.element)


def _distorted(p, results, sizes):
    """Map results that skip, reverse, slide or repeat, and the sizes that they need."""
    at = p.rng.randrange(len(results))
    d, n, other, m = results[at], sizes[at].count, results[at - 1], sizes[at - 1].count
    block = p.rng.choice([2, 3, 4, 6, 8, 12, 16])
    new = p.rng.choice(
        [
            [(f"{d} * 2 + 1", 2 * n)],
            [(f"{n - 1} - {d}", n)],
            [(f"{d} + {other}", n + m - 1)],
            [(f"{d} floordiv {block}", -(-n // block))],
            [(f"{d} mod {block}", min(n, block))],
            [(f"{d} floordiv {block}", -(-n // block)), (f"{d} mod {block}", min(n, block))],
            [(d, n), (d, n)] if n < 20 else [(d, n)],
            [(d, n), ("1", 2)],
        ]
    )
    return (
        [*results[:at], *(result for result, _ in new), *results[at + 1 :]],
        (*sizes[:at], *(Size(count) for _, count in new), *sizes[at + 1 :]),
    )


def product(p, x, spec, given=None, distorts=False, is_usual=False, second=None):
    """`x` times `second`, or any tensor. A loop that neither `x` nor `given` has gets a new size.

    The usual sum starts from zero, in a type of at least 32 bits.
    """
    left, right, result = spec.split(",")
    size = {**dict(zip(left, x.sizes, strict=True)), **(given or {})}
    if new := [loop for loop in right if loop not in size]:
        known = [math.prod(size[c].count for c in part if c in size) for part in (right, result)]
        room = min(p.most_elements // max(*known, 1), MOST_PRODUCTS // max(math.prod(x.shape), 1))
        size |= zip(new, p.sizes(len(new), max(room, 1)), strict=True)
    terms = math.prod(each.count for loop, each in size.items() if loop not in result)
    x, e = summand(p, x, terms, is_usual)
    loops = p.shuffled(size, 0.5)
    maps = [dims(map(loops.index, part)) for part in (left, right, result)]
    wanted = tuple(size[loop] for loop in right)
    if (
        distorts := distorts
        and bool(wanted)
        and all(0 < n.count < 1_000 and not n.value for n in wanted)
    ):
        maps[1], wanted = _distorted(p, maps[1], wanted)
    y, whole = second or _second_operand(p, x, wanted), [size[loop] for loop in result]
    out = p.filled(whole, e, 0) if is_usual and p.chance(0.9) else start(p, whole, e)
    bound, error = x.bound * 2 * terms + 2, rounding(e, terms) if x.error or y.error else 0
    if not distorts and e in FOR_NAMED_OPS and spec in NAMED and p.chance(0.8):
        return p.named(NAMED[spec], [x, y], out, bound, error)
    if not distorts and e in FOR_NAMED_OPS and terms > 1 and p.chance(0.2):
        head = f"contract indexing_maps = [{listed(affine_map(len(loops), m) for m in maps)}]"
        return p.named(head, [x, y], out, bound, error)
    kind = "f" if x.is_float else "i"

    def body(a, b, total):
        term = p.scalar(f"mul{kind}", e, *(p.converted(scalar, x.element, e) for scalar in (a, b)))
        return [p.scalar(f"add{kind}", e, *p.shuffled([total, term], 0.3))]

    operands = p.shuffled([(x, maps[0]), (y, maps[1])])
    return p.generic(len(loops), operands, [(out, maps[2])], body, bound, error)


@step(5, ranks=(1, 2, 2, 2, 3, 3, 4))
def contraction(p, x):
    """Any loops, in any order."""
    roles = p.rng.choices("mmmkb", k=x.rank)
    roles[-1 if p.chance(0.7) else p.rng.randrange(x.rank)] = "k"
    left, columns = "abcd"[: x.rank], list("yz"[: p.rng.choice([0, 1, 1, 1, 1, 2])])
    summed, batch, rows = ([c for c, r in zip(left, roles, strict=True) if r == k] for k in "kbm")
    right, result = (
        p.shuffled(batch + summed + columns, 0.5),
        p.shuffled(batch + rows + columns, 0.3),
    )
    return product(p, x, f"{left},{''.join(right)},{''.join(result)}", distorts=p.chance(0.25))


@step(3, ranks=(1, 2, 2, 2, 2, 3, 3, 4), elements=FOR_NAMED_OPS)
def named_contraction(p, x):
    specs = [spec for spec in NAMED if spec.index(",") == x.rank]
    return product(p, x, p.rng.choices(specs, [4 if "l" in NAMED[s] else 1 for s in specs])[0])


@step(1, ranks=(1, 2, 3), elements=("f32", "f64", "i32", "i64"), keeps_type=True)
def square_product(p, x):
    if x.shape[-1] > 130:
        return x
    rows = "bm"[3 - x.rank :]
    return product(p, x, f"{rows}k,kn,{rows}n", {"n": x.sizes[-1]})
