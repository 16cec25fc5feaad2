"""Steps that move elements about."""

import math
from dataclasses import replace

import numpy as np

from generated.models.program import Size, dims
from generated.models.steps import step
from generated.text import listed, typed


@step(2, ranks=(2, 3, 4))
def transpose(p, x):
    order = p.shuffled(range(x.rank))
    out = p.empty([x.sizes[d] for d in order], x.element)
    return p.named("transpose", [x], out, x.bound, rest=f"permutation = {order}")


@step(1, ranks=(0, 1, 2, 3))
def broadcast(p, x):
    at = p.rng.randint(0, x.rank)
    added = p.sizes(1, max(p.most_elements // max(math.prod(x.shape), 1), 1))
    out = p.empty([*x.sizes[:at], *added, *x.sizes[at:]], x.element)
    return p.named("broadcast", [x], out, x.bound, rest=f"dimensions = [{at}]")


def _groups(rank, at, count):
    """A reassociation of `rank` dimensions in which `count` of them, from `at`, are one."""
    singles = [[d] for d in range(rank)]
    return [*singles[:at], list(range(at, at + count)), *singles[at + count :]]


@step(2, ranks=(2, 3, 4, 5))
def collapse(p, x):
    at = p.rng.randrange(x.rank - 1)
    first, second = x.sizes[at : at + 2]
    size = Size(first.count * second.count)
    if first.value or second.value:
        size = Size(size.count, p.scalar("muli", "index", p.index(first), p.index(second)))
    like = replace(x, sizes=(*x.sizes[:at], size, *x.sizes[at + 2 :]))
    return p.op(f"tensor.collapse_shape {x.name} {_groups(x.rank, at, 2)} : {x.type} into", like, x)


def expanded(p, x, at, parts):
    sizes = (*x.sizes[:at], *parts, *x.sizes[at + 1 :])
    groups = _groups(len(sizes), at, len(parts))
    text = f"tensor.expand_shape {x.name} {groups} output_shape [{listed(sizes)}] : {x.type} into"
    return p.op(text, replace(x, sizes=sizes), x)


def _factors(p, whole):
    factor = p.rng.choice([n for n in range(1, 65) if whole.count % n == 0])
    rest = p.computed(whole.count // factor, f"d0 floordiv {factor}", whole)
    return p.shuffled([Size(factor), rest])


@step(2, ranks=(1, 2, 3, 4))
def expand(p, x):
    at = p.rng.randrange(x.rank)
    return expanded(p, x, at, _factors(p, x.sizes[at]))


@step(0.5, ranks=(1, 2, 3))
def reshape(p, x):
    """To sizes that a tensor holds."""
    sizes = tuple(p.size(size.count) for size in _factors(p, Size(math.prod(x.shape))))
    shape = p.emit(f"tensor.from_elements {listed(map(p.index, sizes))} : tensor<2xindex>")
    text = f"tensor.reshape {x.name}({shape}) : ({x.type}, tensor<2xindex>) ->"
    return p.op(text, replace(x, sizes=sizes), x)


@step(0.5, ranks=(1, 2, 3, 4))
def cast(p, x):
    sizes = [Size(n, p.constant(n, "index") if p.chance(0.5) else None) for n in x.shape]
    return p.op(f"tensor.cast {x.name} : {x.type} to", replace(x, sizes=tuple(sizes)), x)


def _some_slice(p, x):
    """The text of a slice, and its sizes."""
    parts = []
    for whole in x.sizes:
        if not whole.count or p.chance(0.5):
            parts.append((0, whole, 1))
            continue
        offset, stride = p.rng.randrange(whole.count), p.rng.choice([1, 1, 1, 2, 3])
        count = p.rng.randint(not p.chance(0.05), (whole.count - offset - 1) // stride + 1)
        parts.append((p.size(offset), p.size(count), stride))
    offsets, sizes, strides = zip(*parts, strict=True)
    return f"[{listed(offsets)}] [{listed(sizes)}] [{listed(strides)}]", sizes


def sliced(p, x, part, sizes):
    text = f"tensor.extract_slice {x.name}{part} : {x.type} to"
    return p.op(text, replace(x, sizes=tuple(sizes)), x)


@step(1.5, ranks=(1, 2, 3, 4), needs_data=True)
def extract_slice(p, x):
    part, sizes = _some_slice(p, x)
    return sliced(p, x, part, [s for s in sizes if s != Size(1)] if p.chance(0.5) else sizes)


@step(1.5, ranks=(1, 2, 3, 4), needs_data=True, keeps_type=True)
def insert_slice(p, x):
    """Write new data, or a function of what is there, into part of a tensor."""
    part, sizes = _some_slice(p, x)
    if p.chance(0.5):
        y = p.fresh(sizes, x.element)
    else:
        op, count = ("negf", 1) if x.is_float else ("addi", 2)
        y = sliced(p, x, part, sizes)
        y = p.mapped(y, lambda a: p.scalar(op, x.element, *[a] * count), x.bound)
    text = f"tensor.insert_slice {y.name} into {x.name}{part} : {y.type} into"
    return p.op(text, replace(x, bound=max(x.bound, 2)), x, y)


def padded(p, x, low, high, number):
    sizes = tuple(
        p.computed(size.count + a + b, f"d0 + {a + b}", size)
        for size, a, b in zip(x.sizes, low, high, strict=True)
    )
    value, indices = p.constant(number, x.element), [p.name() for _ in sizes]
    body = f"^bb0({listed(f'{i}: index' for i in indices)}): tensor.yield {value} : {x.element}"
    like = replace(x, sizes=sizes, bound=max(x.bound, 1))
    y = p.op(f"tensor.pad {x.name} low{low} high{high} {{ {body} }} : {x.type} to", like, x)
    return y if np.isfinite(number) else p.made.pop()  # No other step may take an infinite one.


@step(1, ranks=(1, 2, 3, 4))
def pad(p, x):
    low, high = (p.rng.choices([0, 0, 1, 3], k=x.rank) for _ in range(2))
    return padded(p, x, low, high, p.rng.choice([0, 0, -1]))


@step(1, ranks=(1, 2, 3, 4))
def concat(p, x):
    dim = p.rng.randrange(x.rank)

    def resized(size):
        return (*x.sizes[:dim], size, *x.sizes[dim + 1 :])

    other = p.fresh(resized(p.size(p.count(x.shape[dim]))), x.element)
    parts = p.shuffled([x, other, *[x][: p.rng.randint(0, 1)]])
    sizes = [part.sizes[dim] for part in parts]
    total = p.computed(sum(s.count for s in sizes), " + ".join(dims(range(len(sizes)))), *sizes)
    like = replace(x, sizes=resized(total), bound=max(x.bound, 2))
    text = f"tensor.concat dim({dim}) {typed(parts).replace(' : ', ' : (')}) ->"
    return p.op(text, like, *parts)


def element_of(p, x, indices):
    p.used.add(x.name)
    return p.emit(f"tensor.extract {x.name}[{listed(indices)}] : {x.type}")


def _indices(p, sizes, limit):
    noise = np.random.default_rng(p.rng.getrandbits(32))
    return p.fresh(sizes, "i64", 0.2, noise.integers(0, limit, [size.count for size in sizes]))


@step(1.5, ranks=(1, 2, 3), needs_data=True)
def gather(p, x):
    """Rows, columns or single elements, picked by a tensor of indices."""
    dim = p.rng.randrange(x.rank)
    sizes = (*x.sizes[:dim], p.size(p.count(x.shape[dim] * 2)), *x.sizes[dim + 1 :])
    if p.chance(0.2):
        ids = _indices(p, [sizes[dim], Size(1)], x.shape[dim])
        like = replace(x, sizes=(sizes[dim], *x.sizes[:dim], Size(1), *x.sizes[dim + 1 :]))
        text = f"tensor.gather {x.name}[{ids.name}] gather_dims([{dim}]) : ({x.type}, {ids.type})"
        return p.op(f"{text} ->", like, x)
    positions = [d for d in range(x.rank) if d == dim or p.chance(0.3)]
    ids = _indices(p, [sizes[d] for d in positions], x.shape[dim])

    def body(id, _):
        indices = [p.emit(f"linalg.index {d} : index") for d in range(x.rank)]
        indices[dim] = p.converted(id, "i64", "index")
        return [element_of(p, x, indices)]

    out = (p.empty(sizes, x.element), dims(range(x.rank)))
    return p.generic(x.rank, [(ids, dims(positions))], [out], body, x.bound, x.error)


@step(2, ranks=(1, 2, 3), needs_data=True)
def resample(p, x):
    """Read through maps that shift, skip, reverse, repeat, slide or follow a diagonal."""
    counts, map = [], []
    for n in x.shape:
        d, k = f"d{len(counts)}", p.rng.randint(1, min(n, 4))
        options = [
            (f"{d} + {k - 1}", [p.rng.randint(1, n - k + 1)]),
            (f"{d} * {k + 1}", [(n + k) // (k + 1)]),
            (f"{n - 1} - {d}", [p.rng.randint(1, n)]),
            (f"{d} floordiv 2", [p.rng.randint(1, 2 * n)]),
            (f"{d} mod {k}", [p.rng.randint(k, 2 * n)]),
            (f"{d} + d{len(counts) + 1}", [k, p.rng.randint(1, n - k + 1)]),
            (f"{k - 1}", []),
            *((f"d{i} * 2", []) for i, count in enumerate(counts) if 2 * count - 1 <= n),
        ]
        expression, new = p.rng.choice(options)
        new = [n] if expression == f"{d} + 0" else new  # Upstream takes it for the loop itself.
        map.append(expression)
        counts += new
    each, out = dims(range(len(counts))), p.empty([p.size(n) for n in counts], x.element)
    return p.generic(len(counts), [(x, map)], [(out, each)], lambda a, _: [a], x.bound)


@step(0.4, ranks=(1, 2, 3), needs_data=True)
def pack(p, x):
    """Cut one dimension into padded tiles, and at times join them again."""
    dim, tile = p.rng.randrange(x.rank), p.rng.choice([2, 4, 5, 16])
    tiles = p.computed(-(-x.shape[dim] // tile), f"d0 ceildiv {tile}", x.sizes[dim])
    out = p.empty([*x.sizes[:dim], tiles, *x.sizes[dim + 1 :], Size(tile)], x.element)
    how = f"inner_dims_pos = [{dim}] inner_tiles = [{tile}] into"
    padding = f"padding_value({p.constant(1, x.element)} : {x.element})"
    like = replace(x, sizes=out.sizes, bound=max(x.bound, 1))
    y = p.op(f"linalg.pack {x.name} {padding} {how} {out.name} : {x.type} ->", like, x)
    if p.chance(0.5):
        return y
    whole = p.empty(x.sizes, x.element)
    return p.op(f"linalg.unpack {y.name} {how} {whole.name} : {y.type} ->", x, y)
