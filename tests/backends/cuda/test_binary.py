"""What `terrace compile`, `terrace explain` and `terrace-opt` show of CUDA kernels."""

import json

import pytest
from filechecked import transformed
from new_process import run_python
from on_gpu import lowered, needs_ptxas, ptx_of

import terrace
from terrace.backends.binary import compile_kernels
from terrace.backends.cuda import ptxas
from terrace.backends.cuda.binary import kernels_of
from terrace.backends.cuda.resources import resident_blocks
from terrace.cli.main import main
from terrace.target import GPUS

TEXT = """
func.func @main(%a: tensor<32x256xf16>, %b: tensor<256x32xf16>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %r = linalg.matmul ins(%a, %b : tensor<32x256xf16>, tensor<256x32xf16>)
      outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %r : tensor<32x32xf32>
}"""


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "model.mlir").write_text(TEXT)
    return str(path)


def test_binaries_survive_printing_and_hold_no_names():
    compilation = lowered(TEXT)
    again = terrace.parse(str(compilation.module))
    assert kernels_of(again) == kernels_of(compilation.module)
    assert ptx_of(lowered(TEXT.replace("@main", "@other"))) == ptx_of(compilation)


def test_a_binary_of_another_format_is_refused():
    text = str(lowered(TEXT).module).replace("terrace.format = 2", "terrace.format = 0")
    with pytest.raises(terrace.Error, match="not made by this version"):
        kernels_of(terrace.parse(text))


def test_the_pass_alone_refuses_a_constant_that_it_cannot_read():
    text = """module attributes {gpu.container_module} { gpu.module @kernels {
      gpu.func @k(%m: memref<2xf32>, %i: index) kernel {
        %v = arith.constant sparse<[[1]], [5.0]> : vector<2xf32>
        vector.store %v, %m[%i] : memref<2xf32>, vector<2xf32>
        gpu.return
      } } }"""
    with pytest.raises(terrace.Error, match="this kind of constant") as caught:
        transformed(text, compile_kernels, gpu=GPUS["sm_80"])
    assert caught.value.location.line == 3


def test_ptx_is_written_without_llvm(source, tmp_path):
    command = ["compile", source, "--target", "cuda", "--arch", "sm_90", "-o", str(tmp_path)]
    script = (
        f"import sys, terrace.cli.main as m; m.main({command}); print('llvmlite' in sys.modules)"
    )
    assert run_python(script).stdout.endswith("False\n")
    (path,) = tmp_path.glob("*.ptx")
    assert ".target sm_90" in path.read_text()


@needs_ptxas
def test_cubins_are_written(source, tmp_path):
    assert not main(["compile", source, "--target", "cuda", "--emit", "cubin", "-o", str(tmp_path)])
    (path,) = tmp_path.glob("*.cubin")
    assert path.read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "cuda", "--emit", "cubin"], "pip install nvidia-cuda-nvcc"),
        (["--target", "cuda", "--emit", "llvm"], "has no llvm code"),
        (["--emit", "ptx"], "has no ptx code"),
    ],
)
def test_code_that_cannot_be_made(flags, message, source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ptxas, "find", lambda: None)
    assert main(["compile", source, *flags, "-o", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


@needs_ptxas
def test_explain_gives_each_kernels_resources(source, capsys):
    assert not main(["explain", source, "--target", "cuda", "--json"])
    (kernel,) = json.loads(capsys.readouterr().out)["decisions"]["resources"]
    assert (kernel["threads"], kernel["stages"], kernel["spill_bytes"]) == (128, 4, 0)
    assert kernel["shared_bytes"] >= 4 * 2 * 32 * 32 * 2
    assert 16 < kernel["registers"] < 256 and 0 < kernel["occupancy"] <= 1


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks"),
    [(32, 8, 0, 32), (256, 32, 0, 8), (256, 33, 0, 6), (128, 255, 0, 2), (128, 32, 82 << 10, 1)],
)
def test_the_scarcest_resource_limits_occupancy(threads, registers, shared_bytes, blocks):
    assert resident_blocks(GPUS["sm_80"], threads, registers, shared_bytes) == blocks
