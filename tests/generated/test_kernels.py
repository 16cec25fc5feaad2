"""A sample of the programs like hand-written kernels, on each target. `hunt.py` runs more."""

import pytest

from generated import compiled, upstream
from generated.hunt import GENERATORS, hunt
from generated.kernels import generate


@pytest.mark.parametrize("judge", [compiled.on_cpu, compiled.on_simulator])
def test_compiled_code_agrees_with_the_interpreter(judge):
    assert hunt(generate, judge, range(10)) == {}


@pytest.mark.slow
@pytest.mark.skipif(not upstream.IS_INSTALLED, reason="needs MLIR 22's mlir-runner")
def test_the_interpreter_agrees_with_upstream():
    assert hunt(GENERATORS["upstream-kernels"], upstream.on_mlir_runner, range(20)) == {}
