"""Finds the slices that are taken out of a tensor, written, and put back where they were."""

from terrace.ir import AnyValue, Use
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.model import WRITE, Access

_LONGEST_UPDATE = 64


def slice_pairs(body: Body) -> dict[Use, Access]:
    """For the operand of each such view, the write that puts the slice back."""
    accesses = [access for each in body.accesses.values() for access in each]
    views = {access.view: access for access in accesses if access.view}
    earlier: dict[AnyValue, tuple[AnyValue, bool]] = {
        access.same_buffer: (access.use.value, WRITE in access.mode)
        for access in accesses
        if access.same_buffer
    }
    for argument in body.exclusive:  # A loop writes its initial operand.
        init, last = body.incoming[argument][0], body.incoming[argument][-1]
        earlier.update((v, (init.value, True)) for v in body.targets[last] if v.owner is init.op)
    pairs: dict[Use, Access] = {}
    for insert in accesses:
        if not (insert.source and insert.part and insert.same_buffer):
            continue
        value, is_written = insert.source.value, False
        for _ in range(_LONGEST_UPDATE):
            if value not in earlier:
                break
            value, writes = earlier[value]
            is_written |= writes
        extract = views.get(value) if is_written else None
        if (
            extract
            and extract.part
            and extract.use.value is insert.use.value
            and extract.use.op.block is insert.use.op.block
            and body.extents.box(extract.part) == body.extents.box(insert.part)
        ):
            pairs.setdefault(extract.use, insert)
    return pairs
