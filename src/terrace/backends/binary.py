"""The last pass of either road, which compiles each `gpu.module` on its own."""

from dataclasses import dataclass

from terrace.errors import InputError
from terrace.ir import Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.symbols import SymbolTable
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


@define_pass("link-host-code")
def link_host_code(module: Operation, options: NoOptions, context: Context) -> None:
    """Prepare a lowered program's host code, and change nothing: for reproducers."""
    if context.entry is None:
        fix = "use it through --run-reproducer, or compile the program with `terrace compile`"
        raise InputError("link-host-code needs to know a compilation's entry function", fix=fix)
    if context.gpu:
        from terrace.backends.cuda.runtime.program import link as link_for_gpu
        from terrace.dialects import func
        from terrace.signature import Signature

        signature = Signature(SymbolTable(module).get(func.Func, context.entry))
        link_for_gpu(module, signature, "cuda-sim", context.gpu, {})
    else:
        from terrace.backends.cpu import jit, link

        jit.compile_objects([link.Layout(module, context).host_text()], context.target)
