"""The object code of the runtime's parts: the thread pool and the allocator.

A saved program carries it, so that loading one compiles nothing even where the cache is empty.
"""

from terrace import target
from terrace.backends import cache
from terrace.backends.cpu import jit

KNOWN: dict[str, bytes] = {}
"""By a key that covers the text, the compiler and the machine."""


def object_for(ir: str) -> bytes:
    host = target.host()
    if (key := cache.key("support", *jit.identity(host), ir)) not in KNOWN:
        (KNOWN[key],) = jit.compile_objects([ir], host)
    return KNOWN[key]
