"""Which functions keep their signature, and what their callers expect of their results."""

from enum import Enum, auto

from terrace.analysis.calls import CallGraph
from terrace.dialects import func
from terrace.ir import Operation
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import BufferType


class Convention(Enum):
    INTERNAL = auto()
    """Every call is in sight, so the function may gain arguments and results."""
    ENTRY = auto()
    """Its caller owns whichever allocations its results turn out to point into."""
    PUBLIC = auto()
    """As upstream has it: each buffer that it returns is new, and the caller frees it."""


def conventions(
    module: Operation, calls: CallGraph, entry: str | None
) -> dict[func.FunctionLike, Convention]:
    """In a whole program, only the entry is called from outside."""

    def convention(function: func.FunctionLike) -> Convention:
        if function.parent is module and function.sym_name == entry:
            return Convention.ENTRY
        if not isinstance(function, func.Func) or function in calls.named:
            return Convention.PUBLIC
        is_hidden = not function.is_public or (entry is not None and function.parent is module)
        return Convention.INTERNAL if is_hidden else Convention.PUBLIC

    return {function: convention(function) for function in calls.calls}


def call_graph(module: Operation, entry: str | None) -> CallGraph:
    """The module's calls, once those of an entry that returns buffers go to a private twin:
    unlike the caller outside, they may need to be told what they own.
    """
    calls = CallGraph(module)
    for function, callers in calls.callers.items():
        is_entry = function.parent is module and function.sym_name == entry
        results = function.function_type.results
        if is_entry and callers and any(isinstance(type, BufferType) for type in results):
            twin = SymbolTable(module).insert(function.clone(), before=function)
            twin.properties["sym_visibility"] = "private"
            for call in (*callers, *twin.find(func.Call)):
                if call.callee == entry:
                    call.callee = twin.sym_name
            return CallGraph(module)
    return calls
