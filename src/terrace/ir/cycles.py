"""Values that are computed from themselves.

Valid IR may hold them in two places: in a block that no branch leads to, and in a graph, such as
a module's own block. Passes follow values to their producers, and there they would never stop.
"""

from terrace.errors import UnsupportedError
from terrace.ir.core import Block, Operation, Trait
from terrace.ir.graphs import components
from terrace.ir.unreachable import erase_unreachable


def rule_out_cycles(root: Operation) -> None:
    """Erase unreachable blocks, and refuse a cycle in a graph."""
    erase_unreachable(root)
    for op in root.walk():
        for region in op.regions:
            if region.is_graph and len(region.blocks) == 1:
                _refuse_cycle(region.entry)


def _refuse_cycle(block: Block) -> None:
    """No pass looks through an unregistered op, so a cycle that holds one may stay."""
    producers = {
        op: [made for value in (*op.operands, *op.captures()) if (made := value.producer)]
        for op in block
        if op.values and Trait.UNREGISTERED not in op.traits
    }
    for first, *others in components(list(producers), producers.__getitem__):
        if others or first in producers[first]:
            fix = "compute each value only from values that do not depend on it"
            raise first.error("depends on its own result", fix=fix, kind=UnsupportedError)
