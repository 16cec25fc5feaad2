"""Calls of functions that a program declares but does not define."""

from collections.abc import Sequence
from typing import Any

from terrace.dialects import func
from terrace.errors import UnsupportedError
from terrace.interpreter.machine import Machine


def call_external(
    machine: Machine, callee: func.FunctionLike, arguments: Sequence[Any]
) -> list[Any]:
    raise UnsupportedError(f"calls @{callee.sym_name}, which has no body")
