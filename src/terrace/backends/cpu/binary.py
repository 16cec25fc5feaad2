"""Compile each `gpu.module` on its own, and leave its object code on it.

Requires outlined kernels on buffers. The module keeps its body, so the IR still verifies and runs:

    gpu.module @k attributes {terrace.object = {code = dense<"0x7F45..."> : tensor<1368xi8>,
                                                format = 1, name = "kernel_9f3a...", ...}} { ... }

The code depends on no name, source line or ordinary float constant, so equal kernels compile once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from terrace.dialects import gpu
from terrace.ir import Operation
from terrace.ir.attributes import DenseElements, DictionaryAttr, IntegerAttr, StringAttr
from terrace.ir.pipeline import Context
from terrace.ir.types import I8, RankedTensorType

ATTRIBUTE = "terrace.object"
FORMAT = 1


class Binary(NamedTuple):
    name: str
    code: bytes


def compile_modules(module: Operation, context: Context) -> None:
    from terrace.backends.cpu import jit  # These load LLVM, which listing the passes should not.
    from terrace.backends.cpu.emit import kernel_text
    from terrace.transforms.lower_affine import lower_affine

    kernels, names = module.find(gpu.Module), list[str]()

    def texts() -> Iterator[str]:
        for op in kernels:
            lower_affine(op, context=context)  # For the pass on its own: the road has done it.
            text, name = kernel_text(op, context.target, context.strict)
            names.append(name)
            yield text

    objects = jit.compile_objects(texts(), context.target)
    for op, name, code in zip(kernels, names, objects, strict=True):
        data = DenseElements(RankedTensorType((len(code),), I8), np.frombuffer(code, np.int8))
        op.attributes[ATTRIBUTE] = DictionaryAttr(
            (
                ("code", data),
                ("cpu", StringAttr(context.target.cpu)),
                ("format", IntegerAttr(FORMAT)),
                ("name", StringAttr(name)),
            )
        )


def kernel_sources(module: Operation, context: Context) -> dict[str, str]:
    """The LLVM IR of each kernel module, by that module's name."""
    from terrace.backends.cpu.emit import kernel_text

    target, strict = context.target, context.strict
    return {op.sym_name: kernel_text(op, target, strict)[0] for op in module.find(gpu.Module)}


def binary_of(op: gpu.Module) -> Binary:
    """What `compile_modules` left on a module."""
    attribute = op.attributes[ATTRIBUTE]
    assert isinstance(attribute, DictionaryAttr)
    name, code = attribute.get("name"), attribute.get("code")
    assert isinstance(name, StringAttr) and isinstance(code, DenseElements)
    return Binary(name.value, code.array().tobytes())
