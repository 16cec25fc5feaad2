"""Frees every buffer exactly once on every path, straight after its last use.

Requires buffers, not tensors. Arguments, globals and whatever the program frees by hand are left
alone. An owner (see `ownership`) is freed once no value that may point into its memory is needed.

    %a = memref.alloc()                   %a = memref.alloc()
    %r = scf.if %c {                      %r, %own = scf.if %c {
      %b = memref.alloc()                   %b = memref.alloc()
      scf.yield %b                =>        scf.yield %b, %true
    } else { scf.yield %a }               } else { scf.yield %a, %false }
    use(%r)                               use(%r)
                                          scf.if %own { memref.dealloc %r }
                                          memref.dealloc %a
"""

from collections.abc import Iterable, Sequence

from terrace.analysis.aliases import Edge, Junction, ModuleAliases, is_buffer
from terrace.dialects import func
from terrace.ir import AnyValue, Block, Builder, Operation, Region, Trait
from terrace.ir.rewrite import is_dead
from terrace.ir.types import I1
from terrace.ir.unreachable import branching_regions, erase_unreachable
from terrace.transforms.memory import edit, release
from terrace.transforms.memory.boundary import Convention, call_graph, conventions
from terrace.transforms.memory.ownership import Holds, Ownership
from terrace.transforms.memory.release import Condition

Values = dict[AnyValue, None]
"""An ordered set."""


def place_frees(module: Operation, entry: str | None) -> None:
    erase_unreachable(module)
    calls = call_graph(module, entry)
    convention = conventions(module, calls, entry)
    returned: dict[func.FunctionLike, list[Holds]] = {}

    def returned_by(call: func.Call) -> Sequence[Holds]:
        callee = calls.callee.get(call)
        if callee is None or convention[callee] is Convention.PUBLIC:
            return [Holds.OWNS] * len(call.values)
        return returned.get(callee, [Holds.NOTHING] * len(call.values))

    with edit.edges_split(branching_regions(module)):
        aliases = ModuleAliases(calls, lambda f: convention[f] is Convention.PUBLIC)
        plans = {function: Ownership(graph) for function, graph in aliases.of.items()}
        for group in calls.groups:
            while True:
                before = [returned.get(function) for function in group]
                for function in group:
                    returned[function] = plans[function].solve(returned_by)
                if group[0] not in calls.recursive or before == [returned[f] for f in group]:
                    break
        for function, plan in plans.items():
            _Frees(plan, convention[function]).place()


