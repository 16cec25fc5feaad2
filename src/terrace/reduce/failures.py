"""How terrace fails on a case, told so that two failures can be found to be the same one."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from terrace import api
from terrace.errors import Error
from terrace.outcome import compiles_exactly, interpreted, observe, stopped_clocks, usual_tolerance
from terrace.reduce.case import Case
from terrace.reduce.isolation import isolated

_COMPILER, _INTERPRETER, _CODE = "the compiler", "the interpreter", "the compiled code"
_PARTICULARS = re.compile(r"<.*>|\[.*\]|\(.*\)|[%@][\w#.$-]+|\d+")
"""The parts of a message that change as a program shrinks."""


class Failure(NamedTuple):
    kind: str
    """Equal for two cases that fail in the same way."""
    description: str
    is_of_program: bool = False
    """The interpreter cannot run it, so nothing is known to be wrong with the compiler."""


def warm_up(options: api.Options) -> None:
    """Load the compiler once, and not in each trial's process. Wrong options are refused here."""
    target = "cuda-sim" if options.target == "cuda" else options.target  # CUDA cannot fork.
    compiled = api.Options(target, arch=options.arch, kernel=options.kernel)
    for each in compiled, api.Options("reference"):
        api.build(api.parse("func.func @main() { return }"), each)()


def failure(
    case: Case, options: api.Options, tolerance: float | None, timeout: float
) -> Failure | None:
    """Compile and run a case in another process, and compare it with the interpreter."""
    assert case.entry
    options = dataclasses.replace(
        options,
        entry=case.entry.sym_name,
        donate=case.donate,
        externals=stopped_clocks(case.module),
    )

    def steps() -> Iterator[str | Failure]:
        """Who is about to work, and at last the failure, if there is one."""
        yield (who := _COMPILER)
        try:
            compilation = api.prepare(case.module, options)
            compilation.context.saves_bugs = False
            program = compilation.finish()
            yield (who := _INTERPRETER)
            plain = interpreted(case.module, program.signature, options.externals)
            arguments = program.signature.bind(case.arguments)[0]
            want = observe(program.signature, arguments, plain)
            yield (who := _CODE)
            got = observe(program.signature, arguments, program)
        except Exception as error:  # One that is no `terrace.Error` is a crash too.
            is_ours = isinstance(error, Error)
            yield _failed(who, f"fails: {error.message if is_ours else repr(error)}")
            return
        is_exact = compiles_exactly(case.module, strict=options.strict)
        usual = 0 if is_exact else usual_tolerance(case.module, options)
        if problem := got.difference(want, usual if tolerance is None else tolerance):
            yield Failure("a difference", f"{_CODE} differs from {_INTERPRETER}: {problem}")

    reports, accident = isolated(steps, timeout)
    last = reports[-1] if reports else _COMPILER
    if isinstance(last, Failure):
        return last
    return _failed(last, accident) if accident else None


def _failed(who: str, how: str) -> Failure:
    return Failure(f"{who} {_PARTICULARS.sub('', how)}", f"{who} {how}", who == _INTERPRETER)
