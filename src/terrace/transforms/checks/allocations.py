"""Which elements the allocation under a view holds, for the ops that may leave their view.

A buffer does not carry its allocation's size. So a view is traced back to the buffer that it was
taken from, and a private function that needs the answer for an argument is told by its callers:

    func.func private @f(%m: memref<4xf32>, %first: index, %end: index)

Where a trace ends early, as at a call's result, the buffer there is all that counts as allocated.
That may refuse an access which would have been valid, and never allows a wild one.
"""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

from terrace.analysis.calls import CallGraph
from terrace.dialects import arith, func, memref, scf
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Operation
from terrace.ir.attributes import DictionaryAttr
from terrace.ir.graphs import postorder
from terrace.ir.types import INDEX, FunctionType, MemRefType, Type
from terrace.transforms.checks.unranked import element_count
from terrace.transforms.indices import add, ends, metadata

_VIEWS = (
    memref.Cast,
    memref.MemorySpaceCast,
    memref.AssumeAlignment,
    memref.SubView,
    memref.Transpose,
    memref.ReinterpretCast,
    memref.ExpandShape,
    memref.CollapseShape,
    memref.ExtractStridedMetadata,
)


def _sources(buffer: AnyValue) -> Sequence[AnyValue]:
    """The buffers of which this is one, or a view of one."""
    match buffer.owner:
        case op if isinstance(op, _VIEWS):
            return op.operands[:1]
        case memref.DistinctObjects() as op:
            return [op.operands[buffer.index]]
        case arith.Select() as op:
            return op.operands[1:]
        case scf.If() as op:
            return [region.entry.terminator.operands[buffer.index] for region in op.regions]
        case scf.For() as op:
            return [op.body.entry.arguments[1 + buffer.index]]
        case Block(parent=scf.For() as op) as body:
            return [op.operands[2 + buffer.index], body.terminator.operands[buffer.index - 1]]
        case _:
            return ()


def root_of(buffer: AnyValue) -> AnyValue:
    """The earliest buffer that this is a view of, whichever way the program goes."""
    while isinstance(op := buffer.producer, _VIEWS):
        buffer = op.operands[0]
    roots = [value for value in postorder([buffer], _sources, set()) if not _sources(value)]
    return roots[0] if len(roots) == 1 else buffer


class Allocations:
    """Call `finish` after the last `bounds`."""

    def __init__(self, module: Operation) -> None:
        self._module = module
        self._told: dict[AnyValue, tuple[AnyValue, AnyValue]] = {}
        """For a function's argument, the two added arguments that hold its bounds."""
        self._owed: deque[tuple[func.Func, int]] = deque()
        """The arguments whose bounds the calls do not pass yet."""

    @cached_property
    def _graph(self) -> CallGraph:
        return CallGraph(self._module)

    def bounds(self, b: Builder, buffer: AnyValue) -> tuple[Index, Index]:
        """The first position that is allocated and the one past the last, as offsets count."""
        root = root_of(buffer)
        if function := self._private_function(root):
            if root not in self._told:
                entry = function.body.entry
                self._told[root] = entry.add_argument(INDEX), entry.add_argument(INDEX)
                self._owed.append((function, root.index))
            return self._told[root]
        count = element_count(b, root)
        if not isinstance(root.type, MemRefType) or root.type.layout is None:
            return 0, count
        found = metadata(b, root)
        low, high = ends(b, found.offset, found.sizes, found.strides)
        low, end, count, zero = (arith.as_value(b, x) for x in (low, add(b, high, 1), count, 0))
        is_empty = b.add(arith.CmpI("eq", count, zero)).result
        return low, b.add(arith.Select(is_empty, low, end)).result

    def _private_function(self, value: AnyValue) -> func.Func | None:
        """The function whose argument this is, if all its callers are known."""
        function = value.owner.parent if isinstance(value.owner, Block) else None
        if not isinstance(function, func.Func) or value.owner is not function.body.entry:
            return None
        is_known = function in self._graph.callers and function not in self._graph.named
        return function if is_known and function.sym_visibility == "private" else None

    def finish(self) -> None:
        """Make the calls pass what their callees have come to need."""
        while self._owed:
            function, index = self._owed.popleft()
            inputs: tuple[Type, ...] = (*function.function_type.inputs, INDEX, INDEX)
            function.function_type = FunctionType(inputs, function.function_type.results)
            for call in self._graph.callers[function]:
                b = Builder.before(call)
                told = [arith.as_value(b, x) for x in self.bounds(b, call.arguments[index])]
                call.set_operands([*call.operands, *told], [len(inputs)])
            for op in function, *self._graph.callers[function]:
                if op.arg_attrs is not None:
                    op.arg_attrs = (*op.arg_attrs, DictionaryAttr(), DictionaryAttr())
