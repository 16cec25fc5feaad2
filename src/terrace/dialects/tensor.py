"""Tensors as values: making them, and reading and replacing their parts."""

from collections.abc import Iterable, Sequence
from typing import Self

from terrace.dialects import checks
from terrace.dialects.mixed import (
    SLICE,
    Collapsing,
    Expanding,
    Index,
    Slice,
    Sliced,
    Slicing,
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
from terrace.ir.types import (
    DYNAMIC,
    INDEX,
    IndexType,
    RankedTensorType,
    ShapedType,
    TensorType,
    Type,
    element_type,
)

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

    def verify(self) -> None:
        checks.dynamic_sizes(self, self.result.type, self.dynamic_sizes)


@dialect.op("dim", effects=Effects.PURE)
class Dim(Op):
    syntax = "{attrs} {source}, {index} : {source.type}"
    result_names = ("dim",)
    source: Operand[TensorType]
    index: Operand[IndexType]
    result: Result[IndexType] = always(INDEX)

    def verify(self) -> None:
        checks.has_dimensions(self, self.source.type)


@dialect.op("cast", effects=Effects.PURE)
class Cast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    result_names = ("cast",)
    source: Operand[TensorType]
    result: Result[TensorType]

    def verify(self) -> None:
        checks.same_elements(self, self.source.type, self.result.type)
        checks.compatible_shapes(self, self.source.type, self.result.type)


@dialect.op("extract", effects=Effects.PARTIAL)
class Extract(Op):
    syntax = "{tensor}[{indices}] {attrs} : {tensor.type}"
    result_names = ("extracted",)
    tensor: Operand[RankedTensorType]
    indices: Operands[IndexType]
    result: Result[Type] = same_type_as("tensor", element_type)

    def verify(self) -> None:
        checks.indices(self, self.tensor, self.indices)


@dialect.op("insert", effects=Effects.PARTIAL)
class Insert(Op):
    """A tensor equal to `dest` except at `indices`, where it holds `scalar`."""

    syntax = "{scalar} into {dest}[{indices}] {attrs} : {dest.type}"
    result_names = ("inserted",)

    scalar: Operand[Type] = element_of("dest")
    dest: Operand[RankedTensorType]
    indices: Operands[IndexType]
    result: Result[RankedTensorType] = same_type_as("dest")

    def verify(self) -> None:
        checks.indices(self, self.dest, self.indices)


@dialect.op("extract_slice", effects=Effects.PARTIAL)
class ExtractSlice(Slicing[RankedTensorType, RankedTensorType]):
    result_names = ("extracted_slice",)

    @classmethod
    def of(cls, source: AnyValue, part: Slice, shape: Iterable[int] | None = None) -> Self:
        """`shape` may leave out unit dimensions."""
        whole = source.typed(RankedTensorType).type
        kept = static_part(part.sizes) if shape is None else shape
        return cls(source, *part.fields(), whole.with_shape(kept))

    def verify(self) -> None:
        self.check_slice(self.source.type, self.result.type)


class Inserting(Sliced):
    """`dest` with `source` at these offsets, sizes and strides."""

    syntax = "{source} into {dest}" + SLICE + " {attrs} : {source.type} into {dest.type}"
    source: Operand[RankedTensorType]
    dest: Operand[RankedTensorType]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)

    def verify(self) -> None:
        self.check_slice(self.dest.type, self.source.type)


@dialect.op("insert_slice", effects=Effects.PARTIAL)
class InsertSlice(Inserting):
    result_names = ("inserted_slice",)
    result: Result[RankedTensorType] = same_type_as("dest")


@dialect.op("parallel_insert_slice", effects=Effects.WRITE)
class ParallelInsertSlice(Inserting):
    """One thread's part of a shared result of an `scf.forall`."""

    parents = ("scf.forall.in_parallel",)


@dialect.op("collapse_shape")
class CollapseShape(Collapsing[RankedTensorType]):
    result_names = ("collapsed",)


