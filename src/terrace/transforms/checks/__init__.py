"""Put a `cf.assert` in front of each op that could touch memory outside a buffer, or trap.

It runs on the program as it was written, on tensors or buffers, after affine loops are lowered.
Afterwards every index, size, divisor and step is either proved valid or asserted to be, so later
passes trust them all. They may not move an op above an assertion that guards it. Each file
here registers what some ops need; `guard` turns that into proofs or assertions.

    %x = tensor.extract %table[%id] : tensor<100xf32>

becomes

    %fits = arith.cmpi ult, %id, %c100 : index
    cf.assert %fits, "tensor.extract is out of bounds in dimension 0 of tensor<100xf32>; ..."
    %x = tensor.extract %table[%id] : tensor<100xf32>
"""

from functools import cache

from terrace.analysis.ranges import Ranges
from terrace.ir import Block, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.transforms.checks import accesses, copies, counts, layouts, scalars, shapes, vectors
from terrace.transforms.checks.allocations import Allocations
from terrace.transforms.checks.guard import CHECKS, Check, Guard
from terrace.transforms.checks.prelude import Prelude

__all__ = [
    "accesses",
    "copies",
    "counts",
    "insert_checks",
    "layouts",
    "scalars",
    "shapes",
    "vectors",
]


@define_pass("insert-runtime-checks")
def insert_checks(module: Operation, options: NoOptions, context: Context) -> None:
    """Assert that indices, sizes, divisors and steps are valid, unless that can be proved."""
    ranges, allocations, preludes = Ranges(), Allocations(module), dict[Block, Prelude]()
    for op in ranges.walk(module):
        for check in _checks_for(type(op)):
            check(op, Guard(op, ranges, allocations, preludes))
    allocations.finish()


@cache
def _checks_for(kind: type[Operation]) -> list[Check]:
    return [check for kinds, check in CHECKS if issubclass(kind, kinds)]
