"""Which code a GPU kernel can hold, and which code already runs in one."""

from terrace.analysis import nests
from terrace.analysis.reach import Reach
from terrace.dialects import builtin, func, gpu, memref
from terrace.errors import Note
from terrace.ir import Effects, Operation
from terrace.ir.types import IntegerType, MemRefType, Type, VectorType

_LOCAL_ELEMENTS = 4096

HOST_ONLY = frozenset(
    {
        *("arith.scaling_extf", "arith.scaling_truncf", "func.constant", "func.call_indirect"),
        *("memref.copy", "memref.realloc", "memref.reshape", "memref.dma_start", "memref.dma_wait"),
    }
)
VECTOR_OPS = frozenset(
    f"vector.{name}"
    for name in (
        *("broadcast", "constant_mask", "contract", "create_mask", "extract", "fma", "insert"),
        *("from_elements", "load", "reduction", "shape_cast", "shuffle", "step", "store"),
        *("transfer_read", "transfer_write", "transpose", "interleave", "deinterleave"),
        *("to_elements", "extract_strided_slice", "insert_strided_slice", "multi_reduction"),
        "outerproduct",
    )
)
_DIALECTS = "affine", "arith", "cf", "func", "linalg", "math", "memref", "scf"


def obstacle(root: Operation, reach: Reach) -> Note | None:
    """Why `root` cannot be the body of a kernel, if it cannot."""
    functions = reach.functions([root])
    for function in functions:
        if function.is_external or function in reach.functions([function]):
            why = "has no body" if function.is_external else "is recursive"
            return Note(function.location, f"it calls @{function.sym_name}, which {why}")
    ops = [op for each in (root, *functions) for op in each.walk()]
    ends = (op for op in ops if op.block and op is op.block.last)
    hands_on = any(isinstance(value.type, MemRefType) for op in ends for value in op.operands)
    for op in ops:
        # In a kernel an allocation has one place, so it must be dead before it runs again.
        if isinstance(op, memref.Allocation) and (
            hands_on or not 0 <= op.result.type.size <= _LOCAL_ELEMENTS
        ):
            return Note(op.location, "it allocates what one thread of a GPU cannot")
        if not has_code(op) or not all(_is_plain(v.type) for v in (*op.operands, *op.values)):
            return Note(op.location, f"only the host can run this '{op.name}'")
    return None


def has_code(op: Operation) -> bool:
    """Whether the emitter has a rule for the op, or a later pass lowers it to such ops."""
    if isinstance(op, func.Call | func.Func) or op.name in VECTOR_OPS:
        return True
    if isinstance(op, builtin.UnrealizedCast):
        return op.keeps_bits
    known = op.name.partition(".")[0] in _DIALECTS and op.name not in HOST_ONLY
    return known and Effects.OUTPUT not in op.own_effects()


def _is_plain(type: Type) -> bool:
    if isinstance(type, MemRefType) or (isinstance(type, VectorType) and not type.scalable):
        type = type.element
    return nests.is_number(type) or (isinstance(type, IntegerType) and type.width <= 64)


def device_functions(module: Operation, reach: Reach) -> list[func.Func]:
    return reach.functions(module.find(gpu.Launch))


def host_ops(module: Operation, reach: Reach) -> list[Operation]:
    """Those that no kernel runs, and that may so become launches."""
    inside = [*module.find(gpu.Launch), *module.find(gpu.Module), *device_functions(module, reach)]
    excluded = {op for root in inside for op in root.walk()}
    return [op for op in module.walk() if op not in excluded]
