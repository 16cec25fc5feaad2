"""Frees and the arena change no result, and leave no leak, in generated programs."""

import numpy as np
import pytest
from filechecked import transformed
from generated_buffers import buffer_program

from terrace import interpreter
from terrace.ir.syntax import parse_text
from terrace.transforms.memory import deallocate, plan_memory


def outcomes(module, check_leaks):
    found = []
    for state in range(3):
        arguments = [np.array(state, np.int32), 1, *np.arange(8, dtype=np.int32).reshape(2, 4)]
        results = interpreter.run(module, "main", arguments, check_leaks=check_leaks)
        found.append([np.asarray(array).tolist() for array in (*results, *arguments)])
    return found


@pytest.mark.parametrize("seed", range(25))
def test_results_stay_and_nothing_leaks(seed):
    text = buffer_program(seed)
    expected = outcomes(parse_text(text), check_leaks=False)
    for pass_ in deallocate, plan_memory:
        assert outcomes(transformed(text, pass_, entry="main"), check_leaks=True) == expected
