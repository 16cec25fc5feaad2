"""The values of the programs, and the scopes that hold them.

The writer knows the true shape of each tensor, also where its type hides it: a dynamic size is a
constant plus the argument `%z`.
"""

import random
from typing import NamedTuple

from generated.text import listed

SHAPES = [(4,), (8,), (2,), (4, 4), (2, 4), (4, 2)]
LARGEST = 32


class Kind(NamedTuple):
    """If `dynamic`, the type does not give the first size."""

    shape: tuple
    dynamic: bool = False

    def __str__(self):
        sizes = ["?", *self.shape[1:]] if self.dynamic else self.shape
        return f"tensor<{''.join(f'{size}x' for size in sizes)}i32>"

    @property
    def memref(self):
        strides = listed("?" * len(self.shape))
        return f"memref{str(self)[6:-1]}, strided<[{strides}], offset: ?>>"


class Tensor(NamedTuple):
    name: str
    kind: Kind

    @property
    def shape(self):
        return self.kind.shape

    @property
    def type(self):
        return self.kind

    def __str__(self):
        return self.name


class Scope:
    """The values that may be used. `empties` are undefined, so they are only overwritten.

    `buffers` are memrefs, each with the kind of the tensor that it was made from.
    """

    def __init__(self, tensors, empties=(), scalars=("%seven",), indices=("%k",), depth=0):
        self.tensors, self.empties = list(tensors), list(empties)
        self.scalars, self.indices, self.depth = list(scalars), list(indices), depth
        self.buffers = []

    def inner(self, tensors=(), indices=()):
        tensors, indices = [*self.tensors, *tensors], [*self.indices, *indices]
        inner = Scope(tensors, self.empties, self.scalars, indices, self.depth + 1)
        inner.buffers += self.buffers
        return inner


