"""Tensors as values: making them, and reading and replacing their parts."""

from collections.abc import Iterable, Sequence
from typing import Self

from terrace.dialects.mixed import (
    COLLAPSE,
    EXPAND,
    REASSOCIATION,
    SLICE,
    Index,
    Reassociation,
    Slice,
    Sliced,
    dynamic_part,
    mix,
    static_part,
)
from terrace.ir import AnyValue, Dialect, Effects, Op, Trait, codecs
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    Prop,
    Result,
    always,
    element_of,
    prop,
    same_type_as,
)
from terrace.ir.types import INDEX, IndexType, RankedTensorType, TensorType, Type, element_type

dialect = Dialect("tensor")


@dialect.op("empty", effects=Effects.PURE)
class Empty(Op):
    """A tensor whose elements are undefined."""

    syntax = "({dynamic_sizes}) {attrs} : {result.type}"

    dynamic_sizes: Operands[IndexType]
    result: Result[RankedTensorType]

    @classmethod
    def of(cls, sizes: Sequence[Index], element: Type) -> Self:
        return cls(dynamic_part(sizes), RankedTensorType(static_part(sizes), element))

    @property
    def sizes(self) -> tuple[Index, ...]:
        return mix(self.result.type.shape, self.dynamic_sizes)


@dialect.op("dim", effects=Effects.PURE)
class Dim(Op):
    syntax = "{attrs} {source}, {index} : {source.type}"
    result_names = ("dim",)
    source: Operand[TensorType]
    index: Operand[IndexType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("cast", effects=Effects.PURE)
class Cast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    result_names = ("cast",)
    source: Operand[TensorType]
    result: Result[TensorType]


@dialect.op("extract", effects=Effects.PARTIAL)
class Extract(Op):
    syntax = "{tensor}[{indices}] {attrs} : {tensor.type}"
    result_names = ("extracted",)
    tensor: Operand[RankedTensorType]
    indices: Operands[IndexType]
    result: Result[Type] = same_type_as("tensor", element_type)


@dialect.op("insert", effects=Effects.PARTIAL)
class Insert(Op):
    """A tensor equal to `dest` except at `indices`, where it holds `scalar`."""

    syntax = "{scalar} into {dest}[{indices}] {attrs} : {dest.type}"
    result_names = ("inserted",)

    scalar: Operand[Type] = element_of("dest")
    dest: Operand[RankedTensorType]
    indices: Operands[IndexType]
    result: Result[RankedTensorType] = same_type_as("dest")


@dialect.op("extract_slice", effects=Effects.PARTIAL)
class ExtractSlice(Sliced):
    syntax = "{source}" + SLICE + " {attrs} : {source.type} to {result.type}"
    result_names = ("extracted_slice",)
    source: Operand[RankedTensorType]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[RankedTensorType]

    @classmethod
    def of(cls, source: AnyValue, part: Slice, shape: Iterable[int] | None = None) -> Self:
        """`shape` may leave out unit dimensions."""
        whole = source.typed(RankedTensorType).type
        kept = static_part(part.sizes) if shape is None else shape
        return cls(source, *part.fields(), whole.with_shape(kept))


@dialect.op("insert_slice", effects=Effects.PARTIAL)
class InsertSlice(Sliced):
    syntax = "{source} into {dest}" + SLICE + " {attrs} : {source.type} into {dest.type}"
    result_names = ("inserted_slice",)
    source: Operand[RankedTensorType]
    dest: Operand[RankedTensorType]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[RankedTensorType] = same_type_as("dest")


@dialect.op("parallel_insert_slice", effects=Effects.WRITE)
class ParallelInsertSlice(Sliced):
    """One thread's part of a shared result of an `scf.forall`."""

    syntax = InsertSlice.syntax
    parents = ("scf.forall.in_parallel",)

    source: Operand[RankedTensorType]
    dest: Operand[RankedTensorType]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)


@dialect.op("collapse_shape", effects=Effects.PURE)
class CollapseShape(Op):
    syntax = COLLAPSE
    result_names = ("collapsed",)
    src: Operand[RankedTensorType]
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[RankedTensorType]


@dialect.op("expand_shape", effects=Effects.PURE)
class ExpandShape(Op):
    syntax = EXPAND
    result_names = ("expanded",)
    src: Operand[RankedTensorType]
    output_shape: Operands[IndexType]
    static_output_shape: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[RankedTensorType]

    @property
    def sizes(self) -> tuple[Index, ...]:
        return mix(self.static_output_shape, self.output_shape)


@dialect.op("reshape", effects=Effects.PURE)
class Reshape(Op):
    syntax = "{source}({shape}) {attrs} : {functional(source, shape, result)}"
    result_names = ("reshape",)
    source: Operand[TensorType]
    shape: Operand[RankedTensorType]
    result: Result[TensorType]


@dialect.op("pad", effects=Effects.PURE)
class Pad(Op):
    """`region` takes the indices of an added element and yields its value."""

    syntax = (
        "{source} {nofold} low{mixed(low, static_low)} high{mixed(high, static_high)} {region}"
        " {attrs} : {source.type} to {result.type}"
    )
    result_names = ("padded",)

    source: Operand[RankedTensorType]
    low: Operands[IndexType]
    high: Operands[IndexType]
    static_low: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_high: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[RankedTensorType]
    region: Body
    nofold: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("concat", effects=Effects.PURE)
class Concat(Op):
    syntax = "dim({dim}) {inputs} {attrs} : {functional(inputs, result)}"
    result_names = ("concat",)
    dim: Prop[int] = prop(codecs.INT64)
    inputs: Operands[RankedTensorType]
    result: Result[RankedTensorType]


@dialect.op("generate", effects=Effects.PURE)
class Generate(Op):
    syntax = "{dynamic_extents} {body} {attrs} : {result.type}"
    result_names = ("generated",)
    dynamic_extents: Operands[IndexType]
    result: Result[RankedTensorType]
    body: Body


@dialect.op("from_elements", effects=Effects.PURE)
class FromElements(Op):
    syntax = "{elements} {attrs} : {result.type}"
    result_names = ("from_elements",)
    elements: Operands[Type] = element_of("result")
    result: Result[RankedTensorType]


@dialect.op("splat", effects=Effects.PURE)
class Splat(Op):
    syntax = "{input}{?[{dynamic_sizes}]?} {attrs} : {result.type}"
    result_names = ("splat",)
    input: Operand[Type] = element_of("result")
    dynamic_sizes: Operands[IndexType]
    result: Result[RankedTensorType]


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{value} {attrs} : {value.type}"
    parents = ("tensor.generate", "tensor.pad")
    value: Operand[Type]
