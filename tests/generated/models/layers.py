"""Layers with the forms and sizes for which the compiler has ways of their own."""

from dataclasses import replace

import numpy as np

from generated.models import convolutions, elementwise, reductions, shapes
from generated.models.contractions import product, start
from generated.models.numbers import DTYPES, rounding
from generated.models.program import dims
from generated.models.steps import step
from generated.text import listed

_HALVES = "f16", "bf16"


def _sizes(p, *choices):
    return [p.size(p.rng.choice(each)) for each in choices]


def _hidden(p, x):
    """Scores with minus infinity beyond a diagonal, or beyond a length. A row may be all hidden."""
    e, (rows, columns), shift = x.element, x.shape[-2:], p.rng.choice([0, 0, 3, -1])
    if p.chance(0.4):
        return elementwise.masked(p, x, -np.inf, x.rank - 2, x.rank - 1, shift)
    i, j = np.ogrid[:rows, :columns]
    lengths = np.array([p.rng.randint(0, columns) for _ in range(rows)], int)[:, None]
    shown, map = j < (i + shift + 1 if p.chance(0.6) else lengths), dims(range(x.rank))[-2:]
    if p.chance(0.5):
        mask = p.fresh(x.sizes[-2:], e, data=np.where(shown, 0, -np.inf).astype(DTYPES[e]))
        return p.combined("addf", x, (mask, map), x.bound)
    mask = p.argument(x.sizes[-2:], "i1", shown)
    return p.mapped(
        x, lambda a, m: p.scalar("select", e, m, a, -np.inf), x.bound, None, [(mask, map)]
    )


def _zero_where_hidden(p, scores, shares):
    """As PyTorch's attention does, for rows that are all minus infinity."""
    e, kept, each = scores.element, dims(range(scores.rank - 1)), dims(range(scores.rank))

    def scan(a, so_far):
        return [p.scalar("andi", "i1", p.scalar("cmpf oeq,", e, a, -np.inf), so_far)]

    out = p.filled(scores.sizes[:-1], "i1", 1), kept
    empty = p.generic(scores.rank, [(scores, each)], [out], scan, 1), kept
    return p.mapped(shares, lambda a, m: p.scalar("select", e, m, 0, a), 1, others=[empty])


def _attended(p, queries, keys=None, width=None):
    heads, narrow = {2: "", 3: "b", 4: "ab"}[queries.rank], queries.element
    spec = f"{heads}mk,{heads}{p.rng.choice(['kn', 'nk'])},{heads}mn"
    x = product(p, p.shrunk(queries, 4), spec, keys and {"n": keys}, is_usual=True)
    x, first = p.scaled(x, 4) if x.error or p.chance(0.8) else x, len(p.made)
    if p.chance(0.2):
        bias = p.fresh(x.sizes[-2:], x.element), dims(range(x.rank))[-2:]
        x = p.combined("addf", x, bias, x.bound + 2)
    scores = _hidden(p, x) if p.chance(0.7) else x
    x = reductions.shares(p, scores, x.rank - 1)
    x = _zero_where_hidden(p, scores, x) if p.chance(0.25) else x
    if x.element != narrow:
        x = p.mapped(x, lambda a: p.converted(a, "f32", narrow), 1, narrow, error=rounding(narrow))
    p.made[first:] = [x]  # The others may hold infinities.
    x = product(p, x, f"{heads}mk,{heads}kn,{heads}mn", width and {"n": width}, is_usual=True)
    p.made[-1] = replace(x, bound=4)  # It is a mean of the values.
    return p.made[-1]


@step(0.7, ranks=(2, 3, 3, 4), elements=reductions.SMOOTH, rounds=True, is_pattern=True)
def attention(p, x):
    return _attended(p, x)


@step(0.6, ranks=None, rounds=True, is_pattern=True)
def long_attention(p, _):
    element = p.rng.choice(["f32", "f32", *_HALVES])
    depths = [16, 32, 64, 64] if element in _HALVES else [4, 8, 13, 32]
    *sizes, keys = _sizes(p, [1, 2, 3], [1, 7, 40, 64, 130], depths, [64, 200, 256, 257, 300])
    return _attended(p, p.argument(sizes[p.chance(0.3) :], element), keys, sizes[-1])


@step(0.4, ranks=None, is_pattern=True)
def aligned_product(p, _):
    """Sizes that tensor cores and their copy engines take."""
    lengths = [8, 16, 40, 64, 72, 128, 136]
    *sizes, columns = _sizes(p, [1, 2], [*lengths, 33], [*lengths, 264], lengths)
    spec = p.rng.choice(
        ["mk,kn,mn", "mk,kn,mn", "mk,nk,mn", "km,kn,mn", "bmk,bkn,bmn", "bmk,kn,bmn"]
    )
    x = p.argument(sizes[-spec.index(",") :], p.rng.choice([*_HALVES, "f32"]))
    x = product(p, x, spec, {"n": columns}, is_usual=p.chance(0.7))
    return elementwise.binary(p, x) if p.chance(0.4) else x


