"""A block argument that is one of a few known buffers becomes a number that says which.

A number can be kept for each thread across a barrier, as a loop that swaps two buffers needs.
"""

from collections.abc import Sequence

from terrace.dialects import arith, cf
from terrace.ir import AnyValue, Block, Builder, Use
from terrace.ir.dominance import Dominance
from terrace.ir.types import INDEX, BufferType, Type


def number_buffers(blocks: Sequence[Block]) -> None:
    """Do so for each type of which all block arguments allow it."""
    incoming: dict[AnyValue, list[Use]] = {}
    for block in blocks:
        match end := block.terminator:
            case cf.Branch():
                edges = [(end.dest, end.slots)]
            case cf.CondBranch():
                edges = [
                    (end.true_dest, end.uses(cf.CondBranch.true_operands)),
                    (end.false_dest, end.uses(cf.CondBranch.false_operands)),
                ]
            case _ if any(target.arguments for target in end.successors):
                return
            case _:
                edges = []
        for target, uses in edges:
            for argument, use in zip(target.arguments, uses, strict=True):
                if isinstance(argument.type, BufferType):
                    incoming.setdefault(argument, []).append(use)

    by_type: dict[Type, dict[AnyValue, list[AnyValue]]] = {}
    for argument in incoming:
        by_type.setdefault(argument.type, {})[argument] = _candidates(argument, incoming)
    dominance = Dominance()
    for choices in by_type.values():
        if all(
            found and all(_is_fixed_at(buffer, argument, dominance) for buffer in found)
            for argument, found in choices.items()
        ):
            _rewrite(choices, incoming)


def _candidates(argument: AnyValue, incoming: dict[AnyValue, list[Use]]) -> list[AnyValue]:
    values = [argument]
    for value in values:
        sources = dict.fromkeys(use.value for use in incoming.get(value, ()))
        values += [source for source in sources if source not in values]
    return [value for value in values if value not in incoming]


def _is_fixed_at(buffer: AnyValue, argument: AnyValue, dominance: Dominance) -> bool:
    """Whether `buffer` has been defined exactly once whenever the argument's block runs."""
    home, there = buffer.block, argument.block
    assert home and there
    if home.region is not there.region:
        return True
    later = list(home.terminator.successors)
    for block in later:
        later += [target for target in block.terminator.successors if target not in later]
    return home not in later and home is not there and dominance.block_dominates(home, there)


def _rewrite(choices: dict[AnyValue, list[AnyValue]], incoming: dict[AnyValue, list[Use]]) -> None:
    buffers = list(dict.fromkeys(buffer for found in choices.values() for buffer in found))
    passed = {use: None for argument in choices for use in incoming[argument]}
    for use in passed:
        if use.value not in choices:
            use.set(arith.constant(Builder.before(use.op), buffers.index(use.value)))
    for argument, (chosen, *others) in choices.items():
        assert argument.block
        b = Builder(argument.block, argument.block.first, argument.location)
        uses = [use for use in argument.uses if use not in passed]
        argument.retype(INDEX)
        for buffer in others:
            number = arith.constant(b, buffers.index(buffer))
            is_it = b.add(arith.CmpI("eq", argument, number)).result
            chosen = b.add(arith.Select(is_it, buffer, chosen)).result
        for use in uses:
            use.set(chosen)
