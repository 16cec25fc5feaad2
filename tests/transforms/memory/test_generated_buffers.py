"""Frees and the arena change no result, and leave no leak, in generated programs."""

from functools import partial

import numpy as np
import pytest
from filechecked import transformed
from generated.allocations import buffer_program

import terrace
from terrace.interpreter import Interpreter
from terrace.transforms.memory import deallocate, plan_memory


def outcomes(call):
    found = []
    for state in range(3):
        arguments = [np.array(state, np.int32), 1, *np.arange(8, dtype=np.int32).reshape(2, 4)]
        results = call(arguments)
        found.append([np.asarray(array).tolist() for array in (*results, *arguments)])
    return found


def interpreted(module, check_leaks):
    return outcomes(partial(Interpreter(module, check_leaks=check_leaks).call, "main"))


@pytest.mark.parametrize("seed", [*range(15), 31])
def test_results_stay_and_nothing_leaks(seed):
    text = buffer_program(seed)
    expected = interpreted(terrace.parse(text), check_leaks=False)
    for passes in [deallocate], [plan_memory], [deallocate, plan_memory]:
        module = transformed(text, *passes, entry="main")
        assert interpreted(module, check_leaks=True) == expected


@pytest.mark.parametrize("seed", range(2))
def test_native_code_agrees(seed):
    module = terrace.parse(buffer_program(seed))
    program = terrace.compile(module)
    expected = interpreted(module, check_leaks=False)
    assert outcomes(lambda arguments: program(*arguments)) == expected
