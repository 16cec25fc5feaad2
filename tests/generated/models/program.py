"""The text of a random program as it is being written, with what is known of each tensor.

Floats start as small whole numbers, and each tensor has a bound on its magnitude. While that is
within what its type holds exactly, no order of summation can change a bit of it. So even code that
reassociates is compared exactly, unless the tensor has an `error`.
"""

import math
import random
from dataclasses import dataclass, field, replace

import numpy as np

from generated.models.numbers import FLOATS, Numbers, literal, width
from generated.text import declared, listed, typed

SMALL = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8]
MEDIUM = [9, 11, 12, 13, 15, 16, 17, 23, 24, 31, 32, 33, 48, 63, 64, 65]
LARGE = [67, 96, 127, 128, 129, 191, 256, 257, 384, 513, 1031, 4099]
HUGE = [8192, 20_000, 70_001]


@dataclass(frozen=True)
class Size:
    count: int
    value: str | None = None
    """The SSA value that holds it, if it is dynamic."""

    def __str__(self):
        return self.value or str(self.count)


@dataclass(frozen=True)
class Tensor:
    name: str
    sizes: tuple[Size, ...]
    element: str
    bound: float = 2
    error: float = 0
    """How far rounding may have moved an element, as a share of the bound."""

    @property
    def shape(self):
        return tuple(size.count for size in self.sizes)

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def is_float(self):
        return self.element in FLOATS

    @property
    def is_static(self):
        return not any(size.value for size in self.sizes)

    @property
    def type(self):
        dims = "".join("?x" if size.value else f"{size.count}x" for size in self.sizes)
        return f"tensor<{dims}{self.element}>"


def dims(positions):
    return [f"d{position}" for position in positions]


def affine_map(loops, results):
    return f"affine_map<({listed(dims(range(loops)))}) -> ({listed(results)})>"


