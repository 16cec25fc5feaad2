"""Choosing the results that are written past the caches.

An ordinary store first reads its cache line from memory. Where a group moves more data than the
last cache holds, that read is wasted, and the result would be gone before anybody used it.
"""

import math

from terrace.analysis import nests
from terrace.dialects import linalg, tensor
from terrace.errors import Remark
from terrace.ir.attributes import UNIT
from terrace.ir.pipeline import Context
from terrace.ir.types import DYNAMIC
from terrace.transforms.schedule.groups import Group
from terrace.transforms.schedule.registers import bytes_of, register_tile, stride_along
from terrace.transforms.schedule.tasks import STREAM

_CACHED_BYTES = 20 << 20
"""About what stays in a last cache that other work uses too."""
_LINE = 64


def stream_large_results(group: Group, context: Context) -> None:
    if any(map(nests.is_contraction, group.members)):
        return
    escaping = group.escaping()
    read = [
        a for op in group.members for a in nests.inputs(op) if a.value.owner not in group.members
    ]
    written = [
        a
        for op in group.members
        for a, r in zip(nests.outputs(op), op.results, strict=True)
        if r in escaping
    ]
    sizes = {
        a.value: math.prod(a.shape) * bytes_of(a.value.type)
        for a in (*read, *written)
        if DYNAMIC not in a.shape
    }
    if sum(sizes.values()) <= _CACHED_BYTES:
        return
    for op in group.members:
        result, dest = op.results[0], nests.outputs(op)[0]
        if (
            len(op.results) > 1
            or not nests.is_elementwise(op)
            or any(user in group.members for user in result.users)
        ):
            continue
        tile = register_tile(op, context.target, context.strict)
        whole_lines = (
            stride_along(dest, tile.lanes) == 1 and tile.width * bytes_of(result.type) % _LINE == 0
        )
        large = sizes.get(dest.value, 0) >= _CACHED_BYTES // 4
        if (
            whole_lines
            and large
            and isinstance(dest.value.owner, tensor.Empty)
            and not _may_overwrite(op, group)
        ):
            op.attributes[STREAM] = UNIT
            message = "the result is too large to stay in the caches, so it is written past them"
            context.remarks.append(Remark("layout", op.location, message))


def _may_overwrite(op: linalg.Generic, group: Group) -> bool:
    """Whether the result could take the buffer of a temporary, whose lines are read anyway."""
    return any(
        value.type is op.results[0].type
        and isinstance(value.owner, linalg.Generic)
        and value.owner not in group.members
        and len(value.uses) == 1
        for value in op.inputs
    )
