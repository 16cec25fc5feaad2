"""How values lie in registers and in memory.

An `index` is an `Index`, an `i1` a predicate, any other integer is sign-extended to 32 or 64 bits,
and a float has a register of its own width. A vector is a list of its elements in row-major order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cuda.emit import index
from terrace.backends.cuda.emit.code import Code, Reg, braced
from terrace.backends.cuda.emit.index import Index
from terrace.errors import UnsupportedError
from terrace.ir.types import (
    BF16,
    F16,
    F32,
    F64,
    I1,
    INDEX,
    IntegerType,
    Type,
    VectorType,
    dtype_of,
    element_type,
)
from terrace.transforms.gpu.marks import PANEL

Scalar = Reg | Index


def bits_of(type: Type) -> int:
    """The width of a scalar's register."""
    if type is INDEX:
        return 64
    if isinstance(type, IntegerType) and type.width <= 64:
        return 1 if type is I1 else 32 if type.width <= 32 else 64
    if type in (F16, BF16, F32, F64):
        return 8 * dtype_of(type).itemsize
    raise UnsupportedError(
        f"values of type {type} cannot be compiled for a GPU",
        fix="use f16, bf16, f32, f64, index or integers of at most 64 bits, or vectors of them",
    )


def count_of(type: Type) -> int:
    return type.size if isinstance(type, VectorType) else 1


def size_of(type: Type) -> int:
    """The bytes of a scalar or a vector in memory."""
    bits_of(element := type.element if isinstance(type, VectorType) else type)
    return count_of(type) * dtype_of(element).itemsize


def register(code: Code, x: Scalar) -> Reg:
    return index.held(code, x, 64) if isinstance(x, Index) else x


def scalar(x: Reg, type: Type) -> Scalar:
    return Index.of(x) if type is INDEX else x


def select(code: Code, condition: Reg, x: Scalar, y: Scalar) -> Scalar:
    if isinstance(x, Index) and isinstance(y, Index):
        return index.select(code, condition, x, y)
    return code.select(condition, register(code, x), register(code, y))


def constants(code: Code, type: Type, data: NDArray[Any]) -> list[Scalar]:
    element, flat = element_type(type), np.ascontiguousarray(data).reshape(-1)
    bits, numbers = bits_of(element), flat.view(f"i{flat.itemsize}").tolist()
    made = {
        number: Index(number) if element is INDEX else code.constant(bits, number)
        for number in dict.fromkeys(numbers)
    }
    return [made[number] for number in numbers]


def to_bits(code: Code, x: Scalar, type: Type) -> Reg:
    """A register whose lowest bytes are what memory holds of `x`."""
    return code.value(32, "selp.b32", 1, 0, register(code, x)) if type is I1 else register(code, x)


def from_bits(code: Code, x: Reg, type: Type) -> Scalar:
    """The reverse of `to_bits`. The register's other bytes may hold anything."""
    if type is I1:
        return code.value(1, "setp.ne.b32", code.value(32, "and.b32", x, 1), 0)
    if isinstance(type, IntegerType) and (spare := x.bits - type.width):
        return code.value(
            x.bits, f"shr.s{x.bits}", code.value(x.bits, f"shl.b{x.bits}", x, spare), spare
        )
    return scalar(x, type)


