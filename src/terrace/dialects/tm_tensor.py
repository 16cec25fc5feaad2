"""torch-mlir's own ops, which the import pass rewrites into upstream's."""

from collections.abc import Sequence
from typing import NamedTuple

from terrace.dialects import arith, checks
from terrace.dialects.destinations import WithDestinations, tensor_types
from terrace.ir import Dialect, Effects, Op, Region, Trait, codecs
from terrace.ir.fields import Body, Operands, Prop, Results, prop
from terrace.ir.types import DYNAMIC, I1, RankedTensorType, ShapedType, Type

dialect = Dialect("tm_tensor")


class Combining(WithDestinations):
    """Reads `inputs`, and gives one updated tensor for each of `outputs`."""

    inputs: Operands[ShapedType]
    outputs: Operands[ShapedType]

    def check_operands(self, inputs: Sequence[int], outputs: int) -> None:
        """`inputs` are the numbers of inputs that it may have."""
        if len(self.inputs) not in inputs or len(self.outputs) != outputs:
            allowed = " or ".join(map(str, inputs))
            raise self.error(f"needs {allowed} inputs and {outputs} outputs")
        checks.tensors_or_memrefs(self, "operands", self.operands)
        checks.same_types(self, "its results", self.values, tensor_types(self.outputs))


def _check_indices(op: Op, indices: ShapedType) -> None:
    checks.signless_integers(op, "indices", indices)
    if indices.element is I1:
        raise op.error("cannot have truth values as its indices", fix="use i32 or i64")


_OPERANDS = "{ins_outs(inputs, outputs)} {region} {?-> {results.type}?}"


@dialect.op("scan")
class Scan(Combining):
    """Running combinations along a dimension. The outputs are the result and the accumulator."""

    syntax = "{attrs} dimension({dimension}) inclusive({inclusive}) " + _OPERANDS
    dimension: Prop[int] = prop(codecs.INT64)
    inclusive: Prop[bool] = prop(codecs.BOOL)
    region: Body
    results: Results[RankedTensorType]

    def verify(self) -> None:
        self.check_operands([1], 2)
        source, (output, total) = self.inputs[0].type, (value.type for value in self.outputs)
        checks.dimensions(self, "dimension", [self.dimension], source.rank)
        checks.same_elements(self, source, output, total)
        checks.compatible_shapes(self, source, output)
        others = [size for dim, size in enumerate(source.shape) if dim != self.dimension]
        checks.has_shape(self, "its accumulator", total, others)
        checks.body(self, self.region, [source.element] * 2, Yield, [source.element])


@dialect.op("scatter", effects=Effects.PARTIAL)
class Scatter(Combining):
    """The inputs are updates and their indices. `region` takes an update and the old element."""

    syntax = "{attrs} unique_indices({unique_indices}) " + _OPERANDS
    dimension_map: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    unique_indices: Prop[bool] = prop(codecs.BOOL)
    region: Body
    results: Results[RankedTensorType]

    def verify(self) -> None:
        self.check_operands([2], 1)
        (updates, indices), output = (value.type for value in self.inputs), self.outputs[0].type
        _check_indices(self, indices)
        checks.has_dimensions(self, updates)
        checks.has_shape(self, "its indices", indices, [updates.shape[0], len(self.dimension_map)])
        if indices.shape[1] == DYNAMIC:
            fix = f"cast it, so that its last size is {len(self.dimension_map)}"
            raise self.error(f"needs a known number of indices in each row of {indices}", fix=fix)
        checks.dimensions(self, "dimension_map", self.dimension_map, output.rank)
        row = updates.shape[1:]  # It lies along the output's last dimensions.
        sizes = zip(reversed(row), reversed(output.shape), strict=False)
        is_too_large = any(DYNAMIC != room < size for size, room in sizes)
        if is_too_large or not 0 <= output.rank - len(row) <= len(self.dimension_map):
            raise self.error(f"cannot put the rows of {updates} into {output}")
        checks.body(self, self.region, [updates.element, output.element], Yield, [output.element])


