"""What holds of carried tensors from one trip of a loop to the next, and after the last.

A carried tensor that the loop may write is *exclusive*: at the start of every trip its buffer is
writable and overlaps nothing else that is live. Entering the loop counts as a write, which makes
that true of the first trip, and `carry_on` makes it true of the next.
"""

from collections.abc import Sequence

from terrace.ir import AnyValue, Block, Operation, Use
from terrace.ir.types import BufferType
from terrace.transforms.bufferize.model import Kind, is_tensor
from terrace.transforms.bufferize.placement import Placement
from terrace.transforms.bufferize.places import Place, overlap
from terrace.transforms.bufferize.plan import Conflict, Rule


class Loops:
    def __init__(self, state: Placement) -> None:
        self._state = state

    def enters_exclusive(self, use: Use) -> bool:
        body = self._state.body
        return any(t in body.exclusive and not body.goes_back(use, t) for t in body.targets[use])

    def carry_on(self, op: Operation, flowing: Sequence[Use]) -> None:
        """See to it that what the next trip may write is writable, and nobody else's."""
        state = self._state
        body = state.body
        back = [(u, t) for u in flowing for t in body.targets[u] if body.goes_back(u, t)]
        passes_buffers = any(isinstance(value.type, BufferType) for value in op.operands)
        kept: list[tuple[Use, AnyValue]] = []
        for use, target in sorted(back, key=lambda flow: not state.stays(*flow)):
            place, exclusive = state.operand(use), target in body.exclusive
            assert isinstance(target.owner, Block)
            borrowed = (
                place.kind & (Kind.READ_ONLY | Kind.FOREIGN)
                or place.storage.born <= body.scope[target.owner]
                or (place.aliases.escape and (passes_buffers or not state.stays(use, target)))
            )
            rivals = (u for u, t in kept if exclusive or t in body.exclusive)
            rival = next((u for u in rivals if overlap(place, state.operand(u))), None)
            if ((exclusive and borrowed) or rival) and state.conflicts.applies(Rule.CARRIED):
                state.relocate(use, Conflict(Rule.CARRIED, rival and rival.value, rival))
            kept.append((use, target))
            if state.places[target].storage.loop:
                state.places[target].aliases.join(state.operand(use).aliases)

    def leave(self, loop: Operation) -> None:
        """Say where a loop's results are, in terms that hold outside any one trip."""
        state = self._state
        body, position = state.body, state.body.position[loop]
        carried = [a for r in loop.regions for a in r.entry.arguments if a in body.carried]
        stationary: dict[AnyValue, Use] = {}
        for argument in carried:
            init, *yields = body.incoming[argument]
            if all(state.stays(use, argument) for use in yields):
                stationary[argument] = init
            if escape := state.places[argument].aliases.escape:
                for use in init, *yields:
                    state.operand(use).aliases.escape = escape
        state.plan.stationary.update(stationary)
        results = [result for result in loop.values if result in body.incoming]
        # An operand that nothing reads may share a buffer with an exclusive one, and come out as
        # a result that is then written.
        entering = (use for use in loop.slots if use in body.targets and self.enters_exclusive(use))
        start_apart = not any(self._meets(use, loop.slots) for use in entering)
        for result in results:
            incoming = body.incoming[result]
            use = incoming[-1]  # From the last trip; any other is for a loop with no trips.
            init = next((u for a, u in stationary.items() if state.stays(use, a)), None)
            if init and all(each is init for each in incoming[:-1]):
                state.plan.stationary[result] = init
                state.define(result, state.operand(init))
                continue
            place = state.storages.new(position, Kind.OWNED, self._sources(incoming, carried))
            place.storage.loop = loop
            others = [body.incoming[other] for other in results if other is not result]
            place.storage.exclusive = (
                state.operand(use).storage.born > position
                and not self._meets(use, [uses[-1] for uses in others])
                and start_apart
                and all(map(self.enters_exclusive, incoming[:-1]))
            )
            state.define(result, place)

    def _meets(self, use: Use, others: Sequence[Use]) -> bool:
        rest = (other for other in others if other is not use and is_tensor(other.value))
        return any(overlap(self._state.operand(use), self._state.operand(other)) for other in rest)

    def _sources(self, uses: Sequence[Use], carried: Sequence[AnyValue]) -> list[Place]:
        """The places of these operands, and of whatever earlier trips may have passed to them."""
        state = self._state
        places, unreached = [state.operand(use) for use in uses], list(carried)
        for place in places:
            for argument in [a for a in unreached if overlap(place, state.places[a])]:
                unreached.remove(argument)
                places += map(state.operand, state.body.incoming[argument])
        return places
