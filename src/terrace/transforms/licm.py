"""Loop-invariant code motion: what every trip computes alike is computed once, before the loop.

Only an op that is harmless on any operands moves, since the loop may run no trip, or an assertion
in it may be what makes the op valid. Tensors are not made earlier than they were written: one that
each trip overwrites would then need a copy in each.
"""

from collections.abc import Iterable, Iterator

from terrace.analysis.shapes import measured
from terrace.dialects import affine, arith, math, memref, scf, tensor, vector
from terrace.dialects.mixed import Index, mix
from terrace.ir import Effects, Operation, Trait
from terrace.ir.affine import AffineMap, Binary, Const, Expr, IntegerSet
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import BufferType, TensorType

_LOOPS = frozenset(
    ["scf.for", "scf.forall", "scf.parallel", "scf.while", "affine.for", "affine.parallel"]
)


@define_pass("loop-invariant-code-motion")
def licm(module: Operation, options: NoOptions, context: Context) -> None:
    """Move pure ops out of the loops that they do not depend on."""
    for loop in reversed(module.walk()):  # Inner loops first, so that an op can leave several.
        if loop.name not in _LOOPS:
            continue
        for block in (block for region in loop.regions for block in region.blocks):
            for op in block:
                if any(use.value.block is block for use in op.slots) or not _may_run_early(op):
                    continue
                if not op.regions or all(value.block is not block for value in op.captures()):
                    op.move_before(loop)


def _may_run_early(op: Operation) -> bool:
    return Trait.TERMINATOR not in op.traits and all(map(is_harmless, op.walk()))


def is_harmless(op: Operation) -> bool:
    """Whether the op itself, on any operands, neither faults nor runs for ever."""
    if op.own_effects() is not Effects.PURE:
        return isinstance(op, arith.Division) and _are_positive([op.rhs])
    if op.successors or not all(map(_has_constant_divisors, _expressions(op))):
        return False
    match op:
        case scf.For():
            return _are_positive([op.step])
        case scf.Parallel():
            return _are_positive(op.steps)
        case scf.Forall():
            return not op.outputs and _are_positive(step for _, _, step in op.bounds)
        case affine.LinearizeIndex() | affine.DelinearizeIndex():
            return _are_positive(mix(op.static_basis, op.dynamic_basis))
        case arith.Binary() if type(op) is math.IPowI:  # Zero to a negative power divides by zero.
            return _are_positive([op.rhs])
        case tensor.Dim() | memref.Dim():
            return measured(op) is not None
        case vector.Extract() | vector.Insert():
            return not op.dynamic_position
        case arith.Constant() | memref.GetGlobal():
            return True
        case _:  # Any other op on tensors or buffers asks something of their sizes.
            values = (*op.operands, *op.values)
            return not any(isinstance(x.type, TensorType | BufferType) for x in values)


def _are_positive(numbers: Iterable[Index]) -> bool:
    return all((arith.constant_int(number) or 0) > 0 for number in numbers)


def _expressions(op: Operation) -> Iterator[Expr]:
    """Those of an op's affine maps and conditions."""
    for value in op.properties.values():
        if isinstance(value, AffineMap):
            yield from value.results
        elif isinstance(value, IntegerSet):
            yield from (expr for expr, _ in value.constraints)


def _has_constant_divisors(expr: Expr) -> bool:
    if not isinstance(expr, Binary):
        return True
    if expr.operator not in ("+", "*") and not (isinstance(expr.rhs, Const) and expr.rhs.value > 0):
        return False
    return _has_constant_divisors(expr.lhs) and _has_constant_divisors(expr.rhs)
