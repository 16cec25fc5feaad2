"""Whether writing a place now would destroy elements that the program still needs."""

from collections.abc import Iterator
from itertools import islice

from terrace.ir import Operation, Use
from terrace.transforms.bufferize.model import Access, Kind
from terrace.transforms.bufferize.needs import Needs
from terrace.transforms.bufferize.places import Place, overlap
from terrace.transforms.bufferize.plan import DISABLED, Conflict, FunctionPlan, Rule

_MOST_READS = 512
"""A write is compared with at most this many reads, which keeps the analysis linear."""
_FEW_READS = 4
"""When there are more, only these are compared, in the hope of a better explanation."""


class Conflicts:
    """Must be asked about ops in the order of their positions."""

    def __init__(self, plan: FunctionPlan, needs: Needs) -> None:
        self._plan, self._body, self._needs = plan, plan.body, needs
        self._ahead = {value: list(uses) for value, uses in needs.readers.items()}
        self._disabled = DISABLED.get()

    def applies(self, rule: Rule) -> bool:
        return rule not in self._disabled

    def is_local(self, op: Operation, place: Place) -> bool:
        """Whether each trip of the innermost loop round `op` has this memory to itself."""
        assert op.block
        return place.storage.born > self._body.scope[op.block]

    def of_write(
        self, access: Access, place: Place, written: Place, now: Operation | None = None
    ) -> Iterator[Conflict]:
        """All that stands against writing `written`, which is part of an operand's `place`.

        With `now`, the write is still ahead, and only the tensors that exist so far are seen.
        """
        op = access.use.op
        if Kind.READ_ONLY in place.kind and self.applies(Rule.READ_ONLY):
            yield Conflict(Rule.READ_ONLY)
        if place.aliases.escape and self.applies(Rule.ESCAPED):
            yield Conflict(Rule.ESCAPED, place.aliases.escape)
        # Another trip may read it, even through a use that comes earlier in the text.
        captured = not self.is_local(op, place) and self.applies(Rule.CAPTURED)
        if captured and (not access.pinned or self._is_ever_read(op, place)):
            yield Conflict(Rule.CAPTURED)
        position = self._body.position
        reads = list(islice(self._reads_ahead(now or op, written), _MOST_READS + 1))
        crowded = len(reads) > _MOST_READS
        for read in reads[:_FEW_READS] if crowded else reads:
            if position[read.op] < position[op]:
                continue
            rule = Rule.SAME_OP_READ if read.op is op else Rule.LATER_READ
            if self.applies(rule) and self._destroys(access, written, read):
                yield Conflict(rule, read.value, read)
        if crowded:
            yield Conflict(Rule.CROWDED)

    def _reads_ahead(self, op: Operation, written: Place) -> Iterator[Use]:
        """The reads from `op` on that may meet `written`. It forgets those that are past."""
        position, live = self._body.position, written.aliases.live
        for index in reversed(range(len(live))):
            uses = self._ahead[live[index]]
            while uses and position[uses[-1].op] < position[op]:
                uses.pop()
            if not uses:
                live[index] = live[-1]
                live.pop()
            for seen, use in enumerate(reversed(uses)):
                if seen < _FEW_READS < len(uses) and self._all_miss(use, written):
                    break
                yield use

    def _all_miss(self, read: Use, written: Place) -> bool:
        """Whether this read and all later ones of its value stay clear of a place."""
        box = self._needs.hulls.get(read)
        return box is not None and not overlap(written, self._plan.places[read.value].slice(box))

    def _destroys(self, access: Access, written: Place, read: Use) -> bool:
        """Whether the write may change an element before `read` has had it."""
        plan, op = self._plan, access.use.op
        place = plan.places[read.value]
        if read.op is op:
            if read is access.use or read in plan.relocations:  # A copy is made before the op.
                return False
            if read in access.in_step and place.elements == written.elements:
                return False
        part, holes = self._needs.of_use[read]
        needed = place if part is None else place.slice(part)
        if not overlap(written, needed, [place.locate(hole) for hole in holes]):
            return False
        return self._body.may_follow(op, read.op)

    def _is_ever_read(self, op: Operation, place: Place) -> bool:
        """Whether a tensor from before the loops round `op` is used in them, or after them."""
        body, start = self._body, self._body.position[op]
        for inner in op, *op.ancestors():
            scope = body.scope.get(inner.block, 0) if inner.block else 0
            start = scope if place.storage.born <= scope else start
        return any(
            body.position[value.owner] < start <= body.position.get(use.op, 0)
            and (use in self._needs.of_use or use in body.targets)
            for value in place.aliases.values
            for use in value.uses
        )
