"""Which buffer values may point into which, within a function and across calls.

The answer is a graph, not a set for each value, so that long chains stay linear. A value's
*parents* are values in scope wherever it is, into whose memory it may point: the source of a view,
both sides of a select. An *origin* may also point into memory that no parent reaches.

    %a = memref.alloc()                     // An origin.
    %r = scf.if %c {                        // An origin, with the parent %a.
      %b = memref.alloc()
      scf.yield %b                          // This edge of the junction *takes* %b.
    } else {
      %v = memref.cast %a
      scf.yield %v
    }

Two targets of one junction that may take the same origin are each other's parents.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import NamedTuple

from terrace.analysis.calls import CallGraph
from terrace.dialects import affine, arith, func, gpu, memref, scf
from terrace.ir import AnyValue, Block, Operation, Region, Trait, Value
from terrace.ir.dominance import Dominance
from terrace.ir.graphs import postorder
from terrace.ir.types import BufferType, OpaqueType, TensorType, Type

ARENA = "terrace.arena"
"""Marks the allocation, or the function argument, that temporaries are views of."""

_VIEWS = frozenset(
    "memref." + name
    for name in (
        *("cast", "subview", "reinterpret_cast", "view", "collapse_shape", "expand_shape"),
        *("reshape", "transpose", "assume_alignment", "memory_space_cast"),
        "extract_strided_metadata",
    )
)
_ALLOCATIONS = frozenset(("memref.alloc", "memref.realloc", "bufferization.clone"))
_FREES = frozenset(("memref.dealloc", "memref.realloc", "gpu.dealloc", "bufferization.dealloc"))
_STORES = frozenset(("memref.store", "affine.store"))
_ADDRESSING = frozenset(
    ("arith.addi", "arith.subi", "arith.andi", "arith.select", "affine.apply", "index.add")
)
_TRACKED = BufferType | TensorType | OpaqueType
"""A tensor made from a buffer, or the token of an asynchronous op on it, needs it too."""

CHOICES = scf.If | scf.IndexSwitch | scf.ExecuteRegion | affine.If
LOOPS = scf.For | scf.While | affine.For
_YIELDS = scf.Yield | affine.Yield
AnyCall = func.Call | func.CallIndirect


def is_buffer(value: AnyValue) -> bool:
    return isinstance(value.type, BufferType)


def is_allocation(op: Operation | None) -> bool:
    """Whether the op's result is new heap memory."""
    return op is not None and op.name in _ALLOCATIONS


def is_view(op: Operation) -> bool:
    """Whether the op only gives another name to the memory of its operands."""
    return op.name in _VIEWS or isinstance(op, arith.Select)


@dataclass(eq=False)
class Edge:
    """An op that passes values to a junction."""

    op: Operation
    values: Sequence[AnyValue]
    takes: list[list[AnyValue]] = field(default_factory=list[list[AnyValue]])
    """For each value, the origins that it may point into and that go out of scope here."""


@dataclass(eq=False)
class Junction:
    """A place where values get new names: a block's arguments, an op's results, or both."""

    owner: Operation | Block
    edges: list[Edge]
    targets: list[Sequence[AnyValue]]
    """Lists as long as each edge's. A loop passes values both to its body and to its results."""
    is_local: Callable[[AnyValue], bool]
    """Whether a value is out of scope for the targets."""

    @property
    def may_repeat(self) -> bool:
        return isinstance(self.owner, LOOPS | Block)


class Returned(NamedTuple):
    """What a caller knows of one result."""

    arguments: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    """The arguments, and the other results, that it may point into."""
    is_origin: bool = False


class Summary(NamedTuple):
    results: tuple[Returned, ...]
    escaping: tuple[int, ...] = ()
    """The arguments that the function may free or keep."""


def fresh_results(count: int) -> tuple[Returned, ...]:
    return (Returned(is_origin=True),) * count


