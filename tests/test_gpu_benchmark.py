"""The GPU benchmark, as far as it goes with the stand-in driver and PyTorch on the CPU."""

import json
from pathlib import Path

import pytest

from terrace.backends.cuda import ptxas

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
pytest.importorskip("torch_mlir", reason="torch-mlir is not installed")
pytestmark = pytest.mark.skipif(not ptxas.find(), reason="the cuda extra is not installed")


def test_it_checks_times_and_tunes(monkeypatch, tmp_path):
    from stand_in_driver import StandIn

    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu

    class Pretended(gpu.Card):
        name, device, has_triton, most_calls = "the stand-in", "cpu", False, 1

        def __init__(self):
            StandIn().install(monkeypatch.setattr)

        def wait(self):
            pass

    monkeypatch.setattr(gpu, "TILES", gpu.TILES[-1:])
    path = tmp_path / "times.json"
    assert gpu.main(Pretended, ["kv_update", "matmul_f16", "--tiny", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["milliseconds"]
    assert [len(row) for row in rows.values()] == [2, 2, 5]
    monkeypatch.setattr(gpu.reference, "matches", lambda got, want: False)
    assert gpu.main(Pretended, ["kv_update", "--tiny"]) == 1
