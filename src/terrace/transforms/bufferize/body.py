"""A function laid out for the analysis: its ops in order, their accesses, and its flows."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from terrace.dialects import builtin, func
from terrace.ir import AnyValue, Block, Operation, Region, Use
from terrace.ir.dominance import reverse_postorder, successors
from terrace.ir.graphs import postorder
from terrace.transforms.bufferize.branches import Nested, nest
from terrace.transforms.bufferize.extents import Extents
from terrace.transforms.bufferize.model import WRITE, Access, Model, Origin, tensors

ModelOf = Callable[[Operation], Model[Any] | None]


class Body:
    """Positions grow along every path through a function, except where a loop goes round."""

    def __init__(self, owner: Operation, model_of: ModelOf) -> None:
        self.owner = owner
        self.ops: list[Operation] = []
        """Those that touch tensors."""
        self.blocks: dict[Region, list[Nested]] = {}
        self.position: dict[Operation | Block, int] = {}
        self.scope: dict[Block, int] = {}
        """Where the innermost loop round a block starts; what is born later is new in each trip."""
        self.models: dict[Operation, Model[Any]] = {}
        self.accesses: dict[Operation, list[Access]] = {}
        self.origins: dict[AnyValue, Origin] = {}
        self.targets: dict[Use, list[AnyValue]] = {}
        self.incoming: dict[AnyValue, list[Use]] = {}
        self.extents = Extents()
        self._model_of, self._clock = model_of, 0
        self._tangled: set[Block] = set()
        self._reach: dict[Region, dict[Block, int]] = {}
        for region in owner.regions:
            self._lay_out(region, 0)
        self.carried = {
            target
            for target, uses in self.incoming.items()
            if target.owner in self._tangled or any(self.goes_back(use, target) for use in uses)
        }
        """The block arguments that a loop hands from one trip to the next."""
        self.exclusive = self._written_in_loops()
        """The carried ones that the loop may write, and so needs to itself."""

    def _tick(self, what: Operation | Block) -> int:
        self._clock += 2
        self.position[what] = self._clock
        return self._clock

    def _lay_out(self, region: Region, scope: int) -> None:
        self.blocks[region] = nest(reverse_postorder(region))
        for block, header, tangled in self.blocks[region]:
            self._tick(block)
            self.scope[block] = self.position[header] - 1 if header else scope
            if tangled:
                self._tangled.add(block)
            for op in block:
                if not isinstance(op, func.Func | builtin.Module):
                    self._add(op, self.scope[block])

    def _add(self, op: Operation, scope: int) -> None:
        position = self._tick(op)
        self.extents.define(op)
        model = self._model_of(op)
        if model:
            self.ops.append(op)
            self.models[op] = model
            for use, target in model.flows(op):
                if use.op is op or use.op.block in reverse_postorder(_region_of(use.op)):
                    self.targets.setdefault(use, []).append(target)
                    self.incoming.setdefault(target, []).append(use)
            self.accesses[op] = [a for a in model.accesses(op) if a.use not in self.targets]
            self.origins.update((value, model.origin(op, value)) for value in tensors(op.values))
            self._measure(op)
        for region in op.regions:
            self._lay_out(region, scope if model and not model.repeats else position)

    def _measure(self, op: Operation) -> None:
        extents = self.extents
        for access in self.accesses[op]:
            for same in None if access.reshapes else access.same_buffer, access.inside:
                if same:
                    extents.set_shape(same, extents.shape(access.use.value))
        for value in tensors(op.values):
            if sizes := self.origins[value].sizes:
                extents.set_shape(value, [extents.index(size) for size in sizes])

    def goes_back(self, use: Use, target: AnyValue) -> bool:
        owner = target.owner
        return isinstance(owner, Block) and self.position[use.op] > self.position[owner]

    def _written_in_loops(self) -> set[AnyValue]:
        """Follow each write back through views and flows.

        A carried tensor that this misses is read-only in its loop, which is safe.
        """
        sources: dict[AnyValue, list[AnyValue]] = {}
        pending: list[AnyValue] = []
        for access in (each for accesses in self.accesses.values() for each in accesses):
            if WRITE in access.mode:
                pending.append(access.use.value)
            for result in access.same_buffer, access.view, *access.may_share:
                if result:
                    sources.setdefault(result, []).append(access.use.value)
        for target, uses in self.incoming.items():
            loop = target.producer
            if loop and loop.regions and self.models[loop].repeats:
                uses = [use for use in uses if use.op is loop]
            sources.setdefault(target, []).extend(use.value for use in uses)
        reached = postorder(pending, lambda value: sources.get(value, ()), set())
        return {v for v in self.carried.intersection(reached) if v.owner not in self._tangled}

    def may_follow(self, first: Operation, second: Operation) -> bool:
        """Whether an op with a later position can run after `first` in the same trip."""
        if first.block is second.block:
            return True
        mine = {_region_of(op): op for op in self._outwards(first)}
        holders = {region.parent for region in mine}
        for op in self._outwards(second):
            region = _region_of(op)
            if region in mine:
                return self._reaches(mine[region].block, op.block)
            if region.parent and region.parent in holders:  # In different regions of one op.
                model = self.models.get(region.parent)
                return model is None or model.repeats
        return True

    def _outwards(self, op: Operation | None) -> Iterable[Operation]:
        while op and op is not self.owner:
            yield op
            op = op.parent

    def _reaches(self, start: Block | None, end: Block | None) -> bool:
        assert start and end and start.region
        if start is end or self._tangled:
            return True
        if start.region not in self._reach:
            reach = self._reach[start.region] = {}
            for bit, (block, *_) in enumerate(reversed(self.blocks[start.region])):
                later = (reach.get(target, 0) for target in successors(block))
                reach[block] = reduce(int.__or__, later, 1 << bit)
        reach = self._reach[start.region]
        return reach[start] & reach[end] == reach[end]


def _region_of(op: Operation) -> Region:
    assert op.block and op.block.region
    return op.block.region
