from pathlib import Path

import pytest

from terrace.backends.saved.source import KeptSource
from terrace.ir.syntax import op_text, parse_file, parse_text

EXAMPLES = sorted((Path(__file__).parents[2] / "dialects" / "examples").glob("*.mlir"))
MANY = ", ".join(map(str, range(20)))
CONSTANTS = f"""memref.global "private" constant @g : memref<20xi4> = dense<[{"-1, 2, " * 9} 3, 4]>
func.func @"a\\0A\\FF"() attributes {{notes = [dense<[{MANY}]> : tensor<20xi8>]}} {{
  %v = arith.constant dense<[{MANY}]> : vector<20xindex> loc("model.py":3:4)
  %b = arith.constant dense<[{"true, " * 19} false]> : tensor<20xi1>
  %r = arith.constant dense_resource<terrace.dense.0> : tensor<2xi8>
  %elided = arith.constant dense_resource<gone> : tensor<2xi8>
  return
}}
{{-# dialect_resources: {{ builtin: {{ terrace.dense.0: "0x010000000709" }} }} #-}}"""


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_op_comes_back_on_its_line(path):
    module = parse_file(path, allow_unregistered=True)
    again = KeptSource.of(module).module()
    assert op_text(again, generic=True) == op_text(module, generic=True)
    for old, new in zip(module.walk(), again.walk(), strict=True):
        assert old.location.line in (0, new.location.line)


def test_constants_of_every_kind_come_back():
    module = parse_text(CONSTANTS)
    kept = KeptSource.of(module)
    assert len(kept.weights) == 4
    resource = "dense_resource<terrace.dense.0>"
    wanted = op_text(module, debuginfo=True).replace(resource, "dense<[7, 9]>")
    assert op_text(kept.module(), debuginfo=True) == wanted.partition("\n\n{-#")[0]
