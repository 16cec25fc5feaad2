"""Which blocks and values come before which others on every path of control."""

from terrace.ir.core import AnyValue, Block, Operation, Region
from terrace.ir.graphs import postorder


def successors(block: Block) -> list[Block]:
    return block.last.successors if block.last else []


def reverse_postorder(region: Region) -> list[Block]:
    """The reachable blocks, each after all that dominate it."""
    if len(region.blocks) <= 1:
        return list(region.blocks)
    return postorder([region.entry], lambda block: reversed(successors(block)), set[Block]())[::-1]


def immediate_dominators(region: Region) -> dict[Block, Block]:
    """For each reachable block but the entry, in reverse postorder, its nearest dominator.

    This is the iteration of Cooper, Harvey and Kennedy.
    """
    order = reverse_postorder(region)
    number = {block: i for i, block in enumerate(order)}
    sources: list[list[int]] = [[] for _ in order]
    for block in order:
        for target in successors(block):
            sources[number[target]].append(number[block])
    parent, changed = {0: 0}, True
    while changed:
        changed = False
        for i in range(1, len(order)):
            common, *others = (source for source in sources[i] if source in parent)
            for other in others:
                while common != other:
                    common, other = min(common, other), parent[max(common, other)]
            changed |= parent.get(i) != common
            parent[i] = common
    return {order[i]: order[parent[i]] for i in range(1, len(order))}


class Dominance:
    """Answers questions about IR whose branches do not change meanwhile."""

    def __init__(self) -> None:
        self._trees: dict[Region, dict[Block, Block]] = {}

    def block_dominates(self, first: Block, second: Block) -> bool:
        """For two blocks of one region. Every block dominates itself and unreachable ones."""
        region = second.region
        assert region and first.region is region
        if first is second or first is region.entry:
            return True
        if region not in self._trees:
            self._trees[region] = immediate_dominators(region)
        tree = self._trees[region]
        if second not in tree:
            return second is not region.entry
        while second in tree and second is not first:
            second = tree[second]
        return second is first

    def dominates(self, value: AnyValue, op: Operation) -> bool:
        """Whether `value` is defined by the time that `op` starts."""
        home = value.block
        user: Operation | None = op
        while user and user.block and home and user.block.region is not home.region:
            user = user.parent
        if user is None or user.block is None or home is None:
            return False
        if user.block is not home:
            return self.block_dominates(home, user.block)
        return value.producer is None or value.producer.is_before(user)
