"""Steps that work on each element alone."""

import math
from dataclasses import replace

from generated.models.numbers import DTYPES, FLOATS, rounding, width
from generated.models.program import Size, dims
from generated.models.steps import FOR_NAMED_OPS, NUMBERS, step
from generated.text import listed

FLOAT_OPS = ["addf", "addf", "subf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf"]
INTEGER_OPS = ["addi", "subi", "muli", "maxsi", "minsi", "maxui", "minui", "andi", "ori", "xori"]
_DIVISIONS = ["divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi"]
_ROUNDINGS = ["floor", "ceil", "trunc", "round", "roundeven"]
_FLOAT_TESTS = "oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno"
_INTEGER_TESTS = "eq ne slt sle sgt sge ult ule ugt uge"
_NAMED = {"addf": "add", "subf": "sub", "mulf": "mul", "maximumf": "max", "addi": "add"}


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
    if fitting and p.chance(0.6):
        t, positions = p.rng.choice(fitting)
        return p.shrunk(t, 15), dims(positions)
    positions = p.shuffled([d for d in range(x.rank) if p.chance(0.7)], 0.3)
    pairs = [(d, p.chance(0.15)) for d in positions]
    sizes = [Size(1) if is_unit else x.sizes[d] for d, is_unit in pairs]
    return p.fresh(sizes, x.element), ["0" if is_unit else f"d{d}" for d, is_unit in pairs]


def _chosen(p, e, a, b, first, second):
    kind, tests = ("cmpf", _FLOAT_TESTS) if e in FLOATS else ("cmpi", _INTEGER_TESTS)
    test = p.scalar(f"{kind} {p.rng.choice(tests.split())},", e, a, b)
    return p.scalar("select", e, test, first, second)


def _within_products(p, x):
    return p.shrunk(x, 15 if width(x.element) == 16 else 2**19)


@step(7, keeps_type=True)
def binary(p, x):
    x = _within_products(p, x)
    (y, map), e = _partner(p, x), x.element
    op = p.rng.choice(FLOAT_OPS if x.is_float else INTEGER_OPS)
    bound = max(x.bound, 1) * max(y.bound, 1) if op == "mulf" else x.bound + y.bound
    if op in _NAMED and map == dims(range(x.rank)) and e in FOR_NAMED_OPS and p.chance(0.3):
        head = p.rng.choice([_NAMED[op], "elementwise kind=#linalg.elementwise_kind<add>"])
        return p.named(head, [x, y], p.empty(x.sizes, e), max(bound, x.bound + y.bound))

    def body(a, b):
        value = p.scalar(op, e, *p.shuffled([a, b]))
        return value if x.error or y.error or p.chance(0.8) else _chosen(p, e, a, b, value, a)

    return p.mapped(x, body, bound, others=[(y, map)])


def _float_term(p, e, a, b):
    """At most 15 times the larger of 15 and the operands, and whole if they are."""
    match p.rng.randrange(5):
        case 0:
            return p.scalar(f"math.{p.rng.choice(_ROUNDINGS)}", e, p.scalar("mulf", e, a, 0.25))
        case 1:
            return p.scalar(p.rng.choice(["negf", "math.absf"]), e, a)
        case 2:
            return p.scalar("remf", e, a, p.rng.choice([3, -2]))
        case 3:
            return p.scalar("math.fma", e, a, p.rng.choice([2, -1]), b)
        case _:
            return _chosen(p, e, a, b, b, p.scalar("subf", e, a, b))


def _integer_term(p, e, a, b):
    small = p.scalar("andi", e, b, 3) if p.chance(0.7) else p.constant(p.rng.randint(0, 3), e)
    match p.rng.randrange(4):
        case 0:
            divisor = p.scalar("addi", e, small, p.rng.choice([1, 1, -5]))
            return p.scalar(p.rng.choice(_DIVISIONS), e, a, divisor)
        case 1:
            return p.scalar(p.rng.choice(["shli", "shrsi", "shrui"]), e, a, small)
        case 2 if e != "index":
            return p.scalar(f"math.{p.rng.choice(['absi', 'ctlz', 'cttz', 'ctpop'])}", e, a)
        case _:
            return _chosen(p, e, a, b, b, p.scalar("muli", e, a, b))


