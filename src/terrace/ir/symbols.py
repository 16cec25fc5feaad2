"""Symbol tables: ops that are found by name."""

from collections.abc import Iterator

from terrace.ir.attributes import ArrayAttr, Attribute, DictionaryAttr, StringAttr, SymbolRefAttr
from terrace.ir.core import Operation, OpT, Trait


def symbol_name(op: Operation) -> str | None:
    name = op.properties.get("sym_name", op.attributes.get("sym_name"))
    return name.value if isinstance(name, StringAttr) else name if isinstance(name, str) else None


def references(op: Operation) -> Iterator[tuple[str, ...]]:
    """The path of each symbol that this op, not counting the ops inside it, refers to."""
    pending: list[Attribute] = list(op.attributes.values())
    if Trait.UNREGISTERED in op.traits:
        pending += op.properties.values()
    for field in op.schema.properties:
        if field.codec and field.codec.may_name and field.name in op.properties:
            pending.append(field.codec.encode(op.properties[field.name]))
    for attribute in pending:
        if isinstance(attribute, SymbolRefAttr):
            yield attribute.path
        elif isinstance(attribute, ArrayAttr):
            pending += attribute.items
        elif isinstance(attribute, DictionaryAttr):
            pending += (item for _, item in attribute.items)


class SymbolTable:
    """The symbols directly inside `owner`. It stays right while changes go through it."""

    def __init__(self, owner: Operation) -> None:
        self.owner, self.block = owner, owner.regions[0].entry
        self.symbols = {name: op for op in self.block if (name := symbol_name(op)) is not None}
        self._suffixes: dict[str, int] = {}

    @staticmethod
    def around(op: Operation) -> "SymbolTable":
        return SymbolTable(next(a for a in op.ancestors() if Trait.SYMBOL_TABLE in a.traits))

    def lookup(self, *path: str) -> Operation | None:
        op = self.symbols.get(path[0])
        if op is None or len(path) == 1:
            return op
        return SymbolTable(op).lookup(*path[1:]) if Trait.SYMBOL_TABLE in op.traits else None

    def get(self, kind: type[OpT], *path: str) -> OpT:
        """Look up a symbol that verified IR is known to have."""
        op = self.lookup(*path)
        assert isinstance(op, kind), f"@{'::@'.join(path)} is not a {kind.__name__}"
        return op

    def insert(self, op: OpT, before: Operation | None = None) -> OpT:
        """Add a detached symbol. If its name is taken it gets a suffix: `_0`, `_1` and so on."""
        name = wanted = op.properties["sym_name"]
        while name in self.symbols:
            suffix = self._suffixes[wanted] = self._suffixes.get(wanted, -1) + 1
            name = f"{wanted}_{suffix}"
        op.properties["sym_name"], self.symbols[name] = name, op
        return self.block.insert(op, before)

    def erase(self, op: Operation) -> None:
        del self.symbols[op.properties["sym_name"]]
        op.erase()
