"""Calls to a sparse matrix library."""

from typing import Any

from terrace.dialects.gpu.host import ASYNC, Asynchronous
from terrace.dialects.gpu.launches import dialect
from terrace.ir import Op, codecs
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalResult,
    Prop,
    Result,
    always,
    by_keyword,
    optional,
    prop,
)
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    INDEX,
    IndexType,
    MemRefType,
    OpaqueType,
    Type,
)

_SPARSE = OpaqueType("!gpu.sparse.spmat_handle")
_DENSE = OpaqueType("!gpu.sparse.dntensor_handle")
_MODE = codecs.spelled("#gpu<mat_transpose_mode {}>", "NON_TRANSPOSE TRANSPOSE CONJUGATE_TRANSPOSE")


@directive("mode")
class Mode(Element):
    """`{TRANSPOSE}` after a matrix."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.token == "{" and p.peek() in _MODE.keywords:
            p.advance()
            draft.properties[self.fields[0].name] = p.advance()
            p.expect("}")

    def text(self, p: Printer, op: Op) -> str:
        return f"{{{mode}}}" if (mode := op.properties.get(self.fields[0].name)) else ""


class SparseMatrix(Asynchronous):
    """A handle for the sparse library, to a matrix given by two index buffers and its values."""

    syntax = (
        ASYNC + "{rows}, {columns}, {entries}, {first}, {second}, {elements} {attrs}"
        " : {first.type}, {second.type}, {elements.type}"
    )
    rows: Operand[IndexType]
    columns: Operand[IndexType]
    entries: Operand[IndexType]
    first: Operand[MemRefType]
    second: Operand[MemRefType]
    elements: Operand[MemRefType]
    handle: Result[OpaqueType] = always(_SPARSE)
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("create_dn_tensor")
class DenseTensor(Asynchronous):
    """A handle for the sparse library, to a dense tensor."""

    syntax = ASYNC + "{memref}, {sizes} {attrs} : {sizes.type} into {memref.type}"
    memref: Operand[MemRefType]
    sizes: Operands[IndexType]
    handle: Result[OpaqueType] = always(_DENSE)
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class Destruction(Asynchronous):
    """Releases a handle of the sparse library."""

    syntax = ASYNC + "{handle} {attrs}"
    handle: Operand[OpaqueType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class SparseOperands(Asynchronous):
    a: Operand[OpaqueType]
    b: Operand[OpaqueType]
    c: Operand[OpaqueType]
    computeType: Prop[Type] = prop(codecs.TYPE)
    modeA: Prop[str] = prop(_MODE, default="NON_TRANSPOSE")
    modeB: Prop[str] = prop(_MODE, default="NON_TRANSPOSE")


_FACTORS = ASYNC + "{a}{mode(modeA)}, {b}{mode(modeB)}, {c}"


class SparseProduct(SparseOperands):
    """A product that the sparse library computes, with scratch space."""

    syntax = _FACTORS + ", {scratch} {attrs} : {scratch.type} into {computeType}"
    scratch: Operand[MemRefType] = by_keyword()
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class ScratchSize(SparseOperands):
    """How many bytes of scratch space a sparse product needs."""

    syntax = _FACTORS + " {attrs} into {computeType}"
    size: Result[IndexType] = always(INDEX)
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("spmm")
class SparseMatmul(SparseOperands):
    syntax = SparseProduct.syntax
    scratch: Operands[MemRefType] = by_keyword()
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("spmm_buffer_size")
class MatmulScratchSize(ScratchSize):
    syntax = _FACTORS + " {attrs} : {size.type} into {computeType}"
    resultSegmentSizes: Prop[tuple[int, ...]] = prop(codecs.INT32S, kw_only=True)

    @classmethod
    def infer(cls, draft: Draft) -> None:
        draft.properties["resultSegmentSizes"] = 1, len(draft.results.get("async_token", ()))

    def inferred_properties(self) -> dict[str, Any]:
        return {"resultSegmentSizes": (1, len(self.values) - 1)}

    def verify(self) -> None:
        super().verify()
        if self.resultSegmentSizes != (wanted := (1, len(self.values) - 1)):
            raise self.error(f"needs {list(wanted)} as its resultSegmentSizes")


def _define_rows() -> None:
    for layout in "coo", "csr", "csc":
        dialect.row(SparseMatrix, f"create_{layout}")
    for name in "destroy_dn_tensor", "destroy_sp_mat":
        dialect.row(Destruction, name)
    for name in "spmv", "sddmm":
        dialect.row(SparseProduct, name)
        dialect.row(ScratchSize, f"{name}_buffer_size")


_define_rows()
