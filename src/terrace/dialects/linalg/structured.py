"""What all structured ops share, and those whose body or maps the program itself gives."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from terrace.dialects import checks
from terrace.dialects.destinations import WithDestinations, tensor_types
from terrace.ir import AnyValue, Block, Dialect, Effects, Op, Region, Trait, codecs
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.fields import Body, Operands, Prop, Result, Results, always, prop
from terrace.ir.syntax.draft import Draft
from terrace.ir.types import (
    DYNAMIC,
    INDEX,
    IndexType,
    MemRefType,
    RankedTensorType,
    ShapedType,
    Type,
    UnrankedMemRefType,
    UnrankedTensorType,
    VectorType,
    element_type,
)

dialect = Dialect("linalg")

PARALLEL, REDUCTION = "parallel", "reduction"
MAPS = codecs.array_of(codecs.MAP)
ITERATORS = codecs.array_of(codecs.spelled("#linalg.iterator_type<{}>", "parallel reduction"))
INS_OUTS = "{ins_outs(inputs, outputs)}"


def scalar_type(operand: Type) -> Type:
    """What the body sees of an operand. A vector counts as one element."""
    return operand if isinstance(operand, VectorType) else element_type(operand)


def shape_of(operand: Type) -> tuple[int, ...]:
    return operand.shape if isinstance(operand, RankedTensorType | MemRefType) else ()


@lru_cache(maxsize=4096)
def _misfit(maps: tuple[AffineMap, ...], loops: int, types: tuple[Type, ...]) -> str | None:
    """Why operands of these types cannot be indexed by these maps, if they cannot."""
    if len(maps) != len(types):
        return f"has {len(maps)} indexing maps for {len(types)} operands"
    if any(isinstance(type, UnrankedTensorType | UnrankedMemRefType) for type in types):
        return "has an operand of unknown rank"
    if len({type(each) for each in types} & {RankedTensorType, MemRefType}) > 1:
        return "mixes tensors and memrefs"
    last: dict[int, int] = {}
    for i, (map, each) in enumerate(zip(maps, types, strict=True)):
        if map.symbols or map.dims != loops:
            return f"has {loops} loops, so map {i} must take {loops} dimensions and no symbols"
        if len(map.results) != len(shape_of(each)):
            return f"indexes operand {i}, which is {each}, with {len(map.results)} results"
        if any(expr.divides_by_zero for expr in map.results):
            return f"divides by zero in map {i}"
        for expr, size in zip(map.results, shape_of(each), strict=True):
            if isinstance(expr, Dim):
                last.setdefault(expr.position, size if size == DYNAMIC else size - 1)
    if missing := [dim for dim in range(loops) if dim not in last]:
        return f"has no operand that gives the size of loop d{missing[0]}"
    if DYNAMIC in last.values():
        return None
    corners = [0] * loops, [last[dim] for dim in range(loops)]
    for i, (map, each) in enumerate(zip(maps, types, strict=True)):
        for dim, (expr, size) in enumerate(zip(map.results, shape_of(each), strict=True)):
            if size in (DYNAMIC, 0):
                continue
            low, high = sorted(expr.evaluate(corner) for corner in corners)
            if low < 0 or high >= size or (isinstance(expr, Dim) and high + 1 != size):
                return (
                    f"indexes dimension {dim} of operand {i}, which is {each}, from {low} to {high}"
                )
    return None


class Structured(WithDestinations):
    """Any op that `linalg.generic` could spell: it has `maps`, `iterators` and a `body`.

    Inputs may be scalars. There is one result for each output that is a tensor.
    """

    argument_names = "in", "out"
    inputs: Operands[Type]
    outputs: Operands[ShapedType]
    body: Body
    results: Results[RankedTensorType]

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        """For each operand, from loop indices to the element that they read or write."""
        raise NotImplementedError

    @property
    def iterators(self) -> tuple[str, ...]:
        raise NotImplementedError

    def block_argument(self, operand: int) -> AnyValue | None:
        """What stands for an operand's element in the body, if the body has it."""
        arguments = self.body.entry.arguments
        return arguments[operand] if operand < len(arguments) else None

    def verify_operands(self) -> None:
        """Check what `maps` and `iterators` rely on."""

    def verify(self) -> None:
        self.verify_operands()
        types, loops = tuple([use.value.type for use in self.slots]), len(self.iterators)
        if misfit := _misfit(self.maps, loops, types):
            raise self.error(misfit, fix="make the operands' shapes and the indexing maps agree")
        if any(isinstance(type, VectorType) for type in types[self.segments[0] :]):
            raise self.error("has a vector as an output", fix="use a tensor or a memref")
        checks.same_types(self, "its results", self.values, tensor_types(self.outputs))
        scalars = [scalar_type(type) for type in types]
        checks.body(self, self.body, scalars, Yield, scalars[self.segments[0] :])
        for op in self.body.entry:
            if isinstance(op, LoopIndex) and not 0 <= op.dim < loops:
                raise op.error(f"asks for loop {op.dim}, but there are only {loops} loops")


