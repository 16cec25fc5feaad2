"""No pass meets a value that is computed from itself."""

import numpy as np
import pytest

import terrace
from terrace.cli import opt
from terrace.dialects import tensor
from terrace.ir.syntax import parse_text
from terrace.transforms.cse import cse

CYCLE = """
  %x = tensor.cast %y : tensor<?xf32> to tensor<?xf32>
  %y = tensor.cast %x : tensor<?xf32> to tensor<?xf32>
"""
UNREACHABLE = f"""func.func @main(%t: tensor<?xf32>) -> index {{
  %zero = arith.constant 0 : index
  cf.br ^end(%t : tensor<?xf32>)
^dead:{CYCLE}
  %unused = tensor.dim %x, %zero : tensor<?xf32>
  cf.br ^end(%x : tensor<?xf32>)
^end(%u: tensor<?xf32>):
  %size = tensor.dim %u, %zero : tensor<?xf32>
  return %size : index
}}"""


def test_a_program_with_a_cycle_that_never_runs_compiles():
    assert terrace.compile(terrace.parse(UNREACHABLE))(np.ones(5, np.float32)) == 5


def test_a_pass_called_alone_first_erases_it():
    cse(module := terrace.parse(UNREACHABLE))
    assert not module.find(tensor.Cast)


@pytest.mark.parametrize("flags", [[], ["--cse"]])
def test_the_command_erases_it_only_if_it_runs_a_pass(flags, tmp_path, capfd):
    (path := tmp_path / "in.mlir").write_text(UNREACHABLE)
    assert opt.main([str(path), *flags]) == 0
    assert ("tensor.cast" in capfd.readouterr().out) == (not flags)


@pytest.mark.parametrize(
    "graph",
    [
        CYCLE,
        f'"my.graph"() ({{ {CYCLE} }}) : () -> ()',
        "%x = scf.execute_region -> i32 { scf.yield %x : i32 }",
    ],
)
def test_a_cycle_in_a_graph_is_refused(graph):
    with pytest.raises(terrace.UnsupportedError, match="depends on its own result"):
        cse(parse_text(graph, allow_unregistered=True))


def test_a_cycle_through_an_unknown_op_stays():
    text = '%x = "my.delay"(%y) : (f32) -> f32  %y = arith.negf %x : f32'
    cse(module := parse_text(text, allow_unregistered=True))
    assert [op.name for op in module.body.entry] == ["my.delay", "arith.negf"]
