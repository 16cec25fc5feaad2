"""Steps that put others in loops, branches, blocks and launches."""

from dataclasses import replace

from generated.kernels import views
from generated.kernels.program import LOG_ROWS, Value, step
from generated.kernels.scalars import observed
from generated.text import listed, typed

_DEEPEST = 2


def _is_shallow(p):
    return p.scope.depth < _DEEPEST


def _is_sequential(p):
    return _is_shallow(p) and not p.scope.log_row


def _some_values(p):
    """One or two, of one type, so that a loop can swap them."""
    shape = p.rng.choice([None, p.shape(1), p.shape(2, 16)])
    return [p.of_shape(shape) for _ in range(p.rng.randint(1, 2))]


def _renamed(p, values):
    return [value._replace(name=p.name()) for value in values]


def _next(p, values, indices=()):
    """Take some steps, and then make new values from these."""
    with p.region(indices, values):
        p.steps(p.rng.randint(0, 3))
        return [
            x if p.chance(0.3) else p.arithmetic("sub", p.of_shape(x.shape), x)
            for x in p.shuffled(values)
        ]


def _results(p, like, text):
    results = _renamed(p, like)
    p.lines.append(f"{listed(value.name for value in results)} = {text}")
    return results


def _types(values):
    return listed(value.type for value in values)


def _assigned(inner, outer):
    return listed(f"{a.name} = {b.name}" for a, b in zip(inner, outer, strict=True))


@step(2, _is_shallow)
def counted_loop(p):
    first, counter = _some_values(p), p.name()
    low, high, stride = p.index(3), p.index(7), p.rng.choice([1, 1, 2, 3])
    stride = p.hidden(stride) if p.chance(0.3) else p.number(stride, "index")
    inner = _renamed(p, first)
    head = f"scf.for {counter} = {low} to {high} step {stride} iter_args({_assigned(inner, first)})"
    results = _results(p, first, f"{head} -> ({_types(first)}) {{")
    p.lines.append(f"scf.yield {typed(_next(p, inner, [counter]))} }}")
    p.scope.values += results


@step(0.7, _is_shallow)
def while_loop(p):
    first, trips = [Value(p.index(2), "index"), *_some_values(p)], p.index(5)
    before, after, types = _renamed(p, first), _renamed(p, first), _types(first)
    head = f"scf.while ({_assigned(before, first)}) : ({types}) -> ({types}) {{"
    count, *results = _results(p, first, head)
    more = p.emit(f"arith.cmpi slt, {before[0].name}, {trips} : index")
    p.lines.append(f"scf.condition({more}) {typed(before)} }} do {{ {_label('^bb0', after)}")
    last = _next(p, after[1:], [after[0].name])
    following = p.arithmetic("add", after[0], Value(p.number(1, "index"), "index"))
    p.lines.append(f"scf.yield {typed([following, *last])} }}")
    p.scope.values += results
    observed(p, count)


@step(1.5, _is_shallow)
def branch(p):
    first = _some_values(p)
    head, labels = f"scf.if {p.condition()} -> ({_types(first)})", ["", "else"]
    if p.chance(0.3):
        head = f"scf.index_switch {p.index(4)} -> {_types(first)}"
        labels = ["case 2", "case 0", "default"]
    results = _results(p, first, head)
    for label in labels:
        p.lines.append(f"{label} {{")
        p.lines.append(f"scf.yield {typed(_next(p, first))} }}")
    p.scope.values += results


def _label(name, arguments):
    return f"{name}({listed(f'{value.name}: {value.type}' for value in arguments)}):"


@step(1, _is_shallow)
def blocks(p):
    """A loop of plain branches, with two ways out."""
    first, trips = [Value(p.number(0, "index"), "index"), *_some_values(p)], p.index(4)
    head, body, done = _renamed(p, first), _renamed(p, first), _renamed(p, first[1:])
    results = _results(p, done, f"scf.execute_region -> ({_types(done)}) {{")
    p.lines += [f"cf.br ^head({typed(first)})", _label("^head", head)]
    more = p.emit(f"arith.cmpi ult, {head[0].name}, {trips} : index")
    p.lines.append(f"cf.cond_br {more}, ^body({typed(head)}), ^done({typed(head[1:])})")
    p.lines.append(_label("^body", body))
    last = _next(p, body[1:], [body[0].name])
    again = typed([p.arithmetic("add", body[0], Value(p.number(1, "index"), "index")), *last])
    choice = p.emit(f"arith.index_cast {p.index(4)} : index to i32")
    cases = f"default: ^head({again}), 3: ^done({typed(last)}), 1: ^done({typed(body[1:])})"
    p.lines += [f"cf.switch {choice} : i32, [{cases}]", _label("^done", done)]
    p.lines.append(f"scf.yield {typed(done)} }}")
    p.scope.values += results


def _trip(p, whole, counter, is_kernel=False):
    """Steps that write only to one row of a view, and read the other buffers."""
    others = [replace(x, is_writable=False) for x in p.scope.views if x.root != whole.root]
    with p.region([counter], log_row=counter, is_kernel=is_kernel, views=others):
        rest = whole.rank - 1
        views.subview(p, whole, [counter] + [0] * rest, [1, *whole.shape[1:]], [1] * whole.rank)
        p.steps(p.rng.randint(1, 5))
        return p.of_shape(None)


def _rows(p):
    whole = p.view(lambda view: view.rank and view.is_writable)
    count = min(whole.shape[0], LOG_ROWS)
    return whole, p.hidden(count) if p.chance(0.4) else p.number(count, "index")


@step(1.5, _is_sequential)
def parallel_loop(p):
    (whole, count), counter = _rows(p), p.name()
    head = f"scf.parallel ({counter}) = ({p.index(2)}) to ({count}) step ({p.number(1, 'index')})"
    if p.is_float or p.chance(0.6):
        is_forall = p.chance(0.5)
        p.lines.append(f"scf.forall ({counter}) in ({count}) {{" if is_forall else f"{head} {{")
        _trip(p, whole, counter)
        p.lines.append("}")
        return
    start = p.of_shape(None)
    results = _results(p, [start], f"{head} init ({start.name}) -> {start.type} {{")
    term, pair = _trip(p, whole, counter), _renamed(p, [start, start])
    p.lines.append(f"scf.reduce({typed([term])}) {{ {_label('^bb0', pair)}")
    p.lines.append(f"scf.reduce.return {typed([p.arithmetic('add', *pair)])} }} }}")
    p.scope.values += results


@step(3, lambda p: _is_sequential(p) and not p.for_upstream)
def launch(p):
    """A block or a thread for each row."""
    (whole, count), one = _rows(p), p.number(1, "index")
    level, dim, ids = p.rng.randrange(2), p.rng.randrange(3), []
    head = "gpu.launch"
    for word in "blocks", "threads":
        sizes = [count if (len(ids), d) == (level, dim) else one for d in range(3)]
        ids.append([p.name() for _ in sizes])
        head += f" {word}({listed(ids[-1])}) in ({listed(f'{p.name()} = {n}' for n in sizes)})"
    p.lines.append(f"{head} {{")
    _trip(p, whole, ids[level][dim], is_kernel=True)
    p.lines.append("gpu.terminator }")
