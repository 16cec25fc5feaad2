"""Kernels for sm_90 through the driver, and tuning, against the stand-in for the driver."""

import json

import numpy as np
import pytest
from on_gpu import needs_ptxas, whole

import terrace
from terrace import api
from terrace.backends import cache
from terrace.backends.cuda import records
from terrace.backends.cuda.runtime import bindings
from terrace.cli.main import main
from terrace.target import Tuning

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
pytestmark = needs_ptxas

MATMUL = """
func.func @main(%a: tensor<?x72xf16>, %b: tensor<72x64xf16>, %c: tensor<?x64xf32>)
    -> tensor<?x64xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x72xf16>, tensor<72x64xf16>)
      outs(%c : tensor<?x64xf32>) -> tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}"""
CHOICES = [Tuning((64, 64, 64), None, 3, kind) for kind in ("tma", "tma", "clustered")]


def stand_in(monkeypatch, capability=(9, 0)):
    from stand_in_driver import StandIn

    return StandIn(capability, 227 << 10).install(monkeypatch.setattr)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    store = cache.Cache(tmp_path / "cache", 1 << 26)
    monkeypatch.setattr(cache, "default", lambda: store)
    monkeypatch.setattr("terrace.tuning.tunings", lambda gpu: CHOICES)
    return stand_in(monkeypatch)


def inputs(rows, seed=0):
    shapes = (rows, 72), (72, 64)
    return [*(whole(*s, dtype=np.float16, seed=seed) for s in shapes), whole(rows, 64, seed=seed)]


def is_right(program, rows, seed=0):
    a, b, c = inputs(rows, seed)
    return np.array_equal(program(a, b, c), a.astype(np.float32) @ b + c)


@pytest.mark.parametrize(("kernel", "blocks"), [("tma", 5), ("persistent", 3), ("clustered", 2)])
def test_tensor_maps_follow_the_arguments_in_a_graph_and_blocks_fit_the_gpu(driver, kernel, blocks):
    compilation = api.prepare(terrace.parse(MATMUL), api.Options("cuda"))
    compilation.context.tuning = Tuning((64, 64, 64), None, 2, kernel)
    program = compilation.finish()
    for seed in range(3):
        assert is_right(program, 260, seed)
        with program.device.using(None):  # The next call must use other addresses.
            program.device.allocate(260 * 72 * 2)
    assert driver.grids[-1] == (blocks, 1, 1)
    assert driver.calls["cuGraphLaunch"] == 2 and driver.calls["cuGraphExecKernelNodeSetParams"]


def test_a_later_gpu_gets_no_wgmma(monkeypatch):
    stand_in(monkeypatch, (10, 0))
    assert bindings.local_gpu().shared_bytes == 163 << 10
    with pytest.raises(terrace.UnsupportedError, match="only an sm_90"):
        terrace.compile(terrace.parse(MATMUL), target="cuda", arch="sm_90")


def tuning_of(text=MATMUL, **options):
    return api.prepare(terrace.parse(text), api.Options("cuda", **options)).context.tuning


def test_the_winner_is_kept_for_this_program_and_gpu(driver, monkeypatch):
    driver.duration = lambda function, grid: 1 / function.cluster[0]
    given = inputs(8)
    program = terrace.tune(terrace.parse(MATMUL), *given, donate=[2])
    assert np.array_equal(given[2], inputs(8)[2])
    assert driver.calls["cuGraphInstantiate"] == 3  # Equal kernels are timed once.
    assert is_right(program, 8) and driver.grids[-1] == (2, 1, 1)
    assert tuning_of(donate=(2,)) == CHOICES[-1]
    assert tuning_of(donate=(2,), kernel="tma") == Tuning(kernel="tma")
    assert (
        tuning_of(donate=(2,), strict=True)
        == tuning_of(MATMUL.replace("72", "80"), donate=(2,))
        == Tuning()
    )
    monkeypatch.setattr(type(driver), "_cuDeviceGetName", lambda *_: b"Another\0")
    assert tuning_of(donate=(2,)) == Tuning()


def test_a_record_of_another_format_is_ignored(driver):
    compilation = api.prepare(terrace.parse(MATMUL), api.Options("cuda"))
    records.keep(key := records.key_of(compilation.module, compilation.context), CHOICES[0], 1.0)
    assert tuning_of() == CHOICES[0]
    record = json.loads(cache.default().get(key))
    cache.default().put(key, json.dumps(record | {"format": record["format"] + 1}).encode())
    assert tuning_of() == Tuning()


def test_the_command_lets_no_wrong_kernel_win(driver, tmp_path, capsys):
    def duration(function, grid):
        if function.cluster[0] > 1:
            function.launch = lambda *_: None
        return 1 / function.cluster[0]

    driver.duration, path = duration, tmp_path / "matmul.mlir"
    path.write_text(MATMUL)
    assert main(["tune", str(path)]) == 1
    *_, wrong, kept = capsys.readouterr().out.splitlines()
    assert "clustered, 64x64x64, 3 stages: WRONG" in wrong and "compiler's own" in kept
    assert tuning_of() == Tuning()
    assert main(["tune", str(path), "--seconds", "0"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert main(["tune", str(path), "--target", "cuda-sim"]) == 1
    assert "nothing to tune" in capsys.readouterr().err
