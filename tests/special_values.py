"""Small computations on NaN, infinities, signed zeros, denormals and the extremes of integers.

Each comes with its right results, which are NumPy's or are written out. None of them depends on the
order of a sum, so every target must give these very bits, strict or not.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from generated.models.numbers import DTYPES, literal
from generated.models.program import affine_map, dims
from generated.text import listed

NAN, INF = np.nan, np.inf
_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items() if name not in ("i4", "index")}


class Computation(NamedTuple):
    """`body` turns `%x0`, `%x1`, ... into `%y0`, `%y1`, ..."""

    body: str
    arguments: list
    results: dict

    @property
    def text(self):
        parameters = listed(f"%x{i}: {type_of(x)}" for i, x in enumerate(self.arguments))
        types = listed(map(type_of, self.results.values()))
        returned = listed(f"%y{i}" for i in range(len(self.results)))
        head = f"func.func @main({parameters}) -> ({types})"
        return f"{head} {{\n{self.body}\nreturn {returned} : {types}\n}}"


def type_of(array):
    return f"tensor<{''.join(f'{n}x' for n in array.shape)}{_NAMES[array.dtype]}>"


def constant(name, array):
    return f'{name} = arith.constant dense<"0x{array.tobytes().hex()}"> : {type_of(array)}'


def filled(name, like, number):
    return f"{name} = arith.constant dense<{literal(number, _NAMES[like.dtype])}> : {type_of(like)}"


def _elementwise(element, values, formulas):
    """On every pair of values. A formula's last line gives its result, from `%a` and `%b`."""
    a, b = (x.ravel() for x in np.meshgrid(*[np.array(values, DTYPES[element])] * 2))
    with np.errstate(all="ignore"):
        results = {text: np.asarray(f(a, b)).astype(a.dtype) for text, f in formulas.items()}
    lines, type, count = [], type_of(a), len(formulas)
    for i, text in enumerate(formulas):
        *steps, last = text.replace("%t", f"%t{i}").split("; ")
        lines += [f"{step} : {element}" for step in (*steps, f"%r{i} = {last}")]
    body = f"""
    %empty = tensor.empty() : {type}
    {listed(f"%y{i}" for i in range(count))} = linalg.generic {{iterator_types = ["parallel"],
        indexing_maps = [{listed([affine_map(1, ["d0"])] * (count + 2))}]}}
        ins(%x0, %x1 : {type}, {type})
        outs({listed(["%empty"] * count)} : {listed([type] * count)}) {{
    ^bb0(%a: {element}, %b: {element}, {listed(f"%o{i}: {element}" for i in range(count))}):
      {" ".join(lines)}
      linalg.yield {listed(f"%r{i}" for i in range(count))} : {listed([element] * count)}
    }} -> ({listed([type] * count)})"""
    return Computation(body, [a, b], results)


