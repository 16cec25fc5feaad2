"""Steps that put others in loops, branches and functions.

What goes round a loop is exact and at most 4, before and after each trip.
"""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from generated.models import shapes
from generated.models.program import Size
from generated.models.steps import any_step, exact_step_of_same_type, step
from generated.text import listed, typed

_BOUND = 4
_DEEPEST = 2


class _Index(NamedTuple):
    name: str
    type: str = "index"


@contextmanager
def _region(p):
    outside, p.made = p.made, [tensor for tensor in p.made if not tensor.error]
    p.depth += 1
    yield
    p.depth -= 1
    p.made = outside


def _carried(p, x):
    return replace(x, name=p.name(), bound=_BOUND)


def _trip(p, x, counter=None):
    """Some steps from a carried tensor to its next value."""
    with _region(p):
        p.made.append(x)
        if counter and p.chance(0.4):
            e, op = x.element, "addf" if x.is_float else "addi"
            number = p.converted(p.scalar("remui", "index", counter, 3), "index", e)
            x = p.mapped(x, lambda a: p.scalar(op, e, a, number), x.bound + 2)
        for _ in range(p.rng.choice([0, 1, 1, 1, 2]) if p.depth <= _DEEPEST else 0):
            x = exact_step_of_same_type(p, x)
        return p.shrunk(x, _BOUND)


def _small_index(p, limit):
    """Mostly a number that is not known until the program runs."""
    number = p.rng.randrange(limit)
    if p.chance(0.3):
        return p.constant(number, "index")
    holder = p.argument([Size(number, "?")], "i8")
    return p.emit(f"tensor.dim {holder.name}, %c0 : {holder.type}")


def control_step(share, **facts):
    return step(share, needs_exact=True, keeps_type=True, **facts)


@control_step(0.7)
def counted_loop(p, x):
    x, counter, trips = p.shrunk(x, _BOUND), p.name(), _small_index(p, 4)
    inner, result, one = _carried(p, x), _carried(p, x), p.constant(1, "index")
    head = f"scf.for {counter} = %c0 to {trips} step {one} iter_args({inner.name} = {x.name})"
    p.lines.append(f"{result.name} = {head} -> ({x.type}) {{")
    p.lines.append(f"scf.yield {typed([_trip(p, inner, counter)])} }}")
    return p.keep(result, x)


@control_step(0.3)
def while_loop(p, x):
    x, trips, types = p.shrunk(x, _BOUND), _small_index(p, 4), f"index, {x.type}"
    (before, after, result), i, j = (_carried(p, x) for _ in range(3)), p.name(), p.name()
    head = f"scf.while ({i} = %c0, {before.name} = {x.name}) : ({types}) -> ({types})"
    p.lines.append(f"{p.name()}, {result.name} = {head} {{")
    more = p.scalar("cmpi slt,", "index", i, trips)
    p.lines.append(f"scf.condition({more}) {i}, {before.name} : {types}")
    p.lines.append(f"}} do {{ ^bb0({j}: index, {after.name}: {x.type}):")
    last = _trip(p, after, j)
    p.lines.append(f"scf.yield {p.scalar('addi', 'index', j, 1)}, {last.name} : {types} }}")
    return p.keep(result, x)


@control_step(0.7)
def branch(p, x):
    x, choice = p.shrunk(x, _BOUND), _small_index(p, 3)
    head, labels = f"scf.index_switch {choice} -> {x.type}", ["case 0", "case 1", "default"]
    if p.chance(0.75):
        head, labels = (
            f"scf.if {p.scalar('cmpi eq,', 'index', choice, 1)} -> {x.type}",
            ["", "else"],
        )
    p.lines.append(f"{(result := _carried(p, x)).name} = {head}")
    for label in labels:
        p.lines.append(f"{label} {{")
        p.lines.append(f"scf.yield {typed([_trip(p, x)])} }}")
    return p.keep(result, x)


@control_step(0.6, ranks=(1, 2, 2, 3), needs_data=True)
def loop_over_slices(p, x):
    """In order, or all at once."""
    dim = min(range(x.rank), key=x.shape.__getitem__)
    if x.shape[dim] > 17:
        return x
    x, counter, is_parallel = p.shrunk(x, _BOUND), p.name(), p.chance(0.5)
    inner, result, count = _carried(p, x), _carried(p, x), p.index(x.sizes[dim])
    head = f"scf.for {counter} = %c0 to {count} step {p.constant(1, 'index')} iter_args"
    head = f"scf.forall ({counter}) in ({x.sizes[dim]}) shared_outs" if is_parallel else head
    p.lines.append(f"{result.name} = {head}({inner.name} = {x.name}) -> ({x.type}) {{")
    sizes = [*x.sizes[:dim], Size(1), *x.sizes[dim + 1 :]]
    offsets = [counter if d == dim else 0 for d in range(x.rank)]
    part = f"[{listed(offsets)}] [{listed(sizes)}] [{listed([1] * x.rank)}]"
    with _region(p):
        y = shapes.sliced(p, inner, part, sizes[:dim] + sizes[dim + p.chance(0.5) :])
        y = _trip(p, y, counter)
    insertion = f"insert_slice {y.name} into {inner.name}{part} : {y.type} into {x.type}"
    if is_parallel:
        p.lines.append(f"scf.forall.in_parallel {{ tensor.parallel_{insertion} }} }}")
    else:
        p.lines.append(f"scf.yield {p.emit(f'tensor.{insertion}')} : {x.type} }}")
    return p.keep(result, x)


def _outlined(p, x, write):
    """Write a function of `x`. Its other parameters, and its results, keep their names outside."""

    def dynamic(tensor):
        return [_Index(value) for value in dict.fromkeys(n.value for n in tensor.sizes) if value]

    name, known = p.name().replace("%v", "@f"), len(p.arguments)
    outside, p.lines, p.made = (p.lines, p.made), [], [x]
    y = write()
    others = [*dynamic(x), *(tensor for tensor, _ in p.arguments[known:])]
    sizes = [index for index in dynamic(y) if index not in others]
    p.function(f"private {name}", [x, *others], [y, *sizes])
    p.lines, p.made = outside

    def call(given):
        result = replace(y, name=p.name())
        operands, types = typed([given, *others]).split(" : ")
        names, result_types = typed([result, *sizes]).split(" : ")
        p.lines.append(f"{names} = func.call {name}({operands}) : ({types}) -> ({result_types})")
        return p.keep(result, given)

    return call


@step(0.8)
def call(p, x):
    return _outlined(p, x, lambda: any_step(p))(x)


@control_step(0.4)
def repeated_call(p, x):
    x = p.shrunk(x, _BOUND)
    parameter = _carried(p, x)
    layer = _outlined(p, parameter, lambda: _trip(p, parameter))
    return layer(layer(x))
