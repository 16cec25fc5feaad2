"""Runs small programs in the interpreter, for its tests."""

import pytest

from terrace.errors import ExecutionError
from terrace.interpreter import run
from terrace.ir.syntax import parse_text

_CONSTANTS = " ".join(f"%c{n} = arith.constant {n} : index" for n in range(9))


def program(signature, body, before=""):
    """The text of `@main`, whose body may use `%c0` to `%c8`, `%zero` and `%one`."""
    return f"""{before}
    func.func @main{signature} {{
      {_CONSTANTS} %zero = arith.constant 0.0 : f32 %one = arith.constant 1.0 : f32
      {body}
    }}"""


def results(text, *arguments, **options):
    return run(parse_text(text), "main", arguments, **options)


def lists(text, *arguments, **options):
    return [result.tolist() for result in results(text, *arguments, **options)]


def trap(text, *arguments, **options):
    """The error that a program must raise, on the line that is marked `// here`."""
    with pytest.raises(ExecutionError) as caught:
        results(text, *arguments, **options)
    assert "// here" in text.splitlines()[caught.value.location.line - 1], caught.value
    return str(caught.value)
