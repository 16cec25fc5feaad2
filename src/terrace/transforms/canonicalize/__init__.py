"""Simplify ops one at a time, to a fixed point, and delete what becomes dead.

Every rule is exact: it changes no result by a bit, apart from the payload of a NaN, and removes no
assertion that could fail. No rule dissolves an `scf.forall`, looks into a structured op's body or
reads a constant tensor as a whole. Afterwards each constant stands once, atop its function.
"""

from terrace.ir import Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import rewrite
from terrace.transforms.canonicalize import affine, arith, control, memref, reshape, tensor, vector
from terrace.transforms.canonicalize.rules import CANONICAL
from terrace.transforms.cse import hoist_constants

__all__ = [
    "CANONICAL",
    "affine",
    "arith",
    "canonicalize",
    "control",
    "memref",
    "reshape",
    "tensor",
    "vector",
]


@define_pass("canonicalize")
def canonicalize(module: Operation, options: NoOptions, context: Context) -> None:
    """Fold constants, apply exact identities and delete dead ops."""
    rewrite(module, CANONICAL)
    if hoist_constants(module):  # Values that only now are the same may match further rules.
        rewrite(module, CANONICAL)
        hoist_constants(module)
