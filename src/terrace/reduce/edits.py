"""The ways to remove ops from a case.

An edit lists the changes that it could make. Any run of neighbours among them may be made, in their
order. The result need not be valid: the search verifies it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from terrace.comparison import Array
from terrace.dialects import arith, func, tensor
from terrace.dialects.mixed import mix
from terrace.errors import Error
from terrace.interpreter import evaluate
from terrace.ir import AnyValue, Block, Builder, Operation, Trait
from terrace.ir.attributes import DenseElements, Elements, scalar_attr
from terrace.ir.symbols import references, symbol_name
from terrace.ir.types import (
    FloatType,
    IndexType,
    IntegerType,
    RankedTensorType,
    VectorType,
    dtype_of,
)
from terrace.reduce.case import Case
from terrace.reduce.isolation import isolated

Change = Callable[[], None]


class Edit(NamedTuple):
    changes: Callable[[Case], list[Change]]
    needs_values: bool = False


def _statements(case: Case) -> list[Operation]:
    """The ops that stand directly in the entry's first block, without its terminator."""
    return list(case.entry.body.entry)[:-1] if case.entry else []


def _all_ops(case: Case) -> list[Operation]:
    """From last to first, since users must go before what they use."""
    return [op for op in reversed(case.module.walk()[1:]) if Trait.TERMINATOR not in op.traits]


def _is_data(value: AnyValue) -> bool:
    """Whether a value is worth passing in or out. Sizes and plain constants read better inside."""
    if isinstance(value.type, RankedTensorType):
        return not isinstance(value.producer, tensor.Empty)
    is_number = isinstance(value.type, FloatType | IntegerType)
    return is_number and not isinstance(value.producer, arith.Constant)


def _set_results(case: Case, exit: func.Return, results: list[AnyValue]) -> None:
    exit.set_operands(results, [len(results)])
    case.update_type()


def _drop_results(case: Case) -> list[Change]:
    if not (exit := case.exit):
        return []

    def drop(value: AnyValue) -> None:
        _set_results(case, exit, [other for other in exit.operands if other is not value])

    return [partial(drop, value) for value in exit.operands]


def _stop_early(case: Case) -> list[Change]:
    """Return what an op was given, in place of what it gave."""
    if not (exit := case.exit):
        return []

    def peel(op: Operation) -> None:
        if all(user is exit for value in op.values for user in value.users):
            given = [v for v in (*op.operands, *op.captures()) if v.producer and _is_data(v)]
            kept = [value for value in exit.operands if value.producer is not op]
            _set_results(case, exit, list(dict.fromkeys([*kept, *given])))
            op.erase()

    return [partial(peel, op) for op in reversed(_statements(case))]


def _start_late(case: Case) -> list[Change]:
    """Take what an op gave as a new argument."""

    def cut(value: AnyValue) -> None:
        assert case.entry
        argument = case.entry.body.entry.add_argument(value.type)
        case.values[argument] = case.values[value]
        value.replace_uses(argument)
        case.update_type()

    values = (value for op in _statements(case) for value in op.values)
    return [partial(cut, v) for v in values if v.uses and v in case.values and _is_data(v)]


def evaluate_values(case: Case, timeout: float) -> None:
    """Give `case.values` the result of each statement that the interpreter can run alone."""
    statements = _statements(case)

    def run() -> Iterator[list[Array]]:
        known = dict(zip(case.parameters, case.arguments, strict=True))
        for op in statements:
            results: list[Array] = []
            if all(value in known for value in op.operands):
                with suppress(Error):
                    results = _results(op, known)
            known.update(zip(op.values, results, strict=False))
            yield results

    for op, results in zip(statements, isolated(run, timeout).reports, strict=False):
        case.values.update(zip(op.values, results, strict=False))


def _results(op: Operation, known: dict[AnyValue, Array]) -> list[Array]:
    if isinstance(op, tensor.Empty):
        sizes = mix(op.result.type.shape, op.operands)
        shape = [size if isinstance(size, int) else int(known[size]) for size in sizes]
        return [np.zeros(shape, dtype_of(op.result.type.element))]
    kinds = RankedTensorType | FloatType | IntegerType | IndexType
    if all(isinstance(value.type, kinds) for value in (*op.operands, *op.captures(), *op.values)):
        return evaluate(op, [known[value] for value in op.operands], known)
    return []


