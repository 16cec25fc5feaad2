"""The text being written, the values in scope, and the table of steps.

A buffer's name says who may touch it. Nothing writes `%input...`, one thread has `%own...`, and
all threads share `%board...`. `schedules` relies on that.
"""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass, field, fields

THREADS, WIDTH = 4, 8
ROW = f"memref<{WIDTH}xi32, strided<[1], offset: ?>>"
BUFFER, TENSOR = f"memref<{THREADS}x{WIDTH}xi32>", f"tensor<{THREADS}x{WIDTH}xi32>"
STEPS = {}


def step(weight, when=lambda p: True):
    def register(function):
        STEPS[function] = weight, when
        return function

    return register


@dataclass
class Scope:
    scalars: list = field(default_factory=list)
    """Of `i32`."""
    indices: list = field(default_factory=list)
    """Below `WIDTH`, as are the uniform ones."""
    uniform: list = field(default_factory=list)
    """Indices that all threads agree on."""
    inputs: list = field(default_factory=list)
    owned: list = field(default_factory=list)
    tensors: list = field(default_factory=list)
    boards: list = field(default_factory=list)
    exact: list = field(default_factory=list)
    """Pairs of a view with an element for each trip of a loop, and the number of this trip."""

    def copy(self):
        return Scope(*(list(getattr(self, each.name)) for each in fields(self)))


class Program:
    def __init__(self, rng):
        self.rng, self.constants, self._names = rng, {}, itertools.count()
        self.scope, self.lines, self._unsummed = Scope(uniform=["%n"], tensors=["%t"]), [], []
        self.inner = []
        """The lines of the region that ended last."""
        self.depth = 0
        self.tiles = None
        """The workgroup buffers. Outside a launch, and where threads may part, there is no list."""
        self.pending = {}
        """For each board, whether threads have been "reading" or "writing" since a barrier."""
        self.weights = {each: STEPS[each][0] * rng.choice([0.01, 1, 1, 2]) for each in STEPS}

    def name(self, kind="v"):
        return f"%{kind}_{next(self._names)}"

    def add(self, line):
        self.lines.append(line)

    def emit(self, op, kind="v"):
        self.add(f"{(name := self.name(kind))} = {op}")
        return name

    def number(self, number, type="index"):
        name = f"%c{number}_{type}"
        self.constants[name] = f"{name} = arith.constant {number} : {type}"
        return name

    def apply(self, op, x, y, type="index"):
        return self.emit(f"arith.{op} {x}, {y} : {type}")

    def cast(self, value, source, target):
        return (
            value
            if source == target
            else self.emit(f"arith.index_castui {value} : {source} to {target}")
        )

    def recent(self, values):
        return self.rng.choice(values[-3:] if self.rng.random() < 0.6 else values)

    def keep(self, scalar):
        self.scope.scalars.append(scalar)
        self._unsummed.append(scalar)

    def scalar(self):
        return self.recent(self.scope.scalars or [self.number(5, "i32")])

    def index(self, below=WIDTH):
        if self.rng.random() < 0.15:
            return self.number(self.rng.randrange(below))
        index = self.recent(self.scope.uniform + self.scope.indices)
        return index if below == WIDTH else self.apply("remui", index, self.number(below))

    def condition(self, is_uniform=False):
        index = self.recent(self.scope.uniform) if is_uniform else self.index()
        test = self.rng.choice(["ult", "ne", "uge"])
        return self.emit(
            f"arith.cmpi {test}, {index}, {self.number(self.rng.randint(1, 4))} : index"
        )

    def checksum(self, total):
        """Of the scalars that this region has made, in their order."""
        for scalar in self._unsummed or [self.scalar()]:
            total = self.apply(
                "addi", self.apply("muli", total, self.number(3, "i32"), "i32"), scalar, "i32"
            )
        return total

    def steps(self, count):
        for _ in range(count):
            fitting = [each for each, (_, when) in STEPS.items() if when(self)]
            self.rng.choices(fitting, [self.weights[each] for each in fitting])[0](self)

    @contextmanager
    def region(self):
        outer = self.scope, self.lines, self._unsummed, self.tiles
        self.scope, self.lines, self._unsummed = self.scope.copy(), [], []
        self.depth += 1
        yield
        self.depth -= 1
        self.inner = self.lines
        self.scope, self.lines, self._unsummed, self.tiles = outer

    def braced(self):
        return "\n".join(["{", *self.inner, "}"])
