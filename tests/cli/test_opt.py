"""terrace-opt: its flags, pipelines and files, and the examples in its manual."""

import io
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from terrace.cli import opt, reference
from terrace.ir import pipeline
from terrace.ir.symbols import symbol_name

DOCS = Path(__file__).parents[2] / "docs"
TWICE = """func.func @f(%x: i32) -> (i32, i32) {
  %a = arith.muli %x, %x : i32
  %b = arith.muli %x, %x : i32
  return %a, %b : i32, i32
}
"""
NESTED = """func.func private @a()
gpu.module @k { func.func private @b() }
func.func private @c()
"""


@dataclass(frozen=True)
class Options:
    num_stages: int = 1
    peel: bool = False
    sizes: tuple[int, ...] = ()
    mode: Literal["fast", "safe"] | None = None


@pytest.fixture
def run(capfd, monkeypatch):
    def run(*argv, text=TWICE):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return opt.main(list(map(str, argv))), *capfd.readouterr()

    return run


@pytest.fixture
def seen(monkeypatch):
    """For each run of the pass --spy: the symbols that it saw, and its options."""
    calls = []

    def spy(module, options, context):
        calls.append(([symbol_name(op) for op in module.regions[0].entry], options))

    monkeypatch.setitem(pipeline.PASSES, "spy", pipeline.Pass("spy", spy, Options, False))
    return calls


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "flags",
    [["--cse"], ["-cse", "-"], ["-pass-pipeline", "builtin.module( func.func( cse ), any() )"]],
)
def test_passes_run_however_they_are_spelled(run, flags):
    status, out, err = run(*flags)
    assert (status, out.count("arith.muli"), err) == (0, 1, "")


def test_options_are_converted_to_their_types(run, seen):
    run("--spy=num-stages=3 peel sizes=4,8 mode=safe", "--spy", "--spy=peel=0")
    run("--pass-pipeline=builtin.module(spy{num-stages=3 peel=true sizes={4, 8} mode='safe'})")
    given = Options(3, True, (4, 8), "safe")
    assert [options for _, options in seen] == [given, Options(), Options(), given]


def test_a_nested_pipeline_sees_only_its_own_op(run, seen):
    text = "builtin.module(func.func(spy), gpu.module(spy, func.func(spy)), spy)"
    assert run(f"--pass-pipeline={text}", text=NESTED)[1] == run(text=NESTED)[1]
    assert [names for names, _ in seen] == [["a"], ["c"], ["b"], ["b"], ["a", "k", "c"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--canonicalise"], "did you mean --canonicalize?"),
        (["--split-input-files"], "did you mean --split-input-file?"),
        (["--spy=num-stage=2"], "did you mean num-stages?"),
        (["--spy=num-stages=two"], "give an integer"),
        (["--spy=mode=slow"], "give fast or safe"),
        (["--pass-pipeline=cse"], "must start with 'builtin.module('"),
        (["--pass-pipeline="], "needs the name"),
        (["--pass-pipeline=builtin.module(csee)"], "did you mean cse?"),
        (["--pass-pipeline=builtin.module(cse"], "needs ',' or ')'"),
        (["--pass-pipeline=builtin.module(cse))"], "goes on after"),
        (["--pass-pipeline=builtin.module(scf.for(cse))"], "no function or module"),
        (["--pass-pipeline=builtin.module(cse)", "--cse"], "cannot be mixed"),
        (["a.mlir", "b.mlir"], "unrecognized arguments: b.mlir"),
        (["-o"], "expected one argument"),
    ],
)
@pytest.mark.usefixtures("seen")
def test_a_wrong_command_line_gets_a_fix(run, flags, message):
    status, out, err = run(*flags)
    assert (status, out) == (2, "")
    assert message in err


def test_a_pass_cannot_delete_the_function_that_it_is_nested_on(run):
    status, out, err = run("--pass-pipeline=builtin.module(func.func(symbol-dce))", text=NESTED)
    assert (status, out) == (1, "") and "needs to see all users of @a" in err


