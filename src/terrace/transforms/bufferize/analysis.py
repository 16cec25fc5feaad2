"""Decides where each tensor of one function lives, in one walk from the first op to the last.

The invariant: wherever the walk is, each tensor's needed elements are intact at its place. Views
keep it trivially. A write keeps it if it meets no needed element of a live tensor, and otherwise
goes to a new buffer. A loop is seen one trip at a time: a trip writes only what it allocates and
the carried tensors that the loop has to itself.
"""

from collections.abc import Container, Sequence
from itertools import islice

from terrace.dialects import func
from terrace.errors import Note
from terrace.ir import AnyValue, Block, Operation, Region, Use
from terrace.ir.attributes import FALSE
from terrace.ir.types import RankedTensorType
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.calls import OPAQUE
from terrace.transforms.bufferize.conflicts import Conflicts
from terrace.transforms.bufferize.model import READ, WRITE, Access, Kind, Scalar, is_tensor, tensors
from terrace.transforms.bufferize.needs import Needs
from terrace.transforms.bufferize.options import Options
from terrace.transforms.bufferize.pairs import slice_pairs
from terrace.transforms.bufferize.places import Place, Storages, overlap
from terrace.transforms.bufferize.plan import (
    Conflict,
    FunctionPlan,
    Relocation,
    Returned,
    Rule,
    Summary,
)

_NOT_OURS = Kind.READ_ONLY | Kind.PART | Kind.FOREIGN


