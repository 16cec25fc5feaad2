"""The passes that free buffers and plan their memory. Both require bufferized IR.

Afterwards every allocation is freed exactly once on every path, unless it is returned or the
program frees it by hand. With `Context.entry`, the module is taken to be the whole program.
"""

from terrace.analysis.aliases import ModuleAliases
from terrace.dialects import func, gpu
from terrace.ir import Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.unreachable import erase_unreachable
from terrace.transforms.memory.arena import ArenaPlan, fits_arena, is_sequential
from terrace.transforms.memory.boundary import Convention, call_graph, conventions
from terrace.transforms.memory.frees import place_frees
from terrace.transforms.memory.hoist import hoist_allocations
from terrace.transforms.memory.noalias import mark_noalias


@define_pass("buffer-deallocation-pipeline")
def deallocate(module: Operation, options: NoOptions, context: Context) -> None:
    """Free every buffer after its last use."""
    place_frees(module, context.entry)


@define_pass("plan-memory")
def plan_memory(module: Operation, options: NoOptions, context: Context) -> None:
    """Move allocations out of loops, let temporaries share one arena, and free the rest."""
    erase_unreachable(module)
    calls = call_graph(module, context.entry)
    convention = conventions(module, calls, context.entry)
    aliases = ModuleAliases(calls)
    mark_noalias(aliases, convention)
    # Several runs of these functions may be under way at once, so they have no arena.
    concurrent = calls.recursive | calls.reachable(
        [
            *(callee for call, callee in calls.callee.items() if not is_sequential(call)),
            *(function for function in calls.calls if function.enclosing(gpu.Module)),
        ]
    )
    unmanaged = {value for graph in aliases.of.values() for value in graph.unmanaged()}
    changed: set[func.FunctionLike] = set()
    for function in (function for group in calls.groups for function in group):
        if not changed.isdisjoint(calls.callees(function)):
            aliases.refresh(function)
            changed.add(function)
        has_arena = function not in concurrent
        while hoist_allocations(aliases.of[function], fits_arena if has_arena else lambda _: False):
            aliases.refresh(function)
        plan = ArenaPlan(aliases.of[function], has_arena)
        if convention[function] is not Convention.INTERNAL:
            context.remarks.append(plan.remark())
            plan.allocate_here()
            continue
        if any(value in unmanaged for call in calls.callers[function] for value in call.values):
            plan.handed_up.clear()  # The caller would free only the one that is returned.
        if plan.temporaries or plan.handed_up:
            plan.allocate_in_callers(calls.callers[function])
            aliases.refresh(function)
            changed.add(function)
    place_frees(module, context.entry)
