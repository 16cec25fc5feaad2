"""Steps of integer arithmetic whose ranges a compiler can bound, and so may fold."""

from generated.kernels.program import Value, step
from generated.models.numbers import width
from generated.text import listed

_TYPES = ["index", "index", "i8", "i16", "i32", "i64"]
_TOTAL = ["addi", "subi", "muli", "andi", "ori", "xori", "minsi", "maxsi", "minui", "maxui"]
_DIVISIONS = ["divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi"]
_TESTS = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]


def _cast(p, x, element):
    if x.element == element:
        return x
    if "index" in (x.element, element):
        op = p.rng.choice(["index_cast", "index_castui"])
    else:
        op = "trunci" if width(element) < width(x.element) else p.rng.choice(["extsi", "extui"])
    return p.value(f"arith.{op} {x.name} : {x.element} to", element=element)


def observed(p, x):
    """An integer as the program's element, so that it is logged. Its high bits show too."""
    x = _cast(p, x, "i64")
    rest = p.value(f"arith.remsi {x.name}, {p.number(127, 'i64')} :", element="i64")
    if p.is_float:
        return p.keep(p.value(f"arith.sitofp {rest.name} : i64 to"))
    return p.keep(_cast(p, rest, p.element))


def _constant(p, element):
    half = 2 ** (width(element) - 1)
    number = p.rng.choice([0, 1, 1, 2, 3, 4, 7, 8, 100, -1, -2, -8, half - 1, half - 4, -half])
    return Value(p.number(number, element), element)


def _binary(p, op, a, b):
    if a.element == "index" and p.chance(0.3):
        return Value(p.emit(f"index.{op.removesuffix('i')} {a.name}, {b.name}"), "index")
    return p.value(f"arith.{op} {a.name}, {b.name} :", element=a.element)


def _divisor(p, element):
    """Neither 0 nor -1."""
    low = Value(p.number(p.rng.choice([1, 2, 3, 4, 8, -7]), element), element)
    if p.chance(0.6):
        return low
    return _binary(p, "addi", low, _cast(p, Value(p.index(4), "index"), element))


def _expression(p, element, depth):
    if not depth:
        if p.chance(0.3):
            return _constant(p, element)
        index = p.recent(p.scope.indices) if p.chance(0.5) else p.index(p.rng.choice([2, 5, 200]))
        return _cast(p, Value(index, "index"), element)
    choice = p.rng.randrange(8)
    if choice == 0:
        return _cast(p, _expression(p, p.rng.choice(_TYPES), depth - 1), element)
    a = _expression(p, element, depth - 1)
    if choice == 1:
        return _binary(p, p.rng.choice(_DIVISIONS), a, _divisor(p, element))
    if choice == 2:
        count = _cast(p, Value(p.index(p.rng.choice([4, width(element)])), "index"), element)
        return _binary(p, p.rng.choice(["shli", "shrsi", "shrui"]), a, count)
    b = _expression(p, element, p.rng.randrange(depth)) if p.chance(0.6) else _constant(p, element)
    if choice in (3, 4):
        test = p.emit(f"arith.cmpi {p.rng.choice(_TESTS)}, {a.name}, {b.name} : {element}")
        first, second = p.shuffled([a, p.rng.choice([b, _constant(p, element)])])
        return p.value(f"arith.select {test}, {first.name}, {second.name} :", element=element)
    return _binary(p, p.rng.choice(_TOTAL), *p.shuffled([a, b]))


@step(5)
def integer_expression(p):
    observed(p, _expression(p, p.rng.choice(_TYPES), p.rng.randint(1, 4)))


def affine_expression(p, names, depth=2):
    if not depth:
        return p.rng.choice(names)
    a = affine_expression(p, names, depth - 1)
    return p.rng.choice(
        [
            f"({a} + {affine_expression(p, names, depth - 1)})",
            f"({a} - {p.rng.randint(1, 9)})",
            f"({a} * {p.rng.choice([2, 4, 6, -1, -3])})",
            f"({a} {p.rng.choice(['floordiv', 'ceildiv', 'mod'])} {p.rng.choice([2, 3, 4])})",
        ]
    )


@step(2)
def affine_arithmetic(p):
    op, given = p.rng.choice(["apply", "min", "max"]), [p.index(9), p.recent(p.scope.indices)]
    results = [affine_expression(p, ["d0", "d1"], 3) for _ in range(1 if op == "apply" else 2)]
    text = f"affine.{op} affine_map<(d0, d1) -> ({listed(results)})>({listed(given)})"
    observed(p, Value(p.emit(text), "index"))


@step(0.7)
def mixed_radix(p):
    sizes = p.shape(p.rng.randint(2, 3))
    basis = [p.hidden(size) if p.chance(0.3) else size for size in sizes]
    basis = listed(basis[p.chance(0.5) :])
    digits = listed(p.index(size) for size in sizes)
    whole = p.emit(f"affine.linearize_index [{digits}] by ({basis}) : index")
    names = [p.name() for _ in sizes]
    split = f"affine.delinearize_index {whole} into ({listed(p.shuffled(sizes))})"
    p.lines.append(f"{listed(names)} = {split} : {listed(['index'] * len(sizes))}")
    for name in whole, *names:
        observed(p, Value(name, "index"))
