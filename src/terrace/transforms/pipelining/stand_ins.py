"""Values for what an op would have given on a trip that does not exist. No real trip uses one."""

from terrace.analysis.nests import is_number
from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, builtin, memref, scf, tensor
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder, Operation, types
from terrace.ir.types import DYNAMIC, FloatType, IntegerType, MemRefType, Type, VectorType
from terrace.transforms.pipelining.schedule import Schedule, body_ops

_STACK_BYTES = 4096


def is_strided(type: MemRefType) -> bool:
    try:
        return bool(type.strided)
    except UnsupportedError:
        return False


def has_stand_in(type: Type) -> bool:
    match type:
        case MemRefType():
            return is_strided(type) and type.space is None
        case IntegerType():
            return not type.signedness or type.width in (8, 16, 32, 64)
        case FloatType():
            return type.name != "tf32"  # Versions of MLIR differ on its width.
        case VectorType():
            return has_stand_in(type.element)
        case _:
            return isinstance(type, types.IndexType | types.RankedTensorType)


class StandIns:
    """One of each type, which stands before `loop`."""

    def __init__(self, loop: scf.For) -> None:
        self._b, self._made = Builder.before(loop), dict[Type, AnyValue]()
        self._on_heap: list[AnyValue] = []

    def of(self, type: Type) -> AnyValue:
        if type not in self._made:
            self._made[type] = self._make(type)
        return self._made[type]

    def free(self) -> None:
        """Call it once all the parts of the new loop stand."""
        for buffer in self._on_heap:
            self._b.add(memref.Dealloc(buffer))

    def _make(self, type: Type) -> AnyValue:
        b, element = self._b, types.element_type(type)
        if isinstance(type, types.RankedTensorType):
            sizes = [arith.constant(b, 0) for size in type.shape if size == DYNAMIC]
            return b.add(tensor.Empty(sizes, type)).result
        if isinstance(type, MemRefType):
            return self._view(type)
        if isinstance(type, IntegerType) and type.signedness:  # It has no constants.
            zero = arith.constant(b, 0, IntegerType(type.width))
            return b.add(builtin.UnrealizedCast([zero], [type])).values[0]
        if isinstance(element, FloatType) and not is_number(element):  # It may have no zero.
            bits = IntegerType(element.width)
            bits = type.with_element(bits) if isinstance(type, VectorType) else bits
            return b.add(arith.Bitcast(arith.constant(b, 0, bits), type)).result
        return arith.constant(b, 0, type)

    def _view(self, type: MemRefType) -> AnyValue:
        """Even a view that nothing touches must lie inside its buffer. What is dynamic is 0."""
        b, layout, (whole, offset) = self._b, type.strided, _backing(type)
        is_small = _is_small(whole)
        buffer = b.add((memref.Alloca if is_small else memref.Alloc)((), whole)).result
        self._on_heap += [] if is_small else [buffer]
        lists = (layout.offset,), type.shape, layout.strides
        offsets, sizes, strides = (
            [arith.constant(b, number) for each in listed if each == DYNAMIC]
            for listed, number in zip(lists, (offset, 0, 0), strict=True)
        )
        return b.add(memref.ReinterpretCast(buffer, offsets, sizes, strides, *lists, type)).result


def _backing(type: MemRefType) -> tuple[MemRefType, int]:
    """The least buffer that holds such a view, and the view's offset in it."""
    layout = type.strided
    steps = [
        max(size - 1, 0) * stride
        for size, stride in zip(type.shape, layout.strides, strict=True)
        if DYNAMIC not in (size, stride)
    ]
    offset = -sum(n for n in steps if n < 0) if layout.offset == DYNAMIC else layout.offset
    return MemRefType((offset + sum(n for n in steps if n > 0) + 1,), type.element), offset


def _is_small(type: MemRefType) -> bool:
    return type.size * (element_bytes(type.element) or 8) <= _STACK_BYTES


def is_wide_view(loop: scf.For, value: AnyValue) -> bool:
    """Whether it is a subview in the loop's body whose stand-in would be large.

    That of a few rows of a wide matrix is, and in a kernel each thread would need its own.
    """
    op = value.producer
    if not isinstance(op, memref.SubView) or op.parent is not loop:
        return False
    return has_stand_in(op.result.type) and not _is_small(_backing(op.result.type)[0])


def with_wide_views_at_uses(schedule: Schedule) -> Schedule:
    """Make each again just before its users, so that it is skipped with them and not handed on."""
    loop, body = schedule.loop, schedule.loop.body.entry
    leaders = {op: list[Operation]() for op in schedule.stages}
    places = {op: op for op in schedule.stages}
    for view in reversed(body_ops(loop)):
        if not (view.values and is_wide_view(loop, value := view.values[0])):
            continue
        for use in list(value.uses):
            if (user := use.op.ancestor_in(body)) and user in places:
                copy = Builder.before(user).add(view.clone())
                use.set(copy.values[0])
                places[copy] = places[user]
                leaders[places[user]].insert(0, copy)
    pairs = ((x, stage) for op, stage in schedule.stages.items() for x in (*leaders[op], op))
    return Schedule(loop, dict(pairs))
