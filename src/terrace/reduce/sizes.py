"""Smaller sizes for the tensors of a case.

Nothing here knows which dimensions must agree. Equal sizes are taken to belong together, and change
together, in types, constants, slices and inputs. The verifier rejects the guesses that are wrong.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

from terrace.comparison import Array
from terrace.errors import Error
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import DenseElements, Elements
from terrace.ir.types import FunctionType, RankedTensorType, Type
from terrace.reduce.case import Case

_LISTS_OF_SIZES = "static_sizes", "static_output_shape"


def resizings(case: Case) -> Iterator[Case]:
    """Copies of a case in which some sizes are smaller, the largest ones first."""
    types = [value.type for op in case.module.walk() for value in _defined_by(op)]
    shapes = [type.shape for type in types if isinstance(type, RankedTensorType)]
    shapes += [array.shape for array in case.arguments]
    sizes = sorted({size for shape in shapes for size in shape if size > 1}, reverse=True)
    for size in sizes:
        for loss in dict.fromkeys([size - 1, size // 2, max(size // 8, 1)]):
            yield _resized(case, {size: size - loss})
            if size != sizes[0]:  # An image shrinks by as much as its convolution does.
                yield _resized(case, {other: other - loss for other in sizes if other >= size})


def _defined_by(op: Operation) -> list[AnyValue]:
    blocks = (block for region in op.regions for block in region.blocks)
    return [*op.values, *(argument for block in blocks for argument in block.arguments)]


def _resized(original: Case, new: Mapping[int, int]) -> Case:
    def shape(sizes: Iterable[int]) -> tuple[int, ...]:
        return tuple(new.get(size, size) for size in sizes)

    def retyped(type: Type) -> Type:
        if isinstance(type, FunctionType):
            return FunctionType(*(tuple(map(retyped, ts)) for ts in (type.inputs, type.results)))
        return type.with_shape(shape(type.shape)) if isinstance(type, RankedTensorType) else type

    def cropped(array: Array) -> Array:
        return array[(*map(slice, shape(array.shape)), ...)]

    def resized(name: str, given: Any) -> Any:
        if isinstance(given, Elements) and isinstance(given.type, RankedTensorType):
            with suppress(Error):  # The file may have left its data out.
                data = cropped(given.array()) if given.splat is None else given.array().flat[:1]
                return DenseElements(given.type.with_shape(shape(given.type.shape)), data)
        if name in _LISTS_OF_SIZES:
            return shape(cast("tuple[int, ...]", given))
        return retyped(given) if isinstance(given, Type) else given

    case = original.copy()
    case.values = {value: cropped(case.values[value]) for value in case.parameters}
    for op in case.module.walk():
        for value in _defined_by(op):
            value.retype(retyped(value.type))
        op.properties = {name: resized(name, given) for name, given in op.properties.items()}
    return case
