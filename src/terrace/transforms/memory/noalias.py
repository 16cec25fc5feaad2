"""Marks the buffer arguments of internal functions that every call keeps apart.

`llvm.noalias` promises that memory which is reached through the argument, and which the function
writes by any route, is reached through that argument alone. So two arguments may overlap if
neither is written, but not in `call @f(%x, %x)` where the second is the destination.
"""

from collections.abc import Mapping, Sequence

from terrace.analysis.aliases import LOOPS, Aliases, ModuleAliases, is_buffer, is_view
from terrace.dialects import func, linalg, memref
from terrace.ir import AnyValue, Effects, Trait, Use
from terrace.ir.attributes import UNIT
from terrace.transforms.memory.boundary import Convention
from terrace.transforms.memory.lifetimes import spread

NOALIAS = "llvm.noalias"
_MOST_SOURCES = 64
"""Following a longer chain of choices at each call would take quadratic time."""

_Memory = AnyValue | None
"""A value whose memory no other such value shares; None stands for all other memory."""


def mark_noalias(
    aliases: ModuleAliases, convention: Mapping[func.FunctionLike, Convention]
) -> None:
    calls = aliases.calls
    written: dict[func.FunctionLike, set[int]] = {}
    worldly: set[func.FunctionLike] = set()  # Those that may touch globals or unknown memory.
    sources = {function: graph.sources() for function, graph in aliases.of.items()}
    unmanaged = {value for graph in aliases.of.values() for value in graph.unmanaged()}
    for group in calls.groups:
        for function in group:
            stores = (v for v in sources[function] for u in v.uses if _writes(u, aliases, written))
            touched = spread(stores, sources[function])
            written[function] = {a.index for a in function.body.entry.arguments if a in touched}
        if any(_reaches_out(aliases, function, worldly) for function in group):
            worldly.update(group)
    for function in reversed([function for group in calls.groups for function in group]):
        if convention[function] is not Convention.INTERNAL or function in calls.recursive:
            continue
        apart = [a.index for a in function.body.entry.arguments if is_buffer(a)]
        for call in calls.callers[function]:
            caller = call.enclosing(func.FunctionLike)
            assert caller
            memories = [
                _memories(operand, aliases, aliases.of[caller], sources[caller], unmanaged)
                for operand in call.operands
            ]
            unsafe = _clashing(memories, written[function], function in worldly)
            apart = [index for index in apart if index not in unsafe]
        for index in apart if calls.callers[function] else ():
            function.set_argument_attribute(index, NOALIAS, UNIT)


def _clashing(
    memories: Sequence[set[_Memory] | None], written: set[int], is_worldly: bool
) -> set[int]:
    """The arguments of one call that may share memory, where that may be written."""
    users: dict[_Memory, set[int]] = {}
    for index, found in enumerate(memories):
        if found is None:
            return set(range(len(memories)))
        for memory in found:
            users.setdefault(memory, set()).add(index)
    shared = [indices for indices in users.values() if len(indices) > 1 and indices & written]
    return set[int]().union(*shared, users.get(None, ()) if is_worldly else ())


def _writes(
    use: Use, aliases: ModuleAliases, written: Mapping[func.FunctionLike, set[int]]
) -> bool:
    match op := use.op:
        case func.Call():
            callee = aliases.calls.callee.get(op)
            return callee is None or callee not in written or use.index in written[callee]
        case memref.Copy():
            return use is op.use(memref.Copy.target)
        case linalg.Structured():
            return use.index >= len(op.inputs)
        case _:
            passes_on = is_view(op) or isinstance(op, LOOPS) or Trait.TERMINATOR in op.traits
            return not passes_on and Effects.WRITE in op.own_effects()


def _is_constant(value: AnyValue, aliases: ModuleAliases, function: func.FunctionLike) -> bool:
    if not isinstance(value.owner, memref.GetGlobal):
        return False
    symbol = aliases.calls.lookup(function, value.owner.name_)
    return isinstance(symbol, memref.Global) and symbol.constant


def _reaches_out(
    aliases: ModuleAliases, function: func.FunctionLike, worldly: set[func.FunctionLike]
) -> bool:
    """Whether it may touch memory that is not constant, not its own and not an argument's."""
    graph = aliases.of[function]
    for op in function.walk():
        if isinstance(op, func.Call):
            if op not in aliases.calls.callee or aliases.calls.callee[op] in worldly:
                return True
        elif not op.regions and not isinstance(op, memref.Allocation):
            if op.own_effects() is Effects.ANY:
                return True
            for value in op.values:
                if value in graph.origins and not _is_constant(value, aliases, function):
                    return True
    return False


def _memories(
    operand: AnyValue,
    aliases: ModuleAliases,
    graph: Aliases,
    sources: Mapping[AnyValue, list[AnyValue]],
    unmanaged: set[AnyValue],
) -> set[_Memory] | None:
    """The memory that an operand may point into, apart from constants; None if that is a lot."""
    values = [graph.base(operand)] if operand in sources else []
    for value in values:
        if len(values) + len(sources[value]) > _MOST_SOURCES:
            return None
        values += [source for source in dict.fromkeys(sources[value]) if source not in values]
    found: set[_Memory] = set()
    function = graph.function
    for value in graph.origins.intersection(values):
        if isinstance(value.owner, memref.Allocation):
            found.update([value, None] if value in unmanaged else [value])
        elif value.owner is function.body.entry:
            found.add(value if function.argument_attribute(value.index, NOALIAS) else None)
        elif not _is_constant(value, aliases, function):
            found.add(None)
    return found
