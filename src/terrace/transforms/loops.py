"""Structured ops on buffers become loops of loads and stores.

Ops on tensors are left alone. The loops run in the order of the op's dimensions, so a reduction
adds its terms in source order.

    linalg.generic ins(%x) outs(%y) { ^bb0(%a, %b): ... linalg.yield %c }

    scf.for %i = %c0 to %n step %c1 {
      %a = memref.load %x[%i]
      ...
      memref.store %c, %y[%i]
    }
"""

from collections.abc import Sequence

from terrace.analysis.shapes import loop_extents
from terrace.dialects import affine, arith, linalg, memref
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.affine import AffineMap, Const, Dim, Expr
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import MemRefType, TensorType
from terrace.transforms.indices import loop_nest, size_of


@define_pass("convert-linalg-to-loops")
def lower_to_loops(module: Operation, options: NoOptions, context: Context) -> None:
    """Turn each structured op on buffers into `scf.for` loops of loads and stores."""
    # Inner ops go first, so that each `linalg.index` left in a body belongs to that body's op.
    for op in reversed(module.find(linalg.Structured)):
        if not any(isinstance(value.type, TensorType) for value in op.operands):
            _lower(op)


def _lower(op: linalg.Structured) -> None:
    b = Builder.before(op)
    bounds = [(0, size_of(b, *extents[0]), 1) for extents in loop_extents(op)]
    b, indices = loop_nest(b, bounds)
    operands, maps, body = op.operands, op.maps, op.body.entry
    computed: dict[Expr, AnyValue] = {Dim(loop): index for loop, index in enumerate(indices)}

    def subscripts(operand: int) -> list[AnyValue]:
        for expr in maps[operand].results:
            if expr not in computed:
                computed[expr] = _apply(b, expr, indices)
        return [computed[expr] for expr in maps[operand].results]

    for position, operand in enumerate(operands):
        # An element that nobody uses is not loaded: an output may well be undefined so far.
        if (element := op.block_argument(position)) and element.uses:
            if isinstance(operand.type, MemRefType):
                operand = b.add(memref.Load(operand, subscripts(position))).result
            element.replace_uses(operand)
    for index in op.find(linalg.LoopIndex):
        if index.enclosing(linalg.Structured) is op:
            index.replace([indices[index.dim]])
    for inner in body:
        if inner is not body.last:
            b.add(inner.detach())
    for position, value in enumerate(body.terminator.operands, len(op.inputs)):
        b.add(memref.Store(value, operands[position], subscripts(position)))
    op.erase()


def _apply(b: Builder, expr: Expr, indices: Sequence[AnyValue]) -> AnyValue:
    if isinstance(expr, Const):
        return arith.constant(b, expr.value)
    return b.add(affine.Apply(AffineMap.of(len(indices), [expr]), indices)).result
