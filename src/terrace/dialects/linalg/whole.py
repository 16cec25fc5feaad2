"""Ops on whole tensors or buffers that have no body: packing, softmax and Winograd's transforms."""

from typing import ClassVar

from terrace.dialects import checks
from terrace.dialects.destinations import WithDestinations, tensor_types
from terrace.dialects.linalg.structured import dialect
from terrace.ir import codecs
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalOperand,
    Prop,
    Result,
    Results,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.types import DYNAMIC, I32, FloatType, IndexType, RankedTensorType, ShapedType, Type


@dialect.op("softmax")
class Softmax(WithDestinations):
    syntax = (
        "{attrs} dimension({dimension}) ins({input} : {input.type}) outs({output} : {output.type})"
        " {?-> {results.type}?}"
    )
    input: Operand[ShapedType]
    output: Operand[ShapedType]
    dimension: Prop[int] = prop(codecs.INT64)
    results: Results[RankedTensorType]

    def verify(self) -> None:
        checks.tensors_or_memrefs(self, "operands", self.operands)
        if not isinstance(self.input.type.element, FloatType):
            raise self.error(f"works on floats, not on {self.input.type}", fix="convert it first")
        checks.same_elements(self, self.input.type, self.output.type)
        checks.compatible_shapes(self, self.input.type, self.output.type)
        checks.dimensions(self, "dimension", [self.dimension], self.input.type.rank)
        checks.same_types(self, "its results", self.values, tensor_types([self.output]))


_TILING = (
    " {?outer_dims_perm = {outer_dims_perm}?} inner_dims_pos = {inner_dims_pos}"
    " inner_tiles = {mixed(inner_tiles, static_inner_tiles)} into {dest} {attrs}"
    " : {source.type} -> {dest.type}"
)


class Relayout(WithDestinations):
    """Between a plain tensor and one cut into tiles, whose own dimensions come last."""

    source: Operand[RankedTensorType]
    dest: Operand[RankedTensorType]
    inner_dims_pos: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_inner_tiles: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    outer_dims_perm: Prop[tuple[int, ...] | None] = prop(codecs.INT64S, default=None)
    result: Result[RankedTensorType] = same_type_as("dest")

    def check_tiling(self, plain: ShapedType, packed: ShapedType, must_divide: bool) -> None:
        dims, tiles = self.inner_dims_pos, self.static_inner_tiles
        order = self.outer_dims_perm or range(plain.rank)
        checks.same_elements(self, plain, packed)
        checks.mixed(self, "tiles", tiles, self.schema.operands[-1].values(self))
        checks.dimensions(self, "inner_dims_pos", dims, plain.rank)
        checks.permutation(self, "outer_dims_perm", order, plain.rank)
        checks.count(self, "tiles", len(tiles), len(dims), "entry of inner_dims_pos")
        outer = list(plain.shape)
        for dim, tile in zip(dims, tiles, strict=True):
            if DYNAMIC != tile <= 0:
                raise self.error(f"has the tile size {tile}", fix="give a positive size")
            is_known = DYNAMIC not in (outer[dim], tile)
            if is_known and must_divide and outer[dim] % tile:
                message = f"has the tile size {tile}, which does not divide {outer[dim]}"
                raise self.error(message, fix="give a padding_value")
            outer[dim] = -(-outer[dim] // tile) if is_known else DYNAMIC
        checks.has_shape(self, "its packed side", packed, [*(outer[dim] for dim in order), *tiles])


@dialect.op("pack")
class Pack(Relayout):
    """Cuts `source` into tiles, and fills partial ones with `padding_value`."""

    syntax = "{source} {?padding_value({padding_value} : {padding_value.type})?}" + _TILING
    result_names = ("pack",)
    padding_value: OptionalOperand[Type] = optional(default=None)
    inner_tiles: Operands[IndexType] = optional(default=())

    def verify(self) -> None:
        self.check_tiling(self.source.type, self.dest.type, must_divide=not self.padding_value)
        if self.padding_value:
            checks.is_type(self, "its padding", self.padding_value.type, self.source.type.element)


@dialect.op("unpack")
class UnPack(Relayout):
    """Joins tiles again, and drops their padding."""

    syntax = "{source}" + _TILING
    result_names = ("unpack",)
    inner_tiles: Operands[IndexType] = optional(default=())

    def verify(self) -> None:
        self.check_tiling(self.dest.type, self.source.type, must_divide=False)


class Winograd(WithDestinations):
    """One of the three transforms of a convolution by Winograd's F(m, r)."""

    syntax = (
        "{attrs} fmr({fmr}) ins({input} : {input.type}) outs({output} : {output.type})"
        " -> {result.type}"
    )
    ranks: ClassVar[tuple[int, int]]
    input: Operand[RankedTensorType]
    output: Operand[RankedTensorType]
    fmr: Prop[str] = prop(codecs.numbered("F_2_3 F_4_3 F_2_5", I32))
    result: Result[RankedTensorType] = same_type_as("output")

    def verify(self) -> None:
        checks.same_elements(self, self.input.type, self.output.type)
        if (self.input.type.rank, self.output.type.rank) != self.ranks:
            raise self.error(f"needs an input and an output of ranks {self.ranks}")


dialect.row(Winograd, "winograd_filter_transform", ranks=(4, 4))
dialect.row(Winograd, "winograd_input_transform", ranks=(4, 6))
dialect.row(Winograd, "winograd_output_transform", ranks=(6, 4))
