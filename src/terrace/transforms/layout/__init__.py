"""Choose how contractions' operands lie in memory, and make a function of each distinct group.

Constant weights are packed here, once. They become arguments, so that the layers of a model call
the same functions, and later passes lower each only once. No result changes.

    %y = matmul(%x, %w) + %bias     =>      %y = call @contract(%x, %packed_w, %bias, %empty)
"""

from terrace.dialects import func
from terrace.dialects.builtin import Module
from terrace.ir import Block
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import erase_dead
from terrace.ir.symbols import SymbolTable
from terrace.transforms.layout.contractions import Packed, lay_out_contractions
from terrace.transforms.layout.functions import GroupFunctions
from terrace.transforms.layout.offsets import merge_across_offsets
from terrace.transforms.layout.overwrite import overwrite_dying_inputs
from terrace.transforms.layout.streaming import stream_large_results
from terrace.transforms.schedule.groups import host_blocks, recorded_groups


@define_pass("lay-out")
def lay_out(module: Module, options: NoOptions, context: Context) -> None:
    """Pack the operands of contractions, and outline each distinct group as a function."""
    functions, packed = GroupFunctions(SymbolTable(module)), Packed()
    for block in host_blocks(module):
        for number, group in enumerate(recorded_groups(block)):
            if group.last.block:  # Not absorbed by a packing op meanwhile.
                if not context.gpu:  # Its kernels stage any layout through shared memory.
                    lay_out_contractions(group, packed, context)
                    stream_large_results(group, context)
                overwrite_dying_inputs(group)
                group.renumber(number)
        if _is_in_function_of(block, module):
            for group in recorded_groups(block):
                functions.outline(group)
    if not context.gpu:  # There an offset's alignment decides how wide a load may be.
        merge_across_offsets(functions.calls, functions.symbols)
    erase_dead(module)


def _is_in_function_of(block: Block, module: Module) -> bool:
    function = block.first.enclosing(func.Func) if block.first else None
    return function is not None and function.parent is module
