"""How the interpreter holds scalars, vectors and tensors, and what of them is undefined.

A value is a NumPy scalar or array that nobody writes to, or a `Partial` if some of its elements
are undefined. Undefined elements may be moved and computed with, and taint what is computed from
them. Observing one, as an index, a condition, a divisor, printed text or a result, is a fault.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVarTuple, cast

import numpy as np
from numpy.typing import NDArray

from terrace import limits
from terrace.errors import Note
from terrace.ir import Operation
from terrace.ir.types import DYNAMIC, Type, VectorType, dtype_of

Array = NDArray[Any]
Shape = tuple[int, ...]
Function = Callable[..., Any]
Values = TypeVarTuple("Values")


class Trap(Exception):
    """A fault in the running op. The machine adds the op's name and location."""

    def __init__(self, message: str, fix: str | None = None, note: Note | None = None) -> None:
        self.message, self.fix, self.note = message, fix, note


class Partial:
    """A value with undefined elements, which `origin` made. Converting it observes it."""

    __slots__ = ("data", "origin", "undefined")

    def __init__(self, data: Any, undefined: Any, origin: Operation | None) -> None:
        self.data, self.undefined, self.origin = data, undefined, origin

    @property
    def shape(self) -> Shape:
        return self.data.shape

    def observe(self, *_: object, **__: object) -> NoReturn:
        first = np.unravel_index(np.argmax(self.undefined), self.shape)
        origin = self.origin
        raise Trap(
            "uses undefined data" + (f", first at {listed(first)}" if first else ""),
            "give every element a value before it is used, for example with linalg.fill",
            origin and Note(origin.location, f"this '{origin.name}' left it undefined"),
        )

    __array__ = __bool__ = __index__ = __int__ = observe


def listed(numbers: Iterable[Any]) -> str:
    return f"[{', '.join(str(number) for number in numbers)}]"


def distinct(array: Array) -> Array:
    """One element for each that has a place of its own: broadcast dimensions shrink to 1."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def partly(data: Any, undefined: Any, origin: Operation | None) -> Any:
    """`data`, less the elements where `undefined`, which broadcasts to it, is true."""
    if not data.size or not np.count_nonzero(distinct(undefined)):
        return data
    if undefined.shape != data.shape:
        undefined = np.broadcast_to(undefined, data.shape)
    return Partial(data, undefined, origin)


def cell(element: Type) -> tuple[np.dtype[Any], Shape]:
    """The dtype of a container's elements, and the dimensions that they add if they are vectors."""
    if isinstance(element, VectorType):
        return dtype_of(element.element), element.shape
    return dtype_of(element), ()


def checked_sizes(sizes: Iterable[Any]) -> Shape:
    shape = tuple(map(int, sizes))
    if shape and min(shape) < 0:
        raise Trap(f"is given a negative size: {listed(shape)}")
    return shape


def checked_shape(sizes: Iterable[Any]) -> Shape:
    if math.prod(filter(None, shape := checked_sizes(sizes))) > limits.ELEMENTS:
        raise MemoryError
    return shape


def undefined(shape: Shape, element: Type, origin: Operation) -> Any:
    """A value with no defined element. It takes no memory."""
    dtype, inner = cell(element)
    return partly(np.broadcast_to(np.zeros((), dtype), shape + inner), np.True_, origin)


def observed(value: Any) -> Any:
    """A value, known to be defined throughout."""
    return value.observe() if type(value) is Partial else value


def data_of(value: Any) -> Any:
    return value.data if type(value) is Partial else value


def undefined_of(value: Any) -> Any:
    if type(value) is Partial:
        return value.undefined
    return np.broadcast_to(np.False_, value.shape) if value.shape else np.False_


def origin_of(values: Iterable[Any]) -> Operation | None:
    return next((value.origin for value in values if type(value) is Partial), None)


def move(how: Callable[[*Values], Any], *values: *Values) -> Any:
    """Apply a function that only picks and places elements, whatever their type."""
    rearrange: Function = how
    if Partial not in map(type, values):
        return rearrange(*values)
    data = rearrange(*map(data_of, values))
    return partly(data, rearrange(*map(undefined_of, values)), origin_of(values))


