"""Convolutions and pooling, alone and in the blocks of an image model."""

import math

import numpy as np

from generated.models import elementwise, shapes
from generated.models.contractions import MOST_PRODUCTS, start, summand
from generated.models.numbers import DTYPES, EXACT_UP_TO, rounding
from generated.models.program import Size, dims
from generated.models.steps import FOR_NAMED_OPS, step
from generated.text import listed

LAYOUTS = {  # The dimensions of the image, the filter and the result.
    "conv_1d_ncw_fcw": ("ncw", "fcs", "nfw"),
    "conv_1d_nwc_wcf": ("nwc", "scf", "nwf"),
    "conv_2d_nchw_fchw": ("nchw", "fcrs", "nfhw"),
    "conv_2d_nhwc_hwcf": ("nhwc", "rscf", "nhwf"),
    "conv_2d_nhwc_fhwc": ("nhwc", "frsc", "nhwf"),
    "conv_2d_ngchw_gfchw": ("ngchw", "gfcrs", "ngfhw"),
    "conv_2d_ngchw_fgchw": ("ngchw", "fgcrs", "ngfhw"),
    "conv_2d_nhwgc_gfhwc": ("nhwgc", "gfrsc", "nhwgf"),
    "conv_3d_ncdhw_fcdhw": ("ncdhw", "fctrs", "nfdhw"),
    "depthwise_conv_1d_ncw_cw": ("ncw", "cs", "ncw"),
    "depthwise_conv_2d_nchw_chw": ("nchw", "crs", "nchw"),
    "depthwise_conv_2d_nhwc_hwc": ("nhwc", "rsc", "nhwc"),
    "depthwise_conv_2d_nhwc_hwcm": ("nhwc", "rscf", "nhwcf"),
    "pooling_nwc_max": ("nwc", "s", "nwc"),
    "pooling_nchw_max": ("nchw", "rs", "nchw"),
    "pooling_nchw_sum": ("nchw", "rs", "nchw"),
    "pooling_nhwc_max": ("nhwc", "rs", "nhwc"),
    "pooling_nhwc_min": ("nhwc", "rs", "nhwc"),
    "pooling_nhwc_sum": ("nhwc", "rs", "nhwc"),
}
WINDOWS = {"d": "t", "h": "r", "w": "s"}
_FOR_BLOCKS = {  # A dense convolution, a depthwise one, and poolings.
    "nchw": ["conv_2d_nchw_fchw", "depthwise_conv_2d_nchw_chw", "pooling_nchw_"],
    "nhwc": ["conv_2d_nhwc_hwcf", "depthwise_conv_2d_nhwc_hwc", "pooling_nhwc_"],
}


