"""Steps that come several times over, so that their ops share functions and weights."""

from dataclasses import replace

from generated.models import shapes
from generated.models.contractions import product
from generated.models.program import Size
from generated.models.steps import STEPS, exact_step_of_same_type, step
from generated.text import listed

_BOUND = 4


def _replayed(p, count):
    """Count up to `count`, and make the same random choices after each number."""
    state = p.rng.getstate()
    for number in range(count):
        p.rng.setstate(state)
        yield number


@step(0.4, ranks=(1, 2, 2, 3), needs_exact=True, is_pattern=True)
def equal_layers(p, x):
    for _ in _replayed(p, p.rng.randint(2, 4)):
        x = exact_step_of_same_type(p, replace(p.shrunk(x, _BOUND), bound=_BOUND))
    return x


@step(0.6, ranks=(2, 2, 3, 4), needs_data=True, is_pattern=True)
def unrolled_loop(p, x):
    """One step on each of several slices. What keeps its type is put back, as into a cache."""
    dim = p.rng.randrange(x.rank)
    length = p.rng.randint(1, max(x.shape[dim] // 3, 1))
    sizes = [*x.sizes[:dim], Size(length), *x.sizes[dim + 1 :]]
    suited = [each for each in STEPS if each.ranks and not each.is_pattern and each.suits(x)]
    chosen = p.rng.choice([each for each in suited if p.numbers.may_round or not each.rounds])
    whole, reads_own = x, p.chance(0.5)
    for trip in _replayed(p, min(x.shape[dim] // length, 4)):
        offsets = [trip * length * (d == dim) for d in range(x.rank)]
        part = f"{offsets} [{listed(sizes)}] {[1] * x.rank}"
        y = shapes.sliced(p, replace(x, name=whole.name) if reads_own else x, part, sizes)
        y = chosen.write(p, y)
        if (y.sizes, y.element) == (tuple(sizes), x.element):
            text = f"tensor.insert_slice {y.name} into {whole.name}{part} : {y.type} into"
            like = replace(x, bound=max(whole.bound, y.bound), error=max(whole.error, y.error))
            whole = p.op(text, like, whole, y)
    return p.made[-1]


@step(0.4, ranks=(2,), elements=("f32",), is_pattern=True)
def tied_weights(p, x):
    """One matrix is read along its rows, along its columns, and by a single row."""
    if not x.is_static or 0 in x.shape:
        return x
    columns = Size(p.count(p.most_elements // max(x.shape), least=1))
    weights = p.fresh([x.sizes[1], columns], "f32", constant=0.9)
    row = shapes.sliced(p, x, f"[0, 0] [1, {x.shape[1]}] [1, 1]", [Size(1), x.sizes[1]])
    product(p, row, "mk,kn,mn", {"n": columns}, second=weights)
    y = product(p, x, "mk,kn,mn", {"n": columns}, second=weights)
    return product(p, y, "mk,nk,mn", {"n": x.sizes[1]}, second=weights)