def test_each_part_of_a_split_file_stands_alone(run):
    text = f"{TWICE}// -----\r\noops\n// -----\n{TWICE}"
    status, out, err = run("--split-input-file", text=text)
    assert [part.count("@f") for part in out.split("// -----\n")] == [1, 0, 1]
    assert status == 1 and err.startswith("<stdin>:7:1: error: there is no op 'oops'")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("oops // expected-error {{no op}}", ""),
        ("// expected-error-re @+1 {{no {{o.}} 'oops'}}\noops", ""),
        ("oops\n// expected-error @above {{no op}}", ""),
        (
            "%a = index.sizeof // expected-note {{first}}\n"
            "%a = index.sizeof // expected-error {{twice}}",
            "",
        ),
        ("oops", "unexpected error"),
        ("oops // expected-error {{other words}}", "was not produced"),
        ("// expected-error {{no op}}\noops", "was not produced"),
        ("module {} // expected-error {{anything}}", "was not produced"),
    ],
)
def test_diagnostics_are_compared_with_comments(run, text, complaint):
    status, _, err = run("--verify-diagnostics", text=text)
    assert status == bool(complaint) == bool(err)
    assert complaint in err


def test_the_output_file_is_replaced_only_on_success(run, tmp_path):
    (path := tmp_path / "both.mlir").write_text(TWICE)
    assert run("-o", path, "--split-input-file", text=f"{TWICE}// -----\noops")[0] == 1
    assert path.read_text() == TWICE
    assert run(path, "--cse", f"-o={path}") == (0, "", "")
    assert path.read_text() == run("--cse")[1]
    assert "cannot write" in run("-o", tmp_path / "missing" / "out.mlir")[2]
    assert list(tmp_path.iterdir()) == [path]


def test_printing_flags(run):
    assert '"arith.muli"(' in run("--mlir-print-op-generic")[1]
    assert 'loc("<stdin>":2:8)' in run("--mlir-print-debuginfo")[1]
    applied = "%0 = affine.apply affine_map<() -> (1)>()"
    assert (
        "#map" in run(text=applied)[1]
        and applied in run("-mlir-print-local-scope", text=applied)[1]
    )
    assert run("--allow-unregistered-dialect", text='"a.b"() : () -> ()')[0] == 0


def test_dumps_and_times_go_to_standard_error(run):
    def dumps(*flags):
        return re.findall(r"IR Dump (\w+) cse", run("--cse", "--cse", *flags)[2])

    assert (
        dumps("--mlir-print-ir-before-all", "--mlir-print-ir-after-all") == ["Before", "After"] * 2
    )
    assert dumps("--mlir-print-ir-after-change") == ["After"]
    assert re.findall(r"%\)  (\w+)", run("--cse", "--mlir-timing")[2]) == [
        "Parser",
        "cse",
        "Output",
        "Total",
    ]


def test_what_cannot_be_loaded_is_reported(run, tmp_path):
    (path := tmp_path / "broken.py").write_text("1 / 0")
    status, _, err = run("--load", path)
    assert status == 1 and "ZeroDivisionError" in err


def test_the_manuals_lit_example_passes(run, tmp_path):
    (path := tmp_path / "test.mlir").write_text(text := blocks("terrace-opt.md", "mlir")[0])
    status, out, err = run(path, *re.search(r"terrace-opt %s (.*) \|", text)[1].split())
    assert (status, err) == (0, "")
    subprocess.run([sys.executable, "-m", "filecheck", path], input=out, text=True, check=True)


def test_the_manuals_extension_works(tmp_path):
    (code,), (source,), (session,) = (
        blocks("extending.md", x) for x in ("python", "mlir", "console")
    )
    command, printed = session.removeprefix("$ ").split("\n", 1)
    (tmp_path / "shade.py").write_text(code)
    (tmp_path / "cube.mlir").write_text(source)
    start = [sys.executable, "-c", "from terrace.cli.opt import main; exit(main())"]
    out = subprocess.check_output([*start, *shlex.split(command)[1:]], cwd=tmp_path, text=True)
    assert out.strip() == printed.strip()


def test_the_reference_is_current():
    is_current = (DOCS / "reference.md").read_text() == reference.page()
    assert is_current, f"run: {reference.COMMAND}"
