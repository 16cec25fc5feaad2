"""Cases for which the compiler takes small tensors to be large.

The interpreter takes a step for each term of a sum, so a program with several sums that are long
enough to split takes it seconds. With lower thresholds, short sums go the same way.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

from generated.case import Case

_THRESHOLDS = {
    "fuse.grouping.ONE_TASK": 64,
    "layout.contractions.ONE_TASK": 64,
    "schedule.blocks._LONG_SUM": 32,
    "schedule.blocks._SUBTOTAL": 8,
    "schedule.tasks.ONE_TASK": 64,
    "softmax.masks._FEWEST_COLUMNS": 8,
    "split_reductions.ONE_TASK": 64,
    "split_reductions._FEW_COLUMNS": 16,
    "split_reductions._SHORTEST_PART": 4,
}


@contextmanager
def _lower_thresholds():
    with ExitStack() as patches:
        for name, value in _THRESHOLDS.items():
            patches.enter_context(mock.patch(f"terrace.transforms.{name}", value))
        yield


class Miniature(Case):
    def prepared(self, target="cpu", **options):
        compilation = super().prepared(target, **options)
        compilation.lower = _lower_thresholds()(compilation.lower)
        return compilation