class Analysis:
    """`misfits` are operands that a previous round found to need a copy for their layout."""

    def __init__(
        self, body: Body, options: Options, is_entry: bool, misfits: Container[Use]
    ) -> None:
        self.plan = FunctionPlan(body)
        self._body, self._options = body, options
        self._is_entry, self._misfits = is_entry, misfits
        name = body.owner.properties.get("sym_name")
        self._always_copies = options.copy_before_write or name in options.no_analysis_func_filter
        self._needs = Needs(body)
        self._conflicts = Conflicts(self.plan, self._needs)
        self._storages, self._places = Storages(), self.plan.places
        self._moved: dict[Use, Place] = {}
        self._undefined = self.plan.undefined
        self._filled: dict[AnyValue, Scalar] = {}
        self._pairs = slice_pairs(body)
        self._returns: list[Operation] = []
        for region in body.owner.regions:
            self._region(region)

    def _operand(self, use: Use) -> Place:
        return self._moved.get(use) or self._places[use.value]

    def _define(self, value: AnyValue, place: Place) -> None:
        self._places[value] = place
        place.aliases.values.append(value)
        if value in self._needs.readers and value not in self._undefined:
            place.aliases.live.append(value)

    def _relocate(self, use: Use, conflict: Conflict, writer: Use | None = None) -> None:
        needed = use in self._needs.of_use or writer in self._needs.of_use
        if not needed or use.value in self._undefined:
            relocation = Relocation("undefined", conflict)
        elif use.value in self._filled and not self._always_copies:
            relocation = Relocation("refill", conflict, self._filled[use.value])
        else:
            relocation = Relocation("copy", conflict, writer=writer)
        self.plan.relocations[use] = relocation
        self._moved[use] = self._storages.new(self._body.position[use.op])

    # The walk.

    def _region(self, region: Region) -> None:
        for block, *_ in self._body.blocks[region]:
            for argument in tensors(block.arguments):
                if argument not in self._places:
                    self._define(argument, self._argument(block, argument))
            for op in block:
                if op in self._body.models:
                    self._op(op)
                elif op in self._body.position:
                    for inner in op.regions:
                        self._region(inner)

    def _op(self, op: Operation) -> None:
        body, accesses = self._body, self._body.accesses[op]
        for use in op.slots:
            if use in self._misfits:
                self._relocate(use, Conflict(Rule.LAYOUT))
        flowing = [use for use in op.slots if use in body.targets]
        entering = [Access(use, READ | WRITE) for use in flowing if self._enters_exclusive(use)]
        written: list[Place] = []
        for access in *accesses, *entering:
            if access.shared:
                self._write_shared(access)
            elif WRITE in access.mode:
                self._write(access, written)
            elif access.use in self._pairs:
                self._copy_ahead(access.use, self._pairs[access.use])
        self._carry_on(op, flowing)
        if isinstance(op, func.Return):
            self._return(op)
        for access in accesses:
            if access.escapes:
                self._operand(access.use).aliases.escape = access.use.value
            if access.inside:
                if access.use.value in self._undefined:
                    self._undefined.add(access.inside)
                self._define(access.inside, self._storages.new(body.position[op] + 1))
        for region in op.regions:
            self._region(region)
        if op.regions and body.models[op].repeats and any(v in body.incoming for v in op.values):
            self._leave_loop(op)
        for result in tensors(op.values):
            if result not in self._places:
                self._define(result, self._result(op, result))

    def _result(self, op: Operation, result: AnyValue) -> Place:
        body, origin = self._body, self._body.origins[result]
        if result in body.incoming:
            return self._merge(result, body.position[op])
        if origin.undefined:
            self._undefined.add(result)
        if origin.filled is not None:
            self._filled[result] = origin.filled
        parents = [self._places[other] for other in origin.shares]
        for access in body.accesses[op]:
            if result is access.same_buffer or result is access.view:
                return self._derive(access, result)
            if result in access.may_share:
                parents.append(self._operand(access.use))
        return self._storages.new(body.position[op], origin.kind, parents)

    def _derive(self, access: Access, result: AnyValue) -> Place:
        source, place, extents = access.use.value, self._operand(access.use), self._body.extents
        if WRITE not in access.mode:
            if source in self._undefined:
                self._undefined.add(result)
            elif source in self._filled:
                self._filled[result] = self._filled[source]
        if result is access.same_buffer:
            return self._storages.reshape(place, result) if access.reshapes else place
        assert access.part
        box, shape = extents.box(access.part), result.typed(RankedTensorType).type.shape
        if box == extents.whole(source):
            return place if len(shape) == len(box) else self._storages.reshape(place, result)
        return place.slice(box, access.part.kept_dims(shape) or ())

    def _merge(self, target: AnyValue, position: int) -> Place:
        uses = self._body.incoming[target]
        if all(use.value in self._undefined for use in uses):
            self._undefined.add(target)
        return self._storages.either(position, map(self._operand, uses))

    # Writes.

    def _target(self, use: Use, access: Access) -> Place:
        place, extents = self._operand(use), self._body.extents
        if access.part is None or (box := extents.box(access.part)) == extents.whole(use.value):
            return place
        return place.slice(box)

    def _is_settled(self, access: Access) -> bool:
        """Whether the source is already at the place that the op would move it to."""
        if access.source is None or self._always_copies:
            return False
        if self._operand(access.source).elements != self._target(access.use, access).elements:
            return False
        self.plan.settled.add(access.use)
        return True

    def _write(self, access: Access, written: list[Place]) -> None:
        use = access.use
        if self._is_settled(access) or self._reuse(access, written):
            return
        if use not in self.plan.relocations:
            conflicts = self._against(access, written, most=2)
            if len(conflicts) == 1 and self._spares_destination(access, conflicts[0]):
                assert conflicts[0].read
                self._relocate(conflicts[0].read, conflicts[0])
            elif conflicts:
                self._check_pinned(access, conflicts[0])
                self._relocate(use, conflicts[0])
        written.append(self._target(use, access))
        written[-1].mark_written()

    def _against(self, access: Access, written: Sequence[Place], most: int) -> list[Conflict]:
        if self._always_copies and not access.pinned:
            return [Conflict(Rule.REQUESTED)]
        target = self._target(access.use, access)
        twice = any(overlap(target, other) for other in written)
        if twice and self._conflicts.applies(Rule.DOUBLE_WRITE):
            return [Conflict(Rule.DOUBLE_WRITE)]
        found = self._conflicts.of_write(access, self._operand(access.use), target)
        return list(islice(found, most))

    def _spares_destination(self, access: Access, conflict: Conflict) -> bool:
        """Whether to copy the moved operand aside, which is never larger than the destination."""
        kept = access.use in self._needs.of_use and access.use.value not in self._undefined
        return conflict.read is access.source is not None and (kept or access.pinned)

    def _check_pinned(self, access: Access, conflict: Conflict) -> None:
        """Another buffer will do for a pinned write unless somebody outside could tell."""
        kind = self._operand(access.use).kind
        seen = Kind.FOREIGN if self._options.whole_program else Kind.FOREIGN | Kind.ARGUMENT
        if access.pinned and kind & seen and Kind.READ_ONLY not in kind:
            read = conflict.read
            raise access.use.op.error(
                "is not bufferizable under the given constraints: cannot avoid RaW conflict "
                f"on {access.use.value}: {conflict.rule.value}",
                note=Note(read.op.location, f"{read.value} is read here") if read else None,
                fix="read a copy, made before this op with bufferization.alloc_tensor",
            )

    def _reuse(self, access: Access, written: list[Place]) -> bool:
        """Give a destination that is only an allocation the buffer of a dying input."""
        use = access.use
        if not (self._options.reuse_inputs and access.in_step) or use in self._moved:
            return False
        producer = use.value.producer
        if producer is None or producer.name != "tensor.empty":
            return False
        # Writing an argument would make its caller copy; the entry's are writable only if donated.
        refused = _NOT_OURS if self._is_entry else _NOT_OURS | Kind.ARGUMENT
        writes = {each.use for each in self._body.accesses[use.op] if WRITE in each.mode}
        for donor in access.in_step:
            place = self._operand(donor)
            if donor.value.type is not use.value.type or place.kind & refused or donor in writes:
                continue
            if not self._against(access._replace(use=donor), written, most=1):
                self.plan.donors[use], self._moved[use] = donor, place
                written.append(place)
                place.mark_written()
                return True
        return False

    def _copy_ahead(self, extract: Use, insert: Access) -> None:
        """If a slice is updated and put back into a tensor that must be copied, copy that first.

        Otherwise the slice would be copied out, and back in, as well.
        """
        if self._always_copies or insert.use not in self._needs.of_use:
            return
        if extract.value in self._undefined or extract in self._moved:
            return
        place, target = self._operand(extract), self._target(insert.use, insert)
        for conflict in self._conflicts.of_write(insert, place, target, now=extract.op):
            if conflict.rule is not Rule.SAME_OP_READ:
                self._relocate(extract, conflict, insert.use)
                self.plan.donors[insert.use] = extract
                self._moved[insert.use] = self._moved[extract]
                return

    def _write_shared(self, access: Access) -> None:
        assert access.source
        if self._is_settled(access) or not self._conflicts.applies(Rule.SAME_OP_READ):
            return
        source, producer = self._operand(access.source), access.source.value.producer
        if producer and self._body.models[producer] is OPAQUE:
            return  # If an unknown op hands back the shared output, it has raced on it already.
        for use, part in access.shared:
            if overlap(self._target(use, access._replace(part=part)), source):
                conflict = Conflict(Rule.SAME_OP_READ, access.source.value, access.source)
                self._relocate(access.source, conflict)
                break

    # Loops.

    def _enters_exclusive(self, use: Use) -> bool:
        body = self._body
        return any(t in body.exclusive and not body.goes_back(use, t) for t in body.targets[use])

    def _argument(self, block: Block, argument: AnyValue) -> Place:
        body, position = self._body, self._body.position[block]
        owner = block.parent
        if argument not in body.incoming:
            if isinstance(owner, func.Func) and self._options.bufferize_function_boundaries:
                fixed = owner.argument_attribute(argument.index, "bufferization.writable") == FALSE
                return self._storages.new(
                    position, Kind.ARGUMENT | (Kind.READ_ONLY if fixed else Kind.OWNED)
                )
            return self._storages.new(0, Kind.READ_ONLY | Kind.FOREIGN, self._around(owner))
        if argument not in body.carried:
            return self._merge(argument, position)
        exclusive = argument in body.exclusive
        born = position if exclusive else body.scope[block]
        assert block.region
        if block is block.region.entry:
            return self._storages.new(born)
        # A loop of branches has no results, so its arguments must also serve after it.
        place = self._storages.new(born, Kind.PART if exclusive else Kind.PART | Kind.READ_ONLY)
        place.storage.loop, place.storage.exclusive = block, exclusive
        for use in body.incoming[argument]:
            if not body.goes_back(use, argument):
                place.aliases.join(self._operand(use).aliases)
        return place

    def _around(self, op: Operation | None) -> list[Place]:
        """What an argument of an unknown op's region may be: any operand of that op."""
        return [self._operand(use) for use in op.slots if is_tensor(use.value)] if op else []

    def _stays(self, use: Use, argument: AnyValue) -> bool:
        """Whether an operand is just the buffer that a carried tensor had at the trip's start."""
        place, start, shaped = self._operand(use), self._places[argument], use.value.type
        if shaped is argument.type and isinstance(shaped, RankedTensorType) and shaped.is_static:
            return place.elements == start.elements
        return place == start

    def _carry_on(self, op: Operation, flowing: Sequence[Use]) -> None:
        """See to it that what the next trip may write is writable, and nobody else's."""
        body = self._body
        back = [(u, t) for u in flowing for t in body.targets[u] if body.goes_back(u, t)]
        kept: list[tuple[Use, AnyValue]] = []
        for use, target in sorted(back, key=lambda flow: not self._stays(*flow)):
            place, exclusive = self._operand(use), target in body.exclusive
            assert isinstance(target.owner, Block)
            borrowed = (
                place.kind & (Kind.READ_ONLY | Kind.FOREIGN)
                or place.storage.born <= body.scope[target.owner]
                or (place.aliases.escape and not self._stays(use, target))
            )
            rivals = (u for u, t in kept if exclusive or t in body.exclusive)
            rival = next((u for u in rivals if overlap(place, self._operand(u))), None)
            if ((exclusive and borrowed) or rival) and self._conflicts.applies(Rule.CARRIED):
                self._relocate(use, Conflict(Rule.CARRIED, rival and rival.value, rival))
            kept.append((use, target))
            if self._places[target].storage.loop:
                self._places[target].aliases.join(self._operand(use).aliases)

    def _leave_loop(self, loop: Operation) -> None:
        """Say where a loop's results are, in terms that hold outside any one trip."""
        body, position = self._body, self._body.position[loop]
        carried = [a for r in loop.regions for a in r.entry.arguments if a in body.carried]
        stationary: dict[AnyValue, Use] = {}
        for argument in carried:
            init, *yields = body.incoming[argument]
            if all(self._stays(use, argument) for use in yields):
                stationary[argument] = init
            if escape := self._places[argument].aliases.escape:
                self._operand(init).aliases.escape = escape
        self.plan.stationary.update(stationary)
        results = [result for result in loop.values if result in body.incoming]
        for result in results:
            incoming = body.incoming[result]
            use = incoming[-1]  # From the last trip; any other is for a loop with no trips.
            init = next((u for a, u in stationary.items() if self._stays(use, a)), None)
            if init and all(each is init for each in incoming[:-1]):
                self.plan.stationary[result] = init
                self._define(result, self._operand(init))
                continue
            place = self._storages.new(position, Kind.OWNED, self._sources(incoming, carried))
            place.storage.loop = loop
            others = [body.incoming[other] for other in results if other is not result]
            place.storage.exclusive = (
                self._operand(use).storage.born > position
                and not self._meets(use, [uses[-1] for uses in others])
                and not any(self._meets(u, loop.slots) for u in incoming[:-1])
                and all(map(self._enters_exclusive, incoming[:-1]))
            )
            self._define(result, place)

    def _meets(self, use: Use, others: Sequence[Use]) -> bool:
        rest = (other for other in others if other is not use and is_tensor(other.value))
        return any(overlap(self._operand(use), self._operand(other)) for other in rest)

    def _sources(self, uses: Sequence[Use], carried: Sequence[AnyValue]) -> list[Place]:
        """The places of these operands, and of whatever earlier trips may have passed to them."""
        places, unreached = [self._operand(use) for use in uses], list(carried)
        for place in places:
            for argument in [a for a in unreached if overlap(place, self._places[a])]:
                unreached.remove(argument)
                places += map(self._operand, self._body.incoming[argument])
        return places

    # Returns.

    def _return(self, op: Operation) -> None:
        self._returns.append(op)
        if not (self._is_entry and self._conflicts.applies(Rule.OWNERSHIP)):
            return
        given: list[Use] = []
        for use in (use for use in op.slots if is_tensor(use.value)):
            place = self._operand(use)
            twin = next((u for u in given if overlap(place, self._operand(u))), None)
            if twin or place.kind & _NOT_OURS or place.aliases.escape:
                self._relocate(use, Conflict(Rule.OWNERSHIP, twin and twin.value, twin))
            given.append(use)

    def summary(self) -> Summary:
        function = self._body.owner
        assert isinstance(function, func.Func)
        arguments = {a.index: a for a in tensors(function.body.entry.arguments)}
        places = {index: self._places[argument] for index, argument in arguments.items()}
        results: list[Returned] = []
        earlier: dict[int, Place] = {}
        for index in range(len(function.function_type.results)):
            uses = [op.slots[index] for op in self._returns]
            if not uses or not is_tensor(uses[0].value):
                results.append(Returned())
                continue
            place = self._storages.either(0, map(self._operand, uses))
            same = next((i for i, p in places.items() if p.elements == place.elements), None)
            reshapes = same is not None and not all(self._stays(u, arguments[same]) for u in uses)
            within = frozenset(i for i, other in places.items() if overlap(place, other))
            shares = frozenset(i for i, other in earlier.items() if overlap(place, other))
            kind = place.kind & ~Kind.ARGUMENT
            if place.aliases.escape:
                kind |= Kind.READ_ONLY
            results.append(Returned(same, reshapes, within, shares, kind))
            earlier[index] = place
        return Summary(
            frozenset(i for i, argument in arguments.items() if argument in self._needs.readers),
            frozenset(i for i, place in places.items() if place.storage.written),
            frozenset(i for i, place in places.items() if place.aliases.escape),
            tuple(results),
        )
