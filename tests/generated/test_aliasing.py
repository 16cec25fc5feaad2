"""A sample of the programs that tempt a bufferizer. `hunt.py` runs more."""

import pytest

from generated.aliasing import generate
from generated.compiled import on_cpu
from generated.hunt import hunt, reduced, verdict
from generated.stages import bufferized, on_buffers
from terrace.transforms.bufferize.plan import Rule, disabled

SEEDS = range(200)


@pytest.mark.parametrize("seed", SEEDS)
def test_buffers_give_what_tensors_do(seed):
    on_buffers(generate(seed))


def test_native_code_does_too():
    assert hunt(generate, on_cpu, SEEDS[::50]) == {}


@pytest.mark.parametrize(
    "rule",
    ["LATER_READ", "SAME_OP_READ", "DOUBLE_WRITE", "READ_ONLY", "CAPTURED", "CARRIED", "ESCAPED"],
)
def test_the_programs_catch_an_analysis_that_lacks_a_rule(rule):
    with disabled(Rule[rule]):
        assert any(verdict(bufferized, generate(seed)) for seed in SEEDS)


@pytest.mark.slow
def test_a_failure_is_reduced():
    with disabled(Rule.READ_ONLY):
        cases = sorted(map(generate, range(30)), key=lambda case: len(case.text))
        case = next(each for each in cases if verdict(bufferized, each))
        shorter = reduced(bufferized, case)
        assert verdict(bufferized, shorter)
    assert len(shorter.module.walk()) < len(case.module.walk()) / 2
    assert verdict(on_buffers, shorter) is None
