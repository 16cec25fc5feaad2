"""How each type of value lies in registers and in memory.

A value is a list of registers. A scalar has one and a vector is as `lanes` says. A memref has the
address of its first element, then whichever of its offset, sizes and strides its type leaves open.
An unranked memref has all of those for `MAX_RANK` dimensions, then its rank.

f16 and bf16 are held as their bits. In memory an integer takes the next standard width.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import limits
from terrace.backends.cpu.abi import MAX_RANK
from terrace.backends.cpu.emit.code import POINTER, WORD, Code, Index, Kind, Reg, known, word
from terrace.backends.cpu.emit.lanes import pieces
from terrace.errors import UnsupportedError
from terrace.ir.types import (
    BF16,
    DYNAMIC,
    F16,
    F32,
    F64,
    INDEX,
    BufferType,
    FunctionType,
    IntegerType,
    MemRefType,
    OpaqueType,
    TensorType,
    Type,
    UnrankedMemRefType,
    VectorType,
    dtype_of,
    element_type,
)

_ELEMENTS: dict[Type, str] = {INDEX: "i64", F16: "i16", BF16: "i16", F32: "float", F64: "double"}


def scalar_kind(type: Type) -> Kind:
    if isinstance(type, IntegerType) and 0 < type.width <= 64:
        return Kind(f"i{type.width}")
    if type in _ELEMENTS:
        return Kind(_ELEMENTS[type])
    if isinstance(type, TensorType):
        raise UnsupportedError(
            f"a value of type {type} is left after bufferization",
            fix="rewrite the op that makes it with linalg or tensor ops",
        )
    raise UnsupportedError(
        f"values of type {type} cannot be compiled for the CPU",
        fix="use f16, bf16, f32, f64, index or an integer type of at most 64 bits",
    )


@functools.lru_cache(1024)
def kinds(type: Type) -> tuple[Kind, ...]:
    """The registers that hold a value."""
    if isinstance(type, VectorType):
        lanes = (1, *type.shape)[-1]
        if type.scalable or type.size > limits.CPU_VECTOR_ELEMENTS:
            raise UnsupportedError(
                f"{type} does not fit the CPU's registers",
                fix=f"use fixed-size vectors of at most {limits.CPU_VECTOR_ELEMENTS} elements",
            )
        element = scalar_kind(type.element).element
        run = tuple(Kind(element, piece.stop - piece.start) for piece in pieces(lanes))
        return run * (type.size // lanes)
    if isinstance(type, BufferType):
        size_of(type.element)
        unranked = isinstance(type, UnrankedMemRefType)
        return POINTER, *[WORD] * (_pattern(type).count(DYNAMIC) + unranked)
    if isinstance(type, FunctionType):
        return (POINTER,)
    if isinstance(type, OpaqueType) and type.text == "!gpu.async.token":
        return ()  # Everything has finished by the time that its token exists.
    return (scalar_kind(type),)


def all_kinds(types: Iterable[Type]) -> list[Kind]:
    return [kind for type in types for kind in kinds(type)]


def size_of(element: Type) -> int:
    """The bytes of a scalar or a vector in memory."""
    count = sum(kind.lanes for kind in kinds(element)) if isinstance(element, VectorType) else 1
    scalar = element.element if isinstance(element, VectorType) else element
    scalar_kind(scalar)
    return count * dtype_of(scalar).itemsize


def stored_kind(element: Type, lanes: int = 1) -> Kind:
    name = f"i{8 * size_of(element)}" if isinstance(element, IntegerType) else None
    return Kind(name or scalar_kind(element).element, lanes)


def to_stored(code: Code, row: Reg, element: Type) -> Reg:
    if not isinstance(element, IntegerType):
        return row
    return code.resize(row, stored_kind(element).element, signed=dtype_of(element).kind == "i")


def from_stored(code: Code, row: Reg, element: Type) -> Reg:
    if not isinstance(element, IntegerType):
        return row
    if element.width == 1:
        return code.compare("ne", row, 0)
    return code.resize(row, f"i{element.width}")


def _starts(rows: Sequence[Kind]) -> Iterable[tuple[Kind, int]]:
    """Each register with the position of its first element."""
    return zip(rows, itertools.accumulate((row.lanes for row in rows), initial=0), strict=False)


def load(code: Code, type: Type, pointer: Reg) -> list[Reg]:
    """Read a scalar, or a vector whose elements follow one another."""
    element = element_type(type)
    size, rows = size_of(element), list[Reg]()
    for kind, start in _starts(kinds(type)):
        at = code.offset(pointer, start, size)
        rows.append(
            from_stored(code, code.load(stored_kind(element, kind.lanes), at, size), element)
        )
    return rows


def store(code: Code, rows: Sequence[Reg], type: Type, pointer: Reg) -> None:
    element = element_type(type)
    size = size_of(element)
    for row, (_, start) in zip(rows, _starts(kinds(type)), strict=True):
        at = code.offset(pointer, start, size)
        code.store(to_stored(code, row, element), at, size)


def constant(type: Type, data: NDArray[Any]) -> list[Reg]:
    """The registers of a scalar or a vector that holds `data`."""
    rows = kinds(type)
    if rows[0].element in ("float", "double"):
        literals = [float_literal(number) for number in data.flat]
    else:
        half = 1 << rows[0].bits - 1
        numbers: list[int] = data.view(f"u{data.itemsize}").ravel().tolist()
        literals = [(number + half) % (2 * half) - half for number in numbers]
    return [kind.each(literals[start : start + kind.lanes]) for kind, start in _starts(rows)]


def float_literal(number: np.floating[Any]) -> str:
    if math.isnan(number) and number.itemsize == 4:  # Widening it would change its payload.
        return f"bitcast (i32 {number.view(np.int32)} to float)"
    return f"0x{np.float64(number).view(np.uint64):016X}"


def _pattern(type: BufferType) -> tuple[int, ...]:
    """A memref's offset, sizes and strides. Row-major strides follow from the sizes."""
    if isinstance(type, UnrankedMemRefType):
        return (DYNAMIC,) * (1 + 2 * MAX_RANK)
    if type.layout is None:
        return 0, *type.shape
    return type.strided.offset, *type.shape, *type.strided.strides


