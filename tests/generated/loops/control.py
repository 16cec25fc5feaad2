"""Loops with any bounds and carried values, and branches."""

from generated.loops import accesses, threads
from generated.loops.program import ROW, TENSOR, WIDTH, step
from generated.text import listed

_DEEPEST = 3
_WIDTHS = {"index": 64, "i8": 8, "i32": 32, "i64": 64}
_CARRIED = {
    "scalars": "i32",
    "indices": "index",
    "uniform": "index",
    "inputs": ROW,
    "owned": ROW,
    "tensors": TENSOR,
}
_NAMES = {"inputs": "input", "owned": "own"}


class _Bounds:
    """For fewer than `WIDTH` trips. They may touch either end of their type's range."""

    def __init__(self, p):
        rng, self._p = p.rng, p
        self.type, self.is_unsigned = rng.choice(["index", *_WIDTHS]), rng.random() < 0.15
        self._half = 2 ** (_WIDTHS[self.type] - 1)
        step, known = rng.choice([1, 1, 2, 3, 25]), rng.choice([None, None, rng.randrange(WIDTH)])
        if rng.random() < 0.05:
            step = self._half // 4
        slack, least = rng.randrange(step), 0 if self.is_unsigned else -self._half
        first, last = least + slack, least + 2 * self._half - 1 + slack - (WIDTH - 1) * step
        lower = min(max(rng.choice([0, 0, 0, 3, -5, first, last]), first), last)
        self.lower, self.step = self._maybe_hidden(lower), self._maybe_hidden(step)
        if known is None:
            self.trips = p.recent(p.scope.uniform)
            span = p.apply("muli", p.cast(self.trips, "index", self.type), self.step, self.type)
            self.upper = p.apply("addi", span, self._number(lower - slack), self.type)
        else:
            self.trips, self.upper = p.number(known), self._number(lower + known * step - slack)

    def _number(self, number):
        return self._p.number((number + self._half) % (2 * self._half) - self._half, self.type)

    def _maybe_hidden(self, number):
        p, constant = self._p, self._number(number)
        if p.rng.random() < 0.7:
            return constant
        return p.apply("addi", constant, p.cast("%z", "index", self.type), self.type)

    def trip(self, counter):
        p, type = self._p, self.type
        passed = p.apply("subi", counter, self.lower, type)
        return p.cast(p.apply("divui", passed, self.step, type), type, "index")

    def head(self, counter):
        sign = "unsigned" * self.is_unsigned
        return f"scf.for {sign} {counter} = {self.lower} to {self.upper} step {self.step}"


def _any(p, kind):
    return p.scalar() if kind == "scalars" else p.recent(getattr(p.scope, kind))


@step(0.7, when=lambda p: p.depth < _DEEPEST)
def loop(p):
    rng, bounds, counter = p.rng, _Bounds(p), p.name("i")
    whole = f"{p.recent(p.scope.inputs)}[0] [{bounds.trips}] [1]"
    exact = p.emit(f"memref.subview {whole} : {ROW} to {accesses.EXACT}", "input")
    kinds = rng.choices(
        list(_CARRIED), [4, 2, 1, 1, 1, accesses.is_on_the_host(p)], k=rng.randint(0, 3)
    )
    total, count = p.name("total"), p.name("count")
    names = [p.name(_NAMES.get(kind, "v")) for kind in kinds]
    inits = [p.scalar(), p.number(0), *(_any(p, kind) for kind in kinds)]
    with threads.repeatable(p) as settle, p.region():
        for kind, name in zip(kinds, names, strict=True):
            getattr(p.scope, kind).append(name)
        trip = count if rng.random() < 0.3 else bounds.trip(counter)
        p.scope.uniform.append(trip)
        p.scope.exact.append((exact, trip))
        p.scope.scalars += [total] * (rng.random() < 0.2)
        if p.tiles is not None and rng.random() < 0.7:
            p.steps(rng.choice([0, 0, 1, 2]))
            threads.pass_tiles(p)
        else:
            rng.choice([accesses.load, accesses.load_vector])(p)
        p.steps(rng.randint(1, 4))
        settle()
        following = [_any(p, kind) for kind in kinds]
        following[:0] = p.checksum(total), p.apply("addi", count, p.number(1))
        types = listed(["i32", "index", *map(_CARRIED.get, kinds)])
        p.add(f"scf.yield {listed(following)} : {types}")
    carried = listed(f"{x} = {y}" for x, y in zip([total, count, *names], inits, strict=True))
    results = [p.name(), p.name(), *(p.name(_NAMES.get(kind, "v")) for kind in kinds)]
    counted = "" if bounds.type == "index" else f": {bounds.type}"
    head = f"{bounds.head(counter)} iter_args({carried}) -> ({types}) {counted}"
    p.add(f"{listed(results)} = {head} {p.braced()}")
    for kind, result in zip(["scalars", "uniform", *kinds], results, strict=True):
        getattr(p.scope, kind).append(result)
        if _CARRIED[kind] in ("i32", "index"):
            p.keep(result if kind == "scalars" else p.cast(result, "index", "i32"))


@step(1.5, when=lambda p: p.depth <= _DEEPEST)
def branch(p):
    is_uniform = p.rng.random() < 0.5
    condition, arms = p.condition(is_uniform), []
    with threads.repeatable(p) as settle:
        before = dict(p.pending)
        for count in p.rng.randint(1, 2), p.rng.randint(0, 1):
            with p.region():
                p.tiles, p.pending = p.tiles if is_uniform else None, dict(before)
                p.steps(count)
                settle()
                p.add(f"scf.yield {p.checksum(p.number(1, 'i32'))} : i32")
            arms.append(p.braced())
    p.keep(p.emit(f"scf.if {condition} -> i32 {' else '.join(arms)}"))
