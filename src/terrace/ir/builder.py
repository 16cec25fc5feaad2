"""Inserting ops at one place, with one location."""

from collections.abc import Iterable, Sequence

from terrace.errors import UNKNOWN, Location
from terrace.ir.core import AnyValue, Block, Operation, OpT


class Builder:
    """Adds ops to `block`, before `anchor` or at the end."""

    def __init__(
        self, block: Block, anchor: Operation | None = None, location: Location = UNKNOWN
    ) -> None:
        self.block, self.anchor, self.location = block, anchor, location

    @staticmethod
    def before(op: Operation) -> "Builder":
        assert op.block
        return Builder(op.block, op, op.location)

    @staticmethod
    def after(op: Operation) -> "Builder":
        assert op.block
        return Builder(op.block, op.next, op.location)

    def inside(self, block: Block) -> "Builder":
        """A builder for the end of another block, with this one's location."""
        return Builder(block, None, self.location)

    def add(self, op: OpT) -> OpT:
        if op.location is UNKNOWN:
            op.location = self.location
        return self.block.insert(op, self.anchor)

    def inline(self, block: Block, arguments: Sequence[AnyValue]) -> list[AnyValue]:
        """Copy a block's ops here, and return what its terminator would yield."""
        mapping = dict(zip(block.arguments, arguments, strict=True))
        self.copy((op for op in block if op is not block.last), mapping)
        return [mapping.get(value, value) for value in block.terminator.operands]

    def copy(self, ops: Iterable[Operation], mapping: dict[AnyValue, AnyValue]) -> None:
        for op in ops:
            self.add(op.clone(mapping))
