"""The last pass of either road, which compiles each `gpu.module` on its own."""

from dataclasses import dataclass

from terrace.ir import Operation
from terrace.ir.pipeline import Context, define_pass
from terrace.target import gpu_named


@dataclass(frozen=True)
class Options:
    chip: str = ""
    """A GPU such as sm_80. Without one, the compilation's own target."""


@define_pass("gpu-module-to-binary", Options)
def compile_kernels(module: Operation, options: Options, context: Context) -> None:
    """Compile each gpu.module: to a terrace.object on it, or for a GPU to a gpu.binary."""
    if gpu := gpu_named(options.chip) if options.chip else context.gpu:
        from terrace.backends.cuda import binary as cuda

        cuda.compile_modules(module, gpu, context)
    else:
        from terrace.backends.cpu import binary as cpu

        cpu.compile_modules(module, context)