@dialect.op("expand_shape")
class ExpandShape(Expanding[RankedTensorType]):
    result_names = ("expanded",)


@dialect.op("reshape", effects=Effects.PURE)
class Reshape(Op):
    syntax = "{source}({shape}) {attrs} : {functional(source, shape, result)}"
    result_names = ("reshape",)
    source: Operand[TensorType]
    shape: Operand[RankedTensorType]
    result: Result[TensorType]

    def verify(self) -> None:
        old, new = self.source.type, self.result.type
        checks.reshape_by_operand(self, old, self.shape.type, new)
        sizes = {type.size if isinstance(type, ShapedType) else DYNAMIC for type in (old, new)}
        if len(sizes - {DYNAMIC}) > 1:
            raise self.error(f"needs {old} and {new} to have as many elements")


@dialect.op("pad", effects=Effects.PURE)
class Pad(Op):
    """`region` takes the indices of an added element and yields its value.

    A negative amount crops if it is written in the op, and is a fault if it is an operand.
    """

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

    @property
    def crops(self) -> tuple[list[int], list[int]]:
        """How much the negative amounts written in the op take off each start, and each end."""
        low, high = (
            [-amount if DYNAMIC < amount < 0 else 0 for amount in amounts]
            for amounts in (self.static_low, self.static_high)
        )
        return low, high

    def verify(self) -> None:
        old, new = self.source.type, self.result.type
        for static, values in (self.static_low, self.low), (self.static_high, self.high):
            checks.count(self, "paddings", len(static), old.rank)
            checks.mixed(self, "paddings", static, values)
        checks.same_elements(self, old, new)
        parts = zip(old.shape, self.static_low, self.static_high, strict=True)
        wanted = [DYNAMIC if DYNAMIC in sizes else sum(sizes) for sizes in parts]
        checks.has_shape(self, "its result", new, wanted)
        if any(DYNAMIC == size != known for size, known in zip(new.shape, wanted, strict=True)):
            raise self.error(f"needs its result to have the shape {checks.shape_text(wanted)}")
        checks.body(self, self.region, [INDEX] * new.rank, Yield, [new.element])


@dialect.op("concat", effects=Effects.PURE)
class Concat(Op):
    syntax = "dim({dim}) {inputs} {attrs} : {functional(inputs, result)}"
    result_names = ("concat",)
    dim: Prop[int] = prop(codecs.INT64)
    inputs: Operands[RankedTensorType]
    result: Result[RankedTensorType]

    def verify(self) -> None:
        result, dim = self.result.type, self.dim
        checks.dimensions(self, "dim", [dim], result.rank)
        if not self.inputs:
            raise self.error("needs at least one input")
        shape = [DYNAMIC if i == dim else size for i, size in enumerate(result.shape)]
        for value in self.inputs:
            checks.same_elements(self, result, value.type)
            checks.has_shape(self, "each input", value.type, shape)
            known = zip(shape, value.type.shape, strict=True)
            shape = [DYNAMIC if i == dim else max(sizes) for i, sizes in enumerate(known)]
        sizes = [value.type.shape[dim] for value in self.inputs]
        shape[dim] = DYNAMIC if DYNAMIC in sizes else sum(sizes)
        checks.has_shape(self, "its result", result, shape)


@dialect.op("generate", effects=Effects.PURE)
class Generate(Op):
    syntax = "{dynamic_extents} {body} {attrs} : {result.type}"
    result_names = ("generated",)
    dynamic_extents: Operands[IndexType]
    result: Result[RankedTensorType]
    body: Body

    def verify(self) -> None:
        type = self.result.type
        checks.dynamic_sizes(self, type, self.dynamic_extents)
        checks.body(self, self.body, [INDEX] * type.rank, Yield, [type.element])


