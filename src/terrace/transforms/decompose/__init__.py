"""Rewrite upstream's ops that the rest of the road does not know into those that it does.

Afterwards there is no `linalg.softmax`, `pack` or `unpack`, no `tensor.gather`, `scatter` or
`bitcast`, no op of the `index` dialect, and no `arith` or `math` op that works on tensors element
by element. A `tensor.pad` that crops has become a slice and a pad that does not.
"""

from terrace.ir import Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import Rules, rewrite_once
from terrace.transforms.decompose.index import INDEX_OPS
from terrace.transforms.decompose.tensors import TENSOR_OPS


@define_pass("decompose")
def decompose(module: Operation, options: NoOptions, context: Context) -> None:
    """Rewrite softmax, packing, gathers, tensor arithmetic and index ops into simpler ops."""
    rewrite_once(module, Rules(INDEX_OPS, TENSOR_OPS))
