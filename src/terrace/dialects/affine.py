"""Index arithmetic, loops and accesses, written as affine maps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from terrace.dialects import arith, checks
from terrace.dialects import memref as memref_dialect
from terrace.ir import AnyValue, Block, Dialect, Effects, Op, Trait, Value, codecs
from terrace.ir.affine import AffineMap, Const, Dim, Expr, IntegerSet, Symbol
from terrace.ir.attributes import FALSE, TRUE, UNIT, DenseElements
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    Prop,
    Result,
    Results,
    always,
    element_of,
    optional,
    prop,
    same_type_as,
)
from terrace.ir.syntax.affine import expression_text, parse_expression
from terrace.ir.syntax.formats import Element, directive, values_of
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    DYNAMIC,
    I32,
    INDEX,
    IndexType,
    MemRefType,
    RankedTensorType,
    Type,
    VectorType,
    element_type,
)

dialect = Dialect("affine")


def parse_map_operands(p: Parser, draft: Draft, subject: AffineMap | IntegerSet) -> list[AnyValue]:
    at, dims = p.start, p.listed("(", p.operand)
    symbols = p.listed("[", p.operand) if p.token == "[" else []
    if (len(dims), len(symbols)) != (subject.dims, subject.symbols):
        raise draft.error(
            f"gives {len(dims)} dimensions and {len(symbols)} symbols to a map or set that takes "
            f"{subject.dims} and {subject.symbols}",
            "put dimensions in (...) and symbols in [...]",
            at,
        )
    return dims + symbols


def map_operands_text(p: Printer, values: Sequence[AnyValue], dims: int) -> str:
    return f"({p.values(values[:dims])})" + (
        f"[{p.values(values[dims:])}]" if values[dims:] else ""
    )


@directive("applied")
class Applied(Element):
    """`applied(map, operands)`: `#map(%dimension)[%symbol]`, or the same with a set."""

    def parse(self, p: Parser, draft: Draft) -> None:
        subject, operands = self.fields[:2]
        at = p.start
        draft.set_property(subject, p.attribute(), at)
        draft.operands[operands.name] = parse_map_operands(p, draft, draft.properties[subject.name])

    def text(self, p: Printer, op: Op) -> str:
        field, operands = self.fields[:2]
        subject = op.properties[field.name]
        given = map_operands_text(p, values_of(operands, op), subject.dims)
        return p.attribute(field.codec.encode(subject)) + given


_SCOPES = "func.func", "gpu.func", "gpu.launch", "builtin.module"
_INDEXING = "affine.apply", "affine.delinearize_index", "affine.linearize_index"


def _check_inputs(op: Op, subject: AffineMap | IntegerSet, inputs: Sequence[AnyValue]) -> None:
    checks.count(op, "inputs", len(inputs), subject.dims + subject.symbols, "dimension and symbol")


def _is_induction_variable(value: AnyValue) -> bool:
    loop = value.owner.parent if isinstance(value.owner, Block) else None
    return isinstance(loop, For | Parallel)


def _is_affine(value: AnyValue, as_symbol: bool) -> bool:
    """Whether a value is fixed throughout its function or, for a dimension, affine in the loops."""
    pending, seen = [(value, as_symbol)], set[tuple[AnyValue, bool]]()
    while pending:
        value, as_symbol = item = pending.pop()
        op, owner = value.producer, value.block and value.block.parent
        if item in seen or owner is None or owner.name in _SCOPES:
            continue
        seen.add(item)
        if op is None:
            if as_symbol or not _is_induction_variable(value):
                return False
        elif op.name in _INDEXING or op.own_effects() is Effects.PURE:
            is_fixed = as_symbol or op.name not in _INDEXING
            if op.name not in ("memref.dim", "tensor.dim"):
                pending += ((operand, is_fixed) for operand in op.operands)
        else:
            return False
    return True


def _check_affine(op: Op, subject: AffineMap | IntegerSet, inputs: Sequence[AnyValue]) -> None:
    _check_inputs(op, subject, inputs)
    for position, value in enumerate(inputs):
        if not _is_affine(value, as_symbol := position >= subject.dims):
            raise op.error(
                f"cannot use {value} as a {'symbol' if as_symbol else 'dimension'}",
                fix="define it at the top of the function, or use the scf and memref dialects",
            )


class Identifiers:
    """Reads expressions over values, such as `%i + symbol(%n)`, and numbers those values."""

    def __init__(self, p: Parser) -> None:
        self.p, self.dims, self.symbols = p, dict[AnyValue, Expr](), dict[AnyValue, Expr]()

    def expression(self) -> Expr:
        return parse_expression(self.p, self._leaf)

    def _leaf(self) -> Expr:
        if not self.p.accept("symbol"):
            return self.dims.setdefault(self.p.operand(), Dim(len(self.dims)))
        self.p.expect("(")
        symbol = self.symbols.setdefault(self.p.operand(), Symbol(len(self.symbols)))
        self.p.expect(")")
        return symbol

    def applied(self, results: Iterable[Expr]) -> tuple[AffineMap, list[AnyValue]]:
        return AffineMap(len(self.dims), len(self.symbols), tuple(results)), [
            *self.dims,
            *self.symbols,
        ]


def results_text(p: Printer, map: AffineMap, inputs: Sequence[AnyValue]) -> list[str]:
    names = [p.names[value] for value in inputs]
    symbols = [f"symbol({name})" for name in names[map.dims :]]
    return [expression_text(result, names, symbols) for result in map.results]


@directive("subscripts")
class Subscripts(Element):
    """`subscripts(map, inputs)`: `[%i + 1, symbol(%n)]`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        map, inputs = self.fields
        identifiers = Identifiers(p)
        results = p.listed("[", identifiers.expression)
        draft.properties[map.name], draft.operands[inputs.name] = identifiers.applied(results)

    def text(self, p: Printer, op: Op) -> str:
        map, inputs = self.fields
        return f"[{', '.join(results_text(p, op.properties[map.name], values_of(inputs, op)))}]"


