"""Turn attention into one kernel for sm_90, which never stores its scores.

Requires simplified IR on tensors. A contraction of values with the softmax of any elementwise
function of another contraction becomes a launch, and what only led up to it is gone. Under `strict`
nothing changes, as the kernel keeps a running maximum and rounds its weights to 16 bits.

    %s = matmul(%q, transpose(%k))            %o = memref.alloc
    %p = softmax(%s * scale + %mask)    =>    gpu.launch ... to_buffer(%q), ..., %o
    %y = matmul(%p, %v)                       %y = to_tensor(%o)
"""

from dataclasses import replace

from terrace import target
from terrace.analysis.reach import Reach
from terrace.dialects import func, linalg, scf
from terrace.dialects.builtin import Module
from terrace.errors import Remark
from terrace.ir import Builder
from terrace.ir.pipeline import Context, define_pass
from terrace.ir.rewrite import rewrite
from terrace.ir.symbols import SymbolTable
from terrace.transforms.gpu import Options, allocations_are_aligned, device
from terrace.transforms.gpu.attention.kernel import build_attention, plan_attention
from terrace.transforms.gpu.attention.recognize import Attention, Declined, recognize
from terrace.transforms.simplify import TIDY

_SERIAL = Module, func.Func, scf.For, scf.If, scf.While
"""The ops in which the host runs, and so may start a launch."""


@define_pass("fuse-attention", Options, reassociates=True)
def fuse_attention(module: Module, options: Options, context: Context) -> None:
    """On sm_90, make one kernel of a matmul, a softmax and a matmul of f16 or bf16."""
    if options.chip:
        context = replace(context, gpu=target.gpu_named(options.chip))
    if not (context.gpu and context.gpu.has_warp_groups):
        return
    is_aligned, has_changed = allocations_are_aligned(module), False
    for op in list(device.host_ops(module, Reach(SymbolTable(module)))):
        if isinstance(op, linalg.Generic) and all(isinstance(x, _SERIAL) for x in op.ancestors()):
            try:
                if found := recognize(op):
                    _check_allowed(context, is_aligned)
                    _replace(found, context)
                    has_changed = True
            except Declined as reason:
                message = f"this attention stores its scores, since {reason}"
                context.remarks.append(Remark("attention", op.location, message))
    if has_changed:
        rewrite(module, TIDY)


def _check_allowed(context: Context, is_aligned: bool) -> None:
    if context.strict:
        raise Declined("strict allows no running maximum")
    if not context.tuning.allows("tma"):
        raise Declined(f"the kind of kernel is set to {context.tuning.kernel}")
    if not is_aligned:
        raise Declined("the program's buffers may not start at multiples of 16 bytes")


def _replace(found: Attention, context: Context) -> None:
    old = found.result.tensor
    assert context.gpu and old.producer
    b, plan = Builder.before(old.producer), plan_attention(found, context.gpu, context.tuning)
    b.location = found.op.location
    old.replace_uses(build_attention(b, found, plan))
    is_causal = found.scores.diagonal is not None
    message = f"{'causal ' * is_causal}attention is one kernel: {plan}"
    context.remarks.append(Remark("attention", b.location, message, data={"causal": is_causal}))
