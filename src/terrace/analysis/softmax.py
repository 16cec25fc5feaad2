"""Recognising a softmax among fused generic ops, by their maps and bodies."""

import math
from typing import NamedTuple

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.dialects import arith, linalg
from terrace.ir import AnyValue
from terrace.ir.affine import AffineMap


class Softmax(NamedTuple):
    """`divide(exp(subtract(x, top)), total)`. The four generic ops have the same loops."""

    top: linalg.Generic
    powers: linalg.Generic
    total: linalg.Generic
    shares: linalg.Generic
    subtract: arith.FloatBinary
    divide: arith.FloatBinary
    """In the bodies of `powers` and of `shares`. The latter may go on to compute more."""

    @property
    def scores(self) -> AnyValue:
        return self.top.inputs[0]


def start_of(op: linalg.Generic) -> float | None:
    """The constant that a reduction starts from."""
    fill = op.outputs[0].owner
    if isinstance(fill, linalg.Generic) and nests.only_moves(fill):
        return arith.constant_number(fill.body.entry.terminator.operands[0])
    return None


def source(op: linalg.Generic, element: AnyValue) -> Access | None:
    """The input that an element of the body is read from."""
    is_input = element.owner is op.body.entry and element.index < len(op.inputs)
    return nests.inputs(op)[element.index] if is_input else None


def along_rows(
    read: Access | None, kind: str, start: float
) -> tuple[linalg.Generic, AnyValue] | None:
    """The op that `read` reads, and its term, if it reduces one loop of its only input."""
    op = read and read.value.owner
    if not read or not isinstance(op, linalg.Generic) or not nests.is_regular(op):
        return None
    found, reductions = nests.combiners(op) or [], nests.loops(op, linalg.REDUCTION)
    if [each.kind for each in found] != [kind] or len(op.inputs) != 1 or len(reductions) != 1:
        return None
    alike = op.maps[0].is_identity and op.maps[1] is read.map and start_of(op) == start
    return (op, found[0].term) if alike else None


def _folded(read: Access | None, kind: str, start: float, of: AnyValue) -> linalg.Generic | None:
    found = along_rows(read, kind, start)
    plain = found and len(nests.computation(found[0])) == 1 and source(found[0], found[1])
    return found[0] if found and plain and plain.value is of else None


def _whole(op: linalg.Generic, element: AnyValue) -> AnyValue | None:
    read = source(op, element)
    is_whole = read and read.map is AffineMap.identity(len(op.iterators))
    return read.value if read and is_whole and nests.is_elementwise(op) else None


def softmax_ending_in(shares: linalg.Generic) -> Softmax | None:
    """The softmax whose division `shares` holds, if nothing else uses its steps."""
    for divide in shares.find(arith.DivF):
        grown = _whole(shares, divide.lhs)
        powers = grown and grown.owner
        if not grown or not isinstance(powers, linalg.Generic) or len(powers.results) != 1:
            continue
        match nests.computation(powers):
            case [arith.SubF() as subtract, exp] if exp.name == "math.exp":
                yielded = powers.body.entry.terminator.operands
                chained = exp.operands[0] is subtract.result and yielded[0] is exp.values[0]
            case _:
                continue
        scores = _whole(powers, subtract.lhs)
        if not (chained and scores and powers.maps[-1].is_identity):
            continue
        top = _folded(source(powers, subtract.rhs), "maximumf", -math.inf, scores)
        total = _folded(source(shares, divide.rhs), "add", 0, grown)
        if top and total and top.iterators == total.iterators and len(grown.uses) == 2:
            private = top.results[0], total.results[0], divide.lhs, divide.rhs
            if all(len(value.uses) == 1 for value in private):
                return Softmax(top, powers, total, shares, subtract, divide)
    return None
