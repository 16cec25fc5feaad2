"""Run passes on IR text, then FileCheck the result or compare it with the original by running."""

import importlib
import io
import pkgutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np

import terrace.transforms
from terrace import interpreter
from terrace.ir.pipeline import PASSES, Context, NoOptions, Pass, Pipeline, Step
from terrace.ir.syntax import parse_text


@cache
def _pass(flag):
    for module in pkgutil.walk_packages(terrace.transforms.__path__, "terrace.transforms."):
        if flag in PASSES:
            break
        importlib.import_module(module.name)
    return PASSES[flag]


def step(name, change=lambda module: None, reassociates=False, **flags):
    """A step of a pipeline, whose pass calls `change(module)`."""
    return Step(Pass(name, lambda module, *_: change(module), NoOptions, reassociates), **flags)


def transformed(text, *passes, **context):
    """The verified module after `passes`: each a flag such as "cse", a `Pass` or a `Step`."""
    found = [_pass(each.lstrip("-")) if isinstance(each, str) else each for each in passes]
    module = parse_text(text)
    steps = [each if isinstance(each, Step) else Step(each) for each in found]
    Pipeline(*steps).run(module, Context(**context))
    return module


def filecheck(output, checks):
    """Assert that `output` matches the `// CHECK` lines in `checks`."""
    from filecheck.matcher import Matcher
    from filecheck.options import parse_argv_options

    with tempfile.TemporaryDirectory() as folder:
        wanted, given = Path(folder, "checks"), Path(folder, "output")
        wanted.write_text(checks)
        given.write_text(output)
        options = parse_argv_options(["filecheck", str(wanted), "--input-file", str(given)])
        with redirect_stdout(io.StringIO()) as report, redirect_stderr(report):
            status = Matcher.from_opts(options).run()
    assert status == 0, f"{report.getvalue()}\n{output}"


def check(text, *passes, **context):
    """Run `passes`, match the result against the `// CHECK` lines of `text`, and return it."""
    module = transformed(text, *passes, **context)
    filecheck(str(module), text)
    return module


def same_results(text, module, *arguments, entry="main"):
    """Assert that `module` gives exactly what `text` does, also in the arguments that it writes."""
    outcomes = []
    for program in parse_text(text), module:
        copies = [np.array(argument) for argument in arguments]
        outcomes.append([*interpreter.run(program, entry, copies), *copies])
    for expected, actual in zip(*outcomes, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return outcomes[1][: len(outcomes[1]) - len(arguments)]