def _drop_arguments(case: Case) -> list[Change]:
    def drop(value: AnyValue) -> None:
        assert isinstance(value.owner, Block)
        value.owner.erase_argument(value.index)
        case.update_type()

    return [partial(drop, value) for value in case.parameters if not value.uses]


def _erase(case: Case) -> list[Change]:
    """Delete ops whose results nothing uses, whatever their effects, and unused symbols."""
    used = {name for op in case.module.walk() for path in references(op) for name in path}
    return [
        op.erase
        for op in _all_ops(case)
        if op is not case.entry
        and symbol_name(op) not in used
        and not any(value.uses for value in op.values)
    ]


def _stand_ins(op: Operation, result: AnyValue) -> list[AnyValue]:
    """The op's operands of the result's type, and then such arguments of the blocks round it."""
    blocks = [outer.block for outer in (op, *op.ancestors()) if outer.block]
    values = [*op.operands, *(argument for block in blocks for argument in block.arguments)]
    return [value for value in dict.fromkeys(values) if value.type is result.type]


def _bypass(choice: int, case: Case) -> list[Change]:
    """Give the users of a result an earlier value."""

    def bypass(op: Operation, result: AnyValue) -> None:
        for value in _stand_ins(op, result)[choice : choice + 1]:
            result.replace_uses(value)
            if not any(value.uses for value in op.values):
                op.erase()

    pairs = ((op, result) for op in _all_ops(case) for result in op.values if result.uses)
    return [partial(bypass, *pair) for pair in pairs if len(_stand_ins(*pair)) > choice]


def _unwrap(region: int, case: Case) -> list[Change]:
    """Replace a call by its callee's body, or a loop or a branch by one run of a region."""
    functions = {op.sym_name: op for op in case.module.find(func.Func)}

    def unwrap(op: Operation, block: Block) -> None:
        if not op.block or not block.last:
            return
        # In order, each argument takes the next operand of its type: a loop's start, say.
        spare, given = op.operands, list[AnyValue]()
        for argument in block.arguments:
            if not (fitting := [value for value in spare if value.type is argument.type]):
                return
            given.append(fitting[0])
            spare.remove(fitting[0])
        if [v.type for v in block.last.operands] == [v.type for v in op.values]:
            op.replace(Builder.before(op).inline(block, given))

    changes: list[Change] = []
    for op in _all_ops(case):
        owner = functions.get(op.callee, op) if isinstance(op, func.Call) else op
        if symbol_name(op) is None and region < len(owner.regions) and owner not in op.ancestors():
            blocks = owner.regions[region].blocks
            changes += [partial(unwrap, op, blocks[0])] if len(blocks) == 1 else []
    return changes


def _make_constant(case: Case) -> list[Change]:
    """Replace a number, a tensor of known shape or any constant by ones."""

    def replace(op: Operation, result: AnyValue) -> None:
        with suppress(Error):  # Not every type has constants.
            if isinstance(type := result.type, RankedTensorType | VectorType):
                ones = DenseElements(type, np.ones((), dtype_of(type.element)))
            else:
                ones = scalar_attr(1, type)
            result.replace_uses(Builder.before(op).add(arith.Constant.of(ones)).result)

    def suits(op: Operation, result: AnyValue) -> bool:
        if isinstance(op, arith.Constant):
            return isinstance(op.value, Elements) and op.value.splat is None
        if isinstance(result.type, RankedTensorType):
            return result.type.is_static and bool(op.slots)
        return isinstance(result.type, FloatType | IntegerType | IndexType)

    pairs = ((op, result) for op in _all_ops(case) for result in op.values if result.uses)
    return [partial(replace, *pair) for pair in pairs if suits(*pair)]


EDITS = (
    Edit(_drop_results),
    Edit(_stop_early),
    Edit(_drop_results),
    Edit(_start_late, needs_values=True),
    Edit(_erase),
    *(Edit(partial(_unwrap, region)) for region in range(2)),
    *(Edit(partial(_bypass, choice)) for choice in range(2)),
    Edit(_make_constant),
    Edit(_drop_arguments),
)
"""Those that remove the most come first."""
