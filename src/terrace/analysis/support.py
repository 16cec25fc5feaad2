"""Valid programs that no target takes, which are refused before any work is spent on them."""

import math

from terrace import limits
from terrace.analysis.reach import Reach
from terrace.dialects import affine, arith, func, gpu, linalg, memref, vector
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.attributes import UNIT, Attribute, Elements, FloatAttr, IntegerAttr, OpaqueAttr
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import (
    DYNAMIC,
    BufferType,
    FloatType,
    MemRefType,
    RankedTensorType,
    ShapedType,
    StridedLayout,
    Type,
    VectorType,
    element_type,
)

Problem = tuple[str, str] | None
"""The cause and the fix."""


def require_supported(module: Operation, entry: func.Func) -> None:
    """Raise `UnsupportedError` at the first op of `entry`, or of what it uses, that is refused."""
    seen: set[Type] = set()
    for symbol in dict.fromkeys([entry, *Reach(SymbolTable(module)).closure([entry])]):
        for op in symbol.walk():
            for type in _types(op):
                if type not in seen and (problem := _type_problem(type)):
                    message, fix = problem
                    raise op.error(f"uses {type}, {message}", fix=fix, kind=UnsupportedError)
                seen.add(type)
            if problem := _op_problem(op):
                raise op.error(problem[0], fix=problem[1], kind=UnsupportedError)


def _op_problem(op: Operation) -> Problem:
    """Upstream's verifier lets most of these pass, but its lowerings give them no meaning."""
    match op:
        case linalg.Generic() if (loops := len(op.iterators)) > limits.RANK:
            return f"has {loops} loops, and the limit is {limits.RANK}", "collapse some dimensions"
        case arith.Constant() if isinstance(op.result.type, BufferType):
            return "gives a memref", "use a constant memref.global"
        case arith.Constant() if op.result.uses:
            return _constant_problem(op.value)
        case memref.Global() if op.initial_value not in (None, UNIT):
            return _constant_problem(op.initial_value)
        case arith.Cast() if isinstance(op.operand.type, BufferType):
            return "converts a memref", "load its elements, and convert those"
        case vector.TransferRead():
            return _transfer_problem(op.result.type, op.base.type)
        case vector.TransferWrite():
            return _transfer_problem(op.value.type, op.base.type)
        case affine.VectorLoad():
            return _row_problem(op.result.type, op.memref.type)
        case affine.VectorStore():
            return _row_problem(op.value.type, op.memref.type)
        case vector.MaskedReading() | vector.MaskedWriting() if op.mask.type.rank > 1:
            is_packed = type(op) in (vector.ExpandLoad, vector.CompressStore)
            if is_packed or op.mask.type.rank > op.base.type.rank:
                return f"cannot move several rows to or from {op.base.type}", "move one at a time"
            return None
        case vector.MultiReduction() if not vector.combines(op.kind, op.source.type.element):
            message = f"cannot combine values of type {op.source.type.element} by <{op.kind}>"
            return message, "choose a kind for that type"
        case vector.Contract() if _is_float(op.lhs.type) and not _is_float(op.acc.type):
            return "adds products of floats to integers", "convert the factors or the result"
        case gpu.LaunchFunc():
            return _kernel_problem(op)
        case _:
            return None


def _is_float(type: Type) -> bool:
    return isinstance(element_type(type), FloatType)


def _constant_problem(value: Attribute | None) -> Problem:
    if isinstance(value, IntegerAttr | FloatAttr | Elements):
        return None
    return "holds a kind of constant that terrace cannot read", "write it as dense<...>"


def _transfer_problem(moved: VectorType, base: ShapedType) -> Problem:
    inner = base.element.shape if isinstance(base.element, VectorType) else ()
    is_whole = moved.shape[moved.rank - len(inner) :] == inner
    if is_whole and moved.element is element_type(base.element):
        return None
    return (
        f"moves {moved} to or from {base}, which has other elements",
        "transfer a vector of the same elements, and convert it with vector.bitcast",
    )


def _row_problem(moved: VectorType, base: MemRefType) -> Problem:
    """An affine access becomes a `vector.load` or a `vector.store`, and needs what they need."""
    fix = "use vector.transfer_read and vector.transfer_write"
    if moved.rank > base.rank:
        return f"moves {moved}, which is of higher rank than {base}", fix
    if moved.size > 1 and isinstance(base.layout, StridedLayout) and base.layout.strides[-1] != 1:
        return f"needs the last stride of {base} to be 1", fix
    return None


def _kernel_problem(op: gpu.LaunchFunc) -> Problem:
    table = SymbolTable.around(op)
    if isinstance(table.owner, gpu.Module):
        return "stands in a kernel, which cannot start another", "launch both from the host"
    if isinstance(table.lookup(*op.kernel), func.Func):
        return "launches a func.func", "make the kernel a gpu.func"
    return None


def _types(op: Operation) -> list[Type]:
    types = [value.type for value in op.values]
    for region in op.regions:
        types += (value.type for block in region.blocks for value in block.arguments)
    return [*types, op.type] if isinstance(op, memref.Global) else types


def _type_problem(type: Type) -> Problem:
    if not isinstance(type, ShapedType):
        return None
    if type.rank > limits.RANK:
        return f"whose rank is over the limit of {limits.RANK}", "collapse some dimensions"
    if isinstance(type, VectorType) and type.size > limits.VECTOR_ELEMENTS:
        return (
            f"which is over the limit of {limits.VECTOR_ELEMENTS} elements in a vector",
            "use a tensor, or a loop over smaller vectors",
        )
    if math.prod(size for size in type.shape if size not in (0, DYNAMIC)) > limits.ELEMENTS:
        return f"which is over the limit of {limits.ELEMENTS} elements", "make it smaller"
    encoding = type.encoding if isinstance(type, RankedTensorType) else None
    if isinstance(encoding, OpaqueAttr) and encoding.text.startswith("#sparse_tensor"):
        return (
            "and terrace has no sparse storage",
            "remove the encoding, and pass the tensor as a dense array",
        )
    return _type_problem(type.element)
