"""Loading and storing one register of a vector. No lane that is masked off touches memory.

A row of neighbouring elements is one load or store; any other goes by scalars.
"""

from dataclasses import dataclass

from terrace.backends.cpu.emit import lanes, values
from terrace.backends.cpu.emit.code import POINTER, WORD, Code, Index, Kind, Reg, word
from terrace.ir.types import Type

_WIDEST_MASKED = 256
"""Where the CPU has no masked access, LLVM's time grows with the square of the lanes."""


@dataclass
class Row:
    """Where the lanes of one row lie in memory."""

    element: Type
    pointer: Reg
    width: int
    stride: Index = 1
    """The distance in elements from lane to lane, or a row of each lane's from `pointer`."""
    mask: Reg | None = None

    def __post_init__(self) -> None:
        self.size = values.size_of(self.element)
        self.kind = values.stored_kind(self.element, self.width)
        if self.mask == Kind("i1", self.width).all(-1):
            self.mask = None

    def read(self, code: Code, padding: Reg | None = None, by_scalars: bool = False) -> Reg:
        """`padding` is a row, needed if there is a mask."""
        if self.mask:
            assert padding
            row = self._masked_read(code, self.mask, values.to_stored(code, padding, self.element))
        elif self.stride == 1 and not by_scalars:
            row = code.load(self.kind, self.pointer, self.size)
        else:
            scalar = Kind(self.kind.element)
            row = lanes.build(code, [code.load(scalar, at, self.size) for at in self.each(code)])
        return values.from_stored(code, row, self.element)

    def write(self, code: Code, row: Reg) -> None:
        row = values.to_stored(code, row, self.element)
        if self.mask and self.width == 1:
            with code.when(self.mask):
                code.store(row, self.pointer, self.size)
        elif self.mask and self.width > _WIDEST_MASKED:
            self._in_a_loop(code, self.mask, row, is_write=True)
        elif self.mask:
            name = "store" if self.stride == 1 else "scatter"
            code.do(f"call void @llvm.masked.{name}({row}, {self._addresses(code)}, {self.mask})")
        elif self.stride == 1:
            code.store(row, self.pointer, self.size)
        else:
            for i, at in enumerate(self.each(code)):
                code.store(lanes.lane(code, row, i), at, self.size)

    def _masked_read(self, code: Code, mask: Reg, padding: Reg) -> Reg:
        if self.width > _WIDEST_MASKED:
            copy = self._in_a_loop(code, mask, padding, is_write=False)
            return code.load(self.kind, copy, self.size)
        if self.width > 1:
            name = "llvm.masked.load" if self.stride == 1 else "llvm.masked.gather"
            return code.call(self.kind, name, self._addresses(code), mask, padding)
        inside, done = code.label(), code.label([self.kind])
        code.branch(mask, (inside, ()), (done, [padding]))
        code.enter(inside)
        code.jump(done, [code.load(self.kind, self.pointer, self.size)])
        return code.enter(done)[0]

    def _in_a_loop(self, code: Code, mask: Reg, row: Reg, *, is_write: bool) -> Reg:
        """Move each enabled lane between memory and a copy of `row`, whose address is returned."""
        code.store(row, copy := code.stack(self.size * self.width))
        code.store(code.cast("zext", mask, "i8"), flags := code.stack(self.width))
        code.store(self._offsets(code), offsets := code.stack(8 * self.width))
        with code.count(self.width) as lane:
            flag = code.load(Kind("i8"), code.offset(flags, lane, 1), 1)
            with code.when(code.compare("ne", flag, 0)):
                offset = code.load(WORD, code.offset(offsets, lane))
                there = code.offset(self.pointer, offset, self.size)
                here = code.offset(copy, lane, self.size)
                source, target = (here, there) if is_write else (there, here)
                code.store(code.load(Kind(self.kind.element), source, self.size), target, self.size)
        return copy

    def each(self, code: Code) -> list[Reg]:
        if isinstance(offsets := self.stride, Reg) and offsets.kind.lanes > 1:
            picks = lanes.every_lane([offsets])
            return [code.offset(self.pointer, lanes.lane(code, *p), self.size) for p in picks]
        return [
            code.offset(self.pointer, code.mul(i, self.stride), self.size)
            for i in range(self.width)
        ]

    def _addresses(self, code: Code) -> str:
        if self.stride == 1:
            return f"ptr align {self.size} {self.pointer.name}"
        instruction = f"getelementptr [{self.size} x i8], {self.pointer}, {self._offsets(code)}"
        pointers = code.value(Kind(POINTER.element, self.width), instruction)
        return f"{pointers.kind} align {self.size} {pointers.name}"

    def _offsets(self, code: Code) -> Reg:
        """A row of each lane's distance from `pointer`, in elements."""
        if (stride := word(self.stride)).kind.lanes > 1:
            return stride
        strides = lanes.splat(code, stride, self.width)
        return code.op("mul", strides, strides.kind.each(range(self.width)))
