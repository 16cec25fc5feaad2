"""The road as far as the commands that show a program, and do not run it, need to take it."""

from collections.abc import Sequence

from terrace import road
from terrace.api import Compilation
from terrace.backends.binary import compile_kernels
from terrace.ir.pipeline import Observer, Pipeline


def lower_to_kernels(compilation: Compilation, observers: Sequence[Observer]) -> None:
    """For a GPU this prints the PTX, which is quick. For a CPU it stops short of LLVM."""
    if compilation.context.gpu:
        compilation.lower(observers)
    else:
        steps = (step for step in road.CPU.steps if step.pass_ is not compile_kernels)
        Pipeline(*steps).run(compilation.module, compilation.context, observers)
