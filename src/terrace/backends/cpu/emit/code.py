"""The text of one LLVM function: typed values, blocks with phis, and index arithmetic."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

_FLOAT_BITS = {"float": 32, "double": 64, "half": 16}


class Kind(NamedTuple):
    """An LLVM type. One lane is a scalar, which LLVM handles far better than `<1 x T>`."""

    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def of(self, element: str) -> "Kind":
        return Kind(element, self.lanes)

    @property
    def bits(self) -> int:
        """The width of one number."""
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    def all(self, literal: int | str) -> "Reg":
        """The constant that has `literal` in every lane."""
        return Reg(self, str(literal) if self.lanes == 1 else f"splat ({self.element} {literal})")

    def each(self, literals: Iterable[int | str]) -> "Reg":
        if len(set(items := list(literals))) == 1:
            return self.all(items[0])
        return Reg(self, f"<{', '.join(f'{self.element} {item}' for item in items)}>")

    @property
    def zero(self) -> "Reg":
        return Reg(self, "zeroinitializer")

    @property
    def poison(self) -> "Reg":
        return Reg(self, "poison")


class Reg(NamedTuple):
    """An SSA value or a constant. It prints as an operand: its type, then its name."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        (element, lanes), name = self
        return f"{element} {name}" if lanes == 1 else f"<{lanes} x {element}> {name}"


BIT, INT, WORD, POINTER = Kind("i1"), Kind("i32"), Kind("i64"), Kind("ptr")

Index = int | Reg
"""A 64-bit integer, as a Python one where it is known."""


def word(index: Index) -> Reg:
    return index if isinstance(index, Reg) else WORD.all((index + 2**63) % 2**64 - 2**63)


def known(value: Reg) -> Index:
    return int(value.name) if value.name.lstrip("-").isdigit() else value


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


@dataclass(eq=False)
class Label:
    """A basic block that takes arguments, which become phis."""

    name: str
    arguments: list[Reg]
    incoming: list[tuple[str, Sequence[Reg]]] = field(
        default_factory=list[tuple[str, Sequence[Reg]]]
    )

    def __str__(self) -> str:
        lines = [f"{self.name}:"]
        for position, argument in enumerate(self.arguments):
            sources = (f"[{values[position].name}, %{block}]" for block, values in self.incoming)
            lines.append(f"  {argument.name} = phi {argument.kind} {listed(sources)}")
        return "\n".join(lines)