def slid(p, x, name, windows, filters=None):
    """`windows` has a size, a stride and a dilation for each spatial dimension."""
    image, filter, result = LAYOUTS[name]
    sizes = dict(zip(image, x.sizes, strict=True))
    for letter, (window, stride, dilation) in windows.items():
        length, reach = sizes[letter], (window - 1) * dilation + 1
        count = (length.count - reach) // stride + 1
        sizes[letter] = p.computed(count, f"(d0 - {reach}) floordiv {stride} + 1", length)
        sizes[WINDOWS[letter]] = Size(window)
    pixels = max(math.prod(sizes[c].count for c in result if c != "f"), 1)
    terms = max(math.prod(sizes[c].count for c in filter if c not in result), 1)
    room = min(2 * p.most_elements // max(pixels, terms), MOST_PRODUCTS // (pixels * terms))
    sizes["f"] = filters or p.size(p.count(room, least=1))
    is_pooling, is_extreme = name.startswith("pool"), name.endswith(("max", "min"))
    x, e = (x, x.element) if is_extreme else summand(p, x, terms)
    shape, whole = [sizes[c] for c in filter], [sizes[c] for c in result]
    y = p.empty(shape, x.element) if is_pooling else p.fresh(shape, x.element, constant=0.7)
    if is_extreme and x.is_float and p.chance(0.7):
        out = p.filled(whole, e, -np.inf if name.endswith("max") else np.inf)
    else:
        out = start(p, whole, e)
    steps = listed(
        f"{key} = dense<{[each[k] for each in windows.values()]}> : vector<{len(windows)}xi64>"
        for k, key in ((1, "strides"), (2, "dilations"))
    )
    bound = max(x.bound, 2) if is_extreme else x.bound * 2 * terms + 2
    return p.named(f"{name} {{{steps}}}", [x, y], out, bound, x.error and rounding(e, terms))


@step(3, ranks=(3, 4, 4, 4, 5), elements=FOR_NAMED_OPS, needs_data=True)
def convolution(p, x):
    name = p.rng.choice([name for name, (image, _, _) in LAYOUTS.items() if len(image) == x.rank])
    image, windows = LAYOUTS[name][0], {}
    if p.chance(0.6):
        low, high = ([p.rng.randint(0, 2) * (c in WINDOWS) for c in image] for _ in range(2))
        x = shapes.padded(p, x, low, high, p.rng.choice([0, 0, 0, -1]))
    for letter, length in zip(image, x.shape, strict=True):
        if letter in WINDOWS:
            stride, dilation = p.rng.choice([1, 1, 1, 2, 3]), p.rng.choice([1, 1, 1, 2])
            window = min(p.rng.choice([1, 2, 3, 3, 3, 5]), (length - 1) // dilation + 1)
            windows[letter] = window, stride, dilation
    return slid(p, x, name, windows)


def _centred(p, x, name, window, stride=1, filters=None):
    """With the padding that keeps the image's size, if the stride is 1."""
    dilation = 2 if "conv" in name and p.chance(0.15) else 1
    if margin := window // 2 * dilation:
        amounts = [margin * (letter in WINDOWS) for letter in LAYOUTS[name][0]]
        is_lowest = name.endswith("max") and x.is_float
        x = shapes.padded(p, x, amounts, amounts, -np.inf if is_lowest else 0)
    return slid(p, x, name, dict.fromkeys("hw", (window, stride, dilation)), filters)


def _per_channel(p, x, tensor, dim):
    """A vector with its map, at times with the unit dimensions that PyTorch gives it."""
    if dim == x.rank - 1 or not tensor.is_static or p.chance(0.5):
        return tensor, [f"d{dim}"]
    units = x.rank - 1 - dim
    wide = shapes.expanded(p, tensor, 0, [x.sizes[dim], *[Size(1)] * units])
    return wide, [f"d{dim}", *"0" * units]


def batch_norm(p, x, dim):
    """(x - mean) / sqrt(variance) * gain + bias. It is exact where each variance is 1 or 1/4."""
    e, channels = x.element, [x.sizes[dim]]
    x, rounds = p.shrunk(x, EXACT_UP_TO[e] / 8), p.numbers.may_round and p.chance(0.3)
    variances = p.rng.choices([0.3, 0.7, 1.9] if rounds else [0.25, 1], k=x.shape[dim])
    variance = p.fresh(channels, e, 0.9, np.array(variances).astype(DTYPES[e]))
    mean, gain, bias = (p.fresh(channels, e, 0.9) for _ in range(3))
    bound, error = 4 * x.bound + 10, rounding(e) if rounds else 0

    def inverse(a):
        root = p.scalar("math.sqrt", e, a)
        if p.chance(0.3):
            p.lines.append(f'cf.assert {p.scalar("cmpf one,", e, root, 0)}, "a zero variance"')
        return p.scalar("divf", e, 1, root)

    vectors = mean, p.mapped(variance, inverse, 2, error=error), gain, bias
    others, ops = [_per_channel(p, x, v, dim) for v in vectors], ["subf", "mulf", "mulf", "addf"]
    if p.chance(0.6):
        for op, other in zip(ops, others, strict=True):
            x = p.combined(op, x, other, bound, error)
        return x

    def body(a, *scalars):
        for op, scalar in zip(ops, scalars, strict=True):
            a = p.scalar(op, e, a, scalar)
        return a

    return p.mapped(x, body, bound, others=others, error=error)


@step(1, ranks=(2, 3, 4), elements=("f32", "f64"))
def scaled_channels(p, x):
    return batch_norm(p, x, p.rng.choice([1, x.rank - 1]))


def _layer(p, x, layout, keeps_shape):
    dense, depthwise, _ = _FOR_BLOCKS[layout]
    channel, stride = layout.index("c"), 1 if keeps_shape else p.rng.choice([1, 1, 2])
    name = dense if p.chance(0.75) else depthwise
    filters = x.sizes[channel] if keeps_shape else None
    x = _centred(p, x, name, p.rng.choice([1, 3, 3]), stride, filters)
    x = batch_norm(p, x, channel) if p.chance(0.6) else x
    return elementwise.relu(p, x) if p.chance(0.6) else x


@step(1, ranks=(4,), elements=("f32",), needs_data=True, is_pattern=True)
def image_block(p, x):
    """Layers that feed each other, with a residual connection or a pooling among them."""
    layout = p.rng.choice(["nchw", "nchw", "nhwc"])
    if x.shape[layout.index("c")] > 65 or (len(p.made) == 1 and p.chance(0.7)):
        p.used.add(x.name)
        counts = {"n": p.rng.choice([1, 1, 2]), "c": p.count(40, least=1)}
        side = math.isqrt(p.most_elements // counts["c"]) + 3
        x = p.argument([p.size(counts.get(c) or p.rng.randint(1, side)) for c in layout], "f32")
    y = x = _layer(p, x, layout, keeps_shape=False)
    if p.chance(0.3):
        pooling = _FOR_BLOCKS[layout][2] + p.rng.choice(["max", "sum"])
        y = x = _centred(p, x, pooling, 3, p.rng.choice([1, 2]))
    if x.shape[layout.index("c")] > 65:
        return x
    for _ in range(p.rng.choice([1, 1, 2])):
        y = _layer(p, y, layout, keeps_shape=True)
    if p.chance(0.6):
        x, y = (p.shrunk(each, EXACT_UP_TO["f32"] / 2) for each in (x, y))
        return p.combined("addf", y, (x, dims(range(4))), x.bound + y.bound)
    return y
