"""Shrink a program, with its inputs, for as long as it keeps failing.

`edits` lists ways to make a program smaller, without regard for what it means. Each is tried at all
of its places at once, then at halves and quarters of them, and so on down to single places. So a
model of thousands of ops loses most of them in a few dozen trials. `failures` says what may count
as failing, and `isolation` lets a trial crash or hang.
"""

from collections.abc import Callable

from terrace.errors import Error
from terrace.ir.rewrite import is_dead
from terrace.ir.verifier import verify
from terrace.reduce.case import Case
from terrace.reduce.edits import EDITS, Edit, evaluate_values
from terrace.reduce.sizes import resizings

__all__ = ["Case", "shrink"]


def shrink(
    case: Case,
    fails: Callable[[Case], bool],
    keep: Callable[[Case], None] = lambda _: None,
    timeout: float = 60,
) -> Case:
    """A case that no single edit makes smaller without `fails` turning false.

    `fails` sees only valid modules, and must leave them as they are. `keep` is shown each case that
    is the smallest so far. The interpreter gets `timeout` seconds to find the program's values.
    """
    search = _Search(case, fails, keep)
    before = None
    while before != search.best.size:
        before = search.best.size
        for edit in EDITS:
            if edit.needs_values:
                evaluate_values(search.best, timeout)
            search.bisect(edit)
        if before == search.best.size:  # With few ops left, few sizes must agree.
            search.resize()
    return search.best


class _Search:
    def __init__(
        self, case: Case, fails: Callable[[Case], bool], keep: Callable[[Case], None]
    ) -> None:
        self.best, self.fails, self.keep = case.copy(), fails, keep
        self.rejected: set[bytes] = set()

    def bisect(self, edit: Edit) -> None:
        count = len(edit.changes(self.best))
        while count:
            start = 0
            while start < len(edit.changes(self.best)):
                if not self.attempt(self.edited(edit, slice(start, start + count))):
                    start += count
            count //= 2

    def edited(self, edit: Edit, places: slice) -> Case:
        """The best case after some changes, without the ops that those leave unused."""
        case = self.best.copy()
        were_dead = {op for op in case.module.walk() if is_dead(op)}  # These may be the cause.
        for change in edit.changes(case)[places]:
            change()
        for op in reversed(case.module.walk()[1:]):
            if op.block and op not in were_dead and is_dead(op):
                op.erase()
        return case

    def resize(self) -> None:
        while any(map(self.attempt, resizings(self.best))):
            pass

    def attempt(self, case: Case) -> bool:
        if case.size >= self.best.size:
            return False
        try:
            verify(case.module)
        except Error:
            return False
        if (digest := case.digest()) in self.rejected or not self.fails(case):
            self.rejected.add(digest)
            return False
        self.best = case
        self.keep(case)
        return True
