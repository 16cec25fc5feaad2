"""A tensor compiler: MLIR in, fast native code out.

program = terrace.compile("model.mlir")
logits = program(ids)
"""

import importlib
from typing import TYPE_CHECKING, Any

from terrace.errors import (
    CompilerBugError,
    Error,
    ExecutionError,
    InputError,
    InvalidIRError,
    ParseError,
    UnsupportedError,
)
from terrace.version import VERSION

if TYPE_CHECKING:
    from terrace.api import compile, parse
    from terrace.dialects.builtin import Module
    from terrace.loading import load
    from terrace.program import Program
    from terrace.tuning import tune

__version__ = VERSION
__all__ = [
    "CompilerBugError",
    "Error",
    "ExecutionError",
    "InputError",
    "InvalidIRError",
    "Module",
    "ParseError",
    "Program",
    "UnsupportedError",
    "compile",
    "load",
    "parse",
    "tune",
]

_HOMES = {
    "compile": "api",
    "parse": "api",
    "load": "loading",
    "tune": "tuning",
    "Program": "program",
    "Module": "dialects.builtin",
}


def __getattr__(name: str) -> Any:
    """Import the compiler on first use, so that a tool pays only for the parts that it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'terrace' has no attribute {name!r}")
    return getattr(importlib.import_module(f"terrace.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
