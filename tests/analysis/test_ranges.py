"""Whatever the ranges decide is true for every input, with 4-bit integers that often wrap round."""

import itertools
import random

import numpy as np
import pytest

from terrace.analysis.ranges import Ranges
from terrace.dialects import arith
from terrace.interpreter.machine import prepare
from terrace.ir.syntax import parse_text

BINARY = ["addi", "addi", "subi", "muli", "minsi", "maxsi", "minui", "andi"]
DIVISIONS = ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi"]
PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
INPUTS = np.array(list(itertools.product(range(-8, 8), repeat=2)), np.int8).T


def random_program(seed):
    pick = random.Random(seed).choice
    lines = [f"%c{n} = arith.constant {n} : i4" for n in (-1, 0, 1, 2, 3, 7)]
    numbers = ["%a", "%b", "%a", "%b", "%c-1", "%c0", "%c1", "%c7"]
    for n in range(12):
        x, y, z = pick(numbers), pick(numbers), pick(numbers)
        lines.append(f"%p{n} = arith.cmpi {pick(PREDICATES)}, {x}, {z} : i4")
        lines.append(pick([f'cf.assert %p{n}, ""', "", "", ""]))
        ways = [
            *[f"arith.{pick(BINARY)} {x}, {y}"] * 3,
            f"arith.{pick(DIVISIONS)} {x}, {pick(['%c2', '%c3'])}",
            f"arith.select %p{n}, {x}, {y}",
            f"math.absi {x}",
        ]
        lines.append(f"%v{n} = {pick(ways)} : i4")
        numbers += [f"%v{n}"] * 2
    return "func.func @main(%a: i4, %b: i4) {\n" + "\n".join(lines) + "\nreturn }"


def decisions(seed):
    """For each fact, whether it holds for all the inputs that pass the assertions before it."""
    main = parse_text(random_program(seed)).body.entry.first
    values = dict(zip(main.body.entry.arguments, INPUTS, strict=True))
    ranges, alive = Ranges(), np.ones(INPUTS.shape[1], bool)
    for op in ranges.walk(main):
        if op.name == "cf.assert":
            alive &= values[op.condition]
        elif op.values:
            # The rule of a scalar op also takes arrays, and so runs all inputs at once.
            got = prepare(op)(None, *(values[x] for x in op.operands))
            values[op.result] = got = np.broadcast_to(got, alive.shape)
            if isinstance(op, arith.CmpI) and (outcome := ranges.decide(op.result)) is not None:
                yield (got == outcome)[alive].all()
            if chosen := ranges.chosen(op):
                yield (got == values[chosen])[alive].all()


def test_decisions_hold_for_every_input():
    verdicts = {seed: list(decisions(seed)) for seed in range(60)}
    assert [seed for seed, each in verdicts.items() if not all(each)] == []
    assert sum(map(len, verdicts.values())) > 200


@pytest.mark.parametrize(("largest", "outcome"), [(2**62, True), (2**63 - 1, None)])
def test_nothing_is_known_of_a_ceildiv_that_may_wrap_round(largest, outcome):
    module = parse_text(f"""
    func.func @main(%x: index) {{
      %zero = arith.constant 0 : index
      %largest = arith.constant {largest} : index
      %fits = arith.cmpi ule, %x, %largest : index
      cf.assert %fits, ""
      %q = affine.apply affine_map<(x) -> (x ceildiv 4)>(%x)
      %is_natural = arith.cmpi sge, %q, %zero : index
      return
    }}""")
    ranges = Ranges()
    outcomes = [ranges.decide(op.result) for op in ranges.walk(module) if op.name == "arith.cmpi"]
    assert outcomes == [None, outcome]