class Aliases:
    """The graph of one function, given a summary of what each call does."""

    def __init__(self, function: func.FunctionLike, summary_of: Callable[[AnyCall], Summary]):
        self.function, self._summary_of = function, summary_of
        self.parents: dict[AnyValue, dict[AnyValue, None]] = {}
        """Has an entry for every buffer value, and for each other value that needs a buffer."""
        self.origins: set[AnyValue] = set()
        self.junctions: list[Junction] = []
        self._bases: dict[AnyValue, AnyValue] = {}
        self._lost: list[AnyValue] = []
        self._passed: list[AnyValue] = []
        self._addresses: set[AnyValue] = set()
        types = function.function_type.results
        self.results = [Value(type, function, index) for index, type in enumerate(types)]
        """Stand for the function's results, as the targets of its returns."""
        for op in function.walk():
            self._visit(op)
        self.junctions.reverse()  # Inner ones first: most then settle in one round.
        while sum(self._update(junction) for junction in self.junctions):
            pass
        self.escaped = self.reach([*self._lost, *self._shifted_views()])
        """Values whose memory the program may free by hand, or keep where we cannot see."""

    def reach(
        self,
        values: Iterable[AnyValue],
        within: Callable[[AnyValue], bool] | None = None,
    ) -> dict[AnyValue, None]:
        """These values and their ancestors. The search does not go past one that is not within."""
        found = dict.fromkeys(value for value in values if value in self.parents)
        pending = list(found)
        for value in pending:
            if within is None or within(value):
                fresh = [parent for parent in self.parents[value] if parent not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
        return found

    def sources(self) -> dict[AnyValue, list[AnyValue]]:
        """For each value its parents, and the origins that were taken on the way to it."""
        sources = {value: list(parents) for value, parents in self.parents.items()}
        for junction in self.junctions:
            for edge in junction.edges:
                for targets in junction.targets:
                    for target, taken in zip(targets, edge.takes, strict=True):
                        if taken:
                            sources[target] += taken
        return sources

    def unmanaged(self) -> set[AnyValue]:
        """The escaped values, and the origins that hand their memory to one at a junction."""
        return set(postorder(self.escaped, self.sources().__getitem__, set()))

    def base(self, value: AnyValue) -> AnyValue:
        """The furthest value whose allocation `value` is certain to point into, maybe itself."""
        pending = [value]
        while pending:
            top = pending[-1]
            parents = () if top in self.origins else self.parents.get(top, ())
            if top not in self._bases:
                if unknown := [parent for parent in parents if parent not in self._bases]:
                    pending += unknown
                    continue
                bases = {self._bases[parent] for parent in parents}
                self._bases[top] = bases.pop() if len(bases) == 1 else top
            pending.pop()
        return self._bases[value]

    def summary(self) -> Summary:
        entry = self.function.body.entry
        results = [
            Returned(
                tuple(sorted(p.index for p in self.parents.get(result, ()) if p.owner is entry)),
                tuple(
                    sorted(p.index for p in self.parents.get(result, ()) if p.owner is not entry)
                ),
                result in self.origins,
            )
            for result in self.results
        ]
        escaping = (argument.index for argument in entry.arguments if argument in self.escaped)
        return Summary(tuple(results), tuple(escaping))

    def _define(
        self, values: Iterable[AnyValue], parents: Iterable[AnyValue] = (), *, origin: bool
    ) -> None:
        for value in values:
            if isinstance(value.type, _TRACKED):
                self.parents[value] = {p: None for p in parents if isinstance(p.type, _TRACKED)}
                if origin:
                    self.origins.add(value)

    def _visit(self, op: Operation) -> None:
        if op.regions:
            self._visit_regions(op)
        elif isinstance(op, AnyCall):
            summary, operands = self._summary_of(op), op.arguments
            self._lost += (operands[index] for index in summary.escaping)
            for result, (arguments, others, origin) in zip(op.values, summary.results, strict=True):
                parents = [*(operands[i] for i in arguments), *(op.values[i] for i in others)]
                self._define([result], parents, origin=origin)
        elif any(isinstance(result.type, _TRACKED) for result in op.values):
            operands = op.operands[:1] if op.name in _VIEWS else op.operands
            self._define(op.values, () if is_allocation(op) else operands, origin=not is_view(op))
        if isinstance(op, memref.ExtractAlignedPointerAsIndex) or self._moves_address(op):
            self._addresses.update(op.values)
            for value in op.values:
                self.parents.setdefault(value, {}).update(
                    (operand, None) for operand in op.operands if self._is_tracked(operand)
                )
        if op.name in _FREES:
            self._lost += op.operands
        elif op.name in _STORES:
            self._lost.append(op.slots[0].value)

    def _is_tracked(self, value: AnyValue) -> bool:
        return isinstance(value.type, _TRACKED) or value in self._addresses

    def _moves_address(self, op: Operation) -> bool:
        """Whether the op computes from a buffer's address what may be another address in it."""
        if not self._addresses or self._addresses.isdisjoint(op.operands):
            return False
        return isinstance(op, arith.Cast) or op.name in _ADDRESSING or op.name.startswith("llvm.")

    def _visit_regions(self, op: Operation) -> None:
        if op is self.function:
            entry = self.function.body.entry
            self._define(entry.arguments, origin=True)
            returns = _exits(self.function.body, func.Return | gpu.Return)
            self._join(op, returns, [self.results], lambda value: value.owner is not entry)
        elif isinstance(op, scf.For | affine.For):
            edges = [Edge(op, op.inits), *_exits(op.body, _YIELDS)]
            self._join(op, edges, [op.body.entry.arguments[1:], op.results], op.defines)
        elif isinstance(op, scf.While):
            edges = [Edge(op, op.inits), *_exits(op.after, scf.Yield)]
            self._join(op, edges, [list(op.before.entry.arguments)], op.defines)
            condition = op.before.entry.terminator
            targets: list[Sequence[AnyValue]] = [list(op.after.entry.arguments), op.results]
            self._join(op, [Edge(condition, condition.operands[1:])], targets, op.defines)
        elif isinstance(op, CHOICES):
            edges = [edge for region in op.regions for edge in _exits(region, _YIELDS)]
            self._join(op, edges, [op.results], op.defines)
        else:
            # Nothing is known of how this op passes values on, so what it is handed stays.
            self._define(op.values, op.operands, origin=True)
            tokens = [value for value in op.values if isinstance(value.type, OpaqueType)]
            if tokens:  # The regions may run until a token is waited for.
                self._define(tokens, [*op.operands, *op.captures()], origin=True)
            for region in op.regions:
                for block in region.blocks[:1]:
                    self._define(block.arguments, op.operands, origin=True)
                for block in region.blocks:
                    if (last := block.last) and Trait.TERMINATOR in last.traits:
                        self._lost += () if last.successors else last.operands
                        self._lost += last.captures() if last.regions else ()
        for region in op.regions:
            if len(region.blocks) > 1:
                self._visit_branches(region)

    def _visit_branches(self, region: Region) -> None:
        edges: dict[Block, list[Edge]] = {block: [] for block in region.blocks[1:]}
        for block in region.blocks:
            for successor, values in branches(block.terminator):
                edges[successor].append(Edge(block.terminator, values))
        dominance = Dominance()
        for block, incoming in edges.items():

            def is_local(value: AnyValue, block: Block = block) -> bool:
                home = value.block
                assert home
                return home.region is region and (
                    home is block or not dominance.block_dominates(home, block)
                )

            self._join(block, incoming, [list(block.arguments)], is_local)

    def _join(
        self,
        owner: Operation | Block,
        edges: list[Edge],
        targets: list[Sequence[AnyValue]],
        is_local: Callable[[AnyValue], bool],
    ) -> None:
        for values in targets:
            self._define(values, origin=False)
        for edge in edges:
            self._lost += (value for value in edge.values if not is_buffer(value))
            self._passed += edge.values
        if any(map(is_buffer, targets[0])):
            self.junctions.append(Junction(owner, edges, targets, is_local))

    def _update(self, junction: Junction) -> bool:
        """Give the targets what the edges bring, and tell whether that was anything new."""
        everyone = [target for targets in junction.targets for target in targets]

        def size() -> int:
            return sum(len(self.parents.get(t, ())) + (t in self.origins) for t in everyone)

        before = size()
        for edge in junction.edges:
            edge.takes = []
            first_taker: dict[AnyValue, int] = {}
            for slot, value in enumerate(edge.values):
                reached = self.reach([value], junction.is_local) if is_buffer(value) else {}
                outer = {v: None for v in reached if not junction.is_local(v)}
                edge.takes.append([v for v in reached if v not in outer and v in self.origins])
                others = {first_taker.setdefault(v, slot): None for v in edge.takes[slot]}
                for targets in junction.targets if reached else ():
                    self.parents[targets[slot]].update(outer)
                    for other in others:
                        self.origins.add(targets[slot])
                        if other != slot:
                            self.parents[targets[slot]][targets[other]] = None
                            self.parents[targets[other]][targets[slot]] = None
        return size() != before

    def _shifted_views(self) -> Iterator[AnyValue]:
        """A `memref.view` has another base pointer than its source, so once it has passed a
        junction no comparison can tell whose it is. An arena outlives all of its views anyway.
        """
        for value in self.reach(self._passed):
            if isinstance(value.owner, memref.View):
                base = self.base(value)
                if isinstance(base.owner, Operation):
                    is_arena = ARENA in base.owner.attributes
                else:
                    is_argument = base.owner is self.function.body.entry
                    is_arena = is_argument and self.function.argument_attribute(base.index, ARENA)
                if not is_arena:
                    yield value


def branches(terminator: Operation) -> Iterator[tuple[Block, list[AnyValue]]]:
    """Each successor, with the values passed to it. They are the last operands, in order."""
    operands = terminator.operands
    start = len(operands) - sum(len(block.arguments) for block in terminator.successors)
    for block in terminator.successors:
        yield block, operands[start : start + len(block.arguments)]
        start += len(block.arguments)


def _exits(region: Region, kind: type[Operation] | UnionType) -> list[Edge]:
    lasts = (block.last for block in region.blocks)
    return [Edge(last, last.operands) for last in lasts if last and isinstance(last, kind)]


class ModuleAliases:
    """The graphs of all functions. `returns_fresh` names those whose results are all new."""

    def __init__(
        self,
        calls: CallGraph,
        returns_fresh: Callable[[func.FunctionLike], bool] = lambda _: False,
    ) -> None:
        self.calls, self._returns_fresh = calls, returns_fresh
        self.of: dict[func.FunctionLike, Aliases] = {}
        self._summaries: dict[func.FunctionLike, Summary] = {}
        self._escaping: dict[Type, set[int]] = {}
        """By the type that indirect calls use, the arguments that some callee may free or keep."""
        while True:  # Summaries only grow, so both loops end.
            for group in calls.groups:
                while sum(map(self.refresh, group)) and group[0] in calls.recursive:
                    pass
            if not self._update_indirect_calls():
                break

    def refresh(self, function: func.FunctionLike) -> bool:
        """Analyze a function again, and tell whether its summary changed."""
        self.of[function] = Aliases(function, self._summary_of)
        summary = self.of[function].summary()
        if self._returns_fresh(function):
            summary = summary._replace(results=fresh_results(len(summary.results)))
        changed = summary != self._summaries.get(function)
        self._summaries[function] = summary
        return changed

    def _update_indirect_calls(self) -> bool:
        """Take what functions that are used as values free, and tell whether any of it was new."""
        changed = False
        for function, summary in self._summaries.items():
            known = self._escaping.get(function.function_type)
            if function in self.calls.named and known is not None:
                changed |= not known.issuperset(summary.escaping)
                known.update(summary.escaping)
        return changed

    def _summary_of(self, call: AnyCall) -> Summary:
        if isinstance(call, func.CallIndirect):
            anything = Returned(tuple(range(len(call.arguments))), is_origin=True)
            escaping = self._escaping.setdefault(call.callee.type, set())
            return Summary((anything,) * len(call.values), tuple(sorted(escaping)))
        if call not in self.calls.callee:
            return Summary(fresh_results(len(call.values)))
        nothing_yet = Summary((Returned(),) * len(call.values))
        return self._summaries.get(self.calls.callee[call], nothing_yet)
