"""Checks that IR is well formed: its structure, what ops declare, and their own `verify`.

An op's `verify` may rely on its fields being right and on its regions having been checked.
`verify_symbols` may also rely on all ops of the symbol table having been checked.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, get_args

from terrace.errors import Error, Note
from terrace.ir import types as t
from terrace.ir.core import AnyValue, Block, Operation, Region, Trait
from terrace.ir.dominance import immediate_dominators
from terrace.ir.fields import REQUIRED, Field, Op, OperandField, ResultField
from terrace.ir.symbols import SymbolTable, symbol_name

_DESCRIPTIONS: dict[Any, str] = {
    t.Type: "any type",
    t.IntegerType: "an integer",
    t.IndexType: "an index",
    t.FloatType: "a float",
    t.ShapedType: "a ranked tensor, a memref or a vector",
    t.RankedTensorType: "a ranked tensor",
    t.UnrankedTensorType: "an unranked tensor",
    t.MemRefType: "a ranked memref",
    t.UnrankedMemRefType: "an unranked memref",
    t.VectorType: "a vector",
    t.FunctionType: "a function",
    t.OpaqueType: "a dialect's type",
}


def describe(constraint: Any) -> str:
    """The types that a field accepts, in words."""
    kinds = get_args(constraint) or [constraint]
    return " or ".join(_DESCRIPTIONS.get(kind) or kind.__name__ for kind in kinds)


class _Facts:
    """What the verifier needs to know of an op class, worked out once."""

    def __init__(self, kind: type[Operation]) -> None:
        self.is_unknown = Trait.UNREGISTERED in kind.traits
        self.is_terminator = Trait.TERMINATOR in kind.traits
        self.is_isolated = Trait.ISOLATED in kind.traits
        self.is_table = Trait.SYMBOL_TABLE in kind.traits
        self.needs_terminators = Trait.NO_TERMINATOR not in kind.traits
        self.parents = kind.parents if issubclass(kind, Op) else ()
        self.uses_symbols = issubclass(kind, Op) and kind.verify_symbols is not Op.verify_symbols
        self.required = [f.name for f in kind.schema.properties if f.default is REQUIRED]


_facts = cache(_Facts)


def _check_count(op: Operation, noun: str, fields: Sequence[Field], count: int) -> None:
    least = sum(field.arity == "one" for field in fields)
    most = count if any(field.arity == "many" for field in fields) else len(fields)
    if not least <= count <= most:
        wanted = f"at least {least}" if count < least else f"at most {most}"
        names = ", ".join(field.name for field in fields)
        raise op.error(f"has {count} {noun}, but takes {wanted}", fix=names and f"give its {names}")


def _check_fields(op: Operation) -> None:
    schema = op.schema
    _check_count(op, "operands", schema.operands, len(op.slots))
    _check_count(op, "results", schema.results, len(op.values))
    _check_count(op, "regions", schema.regions, len(op.regions))
    _check_count(op, "successors", schema.successors, len(op.successors))
    if len(op.segments) != len(schema.operands) or sum(op.segments) != len(op.slots):
        names = ", ".join(field.name for field in schema.operands)
        message = f"has {len(op.slots)} operands, which do not split into {list(op.segments)}"
        raise op.error(message, fix=f"give one count for each of: {names}")
    for field, count in zip(schema.operands, op.segments, strict=True):
        if count < (field.arity == "one") or (count > 1 and field.arity != "many"):
            raise op.error(f"has {count} values as its {field.name}")
    fields: list[OperandField | ResultField] = [*schema.operands, *schema.results]
    for field in fields:
        for value in field.values(op):
            if not isinstance(value.type, field.constraint):
                message = (
                    f"needs {describe(field.constraint)} as its {field.name}, not {value.type}"
                )
                raise op.error(message, note=_definition(value, op))
    for field in fields:
        if field.rule:
            _check_rule(op, field)


def _check_rule(op: Operation, field: OperandField | ResultField) -> None:
    assert field.rule
    source, derive = field.rule
    values = field.values(op)
    like: Any = op.schema.fields[source] if source else None
    wanted = [derive(value.type) for value in like.values(op)] if like else [derive(None)]
    if not like or like.arity == "one":
        wanted *= len(values)
    if len(wanted) != len(values):
        message = f"has {len(values)} {field.name} for {len(wanted)} {source}"
        raise op.error(message, fix="give one for each")
    for value, type in zip(values, wanted, strict=True):
        if value.type is not type:
            raise op.error(
                f"needs its {field.name} to be {type}, not {value.type}",
                fix=f"make the types of {field.name} and {source} agree" if source else None,
                note=_definition(value, op),
            )


def _definition(value: AnyValue, user: Operation) -> Note | None:
    if value.owner is user or not value.location.source:
        return None
    return Note(value.location, f"{value} is defined here")


def _out_of_reach(op: Operation, value: AnyValue) -> Error:
    barrier = next((each for each in op.ancestors() if Trait.ISOLATED in each.traits), None)
    if value.block is None:
        return op.error(f"uses {value}, whose definition has been erased or never inserted")
    if barrier and not barrier.defines(value):
        message = f"uses {value}, which is defined outside the {barrier.name} round it"
        return op.error(message, fix="pass it as an argument", note=_definition(value, op))
    return op.error(
        f"uses {value}, whose definition does not dominate this use",
        fix="define it earlier, on every path that leads here",
        note=_definition(value, op),
    )


def _defined_in(blocks: Iterable[Block]) -> list[AnyValue]:
    values: list[AnyValue] = []
    for block in blocks:
        values += block.arguments
        for op in block:
            values += op.values
    return values


class _Verifier:
    def __init__(self) -> None:
        self.visible: set[AnyValue] = set()
        self.symbol_users: list[Any] = []
        self.checked: set[tuple[Any, ...]] = set()
        """Field checks depend only on an op's class, counts and types, which repeat a lot."""

    def op(self, op: Operation, facts: _Facts) -> None:
        key: list[Any] = [facts, op.segments, len(op.slots), len(op.regions), len(op.successors)]
        for use in op.slots:
            if use.value not in self.visible:
                raise _out_of_reach(op, use.value)
            key.append(use.value.type)
        for value in op.values:
            key.append(value.type)
        if (signature := tuple(key)) not in self.checked:
            _check_fields(op)
            self.checked.add(signature)
        for name in facts.required:
            if name not in op.properties:
                raise op.error(f"needs the attribute '{name}'")
        if facts.parents and (parent := op.parent) and parent.name not in facts.parents:
            message = f"cannot stand in {parent.name}"
            raise op.error(message, fix=f"use it only directly in {' or '.join(facts.parents)}")
        if facts.uses_symbols:
            self.symbol_users.append(op)
        if op.regions:
            self._regions(op, facts)
        op.verify()

    def _regions(self, op: Operation, facts: _Facts) -> None:
        outer = self.visible, self.symbol_users
        if facts.is_isolated:
            self.visible = set()
        if facts.is_table:
            self.symbol_users = []
        for region in op.regions:
            blocks = region.blocks
            if facts.is_table and (len(blocks) != 1 or blocks[0].arguments):
                raise op.error("needs exactly one block, with no arguments")
            if len(blocks) > 1:
                self._branching(op, region)
            elif blocks:
                if region.is_graph:
                    self.visible.update(_defined_in(blocks))
                defined = self._block(
                    op, blocks[0], facts.needs_terminators and not facts.is_unknown
                )
                self.visible.difference_update(defined)
        if facts.is_table:
            self._symbols(op)
        self.visible, self.symbol_users = outer

    def _branching(self, owner: Operation, region: Region) -> None:
        for block in region.blocks:
            if block.last:
                self._successors(block.last)
        tree = immediate_dominators(region)
        children: dict[Block, list[Block]] = {block: [] for block in region.blocks}
        for block, parent in tree.items():
            children[parent].append(block)
        pending: list[Block | list[AnyValue]] = [region.entry]
        while pending:
            if isinstance(step := pending.pop(), Block):
                pending += self._block(owner, step, True), *reversed(children[step])
            else:
                self.visible.difference_update(step)
        if unreachable := [block for block in region.blocks[1:] if block not in tree]:
            self.visible.update(everything := _defined_in(region.blocks))
            for block in unreachable:
                self._block(owner, block, True)
            self.visible.difference_update(everything)

    def _block(self, owner: Operation, block: Block, needs_terminator: bool) -> list[AnyValue]:
        """Check a block, and return its values, which have become visible."""
        defined, visible, op = list(block.arguments), self.visible, block.first
        visible.update(defined)
        while op:
            facts = _facts(type(op))
            if op.next and (facts.is_terminator or op.successors):
                raise op.error("must be the last op of its block", fix="remove what follows it")
            if op.successors:
                self._successors(op)
            self.op(op, facts)
            visible.update(op.values)
            defined += op.values
            op = op.next
        if needs_terminator:
            facts = _facts(type(block.last)) if block.last else None
            if not facts or not (facts.is_terminator or facts.is_unknown):
                raise owner.error(
                    "has a block that does not end with a terminator",
                    fix="end it with a return, a yield or a branch",
                    note=block.last and Note(block.last.location, "this is its last op"),
                )
        return defined

    def _successors(self, op: Operation) -> None:
        region = op.block.region if op.block else None
        for target in op.successors:
            if region is None or target.region is not region:
                raise op.error("branches to a block of another region")
            if target is region.entry:
                raise op.error(
                    "branches to the entry block", fix="give the loop a block of its own"
                )

    def _symbols(self, owner: Operation) -> None:
        table = SymbolTable(owner)
        for op in table.block:
            if (name := symbol_name(op)) is not None and (twin := table.symbols[name]) is not op:
                note = Note(op.location, "it is first defined here")
                raise twin.error(f"defines @{name} a second time", fix="rename one", note=note)
        for user in self.symbol_users:
            user.verify_symbols(table)


def verify(op: Operation) -> None:
    """Raise `InvalidIRError` for the first fault in `op`. Values from outside it are trusted."""
    verifier = _Verifier()
    if op.block or Trait.ISOLATED not in op.traits:
        verifier.visible.update(op.operands, op.captures())
    verifier.op(op, _facts(type(op)))
    if verifier.symbol_users and any(Trait.SYMBOL_TABLE in each.traits for each in op.ancestors()):
        table = SymbolTable.around(op)
        for user in verifier.symbol_users:
            user.verify_symbols(table)
