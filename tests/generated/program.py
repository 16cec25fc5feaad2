"""The text of a random program as it is being written, with what is known of each tensor.

Floats start as small whole numbers, and each tensor has a bound on its magnitude. While that is
within what its type holds exactly, no order of summation can change a bit of it. So even code that
reassociates is compared exactly, unless the tensor is `rounded`.
"""

import math
import random
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
}
EXACT_UP_TO = {"f16": 2**11, "bf16": 2**8, "f32": 2**24, "f64": 2**53}
SMALL = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8]
MEDIUM = [9, 11, 12, 13, 15, 16, 17, 23, 24, 31, 32, 33, 48, 63, 64, 65]
LARGE = [67, 96, 127, 128, 129, 191, 256, 257, 384, 513, 1031]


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
    rounded: bool = False

    @property
    def shape(self):
        return tuple(size.count for size in self.sizes)

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def is_float(self):
        return self.element in EXACT_UP_TO

    @property
    def type(self):
        dims = "".join("?x" if size.value else f"{size.count}x" for size in self.sizes)
        return f"tensor<{dims}{self.element}>"


def listed(items):
    return ", ".join(map(str, items))


def typed(tensors):
    return f"{listed(t.name for t in tensors)} : {listed(t.type for t in tensors)}"


def dims(positions):
    return [f"d{position}" for position in positions]


