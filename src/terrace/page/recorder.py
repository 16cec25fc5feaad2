"""Watching a compilation, and keeping what the page shows of it."""

from typing import NamedTuple

from terrace.backends.binary import compile_kernels
from terrace.dialects import func, gpu
from terrace.errors import InputError
from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Step
from terrace.page.listing import Listing, SourceLines, listing
from terrace.transforms.layout import lay_out
from terrace.transforms.schedule.groups import host_blocks, recorded_groups


class Stage(NamedTuple):
    name: str
    summary: str
    listing: Listing | None
    """None if the pass changed nothing."""


class Recorder(Observer):
    def __init__(self, module: Operation) -> None:
        """`module` is as the parser left it."""
        self.lines = SourceLines(module)
        self.extents = self.lines.extents(module)
        self._latest = listing(module, self.lines)
        self.stages = [Stage("parse", "The program as it was read.", self._latest)]
        self.kernels: dict[str, Listing] = {}
        self.twins: dict[int, list[int]] = {}
        """Equal layers share the function of the first: a later one's lines, and that one's."""
        self._groups: dict[int, tuple[int, ...]] = {}

    def before(self, step: Step, module: Operation) -> None:
        if step.pass_ is lay_out:
            for group in (g for block in host_blocks(module) for g in recorded_groups(block)):
                lines = [self.lines.number(op.location) for m in group.members for op in m.walk()]
                heads = (self.lines.number(member.location) for member in group.members)
                self._groups.update(dict.fromkeys(heads, tuple(lines)))

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        if step.pass_ is compile_kernels:
            return  # What it makes is shown with each kernel.
        now = listing(module, self.lines)
        summary = (step.pass_.run.__doc__ or "").partition("\n")[0]
        self.stages.append(Stage(step.name, summary, None if now == self._latest else now))
        self._latest = now
        self.kernels = {op.sym_name: listing(op, self.lines) for op in module.find(gpu.Module)}
        if step.pass_ is lay_out:
            self._pair_equal_groups(module)

    def text_after(self, name: str) -> str:
        """The IR after the last run of a pass."""
        names = [stage.name for stage in self.stages]
        if name not in names:
            fix = f"choose one of {', '.join(dict.fromkeys(names))}"
            raise InputError(f"there is no IR after a pass {name!r} for this target", fix=fix)
        so_far = self.stages[: len(names) - names[::-1].index(name)]
        return next(stage.listing.text for stage in reversed(so_far) if stage.listing)

    def _pair_equal_groups(self, module: Operation) -> None:
        """A group's call has a member's location, and follows those that pack its operands."""
        calls = (
            (self._groups.get(self.lines.number(c.location)), c) for c in module.find(func.Call)
        )
        callees = {group: call.callee for group, call in calls if group}
        firsts: dict[str, tuple[int, ...]] = {}
        pairs: set[tuple[int, int]] = set()
        for lines, callee in callees.items():
            first = firsts.setdefault(callee, lines)
            if len(first) == len(lines):
                pairs.update(zip(lines, first, strict=True))
            else:  # They became equal only as they were laid out.
                pairs.update((line, twin) for line in set(lines) for twin in set(first))
        for line, twin in sorted(pairs):
            if line != twin:
                self.twins.setdefault(line, []).append(twin)
