"""Steps that are nests of the affine dialect's loops."""

from generated.kernels.program import Value, step
from generated.kernels.scalars import affine_expression
from generated.text import listed


def _place(p, view, counters):
    names = [*counters, "symbol(%k)"]
    indices = listed(f"{affine_expression(p, names, 1)} mod {size}" for size in view.shape)
    return f"{view.name}[{indices}] : {view.type}"


def _bounds(p, counters):
    """Constants, or the extremes of functions of the outer counters."""
    if p.chance(0.4):
        return f"{p.rng.randint(-2, 2)} to {p.rng.randint(0, 6)}"
    dims = [f"d{dim}" for dim in range(len(counters))]

    def extreme(word, limit):
        results = f"{affine_expression(p, [*dims, 's0'], 1)}, {limit}"
        return f"{word} affine_map<({listed(dims)})[s0] -> ({results})>({listed(counters)})[%k]"

    return f"{extreme('max', -2)} to {extreme('min', 6)}"


def _update(p, target, counters, x):
    """Subtract an element of `target` from `x`, and store that somewhere in it."""
    old = Value(p.emit(f"affine.load {_place(p, target, counters)}"), p.element)
    new = p.arithmetic("sub", x, old)
    p.lines.append(f"affine.store {new.name}, {_place(p, target, counters)}")
    return new


def _body(p, target, counters, x):
    if p.chance(0.5):
        return _update(p, target, counters, x)
    dims = [f"d{dim}" for dim in range(len(counters))]
    tests = [
        f"{affine_expression(p, [*dims, 's0'])} {p.rng.choice(['>=', '>=', '=='])} 0"
        for _ in range(p.rng.randint(1, 2))
    ]
    region = f"affine_set<({listed(dims)})[s0] : ({listed(tests)})>({listed(counters)})[%k]"
    name = p.emit(f"affine.if {region} -> {x.type} {{")
    p.lines.append(f"affine.yield {_update(p, target, counters, x).name} : {x.type} }} else {{")
    p.lines.append(f"affine.yield {x.name} : {x.type} }}")
    return x._replace(name=name)


def _nest(p, target, counters, x, depth):
    if not depth:
        return _body(p, target, counters, x)
    counter, inner = p.name(), x._replace(name=p.name())
    head = f"affine.for {counter} = {_bounds(p, counters)} step {p.rng.choice([1, 1, 2, 3])}"
    name = p.emit(f"{head} iter_args({inner.name} = {x.name}) -> {x.type} {{")
    last = _nest(p, target, [*counters, counter], inner, depth - 1)
    p.lines.append(f"affine.yield {last.name} : {x.type} }}")
    return x._replace(name=name)


@step(1.5, lambda p: not p.scope.depth)
def loop_nest(p):
    p.keep(_nest(p, p.view(), [], p.of_shape(None), p.rng.randint(1, 3)))


@step(0.5, lambda p: not p.scope.depth and not p.is_float)
def parallel_reduction(p):
    view, counters = p.view(), [p.name(), p.name()]
    kind = p.rng.choice(["addi", "muli", "andi", "ori"])
    head = f"affine.parallel ({listed(counters)}) = (0, -1) to (symbol(%k), 4) step (1, 2)"
    name = p.emit(f'{head} reduce ("{kind}") -> {p.element} {{')
    term = p.emit(f"affine.load {_place(p, view, counters)}")
    p.lines.append(f"affine.yield {term} : {p.element} }}")
    p.keep(Value(name, p.element))
