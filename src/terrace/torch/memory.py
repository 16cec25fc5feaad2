"""Tensors as NumPy arrays and back, through DLPack, with no copy."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from terrace.ir.types import BF16, dtype_of
from terrace.parameter import Array


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack does not know the type.
        return np.from_dlpack(tensor.view(torch.int16)).view(dtype_of(BF16))
    return np.from_dlpack(tensor)


def to_tensor(array: Array) -> torch.Tensor:
    is_foreign = array.dtype.kind == "V"
    capsule: Any = (array.view(np.int16) if is_foreign else array).__dlpack__()
    return from_dlpack(capsule).view(torch.bfloat16) if is_foreign else from_dlpack(capsule)
