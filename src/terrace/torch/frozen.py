"""Knowing, at each call and for next to nothing, that a frozen weight is what it was.

A version counter misses writes through `.data`, and an inference tensor has none. So we mark the
weight's storage as copy-on-write. PyTorch clears that mark whenever it hands out the memory to be
written, by whatever route, and only then are the bytes hashed again.
"""

import hashlib
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch

from terrace.torch import internals
from terrace.torch.memory import to_array


class Contents(NamedTuple):
    """Equal for two looks at a weight only if it lies in the same memory, which is the same."""

    address: int
    digest: bytes


_SEEN = weakref.WeakKeyDictionary[torch.UntypedStorage, Contents]()
"""One entry a storage, as there is one mark, however many graphs have frozen it."""

_LOCK = threading.Lock()


def can_watch(weight: torch.Tensor) -> bool:
    """Memory that NumPy, a file or another process shares can change without PyTorch knowing."""
    storage = weight.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def contents(weight: torch.Tensor) -> tuple[Contents, int] | None:
    """What is in a weight's storage and where in it the weight starts, if it can be watched."""
    storage = weight.untyped_storage()
    if not internals.is_watched(weight) or (found := _SEEN.get(storage)) is None:
        if not can_watch(weight):
            return None
        with _LOCK:
            data = to_array(torch.empty(0, dtype=torch.uint8).set_(storage))
            digest = hashlib.sha256(np.ascontiguousarray(data).data).digest()
            found = _SEEN[storage] = Contents(data.ctypes.data, digest)
            internals.watch(weight)
    return found, int(weight.storage_offset())