@step(0.3, ranks=None, is_pattern=True)
def thin_product(p, _):
    """Few rows and many weights, as when a model decodes."""
    *sizes, columns = _sizes(p, [1, 1, 2, 8], [64, 256, 515, 1024], [33, 128, 300])
    x = p.argument(sizes, "f32")
    x = elementwise.binary(p, x) if p.chance(0.4) else x
    return product(p, x, p.rng.choice(["mk,kn,mn", "mk,nk,mn"]), {"n": columns}, is_usual=True)


@step(0.4, ranks=None, is_pattern=True)
def transposed_convolution(p, _):
    """A plain one, over an image with zeros between its elements."""
    counts = [p.rng.choice([1, 1, 2]), p.count(9, least=1), *(p.rng.randint(1, 7) for _ in "hw")]
    strides, windows = p.rng.choices([1, 2, 2, 3], k=2), p.rng.choices([1, 2, 3, 4], k=2)
    offsets, sizes = [p.rng.randrange(window) for window in windows], list(map(p.size, counts))
    wide = sizes[:2]
    for size, stride, window, offset in zip(sizes[2:], strides, windows, offsets, strict=True):
        steps = (size.count - 1) * stride
        more = max(offset + p.rng.randint(1, window + 1), window - steps)
        wide.append(p.computed(steps + more, f"(d0 - 1) * {stride} + {more}", size))
    x, zeros = p.argument(sizes, "f32"), p.filled(wide, "f32", 0)
    part = f"[0, 0, {listed(offsets)}] [{listed(sizes)}] [1, 1, {listed(strides)}]"
    text = f"tensor.insert_slice {x.name} into {zeros.name}{part} : {x.type} into"
    spread = p.op(text, replace(zeros, bound=2), x)
    taps = {letter: (window, 1, 1) for letter, window in zip("hw", windows, strict=True)}
    return convolutions.slid(p, spread, "conv_2d_nchw_fchw", taps)


@step(0.6, ranks=(1, 2, 3, 4), needs_data=True)
def resize(p, x):
    """Gather at coordinates that are computed from the loops: scaled, or reflected at the ends."""
    dim, each = p.rng.randrange(x.rank), dims(range(x.rank))
    length, margin, reflects = x.shape[dim], min(x.shape[dim] - 1, 2), p.chance(0.4)
    count = length + 2 * margin if reflects else p.rng.randint(1, 2 * length)

    def body(_):
        indices = [p.emit(f"linalg.index {d} : index") for d in range(x.rank)]
        i = p.converted(indices[dim], "index", "i64")
        if reflects:
            i = p.scalar("math.absi", "i64", p.scalar("subi", "i64", i, margin))
            i = p.scalar("minsi", "i64", i, p.scalar("subi", "i64", 2 * (length - 1), i))
        else:
            place = p.scalar("mulf", "f32", p.converted(i, "i64", "f32"), length / count)
            i = p.converted(p.scalar("math.floor", "f32", place), "f32", "i64")
            i = p.scalar("minsi", "i64", i, length - 1)
        indices[dim] = p.converted(i, "i64", "index")
        return [shapes.element_of(p, x, indices)]

    out = p.empty([*x.sizes[:dim], p.size(count), *x.sizes[dim + 1 :]], x.element)
    return p.generic(x.rank, [], [(out, each)], body, x.bound, x.error)


@step(0.5, ranks=None, is_pattern=True)
def quantized_product(p, _):
    """Narrow integers less their zero points, which are constants or are not."""
    e, wide = p.rng.choice(["i8", "i8", "i16", "i32"]), p.rng.choice(["i32", "i32", "i64"])
    rows, terms, columns = _sizes(p, [1, 3, 8, 13], [2, 7, 16, 33, 64], [5, 16, 33, 64])
    x, right = p.argument([rows, terms], e), p.rng.choice([["d2", "d1"], ["d1", "d2"]])
    w = p.fresh([{"d1": columns, "d2": terms}[d] for d in right], e, constant=0.8)
    zeros = [p.rng.choice([0, 0, 3, -128, 127, 255, -40_000]) for _ in range(2)]
    extension = p.rng.choice(["extsi", "extsi", "extui"])

    def factor(scalar, zero):
        scalar = scalar if e == wide else p.emit(f"arith.{extension} {scalar} : {e} to {wide}")
        return p.scalar("subi", wide, scalar, zero) if zero else scalar

    def body(a, b, total):
        term = p.scalar("muli", wide, *map(factor, (a, b), zeros))
        return [p.scalar("addi", wide, total, term)]

    out = start(p, [rows, columns], wide), ["d0", "d1"]
    y = p.generic(3, [(x, ["d0", "d2"]), (w, right)], [out], body, 0)
    if wide == "i32" or p.chance(0.3):
        return y
    return p.mapped(y, lambda a: p.converted(a, wide, "i32"), 0, "i32")
