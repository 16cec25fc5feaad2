"""Rules for moves and conversions."""

from collections.abc import Callable

import numpy as np

from terrace.backends.cuda.simulator.decoding import FLOATS, TYPES, Decoder, DType, Run, rule
from terrace.backends.cuda.simulator.hazards import Array
from terrace.backends.cuda.simulator.lanes import Lanes
from terrace.backends.cuda.simulator.memory import WORDS
from terrace.interpreter.floats import rounded

Convert = Callable[[Array], Array]
_WHOLE: dict[str, Convert] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _packed(parts: list[Array], dtype: DType) -> Array:
    return np.stack(np.broadcast_arrays(*parts), 1).view(dtype)[:, 0]


@rule("mov")
def move(d: Decoder) -> Run:
    dtype = d.type()
    target, source = d.operands(2)
    targets, sources = d.elements(target), d.elements(source)
    if len(targets) == len(sources) == 1:
        write, read = d.writer(target, dtype), d.reader(source, dtype)
        return lambda lanes: write(lanes, read(lanes))
    if (part := WORDS.get(dtype.itemsize // (len(targets) * len(sources)))) is None:
        raise d.unknown()
    if len(sources) > 1:
        write, reads = d.writer(target, dtype), [d.reader(name, part) for name in sources]
        return lambda lanes: write(lanes, _packed([read(lanes) for read in reads], dtype))
    writes, read = [d.writer(name, part) for name in targets], d.reader(source, dtype)

    def unpack(lanes: Lanes) -> None:
        for write, column in zip(writes, read(lanes)[:, None].view(part).T, strict=True):
            write(lanes, column)

    return unpack


def _to_float(mode: str | None, dtype: DType) -> Convert:
    def convert(value: Array) -> Array:
        near = rounded(value, dtype)
        if mode in (None, "rn"):
            return near
        exact = (value if value.itemsize > 2 else value.astype(np.float64)).astype(np.longdouble)
        wide = near.astype(np.float64)
        if mode == "rz":
            wrong, goal = abs(wide) > abs(exact), 0.0
        else:
            wrong, goal = (wide > exact, -np.inf) if mode == "rm" else (wide < exact, np.inf)
        other: Array = np.nextafter(near, np.array(goal, dtype))
        return np.where(np.asarray(wrong, bool), other, near)

    return convert


def _to_integer(whole: Convert, dtype: DType) -> Convert:
    """It saturates. NaN gives 0, or only the top bit if either type has 64 bits."""
    limits = np.iinfo(dtype)

    def convert(value: Array) -> Array:
        nan = 1 << limits.bits - 1 if 8 in (value.itemsize, dtype.itemsize) else 0
        value = whole(value.astype(np.float64))
        result = np.maximum(value, limits.min).astype(dtype)
        result[value >= float(limits.max)] = limits.max
        result.view(WORDS[dtype.itemsize])[np.isnan(value)] = nan
        return result

    return convert


def _to_tf32(value: Array) -> Array:
    """The nearest number with 10 bits of fraction. A tie goes away from zero."""
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), np.uint32(0x7FFFE000), bits + 0x1000 & 0xFFFFE000)


@rule("cvt")
def convert(d: Decoder) -> Run:
    word, single = TYPES["u32"], TYPES["f32"]
    if d.take("tf32"):
        d.need("rna")
        return d.compute(_to_tf32, word, [TYPES[d.need("f32")]])
    mode = d.take("rn", "rz", "rm", "rp", *_WHOLE)
    if pair := d.take("f16x2", "bf16x2"):
        d.need("f32")
        half = _to_float(mode, FLOATS[pair.removesuffix("x2")])

        def both(high: Array, low: Array) -> Array:
            return _packed([half(low), half(high)], word)

        return d.compute(both, word, [single, single])
    result, source = d.type(), d.type()
    function = _conversion(d, mode, result, source)
    target, operand = d.operands(2)
    write, read = d.writer(target, result, wider=True), d.reader(operand, source, wider=True)
    return lambda lanes: write(lanes, function(read(lanes)))


def _conversion(d: Decoder, mode: str | None, result: DType, source: DType) -> Convert:
    gives_float, takes_float = result in FLOATS.values(), source in FLOATS.values()
    if takes_float and mode in _WHOLE:
        whole = _WHOLE[mode]
        if gives_float:
            return lambda value: whole(value.astype(np.float64)).astype(result)
        return _to_integer(whole, result)
    if gives_float and mode not in _WHOLE:
        return _to_float(mode, result)
    if takes_float or mode:
        raise d.unknown()
    return lambda value: value.astype(result)
