"""Laying out a contraction's operands for its register tile."""

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.analysis.parts import has_gaps_in_rows
from terrace.dialects import arith, linalg
from terrace.errors import Remark
from terrace.ir import Builder
from terrace.ir.affine import AffineMap
from terrace.ir.attributes import DenseElements, Elements
from terrace.ir.pipeline import Context
from terrace.ir.rewrite import is_dead
from terrace.ir.types import RankedTensorType, element_type
from terrace.transforms.fuse.producers import try_inline
from terrace.transforms.layout.narrowing import can_narrow, narrowest
from terrace.transforms.schedule.blocks import is_bound_by_weights
from terrace.transforms.schedule.groups import GROUP, Group
from terrace.transforms.schedule.products import product_tile
from terrace.transforms.schedule.registers import (
    STREAMS,
    RegisterTile,
    bytes_of,
    streamed_input,
    stride_along,
)
from terrace.transforms.schedule.tasks import ONE_TASK, shares_panels
from terrace.transforms.simplify.constants import constant_elements
from terrace.transforms.structured import build, operands, panels

Packed = dict[tuple[Elements, tuple[int, ...], AffineMap, bool], Elements]


def lay_out_contractions(group: Group, packed: Packed, context: Context) -> None:
    """`packed` remembers the weights packed so far, which several ops may share."""
    for op in list(group.members):
        if tile := product_tile(op, context.target, context.strict):
            tile.record(op)
            _stage_scalars(op, tile, group, context)
            _stage_vectors(op, tile, group, packed, context)
            if stride_along(nests.outputs(op)[0], tile.lanes) != 1:
                _turn_result(op, tile, group)
        elif linalg.REDUCTION in op.iterators:
            _gather_columns(op, context)


def _remark(op: linalg.Generic, message: str, context: Context) -> None:
    context.remarks.append(Remark("layout", op.location, message))


def _stage_vectors(
    op: linalg.Generic, tile: RegisterTile, group: Group, packed: Packed, context: Context
) -> None:
    """Pack the streamed input now if it is constant, or ahead of the tasks if they all share it.

    Otherwise each task packs its own part, which is then already in its cache.
    """
    operand = streamed_input(op, tile)
    value, read = nests.inputs(op)[operand]
    if weights := constant_elements(value):
        bound = is_bound_by_weights(op, tile, context.target)
        narrows = bound and can_narrow(op, operand, context.target)
        last = nests.loops(op, linalg.REDUCTION)[-1]
        depth = nests.loop_sizes(op)[last] if last in read.used_dims else 1
        long = depth % STREAMS == 0 and depth * tile.width >= 1024 * STREAMS
        streams = STREAMS if bound and long else 1
        layout = panels.panel_map(op, operand, tile.lanes, tile.width, streams)
        key = weights, read.positions or (), layout, narrows
        if key not in packed:
            values, element = (
                narrowest(weights) if narrows else (weights.array(), weights.type.element)
            )
            data = panels.packed_data(op, operand, tile.lanes, tile.width, values, streams)
            packed[key] = DenseElements(RankedTensorType(data.shape, element), data)
        constant = Builder.before(op).add(arith.Constant.of(packed[key]))
        if (element := packed[key].type.element) is not weights.type.element:
            operands.widen_element(op, operand)
            _remark(op, f"{value} is stored as {element}, which holds every value exactly", context)
        operands.set_access(op, operand, Access(constant.result, layout))
        _remark(op, f"{value} is packed at compile time, in panels {tile.width} wide", context)
    elif tile.lanes not in group.members[op] or shares_panels(op, tile, context.target):
        _absorb_producer(panels.pack_input(op, operand, tile.lanes, tile.width, build.empty))
        _remark(op, f"{value} is packed once for all tasks, in panels {tile.width} wide", context)


