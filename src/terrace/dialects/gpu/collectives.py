"""Ops that the threads of a block or a subgroup run together."""

import re

from terrace.dialects import arith, checks, layouts
from terrace.dialects.gpu.launches import dialect
from terrace.ir import AnyValue, Effects, Op, Trait, codecs
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    OptionalOperand,
    Prop,
    Result,
    Results,
    always,
    of_type,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.types import (
    I1,
    I32,
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    OpaqueType,
    Type,
    VectorType,
)


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    yielded: Operands[Type] = optional(default=())


class Collective(Op):
    """Threads run it together, so it must stay where it is."""

    effects = Effects.OUTPUT


def _check_exchanged(op: Op, type: Type) -> None:
    element = type.element if isinstance(type, VectorType) and type.rank == 1 else type
    if not isinstance(element, IntegerType | FloatType):
        fix = "use an integer, a float, or a vector of them with one dimension"
        raise op.error(f"cannot pass {type} between lanes", fix=fix)


_REDUCTION = codecs.spelled("#gpu<all_reduce_op {}>", arith.COMBINING_KINDS)


@dialect.op("all_reduce")
class AllReduce(Collective):
    """Combines a value over a block's threads, by `op` or else by `body`."""

    syntax = "{?{op}?} {value} {uniform} {body} {attrs} : {functional(value, result)}"
    value: Operand[IntegerType | FloatType]
    body: Body
    result: Result[Type] = same_type_as("value")
    op: Prop[str | None] = prop(_REDUCTION, default=None)
    uniform: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        if bool(self.op) == bool(self.body.blocks):
            raise self.error("needs either a kind of reduction or a body")
        if self.body.blocks:
            checks.same_types(
                self, "its block's arguments", self.body.entry.arguments, [self.value.type] * 2
            )


@dialect.op("subgroup_reduce")
class SubgroupReduce(Collective):
    syntax = (
        "{op} {value} {uniform} {?cluster(size = {cluster_size}{?, stride = {cluster_stride}?})?}"
        " {attrs} : {functional(value, result)}"
    )
    op: Prop[str] = prop(_REDUCTION)
    value: Operand[Type]
    result: Result[Type] = same_type_as("value")
    uniform: Prop[bool] = prop(codecs.FLAG, default=False)
    cluster_size: Prop[int | None] = prop(codecs.INT32, default=None)
    cluster_stride: Prop[int] = prop(codecs.INT32, default=1)

    def verify(self) -> None:
        _check_exchanged(self, self.value.type)


@dialect.op("shuffle")
class Shuffle(Collective):
    """Another lane's value, and whether that lane exists."""

    syntax = "{mode} {value}, {offset}, {width} {attrs} : {value.type}"
    result_names = "shuffleResult", "valid"
    mode: Prop[str] = prop(codecs.spelled("#gpu<shuffle_mode {}>", "xor down up idx"))
    value: Operand[Type]
    offset: Operand[IntegerType] = of_type(I32)
    width: Operand[IntegerType] = of_type(I32)
    result: Result[Type] = same_type_as("value")
    valid: Result[IntegerType] = always(I1)

    def verify(self) -> None:
        _check_exchanged(self, self.value.type)


@dialect.op("rotate")
class Rotate(Collective):
    syntax = "{value}, {offset}, {width} {attrs} : {value.type}"
    value: Operand[Type]
    offset: Prop[int] = prop(codecs.INT32)
    width: Prop[int] = prop(codecs.INT32)
    result: Result[Type] = same_type_as("value")
    valid: Result[IntegerType] = always(I1)

    def verify(self) -> None:
        _check_exchanged(self, self.value.type)


@dialect.op("subgroup_broadcast")
class SubgroupBroadcast(Collective):
    syntax = "{value}, {broadcast_type} {lane} {attrs} : {value.type}"
    value: Operand[Type]
    lane: OptionalOperand[IntegerType] = of_type(I32)
    broadcast_type: Prop[str] = prop(
        codecs.spelled("#gpu<broadcast {}>", "first_active_lane specific_lane")
    )
    result: Result[Type] = same_type_as("value")

    def verify(self) -> None:
        if bool(self.lane) != (self.broadcast_type == "specific_lane"):
            raise self.error("needs a lane with specific_lane, and only then")