@dialect.op("from_elements", effects=Effects.PURE)
class FromElements(Op):
    syntax = "{elements} {attrs} : {result.type}"
    result_names = ("from_elements",)
    elements: Operands[Type] = element_of("result")
    result: Result[RankedTensorType]

    def verify(self) -> None:
        if not (type := self.result.type).is_static:
            raise self.error(f"needs a result with no '?', not {type}")
        checks.count(self, "elements", len(self.elements), type.size, f"element of {type}")


@dialect.op("splat", effects=Effects.PURE)
class Splat(Op):
    syntax = "{input}{?[{dynamic_sizes}]?} {attrs} : {result.type}"
    result_names = ("splat",)
    input: Operand[Type] = element_of("result")
    dynamic_sizes: Operands[IndexType]
    result: Result[RankedTensorType]

    def verify(self) -> None:
        checks.dynamic_sizes(self, self.result.type, self.dynamic_sizes)


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{value} {attrs} : {value.type}"
    parents = ("tensor.generate", "tensor.pad")
    value: Operand[Type]


@dialect.op("rank", effects=Effects.PURE)
class Rank(Op):
    syntax = "{tensor} {attrs} : {tensor.type}"
    result_names = ("rank",)
    tensor: Operand[TensorType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("bitcast", effects=Effects.PURE)
class Bitcast(Op):
    syntax = Cast.syntax
    source: Operand[TensorType]
    result: Result[TensorType]

    def verify(self) -> None:
        old, new = self.source.type, self.result.type
        checks.compatible_shapes(self, old, new)
        if getattr(old.element, "width", 0) != getattr(new.element, "width", None):
            raise self.error(f"needs {old} and {new} to have equally wide integers or floats")


def _check_gathered(
    op: Op, whole: ShapedType, indices: ShapedType, dims: Sequence[int], parts: ShapedType
) -> None:
    checks.dimensions(op, "dims", dims, whole.rank)
    checks.signless_integers(op, "indices", indices)
    checks.same_elements(op, whole, parts)
    if not dims or list(dims) != sorted(dims) or indices.shape[-1:] != (len(dims),):
        raise op.error(f"needs rising dims, as many as the last size of {indices}")
    full = indices.shape[:-1] + tuple(1 if d in dims else n for d, n in enumerate(whole.shape))
    reduced = indices.shape[:-1] + tuple(n for d, n in enumerate(whole.shape) if d not in dims)
    if parts.shape not in (full, reduced):
        shapes = f"{checks.shape_text(full)} or {checks.shape_text(reduced)}"
        raise op.error(f"needs {parts} to have the shape {shapes}")


@dialect.op("gather", effects=Effects.PARTIAL)
class Gather(Op):
    """The slices of `source` at the coordinates that the last dimension of `indices` holds."""

    syntax = (
        "{source}[{indices}] gather_dims({gather_dims}) {unique} {attrs}"
        " : {functional(source, indices, result)}"
    )
    result_names = ("gather",)
    source: Operand[RankedTensorType]
    indices: Operand[RankedTensorType]
    gather_dims: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[RankedTensorType]
    unique: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        _check_gathered(
            self, self.source.type, self.indices.type, self.gather_dims, self.result.type
        )


@dialect.op("scatter", effects=Effects.PARTIAL)
class Scatter(Op):
    """`dest` with the slices of `source` at the coordinates that `indices` holds."""

    syntax = (
        "{source} into {dest}[{indices}] scatter_dims({scatter_dims}) {unique} {attrs}"
        " : {functional(source, dest, indices, result)}"
    )
    result_names = ("scatter",)
    source: Operand[RankedTensorType]
    dest: Operand[RankedTensorType]
    indices: Operand[RankedTensorType]
    scatter_dims: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[RankedTensorType] = same_type_as("dest")
    unique: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        _check_gathered(
            self, self.dest.type, self.indices.type, self.scatter_dims, self.source.type
        )
        if not self.unique:
            raise self.error("needs coordinates that are known to differ", fix="write 'unique'")
