"""The options of `--one-shot-bufferize`: upstream's, then two of our own."""

from dataclasses import dataclass
from typing import Literal

Layout = Literal["infer-layout-map", "identity-layout-map", "fully-dynamic-layout-map"]


@dataclass(frozen=True)
class Options:
    bufferize_function_boundaries: bool = False
    """Without it, functions keep their tensor signatures and arguments are read-only."""
    function_boundary_type_conversion: Layout = "infer-layout-map"
    unknown_type_conversion: Layout = "fully-dynamic-layout-map"
    allow_unknown_ops: bool = False
    allow_return_allocs_from_loops: bool = False
    copy_before_write: bool = False
    no_analysis_func_filter: tuple[str, ...] = ()
    """Functions in which every write gets a copy."""
    dialect_filter: tuple[str, ...] = ()
    """If given, ops of other dialects stay on tensors."""
    must_infer_memory_space: bool = False
    use_encoding_for_memory_space: bool = False
    buffer_alignment: int = 64
    test_analysis_only: bool = False
    print_conflicts: bool = False
    dump_alias_sets: bool = False
    analysis_heuristic: Literal["bottom-up", "top-down", "bottom-up-from-terminators"] = "top-down"
    analysis_fuzzer_seed: int = 0
    check_parallel_regions: bool = True
    """These three have no effect: ops are always taken in order, and loops always checked."""

    whole_program: bool = False
    """All callers are in the module: signatures follow calls, and the entry's results are new."""
    reuse_inputs: bool = False
    """An elementwise op writes over an input that nothing reads again, instead of allocating."""


WHOLE_PROGRAM = Options(
    bufferize_function_boundaries=True,
    allow_return_allocs_from_loops=True,
    whole_program=True,
    reuse_inputs=True,
)
