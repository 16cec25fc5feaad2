"""Fuse simplified generic ops, so that few intermediate tensors reach memory.

First, elementwise ops move into their consumers' bodies. Then what is left is put into groups: a
contraction or some reductions, with the elementwise ops round them, which share their outer loops.
Groups are only recorded, as `schedule.groups` describes. No result changes.

    %p = matmul(%x, %w)                 %p = matmul(%x, %w)       {terrace.group = 0}
    %s = add(%p, %bias)         =>      %y = relu(add(%p, %bias)) {terrace.group = 0}
    %y = relu(%s)
"""

from terrace.analysis import nests
from terrace.dialects import linalg, tensor
from terrace.dialects.builtin import Module
from terrace.dialects.mixed import Sliced
from terrace.ir import Builder
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import Rules, rewrite
from terrace.transforms.fuse.grouping import find_groups
from terrace.transforms.fuse.producers import INLINE, MERGE, SPLIT, inline_producers
from terrace.transforms.fuse.tables import tabulate
from terrace.transforms.schedule.groups import Group, host_blocks
from terrace.transforms.simplify import TIDY
from terrace.transforms.simplify.constants import CONSTANTS
from terrace.transforms.simplify.reshapes import RESHAPES
from terrace.transforms.structured import build, loops


@define_pass("fuse")
def fuse(module: Module, options: NoOptions, context: Context) -> None:
    """Inline elementwise ops into their consumers, and group ops that can share tiles."""
    # Consumers first, so that each op of a chain is copied once.
    for op in reversed(module.find(linalg.Generic)):
        if op.block:
            inline_producers(op, Builder.before(op))
    # Splitting and merging undo each other, so they never run together.
    rewrite(module, Rules(TIDY, INLINE, SPLIT))
    for op in module.find(linalg.Generic):
        tabulate(op)
    rewrite(module, Rules(TIDY, INLINE, MERGE))
    for op in module.find(linalg.Generic):
        _unshare_fill(op)
    for block in host_blocks(module):
        for number, group in enumerate(find_groups(block, context)):
            group.renumber(number)
            if len(group.members) == 1:
                _lengthen_loops(group)
    rewrite(module, Rules(RESHAPES, CONSTANTS))


def _unshare_fill(op: linalg.Generic) -> None:
    """Give each user of a fill its own. Once in a function, a fill could only be copied."""
    if op.inputs or not nests.only_moves(op) or not isinstance(op.outputs[0].owner, tensor.Empty):
        return
    result = op.results[0]
    for use in list(result.uses):
        if len(result.uses) > 1 and not isinstance(use.op, Sliced) and use.op.block is op.block:
            b = Builder.before(use.op)
            use.set(b.add(op.clone({op.outputs[0]: build.empty_like(b, result)})).results[0])


def _lengthen_loops(group: Group) -> None:
    """An op that shares its loops with no other may as well have few and long ones."""
    op = group.last
    if not nests.is_contraction(op) and (runs := loops.mergeable_runs(op)):
        op.replace(loops.merge_loops(op, Builder.before(op), runs))
