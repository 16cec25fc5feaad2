"""Cutting a graph into segments that terrace compiles, and the ops between them that PyTorch runs.

Each node gets a turn. PyTorch has the even turns, and each odd turn is one segment. Views and
arithmetic on sizes belong to neither: each side repeats those that it needs. So an output that is
a view is made by PyTorch from its base, and has the strides and aliases that eager gives it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from torch.fx import Node

from terrace.torch import nodes, scalars
from terrace.torch.lowering import expressions, is_derived, obstacle
from terrace.torch.nodes import Expr


class Role(Enum):
    INPUT = auto()
    NATIVE = auto()
    EAGER = auto()
    SHARED = auto()
    STORE = auto()
    """The last value of a mutated input, which a segment leaves in that input's memory."""


@dataclass
class Segment:
    inputs: list[Node] = field(default_factory=list[Node])
    body: list[Node] = field(default_factory=list[Node])
    outputs: list[Node] = field(default_factory=list[Node])
    stores: dict[Node, Node] = field(default_factory=dict[Node, Node])


class Partition:
    """`steps` are the nodes that PyTorch runs and the segments, in the order in which they run."""

    def __init__(self, graph: Sequence[Node], refused: Collection[Node]) -> None:
        self._graph, self._refused = graph, refused
        self._reads_strides = any("as_strided" in nodes.op_name(node.target) for node in graph)
        self.roles: dict[Node, Role] = {}
        self.symbols: dict[Expr, tuple[Node, int | None]] = {}
        """For each symbol the number that it is, or the tensor and dimension whose size it is."""
        self._turns: dict[Node, int] = {}
        self._take_turns()
        self.steps = self._steps()

    def _take_turns(self) -> None:
        latest = 0  # PyTorch's ops keep their order, as random ones must.
        for node in self._graph:
            role = self.roles[node] = self._role(node)
            before = list(node.all_input_nodes)
            if role in (Role.NATIVE, Role.SHARED) and not is_derived(node):
                before += self._sources(expressions(node))
            turn = max((self._turns[each] for each in before), default=0)
            if role is Role.EAGER:
                turn = max(self._turns.values(), default=0) if _is_last(node) else turn
                latest = turn = max(latest, turn + turn % 2)
            elif role is not Role.INPUT and role is not Role.SHARED:
                turn |= 1
            self._turns[node] = turn
            if role is not Role.NATIVE:
                self._note_symbols(node)

    def _role(self, node: Node) -> Role:
        if node.op in ("placeholder", "get_attr"):
            return Role.INPUT
        if nodes.is_item(node):
            is_native = self.roles[node.all_input_nodes[0]] is Role.NATIVE
            return Role.NATIVE if is_native else Role.INPUT
        if is_derived(node):
            return Role.SHARED
        if nodes.op_name(node.target) == "aten.copy_" and self._can_store(node):
            return Role.STORE
        if node.op == "output" or node in self._refused or is_bookkeeping(node):
            return Role.EAGER
        used = (symbol for expr in expressions(node) for symbol in scalars.symbols(expr))
        if not all(symbol in self.symbols for symbol in used):
            return Role.EAGER
        if nodes.is_view(node):
            return Role.SHARED
        # `as_strided` could see the gaps between the elements, which a program's results lack.
        has_gaps = self._reads_strides and not all(map(nodes.is_dense, nodes.tensors(node)))
        return Role.EAGER if has_gaps else Role.NATIVE

    def _note_symbols(self, node: Node) -> None:
        found: list[tuple[Expr, int | None]] = []
        if nodes.is_number(node):
            found = [(nodes.expr(node), None)]
        elif nodes.is_tensor(node):
            found = [(size, dim) for dim, size in enumerate(nodes.shape(node))]
        for expr, dim in found:
            if getattr(expr, "is_Symbol", False):
                self.symbols.setdefault(expr, (node, dim))

    def _sources(self, exprs: Iterable[Expr]) -> list[Node]:
        return [self.symbols[symbol][0] for expr in exprs for symbol in scalars.symbols(expr)]

    def _can_store(self, store: Node) -> bool:
        """Whether the segment that computes an input's last value may overwrite that input."""
        mutated, source = store.all_input_nodes[0], store.all_input_nodes[-1]
        if mutated.op != "placeholder" or self.roles[source] is not Role.NATIVE:
            return False
        if obstacle(nodes.value(mutated)) or nodes.shape(mutated) != nodes.shape(source):
            return False
        aliases = [mutated]
        for alias in aliases:
            for user in alias.users:
                if user is store:
                    continue
                if _is_last(user) or self._turns.get(user, 1 << 62) > self._turns[source]:
                    return False
                if nodes.is_view(user) or nodes.is_item(user):
                    if self.roles[user] is not Role.SHARED:
                        return False
                    aliases.append(user)
        return True

    def _steps(self) -> list[Node | Segment]:
        segments = {turn: self._segment(turn) for turn in sorted(set(self._native_turns()))}
        needed = {node for node in self._graph if self.roles[node] is Role.EAGER}
        for segment in segments.values():
            needed.update(segment.inputs)
            for node in segment.body:
                needed.update(self._sources(() if is_derived(node) else expressions(node)))
        for node in reversed(self._graph):
            if node in needed and self.roles[node] is Role.STORE:
                needed.add(node.all_input_nodes[0])
            elif node in needed and self.roles[node] is not Role.NATIVE:
                needed.update(node.all_input_nodes)
        steps: list[tuple[int, Node | Segment]] = list(segments.items())
        for node in self._graph:
            if self.roles[node] is Role.NATIVE:
                if node in needed:
                    segments[self._turns[node]].outputs.append(node)
            elif node in needed or node.op == "placeholder":
                steps.append((self._turns[node], node))
        return [step for _, step in sorted(steps, key=lambda step: step[0])]

    def _native_turns(self) -> Iterable[int]:
        return (self._turns[node] for node, role in self.roles.items() if role is Role.NATIVE)

    def _segment(self, turn: int) -> Segment:
        segment, wanted = Segment(), set[Node]()
        for node in reversed(self._graph):
            role, is_now = self.roles[node], self._turns[node] == turn
            if role is Role.STORE and is_now:
                segment.stores[node.all_input_nodes[0]] = node.all_input_nodes[-1]
            elif (role is Role.NATIVE and is_now) or (role is Role.SHARED and node in wanted):
                segment.body.append(node)
            else:
                segment.inputs += [node] * (node in wanted)
                continue
            wanted.update(filter(nodes.is_tensor, node.all_input_nodes))
        segment.inputs.reverse()
        segment.body.reverse()
        return segment


def is_bookkeeping(node: Node) -> bool:
    """Whether a node is PyTorch's to run although it computes next to nothing."""
    name = nodes.op_name(node.target)
    return nodes.is_number(node) or name in ("aten._assert_scalar", "aten.copy_")


def _is_last(node: Node) -> bool:
    """Whether a node must wait for all earlier ones, because it mutates or ends the graph."""
    return node.op == "output" or bool(getattr(nodes.schema(node.target), "is_mutable", False))
