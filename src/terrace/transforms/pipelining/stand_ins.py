"""Values for what an op would have given on a trip that does not exist. No real trip uses one."""

from terrace.analysis.nests import is_number
from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, builtin, memref, scf, tensor
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Builder, types
from terrace.ir.types import DYNAMIC, FloatType, IntegerType, MemRefType, Type, VectorType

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
        b, layout = self._b, type.strided
        steps = [
            max(size - 1, 0) * stride
            for size, stride in zip(type.shape, layout.strides, strict=True)
            if DYNAMIC not in (size, stride)
        ]
        offset = -sum(n for n in steps if n < 0) if layout.offset == DYNAMIC else layout.offset
        whole = MemRefType((offset + sum(n for n in steps if n > 0) + 1,), type.element)
        is_small = whole.size * (element_bytes(type.element) or 8) <= _STACK_BYTES
        buffer = b.add((memref.Alloca if is_small else memref.Alloc)((), whole)).result
        self._on_heap += [] if is_small else [buffer]
        lists = (layout.offset,), type.shape, layout.strides
        offsets, sizes, strides = (
            [arith.constant(b, number) for each in listed if each == DYNAMIC]
            for listed, number in zip(lists, (offset, 0, 0), strict=True)
        )
        return b.add(memref.ReinterpretCast(buffer, offsets, sizes, strides, *lists, type)).result
