"""Deleting the blocks that no branch leads to, for passes that follow every path."""

from terrace.ir.core import Operation, Region
from terrace.ir.dominance import reverse_postorder


def branching_regions(root: Operation) -> list[Region]:
    return [region for op in root.walk() for region in op.regions if len(region.blocks) > 1]


def erase_unreachable(root: Operation) -> None:
    for region in reversed(branching_regions(root)):  # Before the block round it may go.
        reached = set(reverse_postorder(region))
        for block in region.blocks:
            for op in () if block in reached else block:
                op.erase()
        region.blocks = [block for block in region.blocks if block in reached]
