"""The loops that branches between blocks make."""

from collections.abc import Sequence
from typing import NamedTuple

from terrace.ir import Block
from terrace.ir.dominance import successors
from terrace.ir.graphs import components


class Nested(NamedTuple):
    block: Block
    header: Block | None
    """The head of the innermost loop of branches round it."""
    tangled: bool = False
    """It lies on a cycle with several ways in. Each such block counts as a loop of its own."""


def nest(blocks: Sequence[Block], header: Block | None = None) -> list[Nested]:
    """Order blocks so that each loop's are together and only edges that close a loop go back."""
    if len(blocks) == 1 and not successors(blocks[0]):
        return [Nested(blocks[0], header)]
    groups = components(blocks, successors)
    group_of = {block: index for index, group in enumerate(groups) for block in group}
    entered = {
        target
        for block in (*blocks, *([header] if header else []))
        for target in successors(block)
        if group_of.get(target) != group_of.get(block)
    }
    order: list[Nested] = []
    for first, *rest in groups:
        if not rest and first not in successors(first):
            order.append(Nested(first, header))
        elif any(block in entered for block in rest):
            order += (Nested(block, block, tangled=True) for block in (first, *rest))
        else:
            order += [Nested(first, first), *nest(rest, first)]
    return order
