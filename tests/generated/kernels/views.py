"""Steps that make a view of a buffer, or work on the whole of one."""

from dataclasses import replace

from generated.kernels.program import Value, outside_kernels, product, row_major, step
from generated.kernels.scalars import observed
from generated.text import listed


def _made(p, text, like):
    p.scope.views.append(replace(like, name=p.emit(f"{text} {like.type}")))
    return p.scope.views[-1]


def _known(entry):
    return entry if isinstance(entry, int) else None


def subview(p, whole, offsets, shape, steps, drops_first=False):
    """Each offset is a number or a value. Sizes and steps are hidden now and then."""
    sizes, steps = ([p.hidden(n) if p.chance(0.15) else n for n in x] for x in (shape, steps))
    if drops_first:
        sizes[0] = 1
    strides, offset = whole.strided
    terms = [offset, *map(product, map(_known, offsets), strides)]
    strides = tuple(map(product, map(_known, steps), strides))
    like = replace(
        whole,
        shape=tuple(shape[drops_first:]),
        sizes=tuple(map(_known, sizes[drops_first:])),
        layout=(strides[drops_first:], None if None in terms else sum(terms)),
    )
    box = f"[{listed(offsets)}] [{listed(sizes)}] [{listed(steps)}]"
    return _made(p, f"memref.subview {whole.name}{box} : {whole.type} to", like)


def part(p, whole, shape, drops_first=False):
    """Any box of this shape."""
    offsets, steps = [], []
    for length, size in zip(whole.shape, shape, strict=True):
        steps.append(2 if 2 * size <= length + 1 and p.chance(0.25) else 1)
        room = length - (size - 1) * steps[-1]
        offsets.append(p.start(room) if p.chance(0.4) else p.rng.randrange(room))
    return subview(p, whole, offsets, shape, steps, drops_first)


@step(3)
def any_part(p):
    if whole := p.view(lambda view: view.rank):
        shape = [size if p.chance(0.4) else p.rng.randint(1, size) for size in whole.shape]
        drops_first = 1 not in shape[1:] and p.chance(0.25)
        part(p, whole, [1, *shape[1:]] if drops_first else shape, drops_first)


@step(0.7)
def reversed_rows(p):
    if whole := p.view(lambda view: view.rank):
        rest = whole.rank - 1
        subview(p, whole, [whole.shape[0] - 1] + [0] * rest, whole.shape, [-1] + [1] * rest)


@step(1)
def transposed(p):
    if whole := p.view(lambda view: view.rank > 1):
        order, (strides, offset) = p.shuffled(range(whole.rank)), whole.strided
        shape, sizes, strides = (
            tuple(each[dim] for dim in order) for each in (whole.shape, whole.sizes, strides)
        )
        old, new = (listed(f"d{dim}" for dim in x) for x in (range(whole.rank), order))
        like = replace(whole, shape=shape, sizes=sizes, layout=(strides, offset))
        _made(p, f"memref.transpose {whole.name} ({old}) -> ({new}) : {whole.type} to", like)


@step(1)
def cast(p):
    """To a type that says less."""

    def vague(numbers):
        return tuple(None if p.chance(0.4) else number for number in numbers)

    whole = p.view()
    strides, offset = whole.strided
    like = replace(whole, sizes=vague(whole.sizes), layout=(vague(strides), *vague([offset])))
    _made(p, f"memref.cast {whole.name} : {whole.type} to", like)


@step(1)
def collapsed(p):
    if whole := p.view(lambda view: view.rank > 1 and not view.layout):
        shape, sizes = ((*x[:-2], product(*x[-2:])) for x in (whole.shape, whole.sizes))
        groups = [*([dim] for dim in range(whole.rank - 2)), [whole.rank - 2, whole.rank - 1]]
        like = replace(whole, shape=shape, sizes=sizes)
        _made(p, f"memref.collapse_shape {whole.name} {groups} : {whole.type} into", like)


@step(1)
def expanded(p):
    if not (whole := p.view(lambda view: 0 < view.rank < 3)):
        return
    length, rank = whole.shape[0], whole.rank
    inner = p.rng.choice([n for n in range(1, length + 1) if length % n == 0])
    shape = (length // inner, inner, *whole.shape[1:])
    sizes = (whole.sizes[0] and shape[0], inner, *whole.sizes[1:])
    strides, offset = whole.strided
    layout = whole.layout and ((product(strides[0], inner), *strides), offset)
    groups = [[0, 1], *([dim] for dim in range(2, rank + 1))]
    given = listed(size or p.hidden(n) for size, n in zip(sizes, shape, strict=True))
    text = f"memref.expand_shape {whole.name} {groups} output_shape [{given}] : {whole.type} into"
    _made(p, text, replace(whole, shape=shape, sizes=sizes, layout=layout))


@step(0.7)
def reinterpreted(p):
    """A row-major buffer as one of another shape, from some offset."""
    if whole := p.view(lambda view: not view.layout and view.name == view.root):
        shape = p.shape(p.rng.randint(1, 2), count := product(*whole.shape))
        offset, strides = p.rng.randint(0, count - product(*shape)), row_major(shape)
        start = p.hidden(offset) if p.chance(0.4) else offset
        how = f"offset: [{start}], sizes: {list(shape)}, strides: {list(strides)}"
        like = replace(whole, shape=shape, sizes=shape, layout=(strides, _known(start)))
        _made(p, f"memref.reinterpret_cast {whole.name} to {how} : {whole.type} to", like)


@step(0.7)
def size(p):
    if view := p.view(lambda view: view.rank):
        text = f"memref.dim {view.name}, {p.index(view.rank)} : {view.type}"
        observed(p, Value(p.emit(text), "index"))


@step(0.7)
def either(p):
    """One of two parts of a buffer, as the program finds when it runs."""
    if whole := p.view(lambda view: view.rank):
        shape = [p.rng.randint(1, size) for size in whole.shape]
        vague = (None,) * whole.rank
        like = replace(whole, shape=tuple(shape), sizes=vague, layout=(vague, None))
        parts = [part(p, whole, shape) for _ in range(2)]
        parts = [_made(p, f"memref.cast {x.name} : {x.type} to", like).name for x in parts]
        _made(p, f"arith.select {p.condition()}, {listed(parts)} :", like)


@step(1.5, outside_kernels)
def copy(p):
    """Into another buffer, which may be new."""
    source = p.view()
    target = p.view(lambda x: x.is_writable and x.root != source.root and x.rank == source.rank)
    if target and source.rank and p.chance(0.7):
        shape = list(map(min, source.shape, target.shape))
        source, target = part(p, source, shape), part(p, target, shape)
    else:
        p.scope.views.append(target := p.allocated(source.shape))
    if p.chance(0.3):
        operands = f"ins({source.name} : {source.type}) outs({target.name} : {target.type})"
        p.lines.append(f"linalg.copy {operands}")
    else:
        p.lines.append(f"memref.copy {source.name}, {target.name} : {source.type} to {target.type}")


@step(1, outside_kernels)
def fill(p):
    """A view, or new memory on the stack."""
    view = p.view(lambda view: view.is_writable)
    x = p.of_shape(None)
    if not view or p.chance(0.5):
        p.scope.views.append(view := p.allocated(p.shape(p.rng.randint(0, 2)), 0, "alloca"))
    p.lines.append(f"linalg.fill ins({x.name} : {x.type}) outs({view.name} : {view.type})")
