"""How a fused group is written in the IR, between the passes that make and use it.

The generic ops of one block that have the same `terrace.group` are a group. `terrace.axes` on each
lists the loops that they share: one for each axis, along which the group may be cut into tasks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from terrace.analysis import nests
from terrace.dialects import gpu, linalg, scf
from terrace.ir import AnyValue, Block, Operation
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.attributes import DenseArrayAttr, IntegerAttr
from terrace.ir.graphs import postorder
from terrace.ir.types import DYNAMIC

GROUP, AXES = "terrace.group", "terrace.axes"
LIVE = "terrace.live"
"""On a member: one of its loops. The member's last input says how many trips of that loop count."""
Axes = tuple[int, ...]


@dataclass(eq=False)
class Group:
    members: dict[linalg.Generic, Axes]
    """In the order of the block."""

    @staticmethod
    def of(op: linalg.Generic) -> "Group":
        """An op alone: every parallel loop that can be cut is an axis."""
        return Group({op: nests.cuttable_parallel_loops(op)})

    @property
    def last(self) -> linalg.Generic:
        return next(reversed(self.members))

    def axis_sizes(self) -> list[int]:
        sizes = [map(nests.loop_sizes(op).__getitem__, axes) for op, axes in self.members.items()]
        return [max(each) for each in zip(*sizes, strict=True)]  # A static size beats DYNAMIC.

    def escaping(self) -> list[AnyValue]:
        """The members' results that other ops use."""
        results = (result for op in self.members for result in op.results)
        return [r for r in results if any(use.op not in self.members for use in r.uses)]

    def first_destination(self, result: AnyValue) -> tuple[linalg.Generic, int]:
        """The output that `result` is accumulated into, traced back through the members."""
        op, index = result.owner, result.index
        assert isinstance(op, linalg.Generic)
        while (
            isinstance(start := op.outputs[index].owner, linalg.Generic) and start in self.members
        ):
            op, index = start, op.outputs[index].index
        return op, index

    def insert(self, place: linalg.Generic, *ops: tuple[linalg.Generic, Axes]) -> None:
        """Put ops where a member is, which should be among them."""
        members, position = [*self.members.items()], list(self.members).index(place)
        members[position : position + 1] = ops
        self.members = dict(members)

    def loops_in_step(self, op: linalg.Generic, loop: int) -> dict[linalg.Generic, int] | None:
        """The members' loops that walk what this one does, if all that stays in the group."""
        found, pending = {op: loop}, [op]
        for member in pending:
            links = [(use, use.value.owner) for use in member.slots]
            links += ((use, use.op) for result in member.results for use in result.uses)
            for use, other in links:
                reads = use.op is member
                position = use.index if reads else len(member.inputs) + use.value.index
                if found[member] not in member.maps[position].used_dims:
                    continue
                if not isinstance(other, linalg.Generic) or other not in self.members:
                    if reads:
                        continue
                    return None
                pairs = shared_loops(member if reads else other, use.index).items()
                match = next((p[not reads] for p in pairs if p[reads] == found[member]), None)
                if match is None or found.get(other, match) != match:
                    return None
                if other not in found:
                    found[other] = match
                    pending.append(other)
        cuts = all(i in nests.granules(op) and i not in self.members[op] for op, i in found.items())
        return found if cuts else None

    def record(self, number: int) -> None:
        for op, axes in self.members.items():
            op.attributes.update({GROUP: IntegerAttr(number), AXES: DenseArrayAttr(axes)})

    def renumber(self, number: int) -> None:
        """Record the group. A lone op needs no record, and its old number may now be another's."""
        if len(self.members) > 1:
            self.record(number)
        else:
            self.last.attributes.pop(GROUP, None)
            self.last.attributes.pop(AXES, None)

    def is_consistent(self) -> bool:
        """Whether every member can run on a tile with only the others' tiles of the same task."""
        if len({len(axes) for axes in self.members.values()}) > 1:
            return False
        if not all(map(self._reads_own_tiles, self.members)) or not self._sizes_agree():
            return False
        assert self.last.block
        users = (use.op.ancestor_in(self.last.block) for r in self.escaping() for use in r.uses)
        return not any(
            user and user not in self.members and user.is_before(self.last) for user in users
        )

    def _reads_own_tiles(self, op: linalg.Generic) -> bool:
        axes, cuttable = self.members[op], nests.cuttable_parallel_loops(op)
        if len(set(axes)) < len(axes) or not set(axes) <= set(cuttable):
            return False
        if any(value.owner in self.members for value in op.captures()):
            return False
        for use in op.slots:
            if isinstance(producer := use.value.owner, linalg.Generic) and producer in self.members:
                shared = shared_loops(op, use.index)
                if tuple(shared.get(loop) for loop in self.members[producer]) != axes:
                    return False
        return True

    def _sizes_agree(self) -> bool:
        """Whether each axis has one size: by the types, or because results link all the members."""
        sizes = {tuple(nests.loop_sizes(op)[i] for i in axes) for op, axes in self.members.items()}
        if len(sizes) == 1 and DYNAMIC not in sizes.pop():
            return True

        def linked(op: Operation) -> list[Operation]:
            producers = [value.producer for value in op.operands if value.producer]
            users = [user for value in op.values for user in value.users]
            return [each for each in (*producers, *users) if each in self.members]

        return len(postorder([self.last], linked, set[Operation]())) == len(self.members)


def shared_loops(op: linalg.Generic, operand: int) -> Mapping[int, int]:
    """For the loops of an operand's producer, the loop of `op` that walks the same elements."""
    value = op.slots[operand].value
    producer = value.owner
    assert isinstance(producer, linalg.Generic)
    return _shared_loops(producer.maps[len(producer.inputs) + value.index], op.maps[operand])


@lru_cache(4096)
def _shared_loops(write: AffineMap, reading: AffineMap) -> Mapping[int, int]:
    written, read = write.results, reading.results
    return {
        mine.position: theirs.position
        for mine, theirs in zip(written, read, strict=True)
        if isinstance(mine, Dim)
        and isinstance(theirs, Dim)
        and sum(theirs.position in expr.dims for expr in read) == 1
    }


def host_blocks(root: Operation) -> list[Block]:
    """The blocks with generic ops that one thread runs, and that may so start tasks."""
    inner = (scf.Forall, gpu.Launch, gpu.Module, linalg.Structured)
    blocks = dict.fromkeys(op.block for op in root.find(linalg.Generic) if op.block)
    return [
        block
        for block in blocks
        if block.first and not any(isinstance(op, inner) for op in block.first.ancestors())
    ]


def recorded_groups(block: Block) -> list[Group]:
    """A block's regular generic ops, in their groups. One that is in none is alone in its own."""
    groups: dict[object, Group] = {}
    for op in block:
        if isinstance(op, linalg.Generic) and nests.is_regular(op):
            number, axes = op.attributes.get(GROUP), op.attributes.get(AXES)
            if number and isinstance(axes, DenseArrayAttr):
                groups.setdefault(number, Group({})).members[op] = axes.values
            else:
                groups[op] = Group.of(op)
    # Another pass may have run since the groups were recorded, so they are checked.
    return [
        each
        for group in groups.values()
        for each in ([group] if group.is_consistent() else map(Group.of, group.members))
    ]
