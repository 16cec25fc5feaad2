"""Decides where each tensor of one function lives, in one walk from the first op to the last.

The invariant: wherever the walk is, each tensor's needed elements are intact at its place. Views
keep it trivially. A write keeps it if it meets no needed element of a live tensor, and otherwise
goes to a new buffer. A loop is seen one trip at a time: a trip writes only what it allocates and
the carried tensors that the loop has to itself.
"""

from collections.abc import Container

from terrace.dialects import func
from terrace.ir import AnyValue, Block, Operation, Region, Use
from terrace.ir.attributes import FALSE
from terrace.ir.types import RankedTensorType
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.loops import Loops
from terrace.transforms.bufferize.model import (
    READ,
    WRITE,
    Access,
    Kind,
    is_tensor,
    tensor_uses,
    tensors,
)
from terrace.transforms.bufferize.options import Options
from terrace.transforms.bufferize.pairs import slice_pairs
from terrace.transforms.bufferize.placement import NOT_OURS, Placement
from terrace.transforms.bufferize.places import Place, overlap
from terrace.transforms.bufferize.plan import Conflict, Returned, Rule, Summary
from terrace.transforms.bufferize.writes import Writes


class Analysis:
    """`misfits` are operands that a previous round found to need a copy for their layout."""

    def __init__(
        self, body: Body, options: Options, is_entry: bool, misfits: Container[Use]
    ) -> None:
        self._state = Placement(body, options, is_entry)
        self._writes, self._loops = Writes(self._state), Loops(self._state)
        self._misfits, self._pairs = misfits, slice_pairs(body)
        self._returns: list[Operation] = []
        self.plan = self._state.plan
        for region in body.owner.regions:
            self._region(region)

    def _region(self, region: Region) -> None:
        state = self._state
        for block, *_ in state.body.blocks[region]:
            for argument in tensors(block.arguments):
                if argument not in state.places:
                    state.define(argument, self._argument(block, argument))
            for op in block:
                if op in state.body.models:
                    self._op(op)
                elif op in state.body.position:
                    for inner in op.regions:
                        self._region(inner)

    def _op(self, op: Operation) -> None:
        """Decide on its operands, then on all inside it, and last say where its results are."""
        state = self._state
        body, accesses = state.body, state.body.accesses[op]
        for use in op.slots:
            if use in self._misfits:
                state.relocate(use, Conflict(Rule.LAYOUT))
        flowing = [use for use in op.slots if use in body.targets]
        entering = [
            Access(use, READ | WRITE) for use in flowing if self._loops.enters_exclusive(use)
        ]
        written: list[Place] = []
        for access in *accesses, *entering:
            if access.shared:
                self._writes.write_shared(access)
            elif WRITE in access.mode:
                self._writes.write(access, written)
            elif access.use in self._pairs:
                self._writes.copy_ahead(access.use, self._pairs[access.use])
        self._loops.carry_on(op, flowing)
        if isinstance(op, func.Return):
            self._return(op)
        for access in accesses:
            if access.escapes:
                state.operand(access.use).aliases.escape = access.use.value
            if access.inside:
                if access.use.value in state.undefined:
                    state.undefined.add(access.inside)
                state.define(access.inside, state.storages.new(body.position[op] + 1))
        for region in op.regions:
            self._region(region)
        if op.regions and body.models[op].repeats and any(v in body.incoming for v in op.values):
            self._loops.leave(op)
        for result in tensors(op.values):
            if result not in state.places:
                state.define(result, self._result(op, result))

    def _result(self, op: Operation, result: AnyValue) -> Place:
        state = self._state
        body, origin = state.body, state.body.origins[result]
        if result in body.incoming:
            return self._merge(result, body.position[op])
        if origin.undefined:
            state.undefined.add(result)
        if origin.filled is not None:
            state.filled[result] = origin.filled
        parents = [state.places[other] for other in origin.shares]
        for access in body.accesses[op]:
            if result is access.same_buffer or result is access.view:
                return self._derive(access, result)
            if result in access.may_share:
                parents.append(state.operand(access.use))
        return state.storages.new(body.position[op], origin.kind, parents)

    def _derive(self, access: Access, result: AnyValue) -> Place:
        """The place of a result that lives in its operand's buffer."""
        state = self._state
        source, place, extents = access.use.value, state.operand(access.use), state.body.extents
        if WRITE not in access.mode:
            if source in state.undefined:
                state.undefined.add(result)
            elif source in state.filled:
                state.filled[result] = state.filled[source]
        if result is access.same_buffer:
            return state.storages.reshape(place, result) if access.reshapes else place
        assert access.part
        box, shape = extents.box(access.part), result.typed(RankedTensorType).type.shape
        if box == extents.whole(source):
            if len(shape) != len(box):
                return state.storages.reshape(place, result)
            self.plan.settled.add(access.use)
            return place
        part = place.slice(box, access.part.kept_dims(shape) or ())
        if any(each.may_repeat for each in box):  # To write one element would change others.
            return state.storages.new(place.storage.born, Kind.READ_ONLY, [part])
        return part

    def _merge(self, target: AnyValue, position: int) -> Place:
        state = self._state
        uses = state.body.incoming[target]
        if all(use.value in state.undefined for use in uses):
            state.undefined.add(target)
        return state.storages.either(position, map(state.operand, uses))

    def _argument(self, block: Block, argument: AnyValue) -> Place:
        state = self._state
        body, position = state.body, state.body.position[block]
        owner = block.parent
        if argument not in body.incoming:
            if isinstance(owner, func.Func) and state.options.bufferize_function_boundaries:
                fixed = owner.argument_attribute(argument.index, "bufferization.writable") == FALSE
                return state.storages.new(
                    position, Kind.ARGUMENT | (Kind.READ_ONLY if fixed else Kind.OWNED)
                )
            return state.storages.new(0, Kind.READ_ONLY | Kind.FOREIGN, self._around(owner))
        if argument not in body.carried:
            return self._merge(argument, position)
        exclusive = argument in body.exclusive
        born = position if exclusive else body.scope[block]
        assert block.region
        if block is block.region.entry:
            return state.storages.new(born)
        # A loop of branches has no results, so its arguments must also serve after it.
        place = state.storages.new(born, Kind.PART if exclusive else Kind.PART | Kind.READ_ONLY)
        place.storage.loop, place.storage.exclusive = block, exclusive
        for use in body.incoming[argument]:
            if not body.goes_back(use, argument):
                place.aliases.join(state.operand(use).aliases)
        return place

    def _around(self, op: Operation | None) -> list[Place]:
        """What an argument of an unknown op's region may be: any operand of that op."""
        return [self._state.operand(use) for use in tensor_uses(op)] if op else []

    def _return(self, op: Operation) -> None:
        """The entry must give its caller whole buffers, none of them twice."""
        state = self._state
        self._returns.append(op)
        if not (state.is_entry and state.conflicts.applies(Rule.OWNERSHIP)):
            return
        given: list[Use] = []
        for use in tensor_uses(op):
            place = state.operand(use)
            twin = next((u for u in given if overlap(place, state.operand(u))), None)
            if twin or place.kind & NOT_OURS or place.aliases.escape:
                state.relocate(use, Conflict(Rule.OWNERSHIP, twin and twin.value, twin))
            given.append(use)

    def summary(self) -> Summary:
        """All that the function's callers need to know."""
        state = self._state
        function = state.body.owner
        assert isinstance(function, func.Func)
        arguments = {a.index: a for a in tensors(function.body.entry.arguments)}
        places = {index: state.places[argument] for index, argument in arguments.items()}
        results: list[Returned] = []
        earlier: dict[int, Place] = {}
        for index in range(len(function.function_type.results)):
            uses = [op.slots[index] for op in self._returns]
            if not uses or not is_tensor(uses[0].value):
                results.append(Returned())
                continue
            place = state.storages.either(0, map(state.operand, uses))
            same = next((i for i, p in places.items() if p.elements == place.elements), None)
            reshapes = same is not None and not all(state.stays(u, arguments[same]) for u in uses)
            within = frozenset(i for i, other in places.items() if overlap(place, other))
            shares = frozenset(i for i, other in earlier.items() if overlap(place, other))
            kind = place.kind & ~Kind.ARGUMENT
            if place.aliases.escape:
                kind |= Kind.READ_ONLY
            results.append(Returned(same, reshapes, within, shares, kind))
            earlier[index] = place
        return Summary(
            frozenset(i for i, argument in arguments.items() if argument in state.needs.readers),
            frozenset(i for i, place in places.items() if place.storage.written),
            frozenset(i for i, place in places.items() if place.aliases.escape),
            tuple(results),
        )
