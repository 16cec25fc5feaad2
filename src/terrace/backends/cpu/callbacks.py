"""Ops that native code leaves to Python: printing, and calls of functions that have no body."""

import ctypes
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from terrace import printing
from terrace.backends.cpu.arrays import Reader
from terrace.dialects import func, gpu, vector
from terrace.errors import ExecutionError, InputError, UnsupportedError
from terrace.ir import Operation
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import BufferType, VectorType, element_type
from terrace.parameter import Array, Parameter

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Handler(NamedTuple):
    readers: list[Reader]
    run: Callable[[list[Array]], list[Array]]
    """From views of the operands to arrays that fit the results' types."""


def handler(
    op: Operation, symbols: SymbolTable, externals: Mapping[str, Callable[..., Any]]
) -> Handler:
    try:
        readers = [Reader(value.type) for value in op.operands]
    except UnsupportedError as error:
        raise op.error(error.message, fix=error.fix, kind=UnsupportedError) from None
    if isinstance(op, vector.Print):
        return Handler(readers, _printer(op))
    if isinstance(op, gpu.Printf):
        return Handler(readers, _formatter(op))
    assert isinstance(op, func.Call)
    return Handler(readers, _external(op, symbols.get(func.Func, op.callee), externals))


def _formatter(op: gpu.Printf) -> Callable[[list[Array]], list[Array]]:
    format, location = op.format, op.location

    def run(views: list[Array]) -> list[Array]:
        try:
            text = printing.printf_text(format, [np.asarray(view)[()] for view in views])
        except UnsupportedError as error:
            message = f"'{gpu.Printf.name}' op {error.message}"
            raise UnsupportedError(message, location, error.fix) from None
        printing.write_out(text)
        return []

    return run


def _printer(op: vector.Print) -> Callable[[list[Array]], list[Array]]:
    types = [value.type for value in op.operands]
    ending = printing.PUNCTUATION[op.punctuation] if op.stringLiteral is None else op.stringLiteral

    def run(views: list[Array]) -> list[Array]:
        texts = (
            printing.vector_text(np.asarray(view), element_type(each), isinstance(each, VectorType))
            for view, each in zip(views, types, strict=True)
        )
        printing.write_out("".join(texts) + ending)
        return []

    return run


def _external(
    call: func.Call, callee: func.Func, externals: Mapping[str, Callable[..., Any]]
) -> Callable[[list[Array]], list[Array]]:
    name, location, signature = callee.sym_name, call.location, callee.function_type
    is_ours = name not in externals
    function = printing.support_function(name) if is_ours else externals[name]
    results = [
        Parameter(index, each, f"result {index} of @{name}", callee.location)
        for index, each in enumerate(signature.results)
    ]

    def run(views: list[Array]) -> list[Array]:
        if function is None:
            raise UnsupportedError(
                f"'func.call' op calls @{name}, which has no body",
                location,
                f"define it, or bind it with terrace.compile(..., externals={{{name!r}: ...}})",
            )
        arguments = [
            (view if is_ours else np.asarray(view))
            if isinstance(each, BufferType)
            else np.array(view)[()]
            for view, each in zip(views, signature.inputs, strict=True)
        ]
        try:
            returned: Any = function(*arguments)
        except TypeError:
            if not is_ours:
                raise
            message = f"'func.call' op calls @{name} with arguments that it does not take"
            raise ExecutionError(message, location, "correct its declaration") from None
        given: Any = () if not results else (returned,) if len(results) == 1 else returned
        is_tuple = isinstance(given, tuple)
        given = cast("tuple[object, ...]", given)
        if not is_tuple or len(given) != len(results):
            raise InputError(
                f"@{name} did not return the {len(results)} results that it declares",
                location,
                "return them as a tuple",
            )
        return [result.copy(result.view(each)) for result, each in zip(results, given, strict=True)]

    return run


@dataclass
class Session:
    """What the callbacks of one call leave behind."""

    returned: list[Array] = field(default_factory=list[Array])
    """Native code may use their memory until the call ends."""
    failure: BaseException | None = None


class Dispatcher:
    """The one callback of a program. Any thread of any of its calls may enter it."""

    def __init__(self, handlers: Sequence[Handler]) -> None:
        self._sessions = sessions = dict[int, Session]()

        def dispatch(call: int, index: int, address: int) -> int:
            try:
                sessions[call].returned += _serve(handlers[index], address)
            except BaseException as failure:  # It is raised again once native code has returned.
                if sessions[call].failure is None:
                    sessions[call].failure = failure
                return 1
            return 0

        self._callback = _CALLBACK(dispatch)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    @contextmanager
    def serving(self, call: int) -> Generator[Session]:
        self._sessions[call] = session = Session()
        try:
            yield session
        finally:
            del self._sessions[call]


def _serve(handler: Handler, address: int) -> list[Array]:
    count = sum(reader.words for reader in handler.readers)
    words: list[int] = (ctypes.c_int64 * count).from_address(address)[:]
    views, start = list[Array](), 0
    for reader in handler.readers:
        view = reader.array(words, start).view(printing.OffsetArray)
        start += reader.words
        view.offset = words[start - 1]
        views.append(view)
    results = handler.run(views)
    (ctypes.c_int64 * len(results)).from_address(address + 8 * count)[:] = [*map(id, results)]
    return results
