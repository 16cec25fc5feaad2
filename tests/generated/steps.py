"""The kinds of computation that a random program is made of. Each adds ops to a `Program`."""

import math
from dataclasses import replace

from generated.program import DTYPES, EXACT_UP_TO, Size, dims, listed, typed

WIDER = {"f16": "f32", "bf16": "f32", "i8": "i32", "i16": "i32"}
FLOAT_OPS = ["addf", "addf", "subf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf"]
INTEGER_OPS = ["addi", "subi", "muli", "maxsi", "minsi", "maxui", "andi", "ori", "xori"]
CONVOLUTIONS = {  # The dimensions of the image, the filter and the result.
    "conv_2d_nchw_fchw": ("nchw", "fcrs", "nfhw"),
    "conv_2d_nhwc_hwcf": ("nhwc", "rscf", "nhwf"),
    "conv_2d_nhwc_fhwc": ("nhwc", "frsc", "nhwf"),
    "conv_2d_ngchw_gfchw": ("ngchw", "gfcrs", "ngfhw"),
    "conv_1d_ncw_fcw": ("ncw", "fcs", "nfw"),
    "conv_1d_nwc_wcf": ("nwc", "scf", "nwf"),
    "depthwise_conv_2d_nchw_chw": ("nchw", "crs", "nchw"),
    "depthwise_conv_2d_nhwc_hwc": ("nhwc", "rsc", "nhwc"),
    "pooling_nchw_max": ("nchw", "rs", "nchw"),
    "pooling_nchw_sum": ("nchw", "rs", "nchw"),
    "pooling_nhwc_max": ("nhwc", "rs", "nhwc"),
}


def _shuffled(p, items, chance=1.0):
    items = list(items)
    return p.rng.sample(items, len(items)) if p.rng.random() < chance else items


def _converted(p, scalar, source, target):
    if source == target:
        return scalar
    if {source, target} == {"f16", "bf16"}:
        return _converted(p, _converted(p, scalar, source, "f32"), "f32", target)
    widens = int(source.lstrip("bfi")) < int(target.lstrip("bfi"))
    sign = "ui" if source == "i1" else "si"
    op = {
        (True, True): "extf" if widens else "truncf",
        (True, False): "fptosi",
        (False, True): f"{sign}tofp",
        (False, False): f"ext{sign}" if widens else "trunci",
    }[source in EXACT_UP_TO, target in EXACT_UP_TO]
    return p.emit(f"arith.{op} {scalar} : {source} to {target}")


def _summand(p, x, terms):
    """`x` made fit to be summed, and the element type in which that sum is exact."""
    element = WIDER.get(x.element, x.element) if p.rng.random() < 0.5 else x.element
    if x.is_float and (x.rounded or 8 * terms + 2 > EXACT_UP_TO[element]):
        element = WIDER.get(x.element, x.element)
    return p.shrunk(x, (EXACT_UP_TO.get(element, 0) - 2) / max(2 * terms, 1)), element


def _start(p, sizes, element):
    """What a sum starts from: zeros, an argument, or a bias spread over the other dimensions."""
    match p.rng.randrange(4):
        case 0:
            return p.fresh(sizes, element)
        case 1 if sizes:
            dim, each = p.rng.randrange(len(sizes)), dims(range(len(sizes)))
            bias, out = (p.fresh([sizes[dim]], element), [each[dim]]), p.empty(sizes, element)
            return p.generic(len(sizes), [bias], [(out, each)], lambda x, _: [x], 2)
        case _:
            return p.filled(sizes, element, 0)