@dialect.op("generic")
class Generic(Structured):
    """A loop nest with the given maps, kinds of loop and body."""

    syntax = (
        "{traits(indexing_maps, iterator_types, doc, library_call)} "
        + INS_OUTS
        + " {attrs(attrs =)} {body} {arrow(results)}"
    )
    indexing_maps: Prop[tuple[AffineMap, ...]] = prop(MAPS)
    iterator_types: Prop[tuple[str, ...]] = prop(ITERATORS)
    doc: Prop[str | None] = prop(codecs.STRING, default=None)
    library_call: Prop[str | None] = prop(codecs.STRING, default=None)

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        return self.properties["indexing_maps"]

    @property
    def iterators(self) -> tuple[str, ...]:
        return self.properties["iterator_types"]


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{yielded} {attrs} {?: {yielded.type}?}"
    yielded: Operands[Type]

    def verify(self) -> None:
        if self.parent and not isinstance(self.parent, Structured):
            raise self.error(f"cannot stand in {self.parent.name}", fix="use that op's own yield")


@dialect.op("index", effects=Effects.PURE)
class LoopIndex(Op):
    """The index of one loop of the structured op round it."""

    syntax = "{dim} {attrs} : {result.type}"
    dim: Prop[int] = prop(codecs.INT64)
    result: Result[IndexType] = always(INDEX)

    def verify(self) -> None:
        if self.parent and not isinstance(self.parent, Structured):
            raise self.error("must stand directly in the body of a structured op")


class _Unsegmented(Structured):
    """Its last operand is its output. The custom form leaves out the results' types."""

    argument_names = "in", "init"

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        return len(operands[:-1]), len(operands[-1:])

    @classmethod
    def infer(cls, draft: Draft) -> None:
        draft.results["results"] = tensor_types(draft.operands["outputs"])

    @property
    def iterators(self) -> tuple[str, ...]:
        return (PARALLEL,) * self.outputs[0].type.rank

    def verify_operands(self) -> None:
        checks.count(self, "outputs", len(self.outputs), 1, "result")
        checks.tensors_or_memrefs(self, "inputs", self.inputs)


class _WithPayload(_Unsegmented):
    """The custom form may give the body as just an op's name: `{ arith.addf }`."""

    @classmethod
    def payload_operands(cls, arguments: list[AnyValue]) -> list[AnyValue]:
        raise NotImplementedError


@dialect.op("map")
class Map(_WithPayload):
    """A function of the inputs' elements, all of one shape."""

    syntax = "{payload()} {more_attrs()} " + INS_OUTS + " {attrs} {payload_body(body)}"
    result_names = ("mapped",)

    @classmethod
    def payload_operands(cls, arguments: list[AnyValue]) -> list[AnyValue]:
        return arguments[:-1]

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        return (AffineMap.identity(self.outputs[0].type.rank),) * len(self.slots)

    def verify_operands(self) -> None:
        super().verify_operands()
        for value in self.inputs:
            if shape_of(value.type) != self.outputs[0].type.shape:
                raise self.error(f"needs {value.type} to have the shape of its output")


