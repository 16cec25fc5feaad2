import json

import pytest

from terrace import explain
from terrace.cli.main import main
from terrace.errors import UNKNOWN, Location, Note, Remark, Source

PROGRAM = """func.func @main(%x: tensor<256xf32>, %i: index, %j: index, %v: f32)
    -> (tensor<256xf32>, f32) {
  %e = tensor.empty() : tensor<256xf32>
  %t = linalg.exp ins(%x : tensor<256xf32>) outs(%e : tensor<256xf32>) -> tensor<256xf32>
  %u = tensor.insert %v into %t[%i] : tensor<256xf32>
  %old = tensor.extract %t[%j] : tensor<256xf32>
  %w = tensor.insert %old into %u[%j] : tensor<256xf32>
  return %w, %old : tensor<256xf32>, f32
}
"""
UPDATE = """func.func @main(%x: tensor<4xf32>, %i: index, %v: f32) -> tensor<4xf32> {
  %u = tensor.insert %v into %x[%i] : tensor<4xf32>
  return %u : tensor<4xf32>
}
"""
STALE_READ = """func.func @main(%x: tensor<256xf32>, %i: index, %j: index, %v: f32)
    -> (tensor<256xf32>, f32) {
  %t = tensor.insert %v into %x[%j] : tensor<256xf32>
  %u = tensor.insert %v into %t[%i] : tensor<256xf32>
  %k = arith.addi %i, %j : index
  %old = tensor.extract %t[%k] : tensor<256xf32>
  return %u, %old : tensor<256xf32>, f32
}
"""


@pytest.fixture
def explained(tmp_path, capsys):
    def run(text, *flags):
        (path := tmp_path / "program.mlir").write_text(text)
        assert main(["explain", str(path), *flags]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def test_a_copy_has_its_size_its_three_lines_and_a_fix(explained):
    data = explained(STALE_READ, "--json", "--donate", "0")
    (copy,) = data["copies"]
    assert (data["version"], copy["bytes"]) == (1, 1024)
    assert [note["place"]["line"] for note in copy["notes"]] == [3, 4, 6]
    text = explained(STALE_READ, "--donate", "0")
    assert "Copies: 1 (1.0 KiB" in text
    assert "6 | %old = tensor.extract %t[%k]" in text
    assert f"fix: {copy['fix']}" in text


def test_following_the_fix_removes_the_copy(explained):
    assert "donate" in explained(UPDATE)
    assert explained(UPDATE, "--donate", "0").startswith("Copies: none")


def test_the_peak_names_the_buffers_that_are_alive(explained):
    memory = explained(STALE_READ, "--json")["memory"]
    assert (memory["peak_bytes"], memory["arena_bytes"]) == (2048, 1024)
    alive = {(buffer["kept_in"], buffer["place"]["line"]) for buffer in memory["alive"]}
    assert alive == {("arena", 3), ("result", 4)}


def test_a_kernel_has_its_source_its_arguments_and_a_reason_for_each(explained):
    kernel = next(k for k in explained(PROGRAM, "--json")["kernels"] if "linalg.exp" in k["ops"])
    assert len(kernel["captures"]) == len(kernel["arguments"]) == 2
    text = explained(PROGRAM)
    assert "4 | %t = linalg.exp" in text
    assert kernel["captures"][0]["reason"] in text


@pytest.mark.parametrize("spelled", [UPDATE.replace("\n", "\r\n"), "\ufeff" + UPDATE])
def test_line_ends_and_a_byte_order_mark_change_nothing(explained, spelled):
    assert explained(spelled) == explained(UPDATE)


def test_the_reference_target_has_nothing_to_explain(tmp_path, capsys):
    (path := tmp_path / "program.mlir").write_text(UPDATE)
    assert main(["explain", str(path), "--target", "reference"]) == 1
    assert "use --target cpu" in capsys.readouterr().err


def test_other_kinds_are_counted_cut_short_and_kept_printable():
    source = Source("a.mlir", "first\nsecond\n", first_line=10)
    note = Note(UNKNOWN, "nowhere")
    remarks = [Remark("novel", Location(source, 6), "same \x1b[2J", (note,))] * 3
    remarks += [Remark("novel", UNKNOWN, f"other {i}") for i in range(3)]
    data = explain.report(remarks, "main")
    place = data["decisions"]["novel"][0]["place"]
    assert place == {"file": "a.mlir", "line": 11, "column": 1, "text": "second"}
    assert explain.render(data, limit=2).splitlines()[4:] == [
        "Novel: 6 decisions",
        "  same  [2J (3 times)",
        "      11 | second",
        "    nowhere",
        "  other 0",
        "  ... and 2 more (--all shows them)",
    ]
    assert explain.render(data).count("same") == 3