@dialect.op("warp_execute_on_lane_0")
class WarpExecuteOnLane0(Collective):
    """Runs `body` on one lane, with vectors that are spread over the warp outside it."""

    syntax = (
        "({lane})[{warp_size}] {?args({arguments} : {arguments.type})?} {arrow(results, round)}"
        " {body} {attrs}"
    )
    implicit_terminator = Yield
    lane: Operand[IndexType]
    warp_size: Prop[int] = prop(codecs.INT64)
    arguments: Operands[Type]
    results: Results[Type]
    body: Body

    def verify(self) -> None:
        arguments = self.body.entry.arguments if self.body.blocks else []
        end = checks.body(self, self.body, checks.types_of(arguments), Yield)
        checks.count(self, "block arguments", len(arguments), len(self.arguments), "argument")
        checks.count(self, "yielded values", len(end.slots), len(self.results), "result")
        for whole, share in zip(
            (*arguments, *end.operands), (*self.arguments, *self.results), strict=True
        ):
            checks.same_elements(self, whole.type, share.type)
            sizes = [getattr(value.type, "size", 1) for value in (whole, share)]
            if whole.type is not share.type and sizes[0] != sizes[1] * self.warp_size:
                raise self.error(f"cannot spread {whole.type} over the warp as {share.type}")


class Fragments(Collective):
    """Works on `!gpu.mma_matrix` values: matrices whose elements are spread over a subgroup."""

    def matrix(self, value: AnyValue) -> tuple[int, int, str, str]:
        """The rows, columns, element type and role of a fragment."""
        if (match := _MATRIX.fullmatch(str(value.type))) is None:
            raise self.error(f"needs a !gpu.mma_matrix, not {value.type}")
        return int(match[1]), int(match[2]), match[3], match[4]

    def verify(self) -> None:
        for value in (*self.operands, *self.values):
            if isinstance(value.type, OpaqueType):
                self.matrix(value)
            elif isinstance(value.type, MemRefType):
                layouts.check_unit_stride(self, value.type)


_MATRIX = re.compile(
    r'!gpu\.mma_matrix<(\d{1,9}) ?x ?(\d{1,9}) ?x ?(f16|f32|f64|[su]i8|i32) ?, ?"([ABC])Op">'
)


@dialect.op("subgroup_mma_load_matrix", effects=Effects.OUTPUT | Effects.READ)
class LoadMatrix(Fragments):
    syntax = "{memref}[{indices}] {attrs} : {memref.type} -> {result.type}"
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    leadDimension: Prop[int] = prop(codecs.INDEX_INT)
    result: Result[OpaqueType]
    transpose: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("subgroup_mma_store_matrix", effects=Effects.OUTPUT | Effects.WRITE)
class StoreMatrix(Fragments):
    syntax = "{value}, {memref}[{indices}] {attrs} : {value.type}, {memref.type}"
    value: Operand[OpaqueType]
    memref: Operand[MemRefType]
    indices: Operands[IndexType]
    leadDimension: Prop[int] = prop(codecs.INDEX_INT)
    transpose: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("subgroup_mma_compute")
class MultiplyMatrices(Fragments):
    syntax = "{a}, {b}, {c} {attrs} : {a.type}, {b.type} -> {c.type}"
    a: Operand[OpaqueType]
    b: Operand[OpaqueType]
    c: Operand[OpaqueType]
    result: Result[OpaqueType] = same_type_as("c")
    a_transpose: Prop[bool] = prop(codecs.FLAG, default=False)
    b_transpose: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify(self) -> None:
        a, b, c = map(self.matrix, self.operands)
        if (a[3], b[3], c[3]) != ("A", "B", "C") or (a[1], a[0], b[1]) != (b[0], c[0], c[1]):
            raise self.error("needs an AOp, a BOp and a COp whose sizes make a matrix product")


@dialect.op("subgroup_mma_constant_matrix")
class ConstantMatrix(Fragments):
    syntax = "{value} {attrs} : {result.type}"
    value: Operand[IntegerType | FloatType]
    result: Result[OpaqueType]

    def verify(self) -> None:
        if (element := self.matrix(self.result)[2]) != str(self.value.type):
            raise self.error(f"needs its value to be {element}, not {self.value.type}")


@dialect.op("subgroup_mma_elementwise")
class MapMatrices(Fragments):
    syntax = "{opType} {arguments} {attrs} : {functional(arguments, result)}"
    opType: Prop[str] = prop(
        codecs.spelled(
            "#gpu<mma_element_wise {}>",
            "addf mulf subf maxf minf divf addi muli subi divs divu negatef negates extf truncf",
        )
    )
    arguments: Operands[OpaqueType]
    result: Result[OpaqueType]