@directive("bound")
class Bound(Applied):
    """`bound(map, inputs, word)`: `4`, `%n`, `#map(%i)`, or `word #map(%i)` for several results."""

    def parse(self, p: Parser, draft: Draft) -> None:
        map, inputs, word = self.fields
        has_word = p.accept(word)
        if p.at_number:
            draft.properties[map.name] = AffineMap.of(0, [p.integer()])
        elif p.token[:1] == "%":
            draft.properties[map.name], draft.operands[inputs.name] = _SYMBOL, [p.operand()]
        else:
            super().parse(p, draft)
        if len(draft.properties[map.name].results) > 1 and not has_word:
            raise draft.error("has a bound with several results", f"write '{word}' before it")

    def text(self, p: Printer, op: Op) -> str:
        field, inputs, word = self.fields
        map: AffineMap = op.properties[field.name]
        if len(map.results) > 1:
            return f"{word} {super().text(p, op)}"
        if not map.dims + map.symbols and isinstance(map.results[0], Const):
            return str(map.results[0].value)
        return p.values(values_of(inputs, op)) if map is _SYMBOL else super().text(p, op)


_SYMBOL = AffineMap(0, 1, (Symbol(0),))


@directive("grouped_bounds")
class GroupedBounds(Element):
    """`grouped_bounds(map, groups, inputs, word)`: `(0, word(%a, %b))`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        map, sizes, inputs, word = self.fields
        identifiers = Identifiers(p)

        def group() -> list[Expr]:
            return (
                p.listed("(", identifiers.expression)
                if p.accept(word)
                else [identifiers.expression()]
            )

        groups = p.listed("(", group)
        draft.properties[sizes.name] = tuple(len(each) for each in groups)
        applied = identifiers.applied(result for each in groups for result in each)
        draft.properties[map.name], draft.operands[inputs.name] = applied

    def text(self, p: Printer, op: Op) -> str:
        map, sizes, inputs, word = self.fields
        texts = iter(results_text(p, op.properties[map.name], values_of(inputs, op)))
        groups = ([next(texts) for _ in range(size)] for size in op.properties[sizes.name])
        items = (each[0] if len(each) == 1 else f"{word}({', '.join(each)})" for each in groups)
        return f"({', '.join(items)})"


@directive("steps_and_kinds")
class StepsAndKinds(Element):
    """`step (2, 1) reduce ("addf")`, each unless it says nothing."""

    def parse(self, p: Parser, draft: Draft) -> None:
        ones = [1] * len(draft.arguments or ())
        draft.properties["steps"] = tuple(p.listed("(", p.integer) if p.accept("step") else ones)
        at, kinds = p.start, p.listed("(", p.string) if p.accept("reduce") else []
        if not set(kinds) <= set(arith.ATOMIC_KIND.keywords):
            raise draft.error(f"needs each reduction to be {arith.ATOMIC_KIND.expected}", at=at)
        draft.properties["reductions"] = tuple(kinds)

    def text(self, p: Printer, op: Any) -> str:
        steps = [f"step ({', '.join(map(str, op.steps))})"] if set(op.steps) - {1} else []
        kinds = ", ".join(f'"{kind}"' for kind in op.reductions)
        return " ".join([*steps, f"reduce ({kinds})"] if kinds else steps)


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


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = "affine.for", "affine.if", "affine.parallel"
    yielded: Operands[Type] = optional(default=())


@dialect.op("for", effects=Effects.PURE)
class For(Op):
    """From the largest result of the lower map to the smallest of the upper one."""

    syntax = (
        "{induction()} = {bound(lowerBoundMap, lower_inputs, max)}"
        " to {bound(upperBoundMap, upper_inputs, min)} {step_size(step)}"
        " {?iter_args{assignments(inits)} {carried(inits)}?} {body} {attrs}"
    )
    implicit_terminator = Yield
    lowerBoundMap: Prop[AffineMap] = prop(codecs.MAP)
    lower_inputs: Operands[IndexType]
    upperBoundMap: Prop[AffineMap] = prop(codecs.MAP)
    upper_inputs: Operands[IndexType]
    step: Prop[int] = prop(codecs.INDEX_INT)
    inits: Operands[Type]
    body: Body
    results: Results[Type] = same_type_as("inits")

    def verify(self) -> None:
        _check_affine(self, self.lowerBoundMap, self.lower_inputs)
        _check_affine(self, self.upperBoundMap, self.upper_inputs)
        if self.step <= 0 or not (self.lowerBoundMap.results and self.upperBoundMap.results):
            raise self.error("needs a positive step, and a result in each bound's map")
        carried = checks.types_of(self.inits)
        checks.body(self, self.body, [INDEX, *carried], Yield, carried)


@directive("step_size")
class StepSize(Element):
    """`step 2`, unless it is 1."""

    def parse(self, p: Parser, draft: Draft) -> None:
        draft.properties["step"] = p.integer() if p.accept("step") else 1

    def text(self, p: Printer, op: Any) -> str:
        return "" if op.step == 1 else f"step {op.step}"


@dialect.op("if", effects=Effects.PURE)
class If(Op):
    """Runs `then_region` if `inputs` lie in the set."""

    syntax = (
        "{applied(condition, inputs)} {arrow(results)} {then_region} {?else {else_region}?} {attrs}"
    )
    implicit_terminator = Yield
    condition: Prop[IntegerSet] = prop(codecs.SET)
    inputs: Operands[IndexType]
    results: Results[Type]
    then_region: Body
    else_region: Body

    def verify(self) -> None:
        _check_affine(self, self.condition, self.inputs)
        checks.branches(self, Yield)


_GROUPS = codecs.Codec[tuple[int, ...]](
    "a dense list of 32-bit integers",
    lambda x: DenseElements(RankedTensorType((len(x),), I32), np.array(x, np.int32)),
    lambda x: (
        tuple(map(int, x.array().flat))
        if isinstance(x, DenseElements) and x.type.element is I32
        else None
    ),
)


@dialect.op("parallel", effects=Effects.PURE)
class Parallel(Op):
    """Independent trips. The groups say how many results of a map bound each loop."""

    syntax = (
        "{induction(all)} = {grouped_bounds(lowerBoundsMap, lowerBoundsGroups, lower_inputs, max)}"
        " to {grouped_bounds(upperBoundsMap, upperBoundsGroups, upper_inputs, min)}"
        " {steps_and_kinds(steps, reductions)} {arrow(results, round)} {body} {attrs}"
    )
    implicit_terminator = Yield
    lowerBoundsMap: Prop[AffineMap] = prop(codecs.MAP)
    lowerBoundsGroups: Prop[tuple[int, ...]] = prop(_GROUPS)
    lower_inputs: Operands[IndexType]
    upperBoundsMap: Prop[AffineMap] = prop(codecs.MAP)
    upperBoundsGroups: Prop[tuple[int, ...]] = prop(_GROUPS)
    upper_inputs: Operands[IndexType]
    steps: Prop[tuple[int, ...]] = prop(codecs.array_of(codecs.INT64))
    reductions: Prop[tuple[str, ...]] = prop(codecs.array_of(arith.ATOMIC_KIND))
    results: Results[Type]
    body: Body

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        return (lower := _inputs(properties["lowerBoundsMap"])), len(operands) - lower

    @property
    def rank(self) -> int:
        return len(self.steps)

    def verify(self) -> None:
        for map, groups, inputs in (
            (self.lowerBoundsMap, self.lowerBoundsGroups, self.lower_inputs),
            (self.upperBoundsMap, self.upperBoundsGroups, self.upper_inputs),
        ):
            _check_affine(self, map, inputs)
            checks.count(self, "bounds", sum(size > 0 for size in groups), self.rank, "loop")
            checks.count(self, "results in a map", len(map.results), sum(groups), "bound")
        checks.count(self, "reductions", len(self.reductions), len(self.results), "result")
        for kind, value in zip(self.reductions, self.results, strict=True):
            arith.check_atomic(self, kind, value.type)
        checks.body(self, self.body, [INDEX] * self.rank, Yield, checks.types_of(self.results))


def _inputs(map: AffineMap) -> int:
    return map.dims + map.symbols


def _check_access(
    op: Op, memref: Value[MemRefType], map: AffineMap, inputs: Sequence[AnyValue]
) -> None:
    checks.indices(op, memref, map.results)
    _check_affine(op, map, inputs)


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Op):
    syntax = "{memref}{subscripts(map, inputs)} {attrs} : {memref.type}"
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[Type] = same_type_as("memref", element_type)

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)


@dialect.op("store", effects=Effects.WRITE)
class Store(Op):
    syntax = "{value}, {memref}{subscripts(map, inputs)} {attrs} : {memref.type}"
    value: Operand[Type] = element_of("memref")
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)


@dialect.op("vector_load", effects=Effects.READ | Effects.PARTIAL)
class VectorLoad(Op):
    syntax = "{memref}{subscripts(map, inputs)} {attrs} : {memref.type}, {result.type}"
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[VectorType]

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)
        checks.same_elements(self, self.memref.type, self.result.type)


@dialect.op("vector_store", effects=Effects.WRITE)
class VectorStore(Op):
    syntax = "{value}, {memref}{subscripts(map, inputs)} {attrs} : {memref.type}, {value.type}"
    value: Operand[VectorType]
    memref: Operand[MemRefType]
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]

    def verify(self) -> None:
        _check_access(self, self.memref, self.map, self.inputs)
        checks.same_elements(self, self.memref.type, self.value.type)


@dialect.op("prefetch")
class Prefetch(memref_dialect.Prefetching):
    syntax = "{memref}{subscripts(map, indices)}" + memref_dialect.PREFETCH
    map: Prop[AffineMap] = prop(codecs.MAP)

    def verify(self) -> None:
        super().verify()
        _check_access(self, self.memref, self.map, self.indices)


_LOOSE_MAP = codecs.discardable(codecs.MAP)


@dialect.op("dma_start", effects=Effects.READ | Effects.WRITE)
class DmaStart(Op):
    """Starts a copy of `count` elements, which `affine.dma_wait` on the tag waits for."""

    syntax = (
        "{source}{subscripts(src_map, source_inputs)}, {target}{subscripts(dst_map, target_inputs)}"
        ", {tag}{subscripts(tag_map, tag_inputs)}, {count}{?, {strides}?} {attrs}"
        " : {source.type}, {target.type}, {tag.type}"
    )
    source: Operand[MemRefType]
    src_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    source_inputs: Operands[IndexType]
    target: Operand[MemRefType]
    dst_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    target_inputs: Operands[IndexType]
    tag: Operand[MemRefType]
    tag_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    tag_inputs: Operands[IndexType]
    count: Operand[IndexType]
    strides: Operands[IndexType]

    @classmethod
    def split_operands(
        cls, operands: Sequence[AnyValue], properties: dict[str, Any]
    ) -> Sequence[int]:
        source, target, tag = (_inputs(properties[f"{n}_map"]) for n in ("src", "dst", "tag"))
        return 1, source, 1, target, 1, tag, 1, len(operands) - source - target - tag - 4

    def verify(self) -> None:
        _check_affine(self, self.src_map, self.source_inputs)
        _check_affine(self, self.dst_map, self.target_inputs)
        _check_affine(self, self.tag_map, self.tag_inputs)
        if len(self.strides) not in (0, 2):
            raise self.error("needs both a stride and the elements for each stride, or neither")


@dialect.op("dma_wait", effects=Effects.READ | Effects.WRITE)
class DmaWait(Op):
    syntax = "{tag}{subscripts(tag_map, tag_inputs)}, {count} {attrs} : {tag.type}"
    tag: Operand[MemRefType]
    tag_map: Prop[AffineMap] = prop(_LOOSE_MAP)
    tag_inputs: Operands[IndexType]
    count: Operand[IndexType]

    def verify(self) -> None:
        _check_affine(self, self.tag_map, self.tag_inputs)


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
