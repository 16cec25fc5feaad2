"""The text of a program as it is being written, and the values that are in scope.

The true sizes of a view are known here, also where its type hides them: a dynamic number is a
constant plus the argument `%z`, which is 0. The argument `%k` is any number from 0 to 7.
"""

import math
import random
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from generated.models.numbers import FLOATS, literal
from generated.text import listed

LOG_ROWS, LOG_WIDTH = 4, 256
MOST_LANES = 72


def shaped(shape, element):
    return "".join(f"{'?' if size is None else size}x" for size in shape) + element


def vector_type(shape, element):
    return f"vector<{shaped(shape, element)}>"


def product(*factors):
    """None stands for a number that a type does not give."""
    return 0 if 0 in factors else None if None in factors else math.prod(factors)


def row_major(sizes):
    return tuple(product(*sizes[dim + 1 :]) for dim in range(len(sizes)))


class Value(NamedTuple):
    """A vector, or without a shape a scalar."""

    name: str
    element: str
    shape: tuple | None = None

    @property
    def type(self):
        return self.element if self.shape is None else vector_type(self.shape, self.element)


@dataclass(frozen=True)
class View:
    name: str
    element: str
    shape: tuple
    sizes: tuple
    """`shape`, as far as the type gives it."""
    root: str
    """The buffer that it is a part of."""
    layout: tuple | None = None
    """The strides and the offset that the type gives, unless it is row-major."""
    is_writable: bool = True

    @property
    def rank(self):
        return len(self.shape)

    @property
    def strided(self):
        return self.layout or (row_major(self.sizes), 0)

    @property
    def has_rows(self):
        return self.strided[0][-1:] == (1,)

    @property
    def type(self):
        text = shaped(self.sizes, self.element)
        if self.layout:
            strides, offset = self.layout
            text += f", strided<[{listed(strides)}], offset: {offset}>".replace("None", "?")
        return f"memref<{text}>"

    @property
    def tensor_type(self):
        return f"tensor<{shaped(self.sizes, self.element)}>"


@dataclass
class Scope:
    views: list
    indices: list
    """Small, and not negative."""
    values: list = field(default_factory=list)
    depth: int = 0
    log_row: str | None = None
    """Inside a parallel loop, the row of the log that is this trip's alone."""
    is_kernel: bool = False


class Step(NamedTuple):
    write: Callable
    share: float
    suits: Callable


STEPS = []


def step(share, when=lambda p: True):
    """Add a step. It takes the program, and may do nothing if it finds no operands."""

    def register(write):
        STEPS.append(Step(write, share, when))
        return write

    return register


def outside_kernels(p):
    """For the ops that the CUDA back end refuses in a kernel."""
    return not p.scope.is_kernel


