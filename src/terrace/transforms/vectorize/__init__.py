"""Turn generic ops on tensors into loops round register tiles of vectors.

It takes any regular op whose body has a form on vectors, tiled or not, and leaves the rest for
plain loops. A remainder whose size is known gets a tile of just that size; any other gets a mask
or narrower tiles. Unless the context is strict, a reduction's terms may be regrouped.

    C = generic(A[m, k] * B[k, n] + C[m, n])   =>   for m step 6, for n step 16:
                                                      %c = for k: vector.contract %a, %b, %c
                                                      vector.transfer_write %c, C[m, n]
"""

from terrace.analysis import nests
from terrace.dialects import gpu, linalg
from terrace.dialects.builtin import Module
from terrace.errors import Note, Remark
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import erase_dead, is_dead
from terrace.transforms.schedule.lanes import register_tile
from terrace.transforms.vectorize.body import obstacle
from terrace.transforms.vectorize.nest import Nest


@define_pass("vectorize", reassociates=True)
def vectorize(module: Module, options: NoOptions, context: Context) -> None:
    """Rewrite generic ops on tensors as loops of vector operations."""
    # Consumers first: a reduction takes over the fill that it starts from.
    for op in reversed(module.find(linalg.Generic)):
        if is_dead(op):
            op.erase()
        elif not nests.is_regular(op) or op.enclosing(gpu.Launch):
            _decline(
                op, "it is not a loop nest on tensors with outputs of each trip's own", context
            )
        elif blocker := obstacle(op):
            note = Note(blocker.location, "it is here")
            _decline(op, f"its body holds {blocker.name}, which has no vector form", context, note)
        else:
            tile = register_tile(op, context.target, context.strict)
            op.replace(Nest(op, tile, context).build())
    erase_dead(module)


def _decline(op: linalg.Generic, reason: str, context: Context, *notes: Note) -> None:
    context.remarks.append(Remark("vectorization", op.location, f"not vectorized: {reason}", notes))
