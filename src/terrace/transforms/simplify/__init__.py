"""Bring a tensor program into the form that fusion expects.

Afterwards whatever computes a tensor of numbers is a `linalg.generic` with no dimension of size 1,
no unused operand and no uniform input; chains of reshapes are as short as can be; what depends on
constants alone is a constant; and dead code is gone. No result changes, not even in rounding.

    %w = arith.constant dense_resource<w> : tensor<8x4xf32>
    %t = linalg.transpose ins(%w ...)           =>    %t = arith.constant ... : tensor<4x8xf32>
    %y = linalg.matmul ins(%x, %t ...)                %y = linalg.generic ... ins(%x, %t ...)
"""

from terrace.dialects.builtin import Module
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import Rules, rewrite, rewrite_once
from terrace.transforms.canonicalize import CANONICAL
from terrace.transforms.cse import cse
from terrace.transforms.simplify.constants import CONSTANTS
from terrace.transforms.simplify.generalize import GENERALIZE
from terrace.transforms.simplify.generics import GENERICS
from terrace.transforms.simplify.integers import INTEGERS
from terrace.transforms.simplify.reshapes import RESHAPES
from terrace.transforms.simplify.splats import SPLATS

TIDY = Rules(CANONICAL, RESHAPES, GENERICS, CONSTANTS)
"""What later passes on generic ops run to clean up after themselves."""


@define_pass("simplify")
def simplify(module: Module, options: NoOptions, context: Context) -> None:
    """Turn tensor ops into generic ops, fold constants and drop what is not needed."""
    # Not afterwards: two pads must not come to share the fill that each then writes into.
    cse(module, context=context)
    rewrite(module, Rules(GENERALIZE, TIDY, INTEGERS))
    rewrite_once(module, SPLATS)
