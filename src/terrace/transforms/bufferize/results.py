"""Drops the results of private functions that are only their own buffer arguments.

func.func private @f(%m: T) -> T    ==>    func.func private @f(%m: T)
%r = func.call @f(%x)                      func.call @f(%x)  // Users of %r now use %x.
"""

from terrace.analysis.calls import CallGraph
from terrace.dialects import func, memref
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import BufferType, FunctionType


@define_pass("drop-equivalent-buffer-results")
def drop_equivalent_buffer_results(module: Operation, options: NoOptions, context: Context) -> None:
    """Remove the results of private functions that are one of their memref arguments."""
    graph = CallGraph(module)
    for function in (function for group in graph.groups for function in group):
        if not isinstance(function, func.Func) or function.is_public or function in graph.named:
            continue
        ends = [block.terminator for block in function.body.blocks]
        returns = [op for op in ends if isinstance(op, func.Return)]
        if dropped := _arguments_returned(function, returns):
            _drop(function, returns, dropped)
            for call in graph.callers[function]:
                _bypass(call, dropped)


def _uncast(value: AnyValue) -> AnyValue:
    while isinstance(value.owner, memref.Cast):
        value = value.owner.source
    return value


def _arguments_returned(function: func.Func, returns: list[func.Return]) -> dict[int, int]:
    found: dict[int, int] = {}
    for index, type in enumerate(function.function_type.results):
        given = {_uncast(op.returned[index]) for op in returns}
        if isinstance(type, BufferType) and len(given) == 1:
            (value,) = given
            if value.owner is function.body.entry:
                found[index] = value.index
    return found


def _drop(function: func.Func, returns: list[func.Return], dropped: dict[int, int]) -> None:
    old = function.function_type
    kept = [index for index in range(len(old.results)) if index not in dropped]
    function.function_type = FunctionType(old.inputs, tuple(old.results[i] for i in kept))
    if function.res_attrs:
        function.res_attrs = tuple(function.res_attrs[index] for index in kept) or None
    for op in returns:
        op.returned = [op.returned[index] for index in kept]


def _bypass(call: func.Call, dropped: dict[int, int]) -> None:
    b = Builder.after(call)
    for index, argument in dropped.items():
        result, given = call.results[index], call.arguments[argument]
        if given.type is not result.type:
            given = b.add(memref.Cast(given, result.type)).result
        result.replace_uses(given)
    call.values = tuple(value for value in call.values if value.index not in dropped)
    for index, value in enumerate(call.values):
        value.index = index
