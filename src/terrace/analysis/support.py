"""Valid programs that no target takes, which are refused before any work is spent on them."""

import math

from terrace import limits
from terrace.analysis.reach import Reach
from terrace.dialects import func, linalg, memref, vector
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.attributes import OpaqueAttr
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import DYNAMIC, RankedTensorType, ShapedType, Type, VectorType, element_type


def require_supported(module: Operation, entry: func.Func) -> None:
    """Raise `UnsupportedError` at the first op of `entry`, or of what it uses, past a limit."""
    seen: set[Type] = set()
    for symbol in dict.fromkeys([entry, *Reach(SymbolTable(module)).closure([entry])]):
        for op in symbol.walk():
            for type in _types(op):
                if type not in seen and (problem := _problem(type)):
                    message, fix = problem
                    raise op.error(f"uses {type}, {message}", fix=fix, kind=UnsupportedError)
                seen.add(type)
            if isinstance(op, linalg.Generic) and op.maps and op.maps[0].dims > limits.RANK:
                message = f"has {op.maps[0].dims} loops, and the limit is {limits.RANK}"
                raise op.error(message, fix="collapse some dimensions", kind=UnsupportedError)
            if isinstance(op, vector.TransferRead | vector.TransferWrite):
                _require_same_elements(op)


def _require_same_elements(op: vector.TransferRead | vector.TransferWrite) -> None:
    """Upstream's verifier lets a transfer change the element type, but gives that no meaning."""
    moved = op.result.type if isinstance(op, vector.TransferRead) else op.value.type
    if moved.element is not element_type(op.base.type.element):
        raise op.error(
            f"moves {moved} to or from {op.base.type}, which has other elements",
            fix="transfer a vector of the same elements, and convert it with vector.bitcast",
            kind=UnsupportedError,
        )


def _types(op: Operation) -> list[Type]:
    types = [value.type for value in op.values]
    for region in op.regions:
        types += (value.type for block in region.blocks for value in block.arguments)
    return [*types, op.type] if isinstance(op, memref.Global) else types


def _problem(type: Type) -> tuple[str, str] | None:
    """The cause and the fix, if values of this type are refused."""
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
    return _problem(type.element)
