"""Calling a module's functions from outside, and running one op alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from terrace.dialects import func
from terrace.errors import ExecutionError, InputError, UnsupportedError
from terrace.interpreter.boundary import checked_array, exported, ranked
from terrace.interpreter.machine import Frame, Machine, located, prepare
from terrace.interpreter.memory import Buffer, borrowing, holding
from terrace.interpreter.values import Array, Trap, observed, undefined
from terrace.ir import AnyValue, Operation
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import BufferType, ShapedType
from terrace.printing import write_out


class Interpreter:
    """Runs the functions of a module, which must not change meanwhile. Globals last between calls.

    `externals` gives Python callables for functions that have no body. `write` takes what the
    program prints. With `check_leaks`, memory that a call neither frees nor returns is a fault.
    So is undefined data that it leaves in a memref argument whose position is among `shown`.
    """

    def __init__(
        self,
        module: Operation,
        externals: Mapping[str, Callable[..., Any]] | None = None,
        write: Callable[[str], object] = write_out,
        check_leaks: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self._symbols, self._check_leaks = SymbolTable(module), check_leaks
        self._machine, self._shown = Machine(externals, write), shown

    def call(self, entry: str, arguments: Sequence[Any]) -> list[Array]:
        """Results belong to the caller. An array given for a memref is modified in place."""
        function = self._symbols.lookup(entry)
        if not isinstance(function, func.Func) or function.is_external:
            raise InputError(f"the module defines no function @{entry}")
        types = function.function_type.inputs
        if len(arguments) != len(types):
            message = f"@{entry} takes {len(types)} arguments, but was given {len(arguments)}"
            raise InputError(message, function.location)
        values: list[Any] = []
        copied: list[tuple[Array, Buffer]] = []
        for position, (given, type) in enumerate(zip(arguments, types, strict=True)):
            array = checked_array(given, type, f"argument {position} of @{entry}")
            if not isinstance(type, BufferType):
                values.append(array[()])
                continue
            if (buffer := borrowing(array, ranked(type, array), "argument", None)) is None:
                buffer = holding(array, ranked(type, array), "argument", None)
                buffer.allocation.bytes.flags.writeable = array.flags.writeable
                copied.append((array, buffer))
            values.append(buffer.view(buffer.shape, buffer.strides, buffer.offset))
        try:
            return self._run(function, values)
        finally:
            self._machine.heap.clear()
            for array, buffer in copied:
                if array.flags.writeable:
                    array[...] = buffer.data

    def _run(self, function: func.Func, values: Sequence[Any]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                results = Frame(self._machine).run_scope(function.body, values)
            arrays = [exported(result) for result in results]
            for position in self._shown:
                _require_defined(values[position], position)
        except (Trap, MemoryError) as fault:
            raise located(function.find(func.Return)[-1], fault) from None
        except RecursionError:
            raise function.error("nests its regions too deeply", kind=ExecutionError) from None
        returned = {result.allocation for result in results if isinstance(result, Buffer)}
        for allocation in self._machine.heap if self._check_leaks else ():
            if allocation not in returned and allocation.made_by:
                raise allocation.made_by.error(
                    "leaks: its buffer is neither freed nor returned", kind=ExecutionError
                )
        return arrays


def _require_defined(argument: Any, position: int) -> None:
    try:
        if isinstance(argument, Buffer):
            observed(argument[...])
    except Trap as fault:
        raise Trap(f"leaves undefined data in argument {position}", fault.fix, fault.note) from None


def run(module: Operation, entry: str, arguments: Sequence[Any], **options: Any) -> list[Array]:
    """Call one function once. The options are those of `Interpreter`."""
    return Interpreter(module, **options).call(entry, arguments)


def evaluate(
    op: Operation, operands: Sequence[Any], captures: Mapping[AnyValue, Any] | None = None
) -> list[Any]:
    """The results of an op without side effects. They may be views of the operands.

    None stands for an undefined operand of static shape. `captures` gives the outside values that
    the op's regions use; constants among them may be left out. A fault, or a result with an
    undefined element, raises ExecutionError.
    """
    frame = Frame(Machine())

    def imported(value: AnyValue, given: Any) -> Any:
        if given is not None:
            return checked_array(given, value.type, f"an operand of {op.name}")[()]
        if isinstance(value.type, ShapedType):
            return undefined(value.type.shape, value.type.element, op)
        return undefined((), value.type, op)

    try:
        for value in op.captures() if op.regions else ():
            if captures and value in captures:
                frame.values[value] = imported(value, captures[value])
            elif value.producer and value.producer.name == "arith.constant":
                frame.values[value] = prepare(value.producer)(frame)
            else:
                raise UnsupportedError(f"uses {value}, whose value is not known")
        values = [imported(*pair) for pair in zip(op.operands, operands, strict=True)]
        with np.errstate(all="ignore"):
            given = prepare(op)(frame, *values)
        results: Any = given if given.__class__ is list else [given][: len(op.values)]
        return [np.asarray(result) for result in results]
    except (Trap, UnsupportedError, MemoryError) as fault:
        raise located(op, fault) from None
