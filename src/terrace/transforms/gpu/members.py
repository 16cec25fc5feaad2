"""Generic ops on buffers, seen as the members of a kernel, and which of them may share one.

All members of a kernel count their loops alike: first the axes that they share, then each one's
inner loops. One thread, or one team of threads, runs every member at one point of the axes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from terrace.analysis import nests
from terrace.analysis.provenance import origin
from terrace.dialects import linalg
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Effects
from terrace.ir.affine import Binary, Const, Dim, Expr
from terrace.ir.types import (
    DYNAMIC,
    I1,
    IntegerType,
    MemRefType,
    ShapedType,
    StridedLayout,
    Type,
    dtype_of,
    element_type,
    row_major_strides,
)
from terrace.transforms.gpu import device
from terrace.transforms.indices import size_of

EVEN = 8
"""Where rows of dynamic length are a multiple of this, they get a kernel with wider accesses."""


class Place(NamedTuple):
    """An operand, and its subscripts in terms of the kernel's loops."""

    value: AnyValue
    subscripts: tuple[Expr, ...]
    even: bool = False
    """The kernel runs only if the rows of each open place are a multiple of EVEN."""

    @property
    def is_open(self) -> bool:
        """Whether it is dense, with rows whose length is known only at run time."""
        type = self.value.type
        return isinstance(type, MemRefType) and not type.layout and type.shape[-1:] == (DYNAMIC,)

    def divides(self, loop: int, size: int, width: int) -> bool:
        """Whether `width` is known to divide the `size` of `loop`."""
        if size == DYNAMIC and self.even and self.is_open and self.subscripts[-1] is Dim(loop):
            size = EVEN
        return size != DYNAMIC and size % width == 0

    @property
    def element(self) -> Type:
        return element_type(self.value.type)

    @property
    def bytes(self) -> int:
        return dtype_of(self.element).itemsize

    def uses(self, loop: int) -> bool:
        return any(loop in each.dims for each in self.subscripts)

    @property
    def extent(self) -> int:
        """About how many elements it has."""
        type = self.value.type
        return nests.nominal_count(type.shape) if isinstance(type, ShapedType) else 1

    def stride(self, loop: int) -> int:
        """About how many elements one trip of `loop` moves on."""
        if not isinstance(type := self.value.type, MemRefType):
            return 0
        total = 0
        for dim, (each, stride) in enumerate(
            zip(self.subscripts, type.strided.strides, strict=True)
        ):
            if loop in each.dims:
                step = nests.nominal_count(type.shape[dim + 1 :]) if stride == DYNAMIC else stride
                total += abs(step * each.linear.terms.get(Dim(loop), 1))
        return total

    @property
    def known_layout(self) -> StridedLayout:
        """Where the buffer is dense, a stride that is dynamic has a known divisor in its place."""
        type = self.value.typed(MemRefType).type
        if type.layout is not None:
            return type.strided
        sizes = [1 if size == DYNAMIC else size for size in type.shape]
        sizes[-1] = EVEN if self.even and self.is_open else sizes[-1]
        return StridedLayout(row_major_strides(tuple(sizes)))

    def is_aligned(self, loop: int, width: int) -> bool:
        """Whether `width` trips of `loop`, from a multiple of that on, are one aligned access.

        That is, if the allocation itself is aligned.
        """
        if not self.subscripts or self.element is I1 or not nests.is_number(self.element):
            return False
        layout = self.known_layout
        if DYNAMIC in (layout.offset, *layout.strides) or layout.strides[-1] != 1:
            return False
        rest = [*self.subscripts[:-1], self.subscripts[-1] - Dim(loop)]
        steps = [layout.offset]
        for each, stride in zip(rest, layout.strides, strict=True):
            steps += (n * stride for n in (each.linear.constant, *each.linear.terms.values()))
        return not any(loop in each.dims for each in rest) and all(n % width == 0 for n in steps)


