"""Imported once by the server that forks PyTorch's runners, so that each need not wait for it.

Nothing here starts a thread pool or compiles a workload.
"""

import importlib

for name in (
    "workload",
    "torch._inductor.compile_fx",
    "torch.onnx._internal.exporter._core",
    "transformers.modeling_utils",
):
    importlib.import_module(name)

# This compiles and loads a probe for each instruction set, and remembers the answer.
importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()