@dataclass
class Program:
    rng: random.Random
    element: str
    for_upstream: bool
    strays: float
    """The share of the places in memory that may be just out of range."""
    lines: list = field(default_factory=list)
    log: View | None = None
    scope: Scope | None = None
    names: int = 0

    @property
    def is_float(self):
        return self.element in FLOATS

    def chance(self, probability):
        return self.rng.random() < probability

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def recent(self, items):
        return next((x for x in reversed(items) if self.chance(0.5)), self.rng.choice(items))

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def emit(self, text):
        self.lines.append(f"{(name := self.name())} = {text}")
        return name

    def value(self, text, shape=None, element=None):
        """Add an op whose text ends just before its result's type."""
        value = Value("", element or self.element, None if shape is None else tuple(shape))
        return value._replace(name=self.emit(f"{text} {value.type}"))

    def keep(self, value):
        self.scope.values.append(value)
        return value

    def number(self, number, element=None):
        element = element or self.element
        return self.emit(f"arith.constant {literal(number, element)} : {element}")

    def hidden(self, number):
        return self.emit(f"arith.addi %z, {self.number(number, 'index')} : index")

    def index(self, bound):
        """An index below `bound`."""
        if self.chance(0.3):
            return self.number(self.rng.randrange(bound), "index")
        shift = self.number(self.rng.randrange(bound), "index")
        total = self.emit(f"arith.addi {self.recent(self.scope.indices)}, {shift} : index")
        return self.emit(f"arith.remui {total}, {self.number(bound, 'index')} : index")

    def start(self, bound, is_vector=False):
        """An index into memory. A vector may leave its view, and so race with another trip."""
        if not self.chance(self.strays) or (is_vector and self.scope.log_row):
            return self.index(bound)
        index, shift = self.index(bound + 1), self.number(self.chance(0.3) * -1, "index")
        return self.emit(f"arith.addi {index}, {shift} : index")

    def place(self, view, extent=()):
        """The view with indices from which a box of this extent fits in its last dimensions."""
        box = zip(view.shape, [1] * (view.rank - len(extent)) + list(extent), strict=True)
        return f"{view.name}[{listed(self.start(size - n + 1, bool(extent)) for size, n in box)}]"

    def condition(self):
        return self.emit(f"arith.cmpi eq, {self.index(2)}, %z : index")

    def allocated(self, shape, dynamic=0.25, op="alloc"):
        sizes = tuple(None if self.chance(dynamic) else size for size in shape)
        given = listed(self.hidden(n) for n, size in zip(shape, sizes, strict=True) if not size)
        view = View("", self.element, tuple(shape), sizes, "")
        name = self.emit(f"memref.{op}({given}) : {view.type}")
        return replace(view, name=name, root=name)

    def view(self, suits=lambda view: True):
        fitting = [view for view in self.scope.views if suits(view)]
        return self.recent(fitting) if fitting else None

    def shape(self, rank, room=MOST_LANES):
        shape = []
        for _ in range(rank):
            sizes = [n for n in (1, 2, 2, 3, 4, 4, 5, 8, 9, 16) if n * math.prod(shape) <= room]
            shape.append(self.rng.choice(sizes))
        return tuple(self.shuffled(shape))

    def of_shape(self, shape):
        """A value of the program's element type: one in scope, or else one made from memory."""
        shape = None if shape is None else tuple(shape)
        same = [v for v in self.scope.values if (v.shape, v.element) == (shape, self.element)]
        if same and self.chance(0.7):
            return self.recent(same)
        if shape is None:
            view = self.view()
            return Value(self.emit(f"memref.load {self.place(view)} : {view.type}"), self.element)
        numbers = [literal(self.rng.randint(-9, 9), self.element) for _ in range(math.prod(shape))]
        for size in reversed(shape):
            numbers = [f"[{listed(numbers[i : i + size])}]" for i in range(0, len(numbers), size)]
        table = self.value(f"arith.constant dense<{numbers[0]}> :", shape)
        if self.chance(0.15):
            return table
        return self.arithmetic("add", table, self.spread(self.of_shape(None), shape))

    def vector(self, *ranks):
        mine = [v for v in self.scope.values if v.element == self.element and v.shape]
        fitting = [v for v in mine if len(v.shape) in ranks]
        if fitting and self.chance(0.8):
            return self.recent(fitting)
        return self.of_shape(self.shape(self.rng.choice(ranks)))

    def mask(self, shape):
        if (choice := self.rng.randrange(4)) == 0:
            sizes = [self.rng.randint(1, size) for size in shape]
            return self.value(f"vector.constant_mask {sizes} :", shape, "i1")
        if choice == 1:
            a, b = self.of_shape(shape), self.of_shape(shape)
            test = "cmpf olt" if self.is_float else "cmpi slt"
            return Value(self.emit(f"arith.{test}, {a.name}, {b.name} : {a.type}"), "i1", a.shape)
        bounds = listed(self.index(size + 2) for size in shape)
        return self.value(f"vector.create_mask {bounds} :", shape, "i1")

    def spread(self, x, shape):
        return self.value(f"vector.broadcast {x.name} : {x.type} to", shape, x.element)

    def arithmetic(self, op, a, b):
        kind = "f" if a.element in FLOATS else "i"
        return self.value(f"arith.{op}{kind} {a.name}, {b.name} :", a.shape, a.element)

    def steps(self, count):
        """Take some steps, and log the values that they make."""
        known = len(self.scope.values)
        for _ in range(count):
            fitting = [each for each in STEPS if each.suits(self)]
            self.rng.choices(fitting, [each.share for each in fitting])[0].write(self)
        for value in self.scope.values[known:]:
            if value.element == self.element:
                self.record(value)

    def record(self, value):
        """Fold a value into the log, so that the order of the records shows too."""
        count, log = math.prod(value.shape or ()), self.log
        if value.shape is None:
            value = self.spread(value, (1,))
        elif len(value.shape) != 1:
            value = self.value(f"vector.shape_cast {value.name} : {value.type} to", (count,))
        start = self.number(self.rng.randint(0, LOG_WIDTH - count), "index")
        place = f"{log.name}[{self.scope.log_row or '%z'}, {start}] : {log.type},"
        total = self.arithmetic("sub", value, self.value(f"vector.load {place}", (count,)))
        self.lines.append(f"vector.store {total.name}, {place} {total.type}")

    @contextmanager
    def region(self, indices=(), values=(), **changes):
        outer = self.scope
        inner = Scope([*outer.views], [*outer.indices, *indices], [*outer.values, *values])
        inherited = {"log_row": outer.log_row, "is_kernel": outer.is_kernel}
        self.scope = replace(inner, depth=outer.depth + 1, **inherited | changes)
        yield
        self.scope = outer
