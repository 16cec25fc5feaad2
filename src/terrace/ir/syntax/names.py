"""Finds an op's class by name, loading its dialect on first use, and helps with wrong names."""

import importlib
from collections.abc import Iterable
from functools import cache
from typing import Any

from terrace.ir.core import Trait
from terrace.ir.dialect import DIALECTS
from terrace.ir.fields import Bodies, Op, Operands, Results, Successors
from terrace.ir.types import Type

SHIPPED_DIALECTS = (
    *("affine", "arith", "bufferization", "builtin", "cf", "func", "gpu", "index", "linalg"),
    *("math", "memref", "nvgpu", "nvvm", "scf", "tensor", "tm_tensor", "vector"),
)
UPSTREAM_DIALECTS = {
    *SHIPPED_DIALECTS,
    *("acc", "amdgpu", "amx", "arm_neon", "arm_sme", "arm_sve", "async", "complex", "dlti"),
    *("emitc", "llvm", "ml_program", "mpi", "omp", "pdl", "ptr", "quant", "rocdl", "shape"),
    *("shard", "sparse_tensor", "spirv", "tosa", "transform", "ub", "x86vector", "xegpu", "xevm"),
}

RETIRED = {
    "arith.maxf": "arith.maximumf",
    "arith.minf": "arith.minimumf",
    "br": "cf.br",
    "bufferization.to_memref": "bufferization.to_buffer",
    "builtin.func": "func.func",
    "cond_br": "cf.cond_br",
    "constant": "arith.constant",
    "func": "func.func",
    "linalg.batch_matmul_transpose_a": "linalg.batch_matmul with indexing_maps",
    "linalg.batch_matmul_transpose_b": "linalg.batch_matmul with indexing_maps",
    "linalg.elemwise_binary": "linalg.elementwise",
    "linalg.elemwise_unary": "linalg.elementwise",
    "linalg.indexed_generic": "linalg.generic with linalg.index",
    "linalg.init_tensor": "tensor.empty",
    "linalg.matmul_transpose_a": "linalg.matmul with indexing_maps",
    "linalg.matmul_transpose_b": "linalg.matmul with indexing_maps",
    "linalg.matmul_unsigned": "linalg.matmul {cast = #linalg.type_fn<cast_unsigned>}",
    "linalg.pad_tensor": "tensor.pad",
    "linalg.tensor_collapse_shape": "tensor.collapse_shape",
    "linalg.tensor_expand_shape": "tensor.expand_shape",
    "math.abs": "math.absf",
    "memref.buffer_cast": "bufferization.to_buffer",
    "memref.tensor_load": "bufferization.to_tensor",
    "memref.tensor_store": "bufferization.materialize_in_destination",
    "scf.foreach_thread": "scf.forall",
    "tensor.pack": "linalg.pack",
    "tensor.unpack": "linalg.unpack",
    "vector.extractelement": "vector.extract",
    "vector.flat_transpose": "vector.transpose",
    "vector.insertelement": "vector.insert",
    "vector.matrix_multiply": "vector.contract",
    "vector.splat": "vector.broadcast",
    "vector.warp_execute_on_lane_0": "gpu.warp_execute_on_lane_0",
}


class Unregistered(Op):
    """An op of a dialect that terrace does not know."""

    traits = Trait.UNREGISTERED
    inputs: Operands[Type]
    results: Results[Type]
    bodies: Bodies
    targets: Successors


@cache
def unregistered(name: str) -> type[Op]:
    kind: Any = type("Unregistered", (Unregistered,), {"__slots__": (), "name": name})
    return kind


_load = cache(importlib.import_module)


def dialect_ops(dialect: str) -> dict[str, type[Op]]:
    """A dialect's ops by their full names; none if it is unknown."""
    if dialect in SHIPPED_DIALECTS:
        _load(f"terrace.dialects.{dialect}")
    return DIALECTS[dialect].ops if dialect in DIALECTS else {}


def is_complete(dialect: str) -> bool:
    """Whether terrace knows all of a dialect's ops, so that any other name is a mistake."""
    return dialect != "nvvm" and bool(dialect_ops(dialect))


def find_op(name: str) -> type[Op] | None:
    return dialect_ops(name.partition(".")[0]).get(name)


def all_ops() -> dict[str, type[Op]]:
    dialects = sorted({*SHIPPED_DIALECTS, *DIALECTS})
    return {name: kind for dialect in dialects for name, kind in dialect_ops(dialect).items()}


def suggestion(given: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """A fix that names the nearest known spelling, if one is near."""
    import difflib

    nearest = difflib.get_close_matches(given[:200], list(known), 1, cutoff)
    return f"did you mean {nearest[0]}?" if nearest else None


def unknown_op(name: str, is_generic: bool) -> tuple[str, str]:
    """Why `name` cannot be read, and a fix."""
    if today := RETIRED.get(name.removeprefix("std.")):
        return f"'{name}' is a retired spelling", f"write {today}"
    dialect, dot, rest = name.partition(".")
    if siblings := dialect_ops(dialect) if dot and is_complete(dialect) else {}:
        fix = suggestion(name, siblings) or "docs/reference.md lists the ops that terrace knows"
        return f"the {dialect} dialect has no op '{name}'", fix
    everything = all_ops()
    if not dot or dialect == "std":
        moved = [full for full in everything if full.partition(".")[2] == (rest or name)]
        fix = f"write {' or '.join(moved)}" if moved else suggestion(name, everything, 0.6)
        return f"there is no op '{name}'", fix or "an op's name starts with its dialect's"
    fix = "pass --allow-unregistered-dialect to terrace-opt to keep it as it is"
    if not is_generic:
        fix = f"print it with --mlir-print-op-generic, and {fix}"
    if dialect in ("torch", "tosa", "stablehlo"):
        fix = "lower the program to linalg on tensors first"
    elif dialect not in UPSTREAM_DIALECTS:
        fix = suggestion(name, everything, 0.85) or fix
    known = "knows only in part" if dialect_ops(dialect) else "does not know"
    return f"'{name}' belongs to the dialect '{dialect}', which terrace {known}", fix