@dialect.op("sort")
class Sort(Combining):
    """Sorts the outputs together. `region` takes two elements of each, and tells if in order.

    The sort is stable. If `region` is one comparison, NaN is the greatest number, as in PyTorch.
    """

    syntax = "{attrs} dimension({dimension}) " + _OPERANDS
    dimension: Prop[int] = prop(codecs.INT64)
    region: Body
    results: Results[RankedTensorType]

    def verify(self) -> None:
        self.check_operands([0], len(self.outputs) or 1)
        checks.dimensions(self, "dimension", [self.dimension], self.outputs[0].type.rank)
        for value in self.outputs:
            checks.compatible_shapes(self, self.outputs[0].type, value.type)
        pairs = [value.type.element for value in self.outputs for _ in range(2)]
        checks.body(self, self.region, pairs, Yield, [I1])


@dialect.op("topk")
class TopK(Combining):
    """The first values in the order that `region` gives, and their indices or the second input."""

    syntax = "{attrs} dimension({dimension}) " + _OPERANDS
    dimension: Prop[int] = prop(codecs.INT64)
    region: Body
    results: Results[RankedTensorType]

    def verify(self) -> None:
        self.check_operands([1, 2], 2)
        source = self.inputs[0].type
        checks.dimensions(self, "dimension", [self.dimension], source.rank)
        checks.same_elements(self, source, self.outputs[0].type)
        _check_indices(self, self.outputs[1].type)
        checks.same_elements(self, self.outputs[1].type, *checks.types_of(self.inputs[1:]))
        shape = [DYNAMIC if dim == self.dimension else n for dim, n in enumerate(source.shape)]
        for value in self.outputs:
            checks.has_shape(self, "each output", value.type, shape)
        checks.compatible_shapes(self, self.outputs[0].type, self.outputs[1].type)
        checks.compatible_shapes(self, source, self.inputs[-1].type)
        checks.body(self, self.region, [source.element] * 2, Yield, [I1])


class Comparison(NamedTuple):
    """An order by the numbers of one operand. Floats count as signed."""

    operand: int
    descends: bool
    is_signed: bool


def comparison(region: Region) -> Comparison | None:
    """The order that the region of a sort or a topk gives, if it only compares two elements."""
    block = region.entry
    test = block.terminator.operands[0].owner
    if test is not block.first or block.terminator.previous is not test:
        return None
    if (
        not isinstance(test, arith.CmpI | arith.CmpF)
        or not test.lhs.owner is test.rhs.owner is block
    ):
        return None
    kind, relation = test.predicate[0], test.predicate[1:]
    if test.lhs.index ^ test.rhs.index != 1 or relation not in ("lt", "le", "gt", "ge"):
        return None
    descends = relation.startswith("g") == (test.lhs.index < test.rhs.index)
    return Comparison(test.lhs.index // 2, descends, isinstance(test, arith.CmpF) or kind == "s")


@dialect.op("attention")
class Attention(Combining):
    """Scaled dot-product attention. The inputs are queries, keys, values and perhaps a mask.

    It computes in f64 if the queries are f64, and else in f32. A query whose keys are all masked
    gives zeros.
    """

    syntax = "{attrs} {ins_outs(inputs, outputs)} {?-> {results.type}?}"
    results: Results[RankedTensorType]

    def verify(self) -> None:
        self.check_operands([3, 4], 1)
        query, key, value, *masks = (each.type for each in self.inputs)
        if min(query.rank, value.rank) < 2:
            raise self.error("needs inputs of rank 2 or more")
        *batch, rows, depth = query.shape
        length, width = value.shape[-2:]
        checks.has_shape(self, "its keys", key, [*batch, length, depth])
        checks.has_shape(self, "its values", value, [*batch, length, width])
        checks.has_shape(self, "its output", self.outputs[0].type, [*batch, rows, width])
        for mask in masks:
            checks.has_shape(self, "its mask", mask, [*batch, rows, length])


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = ("tm_tensor.scan", "tm_tensor.scatter", "tm_tensor.sort", "tm_tensor.topk")
    yielded: Operands[Type]
