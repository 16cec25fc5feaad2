"""Choosing the results that are written past the caches.

An ordinary store first reads its cache line from memory. Where a group moves more data than the
last cache holds, that read is wasted, and the result would be gone before anybody used it.
"""

from terrace.analysis import nests
from terrace.dialects import linalg, tensor
from terrace.errors import Remark
from terrace.ir import AnyValue
from terrace.ir.attributes import UNIT
from terrace.ir.pipeline import Context
from terrace.ir.types import RankedTensorType
from terrace.transforms.schedule.groups import Group
from terrace.transforms.schedule.lanes import register_tile
from terrace.transforms.schedule.registers import NO_LOOP, RegisterTile, bytes_of, stride_along
from terrace.transforms.schedule.tasks import CACHE_LINE, STREAM

_CACHED_BYTES = 20 << 20
"""About what stays in a last cache that other work uses too."""


def stream_large_results(group: Group, context: Context) -> None:
    if any(map(nests.is_contraction, group.members)):
        return
    inputs = {v for op in group.members for v in op.inputs if v.owner not in group.members}
    if sum(map(_bytes, (*inputs, *group.escaping()))) <= _CACHED_BYTES:
        return
    for op in group.members:
        if _is_final(op, group) and (tile := _whole_lines(op, context)):
            tile.record(op)
            op.attributes[STREAM] = UNIT
            message = "the result is too large to stay in the caches, so it is written past them"
            context.remarks.append(Remark("layout", op.location, message))


def _bytes(value: AnyValue) -> int:
    type = value.type
    return (
        type.size * bytes_of(type) if isinstance(type, RankedTensorType) and type.is_static else 0
    )


def _is_final(op: linalg.Generic, group: Group) -> bool:
    """Whether `op` fills a large fresh tensor, which the group does not read."""
    result, *others = op.results
    if others or not nests.is_elementwise(op) or not isinstance(op.outputs[0].owner, tensor.Empty):
        return False
    unread = not any(user in group.members for user in result.users)
    return unread and _bytes(result) >= _CACHED_BYTES // 4 and not _may_overwrite(op, group)


def _whole_lines(op: linalg.Generic, context: Context) -> RegisterTile | None:
    """A tile that writes no part of a cache line alone, which memory would have to complete."""
    tile, dest = register_tile(op, context.target, context.strict), nests.outputs(op)[0]
    line = CACHE_LINE // bytes_of(dest.value.type)
    if tile.rows != NO_LOOP and dest.shape[-1] % line == 0 and line <= 2 * tile.width:
        tile = tile._replace(width=max(tile.width, line))
    turns_raggedly = tile.rows != NO_LOOP and dest.shape[-1] % line
    fits = stride_along(dest, tile.lanes) == 1 and tile.width % line == 0
    return tile if fits and not turns_raggedly else None


def _may_overwrite(op: linalg.Generic, group: Group) -> bool:
    """Whether the result could take the buffer of a temporary, whose lines are read anyway."""
    return any(
        value.type is op.results[0].type
        and isinstance(value.owner, linalg.Generic)
        and value.owner not in group.members
        and len(value.uses) == 1
        for value in op.inputs
    )
