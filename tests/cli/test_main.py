"""The `terrace` command, as a user meets it."""

import numpy as np
import pytest

from terrace.cli.compile import file_stems
from terrace.cli.main import main
from terrace.version import VERSION

DOUBLE = """func.func @main(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y = linalg.add ins(%x, %x : tensor<?x3xf32>, tensor<?x3xf32>)
    outs(%x : tensor<?x3xf32>) -> tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def terrace(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with `double.mlir` and `x.npz`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "double.mlir").write_text(DOUBLE)
    np.savez("x.npz", arg0=X, result0=2 * X)

    def run(line, status=0):
        try:
            code = main(line.split())
        except SystemExit as exit:
            code = exit.code
        captured = capsys.readouterr()
        assert code == status, captured
        return captured

    return run


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_run_shows_saves_and_compares(terrace, target):
    shown = terrace(f"run double.mlir --inputs x.npz --expect x.npz -o y.npz --target {target}")
    assert shown == ("result0: float32[2, 3] 0 2 4 6 8 10\nthe results match x.npz\n", "")
    with np.load("y.npz") as saved:
        assert list(saved) == ["result0"] and (saved["result0"] == 2 * X).all()


def test_a_mismatch_fails_and_says_where(terrace):
    np.savez("z.npz", result0=np.asfortranarray(2 * X + (X == 4)).astype(">f4"))
    line = "run double.mlir --target reference --inputs x.npz --expect z.npz"
    assert "1 of 6 elements; at [1, 1] it is 8.0, not 9.0" in terrace(line, 1).err
    terrace(f"{line} --tolerance 0.2")


def test_random_inputs_are_seeded_and_announced(terrace):
    line = "run double.mlir --target reference --size 5"
    first = terrace(line)
    assert "float32[5, 3]" in first.out and "random inputs (seed 0, with 5" in first.err
    assert terrace(line).out == first.out != terrace(f"{line} --seed 1").out


def test_bf16_is_stored_as_bits_and_memrefs_are_saved(terrace, tmp_path):
    (tmp_path / "swap.mlir").write_text("""func.func @swap(%x: bf16, %m: memref<bf16>) -> bf16 {
      %old = memref.load %m[] : memref<bf16>
      memref.store %x, %m[] : memref<bf16>
      return %old : bf16
    }""")
    np.savez("b.npz", arg0=np.uint16(0x3F80), arg1=np.uint16(0x4000), result0=np.uint16(0x4000))
    shown = terrace("run swap.mlir --target reference --inputs b.npz --expect b.npz -o y.npz").out
    assert shown.startswith("result0: bfloat16[] 2\narg1: bfloat16[] 1\n")
    with np.load("y.npz") as saved:
        assert saved["arg1"].dtype == np.uint16 and saved["arg1"] == 0x3F80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inputs nowhere.npz", "cannot read nowhere.npz: No such file"),
        ("--inputs .", "cannot read .: Is a directory"),
        ("--inputs double.mlir", "double.mlir is not an .npz file"),
        ("--inputs cut.npz", "cut.npz is not an .npz file"),
        ("--inputs pickled.npz", "pickled.npz is not an .npz file of numbers"),
        ("--inputs unnamed.npz", "has no array arg0: it holds arr_0"),
        ("--inputs spare.npz", "has the spare array arg1"),
        ("--inputs wide.npz", "got an array of float64"),
        ("--expect wide.npz", "has no array result0"),
        ("-o nowhere/y.npz", "there is no folder nowhere"),
        ("-o .", "it is a folder"),
        ("-o ./double.mlir", "would overwrite double.mlir"),
        ("--entry mian", "@main"),
        ("--donate 3", "cannot donate 3"),
        ("--size 99999999999999999999", "does not fit in memory"),
    ],
)
def test_bad_input_gets_a_cause_and_a_fix(terrace, tmp_path, flags, message):
    (tmp_path / "cut.npz").write_bytes((tmp_path / "x.npz").read_bytes()[:200])
    np.savez("pickled.npz", arg0=np.array([{}]))
    np.savez("unnamed.npz", X)
    np.savez("spare.npz", arg0=X, arg1=X)
    np.savez("wide.npz", arg0=X.astype(float))
    shown = terrace(f"run double.mlir --target reference {flags}", 1)
    assert message in shown.err and "fix: " in shown.err and not shown.out


@pytest.mark.parametrize(
    "line", ["", "walk", "run", "run f --threads 0", "run f --tolerance nan", "compile f"]
)
def test_a_wrong_command_line_has_status_2(terrace, line):
    assert "usage:" in terrace(line, 2).err


def test_help_and_version(terrace):
    assert terrace("--version").out == f"terrace {VERSION}\n"
    for command in "", "run", "check", "bench", "compile":
        assert f"examples:\n  terrace {command}" in terrace(f"{command} --help").out


def test_an_interrupted_write_leaves_the_old_file(terrace, tmp_path, monkeypatch):
    def interrupted(stream, **_):
        stream.write(b"half")
        raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(np, "savez", interrupted)
    assert terrace("run double.mlir --target reference --inputs x.npz -o x.npz", 130) == ("", "")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_check_walks_the_whole_road(terrace):
    lines = terrace("check double.mlir --inputs x.npz --strict").out.splitlines()
    assert {"one-shot-bufferize", "plan-memory", "native"} <= {line.split()[0] for line in lines}
    assert all(line.endswith("  the same") for line in lines[1:-1])


def test_bench_reports_compile_and_call_times(terrace):
    shown = terrace("bench double.mlir --target reference --seconds 0 --donate 0").out
    assert [line.split()[0] for line in shown.splitlines()] == [
        "compile",
        "first",
        "median",
        "fastest",
    ]
    assert "(of 3 calls)" in shown


@pytest.mark.parametrize(("emit", "suffix"), [("llvm", "ll"), ("asm", "s")])
def test_compile_writes_a_file_for_each_kernel(terrace, tmp_path, emit, suffix):
    shown = terrace(f"compile double.mlir --emit {emit} --arch neon -o out/kernels").out
    paths = sorted((tmp_path / "out/kernels").iterdir())
    assert sorted(shown.split()) == [f"out/kernels/{path.stem}.{suffix}" for path in paths]
    assert any("fadd" in path.read_text() for path in paths)


def test_the_kernels_of_a_saved_program_are_for_its_own_target(terrace, tmp_path):
    terrace("compile double.mlir --target cuda-sim --arch sm_90 -o double.terrace")
    paths = terrace("compile double.terrace -o kernels").out.split()
    assert paths and all(".target sm_90" in (tmp_path / path).read_text() for path in paths)


def test_file_names_are_harmless_and_distinct():
    assert file_stems(["../a", "A", "a", "", "x" * 999]) == [
        "___a",
        "A",
        "a-1",
        "kernel",
        "x" * 100,
    ]
