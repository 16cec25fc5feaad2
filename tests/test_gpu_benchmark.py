"""The GPU benchmark, as far as it goes with the stand-in driver and PyTorch on the CPU."""

import importlib
import json
from pathlib import Path

import pytest
from on_gpu import needs_ptxas

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
pytest.importorskip("torch_mlir", reason="torch-mlir is not installed")
pytestmark = needs_ptxas


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu")


def pretended(gpu, monkeypatch, *card):
    from stand_in_driver import StandIn

    class Pretended(gpu.Card):
        name, device, has_triton, most_calls = "the stand-in", "cpu", False, 1

        def __init__(self):
            self.is_hopper = StandIn(*card).install(monkeypatch.setattr).capability == (9, 0)

        def wait(self):
            pass

    return Pretended


def test_on_sm_90_it_times_each_kind_of_kernel(gpu, monkeypatch, tmp_path):
    card, path = pretended(gpu, monkeypatch, (9, 0), 227 << 10), tmp_path / "times.json"
    assert gpu.main(card, ["causal_attention_f16", "--tiny", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["milliseconds"]
    assert [len(row) for row in rows.values()] == [2, 5]


def test_it_checks_times_and_tunes(gpu, monkeypatch, tmp_path):
    card = pretended(gpu, monkeypatch)
    monkeypatch.setattr(gpu, "TILES", gpu.TILES[-1:])
    path = tmp_path / "times.json"
    assert gpu.main(card, ["kv_update", "matmul_f16", "--tiny", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["milliseconds"]
    assert [len(row) for row in rows.values()] == [2, 2, 5]
    monkeypatch.setattr(gpu.reference, "matches", lambda got, want: False)
    assert gpu.main(card, ["kv_update", "--tiny"]) == 1