class Values:
    """Writes lines, and picks or makes the values that they need."""

    def __init__(self, seed):
        self.random, self.lines, self.count = random.Random(seed), [], 0
        self.preamble = {}
        """The values that the current function defines first."""
        self.shapes = self.random.sample(SHAPES, self.random.randint(1, 3))
        self.dynamic_share = self.random.choice([0, 0, 0.3, 1])
        # Picking old values makes conflicts; picking new ones makes long in-place chains.
        self.recency = self.random.choice([0.2, 0.5, 0.8])

    def chance(self, probability):
        return self.random.random() < probability

    def recent(self, values):
        newest = (value for value in reversed(values) if self.chance(self.recency))
        return next(newest, None) or self.random.choice(values)

    def name(self, sigil="%"):
        self.count += 1
        return f"{sigil}v{self.count}"

    def emit(self, line):
        self.lines.append(line)

    def value(self, line):
        self.emit(f"{(name := self.name())} = {line}")
        return name

    def fresh(self, kinds):
        return [Tensor(self.name(), kind) for kind in kinds]

    def results(self, line, kinds):
        self.emit(f"{listed(tensors := self.fresh(kinds))} = {line}")
        return tensors

    def tensor(self, line, kind):
        return self.results(line, [kind])[0]

    def kind(self, shape=None):
        shape = self.random.choice(self.shapes) if shape is None else tuple(shape)
        return Kind(shape, self.chance(self.dynamic_share))

    def constant(self, number):
        self.preamble.setdefault(f"%c{number}", f"arith.constant {number} : index")
        return f"%c{number}"

    def size(self, number):
        self.preamble.setdefault(f"%n{number}", f"arith.addi %z, {self.constant(number)} : index")
        return f"%n{number}"

    def index(self, scope, bound):
        """An index below `bound`."""
        if self.chance(0.3):
            return self.constant(self.random.randrange(bound))
        total = self.recent(scope.indices)
        if self.chance(0.4):
            total = self.value(f"arith.addi {total}, {self.constant(bound // 2)} : index")
        return self.value(f"arith.remui {total}, {self.constant(bound)} : index")

    def position(self, scope, tensor):
        return listed(self.index(scope, size) for size in tensor.shape)

    def condition(self, scope):
        return self.value(f"arith.cmpi eq, {self.index(scope, 2)}, %z : index")

    def scalar(self, scope):
        if self.chance(0.3):
            return self.value(f"arith.constant {self.random.randrange(-9, 99)} : i32")
        return self.recent(scope.scalars)

    def empty(self, scope, kind):
        if (same := [e for e in scope.empties if e.kind == kind]) and self.chance(0.5):
            return self.random.choice(same)
        size = self.size(kind.shape[0]) if kind.dynamic else ""
        op = "bufferization.alloc_tensor" if self.chance(0.1) else "tensor.empty"
        scope.empties.append(self.tensor(f"{op}({size}) : {kind}", kind))
        return scope.empties[-1]

    def cast(self, tensor, kind):
        if tensor.kind == kind:
            return tensor
        return self.tensor(f"tensor.cast {tensor} : {tensor.kind} to {kind}", kind)

    def box(self, scope, whole, part, rank_reduced=False):
        """A slice of `whole` with the sizes of the kind `part`, as the slice ops spell it."""
        offsets, strides = [], []
        shape = (1, *part.shape) if rank_reduced else part.shape
        for length, size in zip(whole.shape, shape, strict=True):
            strides.append(2 if 2 * size <= length + 1 and self.chance(0.15) else 1)
            room = length - (size - 1) * strides[-1]
            static = self.random.choice([0, room - 1, self.random.randrange(room)])
            offsets.append(self.index(scope, room) if self.chance(0.3) else static)
        sizes = list(shape)
        if part.dynamic:
            sizes[rank_reduced] = self.size(part.shape[0])
        return f"[{listed(offsets)}] [{listed(sizes)}] [{listed(strides)}]"

    def part(self, scope, whole):
        """The kind and the place of some slice of `whole`."""
        sizes = [self.random.choice([n, max(n // 2, 1), max(n - 1, 1)]) for n in whole.shape]
        reduced = len(sizes) == 2 and sizes[1] > 1 and self.chance(0.3)
        kind = self.kind(sizes[reduced:])
        return kind, self.box(scope, whole, kind, reduced)

    def extract_slice(self, whole, kind, box):
        return self.tensor(f"tensor.extract_slice {whole}{box} : {whole.kind} to {kind}", kind)

    def insert_slice(self, part, whole, box):
        line = f"tensor.insert_slice {part} into {whole}{box} : {part.kind} into {whole.kind}"
        return self.tensor(line, whole.kind)

    def any(self, scope):
        return self.recent(scope.tensors)

    def of_kind(self, scope, kind):
        """A defined tensor: one that is in scope, a slice of one, or else a new one."""
        same = [t for t in scope.tensors if t.shape == kind.shape]
        larger = [
            t
            for t in scope.tensors
            if len(t.shape) == len(kind.shape) and all(map(int.__ge__, t.shape, kind.shape))
        ]
        if same and self.chance(0.85):
            return self.cast(self.recent(same), kind)
        if larger:
            whole = self.recent(larger)
            return self.extract_slice(whole, kind, self.box(scope, whole, kind))
        return self.cast(self.literal(kind.shape), kind)

    def literal(self, shape):
        def nested(sizes):
            if not sizes:
                return self.random.randrange(100)
            return f"[{listed(nested(sizes[1:]) for _ in range(sizes[0]))}]"

        kind = Kind(shape)
        value = nested(() if self.chance(0.2) else shape)
        return self.tensor(f"arith.constant dense<{value}> : {kind}", kind)

    def destination(self, scope, kind):
        return self.empty(scope, kind) if self.chance(0.4) else self.of_kind(scope, kind)

    def mixed(self, scalars):
        """A scalar that depends on each of these, and on their order."""
        total, *rest = scalars or ["%seven"]
        for scalar in rest or ["%seven"]:
            scaled = self.value(f"arith.muli {total}, %seven : i32")
            total = self.value(f"arith.addi {scaled}, {scalar} : i32")
        return total
