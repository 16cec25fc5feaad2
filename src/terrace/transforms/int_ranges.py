"""Settle the comparisons, selections and assertions whose outcome follows from integer ranges.

PyTorch guards each dynamic size against being negative or broadcast, and each index against being
negative. Once the guards are gone, equal sizes are the same value and plain copies look plain:

    %one = arith.cmpi eq, %size, %c1 : index
    %j = arith.select %one, %c0, %i : index      // With 0 <= %i < %size, this is %i.
"""

from terrace.analysis.ranges import Ranges
from terrace.dialects import arith, cf
from terrace.ir import Builder, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import I1


@define_pass("int-range-optimizations")
def optimize_ranges(module: Operation, options: NoOptions, context: Context) -> None:
    """Replace comparisons, selections and assertions that integer ranges decide."""
    ranges = Ranges()
    for op in ranges.walk(module):
        if isinstance(op, cf.Assert) and ranges.decide(op.condition):
            op.erase()
        elif isinstance(op, arith.CmpI) and (outcome := ranges.decide(op.result)) is not None:
            op.replace([arith.constant(Builder.before(op), outcome, I1)])
        elif (chosen := ranges.chosen(op)) is not None:
            op.replace([chosen])
