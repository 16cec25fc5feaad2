"""The start of a block, where a test of sizes stands between no two of the program's ops.

That matters because bufferization does not compute a value in its final slice if an assertion
stands between the two.
"""

from collections.abc import Hashable

from terrace.analysis.shapes import Combined, Extent, Size, trace
from terrace.dialects import arith
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Value
from terrace.ir.types import INDEX
from terrace.transforms.indices import materialize
from terrace.transforms.licm import is_harmless

_LONGEST_COMPUTATION = 16


class Prelude:
    def __init__(self, block: Block) -> None:
        self.b = Builder(block, block.first)
        self.tested: set[Hashable] = set()
        """What has been asserted of the block's sizes, here or later in it."""
        self._computed: dict[Size, Index | None] = {}

    def size(self, size: Size, depth: int = _LONGEST_COMPUTATION) -> Index | None:
        """A size, computed here once more. None if that needs the block's ops to have run."""
        if not isinstance(size, Value) or size.type is INDEX:  # A traced constant has no type.
            size = trace(size)
        if size not in self._computed and depth:
            self._computed[size] = self._compute(size, depth - 1)
        return self._computed.get(size)

    def _compute(self, size: Size, depth: int) -> Index | None:
        if isinstance(size, int):
            return size
        if isinstance(size, Extent):
            return materialize(self.b, size) if self._exists(size.value) else None
        if not isinstance(size, Combined):
            return self._value(size, depth)
        parts = [found for part in size.parts if (found := self.size(part, depth)) is not None]
        is_whole = len(parts) == len(size.parts)
        return materialize(self.b, Combined(size.operator, tuple(parts))) if is_whole else None

    def _exists(self, value: AnyValue) -> bool:
        return value.producer is None or value.block is not self.b.block

    def _value(self, value: AnyValue, depth: int) -> AnyValue | None:
        op = value.producer
        if op is None or self._exists(value):
            return value
        if op.regions or not is_harmless(op):
            return None
        mapping: dict[AnyValue, AnyValue] = {}
        for operand in op.operands:
            if (found := self.size(operand, depth)) is None:
                return None
            mapping[operand] = arith.as_value(self.b, found)
        return self.b.add(op.clone(mapping)).values[value.index]
