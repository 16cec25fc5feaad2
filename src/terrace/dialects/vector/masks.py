"""Masks, and the op that applies one to another op."""

from terrace.dialects import checks
from terrace.dialects.vector.arithmetic import Contract, MultiReduction, OuterProduct, Reduction
from terrace.dialects.vector.common import dialect, dims_of, mask_type, of_dims
from terrace.dialects.vector.memory import Gather, TransferRead, TransferWrite, in_memory
from terrace.ir import Block, Effects, Op, Operation, Trait, codecs
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    OptionalOperand,
    Prop,
    Result,
    Results,
    optional,
    prop,
)
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    I1,
    IndexType,
    Type,
    VectorType,
)


@dialect.op("create_mask", effects=Effects.PURE)
class CreateMask(Op):
    syntax = "{sizes} {attrs} : {result.type}"
    sizes: Operands[IndexType]
    result: Result[VectorType]

    def verify(self) -> None:
        checks.is_type(self, "its result", self.result.type, mask_type(self.result.type))
        checks.count(self, "sizes", len(self.sizes), self.result.type.rank or 1)


@dialect.op("constant_mask", effects=Effects.PURE)
class ConstantMask(Op):
    syntax = "{mask_dim_sizes} {attrs} : {result.type}"
    mask_dim_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]

    def verify(self) -> None:
        sizes, type = self.mask_dim_sizes, self.result.type
        checks.is_type(self, "its result", type, mask_type(type))
        checks.count(self, "sizes", len(sizes), type.rank or 1)
        if any(not 0 <= x <= n for x, n in zip(sizes, type.shape or (1,), strict=True)):
            raise self.error(f"has the sizes {list(sizes)}, which do not fit {type}")
        if any(sizes[dim] not in (0, type.shape[dim]) for dim in type.scalable):
            raise self.error("needs a scalable dimension to be all set, or not at all")
        if 0 in sizes and any(sizes):
            raise self.error("needs all sizes to be 0 if one is")


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = ("vector.mask",)
    yielded: Operands[Type] = optional(default=())


@directive("masked")
class Masked(Element):
    """`{ op }`: one op on one line, whose results are yielded."""

    def parse(self, p: Parser, draft: Draft) -> None:
        region = p.region(draft.kind)
        block = region.blocks[-1] if region.blocks else region.append(Block())
        if not isinstance(block.last, Yield):
            block.insert(Yield(block.last.values if block.last else ())).location = draft.location
        draft.regions["region"] = [region]

    def text(self, p: Printer, op: "Mask") -> str:
        if op.masked is None or op.region.entry.terminator.attributes:
            return p.region(op.region)
        return f"{{ {p.op(op.masked, with_results=False)} }}"


@dialect.op("mask", effects=Effects.PURE)
class Mask(Op):
    """Runs the one op in its region on just the lanes of `mask`. That op must stay there, alone."""

    syntax = "{mask}{?, {passthru}?} {masked(region)} {attrs} : {mask.type} {arrow(results)}"
    mask: Operand[VectorType]
    passthru: OptionalOperand[Type]
    results: Results[Type]
    region: Body

    @property
    def masked(self) -> Operation | None:
        block = self.region.entry
        return None if block.first is block.last else block.first

    def verify(self) -> None:
        end = checks.body(self, self.region, [], Yield, checks.types_of(self.results))
        checks.is_type(self, "its mask", self.mask.type, mask_type(self.mask.type))
        if self.passthru:
            self._check_passthru(self.passthru.type)
        if (inner := self.masked) is None:
            return
        if inner.next is not end or list(inner.values) != end.operands:
            raise self.error("needs just one op in its region, whose results it yields")
        checks.is_type(self, "its mask", self.mask.type, of_dims(self._lanes(inner), I1))

    def _check_passthru(self, type: Type) -> None:
        checks.same_types(self, "its results", self.results, [type])
        if not isinstance(self.masked, TransferRead | None):
            fix = "choose between the result and that value with arith.select"
            raise self.error("takes a passthru only for a vector.transfer_read", fix=fix)
        if self.masked is None:
            checks.same_shapes(self, self.mask.type, type)

    def _lanes(self, inner: Operation) -> list[tuple[int, bool]]:
        match inner:
            case TransferRead() | TransferWrite():
                vector = inner.result if isinstance(inner, TransferRead) else inner.value
                return in_memory(inner.permutation_map, vector.type)
            case Contract():
                pairs = zip(inner.indexing_maps, inner.operands, strict=True)
                loops = {
                    loop: dim
                    for map, value in pairs
                    for loop, dim in zip(map.positions or (), dims_of(value.type), strict=True)
                }
                return [loops[loop] for loop in sorted(loops)]
            case Reduction() | MultiReduction():
                return dims_of(inner.operands[0].type)
            case OuterProduct() | Gather():
                return dims_of(inner.result.type)
            case _:
                raise self.error(f"cannot mask {inner.name}", fix="move that op out of the region")
