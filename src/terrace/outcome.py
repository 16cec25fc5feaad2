"""All that can be seen of one call of a program, and when two calls count as the same."""

import contextlib
import io
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from terrace.comparison import TOLERANCES, Array, difference
from terrace.compilation import Options
from terrace.dialects import func
from terrace.externals import Externals
from terrace.interpreter import Interpreter
from terrace.ir import Operation
from terrace.ir.types import BF16, F16, F32, F64, dtype_of, element_type
from terrace.signature import Signature

Call = Callable[..., Array | Sequence[Array]]
"""Takes the arguments one by one, and gives one result or several, as a `Program` does."""

_NUMBER = re.compile(r"-?(?:\b\d+\.?\d*(?:e[-+]\d+)?|\bnan|\binf)\b")
_SURELY_INTEGER = re.compile(r"-?\d{7,}")
"""A float is printed with a point or an exponent, or else with six digits at most."""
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
        return _printed_difference(self.printed, want.printed, tolerance)


def _printed_difference(got: str, want: str, tolerance: float) -> str | None:
    texts = _LAYOUT.sub("", got), _LAYOUT.sub("", want)
    if _NUMBER.split(texts[0]) != _NUMBER.split(texts[1]):
        return "the printed text changed"
    words = [_NUMBER.findall(text) for text in texts]
    for one, other in zip(*words, strict=True):
        if one != other and _SURELY_INTEGER.fullmatch(one) and _SURELY_INTEGER.fullmatch(other):
            return f"the printed integer is {one}, not {other}"
    problem = difference(np.array(words[0], np.float64), np.array(words[1], np.float64), tolerance)
    return problem and f"the list of printed numbers {problem}"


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


def interpreted(
    module: Operation, signature: Signature, externals: Externals, *, check_leaks: bool = False
) -> Call:
    """A call in the interpreter. Undefined data left in a memref argument is a fault of it."""
    shown = [p.index for p in signature.parameters if p.is_buffer]
    interpreter = Interpreter(module, externals, check_leaks=check_leaks, shown=shown)
    return lambda *arguments: interpreter.call(signature.name, arguments)


def stopped_clocks(module: Operation) -> dict[str, Callable[[], float]]:
    """External functions for the clocks that a module declares, so that runs can be compared."""
    declared = (op.sym_name for op in module.find(func.Func) if op.is_external)
    return {name: lambda: 0.0 for name in declared if name == "rtclock"}


def usual_tolerance(module: Operation, options: Options) -> float:
    """A result is no more accurate than the narrowest float that may have gone into it."""
    types = {element_type(v.type) for op in module.walk() for v in (*op.operands, *op.values)}
    if options.tf32 and options.is_for_gpu:
        types.add(F16)  # TensorFloat-32 has as short a fraction.
    return max(TOLERANCES[dtype_of(type).name] for type in {F64} | (types & {F32, F16, BF16}))


def compiles_exactly(module: Operation, *, strict: bool) -> bool:
    """Native code has its own, approximate, functions, and fuses multiply-adds unless strict."""
    return strict and not any(op.name.startswith("math.") for op in module.walk())
