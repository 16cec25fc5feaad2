"""Searches of any directed graph, with no recursion."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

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
