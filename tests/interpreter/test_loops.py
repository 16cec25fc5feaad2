"""Loops whose trips run at once, and the near misses whose trips must not."""

import numpy as np
import pytest
from interpreted import program, results, trap

from terrace.dialects import scf
from terrace.interpreter import loops
from terrace.ir.syntax import parse_text

M = "memref<8x8xf32>"


def nest(read, written, upper="%c7", source="%a"):
    return program(
        f"(%a: {M}, %b: {M})",
        f"""scf.for %i = %c1 to %c8 step %c1 {{
          %h = arith.subi %i, %c1 : index
          scf.for %j = %c0 to {upper} step %c1 {{
            %k = arith.addi %j, %c1 : index
            %x = memref.load {source}[{read}] : {M} // here
            %y = memref.load %a[{written}] : {M}
            %z = arith.subf %x, %y : f32
            memref.store %z, %a[{written}] : {M}
          }}
        }}
        return""",
    )


@pytest.mark.parametrize("most", [1 << 18, 10, 3])
@pytest.mark.parametrize("aliased", [False, True])
@pytest.mark.parametrize(
    ("source", "read", "written", "upper", "together"),
    [
        ("%b", "%j, %i", "%i, %j", "%c7", [True, True]),
        ("%b", "%i, %j", "%i, %c0", "%c7", [True, False]),
        ("%a", "%h, %j", "%i, %j", "%c7", [False, True]),
        ("%a", "%i, %j", "%i, %k", "%c7", [True, False]),
        ("%a", "%j, %i", "%i, %j", "%c7", [False, False]),
        ("%b", "%h, %j", "%i, %j", "%i", [False, True]),
    ],
)
def test_results_are_those_of_one_trip_at_a_time(
    monkeypatch, most, aliased, source, read, written, upper, together
):
    def run():
        a, b = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
        results(text, a, a if aliased else b)
        return a.tobytes()

    text = nest(read, written, upper, source)
    assert [bool(loops.Trips(op).height) for op in parse_text(text).find(scf.For)] == together
    monkeypatch.setattr(loops, "_MOST_LANES", most)
    quick = run()
    monkeypatch.setattr(loops, "_FEWEST_TRIPS", 99)
    assert quick == run()


def test_every_trip_is_still_checked():
    assert "index 8" in trap(nest("%i, %k", "%i, %j", "%c8", "%b"), *np.ones((2, 8, 8), np.float32))