class Code:
    """A function's body. Its names depend only on the order of the instructions."""

    def __init__(self, definitions: dict[str, None]) -> None:
        self.definitions = definitions
        """What the module must hold beside its functions, as an ordered set."""
        self.prologue: list[str] = []
        """Instructions that run first, wherever they were asked for."""
        self.lines: list[str | Label] = []
        self.block = "entry"
        self.computes = False
        """It has loops or vectors, so it needs LLVM's optimizing code generator. The quick one
        gives slow code, and fails assertions on masks of odd length.
        """
        self.built: dict[Reg, Sequence[Reg]] = {}
        """The scalars that a vector was put together from."""
        self.stack_bytes = 0
        self._count = 0

    def text(self, head: str) -> str:
        body = "\n".join([*self.prologue, *map(str, self.lines)])
        return f"{head} {{\nentry:\n{body}\n}}"

    def fresh(self, kind: Kind) -> Reg:
        self._count += 1
        self.computes |= kind.lanes > 1
        return Reg(kind, f"%v{self._count}")

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, kind: Kind, instruction: str, *, early: bool = False) -> Reg:
        result = self.fresh(kind)
        (self.prologue if early else self.lines).append(f"  {result.name} = {instruction}")
        return result

    def op(self, opcode: str, x: Reg, y: Reg | int) -> Reg:
        return self.value(x.kind, f"{opcode} {x}, {self._beside(x, y)}")

    def compare(self, test: str, x: Reg, y: Reg | int) -> Reg:
        opcode = "icmp" if x.kind.element[0] in "ip" else "fcmp"
        return self.value(x.kind.of("i1"), f"{opcode} {test} {x}, {self._beside(x, y)}")

    @staticmethod
    def _beside(x: Reg, y: Reg | int) -> str:
        return (y if isinstance(y, Reg) else x.kind.all(y)).name

    def select(self, condition: Reg, x: Reg, y: Reg) -> Reg:
        return self.value(x.kind, f"select {condition}, {x}, {y}")

    def cast(self, opcode: str, x: Reg, element: str) -> Reg:
        if element == x.kind.element:
            return x
        return self.value(kind := x.kind.of(element), f"{opcode} {x} to {kind}")

    def resize(self, x: Reg, element: str, *, signed: bool = True) -> Reg:
        """An integer of another width."""
        if element == x.kind.element:
            return x
        extension = "sext" if signed else "zext"
        return self.cast("trunc" if Kind(element).bits < x.kind.bits else extension, x, element)

    def call(self, kind: Kind, symbol: str, *arguments: object) -> Reg:
        return self.value(kind, f"call {kind} @{symbol}({listed(arguments)})")

    def intrinsic(self, name: str, x: Reg, *others: object) -> Reg:
        return self.call(x.kind, f"llvm.{name}", x, *others)

    # Memory.

    def stack(self, size: int, alignment: int = 8) -> Reg:
        self.stack_bytes += size + alignment
        return self.value(POINTER, f"alloca [{size} x i8], align {alignment}", early=True)

    def offset(self, pointer: Reg, count: Index, unit: int = 8) -> Reg:
        """The address `count` units of `unit` bytes on. It may lie outside the buffer."""
        if count == 0:
            return pointer
        return self.value(POINTER, f"getelementptr [{unit} x i8], {pointer}, {word(count)}")

    def load(self, kind: Kind, pointer: Reg, alignment: int = 8) -> Reg:
        return self.value(kind, f"load {kind}, {pointer}, align {alignment}")

    def store(self, value: Reg, pointer: Reg, alignment: int = 8) -> None:
        self.do(f"store {value}, {pointer}, align {alignment}")

    # Index arithmetic, folded where the operands are known.

    def add(self, x: Index, y: Index) -> Index:
        if isinstance(x, int) and isinstance(y, int):
            return x + y
        return y if x == 0 else x if y == 0 else self.op("add", word(x), word(y))

    def sub(self, x: Index, y: Index) -> Index:
        return self.add(x, -y) if isinstance(y, int) else self.op("sub", word(x), y)

    def mul(self, x: Index, y: Index) -> Index:
        if isinstance(x, int) and isinstance(y, int):
            return x * y
        if x == 0 or y == 0:
            return 0
        return y if x == 1 else x if y == 1 else self.op("mul", word(x), word(y))

    def product(self, factors: Iterable[Index]) -> Index:
        total: Index = 1
        for factor in factors:
            total = self.mul(total, factor)
        return total

    def dot(self, xs: Iterable[Index], ys: Iterable[Index]) -> Index:
        total: Index = 0
        for x, y in zip(xs, ys, strict=True):
            total = self.add(total, self.mul(x, y))
        return total

    def choose(self, position: Index, options: Sequence[Reg]) -> Reg:
        """`options[position]`, or the first one if there is none such."""
        if isinstance(position, int):
            return options[position if 0 <= position < len(options) else 0]
        chosen = options[0]
        for index, option in enumerate(options[1:], 1):
            chosen = self.select(self.compare("eq", position, index), option, chosen)
        return chosen

    # Control flow.

    def label(self, kinds: Iterable[Kind] = ()) -> Label:
        self._count += 1
        return Label(f"b{self._count}", [self.fresh(kind) for kind in kinds])

    def enter(self, label: Label) -> list[Reg]:
        self.lines.append(label)
        self.block = label.name
        return label.arguments

    def jump(self, label: Label, values: Sequence[Reg] = ()) -> None:
        label.incoming.append((self.block, values))
        self.do(f"br label %{label.name}")

    def branch(
        self,
        condition: Reg,
        yes: tuple[Label, Sequence[Reg]],
        no: tuple[Label, Sequence[Reg]],
        hint: str = "",
    ) -> None:
        for label, values in yes, no:
            label.incoming.append((self.block, values))
        self.do(f"br {condition}, label %{yes[0].name}, label %{no[0].name}{hint}")

    def metadata(self, text: str, *, distinct: bool = False) -> str:
        """Define a node, and return its name. A distinct one starts with itself, for a loop."""
        name = f"!{len(self.definitions)}"
        node = f"distinct !{{{name}, {text}}}" if distinct else f"!{{{text}}}"
        self.definitions[f"{name} = {node}"] = None
        return name

    @contextmanager
    def when(self, condition: Reg) -> Generator[None]:
        inside, after = self.label(), self.label()
        self.branch(condition, (inside, ()), (after, ()))
        self.enter(inside)
        yield
        self.jump(after)
        self.enter(after)

    @contextmanager
    def loop(
        self,
        lower: Reg,
        upper: Reg,
        step: Reg,
        carried: list[Reg],
        *,
        less: str = "slt",
        rolled: bool = False,
    ) -> Generator[Reg]:
        """Yield the counter. `carried` holds the values on entry to the loop, in its body and
        after it; the body leaves in it those for the next trip.
        """
        self.computes = True
        kinds = [value.kind for value in carried]
        body, after = self.label([lower.kind, *kinds]), self.label(kinds)
        entered = self.compare(less, lower, upper)
        self.branch(entered, (body, [lower, *carried]), (after, list(carried)))
        counter, *carried[:] = self.enter(body)
        yield counter
        # Comparing what is left with the step stays right where the counter would overflow.
        bounds = [known(upper), known(step)] if step.kind == WORD else [upper]
        if step.name == "1" or all(isinstance(n, int) and 0 <= n < 2**62 for n in bounds):
            following = self.op("add nsw" if less == "slt" else "add nuw", counter, step)
            again = self.compare(less, following, upper)
        elif step.kind == WORD and less == "slt" and isinstance(known(step), int):
            following = self.op("add", counter, step)
            last = self.intrinsic("ssub.sat", upper, step)
            again = self.compare(less, counter, last)
        else:
            following = self.op("add", counter, step)
            again = self.compare("ugt", self.op("sub", upper, counter), step)
        hint = ""
        if rolled:
            keep = self.metadata('!"llvm.loop.unroll.disable"')
            hint = f", !llvm.loop {self.metadata(keep, distinct=True)}"
        self.branch(again, (body, [following, *carried]), (after, list(carried)), hint)
        carried[:] = self.enter(after)

    @contextmanager
    def count(self, upper: Index) -> Generator[Index]:
        """A loop from 0 in steps of 1."""
        if upper == 1:
            yield 0
        else:
            with self.loop(word(0), word(upper), word(1), []) as counter:
                yield counter