def row_major(code: Code, sizes: Sequence[Index]) -> list[Index]:
    strides: list[Index] = [1]
    for size in reversed(sizes[1:]):
        strides.insert(0, code.mul(strides[0], size))
    return strides if sizes else []


@dataclass
class Buffer:
    """A memref. `data` points at its first element, `offset` elements into its allocation."""

    element: Type
    data: Reg
    offset: Index
    sizes: list[Index]
    strides: list[Index]
    dynamic_rank: Reg | None = None
    """If unranked. The dimensions past it have size 1."""

    @staticmethod
    def dense(code: Code, element: Type, data: Reg, sizes: Sequence[Index]) -> "Buffer":
        return Buffer(element, data, 0, list(sizes), row_major(code, sizes))

    @staticmethod
    def unpack(code: Code, type: BufferType, parts: Sequence[Reg]) -> "Buffer":
        rest = iter(parts[1:])
        offset, *numbers = (known(next(rest)) if n == DYNAMIC else n for n in _pattern(type))
        rank = type.rank if isinstance(type, MemRefType) else MAX_RANK
        strides = numbers[rank:] or row_major(code, numbers)
        return Buffer(type.element, parts[0], offset, numbers[:rank], strides, next(rest, None))

    def pack(self, type: BufferType) -> list[Reg]:
        """The registers of this as a value of `type`, which must describe it."""
        if isinstance(type, MemRefType):
            numbers = [self.offset, *self.sizes[: type.rank], *self.strides[: type.rank]]
            pairs = zip(numbers, _pattern(type), strict=False)
            return [self.data, *(word(number) for number, fixed in pairs if fixed == DYNAMIC)]
        if len(self.sizes) > MAX_RANK:
            raise UnsupportedError(
                f"an unranked memref has at most {MAX_RANK} dimensions on the CPU",
                fix="collapse some dimensions first",
            )
        ones = [1] * (MAX_RANK - len(self.sizes))
        numbers = [self.offset, *self.sizes, *ones, *self.strides, *ones, self.rank]
        return [self.data, *map(word, numbers)]

    @property
    def rank(self) -> Index:
        return self.dynamic_rank or len(self.sizes)

    def moved(self, code: Code, elements: Index) -> Reg:
        return code.offset(self.data, elements, size_of(self.element))

    def at(self, code: Code, indices: Sequence[Index]) -> Reg:
        return self.moved(code, code.dot(indices, self.strides))

    def base(self, code: Code) -> Reg:
        return self.moved(code, code.sub(0, self.offset))


def spill(code: Code, type: Type, rows: Sequence[Reg], pointer: Reg | None = None) -> Buffer:
    """Store a scalar or a vector, on the stack unless at `pointer`, and view it as a buffer."""
    pointer = pointer or code.stack(size_of(type))
    store(code, rows, type, pointer)
    shape = type.shape if isinstance(type, VectorType) else ()
    return Buffer.dense(code, element_type(type), pointer, shape)
