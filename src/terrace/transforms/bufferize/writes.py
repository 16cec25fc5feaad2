"""Decides which buffer each write goes to."""

from collections.abc import Sequence
from itertools import islice

from terrace.dialects import tensor
from terrace.errors import Note
from terrace.ir import Use
from terrace.transforms.bufferize.calls import OPAQUE
from terrace.transforms.bufferize.model import WRITE, Access, Kind
from terrace.transforms.bufferize.placement import NOT_OURS, Placement
from terrace.transforms.bufferize.places import Place, overlap
from terrace.transforms.bufferize.plan import Conflict, Rule


class Writes:
    def __init__(self, state: Placement) -> None:
        self._state = state

    def _is_settled(self, access: Access) -> bool:
        """Whether the source is already at the place that the op would move it to."""
        state = self._state
        if access.source is None or state.always_copies:
            return False
        if state.operand(access.source).elements != state.target(access.use, access).elements:
            return False
        state.plan.settled.add(access.use)
        return True

    def write(self, access: Access, written: list[Place]) -> None:
        """`written` holds what the op writes through earlier operands, and gains this write."""
        state = self._state
        use = access.use
        if self._is_settled(access) or self._reuse(access, written):
            return
        if use not in state.plan.relocations:
            conflicts = self._against(access, written, most=2)
            if len(conflicts) == 1 and self._spares_destination(access, conflicts[0]):
                assert conflicts[0].read
                state.relocate(conflicts[0].read, conflicts[0])
            elif conflicts:
                self._check_pinned(access, conflicts[0])
                state.relocate(use, conflicts[0])
        written.append(state.target(use, access))
        written[-1].mark_written()

    def _against(self, access: Access, written: Sequence[Place], most: int) -> list[Conflict]:
        state = self._state
        if state.always_copies and not access.pinned:
            return [Conflict(Rule.REQUESTED)]
        target = state.target(access.use, access)
        twice = any(overlap(target, other) for other in written)
        if twice and state.conflicts.applies(Rule.DOUBLE_WRITE):
            return [Conflict(Rule.DOUBLE_WRITE)]
        found = state.conflicts.of_write(access, state.operand(access.use), target)
        return list(islice(found, most))

    def _spares_destination(self, access: Access, conflict: Conflict) -> bool:
        """Whether to copy the moved operand aside, which is never larger than the destination."""
        kept = (
            access.use in self._state.needs.of_use and access.use.value not in self._state.undefined
        )
        return conflict.read is access.source is not None and (kept or access.pinned)

    def _check_pinned(self, access: Access, conflict: Conflict) -> None:
        """Another buffer will do for a pinned write unless somebody outside could tell."""
        kind = self._state.operand(access.use).kind
        seen = Kind.FOREIGN if self._state.options.whole_program else Kind.FOREIGN | Kind.ARGUMENT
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
        state = self._state
        use = access.use
        if not (state.options.reuse_inputs and access.in_step) or use in state.moved:
            return False
        if not isinstance(use.value.producer, tensor.Empty):
            return False
        # Writing an argument would make its caller copy; the entry's are writable only if donated.
        refused = NOT_OURS if state.is_entry else NOT_OURS | Kind.ARGUMENT
        writes = {each.use for each in state.body.accesses[use.op] if WRITE in each.mode}
        for donor in access.in_step:
            place = state.operand(donor)
            if donor.value.type is not use.value.type or place.kind & refused or donor in writes:
                continue
            if not self._against(access._replace(use=donor), written, most=1):
                state.plan.donors[use], state.moved[use] = donor, place
                written.append(place)
                place.mark_written()
                return True
        return False

    def copy_ahead(self, extract: Use, insert: Access) -> None:
        """If a slice is updated and put back into a tensor that must be copied, copy that first.

        Otherwise the slice would be copied out, and back in, as well.
        """
        state = self._state
        if state.always_copies or insert.use not in state.needs.of_use:
            return
        if extract in state.moved:
            return
        place = state.operand(extract)
        # A new buffer for an undefined tensor costs no copy, so any live element of it is enough.
        target = place if extract.value in state.undefined else state.target(insert.use, insert)
        for conflict in state.conflicts.of_write(insert, place, target, now=extract.op):
            if conflict.rule is not Rule.SAME_OP_READ:
                state.relocate(extract, conflict, insert.use)
                state.plan.donors[insert.use] = extract
                state.moved[insert.use] = state.moved[extract]
                return

    def write_shared(self, access: Access) -> None:
        """A shared output is written in place, so a source that is in the way is copied aside."""
        state = self._state
        assert access.source
        if self._is_settled(access) or not state.conflicts.applies(Rule.SAME_OP_READ):
            return
        source, producer = state.operand(access.source), access.source.value.producer
        if producer and state.body.models[producer] is OPAQUE:
            return  # If an unknown op hands back the shared output, it has raced on it already.
        for use, part in access.shared:
            if overlap(state.target(use, access._replace(part=part)), source):
                conflict = Conflict(Rule.SAME_OP_READ, access.source.value, access.source)
                state.relocate(access.source, conflict)
                break