class _Frees:
    """Rewrites one function as its `Ownership` says."""

    def __init__(self, plan: Ownership, convention: Convention) -> None:
        self.plan, self.aliases, self.convention = plan, plan.aliases, convention
        self.flags: dict[AnyValue, AnyValue] = {}
        self.edges: dict[Operation, tuple[Junction, Edge]] = {}

    def place(self) -> None:
        regions = [region for op in self.aliases.function.walk() for region in op.regions]
        for junction in self.aliases.junctions:
            self._add_flags(junction)
            for edge in junction.edges:
                if len(edge.op.successors) <= 1:  # Otherwise no owner goes out of scope.
                    self.edges[edge.op] = junction, edge
        owners: set[Region | None] = set()
        for value in self.aliases.parents:
            if isinstance(value.owner, func.Call) and self.plan.declared(value) is Holds.EITHER:
                self.flags[value] = edit.append_result(value.owner, I1)
            if self._may_own(value) and value.block:
                owners.add(value.block.region)
        owners.update(op.block.region for op in self.edges if op.block)
        for region in regions:
            if region in owners:
                self._place_in(region)

    def _flagged(self, junction: Junction) -> list[int]:
        if junction.owner is self.aliases.function and self.convention is not Convention.INTERNAL:
            return []
        targets = enumerate(junction.targets[0])
        return [slot for slot, target in targets if self.plan.declared(target) is Holds.EITHER]

    def _add_flags(self, junction: Junction) -> None:
        for slot in self._flagged(junction):
            for targets in junction.targets:
                owner = targets[slot].owner
                if isinstance(owner, Block):
                    self.flags[targets[slot]] = owner.add_argument(I1)
                elif owner is self.aliases.function:
                    edit.append_result_type(self.aliases.function, I1)
                else:
                    self.flags[targets[slot]] = edit.append_result(owner, I1)

    def _may_own(self, value: AnyValue) -> bool:
        return Holds.OWNS in self.plan.holds(value)

    def _owns(self, value: AnyValue) -> Condition:
        return self._may_own(value) and self.flags.get(value, True)

    def _free(self, b: Builder, values: Iterable[AnyValue]) -> None:
        for value in values:
            if value not in self.plan.moved:
                release.free(b, value, self._owns(value))

    def _needed_by(self, op: Operation, region: Region, live: Values) -> list[AnyValue]:
        """Add to `live` the region's values that `op` needs, and return the new ones."""
        parents, found = self.aliases.parents, list[AnyValue]()
        pending = [*op.operands, *op.captures()] if op.regions else op.operands
        for value in pending:
            if value in parents and value not in live:
                assert value.block
                if value.block.region is region:
                    live[value] = None
                    found.append(value)
                    pending += parents[value]
        return found

    def _live_in(self, region: Region) -> dict[Block, Values]:
        """For each block, the values from other blocks that it, or a later one, needs."""
        live_in: dict[Block, Values] = {block: {} for block in region.blocks}
        if len(region.blocks) == 1:
            return live_in
        predecessors: dict[Block, list[Block]] = {block: [] for block in region.blocks}
        pending: list[tuple[Block, AnyValue]] = []
        for block in region.blocks:
            used: Values = {}
            for op in block:
                self._needed_by(op, region, used)
            pending += ((block, value) for value in used)
            for successor in block.terminator.successors:
                predecessors[successor].append(block)
        for block, value in pending:
            if value.block is not block and value not in live_in[block]:
                live_in[block][value] = None
                pending += ((earlier, value) for earlier in predecessors[block])
        return live_in

    def _place_in(self, region: Region) -> None:
        live_in = self._live_in(region)
        dying_on_entry: list[tuple[Block, list[AnyValue]]] = []
        for block in region.blocks:
            ops = list(block)
            last = ops.pop() if ops and _ends_block(ops[-1]) else None
            kept = {v: None for after in (last.successors if last else ()) for v in live_in[after]}
            live = dict(kept)
            if last:
                leaving = self._needed_by(last, region, live)
                if len(last.successors) > 1:
                    for after in last.successors:
                        dying_on_entry.append((after, [v for v in live if v not in live_in[after]]))
                elif last in self.edges:
                    self._pass_on(last, [v for v in leaving if v not in self.plan.moved])
            for op in reversed(ops):
                unused = [v for v in op.values if v in self.aliases.parents and v not in live]
                self._free(Builder.after(op), [*unused, *self._needed_by(op, region, live)])
                if op in self.edges:
                    self._pass_on(op, [v for taken in self.edges[op][1].takes for v in taken])
            dying_on_entry.append((block, [v for v in block.arguments if v not in live]))
        for block, values in dying_on_entry:
            if block.first:
                self._free(Builder.before(block.first), values)

    def _pass_on(self, op: Operation, leaving: Sequence[AnyValue]) -> None:
        """Hand each owner that goes out of scope to a value that points into it, or free it."""
        (junction, edge), b, mark = self.edges[op], Builder.before(op), op.previous
        heirs = self.plan.heirs(edge)
        flags: list[Condition] = [False] * len(edge.values)
        for origin, slot in heirs.items():
            flags[slot] = self._owns(origin)
        takers: dict[AnyValue, list[int]] = {}
        for slot, taken in enumerate(edge.takes):
            for origin in taken if flags[slot] is not True else ():
                takers.setdefault(origin, []).append(slot)
        unclaimed: list[tuple[AnyValue, Condition]] = []
        for origin in leaving:
            if origin not in heirs and (owns := self._owns(origin)) is not False:
                for slot in takers.get(origin, ()):
                    inherits, owns = release.split(b, owns, origin, edge.values[slot])
                    flags[slot] = release.either(b, flags[slot], inherits)
                unclaimed.append((origin, owns))
        if junction.owner is self.aliases.function and self.convention is Convention.PUBLIC:
            for use, flag in zip(op.slots, flags, strict=True):
                if is_buffer(use.value):
                    use.set(release.owned(b, use.value, flag))
        for origin, owns in unclaimed:
            release.free(b, origin, owns)
        passed = [release.as_value(b, flags[slot]) for slot in self._flagged(junction)]
        edit.append_operands(op, passed)
        added = op.previous
        while added and added is not mark:
            added, current = added.previous, added
            if is_dead(current):
                current.erase()


def _ends_block(op: Operation) -> bool:
    return Trait.TERMINATOR in op.traits or bool(op.successors)
