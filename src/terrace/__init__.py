"""A tensor compiler: MLIR in, fast native code out.

program = terrace.compile("model.mlir")
logits = program(ids)
"""

from typing import TYPE_CHECKING

from terrace.errors import (
    CompilerBugError,
    Error,
    ExecutionError,
    InputError,
    InvalidIRError,
    ParseError,
    UnsupportedError,
)
from terrace.lazy import attributes_from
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
__getattr__ = attributes_from(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
