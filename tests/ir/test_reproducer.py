"""A compiler bug names its pass, and saves a file and a command that show it again."""

import shlex
from dataclasses import replace

import pytest

import terrace
from terrace import road, target
from terrace.backends.cpu import link
from terrace.cli import opt, opt_passes
from terrace.dialects import func
from terrace.ir import reproducer
from terrace.ir.pipeline import PASSES, Context, Pipeline, Step

TEXT = """func.func @"it's"(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = arith.constant dense_resource<w> : tensor<2xf32>
  %y = arith.addf %x, %w : tensor<2xf32>
  return %y : tensor<2xf32>
}
{-# dialect_resources: { builtin: { w: "0x040000000000803F00000040" } } #-}"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path / "a folder's name"))
    monkeypatch.delenv("TERRACE_VERIFY")


def plant(monkeypatch, name, fault):
    """Make a pass of the CPU's road go on to `fault(module, context)`."""

    def run(module, options, context):
        healthy.run(module, options, context)
        fault(module, context)

    healthy = PASSES[name]
    monkeypatch.setitem(PASSES, name, broken := replace(healthy, run=run))
    steps = (replace(s, pass_=broken) if s.pass_ is healthy else s for s in road.CPU.steps)
    monkeypatch.setattr(road, "CPU", Pipeline(*steps))


def reproduce(capsys, **options):
    with pytest.raises(terrace.CompilerBugError) as caught:
        terrace.compile(terrace.parse(TEXT), **options)
    tool, *arguments = shlex.split(str(caught.value).splitlines()[-1])
    assert (tool, arguments[0]) == ("terrace-opt", str(caught.value.reproducer))
    assert opt.main(arguments) == 1
    assert caught.value.message in capsys.readouterr().err
    return caught.value


def test_a_crash_is_reproduced_with_the_compilations_options(monkeypatch, capsys):
    def fault(_, context):
        raise KeyError(context.target, context.strict, context.entry)

    plant(monkeypatch, "one-shot-bufferize", fault)
    bug = reproduce(capsys, arch="neon", strict=True)
    assert bug.message.startswith("the pass one-shot-bufferize failed: KeyError")
    assert repr(target.named("neon")) in bug.message
    assert "memref<" not in bug.reproducer.read_text()


def test_invalid_ir_is_traced_back_to_its_pass(monkeypatch, capsys):
    def fault(module, _):
        module.find(func.Func)[0].sym_visibility = "secret"

    plant(monkeypatch, "lower-affine", fault)
    bug = reproduce(capsys)
    assert bug.message.startswith("the pass lower-affine made invalid IR")
    assert "0000803F00000040" in bug.reproducer.read_text()


def test_a_crash_of_llvm_on_host_code_is_one_too(monkeypatch, capsys):
    foreign = "define void @f() { call void @llvm.nvvm.membar.gl() ret void }"
    monkeypatch.setattr(link.Layout, "host_text", lambda _: foreign)
    assert "link-host-code failed: RuntimeError: LLVM crashed" in reproduce(capsys).message


def test_so_is_a_crash_while_a_gpus_host_code_is_prepared(monkeypatch, capsys):
    monkeypatch.setattr("terrace.backends.cuda.runtime.program.CudaProgram", lambda *_: 1 / 0)
    assert "link-host-code failed: ZeroDiv" in reproduce(capsys, target="cuda-sim").message


def test_each_step_of_each_road_can_be_spelled():
    for step in *road.CPU.steps, *road.CUDA.steps:
        [read] = opt_passes.parse_pipeline(f"builtin.module({step.text})").steps
        assert (read.pass_, read.options) == (step.pass_, step.options or step.pass_.options())


def test_a_gpu_context_reads_back_and_only_the_newest_files_are_kept():
    context = Context(gpu=target.gpu_named("sm_90"), tuning=target.Tuning((64, 64, 32)), tf32=True)
    for number in range(reproducer.KEPT + 3):
        module = terrace.parse(f"func.func private @f{number}()")
        path = reproducer.save(module, [Step(PASSES["cse"])], context)
    assert len(list(path.parent.iterdir())) == reproducer.KEPT
    found = reproducer.read(path.read_bytes(), "")
    assert found == ("builtin.module(cse)", replace(context, saves_bugs=False))


def test_an_unwritable_cache_folder_is_not_the_end(tmp_path, monkeypatch, capsys):
    (tmp_path / "a folder's name").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    plant(monkeypatch, "decompose", lambda *_: 1 / 0)
    assert reproduce(capsys).reproducer.parent.parent == tmp_path


def test_another_file_is_no_reproducer(tmp_path, capsys):
    (path := tmp_path / "plain.mlir").write_text(TEXT)
    assert opt.main([str(path), "--run-reproducer"]) == 1
    assert "is not a reproducer" in capsys.readouterr().err