@dataclass
class Program:
    rng: random.Random
    most_elements: int
    dynamic_share: float
    element: str
    numbers: Numbers
    patterns: float
    steps: list
    """The kinds of step that it is made of."""
    counts: list = field(default_factory=list)
    """If there are any, the only sizes that it draws, so that its tensors fit each other."""
    chained: float = 0.75
    """How often a step takes the latest tensor that suits it."""
    lines: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    arguments: list[tuple[Tensor, np.ndarray]] = field(default_factory=list)
    made: list[Tensor] = field(default_factory=list)
    """The tensors that are in scope, oldest first."""
    used: set[str] = field(default_factory=set)
    depth: int = 0
    """How many loops, branches and calls lie round the next line."""
    names: int = 0

    def chance(self, probability):
        return self.rng.random() < probability

    def shuffled(self, items, probability=1.0):
        items = list(items)
        return self.rng.sample(items, len(items)) if self.chance(probability) else items

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def emit(self, text):
        self.lines.append(f"{(name := self.name())} = {text}")
        return name

    def constant(self, number, element):
        return self.emit(f"arith.constant {literal(number, element)} : {element}")

    def scalar(self, op, element, *operands):
        """An op on values of one type. A number among them becomes a constant."""
        values = [x if isinstance(x, str) else self.constant(x, element) for x in operands]
        return self.emit(f"{op if '.' in op else f'arith.{op}'} {listed(values)} : {element}")

    def converted(self, scalar, source, target):
        if source == target:
            return scalar
        pair = {source, target}
        if pair == {"f16", "bf16"} or ("index" in pair and pair & set(FLOATS)):
            via = "i64" if "index" in pair else "f32"
            return self.converted(self.converted(scalar, source, via), via, target)
        widens, sign = width(source) < width(target), "ui" if source == "i1" else "si"
        op = {
            (True, True): "extf" if widens else "truncf",
            (True, False): "fptosi",
            (False, True): f"{sign}tofp",
            (False, False): f"ext{sign}" if widens else "trunci",
        }[source in FLOATS, target in FLOATS]
        op = "index_cast" if "index" in pair else op
        return self.emit(f"arith.{op} {scalar} : {source} to {target}")

    def count(self, room, least=0):
        """A size of at most `room`, which is now and then 0."""
        if self.counts:
            return self.rng.choice([n for n in self.counts if n <= room] or [1])
        if not least and self.chance(0.015):
            return 0
        kinds = [[n for n in kind if n <= room] for kind in (SMALL, MEDIUM, LARGE)]
        return self.rng.choice(self.rng.choice([kind for kind in kinds if kind] or [[1]]))

    def size(self, count):
        """A size that no operand has yet. A dynamic one is passed as an argument's dimension."""
        if not self.chance(self.dynamic_share):
            return Size(count)
        holder = self.argument([Size(count, "?")], "i8")
        return Size(count, self.emit(f"tensor.dim {holder.name}, %c0 : {holder.type}"))

    def sizes(self, rank, room=None, least=0):
        counts, room = [], room or self.most_elements
        for _ in range(rank):
            counts.append(self.count(room // max(math.prod(counts), 1), least))
        self.rng.shuffle(counts)
        return [self.size(count) for count in counts]

    def index(self, size):
        return size.value or self.constant(size.count, "index")

    def computed(self, count, expression, *sizes):
        """A size that is an affine function of others, which it calls d0, d1 and so on."""
        if not any(size.value for size in sizes):
            return Size(count)
        values = listed(map(self.index, sizes))
        return Size(
            count, self.emit(f"affine.apply {affine_map(len(sizes), [expression])}({values})")
        )

    def argument(self, sizes, element, data=None):
        tensor = Tensor(self.name(), tuple(sizes), element)
        data = self.numbers.draw(self.rng, tensor.shape, element) if data is None else data
        self.arguments.append((tensor, data))
        return tensor

    def fresh(self, sizes, element, constant=0.5, data=None):
        """Constant weights, with that probability if they can be; or else a new argument."""
        tensor = Tensor("", tuple(sizes), element)
        is_odd = not tensor.is_static or 0 in tensor.shape or element in ("i1", "i4")
        if is_odd or not self.chance(constant):
            return self.argument(sizes, element, data)
        if data is None:
            data = self.numbers.draw(self.rng, tensor.shape if self.chance(0.9) else (), element)
        text = f'arith.constant dense<"0x{data.tobytes().hex()}"> : {tensor.type}'
        return replace(tensor, name=self.emit(text))

    def keep(self, tensor, *operands):
        """Record a new tensor, and those that it was made of."""
        self.used.update(operand.name for operand in operands)
        self.made.append(tensor)
        return tensor

    def op(self, text, like, *operands):
        """Add an op whose text ends just before its result's type."""
        return self.keep(replace(like, name=self.emit(f"{text} {like.type}")), *operands)

    def named(self, op, inputs, out, bound, error=0, rest=None):
        """A named linalg op. `rest` follows its operands, in place of its result's type."""
        ending = f"-> {out.type}" if rest is None else rest
        name = self.emit(f"linalg.{op} ins({typed(inputs)}) outs({typed([out])}) {ending}")
        error = max(error, *(tensor.error for tensor in (*inputs, out)))
        return self.keep(replace(out, name=name, bound=bound, error=error), *inputs, out)

    def empty(self, sizes, element):
        tensor = Tensor("", tuple(sizes), element, 0)
        values = listed(size.value for size in sizes if size.value)
        return replace(tensor, name=self.emit(f"tensor.empty({values}) : {tensor.type}"))

    def filled(self, sizes, element, number):
        empty, scalar = self.empty(sizes, element), self.constant(number, element)
        text = f"linalg.fill ins({scalar} : {element}) outs({typed([empty])}) -> {empty.type}"
        return replace(empty, name=self.emit(text), bound=abs(number))

    def generic(self, loops, inputs, outputs, body, bound, error=0):
        """Operands come with their maps' results. `body` turns scalars into those to yield."""
        tensors = [tensor for tensor, _ in inputs + outputs]
        maps = listed(affine_map(loops, results) for _, results in inputs + outputs)
        kinds = ['"parallel"' if d in outputs[0][1] else '"reduction"' for d in dims(range(loops))]
        ins = f"ins({typed(tensors[: len(inputs)])})" if inputs else ""
        outs, scalars = tensors[len(inputs) :], [self.name() for _ in tensors]
        error = max(error, *(tensor.error for tensor in tensors))
        results = [replace(out, name=self.name(), bound=bound, error=error) for out in outs]
        self.lines += [
            f"{listed(t.name for t in results)} = linalg.generic {{indexing_maps = [{maps}],"
            f" iterator_types = [{listed(kinds)}]}} {ins} outs({typed(outs)}) {{",
            f"^bb0({listed(f'{x}: {t.element}' for x, t in zip(scalars, tensors, strict=True))}):",
        ]
        yielded = f"linalg.yield {listed(body(*scalars))} : {listed(t.element for t in outs)}"
        self.lines += [yielded, f"}} -> ({listed(t.type for t in outs)})"]
        for result in results:
            self.keep(result, *tensors)
        return results[0]

    def mapped(self, x, body, bound, element=None, others=(), error=0):
        """Apply `body` to each element of `x`, and to those of `others` that their maps pick."""
        each = dims(range(x.rank))
        out = self.empty(x.sizes, element or x.element)
        return self.generic(
            x.rank, [(x, each), *others], [(out, each)], lambda *s: [body(*s[:-1])], bound, error
        )

    def combined(self, op, x, other, bound, error=0):
        """A binary op on `x` and a tensor that comes with its map."""
        return self.mapped(
            x, lambda a, b: self.scalar(op, x.element, a, b), bound, others=[other], error=error
        )

    def scaled(self, x, limit):
        """`x` times a power of two that brings it within `limit`."""
        factor = 2.0 ** -math.ceil(math.log2(max(x.bound / limit, 1)))
        return self.mapped(x, lambda a: self.scalar("mulf", x.element, a, factor), limit)

    def shrunk(self, x, limit):
        """`x`, brought within `limit` if it is a float that exceeds it, without rounding."""
        if not x.is_float or x.bound <= limit:
            return x
        if x.error:
            return self.scaled(x, 2)
        e = x.element

        def modulo(a):
            whole = self.scalar("math.floor", e, self.scalar("divf", e, a, 4))
            return self.scalar("subf", e, a, self.scalar("mulf", e, whole, 4))

        return self.mapped(x, modulo, 4)

    def function(self, head, parameters, results):
        """The lines so far, as a function."""
        first = (
            f"func.func {head}({declared(parameters)}) -> ({listed(t.type for t in results)}) {{"
        )
        body = ["%c0 = arith.constant 0 : index", *self.lines, f"return {typed(results)}"]
        self.functions.append("\n  ".join([first, *body]) + "\n}\n")
