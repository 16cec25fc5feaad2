"""Orders of call graphs and of control-flow graphs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from terrace.ir import Block, Region

N = TypeVar("N", bound=Hashable)


def postorder(roots: Iterable[N], following: Callable[[N], Iterable[N]], seen: set[N]) -> list[N]:
    """The nodes that can be reached and are not in `seen`, which gains them."""
    done: list[N] = []
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        path = [(root, iter(following(root)))]
        while path:
            node, rest = path[-1]
            if (child := next((each for each in rest if each not in seen), None)) is None:
                done.append(node)
                path.pop()
            else:
                seen.add(child)
                path.append((child, iter(following(child))))
    return done


def components(nodes: Sequence[N], following: Callable[[N], Iterable[N]]) -> list[list[N]]:
    """The strongly connected components among `nodes`, sources first, each in the given order."""
    rank = {node: position for position, node in enumerate(nodes)}
    forward = {node: [each for each in following(node) if each in rank] for node in nodes}
    backward: dict[N, list[N]] = {node: [] for node in nodes}
    for node, targets in forward.items():
        for target in targets:
            backward[target].append(node)
    seen: set[N] = set()
    finished = postorder(nodes, forward.__getitem__, set())
    groups = (postorder([node], backward.__getitem__, seen) for node in reversed(finished))
    return [sorted(group, key=rank.__getitem__) for group in groups if group]


def successors(block: Block) -> list[Block]:
    return block.last.successors if block.last else []


def reachable(region: Region) -> list[Block]:
    """In reverse postorder, so that definitions come before their uses."""
    if len(region.blocks) < 2:
        return list(region.blocks)
    return postorder([region.entry], successors, set())[::-1]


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
