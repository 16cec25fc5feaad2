"""One function for groups that differ only in where their slices start.

An unrolled recurrent net reads another row of its input at each step. The offsets that differ
become arguments, so that later passes lower the step once:

    call @contract(%x, ...)         // Reads %x[0, 0].    =>    call @contract(%x, ..., %c0)
    call @contract_0(%x, ...)       // Reads %x[1, 0].          call @contract(%x, ..., %c1)
"""

from collections.abc import Hashable, Mapping, Sequence

from terrace.analysis.parts import is_part_of_tensor
from terrace.dialects import arith, func, linalg, tensor
from terrace.dialects.mixed import Index
from terrace.ir import Builder
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import INDEX
from terrace.transforms.layout.functions import fingerprint

_FEWEST = 3
"""Fewer functions are lowered too quickly to be worth giving up a constant."""

Calls = Mapping[func.Func, Sequence[func.Call]]


def merge_across_offsets(calls: Calls, symbols: SymbolTable) -> None:
    """`calls` has every call of each function that may be merged."""
    families: dict[Hashable, list[func.Func]] = {}
    for function in calls:
        if slices := _read_slices(function):
            families.setdefault(fingerprint(function, anywhere=slices), []).append(function)
    for family in families.values():
        if len(family) >= _FEWEST:
            _merge(family, calls, symbols)


def _read_slices(function: func.Func) -> list[tensor.ExtractSlice]:
    """Those with constant offsets. To write one in place, the bufferizer must know them all."""
    if any(is_part_of_tensor(dest) for op in function.find(linalg.Generic) for dest in op.outputs):
        return []
    slices = (op for op in function.body.entry if isinstance(op, tensor.ExtractSlice))
    return [op for op in slices if not op.offsets]


def _merge(family: list[func.Func], calls: Calls, symbols: SymbolTable) -> None:
    kept = family[0]
    # The new arguments, by what each function of the family has in their place.
    passed: dict[tuple[int, ...], Index] = {}
    for alike in zip(*map(_read_slices, family), strict=True):
        offsets: list[Index] = []
        for numbers in zip(*(op.static_offsets for op in alike), strict=True):
            if len(set(numbers)) > 1 and numbers not in passed:
                passed[numbers] = kept.add_parameter(INDEX)
            offsets.append(passed.get(numbers) or numbers[0])
        old = alike[0]
        new = tensor.ExtractSlice.of(
            old.source, old.slice._replace(offsets=tuple(offsets)), old.result.type.shape
        )
        old.replace(Builder.before(old).add(new).values)
    for member, function in enumerate(family):
        for call in calls[function]:
            own = [arith.constant(Builder.before(call), numbers[member]) for numbers in passed]
            call.callee, call.arguments = kept.sym_name, [*call.arguments, *own]
        if function is not kept:
            symbols.erase(function)
