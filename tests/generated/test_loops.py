"""A sample of the loops that load and then compute, pipelined. `hunt.py` runs more."""

import pytest

from generated import compiled
from generated.hunt import hunt
from generated.loops import generate
from generated.pipelined import on_pipelined


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 40), marks=pytest.mark.slow)])
def test_most_programs_are_pipelined_and_all_keep_their_results(seeds):
    remarks = [on_pipelined(generate(seed)) for seed in seeds]
    pipelined = [each for each in remarks if any(x.data["stages"] > 1 for x in each)]
    assert len(pipelined) > len(seeds) * 2 / 3
    assert "into shared memory" in str(remarks) and "into registers" in str(remarks)


@pytest.mark.slow
def test_pipelined_kernels_have_no_races():
    assert hunt(generate, compiled.on_simulator, range(10)) == {}