@dataclass
class Program:
    rng: random.Random
    most_elements: int
    dynamic_share: float
    element: str
    lines: list[str] = field(default_factory=list)
    arguments: list[tuple[Tensor, np.ndarray]] = field(default_factory=list)
    made: list[Tensor] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    needs_finite: bool = False
    """A NaN among the inputs would make a result undefined."""
    names: int = 0

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def emit(self, text):
        self.lines.append(f"{(name := self.name())} = {text}")
        return name

    def constant(self, number, element):
        if element in EXACT_UP_TO:
            number = float(number)
        elif element == "i1":
            number = int(bool(number))
        return self.emit(f"arith.constant {number} : {element}")

    def count(self, room):
        """A size of at most `room`, which is now and then 0."""
        if self.rng.random() < 0.01:
            return 0
        kinds = [[n for n in kind if n <= room] for kind in (SMALL, MEDIUM, LARGE)]
        return self.rng.choice(self.rng.choice([kind for kind in kinds if kind] or [[1]]))

    def size(self, count):
        """A size that no operand has yet. A dynamic one is passed as an argument's dimension."""
        if self.rng.random() >= self.dynamic_share:
            return Size(count)
        holder = self.argument([Size(count, "?")], "i8")
        return Size(count, self.emit(f"tensor.dim {holder.name}, %c0 : {holder.type}"))

    def sizes(self, rank, room=None):
        counts, room = [], room or self.most_elements
        for _ in range(rank):
            counts.append(self.count(room // max(math.prod(counts), 1)))
        self.rng.shuffle(counts)
        return [self.size(count) for count in counts]

    def computed(self, count, expression, *sizes):
        """A size that is an affine function of others, which it calls d0, d1 and so on."""
        if not any(size.value for size in sizes):
            return Size(count)
        values = listed(size.value or self.constant(size.count, "index") for size in sizes)
        map = f"affine_map<({listed(dims(range(len(sizes))))}) -> ({expression})>"
        return Size(count, self.emit(f"affine.apply {map}({values})"))

    def numbers(self, shape, element, low=-2, high=2):
        values = np.random.default_rng(self.rng.getrandbits(32)).integers(low, high + 1, shape)
        return np.asarray(values > 0 if element == "i1" else values).astype(DTYPES[element])

    def argument(self, sizes, element, *limits):
        tensor = Tensor(self.name(), tuple(sizes), element)
        self.arguments.append((tensor, self.numbers(tensor.shape, element, *limits)))
        return tensor

    def fresh(self, sizes, element):
        """A new argument, or constant weights."""
        tensor = Tensor("", tuple(sizes), element)
        is_odd = "?" in tensor.type or 0 in tensor.shape or element == "i1"
        if is_odd or self.rng.random() < 0.5:
            return self.argument(sizes, element)
        data = self.numbers(tensor.shape if self.rng.random() < 0.9 else (), element)
        literal = f'dense<"0x{data.tobytes().hex()}">'
        return replace(tensor, name=self.emit(f"arith.constant {literal} : {tensor.type}"))

    def pick(self, suits=lambda tensor: True, ranks=(0, 1, 2, 2, 2, 3, 3, 4)):
        """Mostly the latest tensor that suits, at times an earlier one; or else a new one."""
        fitting = [t for t in self.made if suits(t) and t.rank in ranks]
        if not fitting:
            self.made.append(self.argument(self.sizes(self.rng.choice(ranks)), self.element))
            return self.made[-1]
        return fitting[-1] if self.rng.random() < 0.75 else self.rng.choice(fitting)

    def op(self, text, like, *operands):
        """Add an op whose text ends just before its result's type."""
        self.used.update(tensor.name for tensor in operands)
        self.made.append(replace(like, name=self.emit(f"{text} {like.type}")))
        return self.made[-1]

    def empty(self, sizes, element):
        tensor = Tensor("", tuple(sizes), element, 0)
        values = listed(size.value for size in sizes if size.value)
        return replace(tensor, name=self.emit(f"tensor.empty({values}) : {tensor.type}"))

    def filled(self, sizes, element, number):
        empty, scalar = self.empty(sizes, element), self.constant(number, element)
        text = f"linalg.fill ins({scalar} : {element}) outs({typed([empty])}) -> {empty.type}"
        return replace(empty, name=self.emit(text), bound=abs(number))

    def generic(self, loops, inputs, outputs, body, bound, rounded=False):
        """Operands come with their maps' results. `body` turns scalars into those to yield."""
        tensors = [tensor for tensor, _ in inputs + outputs]
        domain = listed(dims(range(loops)))
        maps = listed(f"affine_map<({domain}) -> ({listed(r)})>" for _, r in inputs + outputs)
        kinds = ['"parallel"' if d in outputs[0][1] else '"reduction"' for d in dims(range(loops))]
        ins = f"ins({typed(tensors[: len(inputs)])})" if inputs else ""
        outs, scalars, name = tensors[len(inputs) :], [self.name() for _ in tensors], self.name()
        self.lines += [
            f"{name}:{len(outs)} = linalg.generic {{indexing_maps = [{maps}],"
            f" iterator_types = [{listed(kinds)}]}} {ins} outs({typed(outs)}) {{",
            f"^bb0({listed(f'{x}: {t.element}' for x, t in zip(scalars, tensors, strict=True))}):",
        ]
        yielded = f"linalg.yield {listed(body(*scalars))} : {listed(t.element for t in outs)}"
        self.lines += [yielded, f"}} -> ({listed(t.type for t in outs)})"]
        self.used.update(tensor.name for tensor in tensors)
        rounded = rounded or any(tensor.rounded for tensor in tensors)
        results = [
            replace(out, name=f"{name}#{i}", bound=bound, rounded=rounded)
            for i, out in enumerate(outs)
        ]
        self.made += results
        return results[0]

    def mapped(self, x, body, bound, element=None, others=(), rounded=False):
        """Apply `body` to each element of `x`, and to those of `others` that their maps pick."""
        each = dims(range(x.rank))
        out = self.empty(x.sizes, element or x.element)
        return self.generic(
            x.rank, [(x, each), *others], [(out, each)], lambda *s: [body(*s[:-1])], bound, rounded
        )

    def shrunk(self, x, limit):
        """`x`, brought within `limit` if it is a float that exceeds it, without rounding."""
        if not x.is_float or x.bound <= limit:
            return x
        e = x.element
        if x.rounded:
            scale = 2.0 ** -math.ceil(math.log2(x.bound / 2))
            factor = self.emit(f"arith.constant {scale:.20e} : {e}")
            return self.mapped(x, lambda s: self.emit(f"arith.mulf {s}, {factor} : {e}"), 2)
        four = self.constant(4, e)

        def modulo(s):
            whole = self.emit(f"math.floor {self.emit(f'arith.divf {s}, {four} : {e}')} : {e}")
            return self.emit(
                f"arith.subf {s}, {self.emit(f'arith.mulf {whole}, {four} : {e}')} : {e}"
            )

        return self.mapped(x, modulo, 4)

    def finish(self):
        """The text, and the tensors that it returns: all that nothing uses, and perhaps another."""
        results = [t for t in self.made if t.name not in self.used or self.rng.random() < 0.08]
        parameters = listed(f"{t.name}: {t.type}" for t, _ in self.arguments)
        head = f"func.func @main({parameters}) -> ({listed(t.type for t in results)}) {{"
        body = ["%c0 = arith.constant 0 : index", *self.lines, f"return {typed(results)}"]
        return "\n  ".join([head, *body]) + "\n}\n", results
