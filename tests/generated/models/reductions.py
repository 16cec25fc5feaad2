"""Reductions, and the patterns that are built of them: softmax and norms."""

import math

import numpy as np

from generated.models import elementwise
from generated.models.contractions import summand
from generated.models.numbers import rounding
from generated.models.program import Size, dims
from generated.models.steps import step

SMOOTH = "f32", "f64"


def reduced(p, x, summed, op, start, element=None):
    """The result, and the map that spreads it over `x` again."""
    e, kept = element or x.element, [d for d in range(x.rank) if d not in summed]
    terms = math.prod(x.shape[d] for d in summed) if op == "addf" else 1
    bound = x.bound * terms + (abs(start) if np.isfinite(start) else 0)
    error = x.error and rounding(e, terms)
    if e == x.element and p.chance(0.15):
        out = p.filled([x.sizes[d] for d in kept], e, start)
        head, rest = f"reduce {{ arith.{op} }}", f"dimensions = {sorted(summed)}"
        return p.named(head, [x], out, bound, error, rest), dims(kept)
    places = range(x.rank) if p.chance(0.4) else kept  # PyTorch keeps them, as unit dimensions.
    map = [f"d{d}" if d in kept else "0" for d in places]
    out = p.filled([x.sizes[d] if d in kept else Size(1) for d in places], e, start)

    def body(a, total):
        return [p.scalar(op, e, *p.shuffled([p.converted(a, x.element, e), total]))]

    return p.generic(x.rank, [(x, dims(range(x.rank)))], [(out, map)], body, bound, error), map


def _some_dims(p, x):
    return [x.rank - 1] if p.chance(0.4) else p.rng.sample(range(x.rank), p.rng.randint(1, x.rank))


@step(3.5, ranks=(1, 2, 2, 3, 4))
def reduction(p, x, summed=None):
    summed = summed or _some_dims(p, x)
    x, e = summand(p, x, math.prod(x.shape[d] for d in summed))
    ops = elementwise.FLOAT_OPS if x.is_float else elementwise.INTEGER_OPS
    op = p.rng.choice([op for op in ops if op not in ("subf", "subi", "mulf")])
    return reduced(p, x, summed, op, p.rng.choice([0, 0, 1, -2]), e)[0]


def _with_index(p, x, dim, kept, start):
    e, sizes = x.element, [x.sizes[d] for d in kept]
    outs = [(p.filled(sizes, e, start), dims(kept)), (p.filled(sizes, "i64", 0), dims(kept))]

    def body(a, best, where):
        here = p.converted(p.emit(f"linalg.index {dim} : index"), "index", "i64")
        wins = p.scalar("cmpf ogt," if x.is_float else "cmpi sgt,", e, a, best)
        best = p.scalar("maximumf" if x.is_float else "maxsi", e, a, best)
        return [best, p.scalar("select", "i64", wins, here, where)]

    return p.generic(x.rank, [(x, dims(range(x.rank)))], outs, body, max(x.bound, 2))


@step(1, ranks=(1, 2, 3), needs_exact=True)
def argmax(p, x):
    dim = p.rng.randrange(x.rank)
    return _with_index(p, x, dim, p.shuffled([d for d in range(x.rank) if d != dim], 0.3), -2)


def _row_maximum(p, x, dim):
    if p.chance(0.6):
        return reduced(p, x, [dim], p.rng.choice(["maximumf", "maxnumf"]), -np.inf)
    kept = [d for d in range(x.rank) if d != dim]
    largest = _with_index(p, x, dim, kept, -np.inf)
    p.made.pop()  # As PyTorch exports it, with an index that nothing uses.
    return largest, dims(kept)


def shares(p, x, dim):
    e, first = x.element, len(p.made)
    error = max(rounding(e, x.shape[dim]), 4 * x.error)
    if p.chance(0.15):
        return p.named(f"softmax dimension({dim})", [x], p.empty(x.sizes, e), 1, error)
    x = p.combined("subf", x, _row_maximum(p, x, dim), 2 * x.bound)
    x = p.mapped(x, lambda a: p.scalar("math.exp", e, a), 1, error=error)
    total, map = reduced(p, x, [dim], "addf", 0)
    op = p.rng.choice(["divf", "divf", "mulf"])
    total = total if op == "divf" else p.mapped(total, lambda a: p.scalar("divf", e, 1, a), 1)
    x = p.combined(op, x, (total, map), 1)
    # The others may be infinite, where a row is masked or empty.
    p.made[first:] = [each for each in p.made[first:] if each.bound == 1 and each.sizes == x.sizes]
    return x


@step(1.5, ranks=(1, 2, 2, 3, 4), elements=SMOOTH, rounds=True, is_pattern=True)
def softmax(p, x):
    """Exact scores may be large, so that all but the largest vanish."""
    return shares(p, p.shrunk(x, 4 if x.error else 2**20), _some_dims(p, x)[0])


@step(1, ranks=(1, 2, 2, 3, 4), elements=SMOOTH, rounds=True, is_pattern=True)
def norm(p, x):
    """A layer norm, or without the mean an RMS norm."""
    x, e, summed = p.shrunk(x, 4), x.element, _some_dims(p, x)
    count = max(math.prod(x.shape[d] for d in summed), 1)
    error = max(rounding(e, count), 4 * x.error)

    def mean(x):
        total, map = reduced(p, x, summed, "addf", 0)
        return p.mapped(total, lambda a: p.scalar("divf", e, a, count), x.bound, error=error), map

    def scale(a):
        return p.scalar("math.rsqrt", e, p.scalar("addf", e, a, 1))

    x = p.combined("subf", x, mean(x), 8) if p.chance(0.7) else x
    variance, map = mean(p.combined("mulf", x, (x, dims(range(x.rank))), 64))
    x = p.combined("mulf", x, (p.mapped(variance, scale, 1), map), 8)
    for op in ["mulf", "addf"] * p.chance(0.5):
        x = p.combined(op, x, (p.fresh([x.sizes[-1]], e, 0.8), [f"d{x.rank - 1}"]), 18)
    return x
