"""When each allocation of a function is needed, in steps of its sequential code.

A launch, or any other op whose regions are not plain loops and branches, is one step.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from terrace.analysis.aliases import CHOICES, LOOPS, Aliases, is_view
from terrace.dialects import memref
from terrace.ir import AnyValue, Operation, Region, Trait


def spread(
    values: Iterable[AnyValue], sources: Mapping[AnyValue, Sequence[AnyValue]]
) -> set[AnyValue]:
    """These values, and all that may flow into them."""
    found = {value for value in values if value in sources}
    pending = list(found)
    while pending:
        fresh = [source for source in sources[pending.pop()] if source not in found]
        found.update(fresh)
        pending += fresh
    return found


def carried(aliases: Aliases) -> set[AnyValue]:
    """The origins whose memory may still be needed when their op runs again."""
    taken: dict[AnyValue, list[AnyValue]] = {value: [] for value in aliases.parents}
    repeating: list[AnyValue] = []
    for junction in aliases.junctions:
        for edge in junction.edges:
            for slot, origins in enumerate(edge.takes):
                repeating += origins if junction.may_repeat else ()
                for targets in junction.targets if origins else ():
                    taken[targets[slot]] += origins
    return spread(repeating, taken)


@dataclass
class _Scope:
    """A run of steps: a loop or a region with branches, which may repeat, or a block of one."""

    outer: "_Scope | None"
    repeats: bool
    first: int
    last: int = 0


class Lifetimes:
    def __init__(self, aliases: Aliases) -> None:
        self.allocations: list[memref.Alloc] = []
        """Those that the sequential code makes itself."""
        self._steps: dict[Operation, int] = {}
        self._scopes: list[_Scope | None] = []
        self._number(aliases.function.body, None)
        sources = aliases.sources()
        self.returned = spread(aliases.results, sources)
        accesses = [
            (self._steps[use.op], value)
            for value in sources
            for use in value.uses
            if _accesses(use.op)
        ]
        accesses += (
            (len(self._scopes) - 1, value) for value in aliases.results if value in sources
        )
        accesses.sort(key=lambda access: access[0])
        self._first = _earliest(accesses, sources)
        self._last = _earliest(reversed(accesses), sources)

    def span(self, op: memref.Alloc) -> tuple[int, int]:
        """The first and the last step that may need its memory."""
        born = self._steps[op]
        first, last = self._first.get(op.result, born), self._last.get(op.result, born)
        # What a loop uses and did not allocate is needed on every trip.
        for scope in (*self._around(first), *self._around(last)):
            if scope.repeats and not scope.first <= born <= scope.last:
                first, last = min(first, scope.first), max(last, scope.last)
        # Blocks do not run in the order in which they are written.
        for scope in self._around(born):
            if not scope.repeats and not scope.first <= first <= last <= scope.last:
                assert scope.outer
                first, last = min(first, scope.outer.first), max(last, scope.outer.last)
        return first, last

    def _around(self, step: int) -> list[_Scope]:
        scopes, scope = list[_Scope](), self._scopes[step]
        while scope:
            scopes.append(scope)
            scope = scope.outer
        return scopes

    def _number(self, region: Region, outer: _Scope | None) -> None:
        whole = _Scope(outer, True, len(self._scopes)) if len(region.blocks) > 1 else None
        for block in region.blocks:
            own = _Scope(whole, False, len(self._scopes)) if whole else None
            for op in block:
                step = self._steps[op] = len(self._scopes)
                self._scopes.append(own or outer)
                if isinstance(op, memref.Alloc):
                    self.allocations.append(op)
                elif isinstance(op, LOOPS | CHOICES):
                    loop = _Scope(own or outer, True, step) if isinstance(op, LOOPS) else None
                    for inner in op.regions:
                        self._number(inner, loop or own or outer)
                    self._close(loop)
                elif op.regions:
                    self._steps.update(dict.fromkeys(op.walk(), step))
            self._close(own)
        self._close(whole)

    def _close(self, scope: _Scope | None) -> None:
        if scope:
            scope.last = len(self._scopes) - 1


def _accesses(op: Operation) -> bool:
    """Whether the op may touch the memory of an operand, and does not just pass it on."""
    passes_on = isinstance(op, LOOPS | memref.Dim) or Trait.TERMINATOR in op.traits
    return not passes_on and (not is_view(op) or op.name == "memref.reshape")


def _earliest(
    accesses: Iterable[tuple[int, AnyValue]], sources: Mapping[AnyValue, Sequence[AnyValue]]
) -> dict[AnyValue, int]:
    """For each value, the step of the first of these accesses that may touch its memory."""
    steps: dict[AnyValue, int] = {}
    for step, accessed in accesses:
        pending = [accessed]
        while pending:
            if (value := pending.pop()) not in steps:
                steps[value] = step
                pending += sources[value]
    return steps
