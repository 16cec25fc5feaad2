"""Letting a group's elementwise ops write over the tiles that they are the last to read."""

from terrace.analysis import nests
from terrace.dialects import linalg, tensor
from terrace.ir import AnyValue
from terrace.transforms.schedule.groups import Group
from terrace.transforms.schedule.tasks import STREAM
from terrace.transforms.structured import operands


def overwrite_dying_inputs(group: Group) -> None:
    """Make such an input the op's output, which its body then reads.

    A task then needs less scratch. And where the op's result leaves the group, the earlier ops
    write straight to its memory, so that the cache misses overlap with their arithmetic.
    """
    escaping = group.escaping()
    # A contraction's tile is many short rows, which are quicker to reach in compact scratch.
    compact = any(map(nests.is_contraction, group.members))
    for op in group.members:
        if (compact and op.results[0] in escaping) or STREAM in op.attributes:
            continue
        if len(op.outputs) != 1 or not isinstance(op.outputs[0].owner, tensor.Empty):
            continue
        for position, (value, read) in enumerate(nests.inputs(op)):
            alike = value.type is op.results[0].type and read is op.maps[-1]
            if alike and _dies_at(value, op, group) and nests.is_elementwise(op):
                elements = op.body.entry.arguments
                elements[position].replace_uses(elements[-1])
                op.slots[-1].set(value)
                operands.remove_input(op, position)
                break


def _dies_at(value: AnyValue, op: linalg.Generic, group: Group) -> bool:
    """Whether `value` is the group's own, from its first write on, and `op` reads it last."""
    readers = [use.op for use in value.uses]
    if value.owner not in group.members or readers.count(op) > 1:
        return False
    first, index = group.first_destination(value)
    return isinstance(first.outputs[index].owner, tensor.Empty) and all(
        reader in group.members and not op.is_before(reader) for reader in readers
    )
