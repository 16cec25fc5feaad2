"""Steps that make vectors from vectors."""

import math

from generated.kernels.program import MOST_LANES, outside_kernels, step
from generated.models.numbers import width
from generated.text import listed

_INTEGER_KINDS = ["add", "add", "mul", "minsi", "maxsi", "minui", "maxui", "and", "or", "xor"]
_FLOAT_KINDS = ["add", "add", "minimumf", "maximumf"]


def _kind(p):
    return p.rng.choice(_FLOAT_KINDS if p.is_float else _INTEGER_KINDS)


@step(2)
def elementwise(p):
    a = p.vector(1, 2, 3)
    b = p.of_shape(a.shape)
    if p.chance(0.6):
        p.keep(p.arithmetic(p.rng.choice(["add", "sub", "mul"]), a, b))
    elif p.chance(0.3):
        p.keep(p.value(f"arith.select {p.condition()}, {a.name}, {b.name} :", a.shape))
    else:
        mask = p.mask(a.shape)
        p.keep(p.value(f"arith.select {mask.name}, {a.name}, {b.name} : {mask.type},", a.shape))


@step(1)
def broadcast(p):
    x = p.vector(1, 2)
    shape = [2 if size == 1 else size for size in x.shape]
    shape = [p.rng.randint(1, 3), *shape] if p.chance(0.7) else shape
    if math.prod(shape) <= MOST_LANES:
        p.keep(p.spread(x, shape))


@step(1.5)
def transpose(p):
    x = p.vector(2, 2, 3)
    order = p.shuffled(range(len(x.shape)))
    p.keep(
        p.value(f"vector.transpose {x.name}, {order} : {x.type} to", [x.shape[d] for d in order])
    )


