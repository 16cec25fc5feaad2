"""Generated tensor programs mean the same on buffers. `differences.py` runs many more."""

import pytest
from differences import difference, options_for, reduced
from generated_programs import tensor_program

from terrace.transforms.bufferize import WHOLE_PROGRAM
from terrace.transforms.bufferize.plan import Rule, disabled

SEEDS = range(200)


@pytest.mark.parametrize("seed", SEEDS)
def test_buffers_give_what_tensors_do(seed):
    assert difference(tensor_program(seed), options_for(seed), native=seed % 50 == 0) is None


@pytest.mark.parametrize("rule", [Rule.LATER_READ, Rule.SAME_OP_READ, Rule.READ_ONLY])
def test_the_programs_catch_an_analysis_that_lacks_a_rule(rule):
    with disabled(rule):
        assert any(difference(tensor_program(seed), last="bufferized") for seed in SEEDS)


def test_a_failure_is_reduced():
    with disabled(Rule.READ_ONLY):
        programs = sorted(map(tensor_program, range(30)), key=lambda program: len(program.text))
        program = next(each for each in programs if difference(each, last="bufferized"))
        shorter = reduced(program, WHOLE_PROGRAM, native=False)
        assert difference(shorter)
    assert shorter.text.count("\n") < program.text.count("\n")
    assert difference(shorter) is None
