"""All that can be seen of one call of a program, and when two calls count as the same."""

import contextlib
import io
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from terrace.comparison import TOLERANCES, Array, difference
from terrace.dialects import func
from terrace.ir import Operation
from terrace.ir.types import FloatType, element_type
from terrace.signature import Signature

Call = Callable[..., Array | Sequence[Array]]
"""Takes the arguments one by one, and gives one result or several, as a `Program` does."""

_NUMBER = re.compile(r"-?(?:\b\d+\.?\d*(?:e[-+]\d+)?|\bnan|\binf)\b")
_LAYOUT = re.compile(r"offset = -?\d+|strides = \[.*?\]")
"""Where a printed tensor lies in memory is bufferization's choice."""


class Outcome(NamedTuple):
    """The results, the arguments that were not donated, and what was printed."""

    arrays: dict[str, Array]
    printed: str

    def difference(self, want: "Outcome", tolerance: float = 0) -> str | None:
        if self.arrays.keys() != want.arrays.keys():
            return "the number of results changed"
        for name, array in want.arrays.items():
            if problem := difference(self.arrays[name], array, tolerance):
                return f"{name} {problem}"
        texts = [_LAYOUT.sub("", outcome.printed) for outcome in (self, want)]
        if _NUMBER.split(texts[0]) == _NUMBER.split(texts[1]):
            got, wanted = (np.array(_NUMBER.findall(text), np.float64) for text in texts)
            problem = difference(got, wanted, tolerance)
            return problem and f"the list of printed numbers {problem}"
        return "the printed text changed"


def observe(signature: Signature, arguments: Sequence[Array], call: Call) -> Outcome:
    """Make a call with copies of bound arguments."""
    copies = [p.copy(arguments[p.index]) for p in signature.parameters]
    for p in signature.parameters:
        copies[p.index].flags.writeable = p.is_buffer or p.is_donated
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        returned = call(*copies)
    results = returned if isinstance(returned, Sequence) else [returned]
    arrays = {f"result{index}": result for index, result in enumerate(results)}
    arrays |= {f"arg{p.index}": copies[p.index] for p in signature.parameters if not p.is_donated}
    return Outcome(arrays, printed.getvalue())


def stopped_clocks(module: Operation) -> dict[str, Callable[[], float]]:
    """External functions for the clocks that a module declares, so that runs can be compared."""
    declared = (op.sym_name for op in module.find(func.Func) if op.is_external)
    return {name: lambda: 0.0 for name in declared if name == "rtclock"}


def usual_tolerance(module: Operation) -> float:
    """A result is no more accurate than the narrowest float that may have gone into it."""
    types = {element_type(value.type) for op in module.walk() for value in op.values}
    names = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
    used = [names[t.name] for t in types if isinstance(t, FloatType) and t.name in names]
    return max(TOLERANCES[name] for name in ("float64", *used))


def compiles_exactly(module: Operation, *, strict: bool) -> bool:
    """Native code has its own, approximate, functions, and fuses multiply-adds unless strict."""
    return strict and not any(op.name.startswith("math.") for op in module.walk())
