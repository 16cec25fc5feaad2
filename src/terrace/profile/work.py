"""How much each group of ops computes and moves, counted before tiling hides it.

An operation is one arithmetic op on one number: a multiply-add is two, `exp` is one, and casts,
comparisons and selections are none. The bytes are those that no schedule can avoid: each element
that the group reads from outside, and each that it returns, once.
"""

import math
from typing import NamedTuple

from terrace.analysis import nests
from terrace.dialects import func, linalg, tensor
from terrace.errors import Location
from terrace.ir import AnyValue, Operation
from terrace.ir.pipeline import Observer, Step
from terrace.ir.types import DYNAMIC, RankedTensorType, dtype_of

_ARITHMETIC = "add", "sub", "mul", "div", "rem", "neg", "max", "min"


class Work(NamedTuple):
    """Of one call of a group. `operations` and `bytes` are None if a size is dynamic."""

    operations: int | None
    bytes: int | None
    loops: tuple[int, ...]
    """The trip counts of its largest op."""
    locations: list[Location]


class WorkCounter(Observer):
    """Collects the work of each function that `--lay-out` makes, by its name."""

    def __init__(self) -> None:
        self.work: dict[str, Work] = {}
        self._written: set[func.Func] = set()

    def before(self, step: Step, module: Operation) -> None:
        if step.name == "lay-out":
            self._written = set(module.find(func.Func))

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        if step.name == "lay-out":
            made = [op for op in module.find(func.Func) if op not in self._written]
            self.work = {op.sym_name: _count(op) for op in made}


def _count(group: func.Func) -> Work:
    sizes = {op: nests.loop_sizes(op) for op in group.find(linalg.Generic)}
    ops = sorted(sizes, key=lambda op: -nests.nominal_count(sizes[op]))
    locations = list(dict.fromkeys(op.location for op in ops))
    types = [value.type for op in group.walk() for value in op.operands]
    if any(DYNAMIC in type.shape for type in types if isinstance(type, RankedTensorType)):
        return Work(None, None, sizes[ops[0]], locations)
    operations = sum(math.prod(sizes[op]) * sum(map(_computes, op.walk())) for op in ops)
    read: dict[AnyValue, int] = {}
    written = 0
    for op in ops:
        for access, element in zip(nests.accesses(op), op.body.entry.arguments, strict=True):
            if element.uses:
                touched = math.prod(sizes[op][loop] for loop in access.map.used_dims)
                read[access.value] = max(read.get(access.value, 0), touched)
        for gather in op.find(tensor.Extract):
            read[gather.operands[0]] = read.get(gather.operands[0], 0) + math.prod(sizes[op])
        for result in op.results:
            if any(isinstance(user, func.Return | tensor.InsertSlice) for user in result.users):
                written += _bytes(result, math.prod(sizes[op]))
    moved = sum(_bytes(value, count) for value, count in read.items() if _is_outer(value))
    return Work(operations, moved + written, sizes[ops[0]], locations)


def _computes(op: Operation) -> bool:
    dialect, _, name = op.name.partition(".")
    if dialect != "math" and not (dialect == "arith" and name.startswith(_ARITHMETIC)):
        return False
    return str(op.values[0].type) != "index"


def _is_outer(value: AnyValue) -> bool:
    """Whether this is an argument of the group, or a view of one."""
    while (op := value.producer) and op.operands and not isinstance(op, linalg.Structured):
        value = op.operands[0]
    return op is None


def _bytes(value: AnyValue, most_elements: int) -> int:
    if not isinstance(type := value.type, RankedTensorType):
        return 0
    return min(math.prod(type.shape), most_elements) * dtype_of(type.element).itemsize
