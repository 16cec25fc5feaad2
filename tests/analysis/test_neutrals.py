import math

import pytest

from terrace.analysis.nests import COMBINERS
from terrace.analysis.neutrals import neutral, of_no_terms
from terrace.ir.types import F32, I1, I8, INDEX


@pytest.mark.parametrize(
    ("kinds", "element", "number"),
    [
        ("add addf", F32, -0.0),
        ("mul mulf", F32, 1.0),
        ("maximumf", F32, -math.inf),
        ("minimumf", F32, math.inf),
        ("maxnumf minnumf", F32, math.nan),
        ("add addi or ori xor xori maxu maxui", I8, 0),
        ("mul muli", I8, 1),
        ("and andi minu minui", I8, -1),
        ("maxs maxsi", I8, -128),
        ("mins minsi", I8, 127),
        ("maxsi", INDEX, -(2**63)),
        ("mul and minui maxsi", I1, 1),
        ("add or xor maxui minsi", I1, 0),
    ],
)
def test_both_spellings_of_a_kind_have_its_neutral(kinds, element, number):
    assert {repr(neutral(kind, element)) for kind in kinds.split()} == {repr(number)}


def test_only_a_sum_of_no_terms_differs_from_the_neutral():
    assert math.copysign(1, of_no_terms("add", F32)) == 1
    for op, kind in COMBINERS.items():
        element = F32 if op.name.endswith("f") else I8
        if kind != "add":
            assert repr(of_no_terms(kind, element)) == repr(neutral(kind, element))
