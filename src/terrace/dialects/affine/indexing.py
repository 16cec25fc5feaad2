"""Index arithmetic, and which values an affine map may be applied to."""

from collections.abc import Sequence
from dataclasses import replace

from terrace.dialects import arith, checks
from terrace.ir import AnyValue, Block, Dialect, Effects, Op, Operation, codecs
from terrace.ir.affine import AffineMap, IntegerSet
from terrace.ir.attributes import FALSE, TRUE, UNIT
from terrace.ir.fields import (
    Operand,
    Operands,
    Prop,
    Result,
    Results,
    always,
    prop,
)
from terrace.ir.types import (
    DYNAMIC,
    INDEX,
    IndexType,
)

dialect = Dialect("affine")

_SCOPES = "func.func", "gpu.func", "gpu.launch", "builtin.module"
_INDEXING = "affine.apply", "affine.delinearize_index", "affine.linearize_index"


def _check_inputs(op: Op, subject: AffineMap | IntegerSet, inputs: Sequence[AnyValue]) -> None:
    checks.count(op, "inputs", len(inputs), subject.dims + subject.symbols, "dimension and symbol")


def _is_induction_variable(value: AnyValue) -> bool:
    loop = value.owner.parent if isinstance(value.owner, Block) else None
    if loop is None:
        return False
    return loop.name == "affine.parallel" or (loop.name == "affine.for" and value.index == 0)


def _is_affine(value: AnyValue, as_symbol: bool, scope: Operation | None) -> bool:
    """Whether a value is fixed throughout `scope` or, for a dimension, affine in the loops."""
    pending, seen = [(value, as_symbol)], set[tuple[AnyValue, bool]]()
    while pending:
        value, as_symbol = item = pending.pop()
        op, owner = value.producer, value.block and value.block.parent
        if item in seen or owner is None or owner.name in _SCOPES:
            continue
        seen.add(item)
        if scope and not scope.defines(value):
            continue
        if op is None:
            if as_symbol or not _is_induction_variable(value):
                return False
        elif isinstance(op, arith.Division) or op.own_effects() is Effects.PURE:
            is_fixed = as_symbol or op.name not in _INDEXING
            if op.name not in ("memref.dim", "tensor.dim"):
                pending += ((operand, is_fixed) for operand in op.operands)
        else:
            return False
    return True


def check_affine(op: Op, subject: AffineMap | IntegerSet, inputs: Sequence[AnyValue]) -> None:
    _check_inputs(op, subject, inputs)
    scope = next((each for each in op.ancestors() if each.name in _SCOPES), None)
    for position, value in enumerate(inputs):
        if not _is_affine(value, as_symbol := position >= subject.dims, scope):
            raise op.error(
                f"cannot use {value} as a {'symbol' if as_symbol else 'dimension'}",
                fix="define it at the top of the function, or use the scf and memref dialects",
            )


class Mapping(Op):
    """`inputs` are the map's dimensions, then its symbols."""

    syntax = "{applied(map, inputs)} {attrs}"

    effects = Effects.PURE
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[IndexType] = always(INDEX)

    def verify(self) -> None:
        _check_inputs(self, self.map, self.inputs)
        if not self.map.results:
            raise self.error("needs a map with a result")


@dialect.op("apply")
class Apply(Mapping):
    def verify(self) -> None:
        super().verify()
        if len(self.map.results) > 1:
            raise self.error("needs a map with just one result", fix="use one op for each result")
        for value in self.inputs[self.map.dims :]:
            if _is_induction_variable(value):
                raise self.error(f"uses {value} as a symbol", fix="pass it as a dimension")


@dialect.op("min")
class Min(Mapping):
    pass


@dialect.op("max")
class Max(Mapping):
    pass


def input_count(map: AffineMap) -> int:
    return map.dims + map.symbols


_UNIT_OR_FALSE = replace(codecs.FLAG, decode={UNIT: True, TRUE: True, FALSE: False}.get)


def _check_basis(op: "DelinearizeIndex | LinearizeIndex", indices: int) -> None:
    checks.mixed(op, "basis", op.static_basis, op.dynamic_basis)
    if len(op.static_basis) not in (indices, indices - 1):
        fix = "give a size for each index, or for each but the first"
        raise op.error(f"has {indices} indices and a basis of {len(op.static_basis)}", fix=fix)


@dialect.op("delinearize_index", effects=Effects.PURE)
class DelinearizeIndex(Op):
    """The indices of an element, in a row-major array whose sizes are the basis."""

    syntax = (
        "{linear_index} into {mixed(dynamic_basis, static_basis, round)} {attrs} : {results.type}"
    )
    linear_index: Operand[IndexType]
    dynamic_basis: Operands[IndexType]
    static_basis: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    results: Results[IndexType]

    def verify(self) -> None:
        if not self.results:
            raise self.error("needs a result", fix="give one for each size of its basis")
        _check_basis(self, len(self.results))
        if any(DYNAMIC != size <= 0 for size in self.static_basis):
            raise self.error("needs a basis of positive sizes")


@dialect.op("linearize_index", effects=Effects.PURE)
class LinearizeIndex(Op):
    """The place of an element, in a row-major array whose sizes are the basis."""

    syntax = (
        "{disjoint} [{multi_index}] by {mixed(dynamic_basis, static_basis, round)}"
        " {attrs} : {result.type}"
    )
    multi_index: Operands[IndexType]
    dynamic_basis: Operands[IndexType]
    static_basis: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[IndexType] = always(INDEX)
    disjoint: Prop[bool] = prop(_UNIT_OR_FALSE, default=False)

    def verify(self) -> None:
        _check_basis(self, len(self.multi_index))
