"""Structured ops: a loop nest, an indexing map for each operand, and a scalar body."""

from typing import Self

from terrace.ir import AnyValue, Block, Dialect, Effects, Op, Region, Trait, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.fields import Body, Operands, Prop, Result, Results, always, prop
from terrace.ir.types import INDEX, IndexType, MemRefType, RankedTensorType, ShapedType, Type

dialect = Dialect("linalg")

PARALLEL, REDUCTION = "parallel", "reduction"
MAPS = codecs.array_of(codecs.MAP)
ITERATORS = codecs.array_of(codecs.spelled("#linalg.iterator_type<{}>", "parallel reduction"))


class Structured(Op):
    """Any op that `linalg.generic` could spell: it has `maps`, `iterators` and a `body`.

    Inputs may be scalars. There is one result for each output that is a tensor.
    """

    effects = Effects.PURE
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

    def own_effects(self) -> Effects:
        on_buffers = any(isinstance(use.value.type, MemRefType) for use in self.slots)
        return Effects.READ | Effects.WRITE if on_buffers else Effects.PURE


@dialect.op("generic")
class Generic(Structured):
    indexing_maps: Prop[tuple[AffineMap, ...]] = prop(MAPS)
    iterator_types: Prop[tuple[str, ...]] = prop(ITERATORS)

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        return self.indexing_maps

    @property
    def iterators(self) -> tuple[str, ...]:
        return self.iterator_types


@dialect.op("fill")
class Fill(Structured):
    @classmethod
    def of(cls, scalar: AnyValue, output: AnyValue) -> Self:
        block = Block([scalar.type, scalar.type])
        block.insert(Yield(block.arguments[:1]))
        results = [output.type] if isinstance(output.type, RankedTensorType) else []
        return cls([scalar], [output], Region(block), results)

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        rank = self.outputs[0].type.rank
        return AffineMap.of(rank, ()), AffineMap.identity(rank)

    @property
    def iterators(self) -> tuple[str, ...]:
        return (PARALLEL,) * self.outputs[0].type.rank


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    yielded: Operands[Type]


@dialect.op("index", effects=Effects.PURE)
class LoopIndex(Op):
    """The index of one loop of the structured op round it."""

    dim: Prop[int] = prop(codecs.INT64)
    result: Result[IndexType] = always(INDEX)
