"""Decides, without changing the IR, which values own their memory.

At any moment each live allocation has exactly one *owner*, a value that is an origin. When an owner
goes out of scope at a junction, a target that points into its memory becomes the owner. Everything
else borrows. Most values always own or never do; the rest will carry an `i1` flag.
"""

from collections.abc import Callable, Sequence
from enum import Flag, auto

from terrace.analysis.aliases import LOOPS, Aliases, Edge, is_allocation, is_buffer
from terrace.dialects import func
from terrace.ir import AnyValue, Operation, Use


class Holds(Flag):
    """What a value may do at run time."""

    NOTHING = 0
    OWNS = auto()
    BORROWS = auto()
    EITHER = OWNS | BORROWS


class Ownership:
    """The decisions for one function."""

    def __init__(self, aliases: Aliases) -> None:
        self.aliases = aliases
        self.moved: set[AnyValue] = set()
        """Owners that a loop takes over, so that it can free them when it replaces them."""
        self._holds = {
            target: Holds.NOTHING
            for junction in aliases.junctions
            for targets in junction.targets
            for target in targets
        }
        self._children: dict[AnyValue, list[AnyValue]] = {}
        for junction in aliases.junctions:
            if isinstance(junction.owner, LOOPS) and junction.edges[0].op is junction.owner:
                self._move_into_loop(junction.edges[0], junction.targets[0])

    def declared(self, value: AnyValue) -> Holds:
        """What a junction or a callee hands over in `value`."""
        if value in self._holds:
            return self._holds[value]
        return Holds.OWNS if is_allocation(value.producer) else Holds.BORROWS

    def holds(self, value: AnyValue) -> Holds:
        """What the program frees by hand is never ours."""
        return Holds.BORROWS if value in self.aliases.escaped else self.declared(value)

    def heirs(self, edge: Edge) -> dict[AnyValue, int]:
        """For each origin that some passed value is certain to point into, the first such slot."""
        found: dict[AnyValue, int] = {}
        for slot, taken in enumerate(edge.takes):
            if taken and (base := self.aliases.base(edge.values[slot])) in taken:
                found.setdefault(base, slot)
        return found

    def solve(self, returned_by: Callable[[func.Call], Sequence[Holds]]) -> list[Holds]:
        """Find the least solution, and give it for the function's results."""
        for value in self.aliases.parents:
            if isinstance(value.owner, func.Call) and is_buffer(value):
                self._holds[value] = returned_by(value.owner)[value.index]
        changed = True
        while changed:
            changed = False
            for junction in reversed(self.aliases.junctions):
                for edge in junction.edges:
                    for slot, holds in enumerate(self._handed_over(edge)):
                        for targets in junction.targets:
                            changed |= holds not in self._holds[targets[slot]]
                            self._holds[targets[slot]] |= holds
        return [self.declared(result) for result in self.aliases.results]

    def _handed_over(self, edge: Edge) -> list[Holds]:
        heirs = self.heirs(edge)
        handed = [Holds.BORROWS] * len(edge.values)
        for origin, slot in heirs.items():
            handed[slot] = self.holds(origin)
        for slot, taken in enumerate(edge.takes):
            if any(origin not in heirs and Holds.OWNS in self.holds(origin) for origin in taken):
                handed[slot] |= Holds.OWNS
        return handed

    def _move_into_loop(self, edge: Edge, carried: Sequence[AnyValue]) -> None:
        loop, origins = edge.op, self.aliases.origins
        for slot, use in enumerate(loop.slots[len(loop.slots) - len(edge.values) :]):
            if carried[slot] in origins:
                owner = self.aliases.base(use.value)
                if owner in origins and owner.block is loop.block and self._is_last(owner, use):
                    edge.takes[slot] = [owner]
                    self.moved.add(owner)

    def _is_last(self, owner: AnyValue, init: Use) -> bool:
        """Whether the loop of `init`, and all after it, reach `owner` only through `init`."""
        if not self._children:
            for child, parents in self.aliases.parents.items():
                for parent in parents:
                    self._children.setdefault(parent, []).append(child)
        loop, seen, pending = init.op, {owner}, [owner]
        for value in pending:
            if not all(use is init or _precedes(use.op, loop) for use in reversed(value.uses)):
                return False
            for child in self._children.get(value, ()):
                if child not in seen and child.owner is not loop and not loop.defines(child):
                    seen.add(child)
                    pending.append(child)
        return True


def _precedes(op: Operation, loop: Operation) -> bool:
    assert loop.block
    outer = op.ancestor_in(loop.block)
    return outer is not None and outer.is_before(loop)
