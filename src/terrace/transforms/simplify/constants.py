"""Rules that compute at compile time what depends on constants alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import limits
from terrace.analysis import nests
from terrace.dialects import arith, linalg, tensor
from terrace.errors import Error
from terrace.interpreter import evaluate
from terrace.interpreter.lanes import runs_on_lanes
from terrace.ir import AnyValue, Builder, Value
from terrace.ir.attributes import (
    Attribute,
    DenseElements,
    Elements,
    FloatAttr,
    IntegerAttr,
    scalar_array,
    scalar_attr,
)
from terrace.ir.rewrite import Rules
from terrace.ir.types import RankedTensorType, ShapedType
from terrace.transforms.simplify.reshapes import Reshape

CONSTANTS = Rules()


def constant_elements(value: AnyValue) -> Elements | None:
    found = arith.constant_value(value)
    return found if isinstance(found, Elements) else None


def constant_tensor(b: Builder, data: NDArray[Any], like: RankedTensorType) -> AnyValue:
    return b.add(arith.Constant.of(DenseElements(like.with_shape(data.shape), data))).result


def _values(value: AnyValue) -> NDArray[Any] | None:
    found, type = constant_elements(value), value.type
    if not found or not isinstance(type, RankedTensorType) or not nests.is_number(type.element):
        return None
    return None if type.encoding else found.array()


@CONSTANTS.rule(tensor.ExpandShape, tensor.CollapseShape, tensor.ExtractSlice)
def fold_view(op: Reshape | tensor.ExtractSlice, b: Builder) -> AnyValue | None:
    """A reshape or a slice of a constant is a view of its data."""
    type, source = op.result.type, constant_elements(op.operands[0])
    if not type.is_static or len(op.operands) > 1 or (data := _values(op.operands[0])) is None:
        return None
    if source and source.splat:
        return b.add(arith.Constant.of(DenseElements(type, scalar_array(source.splat)))).result
    if isinstance(op, tensor.ExtractSlice):
        box = list(zip(op.static_offsets, op.static_sizes, op.static_strides, strict=True))
        if any(start < 0 or step <= 0 for start, _, step in box):
            return None
        data = data[tuple(slice(start, start + n * step, step) for start, n, step in box)]
    return constant_tensor(b, data.reshape(type.shape), type) if data.size == type.size else None


@CONSTANTS.rule(linalg.Generic)
def fold_generic(op: linalg.Generic, b: Builder) -> Sequence[AnyValue] | None:
    """A generic op on constants is a constant, unless it faults or is better left a recipe."""
    if not all(constant_elements(value) for value in op.inputs) or not _pays(op):
        return None
    arrays = [*map(_values, op.inputs), *(_start(op, output) for output in op.outputs)]
    if any(array is None for array in arrays) or not all(map(arith.constant_value, op.captures())):
        return None
    try:
        results = evaluate(op, arrays)
    except Error:
        return None  # The fault belongs to run time, where it has a place and a message.
    pairs = zip(results, op.results, strict=True)
    return [constant_tensor(b, data, result.type) for data, result in pairs]


def _pays(op: linalg.Generic) -> bool:
    if not nests.is_regular(op) or not all(result.type.is_static for result in op.results):
        return False
    tables = [found for found in map(constant_elements, op.captures()) if found and not found.splat]
    shapes = [*(access.shape for access in nests.inputs(op)), *(t.type.shape for t in tables)]
    largest_input = max(map(math.prod, shapes), default=0)
    largest = max(result.type.size for result in op.results)
    if nests.only_moves(op) or not (
        op.inputs or any(i.result.uses for i in op.find(linalg.LoopIndex))
    ):
        return largest <= largest_input  # A fill or a broadcast costs nothing once fused.
    sizes = nests.loop_sizes(op)
    depth = nests.nominal_count(sizes[loop] for loop in nests.loops(op, linalg.REDUCTION))
    if not runs_on_lanes(op.body):  # Then the interpreter takes every trip by itself.
        return largest * depth <= limits.FOLDED_REDUCTION
    return depth <= limits.FOLDED_REDUCTION and largest * depth <= max(
        largest_input, limits.FOLDED_ELEMENTS
    )


def _start(op: linalg.Generic, output: Value[ShapedType]) -> NDArray[Any] | None:
    """An output's first contents, if they are constant. If they are never read, any will do."""
    scalar: Attribute | None = None
    if nests.is_elementwise(op):
        scalar = scalar_attr(0, output.type.element)
    elif isinstance(fill := output.owner, linalg.Generic) and nests.only_moves(fill):
        scalar = arith.constant_value(fill.body.entry.terminator.operands[0])
    if isinstance(scalar, IntegerAttr | FloatAttr):
        return np.broadcast_to(scalar_array(scalar), output.type.shape)
    return _values(output)