@dataclass(frozen=True)
class Buffer:
    """A memref. `data` is the address of its first element, in the state space `space`."""

    element: Type
    space: str
    """`.global`, `.shared`, `.local`, or nothing for a generic address."""
    data: Index
    offset: Index
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    swizzle: int = 0
    """If not 0, the 16-byte pieces of each 128 bytes are permuted, anew every so many bytes."""
    origin: Index = field(default_factory=Index)
    """What is added to an address after the swizzle."""
    tile: tuple[int, int] | None = None
    """The rows of each tile and the bytes of a row, if tiles are cut into panels: columns of
    `PANEL` bytes, which lie one after another. TMA and `wgmma` need that."""

    def moved(self, by: Index) -> Index:
        return self.data + by * size_of(self.element)

    def at(self, code: Code, indices: Sequence[Index]) -> Index:
        return self.moved(index.dot(code, indices, self.strides))

    def dense(self, code: Code, sizes: Sequence[Index]) -> "Buffer":
        return replace(self, offset=Index(), sizes=tuple(sizes), strides=row_major(code, sizes))

    def in_panels(self, code: Code, address: Index) -> Index:
        """Where the byte at `address` lies before the swizzle."""
        if not self.tile or self.tile[1] == PANEL:
            return address
        rows, width = self.tile
        tiles, within = address.split(rows * width)
        row, column = index.divide(code, within, Index(width))
        more, row = index.divide(code, row, Index(rows))
        panel, byte = index.divide(code, column, Index(PANEL))
        return (tiles + more) * (rows * width) + (panel * rows + row) * PANEL + byte

    def operand(self, code: Code, address: Index) -> str:
        """How an instruction names the byte at `address`."""
        address = self.in_panels(code, address)
        if self.swizzle:
            periods, within = address.split(8 * self.swizzle)
            x = index.held(code, within, 32)
            line = code.early(32, "shr.u32", x, self.swizzle.bit_length() - 5)
            x = code.early(32, "xor.b32", x, code.early(32, "and.b32", line, 0x70))
            address = Index.of(x) + periods * (8 * self.swizzle)
        address = self.origin + address
        immediate = address.constant if abs(address.constant) < 2**31 else 0
        base = index.held(code, address - immediate, 32 if self.space == ".shared" else 64)
        return f"[{base}+{immediate}]" if immediate else f"[{base}]"

    def generic(self, code: Code) -> Index:
        """The address of the first element, in the space that spans all the others."""
        if self.swizzle:
            fix = "use it only in transfers, loads and stores"
            raise UnsupportedError("a buffer of tiles cannot be handed on", fix=fix)
        if self.space in ("", ".global"):
            return self.data
        address = index.held(code, self.origin + self.data, 64)
        return Index.of(code.early(64, f"cvta{self.space}.u64", address))

    def load(
        self, code: Code, address: Index, padding: Sequence[Scalar | None], when: Reg | None = None
    ) -> list[Scalar]:
        """One instruction, for as many neighbours as `padding` has. Unless `when`, gives those."""
        element = element_type(self.element)
        size, count = size_of(element), len(padding)
        if when:
            words = _packed(code, [each for each in padding if each is not None], element)
            words = [code.copy(word) for word in words]
        elif size < 4 and count > 1:
            words = [code.fresh(32) for _ in range(max(size * count // 4, 1))]
        else:
            words = [
                code.fresh(max(bits_of(element), 16 if element is not I1 else 32)) for _ in padding
            ]
        suffix, target = _shape(words, size * count)
        code.do(f"ld{self.space}{suffix}", target, self.operand(code, address), when=when)
        if size >= 4 or count == 1:
            return [from_bits(code, word, element) for word in words]
        if bits_of(element) == 16:  # In this form ptxas sees that packing them again undoes it.
            halves = [(code.fresh(16), code.fresh(16)) for _ in words]
            for pair, word in zip(halves, words, strict=True):
                code.do("mov.b32", braced(pair), word)
            return [half for pair in halves for half in pair]
        parts = (
            code.value(32, "shr.u32", word, shift) if shift else word
            for word in words
            for shift in range(0, 8 * min(4, size * count), 8 * size)
        )
        return [from_bits(code, part, element) for part in parts]

    def store(
        self, code: Code, address: Index, elements: Sequence[Scalar], when: Reg | None = None
    ) -> None:
        element = element_type(self.element)
        suffix, source = _shape(_packed(code, elements, element), size_of(element) * len(elements))
        code.do(f"st{self.space}{suffix}", self.operand(code, address), source, when=when)


def row_major(code: Code, sizes: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(index.product(code, reversed(sizes[dim + 1 :])) for dim in range(len(sizes)))


def _shape(words: Sequence[Reg], size: int) -> tuple[str, str]:
    """The suffix and the operand of an access of `size` bytes."""
    if len(words) == 1:
        return f".b{8 * size}", words[0].name
    return f".v{len(words)}.b{words[0].bits}", braced(words)


def _packed(code: Code, elements: Sequence[Scalar], type: Type) -> list[Reg]:
    """Neighbours in memory, with those of fewer than 4 bytes put together into words."""
    words, size = [to_bits(code, each, type) for each in elements], size_of(type)
    while size < 4 and len(words) > 1:
        pairs, selector = zip(words[::2], words[1::2], strict=True), 0x5410 if size == 2 else 0x40
        words = [
            code.value(32, "mov.b32", braced(pair))
            if pair[0].bits == 16
            else code.value(32, "prmt.b32", *pair, hex(selector))
            for pair in pairs
        ]
        size *= 2
    return words


Held = list[Scalar] | Buffer


class Join:
    """The registers in which values meet that come from several places."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._registers: list[Reg] = []
        self._models: Sequence[Held] | None = None

    def assign(self, values: Sequence[Held]) -> None:
        code, sources = self._code, list[Reg]()
        for value in values:
            if isinstance(value, Buffer):
                value = [value.generic(code), value.offset, *value.sizes, *value.strides]
            sources += (register(code, each) for each in value)
        if self._models is None:
            self._models, self._registers = values, [code.fresh(each.bits) for each in sources]
        # A source may be another of the targets, as when a loop swaps two values.
        pairs = list(zip(self._registers, sources, strict=True))
        changed = {target.name for target, source in pairs if target.name != source.name}
        sources = [code.copy(each) if each.name in changed else each for each in sources]
        for target, source in zip(self._registers, sources, strict=True):
            code.assign(target, source)

    def read(self) -> list[Held]:
        rest, found = map(self._code.inside, self._registers), list[Held]()
        for model in self._models or ():
            if isinstance(model, Buffer):
                rank = len(model.sizes)
                data, offset, *both = (Index.of(next(rest)) for _ in range(2 + 2 * rank))
                sizes, strides = tuple(both[:rank]), tuple(both[rank:])
                found.append(Buffer(model.element, "", data, offset, sizes, strides))
            else:
                found.append(
                    [Index.of(next(rest)) if isinstance(x, Index) else next(rest) for x in model]
                )
        return found
