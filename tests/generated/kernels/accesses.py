"""Steps that move scalars and vectors to and from memory."""

from generated.kernels.program import MOST_LANES, Value, outside_kernels, product, step, vector_type
from generated.text import listed


def _is_writable(view):
    return view.is_writable


@step(2)
def store(p):
    if view := p.view(_is_writable):
        x = p.arithmetic(p.rng.choice(["add", "sub"]), p.of_shape(None), p.of_shape(None))
        p.lines.append(f"memref.store {x.name}, {p.place(view)} : {view.type}")


@step(0.5, lambda p: p.element in ("i32", "i64"))
def atomic(p):
    if view := p.view(_is_writable):
        kind = p.rng.choice(["addi", "assign", "maxs", "minu", "ori", "andi"])
        head = f"memref.atomic_rmw {kind} {p.of_shape(None).name}, {p.place(view)}"
        p.keep(p.value(f"{head} : ({p.element}, {view.type}) ->"))


def _box(p, view, rank):
    """The shape of a vector that fits in the last dimensions of a view."""
    shape = []
    for size in reversed(view.shape[-rank:]):
        shape.insert(0, p.rng.randint(1, min(size, MOST_LANES // product(*shape))))
    return tuple(shape)


@step(2)
def load_or_store(p):
    if not (view := p.view(lambda view: view.has_rows)):
        return
    shape = _box(p, view, 1 if p.for_upstream else p.rng.randint(1, view.rank))
    place = f"{p.place(view, shape)} : {view.type},"
    if view.is_writable and p.chance(0.5):
        x = p.of_shape(shape)
        p.lines.append(f"vector.store {x.name}, {place} {x.type}")
    else:
        p.keep(p.value(f"vector.load {place}", shape))


@step(1.5, outside_kernels)
def under_a_mask(p):
    if not (view := p.view(lambda view: view.has_rows)):
        return
    x = p.of_shape(_box(p, view, 1))
    mask, place = p.mask(x.shape), p.place(view, x.shape)
    rest = f"{place}, {mask.name}, {x.name} : {view.type}, {mask.type}, {x.type}"
    if view.is_writable and p.chance(0.5):
        p.lines.append(f"vector.{p.rng.choice(['maskedstore', 'compressstore'])} {rest}")
    else:
        p.keep(p.value(f"vector.{p.rng.choice(['maskedload', 'expandload'])} {rest} into", x.shape))


@step(1, outside_kernels)
def gather_or_scatter(p):
    if not (view := p.view(lambda view: view.has_rows)):
        return
    (count,), (reach,) = _box(p, view, 1), _box(p, view, 1)
    reach = max(reach, count)
    picked, kind = p.rng.sample(range(reach), count), p.rng.choice(["index", "i32", "i16"])
    lanes = p.value(f"arith.constant dense<{picked}> :", (count,), kind)
    x, mask = p.of_shape((count,)), p.mask((count,))
    rest = f"{p.place(view, [reach])} [{lanes.name}], {mask.name}, {x.name}"
    rest += f" : {view.type}, {lanes.type}, {mask.type}, {x.type}"
    if view.is_writable and p.chance(0.5):
        p.lines.append(f"vector.scatter {rest}")
    else:
        p.keep(p.value(f"vector.gather {rest} into", x.shape))


@step(5)
def transfer(p):
    """With any permutation, with broadcasts and masks, and past the end."""
    if not (view := p.view(lambda view: view.rank and (view.has_rows or not p.for_upstream))):
        return
    writes = view.is_writable and p.chance(0.45)
    dims = sorted(p.rng.sample(range(view.rank), p.rng.randint(1, view.rank)))
    dims = list(range(view.rank - len(dims), view.rank)) if p.chance(0.5) else dims
    extent = dict(zip(dims, p.shape(len(dims), MOST_LANES // 3), strict=True))
    inside = {
        dim: extent.get(dim, 1) <= size and p.chance(0.6) for dim, size in enumerate(view.shape)
    }
    starts = [
        p.start(size - (extent.get(dim, 1) - 1) * inside[dim], is_vector=True)
        for dim, size in enumerate(view.shape)
    ]
    # A mask has the transferred dimensions in the order of memory.
    mask = f", {p.mask(tuple(extent.values())).name}" if p.chance(0.35) else ""
    dims = p.shuffled(dims) if p.chance(0.4) else dims
    if not writes and p.chance(0.2):
        dims.insert(p.rng.randint(0, len(dims)), None)
    shape = [extent.get(dim, 3) for dim in dims]
    results = listed(0 if dim is None else f"d{dim}" for dim in dims)
    loops = listed(f"d{dim}" for dim in range(view.rank))
    bounds = listed(str(inside.get(dim, True)).lower() for dim in dims)
    how = f"{{in_bounds = [{bounds}], permutation_map = affine_map<({loops}) -> ({results})>}}"
    place, type = f"{view.name}[{listed(starts)}]", vector_type(shape, p.element)
    if writes:
        x = p.of_shape(shape)
        p.lines.append(f"vector.transfer_write {x.name}, {place}{mask} {how} : {type}, {view.type}")
    else:
        text = f"vector.transfer_read {place}, {p.of_shape(None).name}{mask} {how}"
        p.keep(Value(p.emit(f"{text} : {view.type}, {type}"), p.element, tuple(shape)))
