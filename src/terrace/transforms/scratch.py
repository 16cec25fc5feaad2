"""A task's temporaries become workgroup memory: a worker's scratch, allocated once.

Requires a launch with one thread a block. A buffer keeps its type, since upstream lets an
attribution have no memory space, so none of its users changes.
"""

from terrace.dialects import func, gpu, memref
from terrace.ir import AnyValue, Effects, Operation, Trait
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import BufferType
from terrace.system import ALIGNMENT

_VIEWS = memref.SubView, memref.Cast, memref.CollapseShape, memref.ExpandShape


def promote_allocations(launch: gpu.Launch, symbols: SymbolTable) -> None:
    """Make an attribution of each static allocation of which one instance lives at a time."""
    for op in launch.find(memref.Allocation):
        type = op.result.type
        plain = type.is_static and type.layout is None and type.space is None
        if not plain or (op.alignment or 1) > ALIGNMENT:
            continue
        if (frees := frees_if_local(op, symbols)) is None:
            continue
        for free in frees:
            free.erase()
        attribution = launch.body.entry.add_argument(type)
        attribution.name = op.result.name
        launch.workgroup_attributions += 1
        op.replace([attribution])


def frees_if_local(allocation: memref.Allocation, symbols: SymbolTable) -> list[Operation] | None:
    """The ops that free a buffer, or None if it may outlive one run of the block that makes it.

    This loop needs two instances at once, so one attribution would not do:

        scf.for ... iter_args(%previous = ...) {
          %next = memref.alloc()
          ... reads %previous, writes %next ...
          scf.yield %next
        }
    """
    assert allocation.block
    frees: list[Operation] = []
    surely: dict[AnyValue, bool] = {allocation.result: True}  # Or only possibly this buffer.
    pending: list[AnyValue] = [allocation.result]
    for buffer in pending:
        for op in buffer.users:
            assert op.block
            aliases = [*op.values, *_block_arguments(op)]
            if isinstance(op, memref.Dealloc) and surely[buffer]:
                frees.append(op)
            elif isinstance(op, func.Call):
                callee = symbols.lookup(op.callee)
                if not isinstance(callee, func.Func) or callee.is_external:
                    return None
                arguments = callee.body.entry.arguments
                aliases += (arguments[use.index] for use in op.slots if use.value is buffer)
            elif Trait.TERMINATOR in op.traits:
                if op.block.region is allocation.block.region:
                    return None
                aliases += (argument for block in op.successors for argument in block.arguments)
                if op.parent and not isinstance(op.parent, func.FunctionLike):
                    aliases += [*op.parent.values, *_block_arguments(op.parent)]
            elif Effects.FREE in op.own_effects() or (
                isinstance(op, memref.Store) and op.value is buffer
            ):
                return None
            for alias in aliases:
                if isinstance(alias.type, BufferType) and alias not in surely:
                    surely[alias] = surely[buffer] and isinstance(op, _VIEWS)
                    pending.append(alias)
    return frees


def _block_arguments(op: Operation) -> list[AnyValue]:
    return [a for region in op.regions for block in region.blocks for a in block.arguments]
