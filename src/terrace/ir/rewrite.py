"""The one rewrite driver: it applies rules, and deletes dead ops, until nothing changes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Literal, TypeVar

from terrace.errors import CompilerBugError
from terrace.ir.builder import Builder
from terrace.ir.core import AnyValue, Block, Effects, Operation, OpT, Trait, Value

Outcome = AnyValue | Sequence[AnyValue] | Literal[True] | None
"""What replaces the op's results; True if the rule changed or erased it; None if untouched."""
Rule = Callable[[Any, Builder], Outcome]
RuleT = TypeVar("RuleT", bound=Rule)

_REWRITES_PER_OP = 200
_UNSEEN = Effects.PARTIAL | Effects.READ | Effects.ALLOCATE


class Rules:
    """Rewrites by op class, tried in order of definition. A rule for a base class serves all."""

    def __init__(self, *included: "Rules") -> None:
        self._included = included
        self._rules: list[tuple[type[Operation], Rule]] = []

    def rule(self, *kinds: type[OpT]) -> Callable[[RuleT], RuleT]:
        """Register a function of an op and a builder that inserts just before it."""

        def register(rule: RuleT) -> RuleT:
            self._rules += ((kind, rule) for kind in kinds)
            return rule

        return register

    def matching(self, kind: type[Operation]) -> list[Rule]:
        own = [rule for base, rule in self._rules if issubclass(kind, base)]
        return [rule for rules in self._included for rule in rules.matching(kind)] + own


def is_dead(op: Operation) -> bool:
    """Whether erasing `op` could change nothing that anybody sees."""
    for value in op.values:
        if value.uses:
            return False
    return (
        Trait.TERMINATOR not in op.traits
        and "sym_name" not in op.properties
        and op.all_effects() in _UNSEEN
    )


def erase_dead(root: Operation) -> None:
    for op in reversed(root.walk()[1:]):
        if op.block and is_dead(op):
            op.erase()


def rewrite(root: Operation, rules: Rules) -> bool:
    """Rewrite the ops inside `root` to a fixed point, and tell whether anything changed."""
    pending = dict.fromkeys(reversed(root.walk()[1:]))  # A stack without repeats.
    known, reached_far = set(pending), False
    budget = _REWRITES_PER_OP * (len(pending) + 1)
    matching, changed = cache(rules.matching), False

    def revisit(ops: Iterable[Operation | None]) -> None:
        for op in ops:
            if op is not None and op is not root:
                pending.setdefault(op)

    while pending or reached_far:
        if not pending:
            revisit(reversed(root.walk()))
            reached_far = False
            continue
        op, _ = pending.popitem()
        if (block := op.block) is None:
            continue
        dead, offered = is_dead(op), matching(type(op))
        if not dead and not offered:
            continue
        used = [use.value for inner in (op.walk() if op.regions else (op,)) for use in inner.slots]
        previous, following, b = op.previous, op.next, Builder(block, op, op.location)
        outcome: Outcome = None
        for rule in () if dead else offered:
            if (outcome := rule(op, b)) is not None:
                if (budget := budget - 1) < 0:
                    raise op.error(f"is rewritten for ever by {rule}", kind=CompilerBugError)
                break
        if not dead and outcome is None:
            continue
        changed = True
        revisit([block.parent, *[use.op for value in op.values for use in value.uses]])
        if dead:
            op.erase()
        elif outcome is not None and outcome is not True:
            op.replace([outcome] if isinstance(outcome, Value) else outcome)
        # A rule that erased a neighbour changed more than its op, so all get another turn later.
        reached_far |= _has_left(previous, block) or _has_left(following, block)
        for new in () if dead else _between(block, previous, op, following, known):
            revisit(reversed(inside := new.walk()))
            known.update(inside)
        # An operand may now be dead, or have one user left that can absorb it.
        if lonely := [value for value in used if len(value.uses) <= 1]:
            revisit([use.op for value in lonely for use in value.uses])
            revisit([value.producer for value in lonely])
    return changed


def _has_left(op: Operation | None, block: Block) -> bool:
    return op is not None and op.block is not block


def _between(
    block: Block,
    previous: Operation | None,
    op: Operation,
    following: Operation | None,
    known: set[Operation],
) -> Iterator[Operation]:
    """From last to first, the ops between `op`'s old neighbours: those that a rule added.

    If the rule erased a neighbour, the next known op takes its place. To go on to the end of the
    block instead would make each such rewrite cost as much as the whole program.
    """
    lost_start, lost_end = _has_left(previous, block), _has_left(following, block)
    new = following.previous if following and not lost_end else block.last
    if lost_end and (anchor := next((o for o in (op, previous) if o and o.block is block), None)):
        new = anchor
        while new.next and new.next not in known:
            new = new.next
    is_placed = not lost_end or op.block is block
    while new is not None and new is not previous:
        is_last = lost_start and is_placed and new is not op and new in known
        yield new
        if is_last:
            return
        new = new.previous


def rewrite_once(root: Operation, rules: Rules) -> None:
    """Offer each op that is now inside `root` to the rules, inner ones first, and only once."""
    matching = cache(rules.matching)
    wanted = [op for op in root.walk()[1:] if matching(type(op))]
    for op in sorted(wanted, key=lambda op: -len(list(op.ancestors()))):
        for rule in matching(type(op)):
            if (outcome := rule(op, Builder.before(op))) is not None:
                if outcome is not True:
                    op.replace([outcome] if isinstance(outcome, Value) else outcome)
                break