@dataclass(frozen=True)
class Member:
    op: linalg.Generic
    axes: tuple[int, ...]
    even: bool = False

    @staticmethod
    def alone(op: linalg.Generic) -> "Member":
        return Member(op, tuple(nests.loops(op, linalg.PARALLEL)))

    @cached_property
    def loops(self) -> tuple[int, ...]:
        """The op's own number for each of the kernel's loops."""
        return *self.axes, *(i for i in range(len(self.op.iterators)) if i not in self.axes)

    @cached_property
    def places(self) -> list[Place]:
        renamed = [Dim(self.loops.index(loop)) for loop in range(len(self.loops))]

        def rename(expr: Expr) -> Expr:
            """`d0` says that a dimension is as long as the loop, and `d0 + 0` does not."""
            new = expr.substitute(renamed)
            is_lookalike = isinstance(new, Dim) and not isinstance(expr, Dim)
            return Binary("+", new, Const(0)) if is_lookalike else new

        return [
            Place(value, tuple(rename(each) for each in map.results), self.even)
            for value, map in nests.accesses(self.op)
        ]

    @property
    def inputs(self) -> list[Place]:
        return self.places[: len(self.op.inputs)]

    @property
    def outputs(self) -> list[Place]:
        return self.places[len(self.op.inputs) :]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        sizes = nests.loop_sizes(self.op)
        return tuple(sizes[loop] for loop in self.loops)

    @property
    def inner(self) -> range:
        return range(len(self.axes), len(self.loops))

    @property
    def reduces(self) -> bool:
        return linalg.REDUCTION in self.op.iterators

    @property
    def holds_numbers(self) -> bool:
        """If not, it has integers with signs or of odd widths, which move one at a time."""
        return all(nests.is_number(place.element) for place in self.places)

    @property
    def spreads(self) -> bool:
        """Whether it has parallel loops besides the axes."""
        return len(self.axes) < len(nests.loops(self.op, linalg.PARALLEL))

    def count(self, b: Builder, loop: int) -> Index:
        """A loop's trip count."""
        if self.sizes[loop] != DYNAMIC:
            return self.sizes[loop]
        value, subscripts, _ = next(each for each in self.places if Dim(loop) in each.subscripts)
        return size_of(b, value, subscripts.index(Dim(loop)))


def _suits_points(type: Type, op: linalg.Generic) -> bool:
    """A type with a sign has no constants, so nothing can stand in for a reduction's start."""
    if not isinstance(type, IntegerType) or not 0 < type.width <= 64:
        return False
    return not (type.signedness and Member.alone(op).reduces)


def axis_sizes(members: Sequence[Member]) -> list[int]:
    """A static size beats DYNAMIC."""
    return [max(each.sizes[axis] for each in members) for axis in range(len(members[0].axes))]


def axes_agree(members: Sequence[Member]) -> bool:
    """Whether each axis is sure to be as long in all: they share buffers along it, or a size."""
    for axis in range(len(members[0].axes)):
        apart = [_measures(each, axis) for each in members]
        known = apart.pop()
        while linked := [each for each in apart if each & known]:
            apart = [each for each in apart if not each & known]
            known = known.union(*linked)
        if apart:
            return False
    return True


def _measures(member: Member, axis: int) -> set[int | tuple[AnyValue, int]]:
    """The number, and the dimensions of buffers, that an axis is as long as."""
    size = member.sizes[axis]
    dims = (
        (place.value, dim)
        for place in member.places
        for dim, each in enumerate(place.subscripts)
        if each is Dim(axis)
    )
    return {*dims} if size == DYNAMIC else {size, *dims}


def axis_counts(b: Builder, members: Sequence[Member]) -> list[Index]:
    sizes = enumerate(axis_sizes(members))
    return [members[0].count(b, axis) if size == DYNAMIC else size for axis, size in sizes]


def places_of(members: Sequence[Member]) -> Iterator[Place]:
    return (place for each in members for place in each.places if place.subscripts)


def is_mappable(op: linalg.Generic) -> bool:
    """Whether this is on buffers of numbers, and its parallel loops' trips are independent."""
    for type in (value.type for value in op.operands):
        plain = isinstance(type, MemRefType) and isinstance(type.layout, StridedLayout | None)
        element = element_type(type) if plain else type
        if not (nests.is_number(element) or _suits_points(element, op)):
            return False
    return (
        bool(op.outputs)
        and all(isinstance(value.type, MemRefType) for value in op.outputs)
        and all(
            i.all_effects() in Effects.PARTIAL | Effects.FAULT | Effects.READ for i in op.body.entry
        )
        and all(map(device.has_code, op.walk()))
        and len(op.find(linalg.Structured)) == 1
        and not any(each.symbols for each in op.maps)
        and nests.bounds_all_loops(op.maps, len(op.iterators))
        and nests.owns_outputs(op)
        and are_local([Member.alone(op)])
    )


def are_local(members: Sequence[Member]) -> bool:
    """Whether each element that is written is touched at only one point of the loops."""
    written = {origin(place.value).root: place for each in members for place in each.outputs}
    for each in members:
        own = {origin(place.value).root for place in each.outputs}
        if any(origin(value).root in written for value in each.op.captures()):
            return False
        if any(written.get(origin(place.value).root, place) != place for place in each.places):
            return False
        if each.reduces and any(origin(place.value).root in own for place in each.inputs):
            return False
    return True
