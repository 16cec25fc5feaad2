"""Which elements of each tensor operand the program goes on to read.

This follows from tensor semantics alone, in one walk from the last op to the first. An operand
that is only measured, or wholly overwritten, or viewed by a dead value, has no need.

    %s = tensor.extract_slice %t[0] [8] [1]         // Needs elements 0 to 7 of %t, if %s is read.
    %r = tensor.insert_slice %u into %t[0] [8] [1]  // Needs what %r needs, less elements 0 to 7.
"""

from typing import NamedTuple

from terrace.ir import AnyValue, Use
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.extents import Box, contains, hull, joined
from terrace.transforms.bufferize.model import READ, WRITE, Access

_MOST_HOLES = 8
"""Further ones are forgotten, which only makes a need larger."""


class Need(NamedTuple):
    """The elements in `part` (None is all) that are in none of `holes`."""

    part: Box | None = None
    holes: tuple[Box, ...] = ()


WHOLE = Need()


class Needs:
    def __init__(self, body: Body) -> None:
        self._body, self._extents = body, body.extents
        self.of_use: dict[Use, Need] = {}
        self.readers: dict[AnyValue, list[Use]] = {}
        """The uses of each value that have a need, last first."""
        self.hulls: dict[Use, Box] = {}
        """Where it is known, a box round what this use and all later ones of its value need."""
        for op in reversed(body.ops):
            found = [(access.use, self._access(access)) for access in body.accesses[op]]
            found += [(use, self._flow(use)) for use in op.slots if use in body.targets]
            for use, need in found:
                if need is not None:
                    self._add(use, need)

    def _add(self, use: Use, need: Need) -> None:
        later, box = self.readers.setdefault(use.value, []), need.part
        if later and box is not None:
            box = hull(box, self.hulls[later[-1]]) if later[-1] in self.hulls else None
        if box is not None:
            self.hulls[use] = box
        self.of_use[use] = need
        later.append(use)

    def _value(self, value: AnyValue) -> Need | None:
        uses = self.readers.get(value)
        return None if not uses else self.of_use[uses[0]] if len(uses) == 1 else WHOLE

    def _flow(self, use: Use) -> Need | None:
        body = self._body
        for target in body.targets[use]:
            unseen = target in body.carried and body.goes_back(use, target)
            if unseen or target in self.readers:
                return WHOLE
        return None

    def _access(self, access: Access) -> Need | None:
        others = *access.may_share, access.inside
        if access.escapes or any(value in self.readers for value in others):
            return WHOLE
        part = self._extents.box(access.part) if access.part else None
        result = access.same_buffer
        if READ in access.mode:
            return WHOLE if WRITE in access.mode or result or access.view else Need(part)
        if access.view:
            matters = access.view in self.readers and not self._body.origins[access.view].undefined
            return Need(part) if matters else None
        if access.shared:
            need: Need | None = WHOLE
            for use, written in access.shared:
                if need and use.value is access.use.value:
                    need = self._without(need, self._extents.box(written), use.value)
            return need
        need = self._value(result) if result else None
        if WRITE not in access.mode:
            return need if need is None or _alike(access) else WHOLE
        return None if need is None or part is None else self._without(need, part, access.use.value)

    def _without(self, need: Need, hole: Box, value: AnyValue) -> Need | None:
        holes = list(need.holes)
        if holes and (both := joined(hole, holes[0])) is not None:
            hole, holes = both, holes[1:]
        if contains(hole, self._extents.whole(value) if need.part is None else need.part):
            return None
        return Need(need.part, (hole, *holes[: _MOST_HOLES - 1]))


def _alike(access: Access) -> bool:
    """Whether boxes of the result are boxes of the operand."""
    result = access.same_buffer
    if result is None or access.reshapes:
        return False
    return type(result.type) is type(access.use.value.type)