def _stage_scalars(op: linalg.Generic, tile: RegisterTile, group: Group, context: Context) -> None:
    """The other input is read once for each panel, so widen and transpose it first if need be."""
    operand = 1 - streamed_input(op, tile)
    access, sizes = nests.inputs(op)[operand], nests.loop_sizes(op)
    positions = access.map.positions
    if positions is None or access.value.owner in group.members:
        return
    reductions = nests.loops(op, linalg.REDUCTION)
    narrow = element_type(access.value.type) is not element_type(op.results[0].type)
    large = (
        nests.nominal_count(access.shape) * bytes_of(access.value.type) > context.target.l1_bytes
    )
    strided = large and not any(stride_along(access, loop) == 1 for loop in reductions)
    if (narrow or strided) and nests.nominal(sizes[tile.lanes]) > 2 * tile.width:
        b = Builder.before(op)
        order = sorted(positions, key=lambda loop: (loop in reductions, loop))
        counts = build.trip_counts(b, op)
        shape = [counts[loop] for loop in order]
        layout = AffineMap.selecting(len(sizes), order)
        _absorb_producer(
            panels.restage_input(op, operand, layout, lambda type: build.empty(b, shape, type))
        )
        _remark(op, f"{access.value} is copied into rows of the accumulator's type", context)


def _gather_columns(op: linalg.Generic, context: Context) -> None:
    """An input whose elements lie apart, and that is read many times, is first made dense."""
    trips = nests.nominal_count(nests.loop_sizes(op))
    for operand, access in enumerate(nests.inputs(op)):
        often = trips >= max(8 * nests.nominal_count(access.shape), ONE_TASK)
        if often and access.map.positions and has_gaps_in_rows(access.value):
            b = Builder.before(op)
            dense = build.copy(
                b, build.whole(access.value), build.whole(build.empty_like(b, access.value))
            )
            operands.set_access(op, operand, Access(dense.results[0], access.map))
            _remark(op, f"{access.value} is copied, since its elements lie apart", context)


def _absorb_producer(copy: linalg.Generic) -> None:
    producer = copy.inputs[0].owner
    if isinstance(producer, linalg.Generic) and GROUP not in producer.attributes:
        try_inline(copy, copy.slots[0])


def _turn_result(op: linalg.Generic, tile: RegisterTile, group: Group) -> None:
    """Accumulate with the lanes innermost, and transpose the finished tile on its way out."""
    b, (start, written) = Builder.before(op), nests.outputs(op)[0]
    loops = written.positions or ()
    order = sorted(range(len(loops)), key=lambda dim: loops[dim] == tile.lanes)
    turned = AffineMap.selecting(len(loops), order)
    sizes = build.declared_sizes(b, start)
    dest = build.empty(b, [sizes[dim] for dim in order], element_type(start.type))
    before = build.copy(b, build.whole(start), Access(dest, turned))
    operands.set_access(
        op, 2, Access(before.results[0], turned.substitute(written.results, written.dims))
    )
    b = Builder.after(op)
    result, readers = op.results[0], list(op.results[0].uses)
    result.retype(dest.type)
    after = build.copy(
        b, Access(result, turned), build.whole(build.empty(b, sizes, element_type(start.type)))
    )
    for use in readers:
        use.set(after.results[0])

    axes = tuple(loops.index(loop) for loop in group.members[op])
    group.insert(op, (before, axes), (op, group.members[op]), (after, axes))
    for mover in start.owner, after:
        if isinstance(mover, linalg.Generic) and mover in group.members:
            _dissolve(mover, group)


def _dissolve(mover: linalg.Generic, group: Group) -> None:
    """Have the group's members read through a member that only moves data."""
    for use in list(mover.results[0].uses) if nests.only_moves(mover) else ():
        reader = use.op
        if isinstance(reader, linalg.Generic) and reader in group.members and reader is not mover:
            # An earlier inlining may have renumbered the reader's operands.
            for current in reader.uses(linalg.Generic.inputs):
                if current.value is mover.results[0] and operands.can_inline(reader, current):
                    operands.inline_producer(reader, current)
                    break
    if is_dead(mover):
        del group.members[mover]
        mover.erase()
