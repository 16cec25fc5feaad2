"""The road from a tensor program to native kernels, as one table for each target."""

from functools import cache

from terrace.backends.binary import compile_kernels
from terrace.ir.pipeline import Pipeline, Step
from terrace.transforms.bufferize import WHOLE_PROGRAM, one_shot_bufferize
from terrace.transforms.canonicalize import canonicalize
from terrace.transforms.checks import insert_checks
from terrace.transforms.cse import cse
from terrace.transforms.decompose import decompose
from terrace.transforms.fuse import fuse
from terrace.transforms.import_torch import import_torch
from terrace.transforms.int_ranges import optimize_ranges
from terrace.transforms.launches import map_to_launches
from terrace.transforms.layout import lay_out
from terrace.transforms.loops import lower_to_loops
from terrace.transforms.lower_affine import lower_affine
from terrace.transforms.memory import plan_memory
from terrace.transforms.outline import outline_kernels
from terrace.transforms.pair_products import pair_products
from terrace.transforms.phases import split_phases
from terrace.transforms.pipelining.prefetch import insert_prefetches
from terrace.transforms.simplify import simplify
from terrace.transforms.sink import sink
from terrace.transforms.softmax import shorten_softmax
from terrace.transforms.split_reductions import split_reductions
from terrace.transforms.symbol_dce import symbol_dce
from terrace.transforms.threads import threads_to_loops
from terrace.transforms.tile import tile
from terrace.transforms.vectorize import vectorize

_TO_CHECKED = (
    Step(symbol_dce, optional=True),
    Step(import_torch),
    Step(decompose),
    Step(lower_affine),
    Step(insert_checks, after={import_torch: "only upstream's ops are checked"}),
    Step(optimize_ranges, optional=True, after={insert_checks: "it trusts sizes"}),
)

_SIMPLIFY = Step(simplify, optional=True, after={insert_checks: "rewrites trust indices and sizes"})

_TO_GROUPS = (
    Step(split_phases, optional=True, after={simplify: "it needs constant weights"}),
    Step(pair_products, optional=True, after={simplify: "it looks for generic ops"}),
    Step(fuse, optional=True, after={simplify: "only generic ops are fused"}),
    Step(shorten_softmax, optional=True, after={fuse: "it looks for softmax in groups"}),
    Step(split_reductions, optional=True, after={fuse: "a split op takes its producers along"}),
    Step(lay_out, optional=True, after={fuse: "a group becomes one function"}, checkpoint=True),
)

_TO_KERNELS = (
    Step(plan_memory, after={map_to_launches: "a task's scratch stays out of the arena"}),
    Step(sink, optional=True, after={map_to_launches: "values sink into launches"}),
    Step(outline_kernels, after={sink: "what has sunk is no argument"}),
)

CPU = Pipeline(
    *_TO_CHECKED,
    _SIMPLIFY,
    *_TO_GROUPS,
    Step(tile, optional=True, after={lay_out: "equal groups are then tiled once"}),
    Step(vectorize, optional=True, after={tile: "register tiles lie inside cache blocks"}),
    Step(canonicalize, optional=True),
    Step(cse, optional=True, checkpoint=True),
    Step(
        one_shot_bufferize,
        WHOLE_PROGRAM,
        after={vectorize: "tiles and vectors on tensors need no alias analysis"},
    ),
    Step(lower_to_loops, after={one_shot_bufferize: "loops load from buffers"}),
    Step(map_to_launches, after={one_shot_bufferize: "a launch takes buffers"}),
    Step(insert_prefetches, optional=True, after={map_to_launches: "it fetches for the next task"}),
    *_TO_KERNELS,
    Step(threads_to_loops, after={outline_kernels: "it works on one kernel at a time"}),
    Step(compile_kernels, after={threads_to_loops: "a task has no barriers"}),
)


@cache
def _cuda() -> Pipeline:
    """Made on first use, since importing these passes would slow a small compile for the CPU."""
    from terrace.transforms.gpu import map_to_threads
    from terrace.transforms.gpu.attention import fuse_attention
    from terrace.transforms.gpu.stores import store_through_tma
    from terrace.transforms.gpu.widenings import absorb_widenings
    from terrace.transforms.pipelining import pipeline_loops
    from terrace.transforms.pipelining.specialize import specialize_warps

    return Pipeline(
        *_TO_CHECKED,
        Step(absorb_widenings, optional=True),  # Before constants are folded.
        _SIMPLIFY,
        Step(fuse_attention, optional=True, after={simplify: "it follows generic ops"}),
        *_TO_GROUPS,
        Step(one_shot_bufferize, WHOLE_PROGRAM),
        Step(canonicalize, optional=True),
        Step(cse, optional=True),
        Step(map_to_threads, after={one_shot_bufferize: "a launch takes buffers"}),
        Step(canonicalize, optional=True),
        Step(cse, optional=True),
        Step(store_through_tma, optional=True, after={map_to_threads: "it marks the tiles"}),
        Step(
            pipeline_loops,
            optional=True,
            after={
                map_to_threads: "stages live in shared memory",
                store_through_tma: "stages take the shared memory that is left",
            },
        ),
        Step(specialize_warps, optional=True, after={pipeline_loops: "a ring joins the two roles"}),
        Step(canonicalize, optional=True),
        Step(cse, optional=True),
        *_TO_KERNELS,
        Step(compile_kernels, after={outline_kernels: "a kernel must capture no host value"}),
    )


CUDA: Pipeline


def __getattr__(name: str) -> Pipeline:
    if name != "CUDA":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _cuda()