@step(2, elements=NUMBERS, needs_exact=True, keeps_type=True)
def expression(p, x):
    """The rarer scalar ops, two deep."""
    x = p.shrunk(x, 15)
    (y, map), term = _partner(p, x), _float_term if x.is_float else _integer_term
    if y.error:
        return x

    def body(a, b):
        return term(p, x.element, term(p, x.element, a, b), b)

    return p.mapped(x, body, 105, others=[(y, map)])


@step(1, elements=FLOATS, keeps_type=True)
def relu(p, x):
    def body(a):
        if p.chance(0.5):
            return p.scalar("maximumf", x.element, a, 0)
        return p.scalar("select", x.element, p.scalar("cmpf ugt,", x.element, a, 0), a, 0)

    return p.mapped(x, body, x.bound)


def masked(p, x, number, rows, columns, shift=0):
    """`number` where the column is more than `shift` past the row."""

    def body(a):
        i, j = (p.emit(f"linalg.index {dim} : index") for dim in (rows, columns))
        keeps = p.scalar("cmpi sle,", "index", j, p.scalar("addi", "index", i, shift))
        return p.scalar("select", x.element, keeps, a, number)

    return p.mapped(x, body, max(x.bound, 1))


@step(1, ranks=(1, 2, 3), keeps_type=True)
def triangle(p, x):
    return masked(p, x, 1, p.rng.randrange(x.rank), p.rng.randrange(x.rank))


@step(1.5, needs_exact=True)
def conversion(p, x):
    targets = [e for e in DTYPES if e not in ("i1", "i4")] if x.is_float else list(DTYPES)
    target = p.rng.choice(FLOATS if x.is_float and not p.numbers.are_finite else targets)
    x = p.shrunk(x, 100)
    if not x.is_float and target in FLOATS and x.element != "i1":
        x = p.mapped(x, lambda a: p.scalar("andi", x.element, a, 7), 7)
    bound = max(x.bound, 7) if x.is_float else 7
    return p.mapped(x, lambda a: p.converted(a, x.element, target), bound, target)


@step(1.5, elements=FLOATS, rounds=True)
def activation(p, x):
    x, e = p.shrunk(x, 4), x.element
    name = p.rng.choice(["tanh", "erf", "exp", "sin", "cos", "log", "sigmoid", "gelu"])

    def body(a):
        if name == "log":
            return p.scalar("math.log", e, p.scalar("addf", e, a, 5))
        if name == "sigmoid":
            power = p.scalar("math.exp", e, p.scalar("negf", e, a))
            return p.scalar("divf", e, 1, p.scalar("addf", e, power, 1))
        if name == "gelu":
            gate = p.scalar("addf", e, p.scalar("math.erf", e, p.scalar("divf", e, a, 1.5)), 1)
            return p.scalar("mulf", e, a, p.scalar("mulf", e, gate, 0.5))
        return p.scalar(f"math.{name}", e, a)

    bound = math.exp(x.bound) if name == "exp" else max(x.bound, 3)
    return p.mapped(x, body, bound, error=max(rounding(e), 4 * x.error))


@step(1, keeps_type=True)
def update(p, x):
    """Use a tensor as an output, whose old elements the body reads, and perhaps others still do."""
    x = p.shrunk(x, 15)
    (y, map), op = _partner(p, x), "addf" if x.is_float else "addi"

    def body(new, old):
        return [p.scalar(op, x.element, new, old)]

    return p.generic(x.rank, [(y, map)], [(x, dims(range(x.rank)))], body, x.bound + y.bound)


@step(0.5, ranks=(1, 2, 3), keeps_type=True)
def generated_sum(p, x):
    """Whole-tensor arithmetic, with a tensor that is a function of its indices."""
    x, e = p.shrunk(x, 15), x.element
    name, indices = p.name(), [p.name() for _ in x.sizes]
    dynamic = listed(size.value for size in x.sizes if size.value)
    p.lines += [f"{name} = tensor.generate {dynamic} {{"]
    p.lines += [f"^bb0({listed(f'{index}: index' for index in indices)}):"]
    small = p.scalar("remui", "index", p.rng.choice(indices), 5)
    p.lines += [f"tensor.yield {p.converted(small, 'index', e)} : {e}", f"}} : {x.type}"]
    text = f"arith.{'addf' if x.is_float else 'addi'} {x.name}, {name} :"
    return p.op(text, replace(x, bound=x.bound + 4), x)
