"""Replace calls by the bodies of their callees, innermost first.

A call stays if its callee is external, recursive, marked `no_inline`, very large or of several
blocks. Private functions that lose their last caller are deleted.
"""

from terrace.dialects import affine, func, memref
from terrace.ir import Builder, Operation, Trait
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.symbols import SymbolTable, references

_MOST_COPIED_OPS = 10_000
"""For one callee over all its calls. Functions that each call the next twice would never end."""


@define_pass("inline")
def inline(module: Operation, options: NoOptions, context: Context) -> None:
    """Replace calls by the bodies of their callees."""
    for owner in module.walk():
        if Trait.SYMBOL_TABLE in owner.traits and owner.regions[0].blocks:
            _inline_within(SymbolTable(owner), context)


def _inline_within(table: SymbolTable, context: Context) -> None:
    functions = {op.sym_name: op for op in table.block if isinstance(op, func.Func)}
    calls: dict[str, list[tuple[str, func.Call]]] = {name: [] for name in functions}
    waiting = dict.fromkeys(functions, 0)
    for name, function in functions.items():
        for call in function.find(func.Call):
            if call.callee in functions:
                calls[call.callee].append((name, call))
                waiting[name] += 1
    # A function is ready once its own calls are settled, which a recursive one never is.
    ready = [name for name, count in waiting.items() if not count]
    for name in ready:
        body = functions[name].walk()
        is_small = len(body) * (len(calls[name]) - 1) <= _MOST_COPIED_OPS
        needs_top = any(map(_depends_on_scope, body))
        for caller, call in calls[name]:
            is_at_top = call.block is functions[caller].body.entry
            if is_small and _is_inlinable(functions[name], call) and (is_at_top or not needs_top):
                call.replace(
                    Builder.before(call).inline(functions[name].body.entry, call.arguments)
                )
            waiting[caller] -= 1
            if not waiting[caller]:
                ready.append(caller)
    _erase_uncalled(table, [functions[name] for name in ready if calls[name]], context)


def _is_inlinable(callee: func.Func, call: func.Call) -> bool:
    if any("no_inline" in {*op.properties, *op.attributes} for op in (callee, call)):
        return False
    return len(callee.body.blocks) == 1 and isinstance(callee.body.entry.last, func.Return)


def _depends_on_scope(op: Operation) -> bool:
    """In a loop, stack memory would pile up, and arguments would cease to be affine symbols."""
    is_affine = op.name.startswith("affine.") and not isinstance(op, affine.Mapping)
    return is_affine or isinstance(op, memref.Alloca)


def _erase_uncalled(table: SymbolTable, callees: list[func.Func], context: Context) -> None:
    private = [f for f in callees if f.sym_visibility == "private" and f.sym_name != context.entry]
    used = {path[0] for op in table.owner.walk() for path in references(op)} if private else ()
    for function in private:
        if function.sym_name not in used:
            table.erase(function)
