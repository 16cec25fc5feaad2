"""One-shot bufferization: tensors become buffers, in place wherever that is provably safe.

Requires verified IR. Guarantees the same results with no tensor left, unless the options keep
some; each copy leaves a remark. It allocates but never frees. docs/bufferization.md has the
algorithm.

    %a = tensor.insert %x into %t[%i]          %copy = memref.alloc()
    %b = tensor.extract %t[%j]          ==>    memref.copy %t, %copy
    return %a, %b                              memref.store %x, %copy[%i]
                                               %b = memref.load %t[%j]
"""

from terrace.dialects import builtin, memref
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.symbols import SymbolTable
from terrace.transforms.bufferize import border, compute, control, empties, modules, rewrite
from terrace.transforms.bufferize.annotate import annotate
from terrace.transforms.bufferize.builder import BufferBuilder
from terrace.transforms.bufferize.memory import Memory
from terrace.transforms.bufferize.model import (
    MODELS,
    NONE,
    READ,
    WRITE,
    Access,
    Flow,
    Kind,
    Model,
    Origin,
)
from terrace.transforms.bufferize.options import WHOLE_PROGRAM, Options
from terrace.transforms.bufferize.plan import Plan
from terrace.transforms.bufferize.prepare import prepare
from terrace.transforms.bufferize.results import drop_equivalent_buffer_results

__all__ = [
    "MODELS",
    "NONE",
    "READ",
    "WHOLE_PROGRAM",
    "WRITE",
    "Access",
    "BufferBuilder",
    "Flow",
    "Kind",
    "Memory",
    "Model",
    "Options",
    "Origin",
    "analyze",
    "bufferize",
    "drop_equivalent_buffer_results",
    "eliminate_empty_tensors",
    "one_shot_bufferize",
]

_MODEL_MODULES = border, compute, control
"""Importing them registers their models."""


def analyze(module: builtin.Module, options: Options, entry: str | None = None) -> Plan:
    """Decide where each tensor of a module, as it stands, would live. This changes no IR."""
    return modules.analyze(module, options, entry)[0]


def bufferize(
    module: builtin.Module, options: Options, context: Context, memory: Memory | None = None
) -> None:
    """The pass, with a say in how buffers are allocated and copied and constants are stored."""
    memory = memory or Memory(options.buffer_alignment)
    if not options.test_analysis_only:
        prepare(module, options)
    for each in module.find(builtin.Module):
        plan, layouts = modules.analyze(each, options, context.entry if each is module else None)
        if not options.allow_return_allocs_from_loops:
            for function in plan.functions.values():
                control.check_loops(function)
        if options.test_analysis_only:
            annotate(each, plan, options)
            continue
        symbols = SymbolTable(each)
        known = set(symbols.symbols)
        for function in plan.functions.values():
            rewrite.rewrite_body(BufferBuilder(function, layouts, memory, symbols, context.remarks))
        for signature in layouts.signatures.values():
            rewrite.rewrite_signature(signature)
        _drop_unused_constants(symbols, known)


def _drop_unused_constants(symbols: SymbolTable, known: set[str]) -> None:
    """Every use of a constant may have been filled anew."""
    used = known | {op.name_ for op in symbols.owner.find(memref.GetGlobal)}
    for name, op in list(symbols.symbols.items()):
        if name not in used and isinstance(op, memref.Global):
            symbols.erase(op)


@define_pass("one-shot-bufferize", Options)
def one_shot_bufferize(module: builtin.Module, options: Options, context: Context) -> None:
    """Turn tensors into buffers."""
    bufferize(module, options, context)


@define_pass("eliminate-empty-tensors")
def eliminate_empty_tensors(module: builtin.Module, options: NoOptions, context: Context) -> None:
    """Replace each `tensor.empty` that ends up in a slice of another tensor by that slice."""
    empties.unshare_empties(module)
    empties.place_producers(module)
