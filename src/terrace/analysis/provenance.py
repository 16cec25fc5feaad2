"""Where a buffer comes from, and so what it cannot overlap and how it is aligned.

Every answer is safe: "may overlap" and "alignment unknown" are what we say when unsure.
"""

import math
from functools import cached_property
from typing import NamedTuple

from terrace.analysis.calls import CallGraph
from terrace.dialects import arith, func, memref
from terrace.ir import AnyValue, Block, Operation, Trait
from terrace.ir.attributes import IntegerAttr
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import ComplexType, FloatType, IndexType, IntegerType, MemRefType, Type

_SAME_START = memref.Cast, memref.CollapseShape, memref.ExpandShape
_DEEPEST_CALLS = 8


def element_bytes(element: Type) -> int | None:
    """The room that a scalar takes in a buffer."""
    match element:
        case IndexType():
            return 8
        case IntegerType(width=width) | FloatType(width=width):
            return max(1 << (width - 1).bit_length(), 8) // 8
        case ComplexType(element=part) if size := element_bytes(part):
            return 2 * size
        case _:
            return None


class Origin(NamedTuple):
    """The buffer that a view is of, and the bytes of it that the view lies in, if known."""

    root: AnyValue
    span: range | None


def origin(buffer: AnyValue) -> Origin:
    span: range | None = None
    bounded = True
    while op := buffer.producer:
        if isinstance(op, memref.ReinterpretCast):
            bounded = False  # It may reach outside its source.
        elif isinstance(op, memref.View):
            type, shift = op.result.type, arith.constant_int(op.byte_shift)
            if span is None and type.is_static and (size := element_bytes(type.element)):
                span = range(type.size * size)
            if span is not None:
                span = None if shift is None else range(span.start + shift, span.stop + shift)
        elif isinstance(op, memref.SubView | memref.Transpose):
            span = None  # What was found so far counts from this view's start, not the root's.
        elif not isinstance(op, (*_SAME_START, memref.AssumeAlignment)):
            break
        buffer = op.operands[0]
    return Origin(buffer, span if bounded else None)


def function_of(value: AnyValue) -> func.FunctionLike | None:
    """The function that has `value` among its arguments."""
    block = value.owner
    function = block.parent if isinstance(block, Block) else None
    if not isinstance(function, func.FunctionLike) or block is not function.body.entry:
        return None
    return function if value.index < len(function.function_type.inputs) else None


def _is_fresh(root: AnyValue) -> bool:
    op = root.producer
    return isinstance(op, memref.Allocation) or (op is not None and op.name == "gpu.alloc")


def _assumes_aligned_base(op: Operation) -> bool:
    """The assumption is about the first element, which lies at the base only with no offset."""
    if not isinstance(op, memref.AssumeAlignment):
        return False
    return isinstance(type := op.values[0].type, MemRefType) and type.layout is None


def _predates(value: AnyValue, allocation: AnyValue) -> bool:
    """Whether `value` was defined by the time that `allocation` is made."""
    op = allocation.producer
    place = op.ancestor_in(value.block) if op and value.block else None
    if place is None:
        return function_of(value) is not None
    return value.producer is None or value.producer.is_before(place)


class Provenance:
    """Facts about the buffers of the module round `op`. Its calls must not change meanwhile.

    `entry` names a function that is called from outside even if it is private.
    """

    def __init__(self, op: Operation, entry: str | None = None) -> None:
        tables = (a for a in (op, *op.ancestors()) if Trait.SYMBOL_TABLE in a.traits)
        self._module, self._entry = next(tables, None), entry
        self._arguments: dict[tuple[AnyValue, AnyValue], bool] = {}

    @cached_property
    def _symbols(self) -> dict[str, Operation]:
        return SymbolTable(self._module).symbols if self._module else {}

    @cached_property
    def _graph(self) -> CallGraph | None:
        return self._module and CallGraph(self._module)

    def _calls(self, function: func.FunctionLike) -> list[func.Call]:
        """All calls of a function, or none if there may be some that we cannot see."""
        if not isinstance(function, func.Func) or function.sym_visibility != "private":
            return []
        if not self._graph or function in self._graph.named or function.sym_name == self._entry:
            return []
        return self._graph.callers.get(function, [])

    def _global(self, root: AnyValue) -> memref.Global | None:
        op = root.producer
        found = self._symbols.get(op.name_) if isinstance(op, memref.GetGlobal) else None
        return found if isinstance(found, memref.Global) else None

    def independent(self, x: AnyValue, y: AnyValue, depth: int = 0) -> bool:
        """Whether no write through one of two buffers can be seen through the other."""
        (a, a_span), (b, b_span) = origin(x), origin(y)
        a_global, b_global = self._global(a), self._global(b)
        if any(found and found.constant for found in (a_global, b_global)):
            return True
        if a is b or (a_global and a_global is b_global):
            if a_span is None or b_span is None:
                return False
            return a_span.stop <= b_span.start or b_span.stop <= a_span.start
        if (a_global or _is_fresh(a)) and (b_global or _is_fresh(b)):
            return True
        if (_is_fresh(a) and _predates(b, a)) or (_is_fresh(b) and _predates(a, b)):
            return True
        if a.producer and a.producer is b.producer:
            return a.producer.name == "memref.distinct_objects"
        f, g = function_of(a), function_of(b)
        for function, argument, other in (f, a, g or b_global), (g, b, f or a_global):
            if function and other and function.argument_attribute(argument.index, "llvm.noalias"):
                return True
        if f is None or f is not g or depth > _DEEPEST_CALLS:
            return False
        if (a, b) not in self._arguments:
            self._arguments[a, b] = False  # The answer for a recursive call.
            pairs = [(c.slots[a.index].value, c.slots[b.index].value) for c in self._calls(f)]
            apart = bool(pairs) and all(self.independent(p, q, depth + 1) for p, q in pairs)
            self._arguments[a, b] = apart
        return self._arguments[a, b]

    def alignment(self, buffer: AnyValue) -> int | None:
        """A number of bytes that divides the buffer's base address, from which offsets count."""
        shifts = 0
        while op := buffer.producer:
            if isinstance(op, memref.View):
                if (shift := arith.constant_int(op.byte_shift)) is None:
                    return None
                shifts = math.gcd(shifts, shift)
            elif not isinstance(op, _SAME_START):
                break
            buffer = op.operands[0]
        known: object = None
        if function := function_of(buffer):
            stated = function.argument_attribute(buffer.index, "llvm.align")
            known = stated.value if isinstance(stated, IntegerAttr) else None
        elif found := self._global(buffer):
            known = found.alignment
        elif op and (_is_fresh(buffer) or _assumes_aligned_base(op)):
            known = op.properties.get("alignment")
        return math.gcd(known, shifts) if isinstance(known, int) and known else None