@dialect.op("reduce")
class Reduce(_WithPayload):
    """Combines the elements along `dimensions` of each input into its output."""

    syntax = (
        "{payload()} {more_attrs()} "
        + INS_OUTS
        + " dimensions = {dimensions} {attrs} {payload_body(body)}"
    )
    result_names = ("reduced",)
    dimensions: Prop[tuple[int, ...]] = prop(codecs.INT64S)

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        return len(operands) // 2, len(operands) // 2

    @classmethod
    def payload_operands(cls, arguments: list[AnyValue]) -> list[AnyValue]:
        return arguments[-1:] + arguments[:-1]

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        rank = len(shape_of(self.inputs[0].type))
        kept = AffineMap.selecting(rank, (d for d in range(rank) if d not in self.dimensions))
        return (AffineMap.identity(rank),) * len(self.inputs) + (kept,) * len(self.outputs)

    @property
    def iterators(self) -> tuple[str, ...]:
        rank = len(shape_of(self.inputs[0].type))
        return tuple(REDUCTION if d in self.dimensions else PARALLEL for d in range(rank))

    def verify_operands(self) -> None:
        checks.count(self, "inputs", len(self.inputs), max(len(self.outputs), 1), "output")
        checks.count(self, "outputs", len(self.outputs), len(self.inputs), "input")
        shape = shape_of(self.inputs[0].type)
        checks.dimensions(self, "dimensions", self.dimensions, len(shape))
        if list(self.dimensions) != sorted(self.dimensions):
            raise self.error("has its dimensions out of order", fix="sort them")
        kept = tuple(size for d, size in enumerate(shape) if d not in self.dimensions)
        for values, wanted in (self.inputs, shape), (self.outputs, kept):
            for value in values:
                if shape_of(value.type) != wanted:
                    message = f"needs {value.type} to have the shape {checks.shape_text(wanted)}"
                    raise self.error(message)


class _Moving(_Unsegmented):
    """Copies each element of the output from its one input."""

    @classmethod
    def infer(cls, draft: Draft) -> None:
        super().infer(draft)
        operands = draft.operands["inputs"] + draft.operands["outputs"]
        block = Block(scalar_type(value.type) for value in operands)
        block.insert(Yield(block.arguments[:1])).location = draft.location
        draft.regions["body"] = [Region(block)]

    def has_standard_body(self) -> bool:
        block = self.body.entry
        return block.first is block.last and block.terminator.operands == block.arguments[:1]

    def verify_operands(self) -> None:
        super().verify_operands()
        checks.count(self, "inputs", len(self.inputs), 1, "output")
        checks.same_elements(self, self.inputs[0].type, self.outputs[0].type)

    def verify(self) -> None:
        super().verify()
        source, target = self.inputs[0].type, self.outputs[0].type
        if (wanted := tuple(self.maps[0].evaluate(target.shape))) != shape_of(source):
            message = f"needs its input, {source}, to have the shape {checks.shape_text(wanted)}"
            raise self.error(message)


@dialect.op("transpose")
class Transpose(_Moving):
    """Dimension `i` of the output is dimension `permutation[i]` of the input."""

    syntax = "{more_attrs()} " + INS_OUTS + " permutation = {permutation} {attrs}{standard_body()}"
    result_names = ("transposed",)
    permutation: Prop[tuple[int, ...]] = prop(codecs.INT64S)

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        rank = len(self.permutation)
        inverse = map(self.permutation.index, range(rank))
        return AffineMap.selecting(rank, inverse), AffineMap.identity(rank)

    def verify_operands(self) -> None:
        super().verify_operands()
        checks.permutation(self, "permutation", self.permutation, self.outputs[0].type.rank)


@dialect.op("broadcast")
class Broadcast(_Moving):
    """Repeats the input along the output's `dimensions`."""

    syntax = "{more_attrs()} " + INS_OUTS + " dimensions = {dimensions} {attrs}{standard_body()}"
    result_names = ("broadcasted",)
    dimensions: Prop[tuple[int, ...]] = prop(codecs.INT64S)

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        rank = self.outputs[0].type.rank
        kept = (d for d in range(rank) if d not in self.dimensions)
        return AffineMap.selecting(rank, kept), AffineMap.identity(rank)

    def verify_operands(self) -> None:
        super().verify_operands()
        checks.dimensions(self, "dimensions", self.dimensions, self.outputs[0].type.rank)
