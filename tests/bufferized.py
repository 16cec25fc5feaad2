"""Bufferize a small program, check that it still means the same, and count its copies."""

from typing import NamedTuple

import numpy as np

import terrace
from terrace import interpreter
from terrace.dialects import func
from terrace.ir.attributes import FALSE, TRUE
from terrace.ir.pipeline import Context
from terrace.ir.types import RankedTensorType
from terrace.ir.verifier import verify
from terrace.transforms.bufferize import WHOLE_PROGRAM, one_shot_bufferize

ALIASES = """
!t = tensor<8xf32>
!h = tensor<4xf32>
!d = tensor<?xf32>
#id = affine_map<(i) -> (i)>
#back = affine_map<(i) -> (7 - i)>
"""
CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %f = arith.constant -3.0 : f32
  %g = arith.constant 50.0 : f32
"""


class Outcome(NamedTuple):
    module: object
    remarks: list

    @property
    def reasons(self):
        return sorted(remark.data["reason"] for remark in self.remarks)

    def count(self, name):
        return sum(op.name == name for op in self.module.walk())


def program(body, results="!t", others=""):
    """A main with a donated %a and %b, a read-only %x, a count %n and a condition %p."""
    signature = f"(%a: !t, %b: !t, %x: !t, %n: index, %p: i1) -> ({results})"
    return f"{ALIASES}{others}\nfunc.func @main{signature} {{{CONSTANTS}{body}\n}}"


def _arguments(n):
    tensors = [np.arange(start, start + 8, dtype=np.float32) for start in (1, 11, 21)]
    return [*tensors, np.array(n), np.array(n % 2 == 1)]


def bufferized(text, options=WHOLE_PROGRAM):
    """Asserts equal results for 0 to 3 trips, one remark a copy, and that %x is left alone."""
    module, context = terrace.parse(text), Context(entry="main")
    main = next(each for each in module.find(func.Func) if each.sym_name == "main")
    for index, type in enumerate(main.function_type.inputs):
        if isinstance(type, RankedTensorType):
            main.set_argument_attribute(
                index, "bufferization.writable", TRUE if index < 2 else FALSE
            )
    original = module.clone()
    one_shot_bufferize(module, options, context)
    verify(module)
    assert not any("tensor" in str(value.type) for op in module.walk() for value in op.values)
    for n in range(4):
        expected, given = interpreter.run(original, "main", _arguments(n)), _arguments(n)
        actual = interpreter.run(module, "main", given)
        for found, right in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(found, right)
        np.testing.assert_array_equal(given[2], _arguments(n)[2])
    outcome = Outcome(module, context.remarks)
    assert outcome.count("memref.copy") == len(outcome.remarks)
    return outcome
