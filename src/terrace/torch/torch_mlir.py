"""Asking torch-mlir for one op's linalg form.

Each op is lowered alone, by `torch-mlir-opt` in a process of its own. So a failure names its op, a
crash harms nobody, and the equal layers of a model are lowered once. Answers go in the disk cache.
"""

import functools
import importlib.metadata
import re
import struct
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from terrace import system
from terrace.backends import cache
from terrace.dialects import func
from terrace.errors import Error, UnsupportedError
from terrace.ir.syntax import parse_text
from terrace.ir.types import DYNAMIC
from terrace.torch import nodes

_PIPELINES = (
    "torchdynamo-export-to-torch-backend-pipeline",
    "torch-backend-to-linalg-on-tensors-backend-pipeline",
)
_TOOL = "torch_mlir/_mlir_libs/torch-mlir-opt"
_SECONDS = 120


class Tensor(NamedTuple):
    """A tensor that the function takes or gives."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        sizes = ",".join("?" if size == DYNAMIC else str(size) for size in self.shape)
        signed = self.dtype.is_signed and not self.dtype.is_floating_point
        return f"!torch.vtensor<[{sizes}],{'s' * signed}{nodes.ELEMENTS[self.dtype]}>"


class Integer:
    """An integer that the function takes, as `i64`."""

    def __str__(self) -> str:
        return "!torch.int"


def request(op: str, arguments: Iterable[Any], results: Sequence[Tensor]) -> str:
    """A function that applies `op`. Its parameters are each `Tensor` and `Integer`, in order."""
    parameters, lines = list[str](), list[str]()

    def define(text: str, type: str) -> tuple[str, str]:
        lines.append(f"%{len(lines)} = {text}")
        return f"%{len(lines) - 1}", type

    def apply(name: str, given: Iterable[Any], result: str) -> str:
        pairs = [operand(each) for each in given]
        names, types = (", ".join(pair[i] for pair in pairs) for i in (0, 1))
        return f'"torch.{name}"({names}) : ({types}) -> ({result})'

    def operand(given: Any) -> tuple[str, str]:
        if isinstance(given, Tensor | Integer):
            parameters.append(f"%arg{len(parameters)}: {given}")
            return f"%arg{len(parameters) - 1}", str(given)
        if isinstance(given, list | tuple):
            items = nodes.items(given)
            return define(
                apply("prim.ListConstruct", items, "!torch.list<int>"), "!torch.list<int>"
            )
        kind, literal = _literal(given)
        return define(f"torch.constant.{kind} {literal}", f"!torch.{kind}")

    types = ", ".join(map(str, results))
    lines.append(f"%r:{len(results)} = {apply(op, arguments, types)}")
    lines.append(f"return {', '.join(f'%r#{i}' for i in range(len(results)))} : {types}")
    # With this attribute, a dynamic size is never a 1 that is to be broadcast.
    strict = "attributes {torch.assume_strict_symbolic_shapes}"
    return "\n".join(
        [f"func.func @op({', '.join(parameters)}) -> ({types}) {strict} {{", *lines, "}"]
    )


def _literal(given: bool | float | str | None) -> tuple[str, str]:
    match given:
        case None:
            return "none", ""
        case bool():
            return "bool", str(given).lower()
        case int():
            return "int", str(given)
        case float():
            return "float", f"0x{struct.pack('>d', given).hex()}"
        case str():
            return "str", '"' + "".join(f"\\{byte:02X}" for byte in given.encode()) + '"'


def lower(requests: Iterable[str]) -> dict[str, func.Func | str]:
    """For each request the function in linalg, or what went wrong."""
    distinct = list(dict.fromkeys(requests))
    answers = system.in_parallel(_answer, distinct)
    return {text: _read(answer) for text, answer in zip(distinct, answers, strict=True)}


def _answer(text: str) -> str:
    tool, version = installed()
    key = cache.key("torch-mlir", version, text)
    if (found := cache.default().get(key)) is not None:
        return found.decode()
    flags = "--mlir-disable-threading", f"--pass-pipeline=builtin.module({','.join(_PIPELINES)})"
    try:
        done = subprocess.run(
            [tool, *flags], input=text, capture_output=True, text=True, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as cause:
        return f"!it did not run: {cause}"
    if done.returncode < 0:
        return "!it crashed"  # Not kept, since the process may have been killed from outside.
    complaint = re.search(r"error: (.*?)( that was explicitly|: %|$)", done.stderr, re.MULTILINE)
    answer = f"!{complaint[1] if complaint else 'it failed'}" if done.returncode else done.stdout
    cache.default().put(key, answer.encode())
    return answer


def _read(answer: str) -> func.Func | str:
    if answer.startswith("!"):
        return f"torch-mlir cannot lower it ({answer[1:]})"
    try:
        return parse_text(answer, "<torch-mlir>").find(func.Func)[0]
    except Error as error:
        return f"terrace refuses torch-mlir's form of it ({error.message})"


@functools.cache
def installed() -> tuple[str, str]:
    """The tool's path and version."""
    try:
        package = importlib.metadata.distribution("torch-mlir")
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(
            "compiling a PyTorch model needs torch-mlir, which is not installed",
            fix="install terrace with its torch extra: pip install '.[torch]' in the checkout",
        ) from None
    return str(package.locate_file(_TOOL)), package.version