def contraction(p):
    x = p.pick(ranks=(1, 2, 2, 2, 3, 3, 4))
    roles = p.rng.choices("mmmkb", k=x.rank)
    roles[-1 if p.rng.random() < 0.7 else p.rng.randrange(x.rank)] = "k"
    summed, batch, rows = ([d for d in range(x.rank) if roles[d] == role] for role in "kbm")
    terms = math.prod(x.shape[d] for d in summed)
    widest = max(math.prod(x.shape[d] for d in batch + side) for side in (rows, summed))
    room = max(min(p.most_elements // max(widest, 1), 2**25 // max(math.prod(x.shape), 1)), 1)
    sizes = [*x.sizes, *p.sizes(p.rng.choice([0, 1, 1, 1, 1, 2]), room)]
    columns = list(range(x.rank, len(sizes)))
    x, e = _summand(p, x, terms)
    right = _shuffled(p, batch + summed + columns, 0.5)
    result = _shuffled(p, batch + rows + columns, 0.3)
    wanted = tuple(sizes[d] for d in right)
    earlier = [t for t in p.made if (t.sizes, t.element) == (wanted, x.element)]
    y = p.rng.choice(earlier) if earlier else p.fresh(wanted, x.element)
    y = y if y.bound <= 2 else p.fresh(wanted, x.element)
    out, bound = _start(p, [sizes[d] for d in result], e), x.bound * 2 * terms + 2
    if (roles, right, result) == (["m", "k"], [1, 2], [0, 2]) and e != "i1":
        like = replace(out, bound=bound, rounded=x.rounded or y.rounded)
        p.op(f"linalg.matmul ins({typed([x, y])}) outs({typed([out])}) ->", like, x, y, out)
        return
    kind, loop = "f" if x.is_float else "i", _shuffled(p, range(len(sizes)), 0.5)

    def body(a, b, total):
        a, b = (_converted(p, scalar, x.element, e) for scalar in (a, b))
        product = p.emit(f"arith.mul{kind} {a}, {b} : {e}")
        return [p.emit(f"arith.add{kind} {total}, {product} : {e}")]

    operands = [(x, dims(loop[: x.rank])), (y, dims(loop[d] for d in right))]
    outputs = [(out, dims(loop[d] for d in result))]
    p.generic(len(sizes), _shuffled(p, operands), outputs, body, bound)


def convolution(p):
    name = p.rng.choice(list(CONVOLUTIONS))
    image, filter, result = CONVOLUTIONS[name]
    x = p.pick(lambda t: t.element != "i1" and 0 not in t.shape, ranks=[len(image)])
    if x.element == "i1" or 0 in x.shape:
        return
    spatial = [letter for letter in "hw" if letter in image]
    if p.rng.random() < 0.6:
        x = _padded(p, x, [[p.rng.randint(0, 2) * (c in spatial) for c in image] for _ in "lh"])
    sizes, strides, dilations = dict(zip(image, x.sizes, strict=True)), [], []
    for letter in spatial:
        length, stride = sizes[letter], p.rng.choice([1, 1, 1, 2, 3])
        dilation = p.rng.choice([1, 1, 1, 2])
        window = min(p.rng.choice([1, 2, 3, 3, 3, 5]), (length.count - 1) // dilation + 1)
        reach = (window - 1) * dilation + 1
        count = (length.count - reach) // stride + 1
        sizes[letter] = p.computed(count, f"(d0 - {reach}) floordiv {stride} + 1", length)
        sizes["r" if letter == "h" else "s"] = Size(window)
        strides.append(stride)
        dilations.append(dilation)
    pixels = math.prod(sizes[c].count for c in result if c != "f")
    terms = math.prod(sizes[c].count for c in filter if c not in result)
    sizes["f"] = p.size(
        p.count(min(p.most_elements // max(pixels, terms), 2**25 // (pixels * terms)))
    )
    x, e = _summand(p, x, terms)
    y = p.fresh([sizes[c] for c in filter], x.element)
    out = _start(p, [sizes[c] for c in result], e)
    steps = listed(
        f"{key} = dense<{values}> : vector<{len(spatial)}xi64>"
        for key, values in (("strides", strides), ("dilations", dilations))
    )
    like = replace(out, bound=x.bound * 2 * terms + 2, rounded=x.rounded)
    p.op(f"linalg.{name} {{{steps}}} ins({typed([x, y])}) outs({typed([out])}) ->", like, x, out)


def _reduced(p, x, summed, op, start, element=None):
    e, kept = element or x.element, [d for d in range(x.rank) if d not in summed]
    out = p.filled([x.sizes[d] for d in kept], e, start)
    terms = math.prod(x.shape[d] for d in summed) if op == "addf" else 1

    def body(a, total):
        operands = listed(_shuffled(p, [_converted(p, a, x.element, e), total]))
        return [p.emit(f"arith.{op} {operands} : {e}")]

    inputs, bound = [(x, dims(range(x.rank)))], x.bound * terms + abs(start)
    return p.generic(x.rank, inputs, [(out, dims(kept))], body, bound), dims(kept)


def _some_dims(p, x):
    if p.rng.random() < 0.4:
        return [x.rank - 1]
    return p.rng.sample(range(x.rank), p.rng.randint(1, x.rank))


def reduction(p):
    x = p.pick(ranks=(1, 2, 2, 3, 4))
    summed = _some_dims(p, x)
    x, e = _summand(p, x, math.prod(x.shape[d] for d in summed))
    ops = FLOAT_OPS if x.is_float else INTEGER_OPS
    op = p.rng.choice([op for op in ops if op not in ("subf", "subi", "mulf")])
    _reduced(p, x, summed, op, p.rng.choice([0, 0, 1, -2]), e)


def argmax(p):
    x = p.pick(lambda t: not t.rounded, ranks=(1, 2, 3))
    dim, e = p.rng.randrange(x.rank), x.element
    kept = _shuffled(p, [d for d in range(x.rank) if d != dim], 0.3)
    outs = [(p.filled([x.sizes[d] for d in kept], t, -2), dims(kept)) for t in (e, "i64")]

    def body(a, best, where):
        here = p.emit(f"arith.index_cast {p.emit(f'linalg.index {dim} : index')} : index to i64")
        wins = p.emit(f"arith.{'cmpf ogt' if x.is_float else 'cmpi sgt'}, {a}, {best} : {e}")
        best = p.emit(f"arith.{'maximumf' if x.is_float else 'maxsi'} {a}, {best} : {e}")
        return [best, p.emit(f"arith.select {wins}, {here}, {where} : i64")]

    p.generic(x.rank, [(x, dims(range(x.rank)))], outs, body, max(x.bound, 2))


def _partner(p, x):
    """A tensor that broadcasts to `x`, with its map: an earlier one where there is one."""
    fitting = []
    for t in p.made:
        free = list(range(x.rank))
        for size in t.sizes if t.element == x.element else [None]:
            if (dim := next((d for d in free[::-1] if x.sizes[d] == size), None)) is None:
                break
            free.remove(dim)
        else:
            order = [d for d in range(x.rank) if d not in free]
            fitting.append((t, [order.pop([x.sizes[d] for d in order].index(s)) for s in t.sizes]))
    if fitting and p.rng.random() < 0.6:
        t, positions = p.rng.choice(fitting)
        return p.shrunk(t, 15), dims(positions)
    positions = _shuffled(p, [d for d in range(x.rank) if p.rng.random() < 0.7], 0.3)
    units = [p.rng.random() < 0.15 for _ in positions]
    pairs = list(zip(positions, units, strict=True))
    sizes = [Size(1) if unit else x.sizes[d] for d, unit in pairs]
    return p.fresh(sizes, x.element), ["0" if unit else f"d{d}" for d, unit in pairs]


def elementwise(p):
    x = p.shrunk(p.pick(), 15)
    (y, map), e = _partner(p, x), x.element
    op = p.rng.choice(FLOAT_OPS if x.is_float else INTEGER_OPS)
    chooses = not (x.rounded or y.rounded) and p.rng.random() < 0.2

    def body(a, b):
        value = p.emit(f"arith.{op} {listed(_shuffled(p, [a, b]))} : {e}")
        if not chooses:
            return value
        test = p.rng.choice(["cmpf olt", "cmpf uge", "cmpf oeq"] if x.is_float else ["cmpi ult"])
        return p.emit(f"arith.select {p.emit(f'arith.{test}, {a}, {b} : {e}')}, {value}, {a} : {e}")

    bound = max(x.bound, 1) * max(y.bound, 1) if op == "mulf" else x.bound + y.bound
    p.mapped(x, body, bound, others=[(y, map)])


def causal_mask(p):
    x = p.pick(ranks=(1, 2, 3))

    def body(a):
        i, j = (p.emit(f"linalg.index {p.rng.randrange(x.rank)} : index") for _ in "ij")
        keeps = p.emit(f"arith.cmpi sle, {i}, {j} : index")
        return p.emit(f"arith.select {keeps}, {a}, {p.constant(1, x.element)} : {x.element}")

    p.mapped(x, body, max(x.bound, 1))


def conversion(p):
    x = p.shrunk(p.pick(lambda t: not t.rounded), 100)
    target = p.rng.choice([e for e in DTYPES if not (x.is_float and e == "i1")])
    if not x.is_float and target in EXACT_UP_TO and x.element != "i1":
        mask = p.constant(7, x.element)
        x = p.mapped(x, lambda a: p.emit(f"arith.andi {a}, {mask} : {x.element}"), 7)
    p.needs_finite |= x.is_float and target not in EXACT_UP_TO
    p.mapped(x, lambda a: _converted(p, a, x.element, target), max(x.bound, 7), target)


def _smooth(p, ranks=(1, 2, 2, 3, 4)):
    x = p.pick(lambda t: t.element in ("f32", "f64"), ranks)
    if x.element not in ("f32", "f64"):
        x = p.argument(x.sizes, "f32")
    return p.shrunk(x, 4), x.element


def activation(p):
    x, e = _smooth(p)
    name = p.rng.choice(["tanh", "erf", "exp", "sin"])
    bound = math.exp(x.bound) if name == "exp" else max(x.bound, 1)
    p.mapped(x, lambda a: p.emit(f"math.{name} {a} : {e}"), bound, rounded=True)


def _combined(p, op, x, other, bound):
    def body(a, b):
        return p.emit(f"arith.{op} {a}, {b} : {x.element}")

    return p.mapped(x, body, bound, others=[other], rounded=op == "divf")


def softmax(p):
    x, e = _smooth(p)
    summed = _some_dims(p, x)[:1]
    x = _combined(p, "subf", x, _reduced(p, x, summed, "maximumf", -8), 8)
    x = p.mapped(x, lambda a: p.emit(f"math.exp {a} : {e}"), 1, rounded=True)
    _combined(p, "divf", x, _reduced(p, x, summed, "addf", 0), 1)


def norm(p):
    x, e = _smooth(p)
    summed = _some_dims(p, x)
    count = p.constant(max(math.prod(x.shape[d] for d in summed), 1), e)

    def mean(x):
        total, map = _reduced(p, x, summed, "addf", 0)
        body = lambda a: p.emit(f"arith.divf {a}, {count} : {e}")  # noqa: E731
        return p.mapped(total, body, x.bound, rounded=True), map

    def scale(a):
        return p.emit(f"math.rsqrt {p.emit(f'arith.addf {a}, {p.constant(1, e)} : {e}')} : {e}")

    x = _combined(p, "subf", x, mean(x), 8)
    variance, map = mean(_combined(p, "mulf", x, (x, dims(range(x.rank))), 64))
    _combined(p, "mulf", x, (p.mapped(variance, scale, 1), map), 8)


def transpose(p):
    x = p.pick(ranks=(2, 3, 4))
    order = _shuffled(p, range(x.rank))
    out = p.empty([x.sizes[d] for d in order], x.element)
    name = p.emit(f"linalg.transpose ins({typed([x])}) outs({typed([out])}) permutation = {order}")
    p.used.add(x.name)
    p.made.append(replace(x, name=name, sizes=out.sizes))


def broadcast(p):
    x = p.pick(ranks=(0, 1, 2, 3))
    at, each = p.rng.randint(0, x.rank), dims(range(x.rank + 1))
    added = p.sizes(1, max(p.most_elements // max(math.prod(x.shape), 1), 1))
    out = p.empty([*x.sizes[:at], *added, *x.sizes[at:]], x.element)
    inputs = [(x, each[:at] + each[at + 1 :])]
    p.generic(x.rank + 1, inputs, [(out, each)], lambda a, _: [a], x.bound)


def collapse(p):
    x = p.pick(ranks=(2, 3, 4, 5))
    at = p.rng.randrange(x.rank - 1)
    groups = [[d, d + 1] if d == at else [d] for d in range(x.rank) if d != at + 1]
    first, second = x.sizes[at : at + 2]
    size = Size(first.count * second.count)
    if first.value or second.value:
        values = listed(s.value or p.constant(s.count, "index") for s in (first, second))
        size = Size(size.count, p.emit(f"arith.muli {values} : index"))
    like = replace(x, sizes=(*x.sizes[:at], size, *x.sizes[at + 2 :]))
    p.op(f"tensor.collapse_shape {x.name} {groups} : {x.type} into", like, x)


def expand(p):
    x = p.pick(ranks=(1, 2, 3, 4))
    at = p.rng.randrange(x.rank)
    whole = x.sizes[at]
    factor = p.rng.choice([n for n in range(1, 65) if whole.count % n == 0])
    rest = p.computed(whole.count // factor, f"d0 floordiv {factor}", whole)
    sizes = (*x.sizes[:at], *_shuffled(p, [Size(factor), rest]), *x.sizes[at + 1 :])
    groups = [[d, d + 1] if d == at else [d] for d in range(x.rank + 1) if d != at + 1]
    text = f"tensor.expand_shape {x.name} {groups} output_shape [{listed(sizes)}] : {x.type} into"
    p.op(text, replace(x, sizes=sizes), x)


def _some_slice(p, x):
    """The text of a slice, and its sizes."""
    parts = []
    for whole in x.sizes:
        if p.rng.random() < 0.5:
            parts.append((0, whole, 1))
            continue
        offset, stride = p.rng.randrange(whole.count), p.rng.choice([1, 1, 1, 2, 3])
        count = p.rng.randint(1, (whole.count - offset - 1) // stride + 1)
        parts.append((p.size(offset), p.size(count), stride))
    offsets, sizes, strides = zip(*parts, strict=True)
    return f"[{listed(offsets)}] [{listed(sizes)}] [{listed(strides)}]", sizes


def extract_slice(p):
    x = p.pick(ranks=(1, 2, 3, 4))
    if 0 not in x.shape:
        part, sizes = _some_slice(p, x)
        sizes = tuple(s for s in sizes if s != Size(1)) if p.rng.random() < 0.5 else sizes
        p.op(f"tensor.extract_slice {x.name}{part} : {x.type} to", replace(x, sizes=sizes), x)


def insert_slice(p):
    """Write new data, or a function of what is there, into part of a tensor."""
    x = p.pick(ranks=(1, 2, 3, 4))
    if 0 in x.shape:
        return
    part, sizes = _some_slice(p, x)
    if p.rng.random() < 0.5:
        y = p.fresh(sizes, x.element)
    else:
        y = p.op(f"tensor.extract_slice {x.name}{part} : {x.type} to", replace(x, sizes=sizes), x)
        op = "negf {0}" if x.is_float else "addi {0}, {0}"
        y = p.mapped(y, lambda a: p.emit(f"arith.{op.format(a)} : {x.element}"), x.bound)
    text = f"tensor.insert_slice {y.name} into {x.name}{part} : {y.type} into"
    p.op(text, replace(x, bound=max(x.bound, 2)), x, y)


def _padded(p, x, amounts):
    low, high = amounts
    sizes = tuple(
        p.computed(size.count + a + b, f"d0 + {a + b}", size)
        for size, a, b in zip(x.sizes, low, high, strict=True)
    )
    value, indices = p.constant(p.rng.choice([0, 0, -1]), x.element), [p.name() for _ in sizes]
    body = f"^bb0({listed(f'{i}: index' for i in indices)}): tensor.yield {value} : {x.element}"
    like = replace(x, sizes=sizes, bound=max(x.bound, 1))
    return p.op(f"tensor.pad {x.name} low{low} high{high} {{ {body} }} : {x.type} to", like, x)


def pad(p):
    x = p.pick(ranks=(1, 2, 3, 4))
    _padded(p, x, [p.rng.choices([0, 0, 1, 3], k=x.rank) for _ in "lh"])


def concat(p):
    x = p.pick(ranks=(1, 2, 3, 4))
    dim = p.rng.randrange(x.rank)

    def resized(size):
        return (*x.sizes[:dim], size, *x.sizes[dim + 1 :])

    other = p.fresh(resized(p.size(p.count(x.shape[dim]))), x.element)
    parts = _shuffled(p, [x, other, *[x][: p.rng.randint(0, 1)]])
    sizes = [part.sizes[dim] for part in parts]
    total = p.computed(sum(s.count for s in sizes), " + ".join(dims(range(len(sizes)))), *sizes)
    like = replace(x, sizes=resized(total), bound=max(x.bound, 2))
    p.op(f"tensor.concat dim({dim}) {typed(parts).replace(' : ', ' : (')}) ->", like, *parts)


def gather(p):
    """Rows, columns or single elements, picked by a tensor of indices."""
    x = p.pick(ranks=(1, 2, 3))
    dim = p.rng.randrange(x.rank)
    if not x.shape[dim]:
        return
    sizes = (*x.sizes[:dim], p.size(p.count(x.shape[dim] * 2)), *x.sizes[dim + 1 :])
    positions = [d for d in range(x.rank) if d == dim or p.rng.random() < 0.3]
    ids = p.argument([sizes[d] for d in positions], "i64", 0, x.shape[dim] - 1)

    def body(id, _):
        indices = [p.emit(f"linalg.index {d} : index") for d in range(x.rank)]
        indices[dim] = p.emit(f"arith.index_cast {id} : i64 to index")
        return [p.emit(f"tensor.extract {x.name}[{listed(indices)}] : {x.type}")]

    out = (p.empty(sizes, x.element), dims(range(x.rank)))
    p.used.add(x.name)
    p.generic(x.rank, [(ids, dims(positions))], [out], body, x.bound, x.rounded)


def resample(p):
    """Read through maps that shift, skip, reverse, repeat, slide or follow a diagonal."""
    x = p.pick(ranks=(1, 2, 3))
    if 0 in x.shape:
        return
    counts, map = [], []
    for n in x.shape:
        d, k = f"d{len(counts)}", p.rng.randint(1, min(n, 4))
        options = [
            (f"{d} + {k - 1}", [p.rng.randint(1, n - k + 1)]),
            (f"{d} * {k + 1}", [(n + k) // (k + 1)]),
            (f"{n - 1} - {d}", [p.rng.randint(1, n)]),
            (f"{d} floordiv 2", [p.rng.randint(1, 2 * n)]),
            (f"{d} mod {k}", [p.rng.randint(1, 2 * n)]),
            (f"{d} + d{len(counts) + 1}", [k, p.rng.randint(1, n - k + 1)]),
            (f"{k - 1}", []),
            *((f"d{i} * 2", []) for i, count in enumerate(counts) if 2 * count - 1 <= n),
        ]
        expression, new = p.rng.choice(options)
        map.append(expression)
        counts += new
    each, out = dims(range(len(counts))), p.empty([p.size(n) for n in counts], x.element)
    p.generic(len(counts), [(x, map)], [(out, each)], lambda a, _: [a], x.bound)


def update(p):
    """Use a tensor as an output, whose old elements the body reads, and perhaps others still do."""
    x = p.shrunk(p.pick(), 15)
    (y, map), op = _partner(p, x), "addf" if x.is_float else "addi"

    def body(new, old):
        return [p.emit(f"arith.{op} {new}, {old} : {x.element}")]

    p.generic(x.rank, [(y, map)], [(x, dims(range(x.rank)))], body, x.bound + y.bound)


STEPS = {
    contraction: 7,
    convolution: 3,
    elementwise: 8,
    reduction: 3,
    transpose: 2,
    collapse: 2,
    expand: 2,
    resample: 2,
    **dict.fromkeys([argmax, causal_mask, conversion, activation, softmax, norm, broadcast], 1),
    **dict.fromkeys([extract_slice, insert_slice, pad, concat, gather, update], 1),
}
"""Each with its share of all steps."""