@step(1)
def shape_cast(p):
    x = p.vector(1, 2, 3)
    count = math.prod(x.shape)
    factor = p.rng.choice([n for n in range(1, count + 1) if count % n == 0])
    shape = p.rng.choice([[count], [factor, count // factor], [factor, 1, count // factor]])
    p.keep(p.value(f"vector.shape_cast {x.name} : {x.type} to", shape))


@step(2)
def extract_or_insert(p):
    x = p.vector(1, 2, 3)
    count = p.rng.randint(1, len(x.shape))
    position = [p.rng.randrange(size) for size in x.shape[:count]]
    for dim in range(count):
        if p.chance(0.3) and (dim == len(x.shape) - 1 or not p.for_upstream):
            position[dim] = p.index(x.shape[dim])
    part = p.of_shape(x.shape[count:] or None)
    if p.chance(0.5):
        text = f"vector.extract {x.name}[{listed(position)}] : {part.type} from {x.type}"
        p.keep(part._replace(name=p.emit(text)))
    else:
        text = f"vector.insert {part.name}, {x.name}[{listed(position)}] : {part.type} into"
        p.keep(p.value(text, x.shape))


@step(1.5)
def strided_slice(p):
    x = p.vector(1, 2, 3)
    count, sizes = p.rng.randint(1, len(x.shape)), [p.rng.randint(1, size) for size in x.shape]
    offsets = [p.rng.randint(0, whole - size) for whole, size in zip(x.shape, sizes, strict=True)]
    if p.chance(0.5):
        how = f"{{offsets = {offsets[:count]}, sizes = {sizes[:count]}, strides = {[1] * count}}}"
        text = f"vector.extract_strided_slice {x.name} {how} : {x.type} to"
        p.keep(p.value(text, [*sizes[:count], *x.shape[count:]]))
    else:
        part, how = p.of_shape(sizes[-count:]), f"{{offsets = {offsets}, strides = {[1] * count}}}"
        text = f"vector.insert_strided_slice {part.name}, {x.name} {how} : {part.type} into"
        p.keep(p.value(text, x.shape))


@step(1)
def shuffle(p):
    a = p.vector(1, 1, 2)
    b = p.of_shape([p.rng.randint(1, a.shape[0]), *a.shape[1:]])
    picked = p.rng.choices(range(a.shape[0] + b.shape[0]), k=p.rng.randint(1, a.shape[0]))
    name = p.emit(f"vector.shuffle {a.name}, {b.name} {picked} : {a.type}, {b.type}")
    p.keep(a._replace(name=name, shape=(len(picked), *a.shape[1:])))


@step(0.7)
def interleave(p):
    a = p.vector(1, 2)
    b, (*rows, count) = p.of_shape(a.shape), a.shape
    if count % 2 == 0 and not (rows and p.for_upstream):
        halves = [a._replace(name=p.name(), shape=(*rows, count // 2)) for _ in range(2)]
        text = f"vector.deinterleave {a.name} : {a.type} -> {halves[0].type}"
        p.lines.append(f"{listed(p.keep(half).name for half in halves)} = {text}")
    elif 2 * math.prod(a.shape) <= MOST_LANES:
        p.keep(p.value(f"vector.interleave {a.name}, {b.name} : {a.type} ->", [*rows, 2 * count]))


@step(0.5, lambda p: not p.is_float and p.element != "i8")
def on_bytes(p):
    x = p.vector(1, 2)
    shape = [*x.shape[:-1], x.shape[-1] * width(p.element) // 8]
    parts = p.value(f"vector.bitcast {x.name} : {x.type} to", shape, "i8")
    parts = p.arithmetic("mul", parts, parts)
    p.keep(p.value(f"vector.bitcast {parts.name} : {parts.type} to", x.shape))


@step(0.5)
def from_elements(p):
    shape = p.shape(p.rng.randint(1, 2), 8)
    elements = listed(p.of_shape(None).name for _ in range(math.prod(shape)))
    p.keep(p.value(f"vector.from_elements {elements} :", shape))


def _maybe_masked(p, text, like, lanes):
    """The op, at times under a mask with these sizes."""
    if outside_kernels(p) and p.chance(0.3):
        mask = p.mask(lanes)
        text = f"vector.mask {mask.name} {{ {text} }} : {mask.type} -> {like.type}"
    p.keep(like._replace(name=p.emit(text)))


@step(1)
def reduction(p):
    x, start = p.vector(1), p.of_shape(None)
    operands = listed(value.name for value in [x, start][: p.rng.randint(1, 2)])
    text = f"vector.reduction <{_kind(p)}>, {operands} : {x.type} into {p.element}"
    p.keep(start._replace(name=p.emit(text)))


@step(1.5)
def multi_reduction(p):
    x = p.vector(1, 2, 2, 3)
    dims = sorted(p.rng.sample(range(len(x.shape)), p.rng.randint(1, len(x.shape))))
    start = p.of_shape([size for dim, size in enumerate(x.shape) if dim not in dims] or None)
    text = f"vector.multi_reduction <{_kind(p)}>, {x.name}, {start.name} {dims}"
    _maybe_masked(p, f"{text} : {x.type} to {start.type}", start, x.shape)


@step(0.7, lambda p: outside_kernels(p) and not p.for_upstream)
def scan(p):
    x = p.vector(2, 3)
    dim = p.rng.randrange(len(x.shape))
    start = p.of_shape(x.shape[:dim] + x.shape[dim + 1 :])
    results = [p.keep(like._replace(name=p.name())).name for like in (x, start)]
    how = f"{{inclusive = {p.rng.choice(['true', 'false'])}, reduction_dim = {dim}}}"
    text = f"vector.scan <{_kind(p)}>, {x.name}, {start.name} {how} : {x.type}, {start.type}"
    p.lines.append(f"{listed(results)} = {text}")


@step(0.7)
def outer_product(p):
    start = p.vector(2)
    a, b = (p.of_shape([size]) for size in start.shape)
    text = (
        f"vector.outerproduct {a.name}, {b.name}, {start.name} {{kind = #vector.kind<{_kind(p)}>}}"
    )
    p.keep(start._replace(name=p.emit(f"{text} : {a.type}, {b.type}")))


@step(1.5)
def contract(p):
    spec = p.rng.choice(
        ["k,k,", "mk,k,m", "k,kn,n", "mk,kn,mn", "mk,kn,mn", "bmk,bk,bm", "mkl,kl,m"]
    )
    parts = [p.shuffled(part) for part in spec.split(",")]
    loops = p.shuffled(sorted(set(spec) - {","}))
    sizes = dict(zip(loops, p.shape(len(loops)), strict=True))
    a, b, start = (p.of_shape([sizes[loop] for loop in part] or None) for part in parts)
    maps = listed(f"affine_map<({listed(loops)}) -> ({listed(part)})>" for part in parts)
    kinds = listed('"parallel"' if loop in parts[2] else '"reduction"' for loop in loops)
    text = f"vector.contract {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
    text += f" {a.name}, {b.name}, {start.name} : {a.type}, {b.type} into {start.type}"
    _maybe_masked(p, text, start, tuple(sizes.values()))