def compute(what: Callable[[*Values], Any], *values: *Values) -> Any:
    """Apply a function element by element. It may make undefined elements of its own."""
    function: Function = what
    if Partial not in map(type, values):
        return function(*values)
    result = function(*map(data_of, values))
    tainted: Any = np.False_
    for value in (*values, result):
        if type(value) is Partial:
            tainted = tainted | distinct(value.undefined)
    return partly(data_of(result), tainted, origin_of(values))


def take(value: Any, key: Any) -> Any:
    """`value[key]`."""
    if type(value) is Partial:
        return partly(value.data[key], value.undefined[key], value.origin)
    return value[key]


def broadcast(value: Any, shape: Shape) -> Any:
    return value if value.shape == shape else move(lambda x: np.broadcast_to(x, shape), value)


def reshape(value: Any, shape: Shape) -> Any:
    return move(lambda x: x.reshape(shape), value)


def transpose(value: Any, order: Sequence[int]) -> Any:
    return move(lambda x: x.transpose(order), value)


def concatenate(axis: int, *values: Any) -> Any:
    def join(*parts: Any) -> Any:
        return np.concatenate(parts, axis)

    return move(join, *values)


def stack(*values: Any) -> Any:
    def join(*parts: Any) -> Any:
        return np.array(parts)

    return move(join, *values)


def where(condition: Any, x: Any, y: Any) -> Any:
    """NumPy's `where`, but scalars stay scalars."""
    return cast(Array, np.where(condition, x, y))[()]


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Only the chosen element has to be defined."""
    mask = data_of(condition)
    chosen = move(lambda x, y: where(mask, x, y), if_true, if_false)
    return compute(lambda x, _: x, chosen, condition)


class Grid:
    """An array that is written in place, with a record of which elements are undefined."""

    __slots__ = ("data", "origin", "undefined")

    def __init__(self, value: Any) -> None:
        """Start from a copy of `value`."""
        self.data: Array = np.array(data_of(value), order="C")
        self.undefined: Array | None = None
        self.origin: Operation | None = None
        if type(value) is Partial:
            self.undefined, self.origin = np.array(value.undefined, order="C"), value.origin

    def __getitem__(self, key: Any) -> Any:
        data = self.data[key].copy()
        if self.undefined is None:
            return data
        return partly(data, self.undefined[key].copy(), self.origin)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is Partial:
            if self.undefined is None:
                self.undefined = np.zeros(self.data.shape, np.bool_)
            self.data[key], self.undefined[key] = value.data, value.undefined
            self.origin = value.origin
        else:
            self.data[key] = value
            if self.undefined is not None:
                self.undefined[key] = False

    def value(self) -> Any:
        """The contents, not copied: they change with the next write."""
        if self.undefined is None:
            return self.data
        return partly(self.data, self.undefined, self.origin)


def updated(whole: Any, key: Any, part: Any) -> Any:
    """A value equal to `whole` except at `key`, where it holds `part`."""
    grid = Grid(whole)
    grid[key] = part
    return grid.value()


def fill_in(static: Iterable[int], dynamic: Iterable[Any]) -> list[int]:
    """Put run-time numbers in the dynamic places of a list."""
    numbers = iter(dynamic)
    return [int(next(numbers)) if item == DYNAMIC else item for item in static]


def require_equal(what: str, first: Shape, second: Shape) -> None:
    if first != second:
        raise Trap(f"has sizes that disagree: {what} are {listed(first)} and {listed(second)}")


def out_of_bounds(index: int, dim: int, size: int) -> Trap:
    return Trap(f"is out of bounds: index {index} in dimension {dim}, whose size is {size}")


def checked_indices(indices: Sequence[Any], shape: Shape) -> tuple[Any, ...]:
    """Indices, each a number or an array of them, as a key that is known to be in bounds."""
    for dim, index in enumerate(indices):
        size = shape[dim]
        if index.__class__ is np.ndarray:
            low, high = (index.min(), index.max()) if index.size else (0, -1)
        else:
            low = high = int(index)
        if low < 0 or high >= size:
            raise out_of_bounds(low if low < 0 else high, dim, size)
    return tuple(indices)
