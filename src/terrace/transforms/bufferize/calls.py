"""Calls and returns, and the ops that stay on tensors."""

from collections.abc import Container, Iterator, Mapping

from terrace.dialects import func
from terrace.errors import InputError
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import IntegerAttr, StringAttr
from terrace.ir.types import BufferType, TensorType
from terrace.transforms.bufferize.builder import BufferBuilder
from terrace.transforms.bufferize.layouts import Layouts
from terrace.transforms.bufferize.model import (
    NONE,
    READ,
    WRITE,
    Access,
    Kind,
    Model,
    Origin,
    is_tensor,
    tensor_uses,
    tensors,
)
from terrace.transforms.bufferize.plan import Returned, Summary

REUSES = "terrace.reuses"
"""On a destination argument: the input whose buffer may be passed for it too."""

_ACCESS = {"none": NONE, "read": READ, "write": WRITE, "read-write": READ | WRITE}


def declared_summary(function: func.Func) -> Summary:
    """An external function does what `bufferization.access` says, or else anything."""
    signature, reads, writes = function.function_type, set[int](), set[int]()
    given = [index for index, type in enumerate(signature.inputs) if isinstance(type, TensorType)]
    for index in given:
        word = function.argument_attribute(index, "bufferization.access")
        mode = _ACCESS.get(word.value) if isinstance(word, StringAttr) else None
        if word and mode is None:
            fix = f"use one of {', '.join(_ACCESS)}"
            raise function.error(f"has the unknown access {word}", fix=fix, kind=InputError)
        # "write" does not promise to write every element, so the old ones must be there.
        if mode is not NONE:
            reads.add(index)
        if mode is None or WRITE in mode:
            writes.add(index)
    made = [index for index, type in enumerate(signature.results) if isinstance(type, TensorType)]
    earlier = (frozenset(i for i in made if i < n) for n in range(len(signature.results)))
    results = (Returned(within=frozenset(given), shares=x, kind=Kind.FOREIGN) for x in earlier)
    return Summary(frozenset(reads), frozenset(writes), frozenset(), tuple(results))


def hopeful_summary(function: func.Func) -> Summary:
    """Where the search for a recursive function's summary starts."""
    results = (Returned(kind=Kind.PENDING),) * len(function.function_type.results)
    return Summary(frozenset(), frozenset(), frozenset(), results)


class CallModel(Model[func.Call]):
    """A call does to its operands what the callee's summary says.

    Unless the callee is one of `internal`, a pass for frees may make it return a copy of its
    argument. So the caller goes on with the buffer that it passed, not with the one that it got.
    """

    def __init__(
        self,
        functions: Mapping[str, func.Func],
        summaries: Mapping[str, Summary],
        internal: Container[str],
    ) -> None:
        self._functions, self._summaries, self._internal = functions, summaries, internal

    def _results(self, op: func.Call) -> list[tuple[AnyValue, Returned]]:
        """The caller cannot repeat a reshape, so a reshaped argument may be a copy."""
        may_copy = op.callee not in self._internal
        return [
            (value, how._replace(same=None) if how.reshapes and may_copy else how)
            for value, how in zip(op.values, self._summaries[op.callee].results, strict=True)
            if is_tensor(value)
        ]

    def accesses(self, op: func.Call) -> Iterator[Access]:
        summary, callee = self._summaries[op.callee], self._functions[op.callee]
        results = self._results(op)
        for use in tensor_uses(op):
            index = use.index
            same, how = next(((v, r) for v, r in results if r.same == index), (None, Returned()))
            donor = callee.argument_attribute(index, REUSES)
            donors = op.slots[donor.value :][:1] if isinstance(donor, IntegerAttr) else ()
            yield Access(
                use,
                (READ if index in summary.reads else NONE)
                | (WRITE if index in summary.writes else NONE),
                same_buffer=same,
                reshapes=how.reshapes,
                may_share=tuple(v for v, r in results if r.same is None and index in r.within)
                + tuple(v for v, r in results if r.same == index and v is not same),
                in_step=tuple(each for each in donors if is_tensor(each.value)),
                escapes=index in summary.escapes,
            )

    def origin(self, op: func.Call, result: AnyValue) -> Origin:
        returned = self._summaries[op.callee].results[result.index]
        return Origin(returned.kind, shares=tuple(op.values[i] for i in sorted(returned.shares)))

    def rewrite(self, op: func.Call, b: BufferBuilder) -> None:
        dropped = b.layouts.signatures[op.callee].dropped
        passed = {
            value: b.buffer(op.slots[how.same])
            for value, how in self._results(op)
            if how.same is not None and not how.reshapes and value.index not in dropped
        }
        for result, argument in dropped.items():
            b.bind(op.values[result], b.buffer(op.slots[argument]))
        b.convert(op)
        for value, buffer in passed.items():
            b.bind(value, buffer)


class ReturnModel(Model[func.Return]):
    def rewrite(self, op: func.Return, b: BufferBuilder) -> None:
        function = op.parent
        assert isinstance(function, func.Func)
        dropped = b.layouts.signatures[function.sym_name].dropped
        b.convert(op, without=[op.slots[index] for index in dropped])


class OpaqueModel(Model[Operation]):
    """An op that stays on tensors. It may return what it is given, and nothing may write that."""

    def accesses(self, op: Operation) -> Iterator[Access]:
        results = tuple(tensors(op.values))
        return (Access(use, READ, may_share=results) for use in tensor_uses(op))

    def origin(self, op: Operation, result: AnyValue) -> Origin:
        return Origin(Kind.READ_ONLY | Kind.FOREIGN)

    def result_type(self, op: Operation, result: AnyValue, layouts: Layouts) -> BufferType:
        return layouts.unknown(result.type)

    def rewrite(self, op: Operation, b: BufferBuilder) -> None:
        b.keep_on_tensors(op)


OPAQUE = OpaqueModel()
