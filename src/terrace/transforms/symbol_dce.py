"""Delete the functions and globals that nothing public refers to.

When a whole program is being compiled, its entry is the only public symbol.
"""

from terrace.ir import Operation, Trait
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.symbols import SymbolTable, references, symbol_name


@define_pass("symbol-dce")
def symbol_dce(module: Operation, options: NoOptions, context: Context) -> None:
    """Delete private functions and globals that are never used."""
    owners = [op for op in module.walk() if Trait.SYMBOL_TABLE in op.traits]
    tables = {op: SymbolTable(op) for op in owners if op.regions[0].blocks}

    def is_root(op: Operation) -> bool:
        if (name := symbol_name(op)) is None:
            return True
        if context.entry is not None and op.parent is module:
            return name == context.entry
        return op.properties.get("sym_visibility") != "private"

    live: set[Operation] = set()
    pending = [module]
    while pending:
        if (op := pending.pop()) in live:
            continue
        live.add(op)
        if op in tables:
            pending += filter(is_root, tables[op].block)
        else:
            pending += (inner for r in op.regions for block in r.blocks for inner in block)
        for path in references(op):
            target = next((outer for outer in op.ancestors() if outer in tables), None)
            for name in path:
                target = tables[target].symbols.get(name) if target in tables else None
                pending += [target] if target else []
    for owner, table in tables.items():
        for symbol in list(table.symbols.values()) if owner in live else ():
            if symbol not in live:
                symbol.erase()