def _maximum(a, b):
    """NaN wins, and +0 is above -0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def floats(element):
    info = ml_dtypes.finfo(DTYPES[element])
    sizes = [0.0, info.smallest_subnormal, info.smallest_normal, 1, 3, info.max, INF]
    values = [NAN, *sizes, *(-float(size) for size in sizes)]

    def given(number, text):
        return f"%t = arith.constant {literal(number, element)}; {text}"

    formulas = {
        "arith.addf %a, %b": lambda a, b: a + b,
        "arith.subf %a, %b": lambda a, b: a - b,
        "arith.mulf %a, %b": lambda a, b: a * b,
        "arith.divf %a, %b": lambda a, b: a / b,
        "arith.negf %a": lambda a, _: -a,
        "arith.maximumf %a, %b": _maximum,
        "arith.minimumf %a, %b": lambda a, b: -_maximum(-a, -b),
        "%t = arith.cmpf ugt, %a, %b; arith.select %t, %a, %b": lambda a, b: np.where(a <= b, b, a),
        "%t = arith.cmpf oeq, %a, %a; arith.select %t, %a, %b": lambda a, b: np.where(a == a, a, b),
        # Each of the rest is an identity of real numbers that floats break.
        "arith.subf %a, %a": lambda a, _: a - a,
        "arith.divf %a, %a": lambda a, _: a / a,
        given(0, "arith.addf %a, %t"): lambda a, _: a + np.zeros_like(a),
        given(0, "arith.subf %t, %a"): lambda a, _: np.zeros_like(a) - a,
        given(0, "arith.mulf %a, %t"): lambda a, _: a * np.zeros_like(a),
        given(INF, "arith.maximumf %a, %t"): lambda a, _: np.maximum(a, np.full_like(a, INF)),
        given(-INF, "arith.maxnumf %a, %t"): lambda a, _: np.where(a == a, a, -INF),
    }
    return _elementwise(element, values, formulas)


def integers(element):
    info = np.iinfo(DTYPES[element])
    unsigned = f"u{info.bits // 8}"
    formulas = {
        "arith.addi %a, %b": lambda a, b: a + b,
        "arith.subi %a, %b": lambda a, b: a - b,
        "arith.muli %a, %b": lambda a, b: a * b,
        "math.absi %a": lambda a, _: np.abs(a),
        "arith.maxui %a, %b": lambda a, b: np.maximum(a.view(unsigned), b.view(unsigned)),
        "%t = arith.constant 1; %tb = arith.addi %a, %t; arith.maxsi %a, %tb": (
            lambda a, _: np.maximum(a, a + 1)
        ),
        "%t = arith.constant 2; %tb = arith.muli %a, %t; arith.divsi %tb, %t": (
            lambda a, _: a * 2 // 2
        ),
    }
    return _elementwise(element, [info.min, info.min + 1, -1, 0, 1, 3, info.max], formulas)


def _reduced(name, source, array, axis, op, start):
    kept = np.zeros(array.shape[1 - axis], array.dtype)
    return f"""{filled(f"{name}start", kept, start)}
    {name} = linalg.reduce {{ arith.{op} }} ins({source} : {type_of(array)})
        outs({name}start : {type_of(kept)}) dimensions = [{axis}]"""


def reductions(length, axis):
    """Rows of one value, with others at their ends or in their middle."""
    tiny = 2.0**-149
    table = [  # The row; and its sum from -0, and its maximum.
        (-0.0, {}, -0.0, -0.0),
        (-0.0, {-1: 0.0}, 0.0, 0.0),
        (-INF, {}, -INF, -INF),
        (1, {0: NAN}, NAN, NAN),
        (1, {-1: NAN}, NAN, NAN),
        (1, {1: INF, length // 2: -INF}, NAN, INF),
        (tiny, {}, tiny * length, tiny),
    ]
    x = np.float32([[row[0]] * length for row in table])
    for row, (_, others, _, _) in zip(x, table, strict=True):
        row[list(others)] = list(others.values())
    x, (sums, maxima) = (
        np.ascontiguousarray(x if axis else x.T),
        np.float32([r[2:] for r in table]).T,
    )
    wrapping = np.full(x.shape, 2**31 - 1, np.int32)
    body = [
        _reduced("%y0", "%x0", x, axis, "addf", -0.0),
        _reduced("%y1", "%x0", x, axis, "maximumf", -INF),
        _reduced("%y2", "%x1", wrapping, axis, "addi", 0),
    ]
    results = {"sum": sums, "maximum": maxima, "wrapped": wrapping.sum(axis, np.int32)}
    return Computation("\n".join(body), [x, wrapping], results)


def _matmul(name, left, right, x, w):
    out = np.zeros((len(x), w.shape[1]), x.dtype)
    return f"""{filled(f"{name}start", out, 0)}
    {name} = linalg.matmul ins({left}, {right} : {type_of(x)}, {type_of(w)})
        outs({name}start : {type_of(out)}) -> {type_of(out)}"""


def _product(x, w):
    with np.errstate(all="ignore"):
        return (x[:, :, None] * w).sum(1, x.dtype, initial=0)


def products(element):
    """Zero times infinity is NaN, also where the zero is a weight. It stays in its own row."""
    x, w = np.ones((7, 19), DTYPES[element]), np.zeros((19, 21), DTYPES[element])
    x[1, 18], x[2, 0], x[3], x[6, 3] = INF, NAN, 0, -INF
    w[:, 1], w[:, 2], w[5, 20] = 1, ml_dtypes.finfo(w.dtype).smallest_subnormal, INF
    body = [
        constant("%w", w),
        _matmul("%y0", "%x0", "%w", x, w),
        _matmul("%y1", "%x0", "%x1", x, w),
    ]
    results = dict.fromkeys(["weights", "arguments"], _product(x, w))
    return Computation("\n".join(body), [x, w], results)


def wrapping_products():
    x, w = np.full((5, 19), 127, np.int8), np.full((19, 21), -127, np.int8)
    return Computation(_matmul("%y0", "%x0", "%x1", x, w), [x, w], {"product": _product(x, w)})


def scales():
    """Folded into the weights, these scales would overflow, vanish, or make NaN of a zero."""
    x = np.float32([[2.0**-100] * 4, [2.0**100] * 4])
    cases = [(2.0**100, 2.0**100), (2.0**-100, 2.0**-100), (1, INF)]
    body, results = [], {}
    for i, (weight, scale) in enumerate(cases):
        w = np.float32([[weight] * 17] * 3 + [[0] * 17])
        with np.errstate(all="ignore"):
            results[f"{weight} times {scale}"] = y = _product(x, w) * np.float32(scale)
        body += [constant(f"%w{i}", w), _matmul(f"%p{i}", "%x0", f"%w{i}", x, w)]
        body += [constant(f"%s{i}", np.full(17, scale, np.float32))]
        body += [
            f"%wide{i} = linalg.broadcast ins(%s{i} : tensor<17xf32>)",
            f"outs(%p{i}start : {type_of(y)}) dimensions = [0]",
            f"%y{i} = arith.mulf %p{i}, %wide{i} : {type_of(y)}",
        ]
    return Computation("\n".join(body), [x], results)


def padding():
    """An infinite weight makes NaN where it meets the zeros round an image."""
    x, w = np.ones((1, 2, 5, 5), np.float32), np.ones((3, 2, 3, 3), np.float32)
    w[1, 0, 0, 0] = INF
    wide = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(wide[0], (2, 3, 3)).reshape(25, 18)
    y = _product(windows, w.reshape(3, 18).T).T.reshape(1, 3, 5, 5)
    body = f"""{constant("%w", w)} {filled("%start", y, 0)}
    %zero = arith.constant 0.0 : f32
    %wide = tensor.pad %x0 low[0, 0, 1, 1] high[0, 0, 1, 1] {{
    ^bb0(%n: index, %c: index, %i: index, %j: index): tensor.yield %zero : f32
    }} : {type_of(x)} to {type_of(wide)}
    %y0 = linalg.conv_2d_nchw_fchw ins(%wide, %w : {type_of(wide)}, {type_of(w)})
        outs(%start : {type_of(y)}) -> {type_of(y)}"""
    return Computation(body, [x], {"convolution": y})


def _by_row(name, op, left, right, array):
    rows, each = type_of(array[:, 0]), affine_map(2, dims(range(2)))
    return f"""{name} = linalg.generic {{iterator_types = ["parallel", "parallel"],
        indexing_maps = [{each}, {affine_map(2, ["d0"])}, {each}]}}
        ins({left}, {right} : {type_of(array)}, {rows}) outs(%empty : {type_of(array)}) {{
    ^bb0(%a: f32, %b: f32, %out: f32):
      %r = arith.{op} %a, %b : f32
      linalg.yield %r : f32
    }} -> {type_of(array)}"""


def _softmax(name, scores, array):
    return f"""%empty = tensor.empty() : {type_of(array)}
    {_reduced("%largest", scores, array, 1, "maximumf", -INF)}
    {_by_row("%shifted", "subf", scores, "%largest", array)}
    %powers = math.exp %shifted : {type_of(array)}
    {_reduced("%total", "%powers", array, 1, "addf", 0)}
    {_by_row(name, "divf", "%powers", "%total", array)}"""


def _scores(length):
    """Rows of scores, and their softmax. A running maximum must survive a start of -inf."""
    x, y = np.full((6, length), -INF, np.float32), np.zeros((6, length), np.float32)
    x[1, -2:], y[1, -2:] = 5, 0.5
    x[2], x[2, length // 2], y[2, length // 2] = -3e38, 3e38, 1
    x[3], x[3, -1], x[4], x[4, 0], x[5, 0], y[5, 0] = 0, INF, 0, NAN, -3e38, 1
    y[[0, 3, 4]] = NAN
    return x, y


def softmax(length):
    x, y = _scores(length)
    return Computation(_softmax("%y0", "%x0", x), [x], {"softmax": y})


def _attention(mask, weights, v, is_constant):
    """The scores are the mask's, since the queries are zero."""
    q, k = np.zeros((len(mask), 8), np.float32), np.ones((8, len(v)), np.float32)
    body = [
        constant("%x3", mask) if is_constant else "",
        _matmul("%products", "%x0", "%x1", q, k),
        f"%scores = arith.addf %products, %x3 : {type_of(mask)}",
        _softmax("%weights", "%scores", mask),
        _matmul("%y0", "%weights", "%x2", weights, v),
    ]
    arguments = [q, k, v] if is_constant else [q, k, v, mask]
    return Computation("\n".join(body), arguments, {"attention": _product(weights, v)})


def attention(length):
    v = (np.arange(length * 8, dtype=np.float32) % 7).reshape(length, 8)
    return _attention(*_scores(length), v, is_constant=False)


def hidden_infinities():
    """A value that a mask hides is still multiplied by zero, so an infinite one makes NaN."""
    shown = np.arange(512) < 2 ** (np.arange(64)[:, None] // 16)
    v = np.ones((512, 8), np.float32)
    v[500, 1], v[300, 2] = INF, NAN
    weights = np.float32(shown / shown.sum(1, keepdims=True))
    return _attention(np.float32(np.where(shown, 0, -INF)), weights, v, is_constant=True)
